"""What a prior is, and the penalty for a model that does not meet its demands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from symmforce.backends.interface import SATURATION
from symmforce.data.batch import Neighborhoods


@dataclass(frozen=True)
class Demand:
    """The forces on a structure must reach a minimum along each of some directions.

    lack_k = max(0, minimum - directions[k] · forces)
    penalty = weight · Σ_k SATURATION² · ln(1 + (lack_k / SATURATION)²)
    """

    structure: Neighborhoods
    directions: np.ndarray  # (count, atoms, 3)
    minimum: float  # eV/Å
    weight: float


class Prior(Protocol):
    def draw(self, rng: np.random.Generator, batch_atoms: float) -> list[Demand]:
        """The demands for one batch, given about how many labelled atoms it has."""


def add_penalties(demands: Sequence[Demand], forces: np.ndarray, gradient: np.ndarray) -> float:
    """The sum of the penalties, given the structures' forces end to end.

    Its gradient is added to `gradient`.
    """
    total = 0.0
    start = 0
    for demand in demands:
        atoms = slice(start, start + len(demand.structure.element))
        directions = demand.directions.reshape(len(demand.directions), -1)
        lacking = np.maximum(demand.minimum - directions @ forces[atoms].ravel(), 0)
        squares = np.square(lacking / SATURATION)
        total += demand.weight * SATURATION**2 * float(np.log1p(squares).sum())
        slopes = 2 * demand.weight * lacking / (1 + squares)
        gradient[atoms] -= (slopes @ directions).reshape(-1, 3)
        start = atoms.stop
    return total
