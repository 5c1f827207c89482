"""The prior that two atoms repel when they are closer than the data ever has them."""

import numpy as np

from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.model.definition import Model
from symmforce.training.priors.demand import Demand
from symmforce.training.repulsion import FADE

DIMERS = 4  # in each batch
MIN_PUSH = 0.5  # eV/Å. This is well above what `raise_walls` enforces, so that the walls can stay low.
WEIGHT = 1e-3  # of all dimers together, in the squared loss


class DimerPrior:
    """Its dimers lie between a pair's shortest distance and the start of the fading, most near the first."""

    def __init__(self, model: Model, compute: Compute) -> None:
        self._onset = model.repulsion.onset.cpu().numpy()
        self._elements = len(model.numbers)
        self._compute = compute
        self._apart = np.zeros((DIMERS, 2 * DIMERS, 3))  # Each dimer's second atom is pushed along +x.
        self._apart[range(DIMERS), range(1, 2 * DIMERS, 2), 0] = 1

    def draw(self, rng: np.random.Generator, batch_atoms: float) -> list[Demand]:
        pair = rng.integers(len(self._onset), size=DIMERS)
        distance = self._onset[pair] * (1 - (1 - FADE) * rng.random(DIMERS) ** 2)
        dimers = Neighborhoods.dimers(pair, distance, self._elements, self._compute)
        return [Demand(dimers, self._apart, MIN_PUSH, WEIGHT / DIMERS)]
