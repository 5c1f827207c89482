"""The Verlet list on the CPU: the search that fills it, and the job that keeps its points in place."""

from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Span
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.lanes import (
    Lanes,
    as_real,
    clamp,
    picked,
    plain_function,
    sqrt,
    total,
    zeros,
)
from symmforce.backends.cpu.compiler.tracing import Variable, choose, flag, loop
from symmforce.backends.cpu.stepping.arguments import AXES, EngineForm, batches, rows_of, times, unit_vector

PLACE = Span(0, 4)  # A point's position is padded with a 0.
DEFORMATION, ALLOWED = 0, 1  # among the `orders`: D since the search, and the square of `allowed_motion`


class SearchForm(NamedTuple):
    def arguments(self) -> Declarations:
        indices = Array((0,), integer=np.int32)
        return {
            "place": Array((0, 4)),
            **dict.fromkeys(("center", "counts", "candidates"), indices),
            "capacity": int,
            "reach": float,
            "shape": Array((3,), integer=np.int64),
            "bins": Array((0,), integer=np.int64),  # of each point, sorted
            "starts": Array((0,), integer=np.int64),  # Bin b holds the points from starts[b] on.
        }


def search(form: SearchForm, given: Any, work: Work) -> None:
    """List the points within `reach` of each centre, and count them even if they do not fit into its row.

    `shape` counts the bins along each axis. They are at least `reach` wide, and wrap around along x and y.
    """
    nx, ny, nz = (given.shape[axis] for axis in range(3))
    for center in loop(work.stop, work.start):
        i, found, row = given.center[center], Variable(0), given.candidates[given.capacity * center :]
        own, place = given.bins[i], given.place[i, PLACE]
        x, y, z = own // (ny * nz), own // nz % ny, own % nz
        for a in loop(nx.at_most(3)):
            for b in loop(ny.at_most(3)):
                column = ((x + a + nx - 1) % nx * ny + (y + b + ny - 1) % ny) * nz
                for j in loop(
                    given.starts[column + (z + 2).at_most(nz)], given.starts[column + choose(z > 0, z - 1, 0)]
                ):
                    apart = given.place[j, PLACE] - place
                    # Every point is written and only some are counted, so there is no branch to mispredict.
                    row[found.value.at_most(given.capacity - 1)] = j
                    is_near = flag(total(apart * apart) < given.reach * given.reach)
                    found.value += choose(i.equals(j), 0, is_near)
        given.counts[center] = found.value


def plan_check(given: Any) -> None:
    """`verlet.allowed_motion`."""
    change = [now - then for now, then in zip(rows_of(given.cell), rows_of(given.built_cell), strict=True)]
    deformation = [
        times(row, change) + unit_vector(axis) for axis, row in enumerate(rows_of(given.inverse_cell))
    ]
    least = zeros() + np.inf
    for a in range(3):
        given.orders[DEFORMATION, a, AXES] = deformation[a]
        products = sum((picked(row, [a]) * row for row in deformation), zeros(3))
        least = clamp(2 * picked(products, [a]) - total(plain_function("fabs", products)), high=least)
    allowed = clamp((sqrt(clamp(least, 0.0)) * (given.cutoff + given.skin) - given.cutoff) * 0.5, 0.0)
    given.orders[ALLOWED, 0, 0] = allowed * allowed


def place_points(form: EngineForm, given: Any, work: Work) -> None:
    """Put the points where their owners now are, and count those that have moved too far, or by NaN."""
    cell = rows_of(given.cell)
    deformation = rows_of(given.orders[DEFORMATION])
    allowed = given.orders[ALLOWED, 0, 0]
    for batch, start, stop in batches(work, given.points):
        inside = Variable(0)
        for point in loop(stop, start):
            owner = given.owner[point]
            position = given.positions[owner, AXES]
            given.place[point, AXES] = position + times(given.shift[point, AXES], cell)
            moved = position - times(given.built_positions[owner, AXES], deformation)
            inside.value += flag(total(moved * moved) < allowed)
        given.sums[batch, 0] = as_real(stop - start - inside.value)


def strays_in(sums: Lanes) -> Lanes:
    return picked(sums, [0])
