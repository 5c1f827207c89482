"""The inlined steps that the kernels on edges share.

Every tile has three axes: (atoms, slots, 1) for a quantity of an edge, (atoms, slots, k) for radial
functions and (atoms, slots, lm) for harmonics. A slot holds one edge of its atom.

`d_name` is the derivative of `name` along the direction. It is computed only if DUAL, and is 0 otherwise.
A triple is a tuple of three tiles: x, y and z, or weight, eta and Fs.

Compiled, a Python float is a float32. So the cutoff is read from memory, and every literal that
reaches a result is exact in float32.
"""

import triton
import triton.language as tl

from symmforce.model.envelopes import CUTOFF_EPS

EPS = tl.constexpr(CUTOFF_EPS)


@triton.jit
def edge_range(
    first: tl.tensor, last: tl.tensor, atom: tl.tensor, atoms: tl.tensor, SLOTS: tl.constexpr
) -> tl.tuple:
    """The first SLOTS edges of each atom, the end of its edges, and the most edges that any atom has."""
    start = tl.load(first + atom, atom < atoms, 0)
    end = tl.load(last + atom, atom < atoms, 0)
    return start + tl.arange(0, SLOTS)[None, :, None], end, tl.max(end - start)


@triton.jit
def density_row(atom: tl.tensor, lm: tl.tensor, LM: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """The row of an atom's lm in a density that is laid out as (atoms / GROUP, lm, GROUP, K)."""
    return (atom // GROUP * LM + lm) * GROUP + atom % GROUP


@triton.jit
def load_triple(pointer: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return (
        tl.load(pointer, mask, 0),
        tl.load(pointer + stride, mask, 0),
        tl.load(pointer + 2 * stride, mask, 0),
    )


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """One matrix product per atom, in full precision."""
    if left.shape[0] == 1:
        # A batched product would spread its warps over the batch, where all but one repeat the work.
        left_matrix = tl.reshape(left, (left.shape[1], left.shape[2]))
        right_matrix = tl.reshape(right, (right.shape[1], right.shape[2]))
        product = tl.dot(left_matrix, right_matrix, input_precision="ieee", out_dtype=left.dtype)[None, :, :]
    else:
        product = tl.dot(left, right, input_precision="ieee", out_dtype=left.dtype)
    return product


@triton.jit
def geometry(
    vectors: tl.tensor,
    d_vectors: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    cutoff: tl.tensor,
    WIDTH: tl.constexpr,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """The distance, held within the cutoff, and the unit vector. Empty slots lie at the cutoff."""
    d_distance, d_unit = 0.0, (0.0, 0.0, 0.0)
    if WIDTH == 1:
        distance, unit = tl.load(vectors + edge, live, 0), (1.0, 0.0, 0.0)
        distance = tl.where(live, distance, cutoff)
        if DUAL:
            d_distance = tl.load(d_vectors + edge, live, 0)
    else:
        x, y, z = load_triple(vectors + 3 * edge, 1, live)
        distance = tl.where(live, tl.sqrt(x * x + y * y + z * z), cutoff)
        inverse = 1 / distance
        x, y, z = x * inverse, y * inverse, z * inverse
        unit = x, y, z
        if DUAL:
            d_x, d_y, d_z = load_triple(d_vectors + 3 * edge, 1, live)
            d_distance = x * d_x + y * d_y + z * d_z
            d_unit = (
                (d_x - x * d_distance) * inverse,
                (d_y - y * d_distance) * inverse,
                (d_z - z * d_distance) * inverse,
            )
    return tl.where(tl.abs(distance) > cutoff, cutoff, distance), d_distance, unit, d_unit


@triton.jit
def envelopes(
    distance: tl.tensor, cutoff: tl.tensor, fade: tl.tensor, FLOOR: tl.constexpr, DUAL: tl.constexpr
) -> tl.tuple:
    """The smooth cutoff times the fading step, its slope in the distance and, if DUAL, its curvature."""
    scaled = distance / cutoff
    pole = 1 / tl.maximum(1 - scaled * scaled, EPS)
    smooth = tl.where(1 - pole <= FLOOR, 0, tl.exp(1 - pole))
    scale = -2 * pole * pole / (cutoff * cutoff)
    rate = scale * distance  # ∂ log(smooth) / ∂r

    steepness = tl.where(fade > 0, 2 / tl.where(fade > 0, fade, 1), 0)
    t = tl.minimum(tl.maximum(1 + (distance - fade) * steepness, 0), 1)
    bump = t * (1 - t) * steepness
    step, step_slope = t * t * t * (10 + t * (6 * t - 15)), 30 * bump * t * (1 - t)

    curvature = 0.0
    if DUAL:
        rate_slope = scale * (1 + 4 * scaled * scaled * pole)
        step_curvature = 60 * bump * (1 - 2 * t) * steepness
        curvature = smooth * (step * (rate * rate + rate_slope) + 2 * rate * step_slope + step_curvature)
    return smooth * step, smooth * (step * rate + step_slope), curvature


@triton.jit
def gaussians(
    distance: tl.tensor,
    d_distance: tl.tensor,
    radial: tl.tensor,
    d_radial: tl.tensor,
    index: tl.tensor,
    plane: tl.tensor,
    mask: tl.tensor,
    FLOOR: tl.constexpr,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """The weight, offset = r - Fs, gaussian = exp(-eta·offset²) and rate = ∂ log(gaussian) / ∂r."""
    weight, eta, center = load_triple(radial + index, plane, mask)
    offset = distance - center
    exponent = -eta * offset * offset
    gaussian = tl.where(exponent <= FLOOR, 0, tl.exp(exponent))
    rate = -2 * eta * offset
    tangents = 0.0, 0.0, 0.0, 0.0
    if DUAL:
        d_weight, d_eta, d_center = load_triple(d_radial + index, plane, mask)
        d_offset = d_distance - d_center
        d_gaussian = gaussian * (rate * d_offset - d_eta * offset * offset)
        tangents = d_weight, d_offset, d_gaussian, -2 * (d_eta * offset + eta * d_offset)
    return (weight, offset, gaussian, rate), tangents


@triton.jit
def linear_factor(
    factors: tl.tensor, lm: tl.tensor, unit: tl.tuple, d_unit: tl.tuple, LM: tl.constexpr, DUAL: tl.constexpr
) -> tl.tuple:
    """One factor a·x + b·y + c·z + constant of each harmonic, and its gradient (a, b, c)."""
    row, mask = factors + lm, lm < LM
    a = tl.load(row, mask, 0)
    b = tl.load(row + LM, mask, 0)
    c = tl.load(row + 2 * LM, mask, 0)
    factor = tl.load(row + 3 * LM, mask, 0) + a * unit[0] + b * unit[1] + c * unit[2]
    d_factor = 0.0
    if DUAL:
        d_factor = a * d_unit[0] + b * d_unit[1] + c * d_unit[2]
    return factor, d_factor, (a, b, c)


@triton.jit
def harmonics(
    factors: tl.tensor,
    lm: tl.tensor,
    unit: tl.tuple,
    d_unit: tl.tuple,
    L_MAX: tl.constexpr,
    DUAL: tl.constexpr,
) -> tl.tuple:
    """Y_lm, as the product of L_MAX ≥ 1 linear factors."""
    LM: tl.constexpr = (L_MAX + 1) * (L_MAX + 1)
    value, d_value, _ = linear_factor(factors, lm, unit, d_unit, LM, DUAL)
    for j in tl.static_range(1, L_MAX):
        factor, d_factor, _ = linear_factor(factors + 4 * LM * j, lm, unit, d_unit, LM, DUAL)
        if DUAL:
            d_value = d_value * factor + value * d_factor
        value *= factor
    return value, d_value
