"""The task `relax`, and what it shares with `neb`: the teacher confirms a stationary point of the model."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms, units

from symmforce.data.formats.writing import write_structures
from symmforce.dynamics.relaxation import Minimum, minimize
from symmforce.dynamics.start import free_directions
from symmforce.dynamics.trajectory import with_results
from symmforce.model.outputs import Outputs
from symmforce.options.relaxation import RelaxOptions
from symmforce.teachers.query import Query, request
from symmforce.training.pins import virial_miss
from symmforce.workflows.learn.task import (
    HEAVY_ENERGIES,
    SEED,
    TEST,
    UNCERTAIN,
    Attempt,
    Setting,
    Task,
    TaskResult,
)
from symmforce.workflows.structures import shaken

TOLERANCE = 0.05  # eV/Å, the default
# From one label to the next, a structure changes by no more than these.
TRUSTED_MOVE = 0.4  # Å
TRUSTED_STRAIN = 0.05


class StationaryTask(Task):
    energy_weight = HEAVY_ENERGIES

    def tolerance(self, labels: Sequence[Query]) -> float:
        return self.setting.learning.tolerance or TOLERANCE

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        """Return that of the worst atom that is free, since a few atoms decide such a point."""
        free = free_directions(self.setting.starts[label.start])
        return float(np.linalg.norm((outputs.forces - label.forces) * free, axis=1).max())


class Relaxation(StationaryTask):
    """Each attempt goes from the start's lowest label to the model's minimum, or as far as it is trusted."""

    lacking = "reaching the minimum"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        dynamics = setting.dynamics[0]
        self._settings = RelaxOptions(setting.learning.fmax, dynamics.cell, dynamics.pressure)
        self.needs_stress = bool(self._settings.freedom) and any(atoms.pbc.any() for atoms in setting.starts)
        self.feels_stress = self.needs_stress

    def seeds(self) -> list[Query]:
        rng, is_strained = self.setting.rng, self._settings.freedom == "full"
        return [
            request(seed, SEED, index)
            for index, atoms in enumerate(self.setting.starts)
            for seed in (atoms, shaken(atoms, 0.3, is_strained, rng), shaken(atoms, 0.6, is_strained, rng))
        ]

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        error = super().error(label, outputs)
        if self._settings.freedom and "stress" in label.info:
            error = max(error, float(abs(virial_miss(label, outputs)).max()) / len(label))
        return error

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        tolerance, requests, is_final_test = self.tolerance(labels), [], True
        origins = self._origins(labels)
        for index, (origin, minimum) in enumerate(zip(origins, self._minima(origins), strict=True)):
            if any(_is_confirmed(label, index, tolerance) for label in labels):
                continue
            share = trusted_share(origin, minimum.atoms)
            atoms = origin.copy()
            while True:
                atoms.positions = origin.positions + share * (minimum.atoms.positions - origin.positions)
                atoms.cell = origin.cell + share * (minimum.atoms.cell - origin.cell)
                if not self.setting.is_unphysical(atoms):
                    break
                share /= 2
            has_arrived = share == 1 and minimum.converged
            requests.append(request(atoms, TEST if has_arrived else UNCERTAIN, index))
            is_final_test &= has_arrived
        self.fraction = 1 - len(requests) / len(origins)
        return Attempt(requests[:labels_left], is_final_test and len(requests) <= labels_left)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        return self.written(self.relaxed(labels))

    def relaxed(self, labels: Sequence[Query]) -> list[Atoms]:
        """A confirmed minimum has the teacher's results, and any other the model's."""
        frames, model = [], self.setting.student.model
        for index, minimum in enumerate(self._minima(self._origins(labels))):
            confirmed = [label for label in labels if _is_confirmed(label, index, self.tolerance(labels))]
            frames.append(
                confirmed[-1].copy() if confirmed else with_results(minimum.atoms, minimum.outputs, model)
            )
            frames[-1].info |= {"converged": bool(confirmed), "relax_steps": minimum.steps}
            if "move_mask" in minimum.atoms.arrays:
                frames[-1].arrays["move_mask"] = minimum.atoms.arrays["move_mask"]
        return frames

    def written(self, frames: list[Atoms]) -> TaskResult:
        write_structures(path := self.setting.file("relaxed.xyz"), frames)
        return TaskResult([path])

    def _origins(self, labels: Sequence[Query]) -> list[Atoms]:
        pressure, origins = (self._settings.pressure or 0) * units.GPa, []
        for index, start in enumerate(self.setting.starts):
            origins.append(start.copy())
            if own := [label for label in labels if label.start == index]:
                lowest = min(own, key=lambda label: label.energy + pressure * label.cell.volume)
                origins[-1].positions, origins[-1].cell = lowest.positions, lowest.cell
        return origins

    def _minima(self, origins: list[Atoms]) -> list[Minimum]:
        located = [("the start", atoms) for atoms in origins]
        return minimize(self.setting.student.evaluator, located, self._settings, self._settings.pressure or 0)


def _is_confirmed(label: Query, start: int, tolerance: float) -> bool:
    is_its_test = label.start == start and label.reason == TEST
    return is_its_test and label.error < tolerance


def trusted_share(origin: Atoms, target: Atoms) -> float:
    deformation = np.linalg.solve(origin.cell.complete(), target.cell.complete())
    move = np.linalg.norm(target.positions - origin.positions @ deformation, axis=1).max()
    return 1 / max(1, move / TRUSTED_MOVE, abs(deformation - np.eye(3)).max() / TRUSTED_STRAIN)
