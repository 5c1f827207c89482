"""A force call, shared among threads so that its bits do not depend on their number.

The atoms are cut into tiles. Any thread may claim the next tile, pick its neighbours from the Verlet list,
and leave its g = ∂E/∂(edge vector) in one of a few buffers, which are used in turn. The main thread alone
adds the buffers to the forces, in order. It waits only for tiles that have been claimed, so a thread that
starts late or never holds nothing up.

A model with messages or charges takes several passes over the tiles, each of which ends before the next
begins. Tiles are numbered on from one pass to the next, so that a number is never claimed twice.
"""

from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.kernels.mlp import BLOCK
from symmforce.backends.cpu.loops.compiling import subroutine
from symmforce.backends.cpu.loops.intrinsics import atomic_load, atomic_store, call_kernel, compare_and_swap
from symmforce.backends.cpu.loops.verlet import Candidates, Points
from symmforce.backends.totals import Totals

TILE = 2 * BLOCK  # atoms
ROWS = TILE + 1  # of each buffer in the arrays by atom. The last marks where the tile's edges end.

# The entries of `TileBuffers.counters`, each on a cache line of its own.
NEXT_TILE = 0  # the lowest tile that no thread has claimed
FIRST_BLOCKED_TILE = 8  # the lowest tile that has no free buffer yet
STOP = 16  # 1 when the other threads should return
WANTS_NOVELTY = 24  # 1 in the last pass of a force call whose uncertainty is needed
PASS = WANTS_NOVELTY + 1
FINISHED = 32  # From here on, each buffer has one entry: 1 + the last tile that was written to it.

# The columns of `SharedState.calls`: the addresses of a kernel and of its arguments, what the pass does, and
# whether the loop pauses before it.
KERNEL, ARGUMENTS, KIND, PAUSES = range(4)
SENDING, BORN_PASS, FIRST_PULLBACK, LATER_PULLBACK = range(4)


class TileBuffers(NamedTuple):
    """Room for the edges and results of a few tiles, end to end, under the names of the kernel `sites`."""

    counters: np.ndarray
    closest: np.ndarray  # (buffers,) the square of the tile's shortest distance
    neighbor: np.ndarray  # (edges,) uint32, the point at the far end
    far_site: np.ndarray  # (edges,) int32, the atom at the far end, for a model with messages
    site: np.ndarray  # (rows,) int32, the atom, likewise
    element: np.ndarray  # (rows,)
    first: np.ndarray  # (rows,)
    energy: np.ndarray  # (rows,)
    novelty: np.ndarray  # (rows,)
    pair: np.ndarray  # (edges,)
    vectors: np.ndarray  # (edges, 3)
    vectors_bar: np.ndarray  # (edges, 3) g


class ChargeBuffers(NamedTuple):
    """They have no rows for a model without charges."""

    forces: np.ndarray  # (atoms, 3) what the host has found, for the loop to add
    strain_gradient: np.ndarray  # (6,) likewise, but only under a barostat
    moments: np.ndarray  # (atoms, 4, 3) what the loop finds for the Born charges, as `cpu.born` describes


class SharedState(NamedTuple):
    """All that the threads of a force call have in common."""

    points: Points
    candidates: Candidates
    buffers: TileBuffers
    offsets: np.ndarray  # (elements,) eV
    cutoff: float
    calls: np.ndarray  # a row for each pass, and then one for the last pass with the novelty
    charges: ChargeBuffers


def tile_buffers(count: int, most_candidates: int, dtype: np.dtype) -> TileBuffers:
    rows = count * ROWS
    edges = count * (TILE * most_candidates + 1)
    return TileBuffers(
        counters=np.zeros(FINISHED + count, np.int64),
        closest=np.empty(count),
        neighbor=np.empty(edges, np.uint32),
        far_site=np.empty(edges, np.int32),
        site=np.zeros(rows, np.int32),
        element=np.zeros(rows, np.int64),
        first=np.zeros(rows, np.int64),
        energy=np.zeros(rows, dtype),
        novelty=np.zeros(rows, dtype),
        pair=np.empty(edges, np.int32),
        vectors=np.empty((edges, 3), dtype),
        vectors_bar=np.empty((edges, 3), dtype),
    )


@subroutine
def tile_count(shared: SharedState) -> int:
    return (len(shared.candidates.center) + TILE - 1) // TILE


@subroutine
def pass_count(shared: SharedState) -> int:
    return len(shared.calls) - 1


@subroutine
def _locate(shared: SharedState, tile: int) -> tuple[int, int, int]:
    """A tile's buffer, its first centre, and the number of its centres."""
    start = tile % tile_count(shared) * TILE
    return tile % len(shared.buffers.closest), start, min(TILE, len(shared.candidates.center) - start)


@subroutine
def compute_next_tile(shared: SharedState, thread: int) -> bool:
    """Claim a tile and fill its buffer. The answer is False if no tile can be claimed just now."""
    counters = shared.buffers.counters
    tile = atomic_load(counters, NEXT_TILE)
    if tile >= atomic_load(counters, FIRST_BLOCKED_TILE):
        return False
    if not compare_and_swap(counters, NEXT_TILE, tile, tile + 1):
        return False
    buffer, start, count = _locate(shared, tile)
    _pick_neighbors(shared, buffer, start, count)
    if pass_count(shared) > 1:
        _address_messages(shared, buffer, start, count)
    call = counters[PASS] + counters[WANTS_NOVELTY]
    first_row = buffer * ROWS
    call_kernel(
        shared.calls[call, KERNEL], shared.calls[call, ARGUMENTS], first_row, first_row + count, 0, thread
    )
    atomic_store(counters, FINISHED + buffer, tile + 1)
    return True


@subroutine
def _pick_neighbors(shared: SharedState, buffer: int, start: int, count: int) -> None:
    """Keep the candidates within the cutoff.

    To spare a branch, each is written, and overwritten if it is not.
    """
    points, candidates, buffers = shared.points, shared.candidates, shared.buffers
    position, vectors = points.position, buffers.vectors
    limit = shared.cutoff**2
    closest = np.inf
    edge = np.uint64(buffer * (len(vectors) // len(buffers.closest)))
    buffers.first[buffer * ROWS] = edge
    for member in range(count):
        center = start + member
        i = candidates.center[center]
        xi, yi, zi = position[i, 0], position[i, 1], position[i, 2]
        first_pair = points.element[i] * len(shared.offsets)
        for candidate in range(np.uint64(candidates.first[center]), np.uint64(candidates.first[center + 1])):
            j = candidates.point[candidate]
            x, y, z = position[j, 0] - xi, position[j, 1] - yi, position[j, 2] - zi
            vectors[edge, 0], vectors[edge, 1], vectors[edge, 2] = x, y, z
            buffers.pair[edge] = first_pair + points.element[j]
            buffers.neighbor[edge] = j
            square = x * x + y * y + z * z
            closest = square if square < closest else closest
            edge += np.uint64(square < limit)
        buffers.first[buffer * ROWS + member + 1] = edge
        buffers.element[buffer * ROWS + member] = points.element[i]
    buffers.closest[buffer] = closest


@subroutine
def _address_messages(shared: SharedState, buffer: int, start: int, count: int) -> None:
    """A periodic image sends what its atom sends."""
    owner, buffers = shared.points.owner, shared.buffers
    for member in range(count):
        buffers.site[buffer * ROWS + member] = owner[shared.candidates.center[start + member]]
    if pass_count(shared) == 2:  # The passes of charges alone read nothing of a neighbour.
        return
    for edge in range(buffers.first[buffer * ROWS], buffers.first[buffer * ROWS + count]):
        buffers.far_site[edge] = owner[buffers.neighbor[edge]]


@subroutine
def collect_tile(totals: Totals, shared: SharedState, tile: int) -> float:
    """Add a finished tile to the points' forces and to the totals, and return its `closest`."""
    points, buffers = shared.points, shared.buffers
    force, gradient, first = points.force, buffers.vectors_bar, buffers.first
    buffer, start, count = _locate(shared, tile)
    kind = shared.calls[buffers.counters[PASS], KIND]
    if kind == BORN_PASS:
        _add_moments(shared, buffer, count)
    for member in range(count if kind >= FIRST_PULLBACK else 0):
        i = shared.candidates.center[start + member]
        atom = points.owner[i]
        row = buffer * ROWS + member
        edges = range(np.uint64(first[row]), np.uint64(first[row + 1]))
        fx, fy, fz = 0.0, 0.0, 0.0
        for edge in edges:
            j = buffers.neighbor[edge]
            gx, gy, gz = gradient[edge, 0], gradient[edge, 1], gradient[edge, 2]
            force[j, 0], force[j, 1], force[j, 2] = force[j, 0] - gx, force[j, 1] - gy, force[j, 2] - gz
            fx, fy, fz = fx + gx, fy + gy, fz + gz
        force[i, 0], force[i, 1], force[i, 2] = force[i, 0] + fx, force[i, 1] + fy, force[i, 2] + fz
        so_far = totals.energies[atom] if kind == LATER_PULLBACK else shared.offsets[buffers.element[row]]
        totals.energies[atom] = so_far + buffers.energy[row]
        if buffers.counters[WANTS_NOVELTY]:
            _add_novelty(totals.novelty_sums, shared, row, atom)
        if len(totals.strain_gradients) > 1:
            for edge in edges:
                other = points.owner[buffers.neighbor[edge]]
                _add_edge_strain(totals.strain_gradients, atom, other, buffers.vectors, gradient, edge)
    return buffers.closest[buffer]


@subroutine
def _add_moments(shared: SharedState, buffer: int, count: int) -> None:
    buffers, moments = shared.buffers, shared.charges.moments
    for row in range(buffer * ROWS, buffer * ROWS + count):
        for edge in range(np.uint64(buffers.first[row]), np.uint64(buffers.first[row + 1])):
            i, j = buffers.site[row], buffers.far_site[edge]
            for b in range(3):
                g = buffers.vectors_bar[edge, b]
                for a in range(3):
                    moments[j, a, b] -= buffers.vectors[edge, a] * g
                moments[j, 3, b] += g
                moments[i, 3, b] -= g


@subroutine
def _add_novelty(sums: np.ndarray, shared: SharedState, row: int, atom: int) -> None:
    """A neighbour's novelty may not be known yet, so each atom hands its own out along its edges."""
    buffers = shared.buffers
    vectors, first = buffers.vectors, buffers.first
    inverse_cutoff = 1 / shared.cutoff
    own = buffers.novelty[row]
    weights = 0.0
    count = 0.0
    for edge in range(np.uint64(first[row]), np.uint64(first[row + 1])):
        x = np.sqrt(vectors[edge, 0] ** 2 + vectors[edge, 1] ** 2 + vectors[edge, 2] ** 2) * inverse_cutoff
        weight = (1 - x) ** 3
        sums[shared.points.owner[buffers.neighbor[edge]], 1] += weight * own
        weights += weight
        count += 1 - x**8
    sums[atom, 0] = own
    sums[atom, 2] = weights
    sums[atom, 3] = count


@subroutine
def _add_edge_strain(
    strain: np.ndarray, i: int, j: int, vectors: np.ndarray, gradient: np.ndarray, edge: int
) -> None:
    """Give each end of an edge half of the symmetric part of its r ⊗ g."""
    gx, gy, gz = gradient[edge, 0], gradient[edge, 1], gradient[edge, 2]
    x, y, z = vectors[edge, 0] / 4, vectors[edge, 1] / 4, vectors[edge, 2] / 4
    half = 2 * x * gx, 2 * y * gy, 2 * z * gz, y * gz + z * gy, x * gz + z * gx, x * gy + y * gx
    for component in range(6):
        strain[i, component] += half[component]
        strain[j, component] += half[component]
