"""`md`: from a model and a structure to a trajectory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from symmforce.backends import electric_field_for, make_engine
from symmforce.backends.choice import Work, settle
from symmforce.backends.integrator import MAX_MOVE, Motion
from symmforce.backends.interface import Engine
from symmforce.compute import Compute
from symmforce.data.formats.ase_io import detached
from symmforce.data.reading import structures_of
from symmforce.dynamics.logs import Observer, Sample, observers
from symmforce.dynamics.start import as_ase_atoms, repeated, set_in_motion, starting_atoms
from symmforce.dynamics.trajectory import Trajectory
from symmforce.errors import InputError, SimulationError
from symmforce.files import FilePath
from symmforce.inference.guard import Guard
from symmforce.model.outputs import Outputs
from symmforce.options import (
    ComputeOptions,
    DynamicsOptions,
    FieldOptions,
    GuardOptions,
    ReadOptions,
    choose,
    refuse_unknown,
)
from symmforce.potential import Potential, as_potential

logger = logging.getLogger(__name__)

SECONDS_PER_CALL = 0.5  # in compiled code at a time, so that Ctrl-C and the progress bar answer
NS_PER_DAY = 0.0864  # for one femtosecond in a second

# Each frame holds these as `md_<name>`, for a resumed run to go on with.
KEPT_OPTIONS = (
    *(entry.name for entry in fields(DynamicsOptions) + fields(GuardOptions)),
    "dtype",
    "electric_field",
)
# One model repeats a frame's forces (eV/Å) and energy (eV/atom) this well, in either precision, on any back
# end.
FORCE_TOLERANCE, ENERGY_TOLERANCE = 1e-3, 1e-4

# Past these, a simulation has blown up.
MAX_DRIFT = 1.0  # eV/atom, of the total energy in NVE
MAX_HEATING = 20.0  # under a thermostat, times the set or the starting temperature,
MAX_TEMPERATURE = 30_000.0  # or this many K if that is more


@dataclass(frozen=True)
class DynamicsProgress:
    """What `md` passes to its `progress` function about twice a second."""

    fraction: float
    ns_per_day: float
    latest: Sample


class Watcher(NamedTuple):
    """It sees the motion at its interval and before each frame is written, and may end the run by raising."""

    interval: int
    see: Callable[[Motion], None]


def md(
    model: Potential | FilePath,
    start: Atoms | FilePath,
    output: FilePath | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[DynamicsProgress], None] | None = None,
    **options: Any,
) -> Atoms:
    """Run dynamics from a structure, or from a file's last frame, and return the last state as new `Atoms`.

    The options are the flags of `symmforce md`. If the system blows up, this raises a `SimulationError`.
    """
    refuse_unknown(options, (DynamicsOptions, FieldOptions, GuardOptions, ReadOptions, ComputeOptions))
    return simulate(model, start, output, resume, overwrite, options, progress)


def simulate(
    model: Potential | FilePath,
    start: Atoms | FilePath,
    output: FilePath | None,
    resume: bool,
    overwrite: bool,
    options: dict[str, Any],
    progress: Callable[[DynamicsProgress], None] | None = None,
    watcher: Watcher | None = None,
) -> Atoms:
    """`md`. A run that has a `watcher` may be resumed with another model."""
    settings = choose(DynamicsOptions, options)
    trajectory = Trajectory(output, inputs=[model, start])
    model = as_potential(model)
    location = "the structure" if isinstance(start, Atoms) else str(start)
    _, structure = structures_of(start, choose(ReadOptions, options))[-1]
    atoms = starting_atoms(detached(structure), location)
    with trajectory.locked():
        step, time = 0, 0.0
        if last := trajectory.prepare(atoms, resume, overwrite):
            atoms = starting_atoms(last, str(output))
            step, time = int(last.info["step"]), float(last.info["time_fs"])
            options = _resumed_options(options, last, str(output))
            settings = choose(DynamicsOptions, options, f"{output}: ")
            logger.info(
                "Resuming from step %d of %s, up to step %d.", step, output, max(step, settings.steps)
            )
        else:
            atoms = repeated(atoms, settings.repeat, location)
        guard = Guard(model, options)
        compute = settle(
            Compute.choose(**options), model.sizes, model.numbers, Work(len(atoms), settings.steps - step)
        )
        field = electric_field_for(model, options.get("electric_field"))
        used = vars(settings) | vars(guard.options) | {"dtype": compute.numpy_dtype, "electric_field": field}
        atoms.info |= {f"md_{name}": used[name] for name in KEPT_OPTIONS if used[name] is not None}
        engine = make_engine(model, compute)
        logs = observers(settings, model, engine, compute)
        if last and not watcher:  # The field may change from here on.
            engine.electric_field = last.info.get("md_electric_field") if model.charges else None
            _refuse_another_model(last, engine(atoms, str(output)), str(output))
        engine.electric_field = field
        model.check_states([(location, atoms)])
        if last and settings.temperature == last.info.get("md_temperature"):  # A ramp goes on where it was.
            settings = replace(
                settings, temperature=last.info.get("md_present_temperature", settings.temperature)
            )
        motion = set_in_motion(engine, atoms, location, settings, step, fresh=not last)
        recorder = _Recorder(trajectory, logs, guard, settings, watcher)
        with trajectory.open():
            if not last:
                recorder.record(motion, Sample.of(motion, time))
            _run(engine, motion, settings, recorder, time, progress or (lambda _: None))
    atoms.set_velocities(motion.velocities)
    return as_ase_atoms(atoms)


def _resumed_options(given: dict[str, Any], last: Atoms, file: str) -> dict[str, Any]:
    """The given options, and those of the last frame that they leave out and do not contradict."""
    kept = {name: last.info.get(f"md_{name}") for name in KEPT_OPTIONS}
    settings = choose(DynamicsOptions, given)
    if settings.repeat and not np.array_equal(
        settings.repeat, 3 * [1] if kept["repeat"] is None else kept["repeat"]
    ):
        raise InputError(f"{file}: was begun with another repeat; give it as the start, with a new output")
    if settings.temperature not in (None, kept["temperature"]):
        kept["final_temperature"] = None
    if settings.ensemble == "nve":
        kept |= dict.fromkeys(("final_temperature", "pressure", "cell"))
    return given | {name: value for name, value in kept.items() if given.get(name) is None}


def _refuse_another_model(last: Atoms, outputs: Outputs[np.ndarray], file: str) -> None:
    """The model that wrote the last frame gives the same energy and forces for it again."""
    forces = last.arrays.get("forces", outputs.forces)
    scale = max(1.0, abs(forces).max() / 10)
    force_difference = abs(outputs.forces - forces).max()
    energy_difference = abs(outputs.energy - last.info["energy"]) / len(last)
    if force_difference > scale * FORCE_TOLERANCE or energy_difference > scale * ENERGY_TOLERANCE:
        advice = "to go on with this one, give the trajectory as the start, with a new output"
        raise InputError(f"{file}: was simulated with another model; {advice}")


@dataclass(frozen=True)
class _Recorder:
    """What is written at which step."""

    trajectory: Trajectory
    logs: list[Observer]
    guard: Guard
    settings: DynamicsOptions
    watcher: Watcher | None

    def next_step(self, step: int) -> int:
        intervals = self.settings.interval, *(each.interval for each in (*self.logs, self.watcher) if each)
        return min(self.settings.steps, *(step + interval - step % interval for interval in intervals))

    def record(self, motion: Motion, sample: Sample) -> None:
        """The last step gets a frame and a row of energies, whatever the intervals."""
        is_last = motion.step == self.settings.steps
        has_frame = motion.step % self.settings.interval == 0 or is_last
        if self.watcher and (has_frame or motion.step % self.watcher.interval == 0):
            self.watcher.see(motion)
        for observer in self.logs:
            if motion.step % observer.interval == 0 or (is_last and observer.log == "energies"):
                self.trajectory.append_row(observer.log, observer.measure(motion, sample))
        if has_frame:
            self.trajectory.append_frame(motion, sample)
            when = f"at step {motion.step}, " if motion.step else "at the start, "
            self.guard.check(motion.atoms, motion.outputs, when)


def _run(
    engine: Engine,
    motion: Motion,
    settings: DynamicsOptions,
    recorder: _Recorder,
    time: float,
    report: Callable[[DynamicsProgress], None],
) -> None:
    first = Sample.of(motion, time)
    began = monotonic()
    steps_per_call = 1
    while motion.step < settings.steps:
        stop = min(motion.step + steps_per_call, recorder.next_step(motion.step))
        try:
            engine.advance(motion, stop - motion.step)
        except InputError as error:
            raise _blown_up(f"after step {motion.step}", str(error), recorder.trajectory) from error
        done = motion.step - first.step
        steps_per_second = done / (monotonic() - began + 1e-9)
        sample = Sample.of(motion, time + done * settings.timestep)
        cause = _too_fast(motion) if motion.step < stop else _too_hot(first, sample, motion, settings)
        if cause:
            raise _blown_up(f"at step {motion.step} ({sample.time_fs:g} fs)", cause, recorder.trajectory)
        recorder.record(motion, sample)
        speed = steps_per_second * settings.timestep * NS_PER_DAY
        report(DynamicsProgress(motion.step / settings.steps, speed, sample))
        steps_per_call = max(1, int(SECONDS_PER_CALL * steps_per_second))


def _too_fast(motion: Motion) -> str:
    speeds = np.linalg.norm(motion.kicked_velocities(), axis=1)
    atom = int(np.nan_to_num(speeds, nan=np.inf).argmax())
    return (
        f"the {motion.atoms[atom].symbol} atom with index {atom} would move over {MAX_MOVE:g} Å in one step"
    )


def _too_hot(first: Sample, now: Sample, motion: Motion, settings: DynamicsOptions) -> str | None:
    if settings.thermostat:
        hottest = max(first.temperature_K, settings.temperature or 0, settings.final_temperature or 0)
        limit = max(MAX_HEATING * hottest, MAX_TEMPERATURE)
        return None if now.temperature_K < limit else f"the temperature is {now.temperature_K:.0f} K"
    drift = (now.total_eV - first.total_eV) / len(motion.atoms)
    return None if abs(drift) < MAX_DRIFT else f"the total energy has changed by {drift:.3g} eV/atom"


def _blown_up(when: str, cause: str, trajectory: Trajectory) -> SimulationError:
    kept = f" The frames up to then are in {trajectory.path}." if trajectory.path else ""
    advice = "Try a shorter timestep, or train on frames like the last ones."
    return SimulationError(f"the simulation blew up {when}: {cause}. {advice}{kept}")
