"""The covalent bonds of a structure, as its distances show them."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii
from ase.geometry import find_mic
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from symmforce.data.neighbors import find_neighbors

SLACK = 0.4  # Å. A bond is at most this much longer than the covalent radii, and a hydrogen bond is longer.
STEEPNESS = 1.7  # of a bond's order in its length, as Zhu, Thompson and Martínez (2019) take it
FLAT = 0.3  # Four bonds whose directions span less volume than this lie in a plane.
NETWORK_ATOMS = 50  # More atoms that are bonded together are a network, and no molecule.
NON_METALS = ("H", "B", "C", "N", "O", "F", "Si", "P", "S", "Cl", "Ge", "As", "Se", "Br", "Te", "I")
NOBLE_GASES = ("He", "Ne", "Ar", "Kr", "Xe", "Rn")


def is_metal(atoms: Atoms) -> np.ndarray:
    return ~np.isin(atoms.symbols, [*NON_METALS, *NOBLE_GASES])


class Bonds(NamedTuple):
    """Each bond is listed from both of its atoms."""

    center: np.ndarray  # (bonds,)
    neighbor: np.ndarray  # (bonds,)
    vectors: np.ndarray  # (bonds, 3) Å, from the centre to the neighbour or its image

    @classmethod
    def of(cls, atoms: Atoms, with_metals: bool = False) -> "Bonds":
        """A metal's atom changes its neighbours freely, so by default it has no bonds."""
        radii = covalent_radii[atoms.numbers]
        may_bond = np.isin(atoms.numbers, [atomic_numbers[symbol] for symbol in NON_METALS]) | with_metals
        center, neighbor, vectors = find_neighbors(atoms, 2 * radii[may_bond].max(initial=0) + SLACK)
        is_near = np.linalg.norm(vectors, axis=1) < radii[center] + radii[neighbor] + SLACK
        is_bond = is_near & may_bond[center] & may_bond[neighbor]
        return cls(center[is_bond], neighbor[is_bond], vectors[is_bond])

    def with_one_for_each_hydrogen(self, numbers: np.ndarray) -> "Bonds":
        """Return them without a hydrogen's longer bonds, which a rough shape may seem to have."""
        lengths, shortest = np.linalg.norm(self.vectors, axis=1), np.full(len(numbers), np.inf)
        np.minimum.at(shortest, self.center, lengths)
        longest = np.where(numbers == 1, shortest + 1e-9, np.inf)
        is_kept = (lengths <= longest[self.center]) & (lengths <= longest[self.neighbor])
        return Bonds(*(values[is_kept] for values in self))

    def pairs(self) -> set[tuple[int, int]]:
        """Return the indices of each bonded pair, with the lower first."""
        return {(a, b) for a, b in zip(self.center.tolist(), self.neighbor.tolist(), strict=True) if a < b}

    def hands(self) -> dict[tuple[int, ...], float]:
        """Return the hand of each atom with four bonds, under its index followed by its neighbours'."""
        order = np.lexsort([self.neighbor, self.center])
        bonds = order[np.bincount(self.center)[self.center[order]] == 4].reshape(-1, 4)
        keys = np.column_stack([self.center[bonds[:, 0]], self.neighbor[bonds]])
        arms = self.vectors[bonds] / np.linalg.norm(self.vectors[bonds], axis=2, keepdims=True)
        return dict(zip(map(tuple, keys.tolist()), hand_of(arms).tolist(), strict=True))

    def classes(self, kinds: np.ndarray) -> np.ndarray:
        """Return a number for each atom, which is the same for atoms that the bonds do not tell apart.

        Each round splits the classes by those of their neighbours (Weisfeiler and Leman 1968).
        """
        classes = np.unique(kinds, return_inverse=True)[1]
        while True:
            marks = np.random.default_rng(0).integers(2**40, size=classes.max() + 1)
            around = np.bincount(self.center, marks[classes[self.neighbor]], len(kinds))
            finer = np.unique(np.column_stack([classes, around]), axis=0, return_inverse=True)[1]
            if finer.max() == classes.max():
                return classes
            classes = finer


class Units(NamedTuple):
    """What moves as a whole: each molecule, and each single atom of a metal or of a network."""

    unit: np.ndarray  # (atoms,)
    first: np.ndarray  # (units,) each one's first atom
    arms: np.ndarray  # (atoms, 3) Å, from that atom

    @classmethod
    def of(cls, atoms: Atoms) -> "Units":
        bonds = Bonds.of(atoms)
        graph = coo_array((np.ones(len(bonds.center)), (bonds.center, bonds.neighbor)), (len(atoms),) * 2)
        molecule = connected_components(graph)[1]
        is_network = np.bincount(molecule)[molecule] > NETWORK_ATOMS
        keys = np.where(is_network, -1 - np.arange(len(atoms)), molecule)
        _, first, unit = np.unique(keys, return_index=True, return_inverse=True)
        arms, _ = find_mic(atoms.positions - atoms.positions[first[unit]], atoms.cell, atoms.pbc)
        return cls(unit, first, arms)


def bond_order(scaled: np.ndarray) -> np.ndarray:
    """Return a smooth measure of a bond, from a distance over the covalent radii. A single bond has 1."""
    return np.exp(STEEPNESS * (1 - scaled))


def hand_of(arms: np.ndarray) -> np.ndarray:
    """Return ±1 for four unit vectors (..., 4, 3) in their order, or 0 if they lie in a plane."""
    volumes = np.linalg.det(arms[..., 1:, :] - arms[..., :1, :])
    return np.sign(volumes) * (abs(volumes) > FLAT)
