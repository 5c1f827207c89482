"""What `md` writes at which step, and its watch over the model's uncertainty."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from ase import units
from ase.data import chemical_symbols

from symmforce.backends.integrator import Motion, Tape
from symmforce.dynamics.logs import Row, vector_columns
from symmforce.dynamics.simulate import Observer, Simulation, next_multiple
from symmforce.dynamics.thermo import Thermo
from symmforce.dynamics.trajectory import COMMITTEE_KEY, LOST_KEY, SLOPES_KEY, Trajectory
from symmforce.errors import InputError
from symmforce.inference.committee import Committee
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import CHECK_INTERVAL, Guard, has_projectile
from symmforce.inference.heat import HeatCurrent
from symmforce.inference.screening import is_screened
from symmforce.potential import Potential

TAPE_SAMPLES = 1024  # that are held in memory. They also make one burst of velocities.
FOLLOWED_ATOMS, FOLLOWED_OF_EACH = 64, 4  # whose velocities are kept, and the fewest of an element
UNBROKEN_BURSTS = 32  # After these the bursts grow ever rarer, so their file grows as the run's logarithm.
# A row of the dipole costs two force calls. So by default only one burst in DIPOLE_BURSTS is logged.
DIPOLE_BURSTS, DIPOLE_SAMPLES = 12, 512
CHECK_TIME = 5.0  # fs, at least, between the guard's checks while an atom is in doubt
QUIET_STEPS, QUIET_ATOMS = 100, 64  # between its checks otherwise. Fewer atoms take more steps in that time.


def recorders(simulation: Simulation, model: Potential, trajectory: Trajectory) -> list[Observer]:
    """The rows come before the frame, so a frame on disk has all of its rows."""
    options = simulation.options
    prefix = "screened_" if is_screened(model, simulation.motion.atoms) else ""

    def logging(log: str, measure: Callable[[Motion, Thermo], Row]) -> Callable[[Motion, Thermo], None]:
        return lambda motion, thermo: trajectory.append_row(log, measure(motion, thermo))

    def dipole_row(motion: Motion, thermo: Thermo) -> Row:
        outputs = simulation.engine(motion.atoms, born=True)
        assert outputs.dipoles is not None and outputs.born_charges is not None
        current = np.einsum("iab,ib->a", outputs.born_charges, motion.velocities) * units.fs
        return _row(thermo, **{f"{prefix}dipole": outputs.dipoles.sum(0), f"{prefix}current": current})

    def heat_row(motion: Motion, thermo: Thermo) -> Row:
        numbers = motion.atoms.numbers
        by_element = {
            f"flow_{chemical_symbols[number]}": motion.velocities[numbers == number].sum(0) * units.fs
            for number in np.unique(numbers)
        }
        heat = heat_current(motion.atoms, motion.velocities, motion.outputs.energies) * units.fs
        return _row(thermo, heat=heat, **by_element)

    def write_frame(motion: Motion, thermo: Thermo) -> None:
        """A frame has the model's own forces, without any bias."""
        own = replace(motion, outputs=simulation.engine(motion.atoms)) if motion.added else motion
        trajectory.append_frame(model, own, thermo)

    energies = logging("energies", lambda _, thermo: vars(thermo))
    observers = [Observer.every(options.log_interval or options.interval, energies, sees_last_step=True)]
    if options.dipole_interval:
        if not model.charges:
            raise InputError("a log of the dipole needs a model with charges; train one with --charges")
        observers.append(Observer.every(options.dipole_interval, logging("dipole", dipole_row)))
    elif model.charges and (interval := options.sample_interval):
        observers.append(
            Observer(lambda step: _next_in_a_burst(step, interval), logging("dipole", dipole_row))
        )
    if options.heat_interval:
        heat_current = HeatCurrent(model, simulation.compute)
        heat_row(simulation.motion, simulation.thermo())  # Any refusal must come before a file is opened.
        observers.append(Observer.every(options.heat_interval, logging("heat", heat_row)))
    if options.sample_interval:
        observers.append(_tape_recorder(simulation, trajectory, options.sample_interval))
    needs_committee = options.swap or options.pressure is not None
    committee = Committee(Evaluator(model, simulation.compute)) if needs_committee else None
    if committee and options.pressure is not None and len(simulation.motion.atoms) <= MAX_SLOPES_ATOMS:

        def note_slopes(motion: Motion, _: Thermo) -> None:
            """Keep in the frames what `analyze` finds the density's model error with."""
            motion.atoms.info[SLOPES_KEY] = committee.volume_slopes(motion.atoms)

        observers.append(Observer.every(SLOPES_INTERVAL, note_slopes))
    if committee and options.swap:

        def note_committee(motion: Motion, _: Thermo) -> None:
            """Keep in the frame what `analyze` reweights the order with."""
            motion.atoms.info[COMMITTEE_KEY] = committee.energies(motion.atoms).round(5)

        observers.append(Observer.every(options.interval, note_committee, sees_last_step=True))
    return [
        *observers,
        Observer.every(
            options.interval, lambda *_: trajectory.keep_twin(simulation.twin), sees_last_step=True
        ),
        Observer.every(options.interval, write_frame, sees_last_step=True),
    ]


def _row(thermo: Thermo, **vectors: np.ndarray) -> Row:
    row = {"step": thermo.step, "time_fs": thermo.time_fs}
    for name, vector in vectors.items():
        row.update(zip(vector_columns(name), vector.tolist(), strict=True))
    return row


def _next_in_a_burst(step: int, interval: int) -> int:
    """The first burst is passed over, since the run has not settled then."""
    sample = step // interval + 1
    burst = sample // DIPOLE_SAMPLES
    if bursts_to_wait := (1 - burst) % DIPOLE_BURSTS:
        sample = (burst + bursts_to_wait) * DIPOLE_SAMPLES
    return sample * interval


def _tape_recorder(simulation: Simulation, trajectory: Trajectory, interval: int) -> Observer:
    """Give the simulation a tape, and return an observer that empties it into the trajectory's series."""
    atoms = simulation.motion.atoms
    numbers = np.unique(atoms.numbers)
    most = max(FOLLOWED_OF_EACH, FOLLOWED_ATOMS // len(numbers))
    followed = {}
    for number in numbers:
        members = np.flatnonzero((atoms.numbers == number) & simulation.motion.inverse_mass.any(1))
        if len(members):
            followed[chemical_symbols[number]] = members[:: math.ceil(len(members) / most)]
    indices = [index for members in followed.values() for index in members]
    tape = simulation.motion.tape = Tape.blank(interval, indices, TAPE_SAMPLES)
    clock = [("step", "i8"), ("time_fs", "f8")]
    velocity_fields = [(symbol, "f2", (len(members), 3)) for symbol, members in followed.items()]
    ends = np.cumsum([len(members) for members in followed.values()], dtype=int)

    def empty(motion: Motion, thermo: Thermo) -> None:
        count, tape.filled[0] = tape.filled[0], 0
        steps = tape.steps[:count]
        times = simulation.time_at(steps)
        if count and atoms.pbc.all():
            columns = steps, times, tape.stresses[:count] / units.GPa
            trajectory.append_samples(
                "stresses", np.rec.fromarrays(columns, [*clock, ("stress_GPa", "f4", 6)])
            )
        burst = (steps // interval - 1) // TAPE_SAMPLES
        rarity = 2 ** np.frexp(burst // UNBROKEN_BURSTS)[1].astype(int)
        if (is_kept := burst % rarity == 0).any():
            by_element = np.split(tape.velocities[:count] * (1000 * units.fs), ends, 1)[:-1]  # in Å/ps
            rows = np.rec.fromarrays([steps, times, *by_element], [*clock, *velocity_fields])
            trajectory.append_samples("velocities", rows[is_kept])

    return Observer.every(interval * TAPE_SAMPLES, empty, sees_last_step=True)


SLOPES_INTERVAL = 2000  # The committee's pressures cost about 30 steps, so they are renewed this seldom.
MAX_SLOPES_ATOMS = 100_000  # They need more memory than a step does.


def watcher(simulation: Simulation, guard: Guard) -> Observer:
    """Return an observer that ends a run which has left the data, and marks its first doubtful frame."""
    options, atoms = simulation.options, simulation.motion.atoms

    def when(motion: Motion) -> str:
        return f"at step {motion.step}, " if motion.step else "at the start, "

    if not guard.is_automatic:
        return Observer.every(options.interval, lambda m, _: guard.check(atoms, m.outputs, when(m)), True)
    if has_projectile(atoms):
        guard.alarms = []
    guard.interval = simulation.in_outer_steps(max(CHECK_INTERVAL, round(CHECK_TIME / simulation.timestep)))
    quiet = QUIET_STEPS * math.ceil(QUIET_ATOMS / len(atoms))
    first_step = last_trusted = simulation.motion.step

    def next_step(step: int) -> float:
        if not guard.alarms:
            return math.inf
        if guard.doubtful_steps:
            return next_multiple(step, guard.interval)
        return min(next_multiple(step, quiet), next_multiple(step, options.interval))

    def see(motion: Motion, thermo: Thermo) -> None:
        nonlocal last_trusted
        lost = guard.follow(atoms, motion.outputs)
        if lost:
            atoms.info[LOST_KEY] = simulation.time_at(last_trusted)
            guard.report_lost(when(motion) + lost)
        elif not guard.doubtful_steps:
            last_trusted = motion.step
        elif motion.step == options.steps and last_trusted == first_step:  # It is too short for an alarm.
            guard.check(atoms, motion.outputs, when(motion))

    return Observer(next_step, see, sees_last_step=True)
