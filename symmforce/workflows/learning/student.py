"""The model of a run: how it is tested on each new label, trained on, and recalibrated."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.compute import Compute
from symmforce.errors import DataWarning
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential
from symmforce.training.plan import Plan, make_plan
from symmforce.training.run import follow_plan
from symmforce.training.trainer import BATCH_ATOMS, MIN_STEPS_PER_EPOCH

ROUND_STEPS = 400  # of the optimiser after new labels, or if they are more,
ROUND_EPOCHS = 60  # so many epochs,
MOST_STEPS = 4000  # but no more steps than this.
LONGER = 3  # A fit from a random start, and the last fit, take so many times as long.
# The features' scales and the radial functions' ranges are set from the data at a random start. So a fit
# starts anew once there are so many times the frames.
GROWTH = 3
RECENT_TESTS = 6  # that the uncertainty is calibrated on


class Student:
    """`parent` is the user's model to fine-tune, and `data` the user's frames."""

    def __init__(
        self, options: dict[str, Any], compute: Compute, parent: Potential | None, data: list[Atoms]
    ) -> None:
        self._options, self.compute, self._parent, self.data = options, compute, parent, data
        self._plan([], parent, {})  # It refuses options that contradict each other, or the parent.
        self.model: Potential | None = None
        self.trained_on = self.started_with = 0  # labels at the last fit, and frames at the last random start

    def knows(self, structures: Sequence[Atoms], labels: Sequence[Atoms] = ()) -> bool:
        """Whether the parent, the data or the labels have all their elements."""
        known = {
            *(self._parent.numbers if self._parent else ()),
            *(z for atoms in (*self.data, *labels) for z in atoms.numbers),
        }
        return all(known.issuperset(atoms.numbers) for atoms in structures)

    def take(self, model: Potential, labels: Sequence[Atoms]) -> None:
        """Make it the model, with its uncertainty at the size of the latest errors."""
        self.model, unit = model, deepcopy(model)  # The uncertainty of that copy is the novelty alone.
        _set_factor(unit, 1.0)
        unit.required_uncertainty().slope.zero_()
        self._unit_evaluator = Evaluator(unit, self.compute)
        tests = [label.info for label in labels if label.info.get("learn_novelty")][-RECENT_TESTS:]
        if ratios := [math.sqrt(3) * test["learn_rmse"] / test["learn_novelty"] for test in tests]:
            _set_factor(model, max(float(np.sqrt(np.mean(np.square(ratios)))), 1e-12))
        self.evaluator = Evaluator(model, self.compute)

    def predict(self, structures: Sequence[Atoms]) -> list[Outputs[np.ndarray]]:
        return list(self.evaluator(self.evaluator.prepare(atoms, "the structure") for atoms in structures))

    def test(self, label: Atoms) -> Outputs[np.ndarray] | None:
        """Note in a new label how the model does on it, and return the model's outputs."""
        if self.model is None or not set(label.numbers) <= set(self.model.numbers):
            return None
        (outputs,) = self._unit_evaluator([self._unit_evaluator.prepare(label, "the label")])
        assert outputs.uncertainty is not None
        label.info["learn_rmse"] = float(np.sqrt(np.mean((outputs.forces - label.arrays["forces"]) ** 2)))
        label.info["learn_novelty"] = float(np.sqrt(np.mean(outputs.uncertainty**2)))
        return outputs

    def study(self, labels: Sequence[Atoms], is_last: bool = False, **options: Any) -> None:
        """Train on the data and all labels. With neither, the parent is taken as it is."""
        frames = [*self.data, *labels]
        if not frames and self._parent:
            self.take(deepcopy(self._parent), labels)
            return
        is_anew = not self._parent and (self.model is None or len(frames) >= GROWTH * self.started_with)
        start = self._parent
        if not self._parent and not is_anew:
            start = deepcopy(self.model)
            assert start is not None
            start.uncertainty = None  # All that it knew is still among the frames.
        steps_per_epoch = min(len(frames), max(MIN_STEPS_PER_EPOCH, sum(map(len, frames)) / BATCH_ATOMS))
        steps = min(max(ROUND_STEPS, ROUND_EPOCHS * steps_per_epoch), MOST_STEPS)
        options |= {
            "epochs": math.ceil(steps * (LONGER if is_anew or is_last else 1) / steps_per_epoch),
            "valid_fraction": 0,  # Each label has been a test already.
            "keep_bad_frames": True,  # The most useful labels are the most unusual.
        }
        with quiet(), warnings.catch_warnings(action="ignore", category=DataWarning):
            model = follow_plan(self._plan(frames, start, options))
        model.metadata["training"]["outcome"] = "improved"  # The tests judge it, and not its start.
        self.trained_on = len(labels)
        self.started_with = len(frames) if is_anew else self.started_with
        self.take(model, labels)

    def _plan(self, frames: list[Atoms], start: Potential | None, options: dict[str, Any]) -> Plan:
        plan = make_plan(frames, None, None, None, start, False, False, self._options | options, ExitStack())
        return replace(plan, is_fine_tuning=self._parent is not None)


def _set_factor(model: Potential, factor: float) -> None:
    uncertainty = model.required_uncertainty()
    uncertainty.probe.mul_((factor / uncertainty.factor)[:, None, None])
    uncertainty.factor.fill_(factor)


@contextmanager
def quiet() -> Iterator[None]:
    """Without the lines that each fit and each simulation logs as it starts."""
    loggers = [logging.getLogger(f"symmforce.{name}") for name in ("training", "dynamics")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
