"""From a few real frames and a baseline to many frames with borrowed labels.

Label the real frames with the baseline, try whether it helps, and label a pool. Then correct
the pool's labels in two ways, those of `correction.py` and of `transfer.py`, and blend the two.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.frame import Frame
from symmforce.errors import InputError
from symmforce.inference.evaluator import evaluate_frames
from symmforce.inference.metrics import predicted_label, sums_of
from symmforce.labels import LABELS
from symmforce.potential import Potential
from symmforce.training.dataset import Dataset
from symmforce.training.fit import fit, usual_steps_per_epoch, with_steps
from symmforce.training.plan import Plan
from symmforce.training.split import FOLD_SHARE, Split
from symmforce.training.trainer import BATCH_ATOMS
from symmforce.workflows.borrow.baseline import NAMES, Baseline
from symmforce.workflows.borrow.correction import (
    Correction,
    Labels,
    Pair,
    best_scale,
    fit_correction,
    with_real_frames,
)
from symmforce.workflows.borrow.pool import explore
from symmforce.workflows.borrow.transfer import Pretrained
from symmforce.workflows.borrow.trial import Trial, try_baseline, try_transfer
from symmforce.workflows.structures import digest_of

logger = logging.getLogger(__name__)

TRIAL_SHARE, POOL_SHARE = 0.04, 0.4  # of a run's time, for each short fit and for the pool
LEAST_LEFT = 0.4  # of that time counts as left after the pool, however slow the baseline was.
# Shares of what is left. The correction takes less if it counts less, and the last fit has the rest.
PRETRAINING_SHARE, CORRECTION_SHARE, LEAST_CORRECTION = 0.35, 0.4, 0.1
STAND_IN_SHARE = 0.2  # of a run's time, for a model of the user's cheap labels
PRETRAINING_EPOCHS = 150  # at most
MEMBERS = 16  # of the correction, at most
STEPS, EPOCHS = 1000, 200  # of one member, whichever is more
ATOMS_PER_SECOND = 150  # of a run's time, in the pool at most. The last fit would see more too seldom.
MODEL_SECONDS_PER_ATOM = 1e-5  # in a step of dynamics, about
EXPLORING_SHARE = 0.3  # of the baseline's time, that the dynamics between two frames may take
INTERVALS, FRAMES_PER_RUN = (25, 200), (2, 40)  # the least and the most
RUNS_PER_START = 4
NEAR_SHARE = 0.2  # of the pool, that stays near the real frames
START_SHARE = 1 / 3  # The user's own starts get about this many runs for each one from a real frame.


@dataclass(frozen=True)
class Record:
    """What a model keeps of its borrowing, as `metadata["options"]["borrowing"]`."""

    frames: int  # with borrowed labels. It is 0 if the baseline did not help.
    scale: float  # on the baseline
    seconds: float  # before the last fit
    plain_error: float | None = None  # on the frames that were held out, as `Blend.error`
    error: float | None = None  # that of the borrowed labels
    # For each label, the frames that the trial was tested on and the mean of their `error_sums`.
    trial: dict[str, list[float]] = field(default_factory=dict)

    def trial_sums(self) -> list[dict[str, np.ndarray]]:
        """Frames whose errors add up to the trial's."""
        count = max((int(frames) for frames, *_ in self.trial.values()), default=0)
        return [
            {name: np.array(mean) for name, (frames, *mean) in self.trial.items() if index < frames}
            for index in range(count)
        ]


class Borrowing(NamedTuple):
    frames: list[Frame]  # with borrowed labels
    record: Record
    start: Potential | None = None  # a model that fits them roughly already


class Budget(NamedTuple):
    seconds: float  # of the whole run
    hottest: float | None  # K


class PoolSize(NamedTuple):
    """Whichever is reached first."""

    seconds: float  # of the baseline's calls
    atoms: float


def borrow(
    dataset: Dataset, source: Baseline | Sequence[Frame], starts: Sequence[Atoms], budget: Budget, plan: Plan
) -> Borrowing:
    """`source` is a calculator, or frames with cheap labels. `starts` are further ones for the pool."""
    began = monotonic()
    training = dataset.training.map(lambda example: example.frame)
    fold = _fold_of(dataset, training)
    real = list(dict.fromkeys([*training, *fold.training, *fold.validation]))
    if isinstance(source, Baseline):
        logger.info("Labelling the %d real frames with the baseline.", len(real))
        cheap = source.labels_of(real)
    else:
        cheap = _labels_from_frames(real, source, plan, STAND_IN_SHARE * budget.seconds)
    pairs = {frame: Pair(frame, labels) for frame, labels in zip(real, cheap, strict=True) if labels}

    def paired(frames: Iterable[Frame]) -> list[Pair]:
        return [pairs[frame] for frame in frames if frame in pairs]

    def dropped(reason: str) -> Borrowing:
        logger.warning("The baseline does not help, since %s. The fit takes the real frames alone.", reason)
        return Borrowing([], Record(0, 0.0, monotonic() - began))

    held_out = paired(fold.validation)
    if not paired(fold.training) or not held_out:
        return dropped("too few of its calls on the real frames have worked")
    if not (scale := best_scale(paired(training))):
        return dropped("its forces are unlike the real ones")
    steps = max(STEPS, EPOCHS * dataset.statistics.atoms // BATCH_ATOMS)
    logger.info("Trying it on %d real frames that are held out.", len(fold.validation))
    trial = try_baseline(paired(fold.training), held_out, scale, plan, steps, TRIAL_SHARE * budget.seconds)
    without = f"{trial.blend.first_error:.3g} {trial.blend.unit}"
    errors = f"their error is {without} without it and {trial.blend.error:.3g} with it"
    if not trial.helps:
        return dropped(f"on real frames that were held out, {errors}")

    logger.info("It helps: %s.", errors)
    if isinstance(source, Baseline):
        logger.info("Exploring, and labelling the frames with the baseline.")
        _label_a_pool(source, trial, training, starts, budget)
        pool = source.pool
    else:
        known = {digest_of(frame.atoms) for frame in real}
        pool = [frame for frame in source if digest_of(frame.atoms) not in known]
    if not pool:
        return dropped("there is no other frame that it has labelled")

    seconds_left = max(budget.seconds - (monotonic() - began), LEAST_LEFT * budget.seconds)
    logger.info("Fitting the baseline's labels of %d frames.", len(pool))
    all_cheap = [*pool, *(pair.cheap for pair in pairs.values())]
    most_steps = PRETRAINING_EPOCHS * usual_steps_per_epoch(all_cheap)
    pretrained = Pretrained.on(all_cheap, scale, plan, most_steps, PRETRAINING_SHARE * seconds_left)

    logger.info("Fitting the corrections.")
    tuned = pretrained.tuned(fold.training, TRIAL_SHARE * budget.seconds)
    detail, blend = try_transfer(trial, pretrained, tuned, held_out)
    if fold.training is not training:
        tuned = pretrained.tuned(training, TRIAL_SHARE * budget.seconds)
    seconds = max(1 - blend.share, LEAST_CORRECTION) * CORRECTION_SHARE * seconds_left
    correction = fit_correction(paired(training), trial.blend.share * scale, plan, steps, MEMBERS, seconds)
    correction = correction.blended_with(pretrained.correction(tuned, detail), blend.share)

    borrowed = correction.applied_to(pool)
    if isinstance(source, Baseline):
        source.keep_borrowed(borrowed)
    message = "%d frames have borrowed labels, whose error is about %.3g %s."
    logger.info(message, len(borrowed), blend.error, blend.unit)
    sums = _mean_sums(blend.errors)
    seconds = monotonic() - began
    record = Record(len(borrowed), correction.scale, seconds, trial.blend.first_error, blend.error, sums)
    return Borrowing(borrowed, record, tuned)


def _label_a_pool(
    baseline: Baseline, trial: Trial, real: list[Frame], starts: Sequence[Atoms], budget: Budget
) -> None:
    """A fit to a few frames is a poor guide. So it explores only nearby, and a fit to that goes further."""
    plain, plan = trial.plain, trial.correction.plan
    correction = Correction(0.0, [(1.0, plain)], plan).blended_with(trial.correction, trial.blend.share)
    repeats = max(1, round(START_SHARE * len(real) / max(1, len(starts))))
    structures = [frame.atoms for frame in real] + [*starts] * repeats
    size = PoolSize(POOL_SHARE * budget.seconds, ATOMS_PER_SECOND * budget.seconds)
    near = PoolSize(NEAR_SHARE * size.seconds, NEAR_SHARE * size.atoms)
    fill_pool(baseline, plain, structures, budget.hottest, plan, near, stays_near=True)
    if not baseline.pool:
        return
    frames = with_real_frames(correction.applied_to(baseline.pool), real)
    quick = plan if plan.parent else replace(plan, model=replace(plan.model, messages=0))
    explorer = fit(frames, with_steps(quick, frames, STEPS, TRIAL_SHARE * budget.seconds))
    fill_pool(baseline, explorer, structures, budget.hottest, plan, size)


def fill_pool(
    baseline: Baseline,
    explorer: Potential,
    starts: Sequence[Atoms],
    hottest: float | None,
    plan: Plan,
    size: PoolSize,
    stays_near: bool = False,
) -> None:
    """Add frames until the whole pool has that size."""
    cost, pool = max(baseline.seconds_per_atom, 1e-7), baseline.pool
    wanted = min(size.atoms, size.seconds / cost) - sum(frame.size for frame in pool)
    interval = int(np.clip(EXPLORING_SHARE * cost / MODEL_SECONDS_PER_ATOM, *INTERVALS))
    per_run = int(np.clip(wanted / sum(map(len, starts)) / RUNS_PER_START, *FRAMES_PER_RUN))
    if stays_near:
        interval, per_run = INTERVALS[0], FRAMES_PER_RUN[0]
    rng = np.random.default_rng([plan.fit.seed, len(pool)])
    compute = replace(plan.compute.on_cpu(), threads=1)  # The baseline's workers take the other cores.
    frames = explore(explorer, starts, hottest, per_run, interval, compute, rng)
    deadline = monotonic() + size.seconds
    baseline.add_to_pool(until(frames, wanted, lambda: monotonic() > deadline))


def until(frames: Iterator[Atoms], atoms: float, is_late: Callable[[], bool]) -> Iterator[Atoms]:
    while atoms > 0 and not is_late() and (frame := next(frames, None)) is not None:
        atoms -= len(frame)
        yield frame


def _fold_of(dataset: Dataset, training: list[Frame]) -> Split:
    """The frames that the trial fits and is tested on."""
    if dataset.cross_split:
        return dataset.cross_split.fold
    if dataset.validation.size:
        return Split(training, dataset.validation.map(lambda example: example.frame))
    elements = {number for frame in training for number in frame.composition}
    for stride in range(round(1 / FOLD_SHARE), len(training) + 3):
        kept = [frame for index, frame in enumerate(training) if index % stride != 1]
        if len(kept) < len(training) and elements == {
            number for frame in kept for number in frame.composition
        }:
            return Split(kept, training[1::stride])
    raise InputError("a baseline is judged on real frames that are held out, so it needs at least two alike")


def _labels_from_frames(
    real: list[Frame], cheap: Sequence[Frame], plan: Plan, seconds: float
) -> list[Frame | None]:
    """A real frame that is not among the cheap ones gets the labels of a model of those."""
    by_digest = {digest_of(frame.atoms): frame for frame in cheap}
    found = [by_digest.get(digest_of(frame.atoms)) for frame in real]
    elements = {number for frame in cheap for number in frame.composition}
    lacking = [
        index
        for index, frame in enumerate(real)
        if not found[index] and elements.issuperset(frame.composition)
    ]
    if len(lacking) > len(real) / 4:
        logger.info("Fitting the baseline's data, since it lacks most of the real frames.")
        plan = Plan(plan.model, plan.fit, plan.compute)
        model = fit(list(cheap), with_steps(plan, cheap, EPOCHS * len(cheap), seconds))
        outputs = evaluate_frames(model, plan.compute, [real[index] for index in lacking], lambda _: False)
        for index, each in zip(lacking, outputs, strict=True):
            atoms = real[index].atoms
            names = [name for name in NAMES if name != "stress" or atoms.pbc.all()]
            found[index] = Frame(atoms, {name: predicted_label(LABELS[name], each, atoms) for name in names})
    return found


def _mean_sums(errors: Sequence[Labels]) -> dict[str, list[float]]:
    """`Record.trial`."""
    by_label = {name: [sums_of(each[name]) for each in errors if name in each] for name in NAMES}
    return {name: [len(sums), *np.mean(sums, 0).tolist()] for name, sums in by_label.items() if sums}
