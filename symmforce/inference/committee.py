"""Other models that fit the data about as well. Their scatter in a figure is its `model_error`.

A member adds δE = Σ_i (φ_i·w + c) to the energy, with one of the draws in `Uncertainty.committee`.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.inference.evaluator import Evaluator
from symmforce.model.mlp import SKIP_SCALE

MEMBERS = 6  # This many find again whatever is not linear in the energy.
LACKING = (
    "The model is from an earlier release, and has no model errors; `train --init` on its data gives it them."
)


class Committee:
    """A model of an earlier release has none. The committee is then false, and its errors are NaN."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        uncertainty = evaluator.model.uncertainty
        self._draws = torch.zeros(0) if uncertainty is None else uncertainty.committee
        self.notes = [] if self else [LACKING]

    def __bool__(self) -> bool:
        return bool(self._draws.any())

    def error_of_energy(self, terms: Iterable[tuple[ArrayLike, Atoms]]) -> Any:
        """Return the error of a sum of energies, each with its weight, or of several such sums."""
        return scatter(sum(np.multiply.outer(self.energies(atoms), weight) for weight, atoms in terms))

    def error_of(self, find: Callable[[Evaluator], Any]) -> Any:
        """Return the errors of what `find` gives with a model: numbers, arrays, or dicts of them.

        A member for which a figure is None, as for an unstable crystal, has no say in its error.
        """
        return _scatter_of(find(self._evaluator), [find(member) for member in self.members()])

    def energies(self, atoms: Atoms) -> np.ndarray:
        """Return each draw's δE in eV. To first order, a minimum, a saddle or a free energy changes by it."""
        if not self:
            return np.full(1, np.nan)
        structure = self._evaluator.prepare(atoms, "the structure")
        features = np.column_stack([self._evaluator.standard_features(structure), np.ones(len(atoms))])
        sums = (structure.element == np.arange(len(self._draws))[:, None]) @ features
        return np.einsum("ef,efd->d", sums, self._draws.cpu().numpy())

    def members(self) -> list[Evaluator]:
        """Return the first draws, as models of their own."""
        found = []
        for draw in self._draws.unbind(2)[:MEMBERS] if self else ():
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
    """Return the RMS of the changes that the members make to a figure, which lie along the first axis."""
    return np.sqrt(np.mean(np.square(changes), 0))


def _scatter_of(own: Any, others: list[Any]) -> Any:
    others = [other for other in others if other is not None]
    if isinstance(own, dict):
        return {key: _scatter_of(value, [other.get(key) for other in others]) for key, value in own.items()}
    if own is None:
        return None
    if len(others) < 2:
        return None if others else np.nan * np.asarray(own)
    if np.ndim(own) == 1:  # A curve may end sooner.
        length = min(map(len, [own, *others]))
        own, others = own[:length], [other[:length] for other in others]
    return scatter(np.subtract(others, own))
