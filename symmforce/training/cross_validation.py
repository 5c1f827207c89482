"""The error on new frames, for a set whose validation frames are too few or too alike to tell it.

Each fold of the frames is held out of a short fit. Such a fit is rougher than the real one, on the frames
that it has seen as on the others. So only what being unseen adds to its error carries over:

    error² = the real fit's training error² + the folds' held-out error² - the folds' training error²
"""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import ErrorTable, error_sums, tabulate
from symmforce.labels import FORCES, LABELS
from symmforce.potential import Potential
from symmforce.training.calibration import calibrate
from symmforce.training.dataset import Dataset, examples_of
from symmforce.training.examples import ExampleSet
from symmforce.training.loop import Loop
from symmforce.training.offsets import refit_offsets
from symmforce.training.plan import Plan
from symmforce.training.split import Split
from symmforce.training.statistics import Statistics
from symmforce.training.trainer import steps_per_epoch
from symmforce.training.transfer import starting_model

logger = logging.getLogger(__name__)

MIN_STEPS = 200  # A shorter fit has not had the time to learn its frames by heart.
FOLD_SHARE = 1 / 8  # of the real fit's steps, that each fold gets,
FOLD_STEPS = 100, 5000  # within this range
FOLD_VALIDATIONS, FOLD_VALIDATION_ATOMS = 12, 2000
MAX_ATOMS = 100_000  # of a fold. A larger one is a long trajectory, which loses little if it is thinned.


@dataclass(frozen=True)
class CrossValidation:
    folds: int
    seen: ErrorTable  # of the folds' fits, on their training frames
    unseen: ErrorTable
    factor: Tensor  # (elements,) the `Uncertainty.factor` that suits the held-out errors

    def expected_errors(self, training: ErrorTable) -> ErrorTable:
        """On new frames, of a model that has these errors on its training frames."""
        table = {"frames": self.unseen["frames"]}
        for name in filter(self.unseen.__contains__, LABELS):
            row, scale = self.unseen[name], self._scale(name, training)
            table[name] = row | {"rmse": scale * row["rmse"], "mae": scale * row["mae"]}
        return table

    def expected_factor(self, training: ErrorTable) -> Tensor:
        return self.factor * self._scale(FORCES.name, training)

    def _scale(self, name: str, training: ErrorTable) -> float:
        if not all(name in table for table in (training, self.seen, self.unseen)):
            return 1.0
        own, seen, unseen = (table[name]["rmse"] for table in (training, self.seen, self.unseen))
        return math.sqrt(own**2 + max(0, unseen**2 - seen**2)) / (unseen or 1)


def cross_validate(loop: Loop, dataset: Dataset) -> CrossValidation | None:
    """For a fit that has ended. The result is None if it needs none."""
    plan = loop.plan
    if not dataset.folds or loop.step < MIN_STEPS or (plan.is_fine_tuning and not plan.parent):
        return None
    logger.info(
        "Too few independent frames are held out, so %d short fits measure the error.", len(dataset.folds)
    )
    steps = int(np.clip(FOLD_SHARE * loop.step, *FOLD_STEPS))
    seen, unseen, factors = [], [], []
    for frames in dataset.folds:
        fold = _dataset_of(frames, dataset, plan)
        model = _short_fit(fold, plan, steps)
        seen += _error_sums(model, fold.training, plan)
        unseen += _error_sums(model, fold.validation, plan)
        factors.append(model.required_uncertainty().factor)
    factor = torch.stack(factors).square().mean(0).sqrt()
    return CrossValidation(len(dataset.folds), tabulate(seen), tabulate(unseen), factor)


def _dataset_of(frames: Split, dataset: Dataset, plan: Plan) -> Dataset:
    stride = math.ceil(dataset.statistics.atoms / MAX_ATOMS)
    training, validation = (
        examples_of(part[::stride], dataset.numbers, dataset.sizes, plan) for part in frames
    )
    statistics = Statistics.of(training, len(dataset.numbers))
    return replace(dataset, training=training, validation=validation, statistics=statistics)


def _short_fit(fold: Dataset, plan: Plan, steps: int) -> Potential:
    model = starting_model(fold, plan)
    epochs = math.ceil(steps / steps_per_epoch(fold, plan))
    short = replace(plan, fit=replace(plan.fit, epochs=epochs, time=None), files=None, resumed=None)
    watched = replace(fold, validation=fold.validation.thinned(FOLD_VALIDATION_ATOMS))
    Loop(model, watched, short, FOLD_VALIDATIONS).fit(progress=None)
    refit_offsets(model, fold.training, plan.compute)
    calibrate(model, fold, plan.compute)
    return model


def _error_sums(model: Potential, examples: ExampleSet, plan: Plan) -> list[dict[str, np.ndarray]]:
    evaluator = Evaluator(model, plan.compute)
    return examples.map_outputs(evaluator, lambda example, outputs: error_sums(example.frame, outputs))
