"""From an atom's features to its energy."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from symmforce.model.architecture import Architecture
from symmforce.model.elements import ElementMixing, own_product, per_element

SKIP_SCALE = 0.1  # It slows the linear skip down, since there are many more features than hidden units.


class AtomicMLP(nn.Module):
    """A SiLU network for each element on standardised features, with a linear skip from them."""

    mean: Tensor  # (elements, features)
    gain: Tensor  # (elements, features) 1 / deviation
    live: Tensor  # (features,) 0 for those that do not exist
    scale: Tensor  # eV, the unit of the output layer

    def __init__(self, sizes: Architecture, elements: int, stack: int) -> None:
        super().__init__()
        self.sizes = sizes
        rank, hidden = sizes.element_rank, sizes.hidden
        self.register_buffer("mean", torch.zeros(elements, sizes.features))
        self.register_buffer("gain", torch.ones(elements, sizes.features))
        self.register_buffer("live", torch.tensor(sizes.live_features()), persistent=False)
        self.register_buffer("scale", torch.ones(()))
        self.first = nn.Parameter(torch.zeros(rank, sizes.features, hidden))
        self.deeper = nn.Parameter(torch.zeros(rank, sizes.layers - 1, hidden, hidden))
        self.bias = nn.Parameter(torch.zeros(stack, sizes.layers * hidden))
        self.output = nn.Parameter(torch.zeros(stack, hidden + sizes.features + 1))

    def small_weights(self, own: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each element's biases (layers, hidden), and its head, skip and constant in eV.

        `own` is `ElementMixing.own`.
        """
        output = self.scale * per_element(own, self.output)
        head, skip, constant = output.split([self.sizes.hidden, self.sizes.features, 1], 1)
        bias = per_element(own, self.bias).unflatten(1, (self.sizes.layers, -1))
        return bias, head, SKIP_SCALE * skip, constant[:, 0]

    def standardized(self, features: Tensor, element: Tensor) -> Tensor:
        return (features - self.mean[element]) * (self.gain * self.live)[element]

    def last_hidden(
        self, features: Tensor, element: Tensor, mixing: ElementMixing, context: Tensor | float = 0.0
    ) -> Tensor:
        """(atoms, hidden), from standardised features. The `context` is added to the first layer's bias."""
        bias = self.small_weights(mixing.own())[0][element]
        coefficients = mixing.low_rank()[element]
        x = silu(own_product(features, self.first, coefficients) + bias[:, 0] + context)
        for layer, stack in enumerate(self.deeper.unbind(1), 1):
            x = silu(own_product(x, stack, coefficients) + bias[:, layer])
        return x

    def read_out(self, features: Tensor, hidden: Tensor, element: Tensor, mixing: ElementMixing) -> Tensor:
        """(atoms,) the energies in eV."""
        _, head, skip, constant = (weights[element] for weights in self.small_weights(mixing.own()))
        return (hidden * head).sum(1) + (features * skip).sum(1) + constant
