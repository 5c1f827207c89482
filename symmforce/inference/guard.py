"""Telling when a structure or a simulation has left what the model knows, and why."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.batch import element_indices
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import UncertaintyError, UncertaintyWarning
from symmforce.labels import FORCES
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.model.uncertainty import DEFICIT_SLOPE, share_in_count
from symmforce.options.dynamics import GuardOptions

if TYPE_CHECKING:
    from symmforce.potential import Potential

# An atom is outside the data at OVER_SAMPLE times the largest uncertainty in a sample of the training
# structures or, for a model that has not noted that, at OVER_ERROR times its force RMSE.
OVER_SAMPLE, OVER_ERROR = 3.0, 12.0
# In dynamics, an atom counts as outside only once its uncertainty is also this many times the force RMSE.
OVER_ERROR_IN_DYNAMICS = 8.0
LOST_ERROR = 0.04  # A run is lost once the atoms outside the data should spoil this share of all forces.
LASTING_CHECKS = 50  # Sound dynamics may pass a limit at this many checks,
BRIEF_CHECKS = 4  # but only at this many if an atom's force is as uncertain as it is large.
CHECK_INTERVAL = 10  # steps of dynamics
UNGUARDED = 1e9  # eV/Å, a `max_uncertainty` that no atom reaches
FAST_ATOM = 5.0  # eV. An atom with more kinetic energy is a projectile, which leaves any data on purpose.
REMEDY = (
    "Label frames like this one and train on them (`symmforce select` picks them), or let `learn` do that"
)


class Alarm(NamedTuple):
    """Dynamics is lost once an atom has been above `limit` in eV/Å at `checks` more checks than below it."""

    limit: float
    checks: int


def largest_uncertainty(outputs: Outputs[np.ndarray]) -> float:
    """eV/Å. It is 0 for a model that has no uncertainty, and infinite if the model has overflowed."""
    if outputs.uncertainty is None:
        return 0.0
    return float(np.nan_to_num(outputs.uncertainty, nan=math.inf).max(initial=0))


def force_scale(model: Model) -> float:
    """The RMS force component of the training data, in eV/Å."""
    return float(model.required_uncertainty().slope) / DEFICIT_SLOPE


def limit_of_data(model: "Potential") -> float | None:
    """The uncertainty in eV/Å above which an atom lies outside the data, if the model can tell."""
    if model.uncertainty is None:
        return None
    if "largest_uncertainty" in model.metadata:
        return OVER_SAMPLE * model.metadata["largest_uncertainty"]
    return OVER_ERROR * _force_error(model) or None


def alarms_for(model: "Potential") -> list[Alarm]:
    """Sound dynamics leaves the data too, but briefly. So a small excess must last longer than a large one.

    At the first limit, the force on an atom is as uncertain as it is large.
    """
    if (limit := limit_of_data(model)) is None:
        return []
    force = math.sqrt(3) * force_scale(model)
    lasting = max(limit, 15 * _force_error(model), force / 4)
    return [Alarm(max(force, 3 * limit, lasting), BRIEF_CHECKS), Alarm(lasting, LASTING_CHECKS)]


def _force_error(model: "Potential") -> float:
    tables = model.metadata.get("errors", {}).values()
    return (
        max((table["forces"]["rmse"] for table in tables if "forces" in table), default=0)
        / FORCES.error_scale
    )


def has_projectile(atoms: Atoms) -> bool:
    return bool((np.square(atoms.get_momenta()).sum(1) / (2 * atoms.get_masses()) > FAST_ATOM).any())


class Guard:
    """It holds the atoms to the user's `max_uncertainty` or, without one, to the model's own limits."""

    def __init__(self, model: "Potential", options: GuardOptions) -> None:
        self.model, self.options = model, options
        self.is_automatic = options.max_uncertainty is None
        self.alarms: Sequence[Alarm] = alarms_for(model) if self.is_automatic else []
        self.limit = options.max_uncertainty
        if self.alarms:
            self._edge = max(limit_of_data(model) or 0, OVER_ERROR_IN_DYNAMICS * _force_error(model))
            self._scale = force_scale(model)
            # A model that has not noted its strongest forces is taken to have seen a broad range.
            self._strongest = max(model.metadata.get("largest_rms_force", 2 * self._scale), self._scale)
            self.limit = max(self._edge, 15 * _force_error(model), self._scale / 4)
        self.interval = CHECK_INTERVAL
        self.has_warned = False
        self._streaks = np.zeros((0, 0), int)  # (alarms, atoms) the checks above each limit, less those below
        self._streak_of_all = 0  # the same for the `_likely_error`
        if not self.is_automatic or options.on_uncertain == "raise":
            model.required_uncertainty()

    def is_outside(self, outputs: Outputs[np.ndarray]) -> bool:
        uncertainty = outputs.uncertainty
        if self.limit is None or uncertainty is None or not len(uncertainty):
            return False
        # `max` would slow a molecule's call by 3%.
        return not uncertainty[uncertainty.argmax()] <= self.limit

    def check(self, atoms: Atoms, outputs: Outputs[np.ndarray], when: str = "") -> None:
        """Warn once of a structure that is past the limit, or raise if the options say so.

        `when` starts the message, as in "at step 5, ".
        """
        if self.has_warned or not self.is_outside(outputs):
            return
        self.report(when + self.describe(atoms, outputs), "warn")

    def follow(self, atoms: Atoms, outputs: Outputs[np.ndarray]) -> str | None:
        """Take a frame of dynamics every `interval` steps. If the run is lost, the result says how."""
        if not self.alarms or outputs.uncertainty is None:
            return None
        if not self.doubtful_steps and outputs.uncertainty.max() <= min(self._edge, min(self.alarms).limit):
            return None  # Nearly every frame is so, and a small molecule's step is quicker than what follows.
        limits, checks = np.transpose(self.alarms)[..., None]
        is_above = ~(outputs.uncertainty <= limits)
        before = self._streaks if self._streaks.shape == is_above.shape else 0
        self._streaks = np.maximum(0, before + np.where(is_above, 1, -1))
        self._streak_of_all = max(0, self._streak_of_all + (1 if self._is_spoiled(atoms, outputs) else -1))
        if len(lost := np.argwhere(self._streaks >= checks)):
            alarm, atom = self.alarms[lost[0, 0]], int(lost[0, 1])
            steps, cause = self.interval * alarm.checks, self.describe(atoms, outputs, atom, alarm.limit)
        elif self._streak_of_all >= LASTING_CHECKS:
            steps, count = self.interval * LASTING_CHECKS, np.sum(~(outputs.uncertainty <= self._edge))
            cause = (
                f"{count} of {len(atoms)} atoms are, and {self.describe(atoms, outputs, None, self._edge)}"
            )
        else:
            return None
        self.forget_streaks()
        return f"the run has been outside the model's data for {steps} steps: {cause} {REMEDY}."

    def _is_spoiled(self, atoms: Atoms, outputs: Outputs[np.ndarray]) -> bool:
        """Whether the `_likely_error` is too large.

        The uncertainty overstates what missing neighbours do in a stretched cell, so that part is left out.
        """
        assert outputs.uncertainty is not None
        if self._likely_error(outputs.uncertainty, outputs.forces) < LOST_ERROR:
            return False
        center, _, vectors = find_neighbors(atoms, self.model.cutoff)
        count = np.bincount(
            center, share_in_count(np.linalg.norm(vectors, axis=1), self.model.cutoff), len(atoms)
        )
        element = element_indices(atoms, self.model.numbers, "the structure")
        deficit = self.model.required_uncertainty().formula().of_deficit(count, element)
        novelty = np.sqrt(np.maximum(outputs.uncertainty**2 - deficit**2, 0))
        return not self._likely_error(novelty, outputs.forces) < LOST_ERROR

    def _likely_error(self, uncertainty: np.ndarray, forces: np.ndarray) -> float:
        """Return the RMS force error to expect from the atoms outside the data, over the data's RMS force.

        The uncertainty understates the error of forces that are stronger than any frame's in the data, by
        about the square of their ratio. scripts/trust/guard.py measures that against teachers.
        """
        errors = np.where(uncertainty <= self._edge, 0, uncertainty)
        return float(np.sqrt(np.mean(errors**2) / 3) / self._scale * np.mean(forces**2) / self._strongest**2)

    def report_lost(self, message: str) -> None:
        """Raise, unless the options say to warn. The run is then no longer followed."""
        self.report(message, "raise")
        self.alarms = []

    @property
    def doubtful_steps(self) -> int:
        """Return for how many steps some atom has now been past a limit of `follow`."""
        return self.interval * int(self._streaks.max(initial=self._streak_of_all))

    def forget_streaks(self) -> None:
        self._streak_of_all = 0
        self._streaks = np.zeros((0, 0), int)

    def describe(
        self, atoms: Atoms, outputs: Outputs[np.ndarray], index: int | None = None, limit: float | None = None
    ) -> str:
        """Why an atom is uncertain. By default it is the most uncertain one, against the usual limit."""
        assert outputs.uncertainty is not None
        index, limit = int(outputs.uncertainty.argmax()) if index is None else index, limit or self.limit
        size = f"an uncertainty of {outputs.uncertainty[index]:.3g} eV/Å, above the limit of {limit:.3g}"
        cause = likeliest_cause(self.model, atoms, index)
        return f"the {atoms[index].symbol} atom with index {index} has {size}: {cause}."

    def report(self, message: str, default_action: Literal["warn", "raise"]) -> None:
        if (self.options.on_uncertain or default_action) == "raise":
            raise UncertaintyError(message)
        self.has_warned = True
        warnings.warn(message, UncertaintyWarning, stacklevel=3)


def likeliest_cause(model: Model, atoms: Atoms, index: int) -> str:
    """How an uncertain atom's surroundings differ from those in the training data."""
    seen, cutoff, symbol = model.required_uncertainty(), model.cutoff, atoms[index].symbol
    element = element_indices(atoms, model.numbers, "the structure")
    center, neighbor, vectors = find_neighbors(atoms, cutoff)
    others = neighbor[center == index]
    distances = np.linalg.norm(vectors[center == index], axis=1)
    shortest = seen.shortest[element[index]].cpu().numpy()[element[others]]
    if (distances < 0.99 * shortest).any():
        k = (distances / shortest).argmin()
        other = atoms[others[k]].symbol
        limit = "never meet" if shortest[k] > 0.999 * cutoff else f"come no closer than {shortest[k]:.2f} Å"
        near = f"it is {distances[k]:.2f} Å from the {other} atom with index {others[k]}"
        return f"{near}, and in the training data {symbol} and {other} {limit}"
    fewest, most = seen.neighbors[element[index]].tolist()
    if not most and len(others):
        return f"in the training data no {symbol} atom has neighbours"
    if not fewest <= len(others) <= most:
        usual = f"in the training data {symbol} has {fewest:.0f}" + f" to {most:.0f}" * (most > fewest)
        return f"it has {len(others)} neighbours within {cutoff:g} Å, and {usual}"
    return f"its neighbours are arranged unlike those of any {symbol} atom in the training data"
