"""A crystal's symmetric forms, from spglib, and its supercells."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import spglib
from ase import Atoms
from ase.geometry import minkowski_reduce

from symmforce.errors import InputError


@dataclass(frozen=True)
class Symmetry:
    """The cells have the exact symmetry. The first two are in spglib's standard axes."""

    space_group: str
    number: int
    conventional: Atoms
    primitive: Atoms  # with its shortest cell vectors
    primitive_as_given: Atoms  # in the axes of the structure that it was found in
    rotations: np.ndarray  # (operations, 3, 3) on fractions of the conventional cell
    sites: list[int]  # one atom of the primitive cell for each set of equivalent ones
    multiplicities: list[int]

    @classmethod
    def of(cls, atoms: Atoms, tolerance: float, location: str) -> "Symmetry":
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            dataset = spglib.get_symmetry_dataset(_for_spglib(atoms), tolerance)
            if dataset is None:
                raise InputError(
                    f"{location}: spglib finds no symmetry within {tolerance:g} Å; lower --symprec"
                )
            standard: Any = dataset.std_lattice, dataset.std_positions, dataset.std_types
            primitive = _from_spglib(spglib.standardize_cell(standard, to_primitive=True, no_idealize=True))
            primitive.cell = minkowski_reduce(primitive.cell)[0]
            primitive.wrap()
            of_conventional, of_primitive = map(
                spglib.get_symmetry_dataset, (standard, _for_spglib(primitive))
            )
        assert of_conventional and of_primitive
        sites, counts = np.unique(of_primitive.equivalent_atoms, return_counts=True)
        turned = primitive.copy()
        turned.set_cell(primitive.cell.array @ dataset.std_rotation_matrix, scale_atoms=True)
        cells = _from_spglib(standard), primitive, turned
        return cls(
            dataset.international,
            dataset.number,
            *cells,
            of_conventional.rotations,
            sites.tolist(),
            counts.tolist(),
        )

    def supercell_counts(self, width: float) -> np.ndarray:
        """(3,) copies of the primitive cell that put each atom at least `width` from its images."""
        return np.ceil(width / self.primitive.cell.lengths()).astype(int)

    def low_index_planes(self) -> list[tuple[int, int, int]]:
        """One of each family of planes whose Miller indices are 0 or ±1."""
        planes, seen = [], {(0, 0, 0)}
        for plane in sorted(np.array(list(np.ndindex(3, 3, 3))) - 1, key=lambda p: (abs(p).sum(), *-p)):
            if tuple(plane) not in seen:
                planes.append(tuple(plane.tolist()))
                seen |= {tuple(sign * image) for image in plane @ self.rotations for sign in (1, -1)}
        return planes


def _for_spglib(atoms: Atoms) -> tuple:
    return atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers


def _from_spglib(found: tuple | None) -> Atoms:
    assert found is not None
    cell, fractions, numbers = found
    return Atoms(numbers, cell=cell, scaled_positions=fractions, pbc=True)
