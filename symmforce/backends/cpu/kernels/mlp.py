"""`model.AtomicMLP` for a block of atoms that share their matrices, and its pullback."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from symmforce.backends.cpu.compiler.grids import Grid, spans
from symmforce.backends.cpu.compiler.lanes import Lanes, Real, clamp, exp, multiply_add, widened
from symmforce.backends.cpu.compiler.tracing import Index, Integer, loop
from symmforce.backends.cpu.kernels.algebra import ROW_TILE, inner_product, matmul
from symmforce.backends.cpu.kernels.invariants import Matrices
from symmforce.model.architecture import Architecture
from symmforce.model.uncertainty import HEADS

BLOCK = 3 * ROW_TILE  # atoms


class Layers(NamedTuple):
    """The MLP's part of a workspace, with a row for each member of a block."""

    features: Any
    features_bar: Any
    hidden: Any  # after SiLU
    hidden_slope: Any
    hidden_bar: Any
    sent: Any  # the next round's context and gates, if there is one
    sent_bar: Any
    heads: Any  # of the uncertainty
    energy: Any


class Block(NamedTuple):
    given: Any  # the kernel's arguments
    atoms: Grid
    size: Index
    has_energy: bool  # If not, only the readouts of the charges are pulled back.

    def members(self) -> Iterator[tuple[Integer, Index, Index]]:
        """A loop over the atoms, with the row, the index and the element of each."""
        for member in loop(self.size):
            atom = self.atoms[member]
            yield member, atom, self.given.element[atom]

    def seed(self, atom: Index) -> Real:
        """The cotangent of an atom's energy. It is 1, and the dual form gives it a tangent."""
        if not self.has_energy:
            return 0.0
        if hasattr(self.given, "energy_bar"):
            return Lanes(widened(1.0, 1) + self.given.energy_bar[atom].parts)
        return 1.0


def layer_shapes(sizes: Architecture, sends: bool) -> Layers:
    features, hidden = (BLOCK, sizes.features), (sizes.layers, BLOCK, sizes.hidden)
    sent = BLOCK, sizes.sent if sends else 0
    return Layers(features, features, hidden, hidden, hidden, sent, sent, (BLOCK, HEADS), (BLOCK,))


def mlp_forward(
    layers: Layers,
    sizes: Architecture,
    block: Block,
    weights: Matrices,
    context: Callable[[Index], Grid] | None,
) -> None:
    """From the features to the last hidden layer and to `sent`. The features are standardised in place."""
    given = block.given
    for member, _, element in block.members():
        features, mean, gain = layers.features[member], given.mean[element], given.gain[element]
        for f in spans(sizes.features):
            features[f] = (features[f] - mean[f]) * gain[f]
    for layer in range(sizes.layers):
        source = layers.hidden[layer - 1] if layer else layers.features
        matmul(layers.hidden[layer], source, _matrix(weights, layer), block.size, source.shape[1], False)
        for member, atom, element in block.members():
            for h in spans(sizes.hidden):
                x = layers.hidden[layer, member, h] + given.bias[element, layer, h]
                if context and not layer:
                    x += context(atom)[h]
                sigmoid = 1 / (1 + exp(clamp(-x, high=40.0)))
                layers.hidden[layer, member, h] = x * sigmoid
                layers.hidden_slope[layer, member, h] = sigmoid * (1 + x * (1 - sigmoid))
    if layers.sent.shape[1]:
        matmul(layers.sent, layers.hidden[sizes.layers - 1], weights.send, block.size, sizes.hidden, False)


def read_out(layers: Layers, sizes: Architecture, block: Block) -> None:
    """Write the energies."""
    for member, _, element in block.members():
        head = inner_product(layers.hidden[sizes.layers - 1, member], block.given.head[element])
        skip = inner_product(layers.features[member], block.given.skip[element])
        layers.energy[member] = head + skip + block.given.constant[element]


def write_novelty(layers: Layers, sizes: Architecture, block: Block) -> None:
    """novelty = |standardised features @ probe|², for a block of one element."""
    probe = block.given.probe[block.given.element[block.atoms[0]]]
    matmul(layers.heads, layers.features, probe, block.size, sizes.features, False)
    for member, atom, _ in block.members():
        block.given.novelty[atom] = inner_product(layers.heads[member], layers.heads[member])


def mlp_backward(layers: Layers, sizes: Architecture, block: Block, transposes: Matrices) -> None:
    """From the seeds and `sent_bar` to `hidden_bar`, the cotangents before each SiLU, and `features_bar`.

    With charges, the last layer's `hidden_bar` holds their part already.
    """
    given, sent = block.given, layers.sent.shape[1]
    if sent:
        last_bar = layers.hidden_bar[sizes.layers - 1]
        matmul(last_bar, layers.sent_bar, transposes.send, block.size, sent, sizes.charges)
    for layer in reversed(range(sizes.layers)):
        hidden_bar = layers.hidden_bar[layer]
        for member, atom, element in block.members():
            for h in spans(sizes.hidden):
                is_last = layer == sizes.layers - 1
                unit_bar = hidden_bar[member, h] if sent or sizes.charges or not is_last else None
                if is_last:
                    unit_bar = multiply_add(block.seed(atom), given.head[element, h], unit_bar)
                hidden_bar[member, h] = unit_bar * layers.hidden_slope[layer, member, h]
        source_bar = layers.hidden_bar[layer - 1] if layer else layers.features_bar
        matmul(source_bar, hidden_bar, _matrix(transposes, layer), block.size, sizes.hidden, False)
    for member, atom, element in block.members():
        features_bar, skip, gain = layers.features_bar[member], given.skip[element], given.gain[element]
        seed = block.seed(atom)
        for f in spans(sizes.features):
            features_bar[f] = multiply_add(seed, skip[f], features_bar[f]) * gain[f]


def add_mlp_gradient(
    layers: Layers, sizes: Architecture, block: Block, matrices_bar: Matrices, bar: Any
) -> None:
    """After `mlp_backward`. `bar` has the gradients of the weights that are no matrices."""
    for layer in range(sizes.layers):
        source = layers.hidden[layer - 1] if layer else layers.features
        matmul(
            _matrix(matrices_bar, layer),
            source.T,
            layers.hidden_bar[layer],
            source.shape[1],
            block.size,
            True,
        )
    if layers.sent.shape[1]:
        last_hidden = layers.hidden[sizes.layers - 1]
        matmul(matrices_bar.send, last_hidden.T, layers.sent_bar, sizes.hidden, block.size, True)
    for member, atom, element in block.members():
        for h in spans(sizes.hidden):
            for layer in range(sizes.layers):
                bar.bias[element, layer, h] += layers.hidden_bar[layer, member, h].highest
        if not block.has_energy:
            continue
        seed = block.seed(atom)
        bar.constant[element] += block.given.energy_bar[atom]
        for h in spans(sizes.hidden):
            bar.head[element, h] += (seed * layers.hidden[sizes.layers - 1, member, h]).highest
        for f in spans(sizes.features):
            bar.skip[element, f] += (seed * layers.features[member, f]).highest


def _matrix(matrices: Matrices, layer: int) -> Grid:
    return matrices.deeper[layer - 1] if layer else matrices.first_layer
