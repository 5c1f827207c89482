"""A second kind of correction, by transfer learning.

A model P of the scaled baseline learns its features from the whole pool. A short fit to the real frames then
takes it to T, which errs far less than a fit to those alone. Some of the detail that P has missed
is added again:

    real ≈ T + detail · (scale · baseline - P)
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from symmforce.data.frame import Frame
from symmforce.potential import Potential
from symmforce.training.fit import fit, going_on_from, usual_steps_per_epoch, with_steps
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.correction import Correction, mostly_for_forces

TUNING_STEPS, TUNING_EPOCHS = 300, 40  # whichever is more


@dataclass(frozen=True)
class Pretrained:
    model: Potential
    scale: float
    plan: Plan

    @classmethod
    def on(
        cls, cheap: Sequence[Frame], scale: float, plan: Plan, steps: float, seconds: float | None
    ) -> "Pretrained":
        """A fit of up to these steps and seconds."""
        plan = Plan(plan.model, plan.fit, plan.compute)
        scaled = [
            replace(frame, labels={name: scale * values for name, values in frame.labels.items()})
            for frame in cheap
        ]
        return cls(fit(mostly_for_forces(scaled), with_steps(plan, scaled, steps, seconds)), scale, plan)

    def tuned(self, real: list[Frame], seconds: float | None) -> Potential:
        plan = going_on_from(self.model, self.plan)
        steps = max(TUNING_STEPS, TUNING_EPOCHS * usual_steps_per_epoch(real))
        return fit(real, with_steps(plan, real, steps, seconds))

    def correction(self, tuned: Potential, detail: float) -> Correction:
        return Correction(detail * self.scale, [(1.0, tuned), (-detail, self.model)], self.plan)
