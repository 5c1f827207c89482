"""A cell of matter at one temperature, and its runs under a driving force."""

import math
import zlib
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.compute import Compute
from symmforce.dynamics.defaults import vibrations_of
from symmforce.dynamics.drive import SEGMENT, Drive, HeatDrive
from symmforce.dynamics.observers import watcher
from symmforce.dynamics.simulate import Observer, Origin, Simulation
from symmforce.dynamics.thermo import Thermo
from symmforce.dynamics.twin.choosing import OUTER_PHASE
from symmforce.inference.guard import Guard
from symmforce.options.conductivity import ConductivityOptions
from symmforce.options.declaring import CellFreedom
from symmforce.options.dynamics import DynamicsOptions, GuardOptions
from symmforce.potential import Potential
from symmforce.runs.journal import Journal
from symmforce.training.twin_file import Twin
from symmforce.workflows.analyze.series import mean_of, settling_index
from symmforce.workflows.melt.order import has_flowed
from symmforce.workflows.structures import moved_to

WATTS = units._e * 1e10 * units.second  # W/(m·K) in ASE's unit of a thermal conductivity
SETTLING_STEPS = 4000  # Settling goes on in legs of this many, until the energy and the volume stay.
SETTLING_LEGS = 8  # at most
SOFT_BAROSTAT_TIME = 200.0  # fs. With the usual one, a soft liquid's volume takes tens of ps to settle.
FLOW_TIME = 10_000.0  # fs. In this time, even water's molecules pass their neighbours.
SAMPLE_INTERVAL = 10
KEPT_FRAMES = 4  # of the last leg
LEAST_SEGMENTS = 24  # of a run
# The current rises during the first segments of a run. So this many do not count, or this share.
RISING_SEGMENTS = 4
RISING_SHARE = 0.05
LEG_WORK = 3e7  # A leg has no more steps than this over its atoms, so that a stop loses little.
EXPECTED_WORK = 3e8  # A twin must repay its making within this many.


class Pace(NamedTuple):
    """All runs at one temperature share these."""

    timestep: float  # fs
    interval: int  # steps between the drive's impulses
    twin: Twin | None


@dataclass(frozen=True)
class Conditions:
    options: ConductivityOptions
    guard: GuardOptions
    compute: Compute
    journal: Journal
    deadline: float  # on the monotonic clock

    def seed_for(self, name: str) -> int:
        return zlib.crc32(f"{self.options.seed} {name}".encode())

    def pace(self, model: Potential, atoms: Atoms) -> Pace:
        """Impulses come as seldom as the stiffest vibration allows, and on a twin's outer steps."""
        steps = round(EXPECTED_WORK / len(atoms))
        options = DynamicsOptions(steps, temperature=self.options.temperature, seed=self.seed_for("twin"))
        simulation = Simulation(model, atoms.copy(), options, self.compute)
        phase = vibrations_of(simulation.engine, atoms).highest * simulation.timestep
        interval = simulation.in_outer_steps(max(1, int(OUTER_PHASE / phase)))
        name = f"pace at {options.temperature:g} K"
        timestep, interval = self.journal.remember(name, lambda: (simulation.timestep, interval))
        return Pace(timestep, interval, simulation.twin)

    def flows(self, model: Potential, start: Atoms, pace: Pace) -> bool:
        """Say whether the atoms leave their places, which tells a liquid from a glass."""

        def mean_square_move() -> float:
            options = DynamicsOptions(
                round(FLOW_TIME / pace.timestep),
                pace.timestep,
                self.options.temperature,
                seed=self.seed_for("flow"),
                inner_steps=None if pace.twin else 1,
            )
            simulation = Simulation(model, start.copy(), options, self.compute, twin=pace.twin)
            simulation.run([watcher(simulation, Guard(model, self.guard))])
            moves = simulation.motion.atoms.positions - start.positions
            return float(np.square(moves - moves.mean(0)).sum(1).mean())

        found = self.journal.remember(f"flow at {self.options.temperature:g} K", mean_square_move)
        return has_flowed(start, found)

    def settled(
        self, model: Potential, start: Atoms, cell: CellFreedom, name: str, twin: Twin | None = None
    ) -> list[Atoms]:
        """Return frames of a run at constant pressure. The last has velocities, and the mean cell."""
        name = f"{name} settled at {self.options.temperature:g} K"
        frames, velocities = self.journal.remember(name, lambda: self._settle(model, start, cell, name, twin))
        frames = [moved_to(start, *frame) for frame in frames]
        frames[-1].set_velocities(np.array(velocities))
        return frames

    def _settle(self, model: Potential, start: Atoms, cell: CellFreedom, name: str, twin: Twin | None) -> Any:
        atoms, samples, frames = start.copy(), [], []

        def measure(motion: Motion, thermo: Thermo) -> None:
            samples.append((thermo.potential_eV, thermo.volume_A3, *motion.atoms.cell.array.ravel()))

        def keep(motion: Motion, _: Thermo) -> None:
            frames.append((motion.atoms.positions.copy(), motion.atoms.cell.array.copy()))

        options = DynamicsOptions(SETTLING_STEPS, temperature=self.options.temperature, friction=0.005)
        if not self.options.keep_cell:
            options = replace(options, pressure=self.options.pressure, cell=cell)
        if options.cell == "isotropic":
            options = replace(options, barostat_time=SOFT_BAROSTAT_TIME)
        for leg in range(SETTLING_LEGS):
            options = replace(options, ensemble="mixed", seed=self.seed_for(f"{name} {leg}"))
            simulation = Simulation(model, atoms, options, self.compute, twin=twin)
            observers = [
                watcher(simulation, Guard(model, self.guard)),
                simulation.about_every(SAMPLE_INTERVAL, measure),
                Observer.every(SETTLING_STEPS // KEPT_FRAMES, keep),
            ]
            simulation.run(observers)
            atoms.set_velocities(simulation.motion.velocities)
            cuts, have_settled = zip(*map(settling_index, np.array(samples).T[:2]), strict=True)
            if all(have_settled) and max(cuts) < 0.4 * len(samples):
                break
        atoms.set_cell(np.array(samples[max(cuts) :]).mean(0)[2:].reshape(3, 3), scale_atoms=True)
        return [*frames[-KEPT_FRAMES:-1], (atoms.positions, atoms.cell.array)], atoms.get_velocities()


class Measured(NamedTuple):
    """A conductivity in W/(m·K) under one driving force."""

    value: float  # the mean of the diagonal
    error: float
    tensor: np.ndarray
    tensor_error: np.ndarray
    spectrum: np.ndarray  # the parts of the value, at the frequencies of a segment
    time_ps: float
    has_enough_samples: bool


class Sample:
    """`name` tells it from the others in the journal, and `probes` are those of `Matter.probes`."""

    def __init__(
        self,
        name: str,
        model: Potential,
        atoms: Atoms,
        probes: tuple[np.ndarray, np.ndarray],
        pace: Pace,
        conditions: Conditions,
    ) -> None:
        self._name = f"{name} of {len(atoms)} atoms at {conditions.options.temperature:g} K"
        self._model = model
        self.atoms = atoms
        self._directions, self._parts = probes
        self._pace = pace
        self._conditions = conditions

    def measure(self, strength: float, precision: float) -> Measured:
        """Run under a force of this many 1/Å, until the relative error is reached or the time is up."""
        segments = LEAST_SEGMENTS
        longest_leg = math.ceil(LEG_WORK / (len(self.atoms) * SEGMENT * self._pace.interval))
        while True:
            runs = [self._run(strength, index, segments) for index in range(len(self._directions))]
            found = self._measured(runs, strength)
            is_precise = found.has_enough_samples and found.error <= precision * abs(found.value)
            if is_precise or monotonic() > self._conditions.deadline:
                return found
            segments = min(map(len, runs))
            lacking = segments * ((found.error / precision / found.value) ** 2 - 1)
            segments += math.ceil(min(max(lacking, segments / 8), segments, longest_leg))

    def _measured(self, runs: list[np.ndarray], strength: float) -> Measured:
        factor = WATTS / (self._conditions.options.temperature * self.atoms.cell.volume * strength)
        steady = [factor * run[max(RISING_SEGMENTS, int(RISING_SHARE * len(run))) :] for run in runs]
        means = [mean_of(run.sum(1)) for run in steady]
        values, errors = np.array([(mean.value, mean.error) for mean in means], float).T
        weights = self._parts.trace(axis1=1, axis2=2) / 3
        return Measured(
            float(weights @ values),
            float(np.linalg.norm(weights * errors)),
            np.tensordot(values, self._parts, 1),
            np.sqrt(np.tensordot(errors**2, self._parts**2, 1)),
            weights @ [run.mean(0) for run in steady],
            sum(map(len, runs)) * SEGMENT * self._pace.interval * self._pace.timestep / 1000,
            not any(mean.note for mean in means),
        )

    def _run(self, strength: float, direction: int, segments: int) -> np.ndarray:
        """Return `HeatDrive.spectra` of at least this many segments. A run goes on from where it stopped."""
        conditions, pace = self._conditions, self._pace
        name = f"{self._name} under {strength:.3g}/Å along direction {direction}"
        kept = conditions.journal.finished(name)
        if kept and len(kept["spectra"]) >= segments:
            return np.array(kept["spectra"])
        atoms, spectra = self.atoms.copy(), []
        if kept:
            atoms.positions, spectra = kept["positions"], kept["spectra"]
            atoms.set_velocities(np.array(kept["velocities"]))
        options = DynamicsOptions(
            segments * SEGMENT * pace.interval,
            pace.timestep,
            conditions.options.temperature,
            ensemble="csvr",
            sample_interval=pace.interval,
            seed=conditions.seed_for(name),
            inner_steps=None if pace.twin else 1,
        )
        origin = Origin(len(spectra) * SEGMENT * pace.interval, 0.0)
        simulation = Simulation(
            self._model, atoms, options, conditions.compute, origin=origin, twin=pace.twin
        )
        drive = HeatDrive(
            simulation, self._model, Drive(strength, self._directions[direction], pace.interval)
        )
        simulation.run([watcher(simulation, Guard(self._model, conditions.guard))])
        spectra = [*spectra, *np.round(drive.spectra, 6)]
        state = {"positions": atoms.positions.round(5), "velocities": simulation.motion.velocities.round(7)}
        conditions.journal.keep(name, state | {"spectra": spectra})
        return np.array(spectra)
