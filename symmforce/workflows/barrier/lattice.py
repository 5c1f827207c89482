"""Bringing a periodic structure into the cell of another, whatever axes, vectors and origin its file has."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from ase import Atoms
from ase.cell import Cell
from ase.geometry import find_mic, minkowski_reduce

from symmforce.data.geometry import opened
from symmforce.data.sites import SiteFinder
from symmforce.errors import InputError

SAME_CELL = 0.01  # Å, in each vector
SAME_SITE = 0.5  # Å. An atom that moves less has stayed on its site.
PROBES = 24  # This many atoms try out each shift of the origin first.


def in_cell_of(first: Atoms, other: Atoms) -> np.ndarray:
    """Return the positions of `other`, in its own order, turned and shifted so that it lies on `first`.

    A crystal's symmetry could take a defect to any site, and even onto the first one. So the structure is
    left as its file has it for as long as most atoms then stay on their sites.
    """
    origin = np.zeros(3)
    if (first.pbc != other.pbc).any() or not _is_same(first.cell[first.pbc], other.cell[first.pbc]):
        # Formats differ in how they hold vacuum, and in whether they call it periodic.
        whole, other = opened(first), opened(other)
        if (whole.pbc != other.pbc).any():
            raise InputError("the ends of a path must have the same cell, and be periodic in the same way")
        plain, others = _turns(whole, other)
        origin = whole.positions.mean(0) @ _across_vacuum(whole)
        other.positions -= other.positions.mean(0) @ _across_vacuum(other)
    else:
        plain, others = [np.eye(3)], []
    sites = SiteFinder(first, SAME_SITE, by_element=True)
    has_order = np.array_equal(first.numbers, other.numbers)

    def staying(positions: np.ndarray) -> tuple[int, int]:
        """Count the atoms on their own sites and on any. Ends that coincide make no path, and lose two."""
        found, _ = sites(positions, other.numbers)
        own = int(np.sum(found == np.arange(len(found)))) * has_order
        return own * (2 * own > len(found)), int(np.sum(found >= 0)) - 2 * bool((found >= 0).all())

    turned = [other.positions @ turn + origin for turn in (*plain, *others)]
    if not turned:
        raise InputError("the ends of a path must have the same cell, or other vectors of one lattice")
    best = max(turned[: len(plain) or None], key=staying)
    if 2 * staying(best)[1] + 4 > len(first):
        return best
    shifted = [each + shift for each in turned for shift in _shifts(first, sites, each, other.numbers)]
    found = max(shifted, key=staying)
    return found if 2 * staying(found)[1] > len(first) else best


def _turns(first: Atoms, other: Atoms) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the rotations that take the other lattice onto the first: those that files suggest, and all.

    Files suggest that the axes are the same, or that the cell vectors are.
    """
    own, given = first.cell[first.pbc], other.cell[other.pbc]
    reduced, basis = (minkowski_reduce(each.cell, each.pbc)[0][each.pbc] for each in (first, other))
    vectors = np.array(list(product([-1, 0, 1], repeat=len(basis)))) @ basis
    lengths = np.linalg.norm(vectors, axis=1)
    alike = [vectors[abs(lengths - length) < SAME_CELL] for length in np.linalg.norm(reduced, axis=1)]
    turns = [turn for choice in product(*alike) for turn in _turn_onto(np.array(choice), reduced)]
    turns.sort(key=lambda turn: -np.linalg.det(turn).round())
    unturned = [turn for turn in turns if _is_same(given @ turn, given) and np.linalg.det(turn) > 0]
    return unturned + _turn_onto(given, own), turns


def _turn_onto(vectors: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """Return the matrix that turns some cell vectors into others, or nothing if that would strain them."""
    own, wanted = (Cell(np.pad(each, ((0, 3 - len(each)), (0, 0)))).complete() for each in (vectors, targets))
    turn = np.linalg.lstsq(own, wanted, rcond=None)[0]
    left, _, right = np.linalg.svd(turn)
    return [turn] if _is_same(vectors @ left @ right, targets) else []


def _across_vacuum(atoms: Atoms) -> np.ndarray:
    """(3, 3) the projection on the directions that are not periodic."""
    vectors = atoms.cell[atoms.pbc]
    return np.eye(3) - np.linalg.pinv(vectors) @ vectors


def _shifts(
    first: Atoms, sites: SiteFinder, positions: np.ndarray, numbers: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield shifts of the origin that put many atoms on sites, which include any that the order suggests."""
    # Any one atom may have moved, so three are tried.
    anchors = np.linspace(0, len(first) - 1, min(3, len(first))).astype(int)
    yield from first.positions[anchors] - positions[anchors]
    elements, counts = np.unique(numbers, return_counts=True)
    probes = np.linspace(0, len(first) - 1, min(PROBES, len(first))).astype(int)
    rarest = elements[np.where(counts > 1, counts, len(first)).argmin()]
    for anchor in np.flatnonzero(numbers == rarest)[[0, -1]]:
        shifts = first.positions[first.numbers == rarest] - positions[anchor]
        shifts, lengths = find_mic(shifts, first.cell, first.pbc)
        tried = (positions[probes] + shifts[:, None]).reshape(-1, 3)
        found, _ = sites(tried, np.tile(numbers[probes], len(shifts)))
        fits = (found >= 0).reshape(len(shifts), -1).sum(1)
        yield from shifts[np.lexsort([lengths, -fits])[:PROBES]]


def _is_same(vectors: np.ndarray, others: np.ndarray) -> bool:
    return bool(abs(vectors - others).max(initial=0) < SAME_CELL)
