"""Other models that fit the data about as well. Their scatter in a figure is its `model_error`.

A member adds δE = Σ_i (φ_i·w + c) to the energy, with one of the draws in `Uncertainty.committee`.

The members err alike on a kind of structure that no frame shows, so their scatter is too small there. The
atoms' uncertainty does see such structures. So each error is a multiple of the scatter, widened by

    (the largest uncertainty in the figure's structures / the largest in the data) ^ POWER
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.data.bonds import Units
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import OVER_SAMPLE, largest_uncertainty, limit_of_data
from symmforce.model.definition import Model
from symmforce.model.mlp import SKIP_SCALE

if TYPE_CHECKING:
    from symmforce.potential import Potential

Changed = TypeVar("Changed", bound=Model)

MEMBERS = 6  # This many find again whatever is not linear in the energy.
# These three are calibrated with scripts/trust/model_error.py. The first two multiply the scatter.
OF_ENERGIES = 0.55
OF_DERIVATIVES = 0.7
POWER = 0.5
STRAIN = 0.003  # A slope in the volume is taken over this.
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

    def novelty(self, structures: Iterable[Atoms]) -> float:
        """Return the largest uncertainty of their atoms, over the largest in the model's data."""
        if not self or not (limit := limit_of_data(cast("Potential", self._evaluator.model))):
            return 1.0
        return (
            OVER_SAMPLE * max(largest_uncertainty(self._evaluator.of(atoms)) for atoms in structures) / limit
        )

    def widening(self, structures: Iterable[Atoms]) -> float:
        """Return the factor on the members' scatter, for a figure that rests on these structures."""
        return max(1.0, self.novelty(structures)) ** POWER

    def error_of_energy(self, terms: Iterable[tuple[ArrayLike, Atoms]]) -> Any:
        """Return the error of a sum of energies, each with its weight, or of several such sums."""
        terms = list(terms)
        changes = sum(np.multiply.outer(self.energies(atoms), weight) for weight, atoms in terms)
        return OF_ENERGIES * self.widening(atoms for _, atoms in terms) * scatter(changes)

    def error_of(self, find: Callable[[Evaluator], Any], structures: Iterable[Atoms]) -> Any:
        """Return the errors of what `find` gives with a model: numbers, arrays, or dicts of them.

        A member for which a figure is None, as for an unstable crystal, has no say in its error.
        """
        others = [find(member) for member in self.members()]
        return _scatter_of(find(self._evaluator), others, OF_DERIVATIVES * self.widening(structures))

    def leaves_open(self, value: float, error: float, structures: Iterable[Atoms]) -> bool:
        """Say whether structures beyond the data leave even the sign of a figure open, which is then none."""
        return bool(2 * error > abs(value)) and self.novelty(structures) > 1

    def energies(self, atoms: Atoms) -> np.ndarray:
        """Return each draw's δE in eV. To first order, a minimum, a saddle or a free energy changes by it."""
        if not self:
            return np.full(1, np.nan)
        structure = self._evaluator.prepare(atoms, "the structure")
        features = np.column_stack([self._evaluator.standard_features(structure), np.ones(len(atoms))])
        sums = (structure.element == np.arange(len(self._draws))[:, None]) @ features
        return np.einsum("ef,efd->d", sums, self._draws.cpu().numpy())

    def volume_slopes(self, atoms: Atoms) -> np.ndarray:
        """Return each draw's dδE/dV in eV/Å³, sized as an error. Stiff molecules move as wholes."""
        arms = Units.of(atoms).arms
        narrower, wider = atoms.copy(), atoms.copy()
        for strained, strain in (narrower, -STRAIN), (wider, STRAIN):
            strained.set_cell((1 + strain) * atoms.cell, scale_atoms=True)
            strained.positions -= strain * arms
        changes = self.energies(wider) - self.energies(narrower)
        return OF_ENERGIES * self.widening([atoms]) * changes / (wider.cell.volume - narrower.cell.volume)

    def members(self) -> list[Evaluator]:
        """Return the first draws, as models of their own."""
        draws = self._draws.unbind(2)[:MEMBERS] if self else ()
        return [Evaluator(changed(self._evaluator.model, draw), self._evaluator.compute) for draw in draws]


@torch.no_grad()
def changed(original: Changed, draw: torch.Tensor) -> Changed:
    """Return a copy of a model that adds the δE of one draw (elements, features + 1)."""
    model = deepcopy(original)
    change, output = draw / model.mlp.scale, model.mlp.output[:, model.sizes.hidden :]
    change[:, :-1] /= SKIP_SCALE
    if model.mixing.stack > 1:  # An element's own row counts times its trust.
        output[1:] += change / model.mixing.trust.clamp(min=1e-3)
    else:
        output += change
    return model


def left_open(task: str) -> str:
    """Return why a figure is missing, and how to get it."""
    return (
        "it rests on structures unlike the model's data, and its model error is over half of it; "
        f"`symmforce learn --task {task} --init MODEL` on the same structures labels what it needs"
    )


def scatter(changes: ArrayLike) -> np.ndarray:
    """Return the RMS of the changes that the members make to a figure, which lie along the first axis."""
    return np.sqrt(np.mean(np.square(changes), 0))


def _scatter_of(own: Any, others: list[Any], widening: float) -> Any:
    others = [other for other in others if other is not None]
    if isinstance(own, dict):
        return {
            key: _scatter_of(value, [other.get(key) for other in others], widening)
            for key, value in own.items()
        }
    if own is None:
        return None
    if len(others) < 2:
        return None if others else np.nan * np.asarray(own)
    if np.ndim(own) == 1:  # A curve may end sooner.
        length = min(map(len, [own, *others]))
        own, others = own[:length], [other[:length] for other in others]
    return widening * scatter(np.subtract(others, own))
