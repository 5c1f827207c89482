"""How the learning rate and the L2 penalty follow the progress of a fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase.symbols import symbols2numbers

from symmforce.labels import FORCES
from symmforce.options.training import FitOptions
from symmforce.training.history import Record
from symmforce.training.statistics import Statistics

WARM_UP_STEPS = 30  # The optimiser's first estimates of the curvature are too poor for long steps.
# Long steps keep a rough fit from following its noise, but blur a fine one. So once the validation RMSE is
# under this share of the RMS force, the learning rate falls with the error's square root,
FINE_FIT = 0.07
FINEST_FIT = 0.007  # down to this share.

# What no model of this kind explains acts as noise. Like a Bayesian prior, the L2 penalty grows with that
# noise and shrinks with more data, so it holds a metal's fit back and lets a molecule's go on improving.
PENALTY_FACTOR = 11.0  # times the cube of the force MAE over the RMS force
MAX_PENALTY = 3e-3  # More would keep a hard set from being learned at all.
PENALTY_ATOMS = 8000  # With more training atoms than this, it falls in proportion.
PENALTY_EPOCHS = 30  # It rises over these, because early errors come from an unfinished fit, not from noise.
# Most of a metal's error is beyond any short-ranged model, whereas that of a molecule or a salt can still be
# learned. So the penalty falls with the share of these elements' atoms,
NON_METALS = symbols2numbers("HHeCNOFNePSClArSeBrKrIXeRn")
NON_METAL_SLOPE = 3.0  # by this times that share,
NON_METAL_PENALTY = 0.2  # down to this factor.
# A long fit finds ever cheaper ways to follow a metal's noise. So after this many epochs, the penalty grows
LONG_FIT_EPOCHS = 150
LONG_FIT_POWER = 0.7  # with this power of them. The power falls to zero as non-metals come in.

# A fine-tuning is held to its parent's weights from the first step, because a few frames cannot replace
# what the parent learned from many.
FINE_TUNING_PENALTY = 0.1
FINE_TUNING_ATOMS = 400  # With more training atoms than this, that penalty falls with their square.


@dataclass(frozen=True)
class Schedule:
    options: FitOptions
    statistics: Statistics
    numbers: Sequence[int]  # the atomic numbers of the model's elements
    is_fine_tuning: bool

    def learning_rate(self, steps_taken: int, fraction_done: float, validation: Record) -> float:
        """It warms up, and then falls linearly to zero."""
        rate = self.options.learning_rate * min(1, (steps_taken + 1) / WARM_UP_STEPS) * (1 - fraction_done)
        if (rmse := validation.rmse(FORCES.name)) is not None:
            relative_error = rmse / FORCES.error_scale / self.statistics.force_scale
            rate *= math.sqrt(min(max(relative_error, FINEST_FIT), FINE_FIT) / FINE_FIT)
        return rate

    def penalty(self, validation_error: float, epoch: float) -> float:
        """The L2 penalty, given the force MAE in eV/Å."""
        scale, atoms = self.statistics.force_scale, self.statistics.atoms
        noise = min(1.0, validation_error / scale)
        penalty = min(MAX_PENALTY, PENALTY_FACTOR * noise**3)
        penalty *= min(1, PENALTY_ATOMS / atoms) * min(1, epoch / PENALTY_EPOCHS)
        non_metal_share = self.statistics.atoms_by_element[np.isin(self.numbers, NON_METALS)].sum() / atoms
        metallicity = max(0.0, 1 - NON_METAL_SLOPE * float(non_metal_share))
        penalty *= max(NON_METAL_PENALTY, metallicity)
        penalty *= max(1, epoch / LONG_FIT_EPOCHS) ** (LONG_FIT_POWER * metallicity)
        if self.is_fine_tuning:
            penalty = max(penalty, FINE_TUNING_PENALTY * min(1, FINE_TUNING_ATOMS / atoms) ** 2)
        return self.options.regularization * scale * penalty
