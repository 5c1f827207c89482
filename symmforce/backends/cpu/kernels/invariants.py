"""`model.Invariants` for one atom, and its pullback. Arrays with an angular index are [lm, channel]."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from symmforce.backends.cpu.compiler.grids import Grid, spans
from symmforce.backends.cpu.compiler.lanes import dot, multiply_add, shifted, zeros
from symmforce.backends.cpu.compiler.tracing import Integer, Variable, loop
from symmforce.backends.cpu.kernels.algebra import add_linear_gradient, linear
from symmforce.backends.cpu.kernels.sphere import from_rings, multiply_rings, ring_shape, to_rings
from symmforce.model.architecture import Architecture


class AtomState(NamedTuple):
    """What the pullback needs of an atom. The last four have an entry for each product."""

    density: Any
    a: Any
    left_rings: Any  # of X·W1
    right_rings: Any  # of A·W2
    third: Any  # A·W3
    x: Any


class InvariantScratch(NamedTuple):
    density_bar: Any
    a_bar: Any
    x_bar: Any
    factor: Any
    rings: Any
    x_bar_rings: Any


class Matrices(NamedTuple):
    """One element's matrices, their transposes, or their gradients."""

    embed: Grid
    mix: Grid
    first_layer: Grid
    deeper: Grid
    send: Grid  # This and the next belong to the next round. They are empty if there is none.
    send_angular: Grid


def invariant_shapes(sizes: Architecture) -> tuple[AtomState, InvariantScratch]:
    harmonics = (sizes.l_max + 1) ** 2
    density, a = (harmonics, sizes.radial), (harmonics, sizes.channels)
    x, rings = ((sizes.l_product + 1) ** 2, sizes.channels), ring_shape(sizes.l_product, sizes.channels)
    by_product = [(sizes.products, *shape) for shape in (rings, rings, x, x)]
    return AtomState(density, a, *by_product), InvariantScratch(density, a, x, x, rings, rings)


def invariants_forward(
    features: Grid, state: AtomState, scratch: InvariantScratch, sizes: Architecture, weights: Matrices
) -> None:
    """From the density to the features."""
    for k in spans(sizes.radial):
        features[k] = state.density[0, k]
    if not sizes.l_max:
        return
    three_body, higher = _groups(features, sizes)
    linear(state.a, state.density, weights.embed, False)
    channels = state.a.row
    for degree in range(sizes.l_max + 1):
        sums = [Variable(zeros(sizes.channels, len(features.parts))) for _ in range(sizes.shifts)]
        for lm in _orders(degree):
            a = state.a[lm, channels]
            for shift, running in enumerate(sums):
                running.value = multiply_add(a, shifted(a, shift), running.value)
        for shift, running in enumerate(sums):
            three_body[shift, degree, channels] = running.value

    for product in range(sizes.products):
        x, third = state.x[product], state.third[product]
        sources = state.x[product - 1] if product else state.a, state.a
        for j, rings in enumerate((state.left_rings, state.right_rings)):
            linear(scratch.factor, sources[j][: x.shape[0]], weights.mix[3 * product + j], False)
            to_rings(rings[product], scratch.factor)
        multiply_rings(scratch.rings, state.left_rings[product], state.right_rings[product])
        from_rings(x, scratch.rings)
        linear(third, state.a[: x.shape[0]], weights.mix[3 * product + 2], False)
        for c in spans(sizes.channels):
            for degree in range(sizes.l_product + 1):
                orders = range(degree**2, (degree + 1) ** 2)
                for group, other in enumerate((third, x)):
                    higher[product, group, degree, c] = dot((x[lm, c], other[lm, c]) for lm in orders)


def invariants_backward(
    features_bar: Grid,
    state: AtomState,
    scratch: InvariantScratch,
    sizes: Architecture,
    transposes: Matrices,
    gradient: Matrices | None,
) -> None:
    """From `features_bar` to `scratch.density_bar`. It adds to the `gradient`, if that is given."""
    if not sizes.l_max:
        for k in spans(sizes.radial):
            scratch.density_bar[0, k] = features_bar[k]
        return
    three_body_bar, higher_bar = _groups(features_bar, sizes)
    channels = state.a.row
    for degree in range(sizes.l_max + 1):
        # Channel c meets channel c + shift in the sum of c, and channel c - shift in the sum of that one.
        bars = {shift: three_body_bar[shift, degree, channels] for shift in range(sizes.shifts)}
        bars |= {-shift: shifted(bar, -shift) if shift else 2 * bar for shift, bar in bars.items()}
        for lm in _orders(degree):
            a = state.a[lm, channels]
            scratch.a_bar[lm, channels] = dot((bar, shifted(a, shift)) for shift, bar in bars.items())
    for product in reversed(range(sizes.products)):
        _product_backward(product, higher_bar[product], state, scratch, sizes, transposes, gradient)
    linear(scratch.density_bar, scratch.a_bar, transposes.embed, False)
    if gradient is not None:
        add_linear_gradient(gradient.embed, state.density, scratch.a_bar)
    for k in spans(sizes.radial):
        scratch.density_bar[0, k] += features_bar[k]


def _product_backward(
    product: int,
    sums_bar: Grid,
    state: AtomState,
    scratch: InvariantScratch,
    sizes: Architecture,
    transposes: Matrices,
    gradient: Matrices | None,
) -> None:
    """Add one product's part to `a_bar`, and leave the cotangent of the product before it in `x_bar`."""
    x, third, x_bar = state.x[product], state.third[product], scratch.x_bar
    a, a_bar = state.a[: x.shape[0]], scratch.a_bar[: x.shape[0]]

    def pull_factor(j: int, source: Grid, source_bar: Grid, accumulate: bool) -> None:
        linear(source_bar, scratch.factor, transposes.mix[3 * product + j], accumulate)
        if gradient is not None:
            add_linear_gradient(gradient.mix[3 * product + j], source, scratch.factor)

    for c in spans(sizes.channels):
        for degree in range(sizes.l_product + 1):
            mixed_bar, square_bar = sums_bar[0, degree, c], 2 * sums_bar[1, degree, c]
            for lm in _orders(degree):
                from_later = x_bar[lm, c] if product + 1 < sizes.products else None
                x_bar[lm, c] = dot([(mixed_bar, third[lm, c]), (square_bar, x[lm, c])], from_later)
                scratch.factor[lm, c] = mixed_bar * x[lm, c]
    pull_factor(2, a, a_bar, True)

    # The product is symmetric in its factors and its result, so it is its own transpose.
    to_rings(scratch.x_bar_rings, x_bar)
    for j, other in ((1, state.left_rings), (0, state.right_rings)):
        multiply_rings(scratch.rings, scratch.x_bar_rings, other[product])
        from_rings(scratch.factor, scratch.rings)
        if j or not product:
            pull_factor(j, a, a_bar, True)
        else:
            pull_factor(j, state.x[product - 1], x_bar, False)


def _groups(features: Grid, sizes: Architecture) -> tuple[Grid, Grid]:
    """The features after G1: those of the shifts, and those of the products."""
    three_body = features[sizes.radial :].reshape(sizes.shifts, sizes.l_max + 1, sizes.channels)
    higher = three_body[sizes.shifts :].reshape(sizes.products, 2, sizes.l_product + 1, sizes.channels)
    return three_body, higher


def _orders(degree: int) -> Iterator[Integer]:
    """A loop over the harmonics of one degree."""
    return loop((degree + 1) ** 2, degree**2)
