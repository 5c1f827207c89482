"""Dynamics that touches no file. Whatever is to be kept of it, an `Observer` keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from ase import Atoms

from symmforce.backends.integrator import MAX_MOVE, AddedForce, Motion
from symmforce.backends.interface import Engine
from symmforce.backends.select import Work, choose_hardware, make_engine
from symmforce.compute import Compute
from symmforce.dynamics.defaults import with_defaults
from symmforce.dynamics.start import refuse_contradictions, set_in_motion
from symmforce.dynamics.swaps import Swaps
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import InputError, SimulationError
from symmforce.inference.guard import has_projectile
from symmforce.options.dynamics import DynamicsOptions
from symmforce.potential import Potential
from symmforce.threads import stop_if_interrupted
from symmforce.training.twin_file import Twin

if TYPE_CHECKING:
    from symmforce.dynamics.twin.stepper import Stepper

FEWEST_STEPS = 4000  # No shorter run repays a twin.
SECONDS_PER_CALL = 0.5  # in compiled code at a time, so that Ctrl-C and the progress bar answer
NS_PER_DAY = 0.0864  # for one femtosecond in a second

# Past these, a simulation has blown up.
MAX_DRIFT = 1.0  # eV/atom, of the total energy in NVE
MAX_HEATING = 20.0  # under a thermostat, times the set or the starting temperature,
MAX_TEMPERATURE = 30_000.0  # or this many K if that is more


@dataclass(frozen=True)
class DynamicsProgress:
    """What `md` passes to its `progress` function about twice a second."""

    fraction: float
    ns_per_day: float
    latest: Thermo


class Observer(NamedTuple):
    """`see` is called at the steps that `next_step` names, each given the one before. It may end the run."""

    next_step: Callable[[int], float]
    see: Callable[[Motion, Thermo], None]
    sees_last_step: bool = False

    @classmethod
    def every(
        cls, interval: int, see: Callable[[Motion, Thermo], None], sees_last_step: bool = False
    ) -> "Observer":
        return cls(lambda step: next_multiple(step, interval), see, sees_last_step)


Watch = Callable[["Simulation"], Observer]  # It gives each of a workflow's runs an observer that may end it.


class Move(Protocol):
    """A change to the atoms between two steps, at each multiple of `interval`. It renews the outputs."""

    interval: int

    def __call__(self, motion: Motion) -> None: ...


def next_multiple(step: int, interval: int) -> int:
    return step + interval - step % interval


class Origin(NamedTuple):
    """Where a simulation that is taken up again had got to."""

    step: int
    time_fs: float
    temperature: float | None = None  # of a thermostat in the middle of its ramp


class Simulation:
    """`options` has every default filled in. The `atoms`, as `starting_atoms` gives them, move in place.

    Beside the model and the bath, only `moves` and the forces given to `add_forces` act on them.
    A run that is long enough, up to `likely_end` if it may be stopped early, takes most steps with a twin. It
    begins with the given `twin` if that suits it.
    """

    def __init__(
        self,
        model: Potential,
        atoms: Atoms,
        options: DynamicsOptions,
        compute: Compute,
        *,
        electric_field: np.ndarray | None = None,
        origin: Origin | None = None,
        records: bool = False,
        twin: Twin | None = None,
        likely_end: int | None = None,
        location: str = "the structure",
    ) -> None:
        refuse_contradictions(options, atoms, location)
        self._origin = origin or Origin(0, 0.0)
        step = self._origin.step
        self.compute = choose_hardware(
            compute, model.sizes, model.numbers, Work(len(atoms), options.steps - step)
        )
        self.engine = make_engine(model, self.compute)
        self.engine.electric_field = electric_field
        self.engine(atoms, location)  # It refuses what the model cannot take.
        has_own_samples = options.sample_interval is not None
        self.options = options = with_defaults(options, self.engine, atoms, records)
        if self._origin.temperature is not None:
            options = replace(options, temperature=self._origin.temperature)
        self.motion = set_in_motion(self.engine, atoms, location, options, step, fresh=origin is None)
        self._is_fresh = origin is None
        self.moves: list[Move] = []
        if options.swap:
            self.moves.append(Swaps(model, self.engine, self.compute, atoms, options.swap))
        self._stepper: Stepper | None = None
        if self.engine.takes_a_twin and options.inner_steps != 1:
            self._take_a_twin(model, twin, likely_end or options.steps, has_own_samples)

    def _take_a_twin(self, model: Potential, twin: Twin | None, end: int, has_own_samples: bool) -> None:
        """Samples at a default interval move to the outer steps."""
        options, motion = self.options, self.motion
        is_worth_a_try = end - motion.step >= FEWEST_STEPS and not has_projectile(motion.atoms)
        if not (twin or options.inner_steps or is_worth_a_try):
            return
        from symmforce.dynamics.twin.stepper import Stepper  # It brings the CPU's kernels.

        self._stepper = Stepper(model, self.engine, self.compute, motion, options, end)
        self._stepper.begin(twin, options.sample_interval if has_own_samples else None)
        if options.sample_interval and not has_own_samples:
            self.options = replace(options, sample_interval=self.in_outer_steps(options.sample_interval))

    @property
    def twin(self) -> Twin | None:
        """The one that takes the steps at present."""
        return self._stepper.twin if self._stepper else None

    def about_every(self, interval: int, see: Callable[[Motion, Thermo], None]) -> Observer:
        """Return an observer that looks at outer steps, where it costs no force call."""
        return Observer(lambda step: next_multiple(step, self.in_outer_steps(interval)), see)

    def in_outer_steps(self, interval: int) -> int:
        """Return the longest interval of whole outer steps within this one, or else one outer step."""
        inner_steps = self.twin.trial.inner_steps if self.twin else 1
        return max(1, interval // inner_steps) * inner_steps

    def add_forces(self, *forces: AddedForce) -> None:
        """Let these act from the present step on, in place of any earlier ones."""
        self.motion.added = forces
        self.motion.outputs = self.motion.add_forces(self.motion.step, self.engine(self.motion.atoms))
        if self._stepper:
            self._stepper.note_added_forces()

    @property
    def timestep(self) -> float:
        """fs"""
        assert self.options.timestep
        return self.options.timestep

    def time_at(self, step: Any) -> Any:
        """The time in fs, for one step or for an array of them."""
        return self._origin.time_fs + (step - self._origin.step) * self.timestep

    def thermo(self) -> Thermo:
        return Thermo.of(self.motion, self.time_at(self.motion.step))

    def run(
        self, observers: Sequence[Observer], progress: Callable[[DynamicsProgress], None] | None = None
    ) -> None:
        """Go on to the last step. If the system blows up, this raises a `SimulationError`."""
        motion, last, first = self.motion, self.options.steps, self.thermo()
        if self._is_fresh:
            for observer in observers:
                observer.see(motion, first)
        began, steps_per_call = monotonic(), 1
        while motion.step < last:
            stop_if_interrupted()
            due = [observer.next_step(motion.step) for observer in observers]
            next_moves = [next_multiple(motion.step, move.interval) for move in self.moves]
            review = self._stepper.next_review if self._stepper else last
            # The clock must not decide the trajectory, so its pauses fall on outer steps.
            pause = next_multiple(motion.step + steps_per_call - 1, self.in_outer_steps(1))
            stop = int(min(last, *next_moves, pause, review, *due))
            now = self._advance_to(stop, first)
            for observer, step in zip(observers, due, strict=True):
                if stop == step or (stop == last and observer.sees_last_step):
                    observer.see(motion, now)
            if self._stepper and self._stepper.next_review <= stop < last:
                self._stepper.review()
            steps_per_second = (motion.step - first.step) / (monotonic() - began + 1e-9)
            steps_per_call = max(1, int(SECONDS_PER_CALL * steps_per_second))
            if progress:
                progress(
                    DynamicsProgress(motion.step / last, steps_per_second * self.timestep * NS_PER_DAY, now)
                )

    def _advance_to(self, stop: int, first: Thermo) -> Thermo:
        motion = self.motion
        try:
            if self._stepper:
                self._stepper.advance(stop)
            elif motion.added and not self.engine.takes_added_forces:
                Engine.advance(self.engine, motion, stop - motion.step)
            else:
                self.engine.advance(motion, stop - motion.step)
            for move in self.moves:
                if motion.step == stop and stop % move.interval == 0:
                    move(motion)
        except InputError as error:
            raise _blown_up(f"after step {motion.step}", str(error)) from error
        now = self.thermo()
        if cause := _too_fast(motion) if motion.step < stop else self._too_hot(first, now):
            raise _blown_up(f"at step {motion.step} ({now.time_fs:g} fs)", cause)
        return now

    def _too_hot(self, first: Thermo, now: Thermo) -> str | None:
        options = self.options
        if options.thermostat:
            hottest = max(first.temperature_K, options.temperature or 0, options.final_temperature or 0)
            limit = max(MAX_HEATING * hottest, MAX_TEMPERATURE)
            return None if now.temperature_K < limit else f"the temperature is {now.temperature_K:.0f} K"
        drift = (now.total_eV - first.total_eV) / len(self.motion.atoms)
        return None if abs(drift) < MAX_DRIFT else f"the total energy has changed by {drift:.3g} eV/atom"


def _too_fast(motion: Motion) -> str:
    speeds = np.linalg.norm(motion.kicked_velocities(), axis=1)
    atom = int(np.nan_to_num(speeds, nan=np.inf).argmax())
    return (
        f"the {motion.atoms[atom].symbol} atom with index {atom} would move over {MAX_MOVE:g} Å in one step"
    )


def _blown_up(when: str, cause: str) -> SimulationError:
    advice = "Try a shorter timestep, or train on frames like the last ones."
    return SimulationError(f"the simulation blew up {when}: {cause}. {advice}")
