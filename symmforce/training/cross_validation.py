"""The error on new frames, for a set whose validation frames are too few or too alike to tell it.

A force error grows as the root of its atom's novelty φᵀ·C⁻¹·φ, with C the mean of φ·φᵀ over the training
atoms. A few held-out frames give the factor well, even if they are unusually easy or hard, and a second fit
with another fold held out gives it again. The novelty of new frames needs no fit: it is that of each group
of training frames, with C from the other groups.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from symmforce.compute import Compute
from symmforce.data.frame import Frame
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import ErrorTable, error_sums, tabulate
from symmforce.labels import FORCES, LABELS
from symmforce.potential import Potential
from symmforce.training.calibration import feature_products, used_features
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
SECOND_FIT_SHARE, SECOND_FIT_STEPS = 0.5, 10_000  # of the real fit's steps, and the most
VALIDATIONS, VALIDATION_ATOMS = 15, 2000  # during the second fit
MAX_ATOMS = 50_000  # A larger set is a long trajectory, which loses little if it is thinned.
RIDGE = 1e-3  # of the features' median square


class Moments(NamedTuple):
    """Of the standardised features of some atoms, for each element."""

    products: np.ndarray  # (elements, features, features) Σ φ·φᵀ
    atoms: np.ndarray  # (elements,)

    @classmethod
    def of(cls, model: Potential, examples: ExampleSet, compute: Compute) -> "Moments":
        elements = len(model.numbers)
        used = used_features(model, torch.Generator().manual_seed(0))
        with torch.no_grad():
            products = examples.sum(
                lambda some: feature_products(model, (each.neighborhoods for each in some), used, compute)
            )
        return cls(products, sum(examples.map(lambda each: each.composition(elements)), np.zeros(elements)))

    def novelty_of(self, others: "Moments") -> np.ndarray:
        """(2,) the summed novelty of the other atoms and their number, for the elements that both have."""
        total = np.zeros(2)
        for element in np.flatnonzero(self.atoms * others.atoms):
            mean = self.products[element] / self.atoms[element]
            ridge = RIDGE * max(np.median(mean.diagonal()), 1e-6) * np.eye(len(mean))
            total += np.linalg.solve(mean + ridge, others.products[element]).trace(), others.atoms[element]
        return total


@dataclass(frozen=True)
class Tested:
    """A model on frames that were held out of its fit."""

    sums: list[dict[str, np.ndarray]]  # each frame's `error_sums`
    factor: float | None  # its force RMSE over the root of the mean novelty, if the frames have forces

    @classmethod
    def of(cls, model: Potential, seen: Moments, examples: ExampleSet, compute: Compute) -> "Tested":
        examples = examples.thinned(MAX_ATOMS)
        sums = examples.map_outputs(
            Evaluator(model, compute), lambda each, outputs: error_sums(each.frame, outputs)
        )
        return cls.with_factor(sums, seen, Moments.of(model, examples, compute))

    @classmethod
    def with_factor(cls, sums: list[dict[str, np.ndarray]], seen: Moments, tested: Moments) -> "Tested":
        novelty, atoms = seen.novelty_of(tested)
        rmse = tabulate(sums).get(FORCES.name, {}).get("rmse")
        return cls(sums, rmse / math.sqrt(novelty / atoms) if rmse and novelty > 0 else None)


def second_fit(loop: Loop, dataset: Dataset) -> Tested | None:
    """For a fit that has ended, and that needs a cross-validation."""
    plan = loop.plan
    if not dataset.cross_split or loop.step < MIN_STEPS or (plan.is_fine_tuning and not plan.parent):
        return None
    logger.info("The held-out frames are too few or too alike, so a second, shorter fit tests on others.")
    fold = _dataset_of(dataset.cross_split.fold, dataset, plan)
    model = starting_model(fold, plan)
    epochs = math.ceil(min(SECOND_FIT_SHARE * loop.step, SECOND_FIT_STEPS) / steps_per_epoch(fold, plan))
    short = replace(plan, fit=replace(plan.fit, epochs=epochs, time=None), files=None, resumed=None)
    Loop(model, replace(fold, validation=fold.validation.thinned(VALIDATION_ATOMS)), short, VALIDATIONS).fit(
        None
    )
    refit_offsets(model, fold.training, plan.compute)
    seen = Moments.of(model, fold.training.thinned(MAX_ATOMS), plan.compute)
    return Tested.of(model, seen, fold.validation, plan.compute)


def trial_of_baseline(
    loop: Loop, dataset: Dataset, sums: list[dict[str, np.ndarray]], unseen: list[Frame]
) -> Tested | None:
    """In place of a second fit, the borrowed labels' errors on the fold plus the model's misfit.

    The model has learned the fold by heart, so its forces' misfit is taken on `unseen` borrowed frames.
    """
    if not dataset.cross_split:
        return None
    fold, compute = _dataset_of(dataset.cross_split.fold, dataset, loop.plan), loop.plan.compute
    seen, others = (
        Moments.of(loop.model, part.thinned(MAX_ATOMS), compute) for part in (fold.training, fold.validation)
    )
    misfits = Tested.of(loop.model, seen, fold.validation, compute).sums
    if unseen:
        examples = examples_of(unseen, dataset.numbers, dataset.sizes, loop.plan)
        misfits = [{name: each[name] for name in each if name != FORCES.name} for each in misfits]
        misfits += [
            {FORCES.name: each[FORCES.name]} for each in Tested.of(loop.model, seen, examples, compute).sums
        ]
    return Tested.with_factor([_with_misfit(each, misfits) for each in sums], seen, others)


def _with_misfit(sums: dict[str, np.ndarray], misfits: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """One frame's `error_sums`, with the mean of other errors added as if the two were independent."""
    combined = {}
    for name, (count, squares, sizes) in sums.items():
        total = sum((each[name] for each in misfits if name in each), np.zeros(3))
        _, more_squares, more_sizes = total * count / max(total[0], 1)
        combined[name] = np.array([count, squares + more_squares, math.hypot(sizes, more_sizes)])
    return combined


def cross_validate(model: Potential, dataset: Dataset, second: Tested, compute: Compute) -> ErrorTable:
    """The errors to expect of a finished model. Its uncertainty is scaled to match them."""
    training = dataset.training.thinned(MAX_ATOMS)
    seen = Moments.of(model, training, compute)
    # The uncertainty has been calibrated on the validation frames or, without any, on the training frames.
    own = Tested.of(model, seen, dataset.validation if dataset.validation.size else training, compute)
    tests = [second, own] if dataset.validation.size else [second]
    table = tabulate(sums for test in tests for sums in test.sums)
    novelty, atoms = sum(_novelties_when_left_out(model, dataset, training, seen, compute), np.zeros(2))
    if not (factors := [test.factor for test in tests if test.factor]) or not own.factor or not novelty > 0:
        return table
    factor = math.prod(factors) ** (1 / len(factors))
    uncertainty = model.required_uncertainty()
    uncertainty.set_factor(uncertainty.factor * factor / own.factor)
    scale = factor * math.sqrt(novelty / atoms) / table[FORCES.name]["rmse"]
    for name in filter(table.__contains__, LABELS):
        table[name] |= {kind: scale * table[name][kind] for kind in ("rmse", "mae")}
    return table


def _novelties_when_left_out(
    model: Potential, dataset: Dataset, training: ExampleSet, seen: Moments, compute: Compute
) -> Iterator[np.ndarray]:
    assert dataset.cross_split
    groups = dataset.cross_split.groups
    for group in np.unique(groups):
        left_out = Moments.of(model, training.with_ids(set(np.flatnonzero(groups == group))), compute)
        yield Moments(seen.products - left_out.products, seen.atoms - left_out.atoms).novelty_of(left_out)


def _dataset_of(frames: Split, dataset: Dataset, plan: Plan) -> Dataset:
    stride = math.ceil(dataset.statistics.atoms / (4 * MAX_ATOMS))
    training, validation = (
        examples_of(part[::stride], dataset.numbers, dataset.sizes, plan) for part in frames
    )
    statistics = Statistics.of(training, len(dataset.numbers))
    return replace(dataset, training=training, validation=validation, statistics=statistics)
