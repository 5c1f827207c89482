"""The task `melt`: a small cell is heated until it melts, and both phases are run near the melting point."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from ase import Atoms

from symmforce.data.geometry import counts_for
from symmforce.errors import InputError, SimulationError
from symmforce.options.dynamics import GuardOptions
from symmforce.options.melting import MeltOptions
from symmforce.runs.journal import Journal
from symmforce.teachers.cost import Cost
from symmforce.teachers.query import Query, request
from symmforce.workflows.learn.resolution import HOT
from symmforce.workflows.learn.sampling import SEEDS, Interruption, SamplingTask
from symmforce.workflows.learn.task import CORRECTION, HEAVY_ENERGIES, SEED, Attempt, Setting, TaskResult
from symmforce.workflows.melt.correction import TEACHER_ATOMS, TEACHER_FRAMES, Corrector
from symmforce.workflows.melt.phases import SUPERHEATING, Phases
from symmforce.workflows.melt.run import (
    find_melting_point,
    supercell,
    unit_cell,
)
from symmforce.workflows.structures import shaken

STEPS = 1200  # of each phase
SHARES = 0.9, 1.1  # of the likely melting point, at which both phases are run


class Melting(SamplingTask):
    energy_weight = HEAVY_ENERGIES  # A meV for each atom moves the melting point by about 1%.
    lacking = "melting a small cell, and running both phases"
    closing_labels = 2 * TEACHER_FRAMES
    relative_tolerance = 0.1  # The teacher's correction takes away the first order of the errors.
    feels_stress = True
    compares_cells = True

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        if len(setting.starts) > 1:
            raise InputError("the task melt takes one crystal")
        self._cell, dynamics = unit_cell(setting.starts[0], "the start"), setting.dynamics[0]
        precision = setting.precision or MeltOptions.precision
        if "closing_kspacing" in setting.resolution:  # More labels on the coarser mesh would not help.
            self.retries = 0
        self._options = MeltOptions(dynamics.pressure or 0.0, precision, dynamics.seed)

    def seeds(self) -> list[Query]:
        crystal = self._cell.repeat(counts_for(self._cell, TEACHER_ATOMS))
        return [
            request(shaken(crystal, strength, True, self.setting.rng), SEED)
            for strength in np.linspace(0, 1, SEEDS)
        ]

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        if not self._is_through:
            self.start_over()
        return super().attempt(labels, labels_left)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        from symmforce.workflows.melt.page import sections  # It brings matplotlib, which is slow to import.

        student = self.setting.student
        journal = self.setting.journal_of_model("melt", vars(self._options))
        arguments = student.model, self._cell, self._options, GuardOptions(), student.compute, journal
        corrector = Corrector(partial(self._energies, labels), self._seconds_of_a_call(labels))
        found, structures = find_melting_point(*arguments, corrector)
        return TaskResult([self.setting.write_page("melt", sections(found, structures))], answer=found)

    def closing_seconds(self, labels: Sequence[Query]) -> float:
        return self.closing_labels * self._seconds_of_a_call(labels)

    def _default_tolerance(self, labels: Sequence[Query]) -> float:
        """No model can learn the noise that a coarse mesh puts into the forces."""
        noise = HOT.force if "closing_kspacing" in self.setting.resolution else 0.0
        return math.hypot(super()._default_tolerance(labels), noise)

    def _seconds_of_a_call(self, labels: Sequence[Query]) -> float:
        """Only the seeds count, so that a resumed run takes the same cell."""
        resolution = self.setting.resolution
        query = request(self._cell.repeat(counts_for(self._cell, TEACHER_ATOMS)), CORRECTION)
        query.kspacing = resolution.get("closing_kspacing")
        query.is_averaged = True
        seeds = [label for label in labels if label.reason == SEED]
        return Cost.of(seeds).seconds([query], resolution.get("kspacing"))

    def _energies(self, labels: Sequence[Query], frames: Sequence[Atoms]) -> list[float]:
        if kspacing := self.setting.resolution.get("closing_kspacing"):  # These would not fit the labels.
            queries = [request(atoms, CORRECTION) for atoms in frames]
            for query in queries:
                query.kspacing = kspacing
                query.is_averaged = True
            return [each.energy for each in self.setting.check(queries)]
        return self._correcting_energies(labels, frames)

    def _run(self) -> bool:
        student, watch = self.setting.student, self._collector
        crystal = supercell(student.evaluator, self._cell, self._options.pressure, TEACHER_ATOMS)
        if self.setting.is_unphysical(crystal):
            crystal = self._cell.repeat(counts_for(self._cell, TEACHER_ATOMS))
        options = replace(self._options, seed=int(self.setting.rng.integers(2**62)))
        try:
            with suppress(Interruption):
                phases = Phases(student.model, crystal, options, student.compute, Journal(), watch, watch)
                melt = phases.melt()
                for done, share in enumerate(SHARES, 1):
                    self.fraction = max(self.fraction, done / (1 + len(SHARES)))
                    temperature = share * melt.temperature / SUPERHEATING
                    phases.liquid(melt, temperature, STEPS, student.compute.threads)
                    phases.solid(temperature, STEPS, student.compute.threads)
                self.fraction = 1.0
                return True
        except SimulationError as error:
            self._cause = str(error)
        return False
