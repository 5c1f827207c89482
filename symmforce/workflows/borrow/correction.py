"""The correction Δ that takes a baseline to the real labels:  real ≈ scale · baseline + Δ.

Δ is small and smooth, so a few frames fix it. The scale makes up for a foundation model's softness. It is
lower for a baseline whose own errors are hard to learn, and at 0 the correction is a plain fit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import NamedTuple

import numpy as np

from symmforce.data.frame import Frame
from symmforce.inference.evaluator import evaluate_frames
from symmforce.inference.metrics import predicted_label
from symmforce.labels import LABELS
from symmforce.potential import Potential
from symmforce.training.fit import fit, with_steps
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.baseline import NAMES

MIN_EXPLAINED = 0.5  # of the real forces' variance, or the baseline is of no use
REAL_SHARE = 0.1
HELD_OUT_STRIDE = 25  # of the borrowed frames that are like the real ones
FULL_WEIGHT_SHARE = 0.9  # of the pool. Its hot frames are the more uncertain, and must still count.
ENERGY_WEIGHT = 0.1  # on a borrowed frame's energy and stress, since one number for a frame is easily off

# Unlike members err in unlike ways. So every second one has a shorter cutoff, and half have no messages.
SHORTER = 0.8
SHORTEST_CUTOFF = 4.0  # No cutoff is shortened to fewer Å than this.

Labels = dict[str, np.ndarray]


class Pair(NamedTuple):
    """One structure with both kinds of label."""

    real: Frame
    cheap: Frame


def best_scale(pairs: Sequence[Pair]) -> float:
    """The factor that takes the baseline's forces closest to the real ones, or 0 if that is not close."""
    with_forces = [pair for pair in pairs if pair.real.weight_of("forces") and pair.cheap.weight_of("forces")]
    if not with_forces:
        return 1.0
    real, cheap = (
        np.concatenate([frame.labels["forces"] for frame in frames])
        for frames in zip(*with_forces, strict=True)
    )
    overlap = np.vdot(real, cheap)
    real_square = np.vdot(real, real)
    cheap_square = np.vdot(cheap, cheap)
    if overlap <= math.sqrt(MIN_EXPLAINED * real_square * cheap_square):
        return 0.0
    return float(overlap / cheap_square)


def fit_difference(
    pairs: Sequence[Pair], scale: float, plan: Plan, steps: int, seconds: float | None
) -> Potential:
    """A difference is no energy surface, so it gets no repulsion, no priors and no parent."""
    frames = []
    for real, cheap in pairs:
        labels = {
            name: real.labels[name] - scale * cheap.labels[name]
            for name in NAMES
            if name in real.labels and name in cheap.labels
        }
        frames += [replace(real, labels=labels, keys={})] if labels else []
    options = replace(plan.fit, dimer_prior=None, bond_prior=None)
    plan = Plan(replace(plan.model, zbl=False), options, plan.compute)
    return fit(frames, with_steps(plan, frames, steps, seconds))


def fit_correction(
    pairs: Sequence[Pair], scale: float, plan: Plan, steps: int, members: int, seconds: float | None = None
) -> "Correction":
    """Fit up to this many members of these steps each, or as many as there is time for."""
    assert plan.model.cutoff
    shorter = max(min(plan.model.cutoff, SHORTEST_CUTOFF), SHORTER * plan.model.cutoff)
    began, fitted = monotonic(), list[Potential]()
    for number in range(members):
        if number and seconds and (monotonic() - began) * (number + 1) / number > seconds:
            break
        cutoff = shorter if number % 2 else plan.model.cutoff
        model = replace(
            plan.model, cutoff=cutoff, messages=0 if number % 4 in (1, 2) else plan.model.messages
        )
        options = replace(plan.fit, seed=plan.fit.seed + number)
        fitted.append(fit_difference(pairs, scale, Plan(model, options, plan.compute), steps, seconds))
    return Correction(scale, [(1 / len(fitted), member) for member in fitted], plan)


@dataclass(frozen=True)
class Correction:
    """Δ is the sum of its `members`, each times its weight."""

    scale: float
    members: Sequence[tuple[float, Potential]]
    plan: Plan

    def blended_with(self, other: "Correction", share: float) -> "Correction":
        """`share` is the other's."""
        members = [((1 - share) * weight, member) for weight, member in self.members]
        members += [(share * weight, member) for weight, member in other.members]
        return Correction((1 - share) * self.scale + share * other.scale, members, self.plan)

    def applied_to(self, cheap: Sequence[Frame]) -> list[Frame]:
        """The frames with corrected labels. One where Δ is more uncertain than usual gets less weight."""
        totals = [
            {name: self.scale * frame.labels[name] for name in NAMES if name in frame.labels}
            for frame in cheap
        ]
        variances = np.zeros(len(cheap))
        for weight, member in self.members:
            evaluated = evaluate_frames(member, self.plan.compute, cheap, lambda _: False)
            for index, outputs in enumerate(evaluated):
                assert outputs.uncertainty is not None
                variances[index] += max(weight, 0) * np.mean(outputs.uncertainty**2)
                for name, total in totals[index].items():
                    difference = predicted_label(LABELS[name], outputs, cheap[index].atoms)
                    totals[index][name] = total + weight * difference
        weights = np.minimum(1, np.quantile(variances, FULL_WEIGHT_SHARE) / variances.clip(1e-30))
        return [
            Frame(frame.atoms, labels, weight=float(weight), file=frame.file)
            for frame, labels, weight in zip(cheap, totals, weights, strict=True)
        ]


def with_real_frames(borrowed: Sequence[Frame], real: Sequence[Frame]) -> list[Frame]:
    """The frames of a fit to both kinds. The real ones are repeated until they have a tenth of the atoms."""
    borrowed_atoms, real_atoms = (sum(frame.size for frame in frames) for frames in (borrowed, real))
    repeats = math.ceil(REAL_SHARE * borrowed_atoms / real_atoms)
    return [*real] * repeats + mostly_for_forces(borrowed)


def to_hold_out(borrowed: Sequence[Frame], real: Sequence[Frame]) -> list[Frame]:
    """A few of the borrowed frames whose forces are no larger than those of some real frame."""

    def force_size(frame: Frame) -> float:
        return float(np.std(frame.labels.get("forces", 0.0)))

    largest = max(map(force_size, real))
    alike = [frame for frame in borrowed if 0 < force_size(frame) <= largest]
    return alike[1::HELD_OUT_STRIDE]


def mostly_for_forces(frames: Sequence[Frame]) -> list[Frame]:
    weights = dict.fromkeys(("energy", "stress"), ENERGY_WEIGHT)
    return [replace(frame, label_weights=weights) for frame in frames]
