"""The trained radial functions: G1's Gaussians, with their own weights, widths and centres for each pair."""

import torch
from torch import Tensor, nn

from symmforce.model.elements import per_element


class RadialFunctions(nn.Module):
    """R_k(r) = weight_k · fc(r) · exp(-eta_k · (r - Fs_k)²) for each pair of centre and neighbour element.

    What is trained is the change from a start that the data sets, so the L2 penalty pulls towards smooth,
    decaying Gaussians. A change has parts for all pairs, for the centre, for the neighbour and for the pair,
    so a pair that never met still gets a fair guess. `eta` is trained as its logarithm, to stay positive.
    """

    start: Tensor  # (centre, neighbour, 3·K): weight, log eta, Fs
    scale: Tensor  # 1 / √(mean neighbour count)

    def __init__(self, elements: int, stack: int, radial: int) -> None:
        super().__init__()
        self.register_buffer("start", torch.zeros(elements, elements, 3 * radial))
        self.register_buffer("scale", torch.ones(()))
        self.change = nn.Parameter(torch.zeros(stack, stack, 3 * radial))

    def forward(self, own: Tensor) -> Tensor:
        """(3, pairs, K): weight, eta and Fs, as `plain_density` takes them."""
        by_neighbor = per_element(own, self.change.transpose(0, 1))
        table = self.start + per_element(own, by_neighbor.transpose(0, 1))
        weight, log_eta, centers = table.flatten(0, 1).chunk(3, 1)
        return torch.stack([self.scale * weight, log_eta.exp(), centers])
