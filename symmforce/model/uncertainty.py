"""How far an atom lies from what the model was trained on, in the units of its likely force error."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from symmforce.data.batch import Batch

HEADS = 32  # whose answers give the novelty
DRAWS = 16  # of the committee
MAX_SPAN = 2_000_000  # numbers in `Uncertainty.span`. Beyond that, only the leading directions of C are kept.
DEFICIT_ONSET = 0.98  # An atom has a deficit below this share of the lowest neighbour count in the data.
DEFICIT_SLOPE = 6.0  # times the RMS force. It puts a crystal's surface above the hottest of its liquid.
TINY = 1e-100  # It keeps the ratios finite for an atom with no neighbours.


class Uncertainty(nn.Module):
    """Linear heads on the standardised features φ, drawn from the last layer's posterior.

        novelty = Σ_h (φ · probe_h)²
        uncertainty² = (novelty + the neighbours' mean novelty) / 2 + (slope · deficit)²

    Up to a factor, the novelty estimates φᵀ·C⁻¹·φ, with C the mean of φ·φᵀ over an element's training atoms.
    The factor makes the uncertainty the RMS length of the force error on frames that were held out. A force
    depends on the neighbours' energies too, so their novelty counts.

    Missing neighbours make features small, which the novelty hardly notices. The deficit is the share by
    which an atom has fewer than any in the data.
    """

    probe: Tensor  # (elements, features, HEADS) eV/Å, the weights of the heads
    factor: Tensor  # (elements,) eV/Å, already part of the probe
    span: Tensor  # (elements, features, rank) C = span · spanᵀ, for a fine-tuning to add to
    shortest: Tensor  # (elements, elements) Å in the data; the cutoff for a pair that never met
    neighbors: Tensor  # (elements, 2) the fewest and the most that an atom had
    sparsest: Tensor  # (elements,) the lowest `smooth_neighbor_count` that an atom had
    slope: Tensor  # eV/Å
    committee: Tensor  # (elements, features + 1, DRAWS) eV, as `training.posterior` draws it, or else zeros

    def __init__(self, elements: int, features: int) -> None:
        super().__init__()
        rank = min(features, MAX_SPAN // (elements * features))
        self.register_buffer("probe", torch.zeros(elements, features, HEADS))
        self.register_buffer("span", torch.zeros(elements, features, rank))
        self.register_buffer("factor", torch.zeros(elements))
        self.register_buffer("shortest", torch.zeros(elements, elements))
        self.register_buffer("neighbors", torch.zeros(elements, 2))
        self.register_buffer("sparsest", torch.zeros(elements))
        self.register_buffer("slope", torch.zeros(()))
        self.register_buffer("committee", torch.zeros(elements, features + 1, DRAWS))

    def forward(self, features: Tensor, element: Tensor) -> Tensor:
        """The answers of the heads to standardised features: (atoms, features) -> (atoms, HEADS)."""
        heads = features.new_empty(len(features), HEADS)
        for index in element.unique().tolist():
            heads[element == index] = features[element == index] @ self.probe[index]
        return heads

    @torch.no_grad()
    def set_factor(self, factor: Tensor | float) -> None:
        """Give each element's uncertainty this size, in eV/Å for each unit of novelty."""
        factor = torch.as_tensor(factor).to(self.factor).clamp(min=1e-12)
        self.probe.mul_((factor / self.factor)[:, None, None])
        self.committee.mul_((factor / self.factor).mean())
        self.factor.copy_(factor)

    def formula(self) -> "UncertaintyFormula":
        return UncertaintyFormula(self.sparsest.cpu().numpy().astype(float) + TINY, float(self.slope))


class UncertaintyFormula(NamedTuple):
    """The last step, from `novelty_sums` to the uncertainty. It runs on the host for every back end."""

    sparsest: np.ndarray
    slope: float

    def __call__(self, sums: np.ndarray, element: np.ndarray) -> np.ndarray:
        own, weighted, weights, count = sums.T
        return np.sqrt((own + weighted / (weights + TINY)) / 2 + self.of_deficit(count, element) ** 2)

    def of_deficit(self, count: np.ndarray, element: np.ndarray) -> np.ndarray:
        """Return the part that stems from missing neighbours, given each atom's smooth count of them."""
        return self.slope * np.maximum(DEFICIT_ONSET - (count + TINY) / self.sparsest[element], 0.0)


def novelty_sums(novelty: Tensor, batch: Batch, cutoff: float) -> Tensor:
    """(atoms, 4): an atom's novelty, Σ w·novelty and Σ w over its neighbours, and their smooth count.

    The weights are w = (1 - distance / cutoff)³. The engines form the same sums in their kernels.
    """
    weights = (1 - batch.distances / cutoff) ** 3
    weighted = batch.sum_by_center(weights * novelty[batch.neighbor])
    return torch.stack(
        [novelty, weighted, batch.sum_by_center(weights), smooth_neighbor_count(batch, cutoff)], 1
    )


def smooth_neighbor_count(batch: Batch, cutoff: float) -> Tensor:
    """(atoms,) in which a neighbour counts the less, the nearer it is to the cutoff."""
    return batch.sum_by_center(share_in_count(batch.distances, cutoff))


def share_in_count(distances: Any, cutoff: float) -> Any:
    return 1 - (distances / cutoff) ** 8
