"""`model.Invariants` for a block of atoms, and its pullback.

Arrays with an angular index are laid out as [lm, atom, channel]. The rows of one degree are then one matrix,
and for the tensor product (atom, channel) is one long vector.
"""

from symmforce.backends.cpu.kernels.algebra import contract, contract_two, matmul
from symmforce.backends.cpu.kernels.compiling import subroutine
from symmforce.backends.cpu.kernels.grids import Grid, add_to, load, store, transposed, window
from symmforce.backends.cpu.kernels.lanes import WIDTH, zero_like
from symmforce.backends.cpu.kernels.network import Block, NetworkSpace, PaddedSizes, Transposes
from symmforce.backends.weights import Weights


@subroutine
def invariants_forward(space: NetworkSpace, sizes: PaddedSizes, matrices: Weights, block: Block) -> None:
    """From the density to the features."""
    states, channels, stack, atoms = space.states, sizes.channels, block.stack, block.atoms
    for atom in range(atoms):
        for k in range(0, sizes.radial, WIDTH):
            store(space.features, atom, k, load(space.density, atom, k))
    if not sizes.l_max:
        return
    a = _slab(states, sizes, 0, atoms)
    column = sizes.radial  # of the next features to write
    embed = window(matrices.embed, stack * (sizes.l_max + 1) * sizes.radial, 0, 1)
    _linear(a, window(space.density, 0, 0, 1), embed, (sizes.l_max, atoms, sizes.radial, channels), False)
    # Shifted loads run into the row after A, which may hold an old NaN.
    _clear(_slab(states, sizes, 1, atoms), channels)
    for shift in range(sizes.shifts):
        _sum_over_m(
            window(space.features, 0, column, 1), a, window(a, 0, shift, 1), sizes.l_max, atoms, channels
        )
        column += (sizes.l_max + 1) * channels
    for product in range(sizes.products):
        for j in range(3):  # W1 acts on the last product, and W2 and W3 on A.
            source = _slab(states, sizes, 0 if j else 4 * product, atoms)
            weights = _mix(matrices, sizes, stack, 3 * product + j)
            target = _slab(states, sizes, 4 * product + 1 + j, atoms)
            _linear(target, source, weights, (sizes.l_product, atoms, channels, channels), False)
        left, right, third, x = _product_slabs(states, sizes, product, atoms)
        contract(_flat(x, atoms), _flat(left, atoms), _flat(right, atoms), space.gaunt, atoms * channels)
        for other in (third, x):
            _sum_over_m(window(space.features, 0, column, 1), x, other, sizes.l_product, atoms, channels)
            column += (sizes.l_product + 1) * channels


@subroutine
def invariants_backward(
    space: NetworkSpace, sizes: PaddedSizes, transposes: Transposes, gradient: Weights | None, block: Block
) -> None:
    """From `features_bar` to `density_bar`. It adds to the gradient in the weights, if that is given."""
    states, states_bar, channels = space.states, space.states_bar, sizes.channels
    stack, atoms = block.stack, block.atoms
    a, a_bar = _slab(states, sizes, 0, atoms), _slab(states_bar, sizes, 0, atoms)
    _clear(
        a_bar, atoms * ((sizes.l_max + 1) ** 2 + 4 * sizes.products * (sizes.l_product + 1) ** 2) * channels
    )
    column = sizes.features
    shape = sizes.l_product, atoms, channels, channels
    for product in range(sizes.products - 1, -1, -1):
        left, right, third, x = _product_slabs(states, sizes, product, atoms)
        left_bar, right_bar, third_bar, x_bar = _product_slabs(states_bar, sizes, product, atoms)
        for other, other_bar in ((x, x_bar), (third, third_bar)):
            column -= (sizes.l_product + 1) * channels
            sums_bar = window(space.features_bar, 0, column, 1)
            _spread_over_m(x_bar, sums_bar, other, sizes.l_product, atoms, channels)
            _spread_over_m(other_bar, sums_bar, x, sizes.l_product, atoms, channels)
        # Gaunt coefficients are symmetric in all three indices, so the product is its own transpose.
        bars = _flat(left_bar, atoms), _flat(right_bar, atoms)
        factors = _flat(right, atoms), _flat(left, atoms)
        contract_two(bars, _flat(x_bar, atoms), factors, space.gaunt, atoms * channels)
        for j in range(3):
            source = 0 if j else 4 * product
            target_bar = _slab(states_bar, sizes, 4 * product + 1 + j, atoms)
            weights = _mix(transposes, sizes, stack, 3 * product + j)
            _linear(_slab(states_bar, sizes, source, atoms), target_bar, weights, shape, True)
            if gradient is not None:
                mix_bar = _mix(gradient, sizes, stack, 3 * product + j)
                _linear_gradient(mix_bar, _slab(states, sizes, source, atoms), target_bar, shape)
    for shift in range(sizes.shifts if sizes.l_max else 0):
        sums_bar = window(space.features_bar, 0, sizes.radial + shift * (sizes.l_max + 1) * channels, 1)
        _spread_over_m(a_bar, sums_bar, window(a, 0, shift, 1), sizes.l_max, atoms, channels)
        _spread_over_m(window(a_bar, 0, shift, 1), sums_bar, a, sizes.l_max, atoms, channels)
    embed = window(transposes.embed, stack * (sizes.l_max + 1) * channels, 0, 1)
    _linear(
        window(space.density_bar, 0, 0, 1), a_bar, embed, (sizes.l_max, atoms, channels, sizes.radial), False
    )
    if gradient is not None:
        embed_bar = window(gradient.embed, stack * (sizes.l_max + 1) * sizes.radial, 0, 1)
        shape = sizes.l_max, atoms, sizes.radial, channels
        _linear_gradient(embed_bar, window(space.density, 0, 0, 1), a_bar, shape)
    for atom in range(atoms):
        for k in range(0, sizes.radial, WIDTH):
            add_to(space.density_bar, atom, k, load(space.features_bar, atom, k))


@subroutine
def _mix(matrices: Weights | Transposes, sizes: PaddedSizes, stack: int, index: int) -> Grid:
    """One of the matrices W1, W2 and W3 of the products, for all degrees."""
    return window(
        matrices.mix, (stack * 3 * sizes.products + index) * (sizes.l_product + 1) * sizes.channels, 0, 1
    )


@subroutine
def _slab(states: Grid, sizes: PaddedSizes, index: int, atoms: int) -> Grid:
    """One of the arrays that `NetworkSpace.states` holds end to end."""
    harmonics_before = (sizes.l_max + 1) ** 2 + (index - 1) * (sizes.l_product + 1) ** 2 if index else 0
    return window(states, harmonics_before * atoms, 0, 1)


@subroutine
def _product_slabs(states: Grid, sizes: PaddedSizes, product: int, atoms: int) -> tuple:
    """A product's two factors, A·W3, and the product itself."""
    left = _slab(states, sizes, 4 * product + 1, atoms)
    rows = (sizes.l_product + 1) ** 2 * atoms
    return left, window(left, rows, 0, 1), window(left, 2 * rows, 0, 1), window(left, 3 * rows, 0, 1)


@subroutine
def _linear(out: Grid, x: Grid, weights: Grid, shape: tuple[int, int, int, int], accumulate: bool) -> None:
    """out[lm] (+)= x[lm] @ weights[l], for shape = (l_max, atoms, inputs, outputs)."""
    l_max, atoms, inputs, outputs = shape
    for degree in range(l_max + 1):
        row = degree * degree * atoms
        rows = (2 * degree + 1) * atoms
        matrix = window(weights, degree * inputs, 0, 1)
        matmul(window(out, row, 0, 1), window(x, row, 0, 1), matrix, (rows, inputs, outputs), accumulate)


@subroutine
def _linear_gradient(weights_bar: Grid, x: Grid, out_bar: Grid, shape: tuple[int, int, int, int]) -> None:
    """Add the gradient of `_linear` in its weights."""
    l_max, atoms, inputs, outputs = shape
    for degree in range(l_max + 1):
        row = degree * degree * atoms
        rows = (2 * degree + 1) * atoms
        matrix_bar = window(weights_bar, degree * inputs, 0, 1)
        matmul(
            matrix_bar,
            transposed(window(x, row, 0, 1)),
            window(out_bar, row, 0, 1),
            (inputs, rows, outputs),
            True,
        )


@subroutine
def _flat(slab: Grid, atoms: int) -> Grid:
    """A view of a slab in which (atom, channel) is one row."""
    return window(slab, 0, 0, atoms)


@subroutine
def _sum_over_m(sums: Grid, x: Grid, y: Grid, l_max: int, atoms: int, channels: int) -> None:
    """sums[atom, l·channels + c] = Σ_m x·y."""
    for degree in range(l_max + 1):
        for atom in range(atoms):
            for c in range(0, channels, WIDTH):
                running = zero_like(load(x, 0, 0))
                for lm in range(degree * degree, (degree + 1) * (degree + 1)):
                    running += load(x, lm * atoms + atom, c) * load(y, lm * atoms + atom, c)
                store(sums, atom, degree * channels + c, running)


@subroutine
def _spread_over_m(x_bar: Grid, sums_bar: Grid, y: Grid, l_max: int, atoms: int, channels: int) -> None:
    """The pullback of `_sum_over_m` to one of its factors."""
    for degree in range(l_max + 1):
        for atom in range(atoms):
            for c in range(0, channels, WIDTH):
                factor = load(sums_bar, atom, degree * channels + c)
                for lm in range(degree * degree, (degree + 1) * (degree + 1)):
                    add_to(x_bar, lm * atoms + atom, c, factor * load(y, lm * atoms + atom, c))


@subroutine
def _clear(grid: Grid, count: int) -> None:
    for start in range(0, count, WIDTH):
        store(grid, 0, start, zero_like(load(grid, 0, 0)))
