"""`model.AtomicMLP` for a block of atoms, and its pullback."""

import numpy as np

from symmforce.backends.cpu.kernels.algebra import matmul
from symmforce.backends.cpu.kernels.compiling import subroutine
from symmforce.backends.cpu.kernels.edges import BLOCK
from symmforce.backends.cpu.kernels.grids import (
    Grid,
    add_to,
    item,
    load,
    load_wide,
    store,
    transposed,
    window,
)
from symmforce.backends.cpu.kernels.lanes import WIDTH, clamp, exp, highest, scalar, total, zero_like
from symmforce.backends.cpu.kernels.network import Block, NetworkSpace, PaddedSizes, Transposes
from symmforce.backends.weights import Constants, Weights
from symmforce.model.uncertainty import HEADS


@subroutine
def mlp_forward(
    space: NetworkSpace, sizes: PaddedSizes, weights: Weights, constants: Constants, block: Block
) -> None:
    """From the features to the energies. The features are standardised in place; padding has a gain of 0."""
    element, stack, atoms = block
    mean, gain = constants.mean, constants.gain
    for atom in range(atoms):
        linear = zero_like(load(space.features, atom, 0))
        for f in range(0, sizes.features, WIDTH):
            standard = (load(space.features, atom, f) - load(mean, element, f)) * load(gain, element, f)
            store(space.features, atom, f, standard)
            linear += standard * load(weights.skip, element, f)
        store(space.energy, atom, 0, total(linear))
    for layer in range(sizes.layers):
        source, width = _layer_input(space.features, space.hidden, sizes, layer)
        matrix = _layer_matrix(weights, sizes, stack, layer, sizes.features)
        start = layer * BLOCK
        matmul(window(space.hidden, start, 0, 1), source, matrix, (atoms, width, sizes.hidden), False)
        for row in range(start, start + atoms):
            for h in range(0, sizes.hidden, WIDTH):
                x = load(space.hidden, row, h) + load(weights.bias, element * sizes.layers + layer, h)
                sigmoid = 1 / (1 + exp(clamp(-1 * x, -np.inf, 40)))
                store(space.hidden, row, h, x * sigmoid)
                store(space.hidden_slope, row, h, sigmoid * (1 + x * (1 - sigmoid)))
    for atom in range(atoms):
        for h in range(0, sizes.hidden, WIDTH):
            unit = load(space.hidden, (sizes.layers - 1) * BLOCK + atom, h)
            add_to(space.energy, atom, 0, total(unit * load(weights.head, element, h)))


@subroutine
def write_novelty(
    novelty: np.ndarray, space: NetworkSpace, probe: Grid, element: int, atoms: np.ndarray
) -> None:
    """novelty[atom] = |standardised features @ probe|², for the atoms of a block."""
    features = space.features.shape[-1]
    heads = window(space.heads, 0, 0, 1)
    matrix = window(probe, element * features, 0, 1)
    matmul(heads, window(space.features, 0, 0, 1), matrix, (len(atoms), features, HEADS), False)
    for member in range(len(atoms)):
        answers = load_wide(heads, member, 0)  # The heads fill exactly one wide vector.
        novelty[atoms[member]] = scalar(total(answers * answers))


@subroutine
def mlp_backward(
    space: NetworkSpace,
    sizes: PaddedSizes,
    weights: Weights,
    transposes: Transposes,
    constants: Constants,
    gradient: Weights | None,
    block: Block,
) -> None:
    """From the seeds to `features_bar`. It adds to the gradient in the weights, if that is given."""
    element, stack, atoms = block
    for atom in range(atoms):
        seed = item(space.seed, atom, 0)
        row = (sizes.layers - 1) * BLOCK + atom
        for h in range(0, sizes.hidden, WIDTH):
            store(space.hidden_bar, row, h, seed * load(weights.head, element, h))
            if gradient is not None:
                add_to(gradient.head, element, h, highest(seed * load(space.hidden, row, h)))
    for layer in range(sizes.layers - 1, -1, -1):
        for row in range(layer * BLOCK, layer * BLOCK + atoms):
            for h in range(0, sizes.hidden, WIDTH):
                x_bar = load(space.hidden_bar, row, h) * load(space.hidden_slope, row, h)
                store(space.hidden_bar, row, h, x_bar)
                if gradient is not None:
                    add_to(gradient.bias, element * sizes.layers + layer, h, highest(x_bar))
        target_bar = window(space.hidden_bar, layer * BLOCK, 0, 1)
        source_bar, width = _layer_input(space.features_bar, space.hidden_bar, sizes, layer)
        matrix = _layer_matrix(transposes, sizes, stack, layer, sizes.hidden)
        matmul(source_bar, target_bar, matrix, (atoms, sizes.hidden, width), False)
        if gradient is not None:
            source = transposed(_layer_input(space.features, space.hidden, sizes, layer)[0])
            matrix_bar = _layer_matrix(gradient, sizes, stack, layer, sizes.features)
            matmul(matrix_bar, source, target_bar, (width, atoms, sizes.hidden), True)
    for atom in range(atoms):
        seed = item(space.seed, atom, 0)
        for f in range(0, sizes.features, WIDTH):
            standard_bar = load(space.features_bar, atom, f) + seed * load(weights.skip, element, f)
            store(space.features_bar, atom, f, standard_bar * load(constants.gain, element, f))
            if gradient is not None:
                add_to(gradient.skip, element, f, highest(seed * load(space.features, atom, f)))


@subroutine
def _layer_input(features: Grid, hidden: Grid, sizes: PaddedSizes, layer: int) -> tuple[Grid, int]:
    if layer:
        return window(hidden, (layer - 1) * BLOCK, 0, 1), sizes.hidden
    return window(features, 0, 0, 1), sizes.features


@subroutine
def _layer_matrix(
    matrices: Weights | Transposes, sizes: PaddedSizes, stack: int, layer: int, first_rows: int
) -> Grid:
    if layer:
        return window(matrices.deeper, (stack * (sizes.layers - 1) + layer - 1) * sizes.hidden, 0, 1)
    return window(matrices.first, stack * first_rows, 0, 1)
