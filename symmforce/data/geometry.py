"""Whether a structure's numbers make sense at all."""

import math
from itertools import compress, starmap

import numpy as np
from ase import Atoms

from symmforce.errors import InputError
from symmforce.limits import MAX_ATOMS, MAX_COORDINATE

VACUUM = 5.0  # Å. No crystal has so wide a gap between its layers of atoms.


def check_structure(atoms: Atoms, location: str) -> None:
    """Refuse what no neighbour list can be built for. Cheap enough for every step of a simulation."""
    positions = atoms.positions
    if len(positions) > MAX_ATOMS:
        raise InputError(f"{location}: {len(positions):,} atoms are above the limit of {MAX_ATOMS:,}")
    # Comparisons with NaN are false, so each test is written as "not within".
    if len(positions) and not np.abs(positions).max() <= MAX_COORDINATE:
        atom = int(np.argmin((np.abs(positions) <= MAX_COORDINATE).all(axis=1)))
        raise InputError(
            f"{location}: the position of atom {atom + 1} is {positions[atom].tolist()}; "
            f"it must be finite (no NaN) and within {MAX_COORDINATE:g} Å"
        )
    cell = atoms.cell.array.tolist()
    if not all(math.hypot(*vector) <= MAX_COORDINATE for vector in cell):
        raise InputError(f"{location}: the cell is {cell}; it must be finite and within {MAX_COORDINATE:g} Å")
    periodic = list(compress(cell, atoms.pbc.tolist()))
    if not span(periodic) > 1e-8 * math.prod(starmap(math.hypot, periodic)):
        raise InputError(
            f"{location}: pbc is {atoms.pbc.tolist()}, but the cell (Lattice) has no independent vector "
            "for each periodic direction"
        )


def span(vectors: list[list[float]]) -> float:
    """The length, area or volume of up to three vectors. Plain floats are quicker than numpy here."""
    if len(vectors) < 2:
        return math.hypot(*vectors[0]) if vectors else 1.0
    (ax, ay, az), (bx, by, bz) = vectors[:2]
    nx, ny, nz = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
    if len(vectors) == 2:
        return math.hypot(nx, ny, nz)
    cx, cy, cz = vectors[2]
    return abs(nx * cx + ny * cy + nz * cz)


def filled_directions(atoms: Atoms) -> np.ndarray:
    """(3,) whether matter goes on without end along each cell vector, rather than meeting vacuum."""
    widest_gaps = _gaps(atoms)[1].max(0, initial=0)
    return atoms.pbc & (widest_gaps / np.linalg.norm(atoms.cell.complete().reciprocal(), axis=1) < VACUUM)


def unboxed(atoms: Atoms) -> Atoms:
    """A copy. A molecule in a periodic box comes out whole and without the box."""
    return atoms.copy() if filled_directions(atoms).any() else opened(atoms)


def opened(atoms: Atoms) -> Atoms:
    """Return a copy that is whole across its vacuum, and periodic only where matter fills the cell."""
    copy, is_filled = atoms.copy(), filled_directions(atoms)
    if (is_open := atoms.pbc & ~is_filled).any():
        fractions, gaps = _gaps(atoms)
        vacuum = (fractions + gaps / 2)[gaps.argmax(0), range(3)]
        cell = atoms.cell.complete()
        images = np.floor(cell.scaled_positions(atoms.positions) - vacuum) * is_open
        copy.positions -= (images - np.median(images, axis=0).round()) @ cell
        copy.pbc = is_filled
    return copy


def superposed(positions: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Turn and shift positions (..., atoms, 3) onto a target, by least squares (Kabsch 1976)."""
    center = target.mean(-2, keepdims=True)
    arms = positions - positions.mean(-2, keepdims=True)
    left, _, right = np.linalg.svd(arms.swapaxes(-1, -2) @ (target - center))
    left[..., -1] *= np.linalg.det(left @ right)[..., None]  # The rotation must not be a mirror.
    return center + arms @ left @ right


def _gaps(atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    """(atoms, 3) the sorted fractions along each cell vector, and the gap that follows each."""
    fractions = np.sort(atoms.cell.complete().scaled_positions(atoms.positions) % 1, 0)
    return fractions, np.diff(fractions, axis=0, append=fractions[:1] + 1)


def counts_for(atoms: Atoms, least_atoms: int) -> tuple[int, int, int]:
    """The copies along each filled direction that give at least this many atoms, in a compact cell."""
    counts, is_filled = np.ones(3, int), filled_directions(atoms)
    widths = 1 / np.linalg.norm(atoms.cell.complete().reciprocal(), axis=1)
    while is_filled.any() and len(atoms) * counts.prod() < least_atoms:
        counts += is_filled & (counts * widths < 1.001 * (counts * widths)[is_filled].min())
    return int(counts[0]), int(counts[1]), int(counts[2])
