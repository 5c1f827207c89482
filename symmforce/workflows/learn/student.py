"""The model of a run: how it is tested on each new label, fitted, and recalibrated."""

import math
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms

from symmforce.data.frame import Frame
from symmforce.data.reading import load_frames
from symmforce.errors import DataWarning
from symmforce.inference.committee import changed
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential
from symmforce.teachers.query import Query, bare_copy
from symmforce.training.calibration import SYMMETRIC_FORCE
from symmforce.training.fit import fit, going_on_from, usual_steps_per_epoch
from symmforce.training.pins import Pin, Pinning, Rows
from symmforce.training.plan import FINE_TUNING_LEARNING_RATE, Plan
from symmforce.training.posterior import Spread, draw_committee, spread_of
from symmforce.training.stated_errors import rescale
from symmforce.workflows.borrow.baseline import Baseline
from symmforce.workflows.borrow.correction import with_real_frames
from symmforce.workflows.borrow.run import Borrower, Effort
from symmforce.workflows.structures import shaken

# After new labels the optimiser takes the steps of ROUND_EPOCHS epochs, but within these limits.
ROUND_STEPS = 400
MOST_STEPS = 4000
ROUND_EPOCHS = 60
BORROWED_EPOCHS = 15  # These take the place of ROUND_EPOCHS over a baseline's pool.
LONGER = 3  # A fit from a random start, and one before a final test, take this many times as long.
# The features' scales and the radial functions' ranges are set from the data at a random start. So a fit
# starts anew once there are this many times the frames.
GROWTH = 3
DIPOLE_WEIGHT = 2000.0  # With few labels, a looser fit of the dipoles leaves their derivatives wild.
RECENT_TESTS = 6  # The uncertainty is calibrated on this many.
# These bound the borrowing in one round.
BORROWING_STEPS = 500  # of each short fit
MEMBERS = 2  # of the correction, and LONGER times as many before a final test
POOL_PER_ATOM = 30  # atoms in the pool for each real one
MAX_POOL_ATOMS = 60_000
POOL_SECONDS = 300.0


class Unpinned(NamedTuple):
    """A model as it was fitted. The next pins and the next fit start from it, since pins stiffen a model."""

    model: Potential
    spread: Spread
    pinning: Pinning


class Student:
    """`plan` may have the user's model to fine-tune as its parent, and `data` are the user's frames."""

    def __init__(self, plan: Plan, data: list[Frame]) -> None:
        self._plan, self.compute, self.data = plan, plan.compute, data
        self._model: Potential | None = None
        self.trained_on = self.started_with = 0  # labels at the last fit, and frames at the last random start
        self.had_long_fit = False
        self._fitted_factor = 0.0  # of the uncertainty, before any test has changed it
        self._borrower: Borrower | None = None
        self._pins: Rows | None = None
        self._unpinned: Unpinned | None = None

    def borrow_from(self, baseline: Baseline) -> None:
        self._borrower = Borrower(baseline, self._plan)

    @property
    def has_charges(self) -> bool:
        return self._plan.has_charges

    @property
    def has_model(self) -> bool:
        return self._model is not None

    @property
    def model(self) -> Potential:
        assert self._model is not None
        return self._model

    def knows(self, structures: Sequence[Atoms], labels: Sequence[Query] = ()) -> bool:
        """Say whether the parent, the data or the labels have all their elements."""
        known = set(self._plan.parent.numbers if self._plan.parent else ())
        known.update(*(frame.composition for frame in self.data), *(label.numbers for label in labels))
        return all(known.issuperset(atoms.numbers) for atoms in structures)

    def recall(self, model: Potential, labels: Sequence[Query]) -> None:
        """Go on from the model that a run has saved."""
        record = model.metadata.get("learning", {})
        self.trained_on = record.get("trained_on", 0)
        self.started_with = record.get("started_with", 0)
        self.had_long_fit = record.get("had_long_fit", False)
        self._take_fitted(model, labels)

    def _take_fitted(self, model: Potential, labels: Sequence[Query]) -> None:
        self._fitted_factor = float(model.required_uncertainty().factor.mean())
        self.take(model, labels)

    def take(self, model: Potential, labels: Sequence[Query]) -> None:
        """Make it the model, with its uncertainty at the size of the latest errors."""
        self._model, unit = model, deepcopy(model)  # The uncertainty of that copy is the novelty alone.
        unit.required_uncertainty().set_factor(1.0)
        unit.required_uncertainty().slope.zero_()
        self._unit_evaluator = Evaluator(unit, self.compute)
        tests = [label for label in labels if label.novelty][-RECENT_TESTS:]
        if ratios := [math.sqrt(3) * test.rmse / test.novelty for test in tests]:
            # A structure that a figure rests on is nearly at rest, and a perfect crystal has no error at all.
            # So they may raise the uncertainty that the fit has found, but not lower it.
            is_quiet = any(test.subject or abs(test.forces).max() <= SYMMETRIC_FORCE for test in tests)
            least = self._fitted_factor if is_quiet else 0.0
            rescale(model, max(least, float(np.sqrt(np.mean(np.square(ratios))))))
        self.evaluator = Evaluator(model, self.compute)

    def draw_committee(self, labels: Sequence[Query]) -> None:
        """Only a model that is saved needs one. A parent that has not been fitted keeps its own."""
        if frames := self.data + self.frames_of(labels[: self.trained_on]):
            draw_committee(self.model, frames, self.compute, self._pins)
            self.evaluator = Evaluator(self.model, self.compute)

    def pin(self, pins: list[Pin], labels: Sequence[Query]) -> None:
        """Change the last layer so that the model meets these labels closely."""
        if not pins:
            return
        if not self._unpinned:
            # Shaken copies have no labels, but keep the change small around the labels too.
            rng = np.random.default_rng(0)
            around = [Frame(shaken(bare_copy(label), rng.random(), False, rng)) for label in labels]
            frames = self.data + self.frames_of(labels) + around
            if not (spread := spread_of(self.model, frames, self.compute, rng)):
                return
            self._unpinned = Unpinned(
                self.model, spread, Pinning(Evaluator(self.model, self.compute.precise()))
            )
        model, spread, pinning = self._unpinned
        self._pins = pinning.rows(pins)
        self.take(
            changed(model, torch.from_numpy(spread.likeliest_change(self._pins)).to(model.mlp.output)), labels
        )

    def predict(self, structures: Sequence[Atoms]) -> list[Outputs[np.ndarray]]:
        return list(self.evaluator(self.evaluator.prepare(atoms, "the structure") for atoms in structures))

    def test(self, label: Query) -> Outputs[np.ndarray] | None:
        """Note in a new label how the model does on it, and return the model's outputs."""
        if not self.has_model or not set(label.numbers) <= set(self.model.numbers):
            return None
        outputs = self._unit_evaluator.of(label)
        assert outputs.uncertainty is not None
        label.rmse = float(np.sqrt(np.mean((outputs.forces - label.forces) ** 2)))
        label.novelty = float(np.sqrt(np.mean(outputs.uncertainty**2)))
        return outputs

    def frames_of(self, labels: Sequence[Query]) -> list[Frame]:
        if not labels:
            return []
        with warnings.catch_warnings(action="ignore", category=DataWarning):  # ASE's units are not in doubt.
            return load_frames(labels, charges=self._plan.has_charges)

    def _with_borrowed(self, real: list[Frame], is_long: bool) -> list[Frame]:
        """Return real and borrowed frames for a fit, or none while no baseline helps."""
        if not self._borrower:
            return []
        pool_atoms = min(MAX_POOL_ATOMS, POOL_PER_ATOM * sum(frame.size for frame in real))
        effort = Effort(
            BORROWING_STEPS, MEMBERS * (LONGER if is_long else 1), pool_atoms, POOL_SECONDS, BORROWED_EPOCHS
        )
        borrowed = self._borrower.borrow(real, effort, explorer=self._model).frames
        return with_real_frames(borrowed, real) if borrowed else []

    def fit(
        self, labels: Sequence[Query], energy_weight: float | None, stress_weight: float | None, is_long: bool
    ) -> None:
        """Fit the data and all labels. With neither, the parent is taken as it is."""
        frames, plan = self.data + self.frames_of(labels), self._plan
        self.had_long_fit, self.trained_on = is_long, len(labels)
        self._model = self._unpinned.model if self._unpinned else self._model
        self._pins = self._unpinned = None
        if not frames and plan.parent:
            self._take_fitted(deepcopy(plan.parent), labels)
            return
        is_anew = not plan.parent and (not self.has_model or len(frames) >= GROWTH * self.started_with)
        if is_anew:
            self.started_with = len(frames)
        elif not plan.parent:
            plan = going_on_from(self.model, plan)  # All that it knew is still among the frames.
        with_borrowed = self._with_borrowed(frames, is_long)
        steps_per_epoch = usual_steps_per_epoch(with_borrowed or frames)
        epochs = BORROWED_EPOCHS if with_borrowed else ROUND_EPOCHS
        steps = min(max(ROUND_STEPS, epochs * steps_per_epoch), MOST_STEPS)
        options: dict[str, Any] = {
            "epochs": math.ceil(steps * (LONGER if is_anew or is_long else 1) / steps_per_epoch),
            "learning_rate": FINE_TUNING_LEARNING_RATE if plan.parent else plan.fit.learning_rate,
            "energy_weight": energy_weight,
            "stress_weight": stress_weight,
            "dipole_weight": DIPOLE_WEIGHT,
            "valid_fraction": 0,  # Each label has been a test already.
        }
        model = fit(frames, replace(plan, fit=replace(plan.fit, **options)), with_borrowed)
        # With nothing held out, the learning curve and the fit's verdict are of the training frames alone.
        del model.metadata["history"], model.metadata["training"]["outcome"]
        self._take_fitted(model, labels)
