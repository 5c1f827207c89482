"""What kind of matter a structure is, and which conductivities its symmetry allows."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from ase import Atoms
from ase.data import atomic_masses
from phonopy.structure.atomic_data import get_atomic_data

from symmforce.data.geometry import filled_directions
from symmforce.errors import InputError
from symmforce.limits import MAX_CRYSTAL_ATOMS
from symmforce.model.strain import as_matrix
from symmforce.options.relaxation import CrystalOptions
from symmforce.workflows.melt.disorder import lattice_of_alloy
from symmforce.workflows.melt.order import has_lattice
from symmforce.workflows.properties.symmetry import Symmetry, bulk_crystal

FEW_ATOMS = 24  # A cell of no more atoms is a crystal even if it has no symmetry.
THERMAL_TOLERANCE = 0.3  # Å. The atoms of a snapshot of a warm crystal lie this near to their sites.
NATURAL_MASS = 0.002  # A mass within this share of the table's stands for the element's natural mixture.
DIRECTIONS = np.array([[1, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]], float)


class Kind(StrEnum):
    CRYSTAL = "ordered crystal"
    LATTICE = "crystal with disorder"
    AMORPHOUS = "liquid or glass"


@dataclass(frozen=True)
class Matter:
    kind: Kind
    atoms: Atoms  # of an ordered crystal, its primitive cell; always in the given axes
    turns: np.ndarray | None  # (operations, 3, 3) that leave it the same, or None if all do

    @classmethod
    def of(cls, given: Atoms, location: str) -> "Matter":
        """Anything but bulk matter is refused."""
        if not len(given) or not filled_directions(given).all():
            raise InputError(
                f"{location}: has vacuum or an open direction, as a sheet, a wire or a molecule has; "
                "conductivity takes only matter that fills its periodic cell"
            )
        atoms = Atoms(given.numbers, given.positions, cell=given.cell, masses=given.get_masses(), pbc=True)
        atoms.info = dict(given.info)
        if len(atoms) <= MAX_CRYSTAL_ATOMS:
            if lattice := lattice_of_alloy(atoms, location):
                return cls(Kind.LATTICE, atoms, _turns_of(lattice))
            if symmetry := _symmetry_of_crystal(given, location):
                return cls(Kind.CRYSTAL, symmetry.primitive_as_given, _turns_of(symmetry))
        if has_lattice(atoms):
            return cls(Kind.LATTICE, atoms, np.eye(3)[None])
        return cls(Kind.AMORPHOUS, atoms, None)

    def probes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fewest directions (count, 3) whose conductivities tell the tensor, and their parts.

        The tensor is the sum of the parts (count, 3, 3), each times the conductivity along its direction.
        """
        if self.turns is None:
            return np.ones((1, 3)) / np.sqrt(3), np.eye(3)[None]
        turns = self.turns[:, None]
        allowed = (turns @ as_matrix(np.eye(6)) @ turns.swapaxes(2, 3)).mean(0)
        directions = DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)
        design = np.einsum("da,tab,db->dt", directions, allowed, directions)
        chosen: list[int] = []
        for index in range(len(directions)):
            if np.linalg.matrix_rank(design[[*chosen, index]], 0.1) > len(chosen):
                chosen.append(index)
        return directions[chosen], np.tensordot(np.linalg.pinv(design[chosen]).T, allowed, 1)


def _symmetry_of_crystal(atoms: Atoms, location: str) -> Symmetry | None:
    """Return an ordered crystal's. A rattled supercell counts as the crystal that it was made from."""
    with suppress(InputError):  # A cell with a charge has no smaller one.
        crystal = bulk_crystal(atoms, location)
        exact = Symmetry.of(crystal, CrystalOptions.symprec, location)
        if exact.number > 1 or len(exact.primitive) <= FEW_ATOMS:
            return exact
        rough = Symmetry.of(crystal, THERMAL_TOLERANCE, location)
        return rough if len(rough.primitive) <= FEW_ATOMS else None
    return None


def _turns_of(symmetry: Symmetry) -> np.ndarray:
    return symmetry.to_standard.T @ symmetry.turns() @ symmetry.to_standard


def mass_variances(atoms: Atoms) -> np.ndarray:
    """Return each atom's ⟨(δm/m)²⟩ over the natural isotopes. An atom with a mass of its own has none."""
    variances = np.zeros(len(atoms))
    for symbol in set(atoms.symbols):
        if isotopes := get_atomic_data().isotope_data.get(symbol):
            _, masses, shares = np.transpose(isotopes)
            variances[atoms.symbols == symbol] = shares @ (masses / (shares @ masses) - 1) ** 2
    is_natural = abs(atoms.get_masses() / atomic_masses[atoms.numbers] - 1) < NATURAL_MASS
    return variances * is_natural
