"""The kernels that turn a batch's edges into a chunk's, and a loss on its outputs into tangents."""

import triton
import triton.language as tl

from symmforce.backends import interface
from symmforce.triton_kernels.forces import smooth_cutoff
from symmforce.triton_kernels.steps import edge_range, envelopes, geometry, load_triple

SATURATION = tl.constexpr(interface.SATURATION)


@triton.jit(do_not_specialize=["residents", "capacity"])
def gather_kernel(
    edges: tl.tuple,
    order: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    base: tl.tensor,
    resident: tl.tuple,
    visiting: tl.tuple,
    residents: tl.int64,
    capacity: tl.tensor,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Write `edges` for a chunk of rows, as `edges_kernel` does, from edges that are known already.

    An atom's run from `first` to `last`. The first `residents` edges lie in `resident`, and the others in
    `visiting`. Their neighbours count from the atom's `base`.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    atom = tl.load(order + row)
    start = tl.load(first + atom, atom >= 0, 0)
    shift = tl.load(base + atom, atom >= 0, 0)
    count = (tl.load(last + atom, atom >= 0, 0) - start).to(tl.int32)
    slot = 0 * row + tl.arange(0, SLOTS)[None, :]
    remaining = tl.max(count)
    while remaining > 0:
        live, source, target = slot < count, start + slot, row * capacity + slot
        here, there = live & (source < residents), live & (source >= residents)
        for axis in tl.static_range(3):
            component = tl.load(resident.vectors + 3 * source + axis, here, 0)
            component += tl.load(visiting.vectors + 3 * (source - residents) + axis, there, 0)
            tl.store(edges.vectors + 3 * target + axis, component, live)
        neighbor = tl.load(resident.neighbor + source, here, 0) + tl.load(
            visiting.neighbor + source - residents, there, 0
        )
        tl.store(edges.neighbor + target, shift + neighbor, live)
        pair = tl.load(resident.pair + source, here, 0) + tl.load(
            visiting.pair + source - residents, there, 0
        )
        tl.store(edges.pair + target, pair, live)
        slot += SLOTS
        remaining -= SLOTS
    tl.store(edges.first + row, row * capacity)
    tl.store(edges.last + row, row * capacity + count)


@triton.jit
def loss_kernel(
    cotangents: tl.tuple, losses: tl.tensor, totals: tl.tuple, table: tl.tuple, ATOMS: tl.constexpr
) -> None:
    """`loss.loss_and_gradient`, with a program for each frame. It adds the squared loss to `losses[0]`.

    A frame's targets and weights are rows of 8: its energy, its six strain gradients, and nothing.
    """
    frame = tl.program_id(0)
    start = tl.load(table.frames + 2 * frame)
    end = tl.load(table.frames + 2 * frame + 1)
    lane = tl.arange(0, ATOMS)[:, None]
    column = tl.arange(0, 8)[None, :]
    is_strain = (column > 0) & (column < 7)
    sums = tl.zeros((ATOMS, 8), tl.float64)
    squares = tl.zeros((ATOMS, 8), tl.float64)
    first = start
    while first < end:
        atom = first + lane
        live, is_force = atom < end, (atom < end) & (column < 3)
        sums += tl.load(totals.energies + atom + 0 * column, live & (column == 0), 0)
        sums += tl.load(totals.strain_gradients + 6 * atom + column - 1, live & is_strain, 0)
        errors = tl.load(totals.forces + 3 * atom + column, is_force, 0)
        errors -= tl.load(table.force_targets + 3 * atom + column, is_force, 0)
        weighted = errors * tl.load(table.force_weights + atom, live, 0)
        tl.store(cotangents.forces + 3 * atom + column, 2 * weighted, is_force)
        squares += weighted * errors
        first += ATOMS
    error = tl.sum(sums, 0, keep_dims=True) - tl.load(table.frame_targets + 8 * frame + column)
    slope = 2 * error * tl.load(table.frame_weights + 8 * frame + column)
    tl.atomic_add(losses, tl.sum(squares) + 0.5 * tl.sum(slope * error), sem="relaxed")
    first = start
    while first < end:
        atom = first + lane
        tl.store(cotangents.energies + atom + 0 * column, slope, (atom < end) & (column == 0))
        tl.store(cotangents.strain_gradients + 6 * atom + column - 1, slope, (atom < end) & is_strain)
        first += ATOMS


@triton.jit
def demand_kernel(
    forces_bar: tl.tensor, losses: tl.tensor, forces: tl.tensor, table: tl.tuple, BLOCK: tl.constexpr
) -> None:
    """`demand.add_penalties`, with a program for each direction. It adds the penalty to `losses[1]`.

    A row of `demands` has the structure's first force component, their number, and the direction's start.
    """
    demand = tl.program_id(0)
    start, count, stored = load_triple(table.demands + 3 * demand, 1, demand >= 0)
    along = tl.zeros((BLOCK,), tl.float64)
    done = 0
    while done < count:
        index = done + tl.arange(0, BLOCK)
        direction = tl.load(table.directions + stored + index, index < count, 0)
        along += direction * tl.load(forces + start + index, index < count, 0)
        done += BLOCK
    lacking = tl.maximum(tl.load(table.demand_limits + 2 * demand) - tl.sum(along), 0)
    weight = tl.load(table.demand_limits + 2 * demand + 1)
    softening = 1 + lacking * lacking / (SATURATION * SATURATION)
    weighted = weight * lacking / softening
    tl.atomic_add(losses + 1, weight * SATURATION * SATURATION * tl.log(softening), sem="relaxed")
    done = 0
    while done < count:
        index = done + tl.arange(0, BLOCK)
        direction = tl.load(table.directions + stored + index, index < count, 0)
        tl.atomic_add(forces_bar + start + index, -2 * weighted * direction, index < count, sem="relaxed")
        done += BLOCK


@triton.jit(do_not_specialize=["rows", "species"])
def tangents_kernel(
    d_vectors: tl.tensor,
    cotangents: tl.tuple,
    edges: tl.tuple,
    order: tl.tensor,
    elements: tl.tensor,
    constants: tl.tuple,
    cutoff_pointer: tl.tensor,
    rows: tl.tensor,
    species: tl.tensor,
    LONE: tl.constexpr,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The transpose of `forces_kernel`'s sums: the loss's derivative in each g becomes the edge's tangent.

    With LONE, the first `species` atoms are the isolated ones. An element's lone-atom term falls by what the
    network gives that atom, so the atom's seed takes up that term's gradient.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    atom, cutoff = tl.load(order + row), tl.load(cutoff_pointer)
    own = load_triple(cotangents.forces + 3 * atom, 1, atom >= 0)
    xx, yy, zz = load_triple(cotangents.strain_gradients + 6 * atom, 1, atom >= 0)
    yz, xz, xy = load_triple(cotangents.strain_gradients + 6 * atom + 3, 1, atom >= 0)
    edge, end, remaining = edge_range(edges.first, edges.last, row, rows, SLOTS)
    coordination = tl.full((ROWS, SLOTS, 1), 0, cutoff.dtype)
    d_coordination = coordination
    while remaining > 0:
        live = edge < end
        x, y, z = load_triple(edges.vectors + 3 * edge, 1, live)
        far = load_triple(cotangents.forces + 3 * tl.load(edges.neighbor + edge, live, 0), 1, live)
        d_x = (own[0] - far[0] + xx * x + 0.5 * (xy * y + xz * z)).to(cutoff.dtype)
        d_y = (own[1] - far[1] + yy * y + 0.5 * (xy * x + yz * z)).to(cutoff.dtype)
        d_z = (own[2] - far[2] + zz * z + 0.5 * (xz * x + yz * y)).to(cutoff.dtype)
        tl.store(d_vectors + 3 * edge, d_x, live)
        tl.store(d_vectors + 3 * edge + 1, d_y, live)
        tl.store(d_vectors + 3 * edge + 2, d_z, live)
        if LONE:
            distance, _d_distance, unit, _d_unit = geometry(edges.vectors, None, edge, live, cutoff, 3, False)
            fade = tl.load(constants.fade + tl.load(edges.pair + edge, live, 0))
            envelope, slope, _curvature = envelopes(distance, cutoff, fade, FLOOR, False)
            coordination += envelope
            d_coordination += slope * (unit[0] * d_x + unit[1] * d_y + unit[2] * d_z)
        edge += SLOTS
        remaining -= SLOTS
    if LONE:
        element = tl.load(elements + atom, atom >= 0, 0)
        lone_range = tl.load(constants.lone_range + element)
        alone, rate = smooth_cutoff(
            tl.sum(coordination, 1, keep_dims=True), tl.maximum(lone_range, 1e-6), FLOOR
        )
        counts = (atom >= species) & (lone_range > 0)
        lone_bar = tl.load(cotangents.energies + atom, counts, 0) * alone
        lone_bar += rate * tl.sum(d_coordination, 1, keep_dims=True)
        tl.atomic_add(cotangents.energies + element, -lone_bar, counts, sem="relaxed")
