"""The kernels that build a Verlet list, follow the atoms with it, and turn it into edges.

A point is an atom or one of its periodic images, in float64. Points are sorted by bin, so an atom's
neighbours lie close together in memory. The atoms are taken in the rows of `order`, each of which names an
atom or is -1 as padding. Tiles are (rows, slots), with a slot for each candidate, so neighbouring threads
read neighbouring words.
"""

import triton
import triton.language as tl

from symmforce.limits import MAX_NEIGHBORS, MIN_DISTANCE
from symmforce.triton_kernels.status import COINCIDENT, CROWDED, STALE
from symmforce.triton_kernels.steps import load_triple

MOST_NEIGHBORS = tl.constexpr(MAX_NEIGHBORS)
LEAST_SQUARE = tl.constexpr(MIN_DISTANCE**2)
RUNS = tl.constexpr(9)  # the 27 bins around an atom are 9 runs of the sorted points


@triton.jit
def search_kernel(
    counts: tl.tensor,
    neighbors: tl.tensor,
    first: tl.tensor,
    points: tl.tensor,
    own_point: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    reach: tl.tensor,
    FILL: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Count the points within `reach` of each row's own point or, if FILL, list them from `first` on.

    The candidates are the runs from `starts` to `ends` (rows, RUNS). A prefix sum gives each of them its
    index, so there is no atomic and the list's order is always the same.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    center = tl.load(own_point + row)
    origin = load_triple(points + 3 * center.to(tl.int64), 1, center >= 0)
    limit = tl.load(reach) * tl.load(reach)
    found = tl.full((ROWS, 1), 0, tl.int32)
    for run in range(RUNS):
        start = tl.load(starts + row * RUNS + run, center >= 0, 0)
        end = tl.load(ends + row * RUNS + run, center >= 0, 0)
        point = start + tl.arange(0, SLOTS)[None, :]
        remaining = tl.max(end - start)
        while remaining > 0:
            _vector, square = separation(points, point, origin, point < end)
            near = (point < end) & (point != center) & (square < limit)
            if FILL:
                index = tl.load(first + row) + found + tl.cumsum(near.to(tl.int32), 1) - 1
                tl.store(neighbors + index, point, near)
            found += tl.sum(near.to(tl.int32), 1, keep_dims=True)
            point += SLOTS
            remaining -= SLOTS
    if not FILL:
        tl.store(counts + row, found)


@triton.jit(do_not_specialize=["count"])
def move_kernel(
    points: tl.tensor,
    status: tl.tensor,
    positions: tl.tensor,
    anchors: tl.tensor,
    owners: tl.tensor,
    shifts: tl.tensor,
    box: tl.tuple,
    count: tl.tensor,
    POINTS: tl.constexpr,
) -> None:
    """points = positions[owners] + shifts·cell, with a thread for each point.

    The list is STALE if an atom lies further than the `Box` allows from anchor·deformation, where its anchor
    is its position when the list was built.
    """
    point = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    live = point < count
    owner = tl.load(owners + point, live, 0)
    position = load_triple(positions + 3 * owner, 1, live)
    anchor = load_triple(anchors + 3 * owner, 1, live)
    shift = load_triple(shifts + 3 * point, 1, live)
    square = 0.0
    for axis in tl.static_range(3):
        tl.store(points + 3 * point + axis, position[axis] + times_column(shift, box.cell + axis), live)
        moved = position[axis] - times_column(anchor, box.deformation + axis)
        square += moved * moved
    allowed = tl.load(box.allowed)
    tl.store(status + STALE + 0 * point, 1, live & ~(tl.sqrt(square) <= allowed))


@triton.jit(do_not_specialize=["atoms", "species", "capacity"])
def edges_kernel(
    edges: tl.tuple,
    status: tl.tensor,
    order: tl.tensor,
    own_point: tl.tensor,
    first: tl.tensor,
    neighbors: tl.tensor,
    points: tl.tensor,
    owners: tl.tensor,
    elements: tl.tensor,
    cutoff: tl.tensor,
    atoms: tl.tensor,
    species: tl.tensor,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Write `edges` for a chunk of rows: the listed neighbours that are within the cutoff at present.

    Vectors are formed in float64 and then rounded. A row has room for `capacity` edges, and they are packed
    at its start, so that the costly kernels do no work for the skin. A stale list gives no edges.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    atom, center = tl.load(order + row), tl.load(own_point + row)
    origin = load_triple(points + 3 * center.to(tl.int64), 1, atom >= 0)
    first_pair = tl.load(elements + atom, atom >= 0, 0) * species
    limit = tl.load(cutoff) * tl.load(cutoff)
    start, end = tl.load(first + row), tl.load(first + row + 1)
    entry = start + tl.arange(0, SLOTS)[None, :]
    remaining = tl.where(tl.load(status + STALE) == 0, tl.max(end - start), 0)
    filled = row * capacity
    while remaining > 0:
        point = tl.load(neighbors + entry, entry < end, 0)
        vector, square = separation(points, point, origin, entry < end)
        near = (entry < end) & (square < limit)
        neighbor = tl.load(owners + point, near, 0)
        touching = near & (square < LEAST_SQUARE)
        code = (atoms - atom).to(tl.float64) * atoms - neighbor
        tl.atomic_max(status + COINCIDENT + 0 * entry, code, touching, sem="relaxed")
        near &= ~touching

        edge = filled + tl.cumsum(near.to(tl.int32), 1) - 1
        for axis in tl.static_range(3):
            tl.store(edges.vectors + 3 * edge + axis, vector[axis].to(edges.vectors.dtype.element_ty), near)
        tl.store(edges.neighbor + edge, neighbor, near)
        tl.store(edges.pair + edge, first_pair + tl.load(elements + neighbor, near, 0), near)
        filled += tl.sum(near.to(tl.int32), 1, keep_dims=True)
        entry += SLOTS
        remaining -= SLOTS
    tl.store(edges.first + row, row * capacity)
    tl.store(edges.last + row, filled)
    tl.store(status + CROWDED + 0 * row, 1, filled - row * capacity > MOST_NEIGHBORS)


@triton.jit
def separation(points: tl.tensor, point: tl.tensor, origin: tl.tuple, mask: tl.tensor) -> tl.tuple:
    """The vector from the origin to a point, and its square."""
    x, y, z = load_triple(points + 3 * point.to(tl.int64), 1, mask)
    x, y, z = x - origin[0], y - origin[1], z - origin[2]
    return (x, y, z), x * x + y * y + z * z


@triton.jit
def times_column(vector: tl.tuple, column: tl.tensor) -> tl.tensor:
    """A row vector times one column of a 3 × 3 matrix."""
    return vector[0] * tl.load(column) + vector[1] * tl.load(column + 3) + vector[2] * tl.load(column + 6)
