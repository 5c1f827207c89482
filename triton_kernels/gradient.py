"""From the density's cotangent C to the gradient in one edge's vector, in the registers of a single thread.

The pullback kernel also needs the gradient in every radial parameter, so it spreads an edge over many
threads. Here a thread keeps the sums over k to itself, and all threads of an atom read the same word of C.
"""

import triton
import triton.language as tl

from symmforce.triton_kernels.steps import gaussians

SWEEP_DEGREE = tl.constexpr(4)  # the sums up to this degree fit the registers together, in float64 too


@triton.jit
def learned_gradient(
    cotangent: tl.tensor,
    edge: tl.tuple,
    live: tl.tensor,
    unit: tl.tuple,
    FLOOR: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """The cotangents of the distance and of the unit vector in Σ C[lm, k]·R_k·Y_lm.

    `cotangent` points at the atom's C[0, 0], and `edge` is what `radial_sums` takes. The harmonics come by
    the recurrence of `model.harmonics.gradient_coefficients`: each degree's gradients from the degree below,
    and l·Y = unit·∇Y.
    """
    SWEPT: tl.constexpr = min(LAYOUT.l_max, SWEEP_DEGREE) + 1
    values, slopes = radial_sums(cotangent, edge, live, 0, SWEPT * SWEPT, FLOOR, LAYOUT)
    distance_bar, x_bar, y_bar, z_bar = slopes[0], 0.0, 0.0, 0.0
    harmonics: tl.tuple = (tl.full(unit[0].shape, 1, unit[0].dtype),)
    for degree in tl.static_range(1, LAYOUT.l_max + 1):
        if degree >= SWEPT:
            # The mask depends on all results so far. Otherwise the compiler puts them off until the last
            # sweep, and keeps every sum in registers. It drops only edges that are NaN already.
            so_far = distance_bar + x_bar + y_bar + z_bar
            more = radial_sums(
                cotangent, edge, live & (so_far == so_far), degree * degree, 2 * degree + 1, FLOOR, LAYOUT
            )
            values, slopes = values + more[0], slopes + more[1]
        for lm in tl.static_range(degree * degree, (degree + 1) * (degree + 1)):
            rates: tl.tuple = ()  # ∇Y / l
            for axis in tl.static_range(3):
                rate = 0.0
                for i in tl.static_range(len(LAYOUT.recurrence[lm][axis])):
                    # A bare Python float would be rounded to float32.
                    coefficient = tl.full((), LAYOUT.recurrence[lm][axis][i][1], unit[0].dtype)
                    rate += coefficient * harmonics[LAYOUT.recurrence[lm][axis][i][0]]
                rates += (rate,)
            harmonics += (unit[0] * rates[0] + unit[1] * rates[1] + unit[2] * rates[2],)
            distance_bar += slopes[lm] * harmonics[lm]
            x_bar += degree * values[lm] * rates[0]
            y_bar += degree * values[lm] * rates[1]
            z_bar += degree * values[lm] * rates[2]
    return distance_bar, (x_bar, y_bar, z_bar)


@triton.jit
def radial_sums(
    cotangent: tl.tensor,
    edge: tl.tuple,
    live: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    FLOOR: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Σ_k C[lm, k]·R_k, and the same of R's slope, for COUNT lm from the FIRST on."""
    radial, plane, distance, envelope, envelope_slope = edge
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values += (tl.full(distance.shape, 0, distance.dtype),)
    slopes = values
    for k in range(LAYOUT.radial):
        weight, _offset, gaussian, rate = gaussians(
            distance, 0.0, radial, None, k, plane, live, FLOOR, False
        )[0]
        function = weight * gaussian * envelope
        slope = weight * gaussian * envelope_slope + function * rate
        new_values: tl.tuple = ()
        new_slopes: tl.tuple = ()
        for i in tl.static_range(COUNT):
            factor = tl.load(cotangent + k + (FIRST + i) * LAYOUT.atoms * LAYOUT.radial)
            new_values += (values[i] + factor * function,)
            new_slopes += (slopes[i] + factor * slope,)
        values, slopes = new_values, new_slopes
    return values, slopes
