"""Whether a baseline helps, and how much of it to take, judged on real frames that are held out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from symmforce.data.frame import Frame
from symmforce.inference.evaluator import evaluate_frames
from symmforce.inference.metrics import error_scale, predicted_label, sums_of
from symmforce.labels import LABELS
from symmforce.potential import Potential
from symmforce.training.fit import fit, with_steps
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.baseline import NAMES
from symmforce.workflows.borrow.correction import Correction, Labels, Pair, fit_difference

# A baseline helps if its share is over the first, and its error over the plain one is under the second.
MIN_SHARE, MAX_ERROR_RATIO = 0.25, 0.95


@dataclass(frozen=True)
class Trial:
    """A plain fit and a corrected baseline, both from the same frames, and the best blend of the two."""

    plain: Potential
    share: float  # of the corrected baseline in the blend
    plain_error: float  # the RMSE of the forces in meV/Å or, without any, of the energies in meV/atom
    error: float  # that of the blend
    sums: list[dict[str, np.ndarray]]  # the blend's `error_sums` for each frame that was held out

    @property
    def helps(self) -> bool:
        return self.share > MIN_SHARE and self.error < MAX_ERROR_RATIO * self.plain_error


def try_baseline(
    training: Sequence[Pair],
    held_out: Sequence[Pair],
    scale: float,
    plan: Plan,
    steps: int,
    seconds: float | None,
) -> Trial:
    """Each of its two fits takes up to these steps and seconds."""
    frames = [pair.real for pair in training]
    plain = fit(frames, with_steps(plan, frames, steps, seconds))
    correction = Correction(scale, [fit_difference(training, scale, plan, steps, seconds)], plan)

    real = [pair.real for pair in held_out]
    outputs = evaluate_frames(plain, plan.compute, real, lambda _: False)
    plain_errors = [
        _errors(
            frame,
            {
                name: predicted_label(LABELS[name], each, frame.atoms)
                for name in NAMES
                if name in frame.labels
            },
        )
        for frame, each in zip(real, outputs, strict=True)
    ]
    corrected = correction.applied_to([pair.cheap for pair in held_out])
    corrected_errors = [_errors(frame, each.labels) for frame, each in zip(real, corrected, strict=True)]
    both = list(zip(plain_errors, corrected_errors, strict=True))

    name = "forces" if any("forces" in errors for errors in corrected_errors) else "energy"
    if not (
        judged := [(first[name].ravel(), second[name].ravel()) for first, second in both if name in second]
    ):
        return Trial(plain, 0.0, 0.0, 0.0, [])
    of_plain, of_corrected = map(np.concatenate, zip(*judged, strict=True))
    gap = of_plain - of_corrected
    share = float(np.clip(of_plain @ gap / max(gap @ gap, 1e-30), 0, 1))
    sums = [
        {name: sums_of((1 - share) * first[name] + share * second.get(name, first[name])) for name in first}
        for first, second in both
    ]
    return Trial(plain, share, _rms(of_plain), _rms(of_plain - share * gap), sums)


def _errors(frame: Frame, predicted: Labels) -> Labels:
    """In the units in which errors are shown."""
    return {
        name: np.asarray(error_scale(LABELS[name], frame) * (predicted[name] - frame.labels[name]))
        for name in predicted
        if name in frame.labels
    }


def _rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))
