"""The output of FHI-aims."""

import numpy as np

from symmforce.data.formats.outputs.scanner import Scanner, on, reals, table
from symmforce.data.formats.outputs.steps import CONSTRAINED, UNCONVERGED, Step
from symmforce.data.formats.species import element_of_label


class Aims(Scanner):
    first_line = "Invoking FHI-aims"
    last_line = "Have a nice day"

    def reset(self) -> None:
        super().reset()
        self.has_fixed_atoms = False
        self.is_restarting = False
        self.has_converged = False
        self.free_forces: dict[str, list[float]] = {}  # by atom, before any constraint is applied

    def complete_step(self) -> None:
        if self.step.energy is not None and not self.has_converged:
            self.step.fault = UNCONVERGED

    @on("(?:Charged system requested: )?Charge = ")
    def _charge(self, line: str) -> None:
        self.job.info["charge"] = reals(line.removesuffix("."))[0]

    @on("Found relaxation constraint for atom")
    def _constraint(self, line: str) -> None:
        self.has_fixed_atoms = True

    @on(r"\| Unit cell:")
    def _first_cell(self, line: str) -> None:
        self.job.cell = self.numbers(3)
        self.job.pbc = [True] * 3

    @on(r"\| Atomic structure:")
    def _first_positions(self, line: str) -> None:
        rows = self.rows(r"\| ?\d+: Species ")
        self.job.numbers = [element_of_label(row.partition("Species ")[2]) for row in rows]
        self.step.positions = table(rows)

    @on("Updated atomic structure:")
    def _next_geometry(self, line: str) -> None:
        self.end_step()
        self._geometry(line)

    @on("(?:Final a|A)tomic structure .*used in the preceding time step")
    def _geometry(self, line: str) -> None:
        """Dynamics prints a step's geometry after its results."""
        rows = self.rows("(?:lattice_vector|atom|velocity) ")
        if vectors := [row for row in rows if row.startswith("lattice_vector")]:
            self.job.cell = table(vectors).reshape(3, 3)
        self.step.positions = table([row for row in rows if row.startswith("atom")])

    @on("Begin self-consistency loop")
    def _loop(self, line: str) -> None:
        if self.is_restarting:
            self.step = Step(positions=self.step.positions)
        elif self.step.has_begun:
            self.end_step()
        self.begin_step()
        self.is_restarting = False
        self.has_converged = False
        self.free_forces = {}

    @on("Self-consistency cycle not yet converged - restarting")
    def _restart(self, line: str) -> None:
        """The results that follow are provisional, and the same geometry is then computed again."""
        self.is_restarting = True

    @on("Self-consistency cycle converged")
    def _converged(self, line: str) -> None:
        self.has_converged = True
        self.is_restarting = False

    @on(r".{0,16}SELF-CONSISTENCY CYCLE DID NOT CONVERGE")
    def _unconverged(self, line: str) -> None:
        self.step.fault = UNCONVERGED

    @on(r"\| Total energy uncorrected :")
    def _energy(self, line: str) -> None:
        self.begin_step()
        uncorrected = reals(line, 1)[0]
        corrected = reals(self.find(r"\| Total energy corrected"), 1)[0]
        self.step.free_energy = reals(self.find(r"\| Electronic free energy"), 1)[0]
        # The extrapolation to no smearing is meant for metals, and is wrong for the levels of a molecule.
        self.step.energy = corrected if any(self.job.pbc) else uncorrected

    @on(r"Total forces ?\( ?\d+\) :")
    def _free_force(self, line: str) -> None:
        atom, _, values = line.partition(":")
        self.free_forces[atom] = reals(values, 3)

    @on("Total atomic forces")
    def _forces(self, line: str) -> None:
        self.step.forces = table(self.rows(r"\| ?\d+ "))
        if self.has_fixed_atoms and "constraints" in line:
            if self.free_forces:
                self.step.forces = np.array(list(self.free_forces.values()))
            else:
                self.step.forces = None
                self.step.remark = CONSTRAINED

    @on(r"\| (?:Analytical stress tensor - Symmetrized|Numerical stress tensor) \|")
    def _stress(self, line: str) -> None:
        self.step.stress = self.numbers(3)

    @on(r"\| Total dipole moment \[eAng\]")
    def _dipole(self, line: str) -> None:
        self.step.dipole = np.array(reals(line, 3))
