"""The structures that a crystal's figures rest on: their order, and how closely each must be met."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from ase import Atoms
from ase.build import make_supercell
from ase.geometry import minkowski_reduce

from symmforce.options.relaxation import CrystalOptions
from symmforce.teachers.query import Query, request
from symmforce.training.pins import Pin, virial_of
from symmforce.workflows.learn.checking import ENERGY, Checking, Finding
from symmforce.workflows.learn.crystal.defects import Defects
from symmforce.workflows.learn.crystal.mechanics import Mechanics, is_same_lattice
from symmforce.workflows.learn.crystal.vibrations import Vibrations, pin_of_displacement
from symmforce.workflows.learn.task import SEED, Setting, TaskResult
from symmforce.workflows.learn.widened_errors import with_misses
from symmforce.workflows.properties.crystal import crystal_properties
from symmforce.workflows.properties.page import sections
from symmforce.workflows.properties.symmetry import crystal_symmetry
from symmforce.workflows.structures import shaken

# In the cell of a vacancy and of the phonons, atoms lie at least this many Å from their images.
SUPERCELL = 8.5
SMALL_CELL_ATOMS = 14
# Shaken small cells have these strengths and these factors on their lengths. They give the model its shape.
SHAKEN = (0.0, 1.0), (0.2, 0.98), (0.2, 1.02), (0.4, 1.0), (0.6, 0.99), (0.6, 1.01), (1.0, 1.0)
TRUSTED_STRAIN = 0.03  # From one lattice to the next, no length changes by more.
# A pin holds a primitive cell's forces to these eV/Å, and its virial to these eV for each atom.
FORCE = 1e-3
VIRIAL = 3e-4
SIGNAL = 0.002  # It holds the virial under a pressure to this share.
DEFECT_FORCE = 5e-3  # eV/Å
# A defect that has not relaxed is held to this share of its forces and of its excess energy.
ON_THE_WAY = 0.1


class Crystal(Checking):
    """Primitive cells settle the lattice, and larger cells are built on that."""

    lacking = "settling the lattice"
    compares_cells = True
    feels_stress = True
    is_cold = True

    def __init__(self, setting: Setting, atoms: Atoms) -> None:
        super().__init__(setting)
        self._atoms = atoms
        self._wanted = setting.figures.wanted()
        symmetry = crystal_symmetry(atoms, CrystalOptions.symprec, "the start")
        self._start = symmetry.primitive
        counts = symmetry.supercell_counts(SUPERCELL)
        self._mechanics = Mechanics(self, symmetry)
        self._vibrations = Vibrations(self, symmetry, counts)
        self._defects = Defects(self, symmetry, counts)

    def seeds(self) -> list[Query]:
        base = self.base("lattice", self._start, is_same_lattice)
        seeds = self._mechanics.seeds(base)
        for strength, stretch in SHAKEN:
            atoms = shaken(_any_supercell(base, self.setting.rng), strength, True, self.setting.rng)
            atoms.set_cell(stretch * atoms.cell, scale_atoms=True)
            seeds.append(request(atoms, SEED))
        if self.setting.is_queued:  # A round costs more than these calls do, even if the lattice will change.
            seeds += self._defects.seeds(base, self._wanted)
        for seed in seeds:
            seed.reason = SEED
        return seeds

    def review(self) -> Iterator[Finding]:
        self._vibrations.forget()
        relaxed, has_arrived = self._relaxed()
        base = self.base("lattice", relaxed, is_same_lattice)
        lattice = self._mechanics.lattice(base, has_arrived)
        yield lattice
        is_settled = has_arrived and (not lattice.requests or self.setting.is_queued)
        elastic = self._mechanics.elastic(base)
        yield elastic if "elastic" in self._wanted else Finding("elastic", [], elastic.requests)
        if not is_settled:
            yield Finding("lattice", ["equation_of_state", "phonons", "vacancy_energy", "surfaces"])
            return
        state = self._mechanics.state(relaxed) if "elastic" in self._wanted else None
        if state:
            yield self._mechanics.equation_of_state(base, state)
        if "phonons" in self._wanted:
            yield from self._vibrations.phonons(base, relaxed)
        if "expansion" in self._wanted and state:
            yield self._vibrations.expansion(self._mechanics, state)
        yield from self._defects.review(base, self._wanted)

    def pin(self, label: Query) -> Pin:
        figure = label.subject.partition("/")[0]
        if figure in ("vacancies", "surfaces"):
            reference, above = (
                self._defects.reference_of(label),
                label.energy - self.lowest[label.subject].energy,
            )
            force = DEFECT_FORCE + ON_THE_WAY * abs(label.forces).max() / 2
            return Pin(
                label,
                force,
                energy=ENERGY / 5 + ON_THE_WAY * above if reference else np.inf,
                reference=reference,
            )
        if figure == "perfect":
            return Pin(label, DEFECT_FORCE)
        if figure in ("phonons", "expansion"):
            return pin_of_displacement(label, self.bench.evaluator)
        pressure = abs(virial_of(label)[:3].mean()) / len(label) * (figure == "state")
        return Pin(label, FORCE, VIRIAL + SIGNAL * pressure, ENERGY / 100 if figure == "lattice" else np.inf)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        checks = self.checks(labels)  # That review also finds the phonons' corrections.
        arguments = self._atoms, CrystalOptions(), "the start", self._wanted, self._vibrations.corrected
        found = replace(crystal_properties(self.new_bench(), *arguments), checks=checks)
        found = replace(found, model_error=with_misses(found))
        page = self.setting.write_page("properties", sections(found, self._atoms))
        return TaskResult([page], answer=found)

    def _relaxed(self) -> tuple[Atoms, bool]:
        """Return the model's primitive cell, or else one on the way to it, and which of the two it is."""
        last = self.base("lattice", self._start, lambda *_: True).copy()
        (minimum,) = self.bench.relax("lattice", [self._start], "full")
        deformation = np.linalg.solve(last.cell.array, minimum.atoms.cell.array) - np.eye(3)
        moves = minimum.atoms.positions - last.positions @ (np.eye(3) + deformation)
        share = 1 / max(1, abs(deformation).max() / TRUSTED_STRAIN, abs(moves).max() / (10 * TRUSTED_STRAIN))
        last.positions += share * moves
        last.set_cell(last.cell.array @ (np.eye(3) + share * deformation), scale_atoms=True)
        return (minimum.atoms, True) if share == 1 else (last, False)


def _any_supercell(primitive: Atoms, rng: np.random.Generator) -> Atoms:
    """Draw a small supercell. Each shape holds other wave vectors, so together they show far couplings."""
    copies = math.ceil(SMALL_CELL_ATOMS / len(primitive)) + rng.integers(2)
    matrix = np.eye(3, dtype=int)
    matrix[:, 2] = *rng.integers(copies, size=2), copies
    atoms = make_supercell(primitive, matrix[:, rng.permutation(3)])
    atoms.cell = minkowski_reduce(atoms.cell)[0]
    atoms.cell *= atoms.cell.handedness
    atoms.wrap()
    return atoms
