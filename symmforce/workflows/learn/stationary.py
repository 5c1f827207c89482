"""Tasks that look for a stationary point, which the teacher then confirms: a minimum, and a saddle."""

import warnings
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from ase import Atoms, units
from ase.geometry import find_mic
from ase.mep import NEB
from ase.mep.neb import idpp_interpolate
from ase.optimize import FIRE

from symmforce.data.formats.writing import write_structures
from symmforce.dynamics.relaxation import Minimum, minimize
from symmforce.dynamics.start import as_ase_atoms, free_directions
from symmforce.dynamics.trajectory import with_results
from symmforce.errors import DataWarning, InputError
from symmforce.inference.guard import UNGUARDED
from symmforce.interfaces.calculator import SymmForceCalculator
from symmforce.model.outputs import Outputs
from symmforce.model.strain import as_voigt
from symmforce.options.relaxation import RelaxOptions
from symmforce.workflows.learn.task import (
    SEED,
    TEST,
    UNCERTAIN,
    Attempt,
    Setting,
    Task,
    TaskResult,
    latest_error,
)
from symmforce.workflows.structures import label_of, request, shaken

TOLERANCE = 0.05  # eV/Å, the default
TRUSTED_MOVE, TRUSTED_STRAIN = 0.4, 0.05  # from a label to the next; the first in Å
ENERGY_LENGTH = 0.2  # Å. On a path, an error in the energy counts as a force that acts over this.
BAND_STEPS, BAND_MOVE = 400, 0.1  # of the band's optimiser, and the longest move in one, in Å
# The optimiser stops if an atom has moved from its first place by more than this distance in Å, and than the
# hop.
BAND_REACH = 1.5
CLEARLY_SHORTER = 0.1  # Å


class StationaryTask(Task):
    energy_weight = 300.0  # A few meV in the whole structure count here.

    def tolerance(self, labels: Sequence[Atoms]) -> float:
        return self.setting.learning.tolerance or TOLERANCE

    def error(self, label: Atoms, outputs: Outputs[np.ndarray]) -> float:
        """That of the worst atom that is free, since a few atoms decide such a point."""
        free = free_directions(self.setting.starts[label.info["learn_start"]])
        return float(np.linalg.norm((outputs.forces - label.arrays["forces"]) * free, axis=1).max())


class Relaxation(StationaryTask):
    """Each attempt goes from the start's lowest label to the model's minimum, or as far as it is trusted."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        dynamics = setting.dynamics[0]
        self._settings = RelaxOptions(setting.learning.fmax, dynamics.cell, dynamics.pressure)
        self.needs_stress = bool(self._settings.freedom) and any(atoms.pbc.any() for atoms in setting.starts)

    def seeds(self) -> list[Atoms]:
        rng, is_strained = self.setting.rng, self._settings.freedom == "full"
        return [
            request(seed, SEED, index)
            for index, atoms in enumerate(self.setting.starts)
            for seed in (atoms, shaken(atoms, 0.3, is_strained, rng), shaken(atoms, 0.6, is_strained, rng))
        ]

    def error(self, label: Atoms, outputs: Outputs[np.ndarray]) -> float:
        error = super().error(label, outputs)
        if self._settings.freedom and "stress" in label.info:
            stress = np.asarray(label.info["stress"])
            given = (stress if stress.size == 6 else as_voigt(stress.reshape(3, 3))) * label.cell.volume
            error = max(error, float(abs(outputs.strain_gradients.sum(0) - given).max()) / len(label))
        return error

    def attempt(self, labels: Sequence[Atoms], labels_left: int) -> Attempt:
        tolerance, requests, is_final_test = self.tolerance(labels), [], True
        origins = self._origins(labels)
        for index, (origin, minimum) in enumerate(zip(origins, self._minima(origins), strict=True)):
            if any(_is_confirmed(label, index, tolerance) for label in labels):
                continue
            share, atoms = _trusted_share(origin, minimum.atoms), origin.copy()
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

    def finish(self, labels: Sequence[Atoms]) -> TaskResult:
        """A confirmed minimum is written with the teacher's results, and any other with the model's."""
        frames, model = [], self.setting.student.model
        for index, minimum in enumerate(self._minima(self._origins(labels))):
            confirmed = [label for label in labels if _is_confirmed(label, index, self.tolerance(labels))]
            frames.append(
                confirmed[-1].copy() if confirmed else with_results(minimum.atoms, minimum.outputs, model)
            )
            frames[-1].info |= {"converged": bool(confirmed), "relax_steps": minimum.steps}
            if "move_mask" in minimum.atoms.arrays:
                frames[-1].arrays["move_mask"] = minimum.atoms.arrays["move_mask"]
        write_structures(path := self.setting.file("relaxed.xyz"), frames)
        return TaskResult([path])

    def _origins(self, labels: Sequence[Atoms]) -> list[Atoms]:
        pressure, origins = (self._settings.pressure or 0) * units.GPa, []
        for index, start in enumerate(self.setting.starts):
            origins.append(start.copy())
            if own := [label for label in labels if label.info.get("learn_start") == index]:
                lowest = min(own, key=lambda label: label.info["energy"] + pressure * label.cell.volume)
                origins[-1].positions, origins[-1].cell = lowest.positions, lowest.cell
        return origins

    def _minima(self, origins: list[Atoms]) -> list[Minimum]:
        located = [("the start", atoms) for atoms in origins]
        return minimize(self.setting.student.evaluator, located, self._settings, self._settings.pressure or 0)


def _is_confirmed(label: Atoms, start: int, tolerance: float) -> bool:
    info = label.info
    return (info.get("learn_start"), info.get("learn_reason")) == (start, TEST) and info.get(
        "learn_error", np.inf
    ) < tolerance


def _trusted_share(origin: Atoms, target: Atoms) -> float:
    deformation = np.linalg.solve(origin.cell.complete(), target.cell.complete())
    move = np.linalg.norm(target.positions - origin.positions @ deformation, axis=1).max()
    return 1 / max(1, move / TRUSTED_MOVE, abs(deformation - np.eye(3)).max() / TRUSTED_STRAIN)


class Band(StationaryTask):
    """ASE's climbing-image NEB between fixed ends. Each attempt starts from the first path again."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        starts = setting.starts
        if len(starts) < 2:
            raise InputError("the task neb needs the path's two ends, or all of its images")
        for atoms in starts[1:]:
            if not np.array_equal(atoms.numbers, starts[0].numbers) or not np.allclose(
                atoms.cell, starts[0].cell
            ):
                raise InputError(
                    "the images of a path must have the same cell, and the same atoms in one order"
                )
        self._path = [as_ase_atoms(atoms.copy()) for atoms in starts]
        self._hop = 0.0
        for before, after in pairwise(self._path):  # An atom goes round the cell only if that is shorter.
            moves = after.positions - before.positions
            shortest, lengths = find_mic(moves, before.cell, before.pbc)
            is_wrapped = lengths < np.linalg.norm(moves, axis=1) - CLEARLY_SHORTER
            after.positions[is_wrapped] = before.positions[is_wrapped] + shortest[is_wrapped]
            self._hop += lengths.max()
        if len(starts) == 2:
            self._path[1:1] = [self._path[0].copy() for _ in range(setting.learning.images)]
            band = NEB(self._path, method="improvedtangent")
            band.interpolate(apply_constraint=False)
            if any(map(setting.is_unphysical, self._path)):
                idpp_interpolate(band, traj=None, log=None, mic=True)
        if self._hop < 1e-3:
            raise InputError("the two ends of the path are the same")

    def seeds(self) -> list[Atoms]:
        start, rng = self.setting.starts[0], self.setting.rng
        inner = [self._path[len(self._path) * k // 4] for k in (1, 2)]
        moved = [shaken(Atoms(start, positions=atoms.positions), 0.2, False, rng) for atoms in inner]
        return [*self._ends(), *(request(atoms, SEED) for atoms in moved)]

    def error(self, label: Atoms, outputs: Outputs[np.ndarray]) -> float:
        return max(super().error(label, outputs), abs(outputs.energy - label.info["energy"]) / ENERGY_LENGTH)

    def attempt(self, labels: Sequence[Atoms], labels_left: int) -> Attempt:
        """It asks for the highest image and, once that is good, for the most uncertain of the others too."""
        if ends := [end for end in self._ends() if not label_of(end, labels)]:
            return Attempt(ends[:labels_left], is_final_test=False)
        images, has_converged = self._optimized()
        inner = [atoms for atoms in images[1:-1] if not self.setting.is_unphysical(atoms)]
        if not inner:
            raise InputError("every image of the path has atoms that overlap; give images that avoid that")
        outputs = self.setting.student.predict(inner)
        top = int(np.argmax([each.energy for each in outputs]))
        doubts = [-1 if k == top else np.asarray(each.uncertainty).max() for k, each in enumerate(outputs)]
        is_near = latest_error(labels, np.inf) < 3 * self.tolerance(labels)
        is_final_test = has_converged and is_near
        chosen = dict.fromkeys([top, int(np.argmax(doubts))] if is_final_test or not has_converged else [top])
        requests = [request(inner[k], TEST if has_converged and k == top else UNCERTAIN) for k in chosen]
        self.fraction = float(has_converged)
        return Attempt(requests[:labels_left], is_final_test and len(requests) <= labels_left)

    def finish(self, labels: Sequence[Atoms]) -> TaskResult:
        images, has_converged = self._optimized()
        outputs = self.setting.student.predict(images)
        frames = [
            with_results(atoms, each, self.setting.student.model)
            for atoms, each in zip(images, outputs, strict=True)
        ]
        for atoms in frames:
            atoms.info |= {"converged": has_converged, "relax_steps": self._steps}
        write_structures(path := self.setting.file("neb.xyz"), frames)
        free = free_directions(self.setting.starts[0])
        for name, end in zip(("first", "last"), self._ends(), strict=True):
            label = label_of(end, labels)
            if (
                label
                and (force := np.linalg.norm(label.arrays["forces"] * free, axis=1).max()) > 2 * TOLERANCE
            ):
                message = f"the path's {name} image has a force of {force:.2g} eV/Å; relax it first"
                warnings.warn(message, DataWarning, stacklevel=2)
        return TaskResult([path], barrier=max(each.energy for each in outputs) - outputs[0].energy)

    def _ends(self) -> list[Atoms]:
        return [request(self._path[k], SEED) for k in (0, -1)]

    def _optimized(self) -> tuple[list[Atoms], bool]:
        setting, images = self.setting, [atoms.copy() for atoms in self._path]
        calculator = SymmForceCalculator(
            setting.student.model, **setting.student.compute.options(), max_uncertainty=UNGUARDED
        )
        for atoms in images:
            atoms.calc = calculator
        band = NEB(images, climb=True, method="improvedtangent", allow_shared_calculator=True)
        optimizer = FIRE(band, logfile=None, maxstep=BAND_MOVE)
        first, has_converged = band.get_positions(), False
        for has_converged in optimizer.irun(setting.learning.fmax, BAND_STEPS):  # noqa: B007
            if np.linalg.norm(band.get_positions() - first, axis=1).max() > max(BAND_REACH, self._hop):
                break
        self._steps = optimizer.nsteps
        return [atoms.copy() for atoms in images], bool(has_converged)
