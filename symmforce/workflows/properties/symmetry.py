"""A crystal's symmetric forms, from spglib, and its supercells."""

import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import spglib
from ase import Atoms
from ase.geometry import minkowski_reduce

from symmforce.data.electrons import State, state_of
from symmforce.data.geometry import filled_directions
from symmforce.errors import InputError
from symmforce.limits import MAX_CRYSTAL_ATOMS, MAX_PRIMITIVE_ATOMS

Found = TypeVar("Found")
MOMENT_DECIMALS = 2  # Initial moments that agree in this many decimals are alike.


@dataclass(frozen=True)
class Symmetry:
    """The cells have the exact symmetry. The first two are in spglib's standard axes."""

    space_group: str
    number: int
    conventional: Atoms
    primitive: Atoms  # with its shortest cell vectors
    primitive_as_given: Atoms  # in the axes of the structure that it was found in
    to_standard: np.ndarray  # (3, 3) It turns a vector from those axes into the standard ones.
    rotations: np.ndarray  # (operations, 3, 3) on fractions of the conventional cell
    sites: list[int]  # one atom of the primitive cell for each set of equivalent ones
    multiplicities: list[int]

    @classmethod
    def of(cls, atoms: Atoms, tolerance: float, location: str) -> "Symmetry":
        kinds, _ = _kinds_of(atoms)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                dataset = _found(spglib.get_symmetry_dataset(_for_spglib(atoms), tolerance))
                standard: Any = dataset.std_lattice, dataset.std_positions, dataset.std_types
                reduced = _found(spglib.standardize_cell(standard, to_primitive=True, no_idealize=True))
                primitive = _from_spglib(reduced, kinds)
                primitive.cell = minkowski_reduce(primitive.cell)[0]
                primitive.wrap()
                of_conventional = _found(spglib.get_symmetry_dataset(standard))
                of_primitive = _found(spglib.get_symmetry_dataset(_for_spglib(primitive)))
        except spglib.SpglibError:
            raise InputError(
                f"{location}: spglib finds no symmetry within {tolerance:g} Å; lower --symprec"
            ) from None
        sites, counts = np.unique(of_primitive.equivalent_atoms, return_counts=True)
        turned = primitive.copy()
        turned.set_cell(primitive.cell.array @ dataset.std_rotation_matrix, scale_atoms=True)
        cells = _from_spglib(standard, kinds), primitive, turned
        return cls(
            dataset.international,
            dataset.number,
            *cells,
            dataset.std_rotation_matrix,
            of_conventional.rotations,
            sites.tolist(),
            counts.tolist(),
        )

    def turns(self) -> np.ndarray:
        """Return (operations, 3, 3) the rotations of a vector in the standard axes."""
        cell = self.conventional.cell.array.T
        return cell @ self.rotations @ np.linalg.inv(cell)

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


def bulk_crystal(atoms: Atoms, location: str) -> Atoms:
    """Return its atoms, masses and initial moments alone. Anything but a neutral crystal is refused."""
    if not len(atoms) or not atoms.pbc.all():
        raise InputError(
            f"{location}: is no crystal, which has atoms and is periodic along all three vectors"
        )
    if len(atoms) > MAX_CRYSTAL_ATOMS:
        raise InputError(
            f"{location}: {len(atoms):,} atoms are past the limit of {MAX_CRYSTAL_ATOMS:,}; give a unit cell"
        )
    if not filled_directions(atoms).all():
        raise InputError(
            f"{location}: has vacuum, as a slab, a sheet or a molecule has; give the bulk crystal"
        )
    if state_of(atoms).rounded() != State():
        raise InputError(f"{location}: declares a charge or a spin, which supercells and slabs cannot keep")
    return _from_spglib(_for_spglib(atoms), _kinds_of(atoms)[0])


def crystal_symmetry(atoms: Atoms, tolerance: float, location: str) -> Symmetry:
    symmetry = Symmetry.of(atoms, tolerance, location)
    if (count := len(symmetry.primitive)) > MAX_PRIMITIVE_ATOMS:
        raise InputError(
            f"{location}: its primitive cell of {count:,} atoms is past the limit of {MAX_PRIMITIVE_ATOMS}; "
            "if they are displaced from a smaller one, raise --symprec"
        )
    return symmetry


def smallest_cell(atoms: Atoms) -> Atoms:
    """Return the same periodic structure in a primitive cell, in the same axes."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        found = spglib.standardize_cell(_for_spglib(atoms), to_primitive=True, no_idealize=True, symprec=1e-3)
    return _from_spglib(_found(found), _kinds_of(atoms)[0])


def _found(result: Found | None) -> Found:
    """spglib fails by returning None, until phonopy's import has switched it to raising."""
    if result is None:
        raise spglib.SpglibError
    return result


def _kinds_of(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows (atomic number, mass, initial moment), and each atom's index into them.

    Isotopes are unlike atoms, and so are those with unlike moments, so an antiferromagnet keeps its cell.
    """
    moments = atoms.get_initial_magnetic_moments().round(MOMENT_DECIMALS) + 0.0
    return np.unique(
        np.column_stack([atoms.numbers, atoms.get_masses(), moments]), axis=0, return_inverse=True
    )


def _for_spglib(atoms: Atoms) -> tuple:
    return atoms.cell.array, atoms.get_scaled_positions(), _kinds_of(atoms)[1]


def _from_spglib(found: tuple, kinds: np.ndarray) -> Atoms:
    cell, fractions, kind = found
    numbers, masses, *moments = kinds[kind].T
    atoms = Atoms(numbers.astype(int), cell=cell, scaled_positions=fractions, masses=masses, pbc=True)
    if np.any(moments):
        atoms.set_initial_magnetic_moments(moments[0] if len(moments) == 1 else np.transpose(moments))
    return atoms
