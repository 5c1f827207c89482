"""Whether a baseline helps, and how much of it to take, judged on real frames that are held out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symmforce.data.frame import Frame
from symmforce.inference.evaluator import evaluate_frames
from symmforce.inference.metrics import error_scale, predicted_label
from symmforce.labels import LABELS
from symmforce.potential import Potential
from symmforce.training.fit import fit, with_steps
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.baseline import NAMES
from symmforce.workflows.borrow.correction import Correction, Labels, Pair, fit_difference
from symmforce.workflows.borrow.transfer import Pretrained

MIN_SHARE = 0.25  # A baseline helps only if the best blend takes more of it than this.
MAX_ERROR_RATIO = 0.95  # That blend's error over the plain fit's must also be under this.
# The correction's L2 penalty is the best of these multiples of the usual one.
PENALTY_FACTORS = 0.03, 1.0, 8.0


class Blend(NamedTuple):
    """The mixture of two ways to label that errs least on the frames that are held out."""

    share: float  # of the second
    error: float  # the RMSE of the forces in meV/Å or, without any, of the energies in meV/atom
    first_error: float  # that of the first alone
    errors: list[Labels]  # of each frame

    @property
    def unit(self) -> str:
        return LABELS[_judged_label(self.errors)].error_unit

    @classmethod
    def of(cls, firsts: Sequence[Labels], seconds: Sequence[Labels]) -> "Blend":
        """Find it from the errors of each."""
        both = list(zip(firsts, seconds, strict=True))
        name = _judged_label(seconds)
        judged = [(first[name].ravel(), second[name].ravel()) for first, second in both if name in second]
        if not judged:
            return cls(0.0, 0.0, 0.0, [])
        of_first, of_second = map(np.concatenate, zip(*judged, strict=True))
        gap = of_first - of_second
        share = float(np.clip(of_first @ gap / max(gap @ gap, 1e-30), 0, 1))
        errors = [
            {name: (1 - share) * first[name] + share * second.get(name, first[name]) for name in first}
            for first, second in both
        ]
        return cls(share, _rms(of_first - share * gap), _rms(of_first), errors)


class Trial(NamedTuple):
    """A plain fit and a corrected baseline, both from the same frames, and the best blend of the two."""

    plain: Potential
    correction: Correction
    blend: Blend

    @property
    def helps(self) -> bool:
        return self.blend.share > MIN_SHARE and self.blend.error < MAX_ERROR_RATIO * self.blend.first_error


def try_baseline(
    training: Sequence[Pair],
    held_out: Sequence[Pair],
    scale: float,
    plan: Plan,
    steps: int,
    seconds: float | None,
) -> Trial:
    """Each of its fits takes up to these steps and seconds."""
    frames = [pair.real for pair in training]
    plain = fit(frames, with_steps(plan, frames, steps, seconds))
    real = [pair.real for pair in held_out]
    plain_errors = []
    for frame, outputs in zip(real, evaluate_frames(plain, plan.compute, real, lambda _: False), strict=True):
        names = [name for name in NAMES if name in frame.labels]
        predicted = {name: predicted_label(LABELS[name], outputs, frame.atoms) for name in names}
        plain_errors.append(_errors(frame, predicted))
    trials: list[Trial] = []
    for factor in PENALTY_FACTORS:
        own = replace(plan, fit=replace(plan.fit, regularization=factor * plan.fit.regularization))
        correction = Correction(scale, [(1.0, fit_difference(training, scale, own, steps, seconds))], own)
        trial = Trial(plain, correction, Blend.of(plain_errors, _errors_of(correction, held_out)))
        if trials and trial.blend.error >= trials[-1].blend.error:
            break
        trials.append(trial)
    return trials[-1]


def try_transfer(
    trial: Trial, pretrained: Pretrained, tuned: Potential, held_out: Sequence[Pair]
) -> tuple[float, Blend]:
    """Return the best `detail` for a model tuned on the trial's frames, and its blend with the trial."""
    without, with_all = (_errors_of(pretrained.correction(tuned, detail), held_out) for detail in (0, 1))
    best = Blend.of(without, with_all)
    return best.share, Blend.of(trial.blend.errors, best.errors)


def _errors_of(correction: Correction, held_out: Sequence[Pair]) -> list[Labels]:
    corrected = correction.applied_to([pair.cheap for pair in held_out])
    return [_errors(pair.real, frame.labels) for pair, frame in zip(held_out, corrected, strict=True)]


def _errors(frame: Frame, predicted: Labels) -> Labels:
    """Return them in the units in which errors are shown."""
    return {
        name: np.asarray(error_scale(LABELS[name], frame) * (predicted[name] - frame.labels[name]))
        for name in predicted
        if name in frame.labels
    }


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def _judged_label(errors: Sequence[Labels]) -> str:
    return "forces" if any("forces" in each for each in errors) else "energy"
