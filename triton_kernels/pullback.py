"""The pullback kernel, and the steps that only it takes. `name_bar` is the cotangent of `name`."""

import triton
import triton.language as tl

from symmforce.triton_kernels.steps import (
    density_row,
    edge_range,
    envelopes,
    gaussians,
    geometry,
    harmonics,
    linear_factor,
    matmul,
)

NO_ROW = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["atoms", "pairs", "edges", "slabs"])
def pullback_kernel(
    vectors_bar: tl.tensor,
    radial_bar: tl.tensor,
    cotangent: tl.tensor,
    edges: tl.tensor,
    slabs: tl.tensor,
    vectors: tl.tensor,
    radial: tl.tensor,
    d_vectors: tl.tensor,
    d_radial: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    pair: tl.tensor,
    fade: tl.tensor,
    cutoff_pointer: tl.tensor,
    factors: tl.tensor,
    atoms: tl.tensor,
    pairs: tl.tensor,
    K: tl.constexpr,
    L_MAX: tl.constexpr,
    WIDTH: tl.constexpr,
    FLOOR: tl.constexpr,
    DUAL: tl.constexpr,
    GROUP: tl.constexpr,
    ATOMS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_LM: tl.constexpr,
) -> None:
    """Jᵀ·C or, if DUAL, its derivative along v, which is ∂(C·J·v)/∂x because Hessians are symmetric.

    Reads what the density kernel reads, and C = `cotangent`. Writes any `vectors_bar`
    (blocks, edges, WIDTH), one part per block of the basis, and adds to `radial_bar` (slabs, 3, pairs, K).
    The launcher sums both over their first axis.

    A program keeps a block of C on chip while it takes the atoms' edges SLOTS at a time. The products
    Y·C and R·Cᵀ are the cotangents of R and Y, and the rest is elementwise. Programs stride over the
    atoms, so they are few enough for each to have slabs of its own: no two atomics then meet.
    """
    LM: tl.constexpr = (L_MAX + 1) * (L_MAX + 1)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, None, :]
    lm = tl.program_id(2) * BLOCK_LM + tl.arange(0, BLOCK_LM)
    lm_down, lm_across = lm[None, :, None], lm[None, None, :]
    cutoff, plane = tl.load(cutoff_pointer), pairs.to(tl.int64) * K

    tile = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, ATOMS)[:, None, None]
    slab = ((tile * ATOMS + lane) * tl.num_programs(2) + tl.program_id(2)) % slabs
    radial_bar += slab * 3 * plane + k
    if vectors_bar is not None:
        vectors_bar += (tl.program_id(1) * tl.num_programs(2) + tl.program_id(2)).to(tl.int64) * edges * WIDTH

    while tile * ATOMS < atoms:
        atom = tile * ATOMS + lane
        inside = (atom < atoms) & (lm_down < LM) & (k < K)
        block = tl.load(cotangent + density_row(atom, lm_down, LM, GROUP) * K + k, inside, 0)
        edge, end, remaining = edge_range(first, last, atom, atoms, SLOTS)
        while remaining > 0:
            live = edge < end
            row = tl.load(pair + edge, live, 0).to(tl.int64)
            distance, d_distance, unit, d_unit = geometry(vectors, d_vectors, edge, live, cutoff, WIDTH, DUAL)
            function_bar, d_function_bar = block, 0.0
            if L_MAX > 0:
                harmonic, d_harmonic = harmonics(factors, lm_across, unit, d_unit, L_MAX, DUAL)
                function_bar = matmul(harmonic, block)
                if DUAL:
                    d_function_bar = matmul(d_harmonic, block)

            envelope = envelopes(distance, cutoff, tl.load(fade + row), FLOOR, DUAL)
            values, tangents = gaussians(
                distance, d_distance, radial, d_radial, row * K + k, plane, live & (k < K), FLOOR, DUAL
            )
            function, d_function, distance_bar, d_distance_bar, parameters_bar = radial_pullback(
                function_bar, d_function_bar, envelope, d_distance, values, tangents, DUAL
            )
            add_by_pair(radial_bar, parameters_bar, tl.where(live, row, NO_ROW).to(tl.int32), plane, k < K, K)

            if vectors_bar is None:
                pass
            elif WIDTH == 1:
                tl.store(vectors_bar + edge, d_distance_bar if DUAL else distance_bar, live)
            else:
                unit_bar, d_unit_bar = (0.0, 0.0, 0.0), (0.0, 0.0, 0.0)
                if L_MAX > 0:
                    unit_bar, d_unit_bar = angular_pullback(
                        function, d_function, block, factors, lm_across, unit, d_unit, L_MAX, DUAL
                    )
                store_vector(
                    vectors_bar + 3 * edge,
                    live,
                    (distance, unit, distance_bar, unit_bar),
                    (d_distance, d_unit, d_distance_bar, d_unit_bar),
                    DUAL,
                )
            edge += SLOTS
            remaining -= SLOTS
        tile += tl.num_programs(0)


@triton.jit
def radial_pullback(
    function_bar: tl.tensor,
    d_function_bar: tl.tensor,
    envelope_derivatives: tl.tuple,
    d_distance: tl.tensor,
    values: tl.tuple,
    tangents: tl.tuple,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """R = weight·gaussian·envelope, and the cotangents of the distance and of (weight, eta, Fs).

    If DUAL, the last is replaced by its derivative.
    """
    envelope, slope, curvature = envelope_derivatives
    weight, offset, gaussian, rate = values
    bare = weight * gaussian
    function = bare * envelope
    function_slope = bare * slope + function * rate
    exponent_bar = function_bar * function
    distance_bar = tl.sum(function_bar * function_slope, 2, keep_dims=True)
    if DUAL:
        d_weight, d_offset, d_gaussian, d_rate = tangents
        d_envelope, d_slope = slope * d_distance, curvature * d_distance
        d_bare = d_weight * gaussian + weight * d_gaussian
        d_function = d_bare * envelope + bare * d_envelope
        d_function_slope = d_bare * slope + bare * d_slope + d_function * rate + function * d_rate
        d_exponent_bar = d_function_bar * function + function_bar * d_function
        d_distance_bar = d_function_bar * function_slope + function_bar * d_function_slope
        d_distance_bar = tl.sum(d_distance_bar, 2, keep_dims=True)
        parameters_bar = (
            d_function_bar * gaussian * envelope
            + function_bar * (d_gaussian * envelope + gaussian * d_envelope),
            -offset * (d_exponent_bar * offset + 2 * exponent_bar * d_offset),
            -(d_exponent_bar * rate + exponent_bar * d_rate),
        )
    else:
        d_function, d_distance_bar = 0.0, 0.0
        parameters_bar = (
            function_bar * gaussian * envelope,
            -exponent_bar * offset * offset,
            -exponent_bar * rate,
        )
    return function, d_function, distance_bar, d_distance_bar, parameters_bar


@triton.jit
def add_by_pair(
    slab: tl.tensor, terms: tl.tuple, row: tl.tensor, plane: tl.tensor, mask: tl.tensor, K: tl.constexpr
) -> None:
    """Add each edge's three terms to its row of the slab, in one round per distinct pair of an atom.

    An address gets one sum per round, always from the same thread, which fixes the order of additions.
    """
    lowest = tl.min(row, 1, keep_dims=True)
    while tl.min(lowest) < NO_ROW:
        chosen = row == lowest
        target, wanted = slab + lowest.to(tl.int64) * K, mask & (lowest < NO_ROW)
        for i in tl.static_range(3):
            total = tl.sum(tl.where(chosen, terms[i], 0), 1, keep_dims=True)
            tl.atomic_add(target + i * plane, total, wanted, sem="relaxed")
        row = tl.where(chosen, NO_ROW, row)
        lowest = tl.min(row, 1, keep_dims=True)


@triton.jit
def angular_pullback(
    function: tl.tensor,
    d_function: tl.tensor,
    block: tl.tensor,
    factors: tl.tensor,
    lm: tl.tensor,
    unit: tl.tuple,
    d_unit: tl.tuple,
    L_MAX: tl.constexpr,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """The cotangent of the unit vector, Σ_lm (R·Cᵀ)_lm·∇Y_lm, and if DUAL its derivative."""
    transposed = tl.permute(block, (0, 2, 1))
    value, d_value = matmul(function, transposed), 0.0
    if DUAL:
        d_value = matmul(d_function, transposed)
    return harmonics_pullback(value, d_value, factors, lm, unit, d_unit, L_MAX, DUAL)


@triton.jit
def harmonics_pullback(
    value: tl.tensor,
    d_value: tl.tensor,
    factors: tl.tensor,
    lm: tl.tensor,
    unit: tl.tuple,
    d_unit: tl.tuple,
    L_MAX: tl.constexpr,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """Σ_lm value_lm·∇Y_lm, by the product rule over the factors of Y."""
    LM: tl.constexpr = (L_MAX + 1) * (L_MAX + 1)
    x, y, z, d_x, d_y, d_z = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0  # the gradient of `value`
    for j in tl.static_range(L_MAX):
        factor, d_factor, normal = linear_factor(factors + 4 * LM * j, lm, unit, d_unit, LM, DUAL)
        a, b, c = normal
        if DUAL:
            d_x = d_x * factor + x * d_factor + d_value * a
            d_y = d_y * factor + y * d_factor + d_value * b
            d_z = d_z * factor + z * d_factor + d_value * c
            d_value = d_value * factor + value * d_factor
        x, y, z = x * factor + value * a, y * factor + value * b, z * factor + value * c
        value *= factor
    x = tl.sum(x, 2, keep_dims=True)
    y = tl.sum(y, 2, keep_dims=True)
    z = tl.sum(z, 2, keep_dims=True)
    if DUAL:
        d_x = tl.sum(d_x, 2, keep_dims=True)
        d_y = tl.sum(d_y, 2, keep_dims=True)
        d_z = tl.sum(d_z, 2, keep_dims=True)
    return (x, y, z), (d_x, d_y, d_z)


@triton.jit
def store_vector(
    target: tl.tensor, live: tl.tensor, values: tl.tuple, tangents: tl.tuple, DUAL: tl.constexpr
) -> None:
    """Store the cotangent of the vector r·u, which is r̄·u + (ū - (ū·u)·u) / r, or if DUAL its derivative."""
    distance, unit, distance_bar, unit_bar = values
    inverse = 1 / distance
    parallel = unit_bar[0] * unit[0] + unit_bar[1] * unit[1] + unit_bar[2] * unit[2]
    along = distance_bar - parallel * inverse
    if DUAL:
        d_distance, d_unit, d_distance_bar, d_unit_bar = tangents
        d_inverse = -d_distance * inverse * inverse
        d_along = d_distance_bar - parallel * d_inverse
        for i in tl.static_range(3):
            d_along -= (d_unit_bar[i] * unit[i] + unit_bar[i] * d_unit[i]) * inverse
    for i in tl.static_range(3):
        if DUAL:
            component = (
                d_along * unit[i] + along * d_unit[i] + d_unit_bar[i] * inverse + unit_bar[i] * d_inverse
            )
        else:
            component = along * unit[i] + unit_bar[i] * inverse
        tl.store(target + i, component, live)
