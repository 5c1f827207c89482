"""Other models that fit the data about as well. Their scatter in a figure is its `model_error`.

A member adds δE = Σ_i (φ_i·w + c) to the energy, with one of the draws in `Uncertainty.committee`.
"""

from copy import deepcopy

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.inference.evaluator import Evaluator
from symmforce.model.mlp import SKIP_SCALE

MEMBERS = 6  # that run again whatever is not linear in the energy
LACKING = (
    "The model is from an earlier release, and has no model errors; `train --init` on its data gives it them."
)


class Committee:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._draws = evaluator, evaluator.model.required_uncertainty().committee

    @classmethod
    def of(cls, evaluator: Evaluator) -> "Committee | None":
        """None for a model that has none."""
        uncertainty = evaluator.model.uncertainty
        return cls(evaluator) if uncertainty is not None and uncertainty.committee.any() else None

    def energies(self, atoms: Atoms) -> np.ndarray:
        """(DRAWS,) eV, each δE. To first order, a minimum, a saddle or a free energy changes by it."""
        structure = self._evaluator.prepare(atoms, "the structure")
        features = np.column_stack([self._evaluator.standard_features(structure), np.ones(len(atoms))])
        sums = (structure.element == np.arange(len(self._draws))[:, None]) @ features
        return np.einsum("ef,efd->d", sums, self._draws.cpu().numpy())

    def members(self) -> list[Evaluator]:
        """The first draws, as models of their own."""
        found = []
        for draw in self._draws.unbind(2)[:MEMBERS]:
            model = deepcopy(self._evaluator.model)
            change, output = draw / model.mlp.scale, model.mlp.output[:, model.sizes.hidden :]
            change[:, :-1] /= SKIP_SCALE
            if model.mixing.stack > 1:  # An element's own row counts times its trust.
                output[1:] += change / model.mixing.trust.clamp(min=1e-3)
            else:
                output += change
            found.append(Evaluator(model, self._evaluator.compute))
        return found


def scatter(changes: ArrayLike) -> np.ndarray:
    """The RMS of the changes that the members make to a figure, which lie along the first axis."""
    return np.sqrt(np.mean(np.square(changes), 0))
