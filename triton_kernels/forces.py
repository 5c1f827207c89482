"""The forces kernel, and the terms of the energy that depend on distances alone."""

import triton
import triton.language as tl

from symmforce.backends import weights as packed
from symmforce.triton_kernels.gradient import learned_gradient
from symmforce.triton_kernels.steps import density_row, edge_range, envelopes, geometry

AMPLITUDES = tl.constexpr(packed.AMPLITUDES)
DECAYS = tl.constexpr(packed.DECAYS)
REACH = tl.constexpr(packed.REACH)
WALL_START = tl.constexpr(packed.WALL_START)
WALL = tl.constexpr(packed.WALL)
COLUMNS = tl.constexpr(packed.REPULSION_COLUMNS)


@triton.jit(do_not_specialize=["rows", "pairs", "stresses"])
def forces_kernel(
    energies: tl.tensor,
    forces: tl.tensor,
    strain: tl.tensor,
    cotangent: tl.tensor,
    edges: tl.tuple,
    order: tl.tensor,
    elements: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    cutoff_pointer: tl.tensor,
    rows: tl.tensor,
    pairs: tl.tensor,
    stresses: tl.tensor,
    LAYOUT: tl.constexpr,
    ZBL: tl.constexpr,
    LONE: tl.constexpr,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Find g = ∂E/∂(neighbour vector) for a chunk of rows, and add up what follows from it.

    g comes from the density's `cotangent`, the repulsion and the lone-atom term. Adds to `energies`,
    `forces` (atoms, 3) and `strain` (atoms, 6), all in float64. An edge's r ⊗ g is shared by its two atoms
    if `stresses`, and otherwise left with the centre.

    A warp takes an atom and a thread an edge, so g never reaches memory. The centre's share is summed on
    chip, and an edge costs three atomics, which wait for no answer.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    atom = tl.load(order + row)
    cutoff = tl.load(cutoff_pointer)
    cotangent += density_row(row, 0, (LAYOUT.l_max + 1) * (LAYOUT.l_max + 1), LAYOUT.atoms) * LAYOUT.radial
    edge, end, remaining = edge_range(edges.first, edges.last, row, rows, SLOTS)
    zero = tl.full((ROWS, SLOTS, 1), 0, cutoff.dtype)
    energy, force, virial = zero, (zero, zero, zero), (zero, zero, zero, zero, zero, zero)
    if LONE:
        element = tl.load(elements + atom, atom >= 0, 0)
        lone, coordination_bar = lone_energy(
            edges, weights, constants, cutoff, element, edge, end, remaining, FLOOR
        )
        energy += tl.where(tl.arange(0, SLOTS)[None, :, None] == 0, lone, 0)

    while remaining > 0:
        live = edge < end
        distance, _d_distance, unit, _d_unit = geometry(edges.vectors, None, edge, live, cutoff, 3, False)
        pair = tl.load(edges.pair + edge, live, 0)
        envelope, slope, _curvature = envelopes(
            distance, cutoff, tl.load(constants.fade + pair), FLOOR, False
        )
        radial = weights.radial + pair * LAYOUT.radial, pairs * LAYOUT.radial, distance, envelope, slope
        distance_bar, unit_bar = learned_gradient(cotangent, radial, live, unit, FLOOR, LAYOUT)
        if LONE:
            distance_bar += coordination_bar * slope
        if ZBL:
            potential, potential_slope = repulsion(constants.repulsion, pair, distance, FLOOR)
            energy += tl.where(live, 0.5 * potential, 0)
            distance_bar += tl.where(live, 0.5 * potential_slope, 0)
        g = vector_gradient(distance, unit, distance_bar, unit_bar)

        neighbor = tl.load(edges.neighbor + edge, live, 0)
        outer = symmetric_product(distance, unit, g)
        scatter(forces, neighbor, g, -1, live)
        if stresses != 0:
            scatter(strain, neighbor, outer, 0.5, live)
        force, virial = added(force, g), added(virial, outer)
        edge += SLOTS
        remaining -= SLOTS

    scatter(energies, atom, over_slots((energy,)), 1, atom >= 0)
    scatter(forces, atom, over_slots(force), 1, atom >= 0)
    scatter(strain, atom, over_slots(virial), tl.where(stresses != 0, 0.5, 1), atom >= 0)


@triton.jit
def smooth_cutoff(x: tl.tensor, limit: tl.tensor, FLOOR: tl.constexpr) -> tl.tuple:
    """fc(x / limit) and its slope in x."""
    value, slope, _curvature = envelopes(x, limit, 0 * limit, FLOOR, False)
    return value, slope


@triton.jit
def lone_energy(
    edges: tl.tuple,
    weights: tl.tuple,
    constants: tl.tuple,
    cutoff: tl.tensor,
    element: tl.tensor,
    edge: tl.tensor,
    end: tl.tensor,
    remaining: tl.tensor,
    FLOOR: tl.constexpr,
) -> tl.tuple:
    """lone·fc(coordination / lone_range) of each atom, and its slope in the coordination."""
    total = tl.full(edge.shape, 0, cutoff.dtype)
    while remaining > 0:
        live = edge < end
        distance = geometry(edges.vectors, None, edge, live, cutoff, 3, False)[0]
        fade = tl.load(constants.fade + tl.load(edges.pair + edge, live, 0))
        total += envelopes(distance, cutoff, fade, FLOOR, False)[0]
        edge += edge.shape[1]
        remaining -= edge.shape[1]
    lone = tl.load(weights.lone + element)
    lone_range = tl.maximum(tl.load(constants.lone_range + element), 1e-6)
    alone, slope = smooth_cutoff(tl.sum(total, 1, keep_dims=True), lone_range, FLOOR)
    return lone * alone, lone * slope


@triton.jit
def repulsion(table: tl.tensor, pair: tl.tensor, distance: tl.tensor, FLOOR: tl.constexpr) -> tl.tuple:
    """`Repulsion.pair_energy` and its slope, from the table `Constants.repulsion`."""
    entries = table + COLUMNS * pair
    inverse = 1 / distance
    screened, screened_slope = 0.0, 0.0
    for i in tl.static_range(4):
        decay = tl.load(entries + DECAYS + i)
        term = tl.load(entries + AMPLITUDES + i) * tl.exp(-tl.minimum(decay * distance, 80)) * inverse
        screened += term
        screened_slope -= term * (decay + inverse)
    reach = tl.load(entries + REACH)
    inside = tl.maximum(tl.load(entries + WALL_START) - distance, 0)
    switch, switch_slope = smooth_cutoff(distance * distance, reach * reach, FLOOR)
    wall = tl.load(entries + WALL) * inside * inside
    slope = screened_slope * switch + screened * switch_slope * 2 * distance - 3 * wall
    return screened * switch + wall * inside, slope


@triton.jit
def vector_gradient(
    distance: tl.tensor, unit: tl.tuple, distance_bar: tl.tensor, unit_bar: tl.tuple
) -> tl.tuple:
    """The cotangent of the vector r·u, which is r̄·u + (ū - (ū·u)·u) / r."""
    inverse = 1 / distance
    x, y, z = unit_bar[0] * inverse, unit_bar[1] * inverse, unit_bar[2] * inverse
    along = distance_bar - (x * unit[0] + y * unit[1] + z * unit[2])
    return x + along * unit[0], y + along * unit[1], z + along * unit[2]


@triton.jit
def symmetric_product(distance: tl.tensor, unit: tl.tuple, g: tl.tuple) -> tl.tuple:
    """The symmetric part of r ⊗ g, in Voigt order."""
    x, y, z = distance * unit[0], distance * unit[1], distance * unit[2]
    yz, xz, xy = y * g[2] + z * g[1], x * g[2] + z * g[0], x * g[1] + y * g[0]
    return x * g[0], y * g[1], z * g[2], 0.5 * yz, 0.5 * xz, 0.5 * xy


@triton.jit
def added(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(left)):
        sums += (left[i] + right[i],)
    return sums


@triton.jit
def over_slots(values: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(values)):
        sums += (tl.sum(values[i], 1, keep_dims=True),)
    return sums


@triton.jit
def scatter(table: tl.tensor, atom: tl.tensor, values: tl.tuple, factor: tl.tensor, mask: tl.tensor) -> None:
    """table[atom] += factor·values, in float64."""
    for i in tl.static_range(len(values)):
        tl.atomic_add(
            table + len(values) * atom + i, (factor * values[i]).to(tl.float64), mask, sem="relaxed"
        )
