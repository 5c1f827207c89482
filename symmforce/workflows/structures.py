"""The structures that a teacher is given: seeds, and never an unphysical one."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from numpy.typing import ArrayLike

from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.start import free_directions
from symmforce.errors import InputError

# Atoms are rattled along each axis by these shares of their distance to the next, at strengths 0 and 1.
RATTLE = 0.015, 0.05
STRETCHES = -0.1, 0.15  # Bonds to hydrogen are changed by these Å.
STRAIN = 0.02  # At strength 1, each component is strained by up to this, and all lengths together as well.
# A structure is unphysical if two atoms are closer than both of these shares:
CLOSEST = 0.6  # of their covalent radii
CLOSEST_OF_START = 0.85  # of the closest pair in the user's own structures
VOLUME_FACTOR = 3.0  # It is unphysical too if its volume per atom is off the user's by this factor.


def moved_to(source: Atoms, positions: ArrayLike, cell: ArrayLike | None = None) -> Atoms:
    """Return a copy with these positions, and perhaps this cell."""
    atoms = source.copy()
    atoms.positions = positions
    if cell is not None:
        atoms.cell = cell
    return atoms


def label_of(atoms: Atoms, labels: Sequence[Atoms]) -> Atoms | None:
    """Return the label that has the same positions, if any."""
    alike = (label for label in labels if len(label) == len(atoms))
    return next((label for label in alike if np.allclose(label.positions, atoms.positions, atol=1e-6)), None)


def shaken(source: Atoms, strength: float, is_strained: bool, rng: np.random.Generator) -> Atoms:
    """Return a copy rattled with a `strength` up to 1. Fixed atoms stay, and only a crystal is strained."""
    atoms = source.copy()
    center, _, vectors = find_neighbors(atoms, 3.0)
    nearest = np.full(len(atoms), 3.0)
    np.minimum.at(nearest, center, np.linalg.norm(vectors, axis=1))
    deviations = np.interp(strength, (0, 1), RATTLE) * nearest[:, None] * free_directions(atoms)
    atoms.positions += deviations * rng.normal(size=deviations.shape).clip(-2, 2)
    if is_strained and atoms.pbc.all():
        strain = rng.uniform(-1, 1, (3, 3)) / 2 + np.eye(3) * rng.uniform(-1, 1) / 2
        atoms.set_cell(atoms.cell @ (np.eye(3) + strength * STRAIN * (strain + strain.T)), scale_atoms=True)
    return atoms


def with_stretched_hydrogens(molecule: Atoms) -> list[Atoms]:
    """Return copies in which all bonds of hydrogen to one element are shorter, or are longer.

    Dynamics hardly stretches these bonds, so only such copies show the dipole's slope along them.
    """
    hydrogens = np.flatnonzero(molecule.numbers == 1)
    distances = molecule.get_all_distances()[hydrogens]
    partners = np.where(distances > 0, distances, np.inf).argmin(1)
    bonds = molecule.positions[hydrogens] - molecule.positions[partners]
    directions = bonds / np.linalg.norm(bonds, axis=1, keepdims=True).clip(1e-9)
    copies = []
    for element, stretch in product(np.unique(molecule.numbers[partners]), STRETCHES):
        is_moved = molecule.numbers[partners] == element
        copies.append(molecule.copy())
        copies[-1].positions[hydrogens[is_moved]] += stretch * directions[is_moved]
    return copies


class Plausibility:
    """A call says whether a structure is too unphysical for a teacher, as judged from the user's own."""

    def __init__(self, starts: Sequence[Atoms]) -> None:
        self._closest = min(CLOSEST, CLOSEST_OF_START * min(map(_closest_approach, starts)))
        self._volumes = [atoms.cell.volume / len(atoms) for atoms in starts if atoms.pbc.all()]

    def __call__(self, atoms: Atoms) -> bool:
        if self._volumes and atoms.pbc.all():
            volume = atoms.cell.volume / len(atoms)
            if not min(self._volumes) / VOLUME_FACTOR < volume < max(self._volumes) * VOLUME_FACTOR:
                return True
        try:
            return _closest_approach(atoms) < self._closest
        except InputError:
            return True


def _closest_approach(atoms: Atoms) -> float:
    """Return the least ratio of a distance to the sum of the covalent radii, or 1."""
    radii = covalent_radii[atoms.numbers]
    center, neighbor, vectors = find_neighbors(atoms, 2 * radii.max())
    return float((np.linalg.norm(vectors, axis=1) / (radii[center] + radii[neighbor])).min(initial=1))
