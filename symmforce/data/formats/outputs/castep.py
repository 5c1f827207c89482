"""CASTEP's .castep file, which prints each quantity with its unit."""

import re

import numpy as np

from symmforce.data.formats.outputs.scanner import Scanner, on, reals, table
from symmforce.data.formats.outputs.steps import CONSTRAINED, UNCONVERGED, Step
from symmforce.data.formats.species import element_of_label
from symmforce.data.units import printed_unit


class Castep(Scanner):
    first_line = r"\|.* CASTEP version"
    last_line = "(?:Finalisation|Total) time ="

    def reset(self) -> None:
        super().reset()
        self.job.pbc = [True] * 3
        self.fractions: np.ndarray | None = None

    @on("net charge of system :")
    def _charge(self, line: str) -> None:
        self.job.info["charge"] = float(line.split()[-1])

    # An optimisation prints its last geometry again, and often the forces only then. That is no new step.
    @on(r"Real Lattice ?\(")
    def _cell(self, line: str) -> None:
        cell = self.numbers(3, 6)[:, :3] * printed_unit(_in_brackets(line), "length")
        if self.job.cell is None or not np.array_equal(cell, self.job.cell):
            self.end_step()
        self.job.cell = cell
        self._place_atoms()

    @on("x Element Atom Fractional coordinates")
    def _positions(self, line: str) -> None:
        rows = self.rows(r"x \S+ \d+ ")
        fractions = table(rows)
        if self.fractions is None or not np.array_equal(fractions, self.fractions):
            self.end_step()
        self.fractions = fractions
        self.job.numbers = [element_of_label(row.split()[1]) for row in rows]
        self._place_atoms()

    def _place_atoms(self) -> None:
        # Where symmetry fixes the fractional coordinates, only the cell is printed again.
        if self.fractions is not None and self.job.cell is not None and not self.step.has_begun:
            self.step.positions = self.fractions @ self.job.cell

    @on(r"Starting \w+ iteration")
    def _iteration(self, line: str) -> None:
        self.end_step()

    @on("Calculating total energy with cut-off")
    def _trial_cutoff(self, line: str) -> None:
        """The correction for the finite basis tries lower cutoffs first, and the real one last."""
        self.step = Step(positions=self.step.positions)

    @on("SCF loop Energy")
    def _loop(self, line: str) -> None:
        if self.step.energy is not None:
            self.end_step()
        self.begin_step()

    @on(r".{0,12}max\. SCF cycles performed|Current total energy")
    def _unconverged(self, line: str) -> None:
        self._loop(line)
        self.step.fault = UNCONVERGED

    @on("Final energy(?:, E)? =")
    def _energy(self, line: str) -> None:
        self._loop(line)
        self.step.energy = self.step.free_energy = _energy_in(line)

    @on("Dispersion corrected final energy")
    def _energy_with_dispersion(self, line: str) -> None:
        self.step.energy = self.step.free_energy = _energy_in(line)

    @on("(?:Final|Dispersion corrected final) free energy")
    def _free_energy(self, line: str) -> None:
        self.step.free_energy = _energy_in(line)

    @on(r"NB (?:dispersion corrected )?est\. 0K energy")
    def _energy_without_smearing(self, line: str) -> None:
        self.step.energy = _energy_in(line)

    @on(r"\*+ (?:Constrained |Unconstrained )?(?:Symmetrised )?Forces \*")
    def _forces(self, line: str) -> None:
        unit = printed_unit(_in_brackets(self.find(r"\* Cartesian components")), "forces")
        rows = self.rows(r"\* \S+ \d+ ")
        if "Constrained" in line and self.step.forces is not None:
            return
        if any("cons'd" in row for row in rows):
            if self.step.forces is None:
                self.step.remark = CONSTRAINED
            return
        self.step.remark = None
        self.step.forces = table(rows) * unit

    @on(r"\*+ (?:Symmetrised )?Stress Tensor \*")
    def _stress(self, line: str) -> None:
        unit = printed_unit(_in_brackets(self.find(r"\* Cartesian components")), "stress")
        self.step.stress = self.numbers(3) * unit


def _in_brackets(line: str) -> str:
    return re.findall(r"\((.*?)\)", line)[0]


def _energy_in(line: str) -> float:
    value = line.rpartition("=")[2]
    return reals(value, 1)[0] * printed_unit(re.findall(r"[A-Za-z/]+$", value)[0], "energy")
