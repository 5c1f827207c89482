"""The error on new frames, for a set whose validation frames are too few or too alike to tell it.

A frame's squared force error grows with its atoms' novelty φᵀ·C⁻¹·φ, with C the mean of φ·φᵀ over the
training atoms, until it levels off at a share of the squared forces:

    1 / error² = 1 / (factor · novelty^⅔) + 1 / (ceiling · force²)

The factor is fitted to the validation frames, and to the fold that a second fit holds out. The novelty of new
frames needs no fit: it is that of each group of training frames, with C from the other groups. A perfect
crystal has no force error however novel it is, so its novelty counts as 0.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import brentq

from symmforce.compute import Compute
from symmforce.data.frame import Frame
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import ErrorTable, error_sums, tabulate
from symmforce.labels import FORCES
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential
from symmforce.training.calibration import (
    RIDGE,
    SYMMETRIC_FORCE,
    feature_products,
    used_features,
)
from symmforce.training.dataset import Dataset, examples_of
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.loop import Loop
from symmforce.training.offsets import refit_offsets
from symmforce.training.plan import Plan
from symmforce.training.split import Split
from symmforce.training.statistics import Statistics
from symmforce.training.trainer import steps_per_epoch
from symmforce.training.transfer import starting_model

logger = logging.getLogger(__name__)

MIN_STEPS = 200  # A shorter fit has not had the time to learn its frames by heart.
# The second fit takes a share of the real one's steps, within limits, and never more than that one.
SECOND_FIT_SHARE = 0.5
SECOND_FIT_STEPS = 1500, 10_000
VALIDATIONS = 15
VALIDATION_ATOMS = 2000
# A fit to FEW_ATOMS or fewer that may take LEAST_SECONDS first tries ever weaker PENALTIES, for
# TRIAL_STEPS each, as long as each leaves no more than CLEAR_GAIN of the error.
FEW_ATOMS = 3000
LEAST_SECONDS = 20.0
TRIAL_SHARE = 0.15  # Each trial takes at most this share of the fit's time.
TRIAL_STEPS = 1200
PENALTIES = 3e-3, 3e-4, 1e-5
CLEAR_GAIN = 0.97
MAX_ATOMS = 50_000  # A larger set is a long trajectory, which loses little if it is thinned.
GROWTH = 2 / 3  # The squared error grows as this power of the novelty, over many subsets of DFT sets.
CEILING = 0.1  # The squared error of a very novel frame is about this share of its squared forces.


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

    def without(self, others: "Moments") -> "Moments":
        return Moments(self.products - others.products, self.atoms - others.atoms)

    def inverses(self) -> np.ndarray:
        """(elements, features, features) C⁻¹, with the uncertainty's ridge. An unseen element gets zeros."""
        means = self.products / np.maximum(self.atoms, 1)[:, None, None]
        ridge = RIDGE * max(np.median(means.mean(0).diagonal()), 1e-6)
        return np.linalg.inv(means + ridge * np.eye(means.shape[1])) * (self.atoms > 0)[:, None, None]


class Novelty(NamedTuple):
    """What decides the force error of one frame."""

    atoms: int
    mean: float  # over its atoms
    square_force: float  # (meV/Å)², the mean over its components


def novelties(model: Potential, seen: Moments, examples: ExampleSet, compute: Compute) -> list[Novelty]:
    """Return one for each example that has forces, to a model that has `seen` other frames."""
    evaluator, inverses = Evaluator(model, compute), seen.inverses()
    used = used_features(model, torch.Generator().manual_seed(0)).numpy()

    def novelty(example: Example, outputs: Outputs) -> Novelty | None:
        if FORCES.name not in example.targets:
            return None
        features = evaluator.standard_features(example.neighborhoods)[:, used].astype(float)
        element, total = example.neighborhoods.element, 0.0
        if abs(outputs.forces).max() > SYMMETRIC_FORCE:
            for index in np.unique(element):
                total += np.vdot(features[element == index] @ inverses[index], features[element == index])
        square_force = np.mean(np.square(FORCES.error_scale * example.targets[FORCES.name]))
        return Novelty(example.size, total / example.size, square_force)

    return [each for each in examples.map_outputs(evaluator, novelty) if each is not None]


@dataclass(frozen=True)
class Tested:
    """A model on frames that were held out of its fit."""

    sums: list[dict[str, np.ndarray]]  # each frame's `error_sums`
    novelties: list[Novelty]

    @classmethod
    def of(cls, model: Potential, seen: Moments, examples: ExampleSet, compute: Compute) -> "Tested":
        examples = examples.thinned(MAX_ATOMS)
        sums = examples.map_outputs(
            Evaluator(model, compute), lambda each, outputs: error_sums(each.frame, outputs)
        )
        return cls(sums, novelties(model, seen, examples, compute))


def second_fit(loop: Loop, dataset: Dataset) -> Tested | None:
    """Test another fit on the fold, if the one that has ended needs a cross-validation."""
    plan = loop.plan
    if not dataset.cross_split or loop.step < MIN_STEPS or (plan.is_fine_tuning and not plan.parent):
        return None
    logger.info("The held-out frames are too few or too alike, so a second fit tests on others.")
    fold = _dataset_of(dataset.cross_split.fold, dataset, plan)
    steps = min(loop.step, float(np.clip(SECOND_FIT_SHARE * loop.step, *SECOND_FIT_STEPS)))
    model = _short_fit(fold, plan, steps).model
    refit_offsets(model, fold.training, plan.compute)
    seen = Moments.of(model, fold.training.thinned(MAX_ATOMS), plan.compute)
    return Tested.of(model, seen, fold.validation, plan.compute)


def with_chosen_penalty(plan: Plan, dataset: Dataset) -> Plan:
    """Return the plan of a long fit to few frames, with the penalty that does best on the fold.

    A short fit overfits less than a long one, so the stronger penalty wins a near tie.
    """
    steps = (plan.fit.epochs or math.inf) * steps_per_epoch(dataset, plan)
    is_long = steps >= 2 * TRIAL_STEPS and (plan.fit.time or math.inf) >= LEAST_SECONDS
    has_few_frames = dataset.cross_split and dataset.statistics.atoms <= FEW_ATOMS
    if plan.resumed or plan.parent or not (has_few_frames and is_long):
        return plan
    assert dataset.cross_split
    logger.info("Choosing the penalty on frames that are held out.")
    fold = _dataset_of(dataset.cross_split.fold, dataset, plan)
    seconds = plan.fit.time and TRIAL_SHARE * plan.fit.time
    best, least_error = plan, math.inf
    for penalty in PENALTIES:
        trial = replace(plan, penalty=penalty)
        record = _short_fit(fold, trial, TRIAL_STEPS, seconds).snapshot.history[-1]
        error = record.rmse(FORCES.name) or record.valid_loss
        logger.debug("The penalty %g gives an error of %.3g.", penalty, error)
        if error > CLEAR_GAIN * least_error:
            break
        best, least_error = trial, error
    return best


def _short_fit(fold: Dataset, plan: Plan, steps: float, seconds: float | None = None) -> Loop:
    epochs = math.ceil(steps / steps_per_epoch(fold, plan))
    short = replace(plan, fit=replace(plan.fit, epochs=epochs, time=seconds), files=None, resumed=None)
    sample = replace(fold, validation=fold.validation.thinned(VALIDATION_ATOMS))
    loop = Loop(starting_model(fold, plan), sample, short, VALIDATIONS)
    loop.fit(None)
    return loop


def trial_of_baseline(
    loop: Loop, dataset: Dataset, sums: list[dict[str, np.ndarray]], unseen: list[Frame]
) -> Tested | None:
    """Add the borrowed labels' errors on the fold to the model's misfit, in place of a second fit.

    The model has learned the fold by heart, so its forces' misfit is taken on `unseen` borrowed frames.
    """
    if not dataset.cross_split:
        return None
    fold, compute = _dataset_of(dataset.cross_split.fold, dataset, loop.plan), loop.plan.compute
    seen = Moments.of(loop.model, fold.training.thinned(MAX_ATOMS), compute)
    on_fold = Tested.of(loop.model, seen, fold.validation, compute)
    misfits = on_fold.sums
    if unseen:
        examples = examples_of(unseen, dataset.numbers, dataset.sizes, loop.plan)
        misfits = [{name: each[name] for name in each if name != FORCES.name} for each in misfits]
        misfits += [
            {FORCES.name: each[FORCES.name]} for each in Tested.of(loop.model, seen, examples, compute).sums
        ]
    return Tested([_with_misfit(each, misfits) for each in sums], on_fold.novelties)


def _with_misfit(sums: dict[str, np.ndarray], misfits: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return one frame's `error_sums`, with the mean of other errors added as if they were independent."""
    combined = {}
    for name, (count, squares, sizes) in sums.items():
        total = sum((each[name] for each in misfits if name in each), np.zeros(3))
        _, more_squares, more_sizes = total * count / max(total[0], 1)
        combined[name] = np.array([count, squares + more_squares, math.hypot(sizes, more_sizes)])
    return combined


def cross_validate(
    model: Potential, dataset: Dataset, second: Tested, compute: Compute
) -> tuple[ErrorTable, float]:
    """Return the errors to expect of a finished model on new frames, and a force RMSE in meV/Å.

    The uncertainty of the training frames must go with the latter, if it is not 0.
    """
    training = dataset.training.thinned(MAX_ATOMS)
    seen = Moments.of(model, training, compute)
    tests = [second]
    if dataset.validation.size:
        tests.append(Tested.of(model, seen, dataset.validation, compute))
    table = tabulate(sums for test in tests for sums in test.sums)
    tested = [each for test in tests for each in test.novelties]
    new = _novelties_when_left_out(model, dataset, training, seen, compute)
    if not all(any(each.mean for each in part) for part in (tested, new)) or not table[FORCES.name]["rmse"]:
        return table, 0.0

    atoms, novelty, _ = np.transpose(new)
    squares = _square_errors(new, tested, table[FORCES.name]["rmse"] ** 2)
    scale = math.sqrt(np.average(squares, weights=atoms)) / table[FORCES.name]["rmse"]
    table[FORCES.name] |= {kind: scale * table[FORCES.name][kind] for kind in ("rmse", "mae")}

    # The uncertainty cannot level off, so it takes the mean slope of the squared errors in the novelty.
    is_moving = novelty > 0
    slope = np.average(squares[is_moving] / novelty[is_moving], weights=atoms[is_moving])
    return table, math.sqrt(slope * np.vdot(seen.inverses(), seen.products) / seen.atoms.sum())


def _square_errors(new: list[Novelty], tested: list[Novelty], tested_square: float) -> np.ndarray:
    """Return the squared force error of each new frame, given the mean of the tested ones."""
    usual_force = np.average([each.square_force for each in new], weights=[each.atoms for each in new])
    usual_force = max(float(usual_force), tested_square)

    def predicted(frames: list[Novelty], factor: float, ceiling: float) -> np.ndarray:
        _, novelty, square_force = np.transpose(frames)
        rising = factor * novelty**GROWTH
        return rising / (1 + rising / (ceiling * np.maximum(square_force, usual_force)))

    def mean_of_tested(factor: float, ceiling: float) -> float:
        return float(np.average(predicted(tested, factor, ceiling), weights=[each.atoms for each in tested]))

    # A fit that is poor even on the tested frames has a ceiling that lies above their errors.
    ceiling = max(CEILING, 1.25 * tested_square / mean_of_tested(1e30, 1.0))
    log_factor = brentq(lambda log: mean_of_tested(math.exp(log), ceiling) / tested_square - 1, -100, 100)
    return predicted(new, math.exp(log_factor), ceiling)


def _novelties_when_left_out(
    model: Potential, dataset: Dataset, training: ExampleSet, seen: Moments, compute: Compute
) -> list[Novelty]:
    """Return that of each training frame, to a model that has seen only the other groups."""
    assert dataset.cross_split
    groups, found = dataset.cross_split.groups, []
    for group in np.unique(groups):
        left_out = training.with_ids(set(np.flatnonzero(groups == group)))
        found += novelties(model, seen.without(Moments.of(model, left_out, compute)), left_out, compute)
    return found


def _dataset_of(frames: Split, dataset: Dataset, plan: Plan) -> Dataset:
    stride = math.ceil(dataset.statistics.atoms / (4 * MAX_ATOMS))
    training, validation = (
        examples_of(part[::stride], dataset.numbers, dataset.sizes, plan) for part in frames
    )
    statistics = Statistics.of(training, len(dataset.numbers))
    return replace(dataset, training=training, validation=validation, statistics=statistics)
