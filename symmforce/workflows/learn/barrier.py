"""The task `neb`: a path, its saddle, and the curvatures that its rate needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase import Atoms

from symmforce.data.formats.writing import write_structures
from symmforce.dynamics.modes import refine
from symmforce.dynamics.relaxation import minimize
from symmforce.dynamics.start import free_directions
from symmforce.errors import InputError, SimulationError
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty, limit_of_data
from symmforce.model.outputs import Outputs
from symmforce.options.relaxation import BarrierOptions, RelaxOptions
from symmforce.results import Check
from symmforce.runs.journal import Journal
from symmforce.teachers.query import Query, request
from symmforce.workflows.barrier.ends import Ends, length_of
from symmforce.workflows.barrier.path import interpolated
from symmforce.workflows.barrier.rates import ORDERS, nearest_atoms
from symmforce.workflows.barrier.routes import Route, has_maximum, routes_of
from symmforce.workflows.barrier.run import STRAYED, VIBRATING_ATOMS, find_barrier
from symmforce.workflows.learn.stationary import TOLERANCE, StationaryTask, trusted_share
from symmforce.workflows.learn.task import SEED, TEST, UNCERTAIN, Attempt, Setting, TaskResult
from symmforce.workflows.structures import moved_to, shaken

ENERGY_LENGTH = 0.2  # Å. On a path, an error in the energy counts as a force that acts over this.
BAND_REACH = 1.5  # Å. The band stops once an atom has moved farther than this and than the path is long.
# A probe is a thermal move from a stationary point. At the default tolerance, its forces must be right to a
# share. That share grows with the probes once they outnumber the degrees of freedom, since a floppy molecule
# would take hundreds more, and they would change its rate by less than its own model error.
PROBE_TEMPERATURE = 100.0  # K
PROBE_ERROR = 0.02
LOOSEST_PROBE_ERROR = 0.08
NEARLY = 2.0  # With probes within this many times the tolerance, the next may pass.
NEARLY_CONFIRMED = 3.0  # The final test begins once the saddle is within this many times the tolerance.
MAX_FRUITLESS = 6  # A path that passes this many tests in a row and has no stationary points never will.


class Barrier(StationaryTask):
    """Each attempt that relaxes a band starts from the first path again."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        if len(setting.starts) < 2:
            raise InputError("the task neb needs the path's two ends, or all of its images")
        self._ends = Ends(setting.starts)
        self._given = list(self._ends.images)
        self._options = BarrierOptions(
            setting.dynamics[0].temperature or BarrierOptions.temperature, setting.learning.images
        )
        self._probe_error = PROBE_ERROR
        self._fruitless = 0
        self.needs_long_fits = setting.is_queued
        self._points: list[Atoms] = []  # the ends and the saddle, once the teacher has nearly confirmed that

    def seeds(self) -> list[Query]:
        path = interpolated(self._given, self._options.images)
        inner = [shaken(path[len(path) * k // 4], 0.2, False, self.setting.rng) for k in (1, 2)]
        return [
            *(_end(path[index], SEED, index) for index in (0, -1)),
            *(request(atoms, SEED) for atoms in inner),
        ]

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        if not label.probe:
            return max(super().error(label, outputs), abs(outputs.energy - label.energy) / ENERGY_LENGTH)
        free, forces = free_directions(self._given[0]), label.forces
        share = np.linalg.norm((outputs.forces - forces)[free]) / np.linalg.norm(forces[free])
        return float(TOLERANCE * share / self._probe_error)

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        """Ask for the ends until they are relaxed, then for the highest image, and last for probes."""
        setting, evaluator, tolerance = self.setting, self.setting.student.evaluator, self.tolerance(labels)
        path, requests = self._path(labels)
        self.lacking = "relaxing the ends" if requests else "finding the path"
        if requests:
            return Attempt(requests[:labels_left], is_final_test=False)
        if requests := self._further_probes(labels):
            self.lacking = "the curvatures that the rate rests on"
            return Attempt(requests[:labels_left], is_final_test=False)
        fmax = max(setting.learning.fmax, tolerance / 2)
        routes = routes_of(evaluator, self._ends, path[0], path[-1], self._options.images, fmax, BAND_REACH)
        band = min(routes, key=_lowest_possible)
        if not has_maximum(band.energies) and (requests := self._ways_out(band, tolerance)):
            return Attempt(requests[:labels_left], is_final_test=False)
        return self._attempt_on(band, labels, labels_left)

    def _further_probes(self, labels: Sequence[Query]) -> list[Query]:
        """Return new probes at the known stationary points, while the last ones are far from passing."""
        errors = [label.error for label in labels if label.probe]
        spent = len(errors) / free_directions(self._given[0]).sum()
        self._probe_error = float(np.clip(spent * PROBE_ERROR, PROBE_ERROR, LOOSEST_PROBE_ERROR))
        last_error = max(errors[-len(ORDERS) :], default=np.inf)
        if not self._points or last_error <= NEARLY * self.tolerance(labels):
            return []
        return [each for each in self._final_test(self._points) if each.probe]

    def _attempt_on(self, band: Route, labels: Sequence[Query], labels_left: int) -> Attempt:
        """Ask for the highest image until the teacher nearly confirms it, and then for the final test."""
        setting, tolerance = self.setting, self.tolerance(labels)
        inner = [atoms for atoms in band.images[1:-1] if not setting.is_unphysical(atoms)]
        if not inner:
            raise InputError("every image of the path has atoms that overlap; give images that avoid that")
        outputs = setting.student.predict(inner)
        top = int(np.argmax([each.energy for each in outputs]))
        # A long path may go on settling far from its saddle, which is then the one that was found before.
        has_arrived = band.converged or (bool(self._points) and _is_near(inner[top], self._points[1]))
        self.fraction = (1 + has_arrived) / 2
        tests = _tests_of_the_saddle(labels)
        last_error = tests[-1].error if tests else np.inf
        is_near = has_arrived and (setting.is_queued or last_error < NEARLY_CONFIRMED * tolerance)
        is_known = band.uncertainty <= (limit_of_data(setting.student.model) or np.inf)
        if is_near and is_known:
            points = [band.images[0], inner[top], band.images[-1]]
            if requests := self._final_test(points):
                self.needs_long_fits = True
                self._points = points
                self._fruitless = 0
                return Attempt(requests[:labels_left], is_final_test=len(requests) <= labels_left)
            if last_error < tolerance:
                self._fruitless += 1
        if self._fruitless >= MAX_FRUITLESS:
            raise SimulationError(
                "the model agrees with the teacher along the path, but an end or the highest image slides "
                "far away once its symmetry is broken; rattle and relax both ends, or give an image near the "
                "saddle"
            )
        requests = [request(inner[top], TEST if has_arrived else UNCERTAIN)]
        others = [index for index in range(len(inner)) if index != top]
        if others and (is_near or not has_arrived):
            least_known = max(others, key=lambda index: largest_uncertainty(outputs[index]))
            requests.append(request(inner[least_known], UNCERTAIN))
        return Attempt(requests[:labels_left], is_final_test=False)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        from symmforce.workflows.barrier.page import sections  # It brings matplotlib.

        self._ends.images = self._path(labels)[0]
        model = self.setting.student.model
        found, images = find_barrier(model, self._precise(), self._ends, self._options, Journal())
        found = replace(found, checks=self._checks(labels))
        for atoms in images:
            atoms.info["converged"] = found.converged
        write_structures(file := self.setting.file("neb.xyz"), images)
        page = self.setting.write_page("barrier", sections(found, images))
        return TaskResult([file, page], barrier=found.barrier.value, answer=found)

    def _checks(self, labels: Sequence[Query]) -> dict[str, Check]:
        """Compare the energies at the last labels of the saddle and the ends, and the probes' forces."""
        evaluator, tolerance = self._precise(), self.tolerance(labels)
        saddles = _tests_of_the_saddle(labels)
        ends = [[label for label in labels if label.end == index] for index in (0, -1)]
        if not saddles or not all(ends):
            return {"barrier": Check.lacking()}
        points = (
            min(ends[0], key=lambda label: label.energy),
            saddles[-1],
            min(ends[1], key=lambda label: label.energy),
        )
        first, saddle, last = (1000 * (label.energy - evaluator.of(label).energy) for label in points)
        misses = {
            "barrier": saddle - first,
            "reverse_barrier": saddle - last,
            "reaction_energy": last - first,
        }
        limit = 2000 * ENERGY_LENGTH * tolerance
        checks = {
            name: Check.of(miss, limit, "meV", "the saddle and the ends") for name, miss in misses.items()
        }
        if probes := [label.error for label in labels if label.probe][-len(ORDERS) :]:
            percent = 100 * self._probe_error / TOLERANCE
            curvatures = Check.of(
                percent * max(probes), percent * tolerance, "%", "the forces of small moves"
            )
            checks |= dict.fromkeys(("prefactor", "reverse_prefactor", "imaginary_frequency"), curvatures)
        return checks

    def _precise(self) -> Evaluator:
        return Evaluator(self.setting.student.model, self.setting.student.compute.precise())

    def _path(self, labels: Sequence[Query]) -> tuple[list[Atoms], list[Query]]:
        """Return the path with each end at its lowest label, and the requests that the ends still need."""
        path = list(self._given)
        requests = []
        free = free_directions(self._given[0])
        for index in (0, -1):
            if not (own := [label for label in labels if label.end == index]):
                requests.append(_end(path[index], SEED, index))
                continue
            lowest = min(own, key=lambda label: label.energy)
            path[index] = end = moved_to(path[index], lowest.positions)
            if np.linalg.norm(lowest.forces * free, axis=1).max() > self.tolerance(labels):
                (minimum,) = minimize(self.setting.student.evaluator, [("an end", end)], RelaxOptions())
                move = trusted_share(end, minimum.atoms) * (minimum.atoms.positions - end.positions)
                requests.append(_end(moved_to(end, end.positions + move), UNCERTAIN, index))
        return path, requests

    def _ways_out(self, route: Route, tolerance: float) -> list[Query]:
        """Return the least known structure between each end and its next image, where a barrier may hide."""
        requests = []
        for end, beside in (route.images[:2], route.images[:-3:-1]):
            line = [moved_to(end, each) for each in np.linspace(end.positions, beside.positions, 6)[1:-1]]
            doubts = [largest_uncertainty(each) for each in self.setting.student.predict(line)]
            if max(doubts) > tolerance and not self.setting.is_unphysical(line[np.argmax(doubts)]):
                requests.append(request(line[np.argmax(doubts)], UNCERTAIN))
        return requests

    def _final_test(self, structures: list[Atoms]) -> list[Query]:
        """Return the saddle and a probe at each stationary point, or nothing if the model has none."""
        evaluator = self._precise()
        active = nearest_atoms(structures, VIBRATING_ATOMS)
        requests = []
        for atoms, order in zip(structures, ORDERS, strict=True):
            point = refine(evaluator, atoms, order, self._options.point_precision, active)
            probe = moved_to(
                atoms, point.atoms.positions + point.modes.thermal_move(PROBE_TEMPERATURE, self.setting.rng)
            )
            if not _is_near(atoms, point.atoms) or self.setting.is_unphysical(probe):
                return []
            if order:  # Only the saddle gets a label of its own, since the ends have theirs.
                requests.append(request(point.atoms, TEST))
            requests.append(request(probe, TEST))
            requests[-1].probe = True
        return requests


def _tests_of_the_saddle(labels: Sequence[Query]) -> list[Query]:
    return [label for label in labels if label.reason == TEST and not label.probe]


def _is_near(one: Atoms, other: Atoms) -> bool:
    return length_of([one, other]) <= STRAYED


def _lowest_possible(route: Route) -> float:
    """Return it in eV. A route that the model does not know may be lower than it seems."""
    return route.height - ENERGY_LENGTH * route.uncertainty


def _end(atoms: Atoms, reason: str, index: int) -> Query:
    end = request(atoms, reason)
    end.end = index
    return end
