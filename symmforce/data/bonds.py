"""The covalent bonds of a structure, as its distances show them."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, covalent_radii

from symmforce.data.neighbors import find_neighbors

SLACK = 0.4  # Å. A bond is at most this much longer than the covalent radii, and a hydrogen bond is longer.
NON_METALS = ("H", "B", "C", "N", "O", "F", "Si", "P", "S", "Cl", "Ge", "As", "Se", "Br", "Te", "I")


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

    def pairs(self) -> set[tuple[int, int]]:
        """Return the indices of each bonded pair, with the lower first."""
        return {(a, b) for a, b in zip(self.center.tolist(), self.neighbor.tolist(), strict=True) if a < b}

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
