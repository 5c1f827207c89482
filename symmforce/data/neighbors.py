"""Searching for neighbours, and refusing structures that have too many or that have coincident atoms."""

import math

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce

from symmforce.data.geometry import check_structure
from symmforce.errors import InputError
from symmforce.limits import MAX_NEIGHBORS, MIN_DISTANCE

UNIT_HINT = "are the lengths in Å? --length-unit converts them"


def find_neighbors(
    atoms: Atoms, cutoff: float, library: str = "vesin", location: str = "the structure"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every ordered pair within the cutoff, periodic images included, as ASE's `neighbor_list("ijD")`.

    These are the centres in rising order, the neighbours, and the vectors from the first to the second.
    """
    check_structure(atoms, location)
    if not len(atoms):
        return np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros((0, 3))
    positions, cell = compact_cell(atoms)
    refuse_crowding(positions, cell, atoms.pbc, cutoff, location)
    if library == "ase":
        from ase.neighborlist import primitive_neighbor_list  # It brings scipy, which is slow to import.

        center, neighbor, vectors = primitive_neighbor_list("ijD", atoms.pbc, cell, positions, cutoff)
    else:
        import vesin  # It brings torch, which reading a file has no use for.

        search = vesin.NeighborList(cutoff=cutoff, full_list=True, sorted=False, n_threads=1)
        center, neighbor, vectors = search.compute(positions, cell, atoms.pbc, "ijD")
    order = np.argsort(center, kind="stable")
    center = center[order].astype(np.int32)
    neighbor = neighbor[order].astype(np.int32)
    vectors = vectors.take(order, 0)
    if len(center):
        squares = np.einsum("ex,ex->e", vectors, vectors)
        closest = squares.argmin()
        if squares[closest] < MIN_DISTANCE**2:
            raise coincident(location, center[closest], neighbor[closest])
        if len(center) > MAX_NEIGHBORS and np.bincount(center).max() > MAX_NEIGHBORS:
            raise too_crowded(location, cutoff)
    return center, neighbor, vectors


def compact_cell(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """The same structure in its least skewed cell, wrapped, with unit vectors in the open directions.

    Searches cost more the more images of the cell they visit, and a cell vector that is not periodic
    means nothing.
    """
    if not atoms.pbc.any():
        return atoms.positions, np.eye(3)
    cell = atoms.cell.array * atoms.pbc[:, None]
    if not atoms.pbc.all():
        cell[~atoms.pbc] = np.linalg.svd(cell)[2][atoms.pbc.sum() :]
    if np.linalg.norm(cell, axis=1).prod() > 2 * abs(np.linalg.det(cell)):
        cell = np.asarray(minkowski_reduce(cell, atoms.pbc)[0])
    images = np.floor(atoms.positions @ np.linalg.inv(cell)) * atoms.pbc
    return atoms.positions - images @ cell, cell


def refuse_crowding(
    positions: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float, location: str
) -> None:
    """Refuse too many neighbours from a count that costs little, before a search runs out of memory."""
    periodic = cell[pbc]
    measure = math.sqrt(abs(np.linalg.det(periodic @ periodic.T)))  # the cell's volume, area or length
    ball = (1, 2 * cutoff, math.pi * cutoff**2, 4 / 3 * math.pi * cutoff**3)[len(periodic)]
    if ball > MAX_NEIGHBORS * measure or (pbc.all() and len(positions) * ball > MAX_NEIGHBORS * measure):
        raise too_crowded(location, cutoff)
    images = np.ceil(cutoff / np.linalg.norm(periodic, axis=1)).prod()
    if images > MAX_NEIGHBORS:
        raise too_crowded(location, cutoff)
    if len(positions) * images > MAX_NEIGHBORS:
        # Bins of the cutoff's width hold about a quarter of a neighbourhood. Hashing keeps them countable.
        bins = np.floor(positions / cutoff).astype(np.int64) @ np.array([73856093, 19349663, 83492791])
        if np.unique(bins, return_counts=True)[1].max() * images > MAX_NEIGHBORS:
            raise too_crowded(location, cutoff)


def coincident(location: str, *pair: int) -> InputError:
    return InputError(f"{location}: the atoms with indices {min(pair)} and {max(pair)} coincide")


def too_crowded(location: str, cutoff: float) -> InputError:
    return InputError(
        f"{location}: an atom has over {MAX_NEIGHBORS} neighbours within {cutoff:g} Å; {UNIT_HINT}"
    )
