"""From the user's two ends to a first path between them."""

import logging
import math
from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import find_mic, get_distances
from ase.mep import NEB
from ase.mep.neb import idpp_interpolate
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

from symmforce.data.electrons import state_of
from symmforce.data.geometry import unboxed
from symmforce.dynamics.start import as_ase_atoms, free_directions
from symmforce.errors import InputError
from symmforce.workflows.structures import Plausibility

logger = logging.getLogger(__name__)

SAME_CELL, SAME_PLACE = 0.01, 0.05  # Å
# The given order of the atoms may describe a mechanism, such as an exchange. It stays unless its squared
# moves are over this many times those of the best match.
GIVEN_ORDER = 2.0
CLEARLY_SHORTER = 0.1  # Å. Only then does an atom go round the cell.
IMAGE_SPACING, IMAGE_COUNTS = 0.5, (5, 15)  # in Å, and the least and the most
RATTLE = 0.05  # Å, which lets a path go round an atom that it meets head on
BOND = 1.25  # times the covalent radii


def matched_ends(given: Sequence[Atoms]) -> list[Atoms]:
    """Two ends or all images, each in the order of the first and as near the one before as can be."""
    first, *others = (unboxed(atoms) if free_directions(atoms).all() else atoms.copy() for atoms in given)
    found = [first]
    for atoms in others:
        _refuse_unlike(first, atoms)
        found.append(first.copy())
        found[-1].positions = _nearest_positions(found[-2], atoms, may_reorder=len(given) == 2)
    is_fixed = ~free_directions(first)
    if abs(found[-1].positions - first.positions)[is_fixed].max(initial=0) > SAME_PLACE:
        raise InputError("an atom that is fixed at the path's first end lies elsewhere at its last")
    found[-1].positions[is_fixed] = first.positions[is_fixed]
    if length_of(found) < SAME_PLACE:
        raise InputError("the two ends of the path are the same")
    return found


def length_of(path: Sequence[Atoms]) -> float:
    """Å, the way of whichever atom moves farthest from each image to the next."""
    return sum(np.linalg.norm(b.positions - a.positions, axis=1).max() for a, b in pairwise(path))


def interpolated(first: Atoms, last: Atoms, images: int | None) -> list[Atoms]:
    """A straight path or, for a molecule or where atoms would overlap, one that keeps the distances even."""
    wanted = np.linalg.norm(last.positions - first.positions) / IMAGE_SPACING
    images = images or int(np.clip(math.ceil(wanted), *IMAGE_COUNTS)) // 2 * 2 + 1
    path = [first.copy() for _ in range(images + 2)]
    for atoms, share in zip(path, np.linspace(0, 1, len(path)), strict=True):
        atoms.positions += share * (last.positions - first.positions)
    if _is_free_molecule(first) or any(map(Plausibility([first, last]), path)):
        shake = np.random.default_rng(0).normal(0, RATTLE, first.positions.shape) * free_directions(first)
        guesses = [as_ase_atoms(atoms.copy()) for atoms in path]
        for atoms in guesses[1:-1]:
            atoms.positions += shake
        idpp_interpolate(
            NEB(guesses, method="improvedtangent"), traj=None, log=None, mic=bool(first.pbc.any())
        )
        for atoms, guess in zip(path, guesses, strict=True):
            atoms.positions = guess.positions
    return path


def _is_free_molecule(atoms: Atoms) -> bool:
    return not atoms.pbc.any() and bool(free_directions(atoms).all())


def _refuse_unlike(first: Atoms, other: Atoms) -> None:
    if sorted(first.numbers) != sorted(other.numbers):
        formulas = f"{first.get_chemical_formula()} and {other.get_chemical_formula()}"
        raise InputError(f"the ends of a path must have the same atoms, and these are {formulas}")
    if (first.pbc != other.pbc).any() or abs(first.cell - other.cell)[first.pbc].max(initial=0) > SAME_CELL:
        raise InputError("the ends of a path must have the same cell")
    if state_of(first).rounded() != state_of(other).rounded():
        raise InputError("the ends of a path must have the same charge and spin")


def _nearest_positions(before: Atoms, after: Atoms, may_reorder: bool) -> np.ndarray:
    has_order = np.array_equal(before.numbers, after.numbers)
    if not has_order and not may_reorder:
        raise InputError("the images of a path must have their atoms in one order")
    given = _placed(before, after.positions) if has_order else None
    if given is not None and not may_reorder:
        return given

    def cost(positions: np.ndarray) -> float:
        return float(np.square(positions - before.positions).sum())

    best = min((_reordered(before, after, start) for start in _orientations(before, after)), key=cost)
    if given is not None:
        if _is_free_molecule(before):
            is_meant = _changed_bonds(before, given) <= _changed_bonds(before, best)
        else:  # Ends that differ only in which atom is where can mean nothing but that exchange.
            is_meant = (
                cost(given) <= GIVEN_ORDER * cost(best) or abs(best - before.positions).max() < SAME_PLACE
            )
        if is_meant:
            return given
    logger.info("The atoms of the last end are matched to the nearest ones of the first.")
    return best


def _placed(before: Atoms, positions: np.ndarray) -> np.ndarray:
    """The same atoms, turned onto a free molecule, or else taken round the cell where that is shorter."""
    if _is_free_molecule(before):
        center = before.positions.mean(0)
        arms = positions - positions.mean(0)
        left, _, right = np.linalg.svd(arms.T @ (before.positions - center))
        left[:, -1] *= np.linalg.det(left @ right)  # Kabsch's rotation must not be a mirror.
        return center + arms @ left @ right
    moves = positions - before.positions
    shortest, lengths = find_mic(moves, before.cell, before.pbc)
    is_wrapped = lengths < np.linalg.norm(moves, axis=1) - CLEARLY_SHORTER
    return before.positions + np.where(is_wrapped[:, None], shortest, moves)


def _orientations(before: Atoms, after: Atoms) -> list[np.ndarray]:
    """The positions that a match starts from."""
    if not _is_free_molecule(before):
        return [after.positions]
    arms = [atoms.positions - atoms.positions.mean(0) for atoms in (before, after)]
    axes = [np.linalg.eigh(each.T @ each)[1] for each in arms]
    turns = [axes[1] * signs @ axes[0].T for signs in product([1, -1], repeat=3)]
    turns = [turn for turn in turns if np.linalg.det(turn) > 0]
    turns += list(Rotation.create_group("O").as_matrix())
    return [before.positions.mean(0) + arms[1] @ turn for turn in turns]


def _reordered(before: Atoms, after: Atoms, positions: np.ndarray) -> np.ndarray:
    numbers = after.numbers
    for _ in range(3 if _is_free_molecule(before) else 1):
        order = np.empty(len(before), int)
        for number in np.unique(numbers):
            own = np.flatnonzero(before.numbers == number)
            others = np.flatnonzero(numbers == number)
            distances = get_distances(before.positions[own], positions[others], before.cell, before.pbc)[1]
            order[own] = others[linear_sum_assignment(distances**2)[1]]
        positions, numbers = _placed(before, positions[order]), before.numbers
    return positions


def _changed_bonds(before: Atoms, positions: np.ndarray) -> int:
    radii = covalent_radii[before.numbers]
    old, new = (
        get_distances(each)[1] < BOND * (radii + radii[:, None]) for each in (before.positions, positions)
    )
    return int((old != new).sum())
