"""`model.AtomicMLP` for a block of atoms of one element, and its pullback.

Arrays have a row for each atom. With D > 0, a step writes the tangents of its results, as `network` explains.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.matrices import add_outer, multiply

COLUMNS = tl.constexpr(32)  # that an elementwise step takes at a time


@triton.jit
def mlp_forward(
    scratch: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    element: tl.tensor,
    stack: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """From the features to the last hidden layer. `stack` is the element's set of matrices."""
    F: tl.constexpr = LAYOUT.features
    H: tl.constexpr = LAYOUT.hidden
    ATOMS: tl.constexpr = LAYOUT.atoms
    standard, sums, units = scratch + LAYOUT.at.standard, scratch + LAYOUT.at.sums, scratch + LAYOUT.at.units
    standardise(standard, scratch + LAYOUT.at.features, constants, element, D, LAYOUT)
    multiply(sums + D, standard + D, weights.first + stack * F * H, ATOMS, 0, F, H, False, ATOMS)
    for layer in range(LAYOUT.layers):
        own = layer * ATOMS * H
        activate(units + own, sums + own, weights.bias + (element * LAYOUT.layers + layer) * H, D, LAYOUT)
        if layer < LAYOUT.layers - 1:
            matrix = weights.deeper + (stack * (LAYOUT.layers - 1) + layer) * H * H
            multiply(sums + D + own + ATOMS * H, units + D + own, matrix, ATOMS, 0, H, H, False, ATOMS)


@triton.jit
def read_out(scratch: tl.tensor, weights: tl.tuple, element: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Each atom's energy, without its element's offset."""
    F: tl.constexpr = LAYOUT.features
    H: tl.constexpr = LAYOUT.hidden
    last = scratch + LAYOUT.at.units + (LAYOUT.layers - 1) * LAYOUT.atoms * H
    linear = row_products(scratch + LAYOUT.at.standard, weights.skip + element * F, 0, F, LAYOUT.atoms)
    learned = linear + row_products(last, weights.head + element * H, 0, H, LAYOUT.atoms)
    return learned.to(tl.float64) + tl.load(weights.constant + element).to(tl.float64)


@triton.jit
def novelty(scratch: tl.tensor, probe: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Σ_h (standard·probe)_h² of each atom."""
    HEADS: tl.constexpr = LAYOUT.heads
    ATOMS: tl.constexpr = LAYOUT.atoms
    projections, standard = scratch + LAYOUT.at.projections, scratch + LAYOUT.at.standard
    multiply(projections, standard, probe, ATOMS, 0, LAYOUT.features, HEADS, False, ATOMS)
    return row_products(projections, projections, HEADS, HEADS, ATOMS)


@triton.jit
def mlp_backward(
    scratch: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    element: tl.tensor,
    stack: tl.tensor,
    seed: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Write features_bar. `seed` (atoms, 1) is the energy's cotangent, which is 1, or with D its tangent."""
    F: tl.constexpr = LAYOUT.features
    H: tl.constexpr = LAYOUT.hidden
    ATOMS: tl.constexpr = LAYOUT.atoms
    sums_bar, units_bar = scratch + LAYOUT.at.sums_bar, scratch + LAYOUT.at.units_bar
    for left in range(0, H, COLUMNS):
        index, column, mask = tile(left, H, ATOMS)
        head = tl.load(weights.head + element * H + column, mask, 0)
        tl.store(units_bar + D + (LAYOUT.layers - 1) * ATOMS * H + index, seed * head, mask)
    tl.debug_barrier()
    for layer in range(LAYOUT.layers - 1, -1, -1):
        own, bias = layer * ATOMS * H, weights.bias + (element * LAYOUT.layers + layer) * H
        activate_pullback(sums_bar + own, units_bar + own, scratch + LAYOUT.at.sums + own, bias, D, LAYOUT)
        if layer > 0:
            matrix = weights.deeper + (stack * (LAYOUT.layers - 1) + layer - 1) * H * H
            multiply(units_bar + D + own - ATOMS * H, sums_bar + D + own, matrix, ATOMS, 0, H, H, True, ATOMS)
    standard_bar = scratch + D + LAYOUT.at.standard_bar
    multiply(standard_bar, sums_bar + D, weights.first + stack * F * H, ATOMS, 0, H, F, True, ATOMS)
    features_bar = scratch + D + LAYOUT.at.features_bar
    standardise_pullback(features_bar, standard_bar, weights, constants, element, seed, LAYOUT)


@triton.jit
def add_mlp_gradients(
    gradients: tl.tuple,
    scratch: tl.tensor,
    element: tl.tensor,
    stack: tl.tensor,
    seed: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Add the tangents of the weights' cotangents, once both passes have run with and without D."""
    F: tl.constexpr = LAYOUT.features
    H: tl.constexpr = LAYOUT.hidden
    ATOMS: tl.constexpr = LAYOUT.atoms
    standard, sums_bar = scratch + LAYOUT.at.standard, scratch + LAYOUT.at.sums_bar
    add_outer(gradients.first + stack * F * H, standard, standard + D, sums_bar, sums_bar + D, ATOMS, F, H)
    for layer in range(LAYOUT.layers):
        units, bar = scratch + LAYOUT.at.units + layer * ATOMS * H, sums_bar + layer * ATOMS * H
        add_columns(gradients.bias + (element * LAYOUT.layers + layer) * H, bar, 0 * seed, D, H, ATOMS)
        if layer < LAYOUT.layers - 1:
            matrix = gradients.deeper + (stack * (LAYOUT.layers - 1) + layer) * H * H
            add_outer(matrix, units, units + D, bar + ATOMS * H, bar + ATOMS * H + D, ATOMS, H, H)
        else:
            add_columns(gradients.head + element * H, units, seed, D, H, ATOMS)
    add_columns(gradients.skip + element * F, standard, seed, D, F, ATOMS)
    tl.atomic_add(gradients.constant + element, tl.sum(seed), sem="relaxed")


@triton.jit
def add_columns(
    target: tl.tensor,
    x: tl.tensor,
    seed: tl.tensor,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    ATOMS: tl.constexpr,
) -> None:
    """target += Σ over the atoms of x's tangent + seed·x"""
    for left in range(0, WIDTH, COLUMNS):
        index, column, mask = tile(left, WIDTH, ATOMS)
        terms = tl.load(x + D + index, mask, 0) + seed * tl.load(x + index, mask, 0)
        tl.atomic_add(target + column, tl.sum(terms, 0, keep_dims=True), mask, sem="relaxed")


@triton.jit
def tile(left: tl.tensor, WIDTH: tl.constexpr, ATOMS: tl.constexpr) -> tl.tuple:
    """The columns from `left` on of an (atom, WIDTH) array: their indices, numbers and mask."""
    column = left + tl.arange(0, COLUMNS)[None, :]
    return tl.arange(0, ATOMS)[:, None] * WIDTH + column, column, column < WIDTH


@triton.jit
def standardise(
    standard: tl.tensor,
    features: tl.tensor,
    constants: tl.tuple,
    element: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    for left in range(0, LAYOUT.features, COLUMNS):
        index, column, mask = tile(left, LAYOUT.features, LAYOUT.atoms)
        own, values = element * LAYOUT.features + column, tl.load(features + D + index, mask, 0)
        if D == 0:
            values -= tl.load(constants.mean + own, mask, 0)
        tl.store(standard + D + index, values * tl.load(constants.gain + own, mask, 0), mask)
    tl.debug_barrier()


@triton.jit
def standardise_pullback(
    features_bar: tl.tensor,
    standard_bar: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    element: tl.tensor,
    seed: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """This adds the linear skip's part as well."""
    for left in range(0, LAYOUT.features, COLUMNS):
        index, column, mask = tile(left, LAYOUT.features, LAYOUT.atoms)
        own = element * LAYOUT.features + column
        skip = tl.load(weights.skip + own, mask, 0)
        gain = tl.load(constants.gain + own, mask, 0)
        tl.store(features_bar + index, (tl.load(standard_bar + index, mask, 0) + seed * skip) * gain, mask)
    tl.debug_barrier()


@triton.jit
def silu(x: tl.tensor) -> tl.tuple:
    """The value, the slope and the curvature. The exponent is held where float32 cannot overflow."""
    sigmoid = 1 / (1 + tl.exp(tl.minimum(-x, 80)))
    curvature = sigmoid * (1 - sigmoid) * (2 + x * (1 - 2 * sigmoid))
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid)), curvature


@triton.jit
def activate(
    units: tl.tensor, sums: tl.tensor, bias: tl.tensor, D: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    for left in range(0, LAYOUT.hidden, COLUMNS):
        index, column, mask = tile(left, LAYOUT.hidden, LAYOUT.atoms)
        value, slope, _curvature = silu(tl.load(sums + index, mask, 0) + tl.load(bias + column, mask, 0))
        if D > 0:
            value = slope * tl.load(sums + D + index, mask, 0)
        tl.store(units + D + index, value, mask)
    tl.debug_barrier()


@triton.jit
def activate_pullback(
    sums_bar: tl.tensor,
    units_bar: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    for left in range(0, LAYOUT.hidden, COLUMNS):
        index, column, mask = tile(left, LAYOUT.hidden, LAYOUT.atoms)
        _value, slope, curvature = silu(tl.load(sums + index, mask, 0) + tl.load(bias + column, mask, 0))
        result = slope * tl.load(units_bar + D + index, mask, 0)
        if D > 0:
            result += curvature * tl.load(sums + D + index, mask, 0) * tl.load(units_bar + index, mask, 0)
        tl.store(sums_bar + D + index, result, mask)
    tl.debug_barrier()


@triton.jit
def row_products(
    x: tl.tensor, y: tl.tensor, Y_STRIDE: tl.constexpr, WIDTH: tl.constexpr, ATOMS: tl.constexpr
) -> tl.tensor:
    """Σ x·y along each atom's row. With a stride of 0, y is one row for all."""
    atom = tl.arange(0, ATOMS)[:, None]
    total = tl.full((ATOMS, COLUMNS), 0, x.dtype.element_ty)
    for left in range(0, WIDTH, COLUMNS):
        index, column, mask = tile(left, WIDTH, ATOMS)
        total += tl.load(x + index, mask, 0) * tl.load(y + atom * Y_STRIDE + column, mask, 0)
    tl.debug_barrier()
    return tl.sum(total, 1)
