"""The Verlet list on the CPU: the search that fills it, and the steps that use it between searches."""

from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.loops.compiling import kernel, subroutine
from symmforce.backends.verlet import allowed_motion

_allowed_motion = subroutine(allowed_motion)


class Points(NamedTuple):
    """The atoms and their periodic images, sorted so that points near in space are near in memory."""

    owner: np.ndarray  # (points,) uint32
    shift: np.ndarray  # (points, 3)
    element: np.ndarray  # (points,) int32
    position: np.ndarray  # (points, 3) float64
    force: np.ndarray  # (points, 3) float64


class Built(NamedTuple):
    """The structure at the search, as `allowed_motion` takes it."""

    positions: np.ndarray  # (atoms, 3)
    cell: np.ndarray
    inverse_cell: np.ndarray
    skin: float
    deformation: np.ndarray  # (3, 3) room for the one since


class Candidates(NamedTuple):
    """The points that may be within the cutoff of each atom."""

    center: np.ndarray  # (atoms,) uint32, the points that are atoms, in runs of one element
    first: np.ndarray  # (atoms + 1,) Centre c owns the candidates from first[c] up to first[c + 1].
    point: np.ndarray  # (candidates,) uint32
    built: Built


@kernel
def search(
    candidates: Candidates,
    position: np.ndarray,
    bins: np.ndarray,
    starts: np.ndarray,
    shape: tuple,
    reach: float,
) -> int:
    """List the points within `reach` of each centre, and return how many there are, even if they do not fit.

    `bins` (points,) is sorted, and bin b holds the points from starts[b]. `shape` is the number of bins along
    each axis. Bins are at least `reach` wide, and wrap around along x and y.
    """
    nx, ny, nz = shape
    found = 0
    last = len(candidates.point) - 1
    for c, i in enumerate(candidates.center):
        x, y, z = position[i, 0], position[i, 1], position[i, 2]
        a, b, k = bins[i] // (ny * nz), bins[i] // nz % ny, bins[i] % nz
        for da in range(min(nx, 3)):
            for db in range(min(ny, 3)):
                row = ((a + da - 1) % nx * ny + (b + db - 1) % ny) * nz
                run = starts[row + max(k - 1, 0)], starts[row + min(k + 2, nz)]
                for j in range(np.uint64(run[0]), np.uint64(run[1])):
                    square = (position[j, 0] - x) ** 2 + (position[j, 1] - y) ** 2 + (position[j, 2] - z) ** 2
                    # Every point is written and only some are counted, so there is no branch to mispredict.
                    candidates.point[np.uint64(min(found, last))] = j
                    found += (square < reach * reach) & (j != i)
        candidates.first[c + 1] = found
    return found


@subroutine
def still_holds(built: Built, positions: np.ndarray, cell: np.ndarray, cutoff: float) -> bool:
    """Whether no atom has moved farther than `allowed_motion` says."""
    allowed = _allowed_motion(built.deformation, built.cell, built.inverse_cell, cell, cutoff, built.skin)
    inside = allowed >= 0
    for i in range(len(positions)):
        square = 0.0
        for axis in range(3):
            square += (positions[i, axis] - _times(built.positions, i, built.deformation, axis)) ** 2
        inside &= square < allowed * allowed
    return inside


@subroutine
def move_points(points: Points, positions: np.ndarray, cell: np.ndarray) -> None:
    """Put the points where their owners now are, and clear their forces."""
    for p, owner in enumerate(points.owner):
        for axis in range(3):
            points.position[p, axis] = positions[owner, axis] + _times(points.shift, p, cell, axis)
            points.force[p, axis] = 0


@subroutine
def fold_points(forces: np.ndarray, strain: np.ndarray, points: Points) -> None:
    """Give each point's force to its owner. If `strain` is a single row, write -Σ position ⊗ force to it."""
    for i in range(len(forces)):
        forces[i, 0] = forces[i, 1] = forces[i, 2] = 0
    xx = yy = zz = yz = xz = xy = 0.0
    for p, owner in enumerate(points.owner):
        x, y, z = points.position[p, 0], points.position[p, 1], points.position[p, 2]
        fx, fy, fz = points.force[p, 0], points.force[p, 1], points.force[p, 2]
        forces[owner, 0] += fx
        forces[owner, 1] += fy
        forces[owner, 2] += fz
        xx, yy, zz = xx - x * fx, yy - y * fy, zz - z * fz
        yz, xz, xy = yz - y * fz - z * fy, xz - x * fz - z * fx, xy - x * fy - y * fx
    if len(strain) == 1:
        for component, value in enumerate((xx, yy, zz, yz / 2, xz / 2, xy / 2)):
            strain[0, component] = value


@subroutine
def _times(rows: np.ndarray, row: int, matrix: np.ndarray, column: int) -> float:
    """(rows @ matrix)[row, column]"""
    return (
        rows[row, 0] * matrix[0, column] + rows[row, 1] * matrix[1, column] + rows[row, 2] * matrix[2, column]
    )
