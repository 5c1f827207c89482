"""The task `md`: one simulation for each start and each temperature."""

import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.data.bonds import Units
from symmforce.data.formats.text import CutOffError
from symmforce.data.trajectories import read_trajectory
from symmforce.dynamics.plumed import Plumed, PlumedInput
from symmforce.dynamics.recording import going_on_from, record
from symmforce.dynamics.simulate import Observer, Origin, Simulation, next_multiple
from symmforce.dynamics.start import refuse_contradictions, repeated, starting_atoms
from symmforce.dynamics.swaps import mixed
from symmforce.dynamics.thermo import Thermo
from symmforce.dynamics.trajectory import Trajectory
from symmforce.errors import InputError, SimulationError
from symmforce.inference.screening import electric_field_for
from symmforce.limits import MAX_MOLECULE_ATOMS
from symmforce.options.analysis import AnalysisOptions
from symmforce.options.declaring import choose
from symmforce.options.dynamics import DynamicsOptions
from symmforce.potential import Potential
from symmforce.teachers.query import Query, request
from symmforce.workflows.learn.sampling import WATCH_INTERVAL, Interruption, SamplingTask
from symmforce.workflows.learn.task import HEAVY_ENERGIES, SEED, Setting, TaskResult
from symmforce.workflows.properties.conformers import guesses_for
from symmforce.workflows.properties.topology import Topology
from symmforce.workflows.structures import shaken

KEEP_INTERVAL = 100  # steps between states to go back to
# A leg is as long as all before it, from this many steps up to this part of the run.
FIRST_LEG, LEGS = 100, 6
OTHER_CONFORMERS = 8  # among the seeds
# The shares of the atoms that change places, in the seeds of a run with swaps.
MIXED_SHARES = (0.1, 0.2, 0.4, 0.7, 1.0, 1.0)
# Stresses get this weight in the loss for molecules under a barostat. Their forces are those of the bonds,
# and hardly show the weak attraction that sets the density.
HEAVY_STRESSES = 30.0


@dataclass
class Run:
    """One simulation, at its last trusted state."""

    start: int  # the index of its start
    name: str  # in the journal. A run under other conditions has another, and so starts anew.
    options: DynamicsOptions
    path: Path
    atoms: Atoms
    origin: Origin | None = None
    trajectory: Trajectory | None = None  # of a stopped run, to append to

    @property
    def step(self) -> int:
        return self.origin.step if self.origin else 0


def _has_molecules(atoms: Atoms) -> bool:
    """A small cell of a network is a single unit, and a metal has one for each atom."""
    return 1 < len(Units.of(atoms).first) < len(atoms)


def _checksum(options: DynamicsOptions) -> int:
    """The length and the inner steps are no conditions of a run. Stored journals hold this number."""
    conditions = repr(replace(options, steps=0, inner_steps=None))
    return zlib.crc32(conditions.replace(", inner_steps=None", "").encode())


class Dynamics(SamplingTask):
    """It explores in legs and in memory.

    A model that may be the last runs it again, whole and into its files.
    """

    lacking = "the rest of the dynamics"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        pairs = list(product(range(len(setting.starts)), setting.dynamics))
        self._runs = []
        self._plumed_input = PlumedInput(setting.bias.plumed) if setting.bias.plumed else None
        self._plumed: Plumed | None = None  # Its bias grows from leg to leg.
        if self._plumed_input and len(pairs) > 1:
            raise InputError("plumed takes one start and one temperature, since it has one set of files")
        for number, (start, options) in enumerate(pairs, 1):
            refuse_contradictions(options, setting.starts[start], "the start")
            path = setting.file("md.xyz" if len(pairs) == 1 else f"md-{number}.xyz")
            options = replace(options, seed=options.seed + number - 1)
            name = f"run {number} under {_checksum(options)}"
            self._runs.append(Run(start, name, options, path, self._first_atoms(start, options)))
        if setting.dynamics[0].swap:  # Exchanges feel the energies alone.
            self.energy_weight = HEAVY_ENERGIES
        self.feels_stress = setting.dynamics[0].pressure is not None
        if self.feels_stress and any(map(_has_molecules, setting.starts)):
            self.stress_weight = HEAVY_STRESSES
        self._records = False
        self._recorded_with: Potential | None = None

    def seeds(self) -> list[Query]:
        """Seeds include what a run avoids while its model is wrong: other conformers, and other orders."""
        seeds = super().seeds()
        for index, start in enumerate(self.setting.starts):
            if not start.pbc.any() and "move_mask" not in start.arrays and len(start) <= MAX_MOLECULE_ATOMS:
                others = guesses_for(Topology(start))[2 : 2 + OTHER_CONFORMERS // len(self.setting.starts)]
                seeds += [
                    request(shaken(atoms, 0.3, False, self.setting.rng), SEED, index) for atoms in others
                ]
        if names := self.setting.dynamics[0].swap:
            for number, share in enumerate(MIXED_SHARES):
                index = number % len(self.setting.starts)
                atoms = mixed(self._for_seed(index), names, share, self.setting.rng)
                seeds.append(request(shaken(atoms, 0.0, False, self.setting.rng), SEED, index))
        return seeds

    def start_over(self) -> None:
        super().start_over()
        self._records = True
        self._close_plumed()
        for run in self._runs:
            run.atoms, run.origin, run.trajectory = self._first_atoms(run.start, run.options), None, None

    def go_on(self, was_last_run: bool) -> None:
        if was_last_run:
            self.start_over()
        journal, model = self.setting.journal, self.setting.student.model.digest()
        for run in self._runs:
            if was_last_run and journal.finished(f"model of {run.name}") == model and run.path.exists():
                self._take_up_trajectory(run)
            elif not was_last_run and (state := journal.finished(f"state of {run.name}")):
                run.atoms.positions, run.atoms.cell = state["positions"], state["cell"]
                run.atoms.set_velocities(state["velocities"])
                step, time, temperature = state["origin"]
                # A run that was through goes on for a leg, since the loop needs frames to pick from.
                counted = max(0, min(step, run.options.steps - FIRST_LEG))
                run.origin = Origin(counted, time * counted / max(1, step), temperature)

    def _take_up_trajectory(self, run: Run) -> None:
        """Go on from its last frame, with its earlier ones among those that the final test draws from."""
        trajectory = Trajectory(run.path, resume=True)
        if not (last := trajectory.last_frame(self.setting.starts[run.start])):
            return
        options, run.origin = going_on_from(last, {"steps": run.options.steps}, str(run.path))
        run.atoms, run.trajectory = starting_atoms(last, str(run.path)), trajectory
        run.options = choose(DynamicsOptions, options)
        with suppress(CutOffError):
            for atoms in read_trajectory(str(run.path), AnalysisOptions()):
                for _ in range(min(math.ceil(run.options.interval / WATCH_INTERVAL), WATCH_INTERVAL)):
                    self._all.offer(atoms, run.start)

    def _keep_state(self, run: Run) -> None:
        if run.origin:
            atoms = run.atoms
            state = {"positions": atoms.positions, "cell": atoms.cell.array, "origin": run.origin}
            self.setting.journal.keep(f"state of {run.name}", state | {"velocities": atoms.get_velocities()})

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        if self._recorded_with is not self.setting.student.model:
            self.start_over()
            self._begin_leg(labels)
            self._run()
        self._close_plumed()
        return TaskResult([run.path for run in self._runs if run.path.exists()], self.simulated_fs)

    def _close_plumed(self) -> None:
        if self._plumed:
            self._plumed.close()
        self._plumed = None

    def _first_atoms(self, start: int, options: DynamicsOptions) -> Atoms:
        return repeated(self.setting.starts[start].copy(), options.repeat, "the start")

    def _whole_start(self, index: int) -> Atoms:
        return self._first_atoms(index, self.setting.dynamics[0])

    def _vary(self) -> None:
        super()._vary()
        for run in self._runs:
            run.options = replace(run.options, seed=int(self.setting.rng.integers(2**62)))

    def _run(self) -> bool:
        through = 0
        for run in self._runs:
            try:
                with suppress(Interruption):
                    self._run_leg(run)
                    through += 1
            except SimulationError as error:
                self._cause = str(error)
            finally:
                self._keep_state(run)
        if self._records:
            self._records, self._recorded_with = False, self.setting.student.model
        return through == len(self._runs)

    def _run_leg(self, run: Run) -> None:
        student, total = self.setting.student, run.options.steps
        end = total if self._records else run.step + max(FIRST_LEG, min(run.step, total // LEGS))

        def watch(motion: Motion, thermo: Thermo) -> None:
            assert motion.outputs.uncertainty is not None
            self._see(motion.atoms, motion.outputs.uncertainty, run.start)
            if motion.step % KEEP_INTERVAL == 0 or motion.step == total:
                run.atoms = motion.atoms.copy()
                run.atoms.set_velocities(motion.velocities)
                on_ramp = None if run.options.final_temperature is None else motion.thermal_energy / units.kB
                run.origin = Origin(motion.step, thermo.time_fs, on_ramp)
                self._show_progress()
                if end <= motion.step < total:
                    raise Interruption

        simulation = Simulation(
            student.model,
            run.atoms.copy(),
            self._plumed_input.suited(run.options) if self._plumed_input else run.options,
            student.compute,
            electric_field=electric_field_for(student.model, self.setting.field.electric_field),
            origin=run.origin,
            records=self._records,
            twin=run.trajectory.twin() if run.trajectory else None,
            likely_end=end,
        )
        if self._plumed_input:
            log, restarts = self.setting.file("plumed.log"), run.origin is not None
            self._plumed = self._plumed or Plumed(self._plumed_input, simulation, log, restarts)
            self._plumed.act_on(simulation)
        trajectory = None
        if self._records:
            if not run.trajectory:
                run.path.unlink(missing_ok=True)  # The journal must not name this model for an older file.
            self.setting.journal.keep(f"model of {run.name}", student.model.digest())
            trajectory, run.trajectory = run.trajectory or Trajectory(run.path, resume=False), None
        often = simulation.about_every(WATCH_INTERVAL, watch)

        def next_look(step: int) -> float:
            return min(often.next_step(step), next_multiple(step, KEEP_INTERVAL))

        record(simulation, student.model, trajectory, Observer(next_look, watch, sees_last_step=True))

    def _show_progress(self) -> None:
        all_steps = sum(run.options.steps for run in self._runs)
        self.fraction = sum(run.step for run in self._runs) / max(1, all_steps)
        self.simulated_fs = sum(run.origin.time_fs for run in self._runs if run.origin)
        self.setting.show_progress()
