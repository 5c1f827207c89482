"""The steps of a simulation: with a twin while one is sound, and otherwise plain."""

import logging
import math
from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.cpu.twin_engine import TwinEngine
from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.compute import Compute
from symmforce.dynamics.swaps import Swaps
from symmforce.dynamics.thermo import Thermo
from symmforce.dynamics.twin.choosing import Chooser
from symmforce.dynamics.twin.making import reaches
from symmforce.errors import InputError
from symmforce.model.outputs import Outputs
from symmforce.options.dynamics import DynamicsOptions
from symmforce.potential import Potential
from symmforce.training.twin_file import Twin

logger = logging.getLogger(__name__)

MOST_INNER_STEPS = 10
LONGER_STEP = 1.05  # A twin serves for steps up to this many times as long as those of its trial.
REVIEW = 200  # The twin is judged after each stretch of this many outer steps.
# The force r that a twin misses is measured as r²/m, over that of its trial.
OTHER_MATTER = 2.0  # Once the mean has risen to this, the twin must pass another trial.
ASTRAY = 400.0  # If one atom has this much, the outer step is undone, and plain steps follow.
PLAIN_STRETCH = 8  # They stand in for this many outer steps.
MOST_SLIPS = 5  # A twin is replaced if that happens more often than this between two reviews.
LEAST_SHARE = 0.01  # The model's forces count as at least this share of those that act.
# Over a whole run in NVE, the total energy may change by this share of the kinetic energy, and by this many
# times its noise.
DRIFT = 0.01
NOISES = 6.0


class State(NamedTuple):
    """All that steps change in a motion."""

    step: int
    positions: np.ndarray
    cell: np.ndarray
    velocities: np.ndarray
    outputs: Outputs[np.ndarray]
    samples: int  # on the tape

    @classmethod
    def of(cls, motion: Motion) -> "State":
        arrays = motion.atoms.positions, motion.atoms.cell.array, motion.velocities
        positions, cell, velocities = (array.copy() for array in arrays)
        return cls(motion.step, positions, cell, velocities, motion.outputs, int(motion.tape.filled[0]))

    def restore(self, motion: Motion) -> None:
        motion.step = self.step
        motion.atoms.positions[:] = self.positions
        motion.atoms.cell.array[:] = self.cell
        motion.velocities[:] = self.velocities
        motion.outputs = self.outputs


class Stepper:
    """It leaves a motion with the model's own outputs at any step.

    Outer steps are the multiples of `inner_steps`. A step between two of them is reached by a detour of plain
    steps, after which the twin goes on from the outer step before it.
    """

    def __init__(
        self,
        model: Potential,
        engine: Engine,
        compute: Compute,
        motion: Motion,
        options: DynamicsOptions,
        last_step: int,
    ) -> None:
        """A twin must have repaid its making by the `last_step`."""
        assert options.timestep and isinstance(engine, CpuEngine)
        wanted = options.interval, options.log_interval, options.dipole_interval, options.heat_interval
        intervals = [each for each in (*wanted, options.swap and Swaps.interval) if each]
        self._last_step = last_step
        self._chooser = Chooser(model, engine, compute, motion, options.timestep, intervals)
        self._model = model
        self._engine = engine
        self._compute = compute
        self._motion = motion
        self._options = options
        self.twin: Twin | None = None
        self.next_review: float = math.inf
        self._most = math.inf  # inner steps, once more have drifted
        self._made_at = motion.step
        self._plain_until = 0
        self._detour: tuple[State, Outputs[np.ndarray]] | None = None  # its origin, and its end's outputs

    @property
    def inner_steps(self) -> int:
        return self.twin.trial.inner_steps if self.twin else 1

    def counts(self, sample_interval: int | None) -> list[int]:
        """Return the inner steps that may be taken. Samples and impulses must fall on outer steps."""
        impulses = (force.interval for force in self._motion.added if force.interval > 1)
        interval = math.gcd(sample_interval or 0, *impulses)
        given = self._options.inner_steps
        counts = [given] if given else range(2, MOST_INNER_STEPS + 1)
        return [count for count in counts if count <= self._most and interval % count == 0]

    def begin(self, twin: Twin | None, sample_interval: int | None) -> None:
        """Take the given twin if it is this model's and suits the steps, and otherwise see to a new one."""
        options = self._options
        if options.inner_steps and (sample_interval or 0) % options.inner_steps:
            raise InputError(f"sample_interval, {sample_interval}, must be a multiple of inner_steps")
        if (
            twin
            and twin.trial.model_digest == self._model.digest()
            and options.inner_steps in (None, twin.trial.inner_steps)
            and (options.timestep or 0) <= LONGER_STEP * twin.trial.timestep
            and (sample_interval or 0) % twin.trial.inner_steps == 0
        ):
            self.take(twin)
        else:
            self.make_twin(sample_interval)

    def make_twin(self, sample_interval: int | None) -> None:
        """Make a new one if that pays. If none passes, try again when the run has gone on for long."""
        motion, counts = self._motion, self.counts(sample_interval)
        is_forced = bool(self._options.inner_steps)
        self.take(None)
        if counts and (is_forced or self._chooser.repays(motion, self._last_step - motion.step, counts)):
            wait = max(10 * self._chooser.price, 2 * (motion.step - self._made_at))
            self._made_at = motion.step
            self.take(self._chooser.choose(motion, counts, is_forced))
            if self.twin:
                logger.info("A small twin takes the steps, and the model acts every %d.", self.inner_steps)
            else:
                self.next_review = motion.step + math.ceil(wait)

    def take(self, twin: Twin | None) -> None:
        self.twin, self._detour, self.next_review = twin, None, math.inf
        if twin:
            self._twin_engine = TwinEngine(twin.model, self._engine, self.inner_steps, self._compute)
            self._first = Thermo.of(self._motion, 0.0)
            self._begin_stretch()

    def note_added_forces(self) -> None:
        if self.twin:
            self._begin_stretch()

    def advance(self, stop: int) -> None:
        """Go to this step, which is not past the `next_review`, or as far as plain steps can."""
        motion = self._motion
        if self._detour and self._detour[1] is motion.outputs:  # No move has changed the motion since.
            self._detour[0].restore(motion)
        self._detour = None
        last_outer = stop - stop % self.inner_steps
        while self.twin and motion.step < last_outer:
            first_outer = max(self._plain_until, motion.step + -motion.step % self.inner_steps)
            if not self._take_plain_steps(min(first_outer, last_outer)):
                return
            self._take_inner_steps(last_outer)
        origin = State.of(motion) if self.twin and motion.step == last_outer < stop else None
        self._take_plain_steps(stop)
        if origin and motion.step == stop:
            self._detour = origin, motion.outputs

    def review(self) -> None:
        """Judge the twin, at the step `next_review`."""
        motion, twin = self._motion, self.twin
        if not twin:
            self.make_twin(motion.tape.interval)
        elif self._slips > MOST_SLIPS:
            self._drop_twin()
        elif self._missed() > OTHER_MATTER * twin.trial.missed:
            if twin := self._chooser.tried_again(twin, motion):
                self.take(twin.with_missed(max(twin.trial.missed, self._missed())))
            else:
                self._drop_twin()
        elif not self._options.thermostat and not self._options.inner_steps and self._has_drifted(twin):
            self._most = self.inner_steps - 1
            fewer = max(self.counts(motion.tape.interval), default=None)
            self.take(twin.with_inner_steps(fewer) if fewer else None)
            logger.info("The energy drifts, so the model acts every %d steps.", self.inner_steps)
        else:
            self._begin_stretch()

    def _begin_stretch(self) -> None:
        stretch, step = REVIEW * self.inner_steps, self._motion.step
        self.next_review = step + stretch - step % self.inner_steps
        self._twin_engine.missed[0] = self._outer_steps = self._slips = 0
        # Where the model's forces count only in part, so do those that the twin misses.
        steps = range(step, step + stretch)
        shares = (force.model_share(steps) for force in self._motion.added if force.model_share)
        self._weight = max(LEAST_SHARE, math.prod(shares)) ** 2
        assert self.twin
        self._twin_engine.most_missed = ASTRAY * self.twin.trial.missed / self._weight

    def _missed(self) -> float:
        """Return the mean of r²/m since the last review."""
        missed = self._weight * float(self._twin_engine.missed[0])
        return missed / max(1, self._outer_steps) / len(self._motion.atoms)

    def _drop_twin(self) -> None:
        """The last twin must have served for as long as a new one takes to make."""
        logger.info("At step %d, the twin no longer follows the model.", self._motion.step)
        self.take(None)
        self.next_review = max(self._motion.step + 1, math.ceil(self._made_at + 2 * self._chooser.price))

    def _has_drifted(self, twin: Twin) -> bool:
        """The allowance grows as a random walk does."""
        first, now = self._first, Thermo.of(self._motion, 0.0)
        allowed = DRIFT * now.kinetic_eV * math.sqrt((now.step - first.step) / self._options.steps)
        return abs(now.total_eV - first.total_eV) > allowed + NOISES * twin.trial.noise * len(
            self._motion.atoms
        )

    def _take_inner_steps(self, stop: int) -> None:
        """If the twin slips, end at the outer step before that. So only the model can blow a run up."""
        motion, engine = self._motion, self._twin_engine
        before, missed = State.of(motion), float(engine.missed[0])
        while motion.step < stop and not reaches(engine, motion, stop):
            before.restore(motion)
            motion.tape.filled[0], engine.missed[0] = before.samples, missed
            stop = engine.last_sound_step
            self._plain_until = stop + PLAIN_STRETCH * self.inner_steps
            self._slips += 1
            logger.debug("The twin has slipped after step %d.", stop)
        self._outer_steps += (stop - before.step) // self.inner_steps

    def _take_plain_steps(self, stop: int) -> bool:
        """Say whether they have got there."""
        motion = self._motion
        if motion.step < stop:
            if motion.added:  # The twin's engine has left them out.
                motion.outputs = motion.add_forces(motion.step, self._engine(motion.atoms))
            self._engine.advance(motion, stop - motion.step)
        return motion.step >= stop
