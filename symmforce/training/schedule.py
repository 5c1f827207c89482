"""How the learning rate and the L2 penalty follow the progress of a fit."""

import math
from dataclasses import dataclass

from symmforce.labels import FORCES
from symmforce.options.training import FitOptions
from symmforce.training.history import Record
from symmforce.training.statistics import Statistics

WARM_UP_STEPS = 30  # The optimiser's first estimates of the curvature are too poor for long steps.
# Long steps keep a rough fit from following its noise, but blur a fine one. So while the validation RMSE is
# between these shares of the RMS force, the learning rate falls with the error's square root.
FINE_FIT = 0.07
FINEST_FIT = 0.007

# What no model of this kind explains acts as noise, and like a Bayesian prior the L2 penalty grows with it.
# The training loss shows that noise, and the loss on held-out frames how far the fit has followed it. With
# both as shares of the RMS force,
#     penalty = PENALTY_FACTOR · training² · held-out.
# So it holds a metal's fit back, and lets a molecule's go on improving.
PENALTY_FACTOR = 6.0
LONG_FIT_EPOCHS = 500  # A shorter fit has less time to follow the noise, and its penalty falls in proportion.
MAX_PENALTY = 3e-3  # More would keep a hard set from being learned at all.
PENALTY_ATOMS = 2000  # With more training atoms than this, it falls in proportion.
PENALTY_EPOCHS = 30  # It rises over these, because early errors come from an unfinished fit, not from noise.

# A fine-tuning is held to its parent's weights from the first step, because a few frames cannot replace
# what the parent learned from many.
FINE_TUNING_PENALTY = 0.1
FINE_TUNING_ATOMS = 400  # With more training atoms than this, that penalty falls with their square.


@dataclass(frozen=True)
class Schedule:
    options: FitOptions
    statistics: Statistics
    is_fine_tuning: bool
    chosen_penalty: float | None = None  # It takes the formula's place, if a trial has chosen one.

    def learning_rate(self, steps_taken: int, fraction_done: float, validation: Record) -> float:
        """Return one that warms up, and then falls linearly to zero."""
        rate = self.options.learning_rate * min(1, (steps_taken + 1) / WARM_UP_STEPS) * (1 - fraction_done)
        if (rmse := validation.rmse(FORCES.name)) is not None:
            relative_error = rmse / FORCES.error_scale / self.statistics.force_scale
            rate *= math.sqrt(min(max(relative_error, FINEST_FIT), FINE_FIT) / FINE_FIT)
        return rate

    def penalty(
        self, training_loss: float, held_out_loss: float, epoch: float, fraction_done: float
    ) -> float:
        """Return the L2 penalty, given the losses in eV/Å."""
        # A budget of seconds counts as the epochs that it will give.
        all_epochs = epoch / fraction_done if fraction_done else math.inf
        scale, atoms = self.statistics.force_scale, self.statistics.atoms
        noise = min(1.0, training_loss / scale)
        penalty = min(MAX_PENALTY, PENALTY_FACTOR * noise**2 * max(noise, held_out_loss / scale))
        penalty *= min(1, all_epochs / LONG_FIT_EPOCHS)
        penalty = self.chosen_penalty or penalty
        penalty *= min(1, PENALTY_ATOMS / atoms) * min(1, epoch / PENALTY_EPOCHS)
        if self.is_fine_tuning:
            penalty = max(penalty, FINE_TUNING_PENALTY * min(1, FINE_TUNING_ATOMS / atoms) ** 2)
        return self.options.regularization * scale * penalty
