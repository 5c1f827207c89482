"""`model.messages.message_density` and its pullback. They are the density's kernels with weighted edges.

A message has SENT rows of K numbers in `u`, and one row fewer in `v`, which lacks degree 0. A tile of
harmonics always has 16 or 32 of them, of which the first LM exist.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.forces import scatter, vector_gradient
from symmforce.triton_kernels.pullback import harmonics_pullback, radial_pullback
from symmforce.triton_kernels.steps import edge_range, envelopes, gaussians, geometry, harmonics, matmul


@triton.jit(do_not_specialize=["atoms", "pairs"])
def messages_kernel(
    density: tl.tensor,
    inputs: tl.tuple,
    atoms: tl.tensor,
    pairs: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """M[i, lm, k] = Σ_e R_k·(weight_k·Y_lm + V_j[lm, k]), with weight_k = Σ_lm U_j[lm, k]·Y_lm.

    A program owns a block of M, as in `density_kernel`. A sender's rows are read along k, so neighbouring
    threads read neighbouring words, and no array of edges × basis functions is stored.
    """
    atom, k, lm = place(TILE)
    down = lm[None, :, None]
    total = tl.full((TILE.atoms, TILE.lm, TILE.k), 0, inputs.vectors.dtype.element_ty)
    edge, end, remaining = edge_range(inputs.first, inputs.first + 1, atom, atoms, TILE.slots)
    while remaining > 0:
        live = (edge < end) & (k < SIZES.radial)
        _distance, unit, envelope, values, sender = edge_terms(inputs, edge, end, k, pairs, SIZES)
        function = values[0] * values[2] * envelope[0]
        weight = weight_of(inputs, sender, k, live, unit, SIZES)
        harmonic, _d = harmonics(inputs.factors, lm[None, None, :], unit, unit, SIZES.degree, False)
        total += matmul(tl.permute(harmonic, (0, 2, 1)), function * weight)
        for row in range(1, SIZES.sent):
            passed = tl.load(inputs.v + (sender * (SIZES.sent - 1) + row - 1) * SIZES.radial + k, live, 0)
            total += tl.where(down == row, tl.sum(function * passed, 1, keep_dims=True), 0)
        edge += TILE.slots
        remaining -= TILE.slots
    inside = (atom < atoms) & (down < SIZES.lm) & (k < SIZES.radial)
    tl.store(density + (atom * SIZES.lm + down) * SIZES.radial + k, total, inside)


@triton.jit(do_not_specialize=["atoms", "pairs"])
def messages_pullback_kernel(
    vectors_bar: tl.tensor,
    u_bar: tl.tensor,
    v_bar: tl.tensor,
    cotangent: tl.tensor,
    inputs: tl.tuple,
    atoms: tl.tensor,
    pairs: tl.tensor,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add the pullback of a block of the `cotangent` of M to the vectors, in float64, and to U and V."""
    atom, k, lm = place(TILE)
    down, across = lm[None, :, None], lm[None, None, :]
    K: tl.constexpr = SIZES.radial
    cotangent += atom * SIZES.lm * K + k
    block = tl.load(cotangent + down * K, (atom < atoms) & (down < SIZES.lm) & (k < K), 0)
    edge, end, remaining = edge_range(inputs.first, inputs.first + 1, atom, atoms, TILE.slots)
    while remaining > 0:
        live = (edge < end) & (k < K)
        distance, unit, envelope, values, sender = edge_terms(inputs, edge, end, k, pairs, SIZES)
        function = values[0] * values[2] * envelope[0]
        weight = weight_of(inputs, sender, k, live, unit, SIZES)
        harmonic, _d = harmonics(inputs.factors, across, unit, unit, SIZES.degree, False)
        product_bar = matmul(harmonic, block)
        function_bar, weight_bar = product_bar * weight, product_bar * function
        low = tl.arange(0, 16)[None, None, :]
        low_bar = tl.full((TILE.atoms, TILE.slots, 16), 0, block.dtype)  # of the harmonics within the weight
        for row in range(SIZES.sent):
            index = (sender * SIZES.sent + row) * K + k
            of_row, _d_row = harmonics(inputs.factors, row + 0 * edge, unit, unit, SIZES.degree, False)
            tl.atomic_add(u_bar + index, weight_bar * of_row, live, sem="relaxed")
            part = tl.sum(weight_bar * tl.load(inputs.u + index, live, 0), 2, keep_dims=True)
            low_bar += tl.where(low == row, part, 0)
        if tl.program_id(2) == 0:
            for row in range(1, SIZES.sent):
                index = (sender * (SIZES.sent - 1) + row - 1) * K + k
                passed_bar = tl.load(cotangent + row * K, (atom < atoms) & (k < K), 0)
                tl.atomic_add(v_bar + index, function * passed_bar, live, sem="relaxed")
                function_bar += tl.load(inputs.v + index, live, 0) * passed_bar

        distance_bar = radial_pullback(function_bar, 0.0, envelope, 0.0, values, values, False)[2]
        harmonic_bar = matmul(function * weight, tl.permute(block, (0, 2, 1)))
        x, y, z = harmonics_pullback(
            harmonic_bar, 0.0, inputs.factors, across, unit, unit, SIZES.degree, False
        )[0]
        more = harmonics_pullback(low_bar, 0.0, inputs.factors, low, unit, unit, SIZES.degree, False)[0]
        g = vector_gradient(distance, unit, distance_bar, (x + more[0], y + more[1], z + more[2]))
        scatter(vectors_bar, edge, g, 1, edge < end)
        edge += TILE.slots
        remaining -= TILE.slots


@triton.jit
def place(TILE: tl.constexpr) -> tl.tuple:
    """The program's atoms, radial functions and harmonics."""
    atom = tl.program_id(0).to(tl.int64) * TILE.atoms + tl.arange(0, TILE.atoms)[:, None, None]
    k = tl.program_id(1) * TILE.k + tl.arange(0, TILE.k)[None, None, :]
    return atom, k, tl.program_id(2) * TILE.lm + tl.arange(0, TILE.lm)


@triton.jit
def edge_terms(
    inputs: tl.tuple, edge: tl.tensor, end: tl.tensor, k: tl.tensor, pairs: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The distance, the unit vector, the results of `envelopes` and of `gaussians`, and the sender."""
    live, cutoff = edge < end, tl.load(inputs.cutoff)
    pair = tl.load(inputs.pair + edge, live, 0).to(tl.int64)
    distance, _d_distance, unit, _d_unit = geometry(inputs.vectors, None, edge, live, cutoff, 3, False)
    envelope = envelopes(distance, cutoff, tl.load(inputs.fade + pair), SIZES.floor, False)
    index, plane = pair * SIZES.radial + k, pairs.to(tl.int64) * SIZES.radial
    values = gaussians(
        distance, 0.0, inputs.radial, None, index, plane, live & (k < SIZES.radial), SIZES.floor, False
    )[0]
    return distance, unit, envelope, values, tl.load(inputs.neighbor + edge, live, 0).to(tl.int64)


@triton.jit
def weight_of(
    inputs: tl.tuple, sender: tl.tensor, k: tl.tensor, live: tl.tensor, unit: tl.tuple, SIZES: tl.constexpr
) -> tl.tensor:
    weight = tl.load(inputs.u + sender * SIZES.sent * SIZES.radial + k, live, 0)  # The first harmonic is 1.
    for row in range(1, SIZES.sent):
        harmonic, _d = harmonics(inputs.factors, row + 0 * sender, unit, unit, SIZES.degree, False)
        weight += harmonic * tl.load(inputs.u + (sender * SIZES.sent + row) * SIZES.radial + k, live, 0)
    return weight
