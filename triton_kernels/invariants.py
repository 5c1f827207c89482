"""`model.Invariants` for a block of atoms, and its pullback. `name_bar` is the cotangent of `name`.

Arrays with an angular index are laid out as (lm, atom, channel). The rows of one degree are then one matrix,
and the steps that keep channels apart see (atom, channel) as one long vector. With D > 0, a step writes
the tangents of its results, as `network` explains, and the density that it is given is a tangent.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.matrices import add_outer, copy_columns, multiply_by_degree
from symmforce.triton_kernels.spheres import (
    lanes,
    load_sphere,
    spread_over_m,
    store_sphere,
    sum_over_m,
    tensor_product,
    zero_sphere,
)


@triton.jit
def invariants_forward(
    scratch: tl.tensor,
    density: tl.tensor,
    embed: tl.tensor,
    mix: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """density -> features."""
    K: tl.constexpr = LAYOUT.radial
    C: tl.constexpr = LAYOUT.channels
    states, features = scratch + LAYOUT.at.states, scratch + LAYOUT.at.features
    copy_columns(features + D, density, LAYOUT.features, K, K, LAYOUT.atoms)
    if LAYOUT.l_max > 0:
        multiply_by_degree(states + D, density, embed, 0, LAYOUT.l_max, K, C, False, LAYOUT.atoms)
        three_body(features + K, states, D, LAYOUT)
    if LAYOUT.products > 0:
        for product in range(LAYOUT.products):
            for j in range(3):
                source, target, matrices = mixing(states, mix, product, j, LAYOUT)
                multiply_by_degree(
                    target + D, source + D, matrices, 0, LAYOUT.l_product, C, C, False, LAYOUT.atoms
                )
            left, right, third, x = product_slabs(states, product, LAYOUT)
            tensor_product(x, left, right, D, LAYOUT)
            many_body(product_features(features, product, LAYOUT), x, third, D, LAYOUT)


@triton.jit
def invariants_backward(
    scratch: tl.tensor,
    density_bar: tl.tensor,
    embed: tl.tensor,
    mix: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """features_bar -> density_bar."""
    K: tl.constexpr = LAYOUT.radial
    C: tl.constexpr = LAYOUT.channels
    states, states_bar = scratch + LAYOUT.at.states, scratch + LAYOUT.at.states_bar
    features_bar = scratch + LAYOUT.at.features_bar
    copy_columns(density_bar, features_bar + D, K, LAYOUT.features, K, LAYOUT.atoms)
    if LAYOUT.l_max > 0:
        three_body_pullback(states_bar, features_bar + K, states, D, LAYOUT)
    if LAYOUT.products > 0:
        for product in range(LAYOUT.products - 1, -1, -1):
            _left, right, third, x = product_slabs(states, product, LAYOUT)
            left_bar, _right_bar, third_bar, x_bar = product_slabs(states_bar, product, LAYOUT)
            sums_bar = product_features(features_bar, product, LAYOUT)
            many_body_pullback(x_bar, third_bar, sums_bar, x, third, product < LAYOUT.products - 1, D, LAYOUT)
            # Gaunt coefficients are symmetric in all three indices, so the product is its own transpose:
            # left_bar = x_bar ⊗ right, and right_bar = x_bar ⊗ left.
            for j in range(2):
                tensor_product(left_bar + j * LAYOUT.slab, x_bar, right - j * LAYOUT.slab, D, LAYOUT)
            for j in range(3):
                source, target, matrices = mixing(states_bar, mix, product, j, LAYOUT)
                kept = tl.where((j > 0) | (product == 0), LAYOUT.l_product + 1, 0)  # A_bar is a sum
                multiply_by_degree(
                    source + D, target + D, matrices, kept, LAYOUT.l_product, C, C, True, LAYOUT.atoms
                )
    if LAYOUT.l_max > 0:
        multiply_by_degree(density_bar, states_bar + D, embed, 1, LAYOUT.l_max, C, K, True, LAYOUT.atoms)


@triton.jit
def add_invariants_gradients(
    embed_bar: tl.tensor,
    mix_bar: tl.tensor,
    scratch: tl.tensor,
    density: tl.tensor,
    d_density: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Add the tangents of the matrices' cotangents, once both passes have run with and without D."""
    K: tl.constexpr = LAYOUT.radial
    C: tl.constexpr = LAYOUT.channels
    states, states_bar = scratch + LAYOUT.at.states, scratch + LAYOUT.at.states_bar
    if LAYOUT.l_max > 0:
        for degree in range(LAYOUT.l_max + 1):
            row, rows = degree * degree * LAYOUT.atoms, (2 * degree + 1) * LAYOUT.atoms
            bar = states_bar + row * C
            add_outer(
                embed_bar + degree * K * C, density + row * K, d_density + row * K, bar, bar + D, rows, K, C
            )
    if LAYOUT.products > 0:
        for turn in range(3 * LAYOUT.products):
            source, _target, matrices = mixing(states, mix_bar, turn // 3, turn % 3, LAYOUT)
            _source, target_bar, _matrices = mixing(states_bar, mix_bar, turn // 3, turn % 3, LAYOUT)
            for degree in range(LAYOUT.l_product + 1):
                row, rows = degree * degree * LAYOUT.atoms, (2 * degree + 1) * LAYOUT.atoms
                x, bar = source + row * C, target_bar + row * C
                add_outer(matrices + degree * C * C, x, x + D, bar, bar + D, rows, C, C)


@triton.jit
def product_slabs(states: tl.tensor, product: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """A product's left and right factor, A·W3, and X."""
    left = states + (4 * product + 1) * LAYOUT.slab
    return left, left + LAYOUT.slab, left + 2 * LAYOUT.slab, left + 3 * LAYOUT.slab


@triton.jit
def mixing(
    states: tl.tensor, mix: tl.tensor, product: tl.tensor, j: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The source, target and matrices of a product's W1, W2 or W3. W1 takes the X before, the others A."""
    source = states + tl.where(j == 0, 4 * product, 0) * LAYOUT.slab
    matrices = mix + (3 * product + j) * (LAYOUT.l_product + 1) * LAYOUT.channels * LAYOUT.channels
    return source, states + (4 * product + 1 + j) * LAYOUT.slab, matrices


@triton.jit
def product_features(features: tl.tensor, product: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    degrees_before = LAYOUT.shifts * (LAYOUT.l_max + 1) + 2 * product * (LAYOUT.l_product + 1)
    return features + LAYOUT.radial + degrees_before * LAYOUT.channels


@triton.jit(noinline=True)
def three_body(sums: tl.tensor, a: tl.tensor, D: tl.constexpr, LAYOUT: tl.constexpr) -> None:
    """Σ_m A_c·A_{c+s} for each shift s."""
    for start in range(0, LAYOUT.atoms * LAYOUT.channels, LAYOUT.threads):
        lane, feature, channel, mask = lanes(start, LAYOUT)
        for shift in range(LAYOUT.shifts):
            group = sums + feature + shift * (LAYOUT.l_max + 1) * LAYOUT.channels
            above = mask & (channel + shift < LAYOUT.channels)
            sum_over_m(group, a + lane, a + lane + shift, mask, above, LAYOUT.l_max, D, LAYOUT)
    tl.debug_barrier()


@triton.jit(noinline=True)
def three_body_pullback(
    a_bar: tl.tensor, sums_bar: tl.tensor, a: tl.tensor, D: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """Each channel gathers from its partners above and below, so that no two threads write to one place."""
    for start in range(0, LAYOUT.atoms * LAYOUT.channels, LAYOUT.threads):
        lane, feature, channel, mask = lanes(start, LAYOUT)
        total = zero_sphere(a, LAYOUT.l_max, LAYOUT)
        for turn in range(2 * LAYOUT.shifts):
            shift, below = turn // 2, turn % 2
            step = shift - 2 * below * shift
            group = sums_bar + feature + shift * ((LAYOUT.l_max + 1) * LAYOUT.channels - below)
            exists = mask & (channel + step >= 0) & (channel + step < LAYOUT.channels)
            total = spread_over_m(total, group, a + lane + step, exists, 1, LAYOUT.l_max, D, LAYOUT)
        store_sphere(a_bar + D + lane, total, mask, LAYOUT)
    tl.debug_barrier()


@triton.jit(noinline=True)
def many_body(sums: tl.tensor, x: tl.tensor, third: tl.tensor, D: tl.constexpr, LAYOUT: tl.constexpr) -> None:
    """Σ_m X·(A·W3), and then Σ_m X²."""
    L: tl.constexpr = LAYOUT.l_product
    for start in range(0, LAYOUT.atoms * LAYOUT.channels, LAYOUT.threads):
        lane, feature, _channel, mask = lanes(start, LAYOUT)
        sum_over_m(sums + feature, x + lane, third + lane, mask, mask, L, D, LAYOUT)
        sum_over_m(sums + feature + (L + 1) * LAYOUT.channels, x + lane, x + lane, mask, mask, L, D, LAYOUT)
    tl.debug_barrier()


@triton.jit(noinline=True)
def many_body_pullback(
    x_bar: tl.tensor,
    third_bar: tl.tensor,
    sums_bar: tl.tensor,
    x: tl.tensor,
    third: tl.tensor,
    followed: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Write third_bar and x_bar. If another product `followed`, x_bar holds its part already."""
    L: tl.constexpr = LAYOUT.l_product
    for start in range(0, LAYOUT.atoms * LAYOUT.channels, LAYOUT.threads):
        lane, feature, _channel, mask = lanes(start, LAYOUT)
        mixed_bar, squares_bar = sums_bar + feature, sums_bar + feature + (L + 1) * LAYOUT.channels
        total = spread_over_m(zero_sphere(x, L, LAYOUT), mixed_bar, x + lane, mask, 1, L, D, LAYOUT)
        store_sphere(third_bar + D + lane, total, mask, LAYOUT)
        total = load_sphere(x_bar + D + lane, mask & followed, L, LAYOUT)
        total = spread_over_m(total, mixed_bar, third + lane, mask, 1, L, D, LAYOUT)
        total = spread_over_m(total, squares_bar, x + lane, mask, 2, L, D, LAYOUT)
        store_sphere(x_bar + D + lane, total, mask, LAYOUT)
    tl.debug_barrier()
