"""The task `properties`: the structures that the figures rest on, and others nearby."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from ase import Atoms, units

from symmforce.data.formats.writing import write_structures
from symmforce.data.geometry import counts_for
from symmforce.dynamics.modes import Modes
from symmforce.errors import InputError
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs
from symmforce.options.relaxation import CrystalOptions, MoleculeOptions
from symmforce.teachers.query import Query, request
from symmforce.workflows.learn.sampling import SEEDS, Interruption, SamplingTask
from symmforce.workflows.learn.task import HEAVY_ENERGIES, SEED, Attempt, Setting, TaskResult
from symmforce.workflows.properties import defects
from symmforce.workflows.properties.bench import LOOSE, Workbench
from symmforce.workflows.properties.conformers import distinct, guesses_for
from symmforce.workflows.properties.crystal import crystal_properties
from symmforce.workflows.properties.molecule import FMAX, molecule_properties
from symmforce.workflows.properties.page import sections
from symmforce.workflows.properties.run import conformer_frames, crystal_or_molecule
from symmforce.workflows.properties.symmetry import Symmetry, crystal_symmetry
from symmforce.workflows.properties.thermochemistry import RIGID_EXCESS, whole_turn
from symmforce.workflows.properties.topology import Topology
from symmforce.workflows.structures import moved_to, shaken, with_stretched_hydrogens

SAMPLES = 240  # around all structures together
BULK_ATOMS, DEFECT_WIDTH = 32, 10.0  # of a cell for the teacher, and the Å of one with a vacancy or a surface
STRETCHES = 0.97, 1.025  # of a crystal's lengths, which span its equation of state
MAX_GUESSES = 24  # of a molecule's conformers, that are visited
SAMPLE_TEMPERATURES = 30.0, 400.0  # K, of a molecule's samples
ENERGY_LENGTH = 0.3  # Å. An error in a molecule's whole energy counts as a force that acts over this.


def properties_task(setting: Setting) -> SamplingTask:
    if len(setting.starts) > 1:
        raise InputError("the task properties takes one crystal or molecule")
    atoms = crystal_or_molecule(setting.starts[0], "the start")
    return Crystal(setting, atoms) if atoms.pbc.any() else Molecule(setting, atoms)


class Visits(SamplingTask):
    """Its frames come from no dynamics, so each attempt draws them anew."""

    energy_weight = HEAVY_ENERGIES
    lacking = "the structures that the figures rest on"
    relative_tolerance = 0.02  # Curvatures need more than dynamics does.
    wild = np.inf  # No frames lead up to a new one, so only its own label can teach it.

    def __init__(self, setting: Setting, atoms: Atoms) -> None:
        super().__init__(setting)
        self._atoms = atoms

    @abstractmethod
    def _frames(self) -> Iterator[Atoms]:
        """Those that need no model come first, so a model knows something before it relaxes the others."""

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        self.start_over()
        return super().attempt(labels, labels_left)

    def _run(self) -> bool:
        with suppress(Interruption):
            for count, atoms in enumerate(self._frames(), 1):
                self._see(atoms, np.asarray(self.setting.student.evaluator.of(atoms).uncertainty), 0)
                # The frames beside the samples are few, and their number is not known in advance.
                self.fraction = max(self.fraction, min(count / SAMPLES, 0.95))
            self.fraction = 1.0
            return True
        return False

    def _bench(self) -> Workbench:
        return Workbench(Evaluator(self.setting.student.model, self.setting.student.compute.precise()))


class Crystal(Visits):
    def __init__(self, setting: Setting, atoms: Atoms) -> None:
        super().__init__(setting, atoms)
        self._symmetry = crystal_symmetry(atoms, CrystalOptions.symprec, "the start")

    def seeds(self) -> list[Query]:
        frames = [*self._strained(self._symmetry.primitive, SEEDS), *self._defects(self._symmetry)]
        return [request(shaken(atoms, 0, False, self.setting.rng), SEED) for atoms in frames]

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        found = crystal_properties(self._bench(), self._atoms, CrystalOptions(), "the start")
        page = self.setting.write_page("properties", sections(found, self._atoms))
        return TaskResult([page], answer=found)

    def _frames(self) -> Iterator[Atoms]:
        bench, rng = self._bench(), self.setting.rng
        yield from self._strained(self._symmetry.primitive, SEEDS)
        (relaxed,) = bench.relax("lattice", [self._symmetry.primitive], "full", fmax=LOOSE)
        yield from self._strained(relaxed.atoms, SAMPLES // 2)
        unrelaxed = self._defects(
            crystal_symmetry(relaxed.atoms, CrystalOptions.symprec, "the relaxed crystal")
        )
        yield from (shaken(atoms, 0.5, False, rng) for atoms in unrelaxed)
        minima = [each.atoms for each in bench.relax("defects", unrelaxed, fmax=LOOSE)]
        yield from minima
        yield from (
            shaken(minima[k % len(minima)], rng.random() / 2, False, rng) for k in range(SAMPLES // 2)
        )

    def _strained(self, primitive: Atoms, count: int) -> Iterator[Atoms]:
        rng, supercell = self.setting.rng, primitive.repeat(counts_for(primitive, BULK_ATOMS))
        for stretch in np.linspace(*STRETCHES, count):
            atoms = shaken(supercell, rng.random() / 2, True, rng)
            atoms.set_cell(stretch * atoms.cell, scale_atoms=True)
            yield atoms

    def _defects(self, symmetry: Symmetry) -> list[Atoms]:
        found = defects.with_vacancies(symmetry, DEFECT_WIDTH)
        for plane in symmetry.low_index_planes():
            for slab in defects.slabs(symmetry.conventional, plane, DEFECT_WIDTH):
                slab.center(vacuum=DEFECT_WIDTH / 2 + 1, axis=2)  # Most DFT codes need a periodic cell.
                slab.pbc = True
                found.append(slab)
        return found


class Molecule(Visits):
    def __init__(self, setting: Setting, atoms: Atoms) -> None:
        super().__init__(setting, atoms)
        self._temperature = setting.dynamics[0].temperature or MoleculeOptions.temperature
        self._topology = Topology(atoms)
        self._guesses = guesses_for(self._topology)[:MAX_GUESSES]

    def seeds(self) -> list[Query]:
        frames = [self._atoms, *self._shaken_guesses(max(SEEDS, 2 * len(self._guesses)))]
        frames += with_stretched_hydrogens(self._atoms) if self.setting.student.has_charges else []
        return [request(atoms, SEED) for atoms in frames]

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        return max(super().error(label, outputs), abs(outputs.energy - label.energy) / ENERGY_LENGTH)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        found = molecule_properties(self._bench(), self._atoms, self._temperature)
        write_structures(file := self.setting.file("conformers.xyz"), conformer_frames(self._atoms, found))
        page = self.setting.write_page("properties", sections(found, self._atoms))
        return TaskResult([file, page], answer=found)

    def _shaken_guesses(self, count: int) -> Iterator[Atoms]:
        rng = self.setting.rng
        return (
            shaken(self._guesses[k % len(self._guesses)], rng.random() / 2, False, rng) for k in range(count)
        )

    def _frames(self) -> Iterator[Atoms]:
        bench, rng = self._bench(), self.setting.rng
        yield from self._guesses
        minima = [each.atoms for each in bench.relax("conformers", self._guesses, fmax=FMAX)]
        minima = [minima[index] for index in distinct(minima)]
        yield from minima
        for torsion in (each for each in self._topology.torsions if not each.is_rigid):
            # The model must know whether a group turns freely, as far as it takes the turn to be easy.
            highest = bench.evaluator.of(minima[0]).energy + RIGID_EXCESS * units.kB * self._temperature
            for atoms in whole_turn(minima[0], torsion)[1::2]:
                if bench.evaluator.of(atoms).energy > highest:
                    break
                yield atoms
        for atoms in minima:
            modes = Modes.of(bench.evaluator, atoms)
            for temperature in rng.uniform(*SAMPLE_TEMPERATURES, SAMPLES // len(minima)):
                yield moved_to(atoms, atoms.positions + modes.thermal_move(temperature, rng))
