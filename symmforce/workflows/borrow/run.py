"""From a few real frames and a baseline to many frames with borrowed labels.

Label the real frames with the baseline, try whether it helps, and label a pool. Then correct
the pool's labels in two ways, those of `correction.py` and of `transfer.py`, and blend the two.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import monotonic
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frame import Frame
from symmforce.inference.evaluator import evaluate_frames
from symmforce.inference.metrics import predicted_label, sums_of
from symmforce.labels import LABELS
from symmforce.potential import Potential
from symmforce.teachers.query import digest_of
from symmforce.training.fit import fit, usual_steps_per_epoch, with_steps
from symmforce.training.plan import Plan
from symmforce.training.split import Split, fold_of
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
from symmforce.workflows.borrow.pool import fill_pool
from symmforce.workflows.borrow.transfer import Pretrained
from symmforce.workflows.borrow.trial import Blend, Trial, try_baseline, try_transfer

logger = logging.getLogger(__name__)

# These are shares of a run's time.
TRIAL_SHARE = 0.04  # for each short fit
POOL_SHARE = 0.4
STAND_IN_SHARE = 0.2  # for a model of the user's cheap labels
LEAST_LEFT = 0.4  # counts as left after the pool, however slow the baseline was
# These are shares of what is then left. The correction takes less if it counts less.
PRETRAINING_SHARE = 0.35
CORRECTION_SHARE = 0.4
LEAST_CORRECTION = 0.1

PRETRAINING_EPOCHS = 150
MEMBERS = 16  # The correction has at most this many.
# A short fit takes these steps or these epochs, whichever is more.
STEPS = 1000
EPOCHS = 200
# The pool holds at most this many atoms for each second of the budget, so that the last fit sees each often.
ATOMS_PER_SECOND = 150
NEAR_SHARE = 0.2  # This share of the pool stays near the real frames.
START_SHARE = 1 / 3  # The user's own starts get about this many runs for each one from a real frame.
RETRIAL = 3  # The baseline is tried again once there are this many times the real frames.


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
        """Return frames whose errors add up to the trial's."""
        count = max((int(frames) for frames, *_ in self.trial.values()), default=0)
        return [
            {name: np.array(mean) for name, (frames, *mean) in self.trial.items() if index < frames}
            for index in range(count)
        ]


class Borrowing(NamedTuple):
    frames: list[Frame]  # with borrowed labels
    record: Record
    start: Potential | None = None  # a model that fits them roughly already


class Effort(NamedTuple):
    """These limit one borrowing. Whichever is reached first ends a fit or the pool."""

    steps: int  # of each short fit
    members: int  # of the correction
    pool_atoms: float
    pool_seconds: float
    pretraining_epochs: int
    seconds: float | None = None  # of the whole run

    @classmethod
    def within(cls, seconds: float, real_atoms: int) -> "Effort":
        steps = max(STEPS, EPOCHS * real_atoms // BATCH_ATOMS)
        return cls(
            steps, MEMBERS, ATOMS_PER_SECOND * seconds, POOL_SHARE * seconds, PRETRAINING_EPOCHS, seconds
        )

    def time(self, share: float) -> float | None:
        return self.seconds and share * self.seconds

    def after(self, spent: float) -> "Effort":
        """Return what is left once these seconds are spent."""
        return self._replace(seconds=self.seconds and max(self.seconds - spent, LEAST_LEFT * self.seconds))


class Borrower:
    """The `source` is a calculator, or frames with cheap labels. `starts` are further ones for the pool.

    It may borrow again as the real frames grow. What it has found in its trial holds until they have tripled.
    """

    def __init__(
        self,
        source: Baseline | Sequence[Frame],
        plan: Plan,
        starts: Sequence[Atoms] = (),
        hottest: float | None = None,
    ) -> None:
        self._source, self._given_plan = source, plan
        self._starts, self._hottest = starts, hottest
        self._tried_on = 0
        self._trial: Trial | None = None
        self._transfer: tuple[Pretrained, float, Blend] | None = None  # with its detail, and its blend

    def borrow(
        self, real: list[Frame], effort: Effort, fold: Split | None = None, explorer: Potential | None = None
    ) -> Borrowing:
        """Return borrowed frames, or none if the baseline does not help. The `fold` is for its trial."""
        began, plan = monotonic(), self._given_plan
        cutoff = plan.model.cutoff or choose_cutoff(real, plan.model.preset)
        self._plan = plan = replace(plan, model=replace(plan.model, cutoff=cutoff))
        fold = fold or fold_of(real, plan.fit.seed, cutoff)
        self._label(list(dict.fromkeys([*real, *fold.training, *fold.validation])), effort)
        scale = best_scale(self._paired(real))
        if len(real) >= RETRIAL * self._tried_on:
            self._tried_on, self._transfer = len(real) if fold.validation else 0, None
            self._trial = self._try(fold, scale, effort)
        trial = self._trial
        if not (trial and scale):
            return Borrowing([], Record(0, 0.0, monotonic() - began))
        if not (pool := self._pool(real, effort, trial, explorer)):
            self._tried_on = 0
            return Borrowing([], Record(0, 0.0, monotonic() - began))

        left = effort.after(monotonic() - began)
        if not self._transfer:
            pretrained = self._pretrain(pool, scale, left)
            on_fold = pretrained.tuned(fold.training, effort.time(TRIAL_SHARE))
            detail, blend = try_transfer(trial, pretrained, on_fold, self._paired(fold.validation))
            self._transfer = pretrained, detail, blend
        pretrained, detail, blend = self._transfer
        tuned = pretrained.tuned(real, effort.time(TRIAL_SHARE))
        seconds = left.time(max(1 - blend.share, LEAST_CORRECTION) * CORRECTION_SHARE)
        scale *= trial.blend.share
        plan = replace(plan, fit=trial.correction.plan.fit)
        correction = fit_correction(self._paired(real), scale, plan, effort.steps, effort.members, seconds)
        correction = correction.blended_with(pretrained.correction(tuned, detail), blend.share)

        borrowed = correction.applied_to(pool)
        if isinstance(self._source, Baseline):
            self._source.keep_borrowed(borrowed)
        message = "%d frames have borrowed labels, whose error is about %.3g %s."
        logger.info(message, len(pool), blend.error, blend.unit)
        errors = trial.blend.first_error, blend.error, _mean_sums(blend.errors)
        record = Record(len(borrowed), correction.scale, monotonic() - began, *errors)
        return Borrowing(borrowed, record, tuned)

    def _pretrain(self, pool: list[Frame], scale: float, left: Effort) -> Pretrained:
        logger.info("Fitting the baseline's labels of %d frames.", len(pool))
        cheap = [*pool, *(pair.cheap for pair in self._pairs.values())]
        steps = max(left.steps, left.pretraining_epochs * usual_steps_per_epoch(cheap))
        return Pretrained.on(cheap, scale, self._plan, steps, left.time(PRETRAINING_SHARE))

    def _label(self, real: list[Frame], effort: Effort) -> None:
        if isinstance(self._source, Baseline):
            cheap = self._source.labels_of(real)
        else:
            cheap = _labels_from_frames(real, self._source, self._plan, effort.time(STAND_IN_SHARE))
        self._pairs = {
            frame: Pair(frame, labels) for frame, labels in zip(real, cheap, strict=True) if labels
        }

    def _paired(self, frames: Iterable[Frame]) -> list[Pair]:
        return [self._pairs[frame] for frame in frames if frame in self._pairs]

    def _try(self, fold: Split, scale: float, effort: Effort) -> Trial | None:
        """Return the trial if the baseline helps."""
        training, held_out = map(self._paired, fold)
        if not training or not held_out:
            reason = "too few real frames have its labels"
        elif not scale:
            reason = "its forces are unlike the real ones"
        else:
            logger.info("Trying the baseline on %d real frames that are held out.", len(held_out))
            trial = try_baseline(
                training, held_out, scale, self._plan, effort.steps, effort.time(TRIAL_SHARE)
            )
            blend = trial.blend
            without = f"{blend.first_error:.3g} {blend.unit}"
            errors = f"their error is {without} without it and {blend.error:.3g} with it"
            if trial.helps:
                logger.info("It helps: %s.", errors)
                return trial
            reason = f"on real frames that were held out, {errors}"
        logger.warning("The baseline does not help, since %s. The fit takes the real frames alone.", reason)
        return None

    def _pool(
        self, real: list[Frame], effort: Effort, trial: Trial, explorer: Potential | None
    ) -> list[Frame]:
        """A fit to a few frames is a poor guide. So it explores nearby, and a fit to that goes further."""
        baseline, plan = self._source, self._plan
        if not isinstance(baseline, Baseline):
            known = {digest_of(frame.atoms) for frame in self._pairs}
            return [frame for frame in baseline if digest_of(frame.atoms) not in known]
        logger.info("Exploring, and labelling the frames with the baseline.")
        repeats = max(1, round(START_SHARE * len(real) / max(1, len(self._starts))))
        starts = [frame.atoms for frame in real] + [*self._starts] * repeats
        fill = partial(fill_pool, baseline, starts, self._hottest, plan)
        if not explorer:
            fill(
                trial.plain, NEAR_SHARE * effort.pool_atoms, NEAR_SHARE * effort.pool_seconds, stays_near=True
            )
            if not baseline.pool:
                logger.warning(
                    "The baseline has labelled no other frame, so the fit takes the real ones alone."
                )
                return []
            plain = Correction(0.0, [(1.0, trial.plain)], plan)
            frames = with_real_frames(
                plain.blended_with(trial.correction, trial.blend.share).applied_to(baseline.pool), real
            )
            quick = plan if plan.parent else replace(plan, model=replace(plan.model, messages=0))
            explorer = fit(
                frames, with_steps(quick, frames, min(STEPS, effort.steps), effort.time(TRIAL_SHARE))
            )
        fill(explorer, effort.pool_atoms, effort.pool_seconds)
        return baseline.pool


def _labels_from_frames(
    real: list[Frame], cheap: Sequence[Frame], plan: Plan, seconds: float | None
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
    """Return what `Record.trial` holds."""
    by_label = {name: [sums_of(each[name]) for each in errors if name in each] for name in NAMES}
    return {name: [len(sums), *np.mean(sums, 0).tolist()] for name, sums in by_label.items() if sums}
