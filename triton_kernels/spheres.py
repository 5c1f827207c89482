"""Functions on the sphere, held in registers: a tuple with one vector for each lm.

A lane of those vectors is one channel of one atom, and belongs to one thread. The loops over lm are unrolled,
so that a thread's loads are all in flight at once and the Gaunt coefficients are part of the code.

The large steps of the invariants are not inlined. The compiler's time grows with the square of the loads in
one function, and it would keep one step's addresses in registers for a later one.

With D > 0, a step gives the tangents of its results, as `network` explains.
"""

import triton
import triton.language as tl


@triton.jit
def lanes(start: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Each thread's index in an (atom, channel) and an (atom, feature) array, its channel, and its mask."""
    lane = start + tl.arange(0, LAYOUT.threads)
    atom, channel = lane // LAYOUT.channels, lane % LAYOUT.channels
    return lane, atom * LAYOUT.features + channel, channel, atom < LAYOUT.atoms


@triton.jit
def load_sphere(slab: tl.tensor, mask: tl.tensor, L_MAX: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for lm in tl.static_range((L_MAX + 1) * (L_MAX + 1)):
        values += (tl.load(slab + lm * LAYOUT.atoms * LAYOUT.channels, mask, 0),)
    return values


@triton.jit
def store_sphere(slab: tl.tensor, values: tl.tuple, mask: tl.tensor, LAYOUT: tl.constexpr) -> None:
    for lm in tl.static_range(len(values)):
        tl.store(slab + lm * LAYOUT.atoms * LAYOUT.channels, values[lm], mask)


@triton.jit
def sum_over_m(
    sums: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    y_mask: tl.tensor,
    L_MAX: tl.constexpr,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """sums[l] = Σ_m x·y, from two slabs to a group of features."""
    ROW: tl.constexpr = LAYOUT.atoms * LAYOUT.channels
    for degree in tl.static_range(L_MAX + 1):
        total = 0.0
        for lm in tl.static_range(degree * degree, (degree + 1) * (degree + 1)):
            total += tl.load(x + D + lm * ROW, mask, 0) * tl.load(y + lm * ROW, y_mask, 0)
            if D > 0:
                total += tl.load(x + lm * ROW, mask, 0) * tl.load(y + D + lm * ROW, y_mask, 0)
        tl.store(sums + D + degree * LAYOUT.channels, total, mask)


@triton.jit
def spread_over_m(
    x_bar: tl.tuple,
    sums_bar: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    TIMES: tl.constexpr,
    L_MAX: tl.constexpr,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """x_bar + TIMES·sums_bar[l]·y: the pullback of `sum_over_m` to its factor x."""
    ROW: tl.constexpr = LAYOUT.atoms * LAYOUT.channels
    values: tl.tuple = ()
    for degree in tl.static_range(L_MAX + 1):
        factor = TIMES * tl.load(sums_bar + degree * LAYOUT.channels, mask, 0)
        if D > 0:
            d_factor = TIMES * tl.load(sums_bar + D + degree * LAYOUT.channels, mask, 0)
        for lm in tl.static_range(degree * degree, (degree + 1) * (degree + 1)):
            value = x_bar[lm] + factor * tl.load(y + D + lm * ROW, mask, 0)
            if D > 0:
                value += d_factor * tl.load(y + lm * ROW, mask, 0)
            values += (value,)
    return values


@triton.jit
def zero_sphere(slab: tl.tensor, L_MAX: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    zero = tl.full((LAYOUT.threads,), 0, slab.dtype.element_ty)
    values: tl.tuple = ()
    for _ in tl.static_range((L_MAX + 1) * (L_MAX + 1)):
        values += (zero,)
    return values


@triton.jit
def tensor_product(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, D: tl.constexpr, LAYOUT: tl.constexpr
) -> None:
    """out = left ⊗ right, from slab to slab. All degrees at once would spill the registers in float64."""
    for turn in range(2 if D > 0 else 1):
        for degree in tl.static_range(LAYOUT.l_product + 1):
            product_of_degree(out + D, left + D * (1 - turn), right + D * turn, turn, degree, D, LAYOUT)
        tl.debug_barrier()


@triton.jit(noinline=True)
def product_of_degree(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    turn: tl.tensor,
    DEGREE: tl.constexpr,
    D: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """out_a = Σ_b left_b·Σ_c G[a, b, c]·right_c for each a of one degree, where G is not 0.

    A tangent has two such terms, and the second turn adds to the first.
    """
    ROW: tl.constexpr = LAYOUT.atoms * LAYOUT.channels
    for start in range(0, ROW, LAYOUT.threads):
        lane, _feature, _channel, mask = lanes(start, LAYOUT)
        x = load_sphere(left + lane, mask, LAYOUT.l_product, LAYOUT)
        y = load_sphere(right + lane, mask, LAYOUT.l_product, LAYOUT)
        for a in tl.static_range(DEGREE * DEGREE, (DEGREE + 1) * (DEGREE + 1)):
            total = 0.0
            for b in tl.static_range(len(x)):
                if len(LAYOUT.gaunt[a][b]) > 0:
                    inner = 0.0
                    for i in tl.static_range(len(LAYOUT.gaunt[a][b])):
                        # A bare Python float would be rounded to float32.
                        coefficient = tl.full((), LAYOUT.gaunt[a][b][i][1], x[0].dtype)
                        inner += coefficient * y[LAYOUT.gaunt[a][b][i][0]]
                    total += x[b] * inner
            if D > 0:
                total += tl.load(out + lane + a * ROW, mask & (0 * lane + turn > 0), 0)
            tl.store(out + lane + a * ROW, total, mask)
