"""The task `properties` for a molecule: its shapes are visited, and then the teacher checks the figures."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from ase import Atoms, units

from symmforce.data.formats.writing import write_structures
from symmforce.data.geometry import superposed
from symmforce.dynamics.modes import TERAHERTZ, WAVENUMBERS, Modes, refine
from symmforce.errors import SimulationError
from symmforce.model.outputs import Outputs
from symmforce.options.relaxation import MoleculeOptions
from symmforce.teachers.query import Query, digest_of, request
from symmforce.training.pins import Pin
from symmforce.workflows.learn.checking import ENERGY, SHARE, WAVENUMBER, Checking, Finding
from symmforce.workflows.learn.sampling import SEEDS, Interruption, SamplingTask
from symmforce.workflows.learn.task import HEAVY_ENERGIES, SEED, Attempt, Setting, TaskResult
from symmforce.workflows.learn.widened_errors import with_misses
from symmforce.workflows.properties.conformers import distinct, guesses_for
from symmforce.workflows.properties.molecule import FMAX, PRECISION, conformers_of, molecule_properties
from symmforce.workflows.properties.page import sections
from symmforce.workflows.properties.run import conformer_frames
from symmforce.workflows.properties.thermochemistry import RIGID_EXCESS, whole_turn
from symmforce.workflows.properties.topology import Topology
from symmforce.workflows.structures import moved_to, shaken, with_stretched_hydrogens

SAMPLES = 240  # There are this many around all conformers together.
MAX_GUESSES = 24  # This many shapes are visited.
SAMPLE_TEMPERATURES = 30.0, 400.0  # K
ENERGY_LENGTH = 0.3  # An error in a molecule's whole energy counts as a force that acts over these Å.
# A move along a mode has about these eV, and takes no atom farther than these Å.
MODE_ENERGY = 0.002
LONGEST_MOVE = 0.05
SAME_PLACE = 0.05  # Moves that are built on one shape serve for another within these Å.
FORCE = 0.002  # A pin holds a conformer's forces to these eV/Å, and those of a move to three times that.
# The populations turn on the soft modes of the conformers that compete with the lowest.
MAX_RIVALS = 4
RIVAL_ENERGY = 3.0  # kT above the lowest conformer
SOFT_WAVENUMBER = 400.0  # cm⁻¹
MAX_SOFT_MODES = 8
ROTOR_WAVENUMBER = 30.0  # cm⁻¹. A softer mode is nearly a free turn, whose frequency does not matter.


class Visits(SamplingTask):
    """Its frames come from no dynamics, so each attempt draws them anew."""

    energy_weight = HEAVY_ENERGIES
    lacking = "the molecule's shapes"
    wild = np.inf  # No frames lead up to a new one, so only its own label can teach it.

    def __init__(self, setting: Setting, atoms: Atoms) -> None:
        super().__init__(setting)
        self._atoms = atoms
        self.sequel = self._checks = MoleculeChecks(setting, atoms)
        self._guesses = self._checks.guesses[:MAX_GUESSES]
        rivals = min(MAX_RIVALS, len(self._guesses) - 1)
        self.closing_labels = 3 * len(atoms) + 2 * len(self._guesses) + rivals * MAX_SOFT_MODES

    def seeds(self) -> list[Query]:
        rng, guesses = self.setting.rng, self._guesses
        count = max(SEEDS, len(guesses))
        frames = [
            self._atoms,
            *(shaken(guesses[k % len(guesses)], rng.random() / 2, False, rng) for k in range(count)),
        ]
        frames += with_stretched_hydrogens(self._atoms) if self.setting.student.has_charges else []
        return [request(atoms, SEED) for atoms in frames]

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        return max(super().error(label, outputs), abs(outputs.energy - label.energy) / ENERGY_LENGTH)

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        self.start_over()
        return super().attempt(labels, labels_left)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        return self._checks.finish(labels)

    def _run(self) -> bool:
        with suppress(Interruption):
            for count, atoms in enumerate(self._frames(), 1):
                self._see(atoms, np.asarray(self.setting.student.evaluator.of(atoms).uncertainty), 0)
                # The frames beside the samples are few, and their number is not known in advance.
                self.fraction = max(self.fraction, min(count / SAMPLES, 0.95))
            self.fraction = 1.0
            return True
        return False

    def _frames(self) -> Iterator[Atoms]:
        """Frames that need no model come first, so a model knows something before it relaxes the others."""
        bench, rng = self._checks.new_bench(), self.setting.rng
        yield from self._guesses
        minima = [each.atoms for each in bench.relax("conformers", self._guesses, fmax=FMAX)]
        minima = [minima[index] for index in distinct(minima)]
        yield from minima
        for torsion in (each for each in self._checks.topology.torsions if not each.is_rigid):
            # The model must know whether a group turns freely, as far as it takes the turn to be easy.
            highest = (
                bench.evaluator.of(minima[0]).energy + RIGID_EXCESS * units.kB * self._checks.temperature
            )
            for atoms in whole_turn(minima[0], torsion)[1::2]:
                if bench.evaluator.of(atoms).energy > highest:
                    break
                yield atoms
        for atoms in minima:
            modes = Modes.of(bench.evaluator, atoms)
            for temperature in rng.uniform(*SAMPLE_TEMPERATURES, SAMPLES // len(minima)):
                yield moved_to(atoms, atoms.positions + modes.thermal_move(temperature, rng))


class MoleculeChecks(Checking):
    """Each conformer gets a call, the lowest one more for each mode, and its rivals for each soft mode."""

    needs_long_fits = True

    def __init__(self, setting: Setting, atoms: Atoms) -> None:
        super().__init__(setting)
        self._atoms = atoms
        self.temperature = setting.dynamics[0].temperature or MoleculeOptions.temperature
        self.topology = Topology(atoms)
        self.guesses = guesses_for(self.topology)

    def seeds(self) -> list[Query]:
        return []

    def review(self) -> Iterator[Finding]:
        try:
            minima = [point.atoms for point in conformers_of(self.bench, self.topology, self.guesses)]
        except SimulationError:
            yield Finding("conformers", ["energy", "frequencies"])
            return
        yield (conformers := self._conformers(minima))
        if conformers.requests and not self.setting.is_queued:
            yield Finding("modes", ["frequencies", "zero_point_energy"])
        elif len(self._atoms) > 1:
            yield self._modes(minima[0])
            for rank, rival in enumerate(self._rivals(minima), 2):
                yield self._soft_modes(f"soft modes of conformer {rank}", rival)

    def pin(self, label: Query) -> Pin:
        figure, part, base = label.subject.split("/")
        if figure == "conformers":
            return Pin(label, FORCE, energy=ENERGY / 5)
        if part == "center" or not (center := self.latest.get(f"{figure}/center/{base}")):
            return Pin(label, FORCE / 10)
        return Pin(
            label, 3 * FORCE, energy=SHARE / 5 * 2 * MODE_ENERGY, direction=label.positions - center.positions
        )

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        found = self.checked(molecule_properties(self.new_bench(), self._atoms, self.temperature), labels)
        if found.model_error and (widened := with_misses(found)):
            frequencies = np.array(widened["frequencies"], float)
            found = replace(found, model_error=replace(found.model_error, frequencies=frequencies))
        write_structures(file := self.setting.file("conformers.xyz"), conformer_frames(self._atoms, found))
        page = self.setting.write_page("properties", sections(found, self._atoms))
        return TaskResult([file, page], answer=found)

    def _conformers(self, minima: list[Atoms]) -> Finding:
        """A conformer's label is the last one that the model relaxes to its shape."""
        labels = [label for subject, label in self.latest.items() if subject.startswith("conformers/")][::-1]
        relaxed = [
            refine(self.bench.evaluator, moved_to(self._atoms, label.positions), 0, PRECISION).atoms
            for label in labels
        ]
        finding, misses = Finding("conformers", ["energy", "conformer_energies", "populations"]), []
        for atoms in minima:
            own = (
                label
                for label, shape in zip(labels, relaxed, strict=True)
                if len(distinct([atoms, shape])) == 1
            )
            label = next(own, None)
            miss, unknown = self.energy_miss(label) if label else (0.0, np.inf)
            if self.within(unknown, ENERGY / 4, "", "").passed:
                misses.append(abs(miss) + unknown)
            else:
                part = label.subject.split("/")[1] if label else digest_of(atoms)[:9]
                finding.requests.append(self.probe(atoms, "conformers", part, atoms))
        if not finding.requests:
            finding.check = self.within(
                1000 * max(misses), 1000 * ENERGY / 2, "meV", "a call on each conformer"
            )
        return finding

    def _rivals(self, minima: list[Atoms]) -> list[Atoms]:
        """Return the conformers after the lowest that have a fair population."""
        energies = [self.bench.evaluator.of(atoms).energy for atoms in minima[: 1 + MAX_RIVALS]]
        highest = energies[0] + RIVAL_ENERGY * units.kB * self.temperature
        return minima[1 : np.searchsorted(energies, highest)]

    def _modes(self, lowest: Atoms) -> Finding:
        base = self._base_of("modes", lowest)
        probes = self._mode_probes("modes", base)
        finding = Finding("modes", ["frequencies", "zero_point_energy"], self.lacking_of(probes))
        if not finding.requests and (found := self._wavenumbers(base, probes)):
            own, teachers = found
            limits = np.maximum(WAVENUMBER, SHARE * abs(teachers))
            finding.check = self.within_all(own - teachers, limits, "cm⁻¹", "a move along each mode")
        return finding

    def _soft_modes(self, name: str, rival: Atoms) -> Finding:
        """Their check is of the free energy that they give the conformer."""
        base = self._base_of(name, rival)
        # The count is kept, since a mode may cross the limit once the model is pinned.
        key = f"count of the {name}"
        if not (count := self.setting.journal.finished(key)):
            wavenumbers = WAVENUMBERS * Modes.of(self.bench.evaluator, base).frequencies
            count = int(np.clip(np.sum(wavenumbers < SOFT_WAVENUMBER), 1, MAX_SOFT_MODES))
            self.setting.journal.keep(key, count)
        probes = self._mode_probes(name, base)[: 1 + count]
        finding = Finding(name, ["populations"], self.lacking_of(probes))
        if not finding.requests and (found := self._wavenumbers(base, probes)):
            own, teachers = np.maximum(found, ROTOR_WAVENUMBER)[:, :count]
            miss = units.kB * self.temperature * np.log(own / teachers).sum()
            finding.check = self.within(1000 * miss, 1000 * ENERGY, "meV", "moves along the soft modes")
        return finding

    def _base_of(self, name: str, conformer: Atoms) -> Atoms:
        evaluator = self.bench.evaluator

        def is_near(kept: Atoms, _: Atoms) -> bool:
            shape = refine(evaluator, kept, 0, PRECISION).atoms
            moves = superposed(shape.positions, kept.positions) - kept.positions
            gap = evaluator.of(shape).energy - evaluator.of(conformer).energy
            return len(distinct([shape, conformer])) == 1 and gap < ENERGY and abs(moves).max() < SAME_PLACE

        return self.base(name, conformer, is_near)

    def _mode_probes(self, name: str, base: Atoms) -> list[Query]:
        """Return the base, and then a move along each mode from the softest up."""
        modes = Modes.of(self.bench.evaluator, base)
        reach = np.linalg.norm(modes.vectors, axis=2).max(1)
        lengths = np.minimum(np.sqrt(2 * MODE_ENERGY / modes.stiffnesses), LONGEST_MOVE / reach)
        moved = [moved_to(base, base.positions + move) for move in modes.vectors * lengths[:, None, None]]
        probes = [self.probe(atoms, name, k, base) for k, atoms in enumerate(moved)]
        return [self.probe(base, name, "center", base), *probes]

    def _wavenumbers(self, base: Atoms, probes: list[Query]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the model's and the teacher's, or None if they differ in their number of modes.

        The teacher's forces over the model's, along the probed modes, give its Hessian over the model's.
        """
        evaluator = self.bench.evaluator
        modes = Modes.of(evaluator, base)
        center, *labels = (self.latest[probe.subject] for probe in probes)
        at_center, *misses = (label.forces - evaluator.of(label).forces for label in (center, *labels))
        weighted = modes.vectors * base.get_masses()[:, None]
        coordinates = np.tensordot(
            [label.positions - center.positions for label in labels], weighted, ((1, 2), (1, 2))
        )
        along_modes = np.tensordot(np.array(misses) - at_center, modes.vectors, ((1, 2), (1, 2)))
        change = -np.linalg.lstsq(coordinates, along_modes, rcond=None)[0]
        own = refine(evaluator, base, 0, PRECISION)
        there = Modes.of(evaluator, moved_to(base, own.atoms.positions + modes.trusted_step(at_center, 0)))
        overlaps = np.tensordot(there.vectors, weighted, ((1, 2), (1, 2)))
        squares = np.linalg.eigvalsh(np.diag(there.squares) + overlaps @ (change + change.T) @ overlaps.T / 2)
        teachers = WAVENUMBERS * np.sign(squares) * np.sqrt(abs(squares)) / TERAHERTZ
        if len(teachers) != len(own.modes.squares):
            return None
        return WAVENUMBERS * own.modes.frequencies, teachers
