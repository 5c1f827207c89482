"""`model.AtomicMLP` for a block of atoms of one element, and its pullback.

Arrays have a row for each atom.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.matrices import multiply

COLUMNS = tl.constexpr(32)  # that an elementwise step takes at a time


@triton.jit
def mlp_forward(
    scratch: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    element: tl.tensor,
    stack: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """From the features to each atom's energy, without the constant.

    `stack` is the element's set of matrices.
    """
    F: tl.constexpr = LAYOUT.features
    H: tl.constexpr = LAYOUT.hidden
    ATOMS: tl.constexpr = LAYOUT.atoms
    standard, sums, units = scratch + LAYOUT.at.standard, scratch + LAYOUT.at.sums, scratch + LAYOUT.at.units
    standardise(standard, scratch + LAYOUT.at.features, constants, element, LAYOUT)
    multiply(sums, standard, weights.first + stack * F * H, ATOMS, 0, F, H, False, ATOMS)
    for layer in range(LAYOUT.layers):
        activate(
            units, sums + layer * ATOMS * H, weights.bias + (element * LAYOUT.layers + layer) * H, LAYOUT
        )
        if layer < LAYOUT.layers - 1:
            matrix = weights.deeper + (stack * (LAYOUT.layers - 1) + layer) * H * H
            multiply(sums + (layer + 1) * ATOMS * H, units, matrix, ATOMS, 0, H, H, False, ATOMS)
    linear = row_products(standard, weights.skip + element * F, 0, F, ATOMS)
    return linear + row_products(units, weights.head + element * H, 0, H, ATOMS)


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
    LAYOUT: tl.constexpr,
) -> None:
    """Write ∂energy/∂features over the standardised features."""
    F: tl.constexpr = LAYOUT.features
    H: tl.constexpr = LAYOUT.hidden
    ATOMS: tl.constexpr = LAYOUT.atoms
    sums_bar, standard_bar = scratch + LAYOUT.at.sums_bar, scratch + LAYOUT.at.features
    units_bar, stride = weights.head + element * H, 0  # the last layer's is the same for every atom
    for layer in range(LAYOUT.layers - 1, -1, -1):
        sums = scratch + LAYOUT.at.sums + layer * ATOMS * H
        bias = weights.bias + (element * LAYOUT.layers + layer) * H
        activate_pullback(sums_bar, units_bar, stride, sums, bias, LAYOUT)
        units_bar, stride = scratch + LAYOUT.at.units, H
        if layer > 0:
            matrix = weights.deeper + (stack * (LAYOUT.layers - 1) + layer - 1) * H * H
            multiply(units_bar, sums_bar, matrix, ATOMS, 0, H, H, True, ATOMS)
    multiply(standard_bar, sums_bar, weights.first + stack * F * H, ATOMS, 0, H, F, True, ATOMS)
    standardise_pullback(scratch + LAYOUT.at.standard, standard_bar, weights, constants, element, LAYOUT)


@triton.jit
def tile(left: tl.tensor, WIDTH: tl.constexpr, ATOMS: tl.constexpr) -> tl.tuple:
    """The columns from `left` on of an (atom, WIDTH) array: their indices, numbers and mask."""
    column = left + tl.arange(0, COLUMNS)[None, :]
    return tl.arange(0, ATOMS)[:, None] * WIDTH + column, column, column < WIDTH


@triton.jit
def standardise(
    standard: tl.tensor, features: tl.tensor, constants: tl.tuple, element: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    for left in range(0, LAYOUT.features, COLUMNS):
        index, column, mask = tile(left, LAYOUT.features, LAYOUT.atoms)
        own = element * LAYOUT.features + column
        mean, gain = tl.load(constants.mean + own, mask, 0), tl.load(constants.gain + own, mask, 0)
        tl.store(standard + index, (tl.load(features + index, mask, 0) - mean) * gain, mask)
    tl.debug_barrier()


@triton.jit
def standardise_pullback(
    features_bar: tl.tensor,
    standard_bar: tl.tensor,
    weights: tl.tuple,
    constants: tl.tuple,
    element: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """This adds the linear skip's part as well."""
    for left in range(0, LAYOUT.features, COLUMNS):
        index, column, mask = tile(left, LAYOUT.features, LAYOUT.atoms)
        own = element * LAYOUT.features + column
        skip, gain = tl.load(weights.skip + own, mask, 0), tl.load(constants.gain + own, mask, 0)
        tl.store(features_bar + index, (tl.load(standard_bar + index, mask, 0) + skip) * gain, mask)
    tl.debug_barrier()


@triton.jit
def silu(x: tl.tensor) -> tl.tuple:
    """The value and the slope. The exponent is held where float32 cannot overflow."""
    sigmoid = 1 / (1 + tl.exp(tl.minimum(-x, 80)))
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def activate(units: tl.tensor, sums: tl.tensor, bias: tl.tensor, LAYOUT: tl.constexpr) -> None:
    for left in range(0, LAYOUT.hidden, COLUMNS):
        index, column, mask = tile(left, LAYOUT.hidden, LAYOUT.atoms)
        value, _slope = silu(tl.load(sums + index, mask, 0) + tl.load(bias + column, mask, 0))
        tl.store(units + index, value, mask)
    tl.debug_barrier()


@triton.jit
def activate_pullback(
    sums_bar: tl.tensor,
    units_bar: tl.tensor,
    stride: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    atom = tl.arange(0, LAYOUT.atoms)[:, None]
    for left in range(0, LAYOUT.hidden, COLUMNS):
        index, column, mask = tile(left, LAYOUT.hidden, LAYOUT.atoms)
        _value, slope = silu(tl.load(sums + index, mask, 0) + tl.load(bias + column, mask, 0))
        tl.store(sums_bar + index, slope * tl.load(units_bar + atom * stride + column, mask, 0), mask)
    tl.debug_barrier()


@triton.jit
def row_products(
    x: tl.tensor, y: tl.tensor, Y_STRIDE: tl.constexpr, WIDTH: tl.constexpr, ATOMS: tl.constexpr
) -> tl.tensor:
    """Σ x·y along each atom's row. With a stride of 0, y is one row for all."""
    atom, total = tl.arange(0, ATOMS)[:, None], tl.full((ATOMS, COLUMNS), 0, x.dtype.element_ty)
    for left in range(0, WIDTH, COLUMNS):
        index, column, mask = tile(left, WIDTH, ATOMS)
        total += tl.load(x + index, mask, 0) * tl.load(y + atom * Y_STRIDE + column, mask, 0)
    tl.debug_barrier()
    return tl.sum(total, 1)
