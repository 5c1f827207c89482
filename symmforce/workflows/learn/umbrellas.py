"""The task `neb` with `free_energy`: it labels what the umbrella windows visit."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from symmforce.backends.integrator import Motion
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import SimulationError
from symmforce.inference.guard import largest_uncertainty
from symmforce.options.free_energy import WindowOptions
from symmforce.options.relaxation import BarrierOptions
from symmforce.results import Check, Result
from symmforce.runs.journal import Journal
from symmforce.teachers.query import Query, request
from symmforce.workflows.barrier.path import interpolated
from symmforce.workflows.free_energy.reaction import Reaction
from symmforce.workflows.free_energy.run import (
    FIGURES,
    TEACHER_FRAMES,
    Conditions,
    find_free_energy,
    prepared,
)
from symmforce.workflows.free_energy.sampling import sampled
from symmforce.workflows.learn.sampling import Interruption, SamplingTask
from symmforce.workflows.learn.task import HEAVY_ENERGIES, SEED, UNCERTAIN, Attempt, Setting, TaskResult
from symmforce.workflows.structures import shaken

HOTTER = 1.25  # Windows are explored at this many times the temperature, but in a crystal, which may melt.
LOOK_INTERVAL = 100  # steps between looks at the uncertainty, in the answer's runs
STRAY_SHARE = 0.01  # If more of those find a new atom, learning goes on with such frames.
STRAY_LABELS = 6
RETRIES = 5


class Umbrellas(SamplingTask):
    energy_weight = HEAVY_ENERGIES
    lacking = "leading the reaction through its windows"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._reaction = Reaction.of(setting.starts, setting.free_energy)
        self._is_corrected = not self._is_cut(self._reaction.first)  # A cut-out's energy is of no use.
        self.closing_labels = 3 * TEACHER_FRAMES * self._is_corrected
        self._strays: list[Query] = []
        self.feels_stress = setting.dynamics[0].pressure is not None

    def seeds(self) -> list[Query]:
        """The seeds include the middle of a first path, unless that would lead through a solvent."""
        reaction, seeds = self._reaction, super().seeds()
        is_solvated = filled_directions(reaction.first).any() and not reaction.hoppers
        if reaction.last and not is_solvated and self._is_corrected:
            path = interpolated([reaction.first, reaction.last], 3)[1:-1]
            seeds += [request(shaken(atoms, 0.3, False, self.setting.rng), SEED) for atoms in path]
        return seeds

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        if strays := [atoms for atoms in self._strays if not self.setting.is_unphysical(atoms)]:
            self._strays, self._new = [], []
            return Attempt(self._most_useful(strays, labels, min(STRAY_LABELS, labels_left), True), False)
        if not self._is_through:
            self.start_over()
        return super().attempt(labels, labels_left)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        from symmforce.workflows.free_energy.page import sections  # It brings matplotlib.

        model, conditions = self.setting.student.model, self._conditions(self.setting.dynamics[0].seed)
        journal = self.setting.journal_of_model("free-energy", conditions.windows)
        teacher = partial(self._correcting_energies, labels) if self._is_corrected else None
        self._begin_leg(labels)
        self._looks, self._strays = 0, []
        try:
            found, frames = find_free_energy(model, self._reaction, conditions, self._watch, journal, teacher)
        except SimulationError as error:
            if not self._strays:
                raise
            self.retries = RETRIES
            return TaskResult([], answer=Result(notes=[str(error)], checks={FIGURES[0]: Check.lacking()}))
        # A check now misses only by the noise of the correcting calls, which more labels hardly lower.
        self.retries, self._strays = 0, []
        return TaskResult([self.setting.write_page("barrier", sections(found, frames))], answer=found)

    def _watch(self, _: Simulation) -> Observer:
        """The answer's runs are far longer than any before, so a rare frame may well be new."""

        def see(motion: Motion, _: Thermo) -> None:
            self._looks += 1
            if (uncertainty := largest_uncertainty(motion.outputs)) > self._limit:
                self._strays.append(request(motion.atoms, UNCERTAIN))
                is_often = len(self._strays) > STRAY_LABELS + STRAY_SHARE * self._looks
                if is_often or not uncertainty < self.wild * self._limit:
                    raise SimulationError("The windows have left the model's data.")

        return Observer.every(LOOK_INTERVAL, see)

    def _conditions(self, seed: int) -> Conditions:
        setting, dynamics = self.setting, self.setting.dynamics[0]
        temperature = dynamics.temperature or BarrierOptions.temperature
        windows = WindowOptions(dynamics.pressure, seed=seed)
        return Conditions(temperature, setting.precision, windows, setting.student.compute)

    def _run(self) -> bool:
        student = self.setting.student
        conditions = self._conditions(int(self.setting.rng.integers(2**62)))
        if not self._reaction.hoppers:
            conditions = conditions._replace(temperature=HOTTER * conditions.temperature)
        try:
            with suppress(Interruption):
                sampler = prepared(student.model, self._reaction, conditions, self._collector, Journal())
                # The runs draw from one stream of frames, whose order must not vary.
                sampler.runs_at_once = 1
                sampled(sampler, math.inf, 0.0, Journal())  # With no time, it ends once the windows overlap.
                self.fraction = 1.0
                return True
        except SimulationError as error:
            self._cause = str(error)
        return False
