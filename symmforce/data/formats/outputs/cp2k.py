"""CP2K's log. It holds at most the first geometry, so the later ones come from the files beside it."""

import re

import numpy as np
from ase.cell import Cell
from ase.geometry import cellpar_to_cell
from ase.units import Bohr, Hartree

from symmforce.data.formats.outputs.cp2k_trajectory import Trajectory
from symmforce.data.formats.outputs.scanner import Scanner, on, reals, table
from symmforce.data.formats.outputs.steps import CONSTRAINED, GHOST_ATOMS, NO_CELL, NO_POSITIONS, UNCONVERGED
from symmforce.data.formats.species import element_of_label
from symmforce.data.units import printed_unit

_NO_POSITIONS = f"{NO_POSITIONS} (CP2K gives the first at PRINT_LEVEL MEDIUM, and others in its -pos- file)"
_NO_CELL = f"{NO_CELL} (CP2K gives a changing one in its .cell file)"
_PRINTED_CELL_ERROR = 6e-4  # Å


class Cp2k(Scanner):
    first_line = r"CP2K\| version string"
    last_line = r"[* ]+PROGRAM ENDED AT"

    def reset(self) -> None:
        super().reset()
        self.job.pbc = [True] * 3
        self.project = ""
        self.run_type = "ENERGY"
        self.trajectory: Trajectory | None = None
        self.first_cell: np.ndarray | None = None
        self.is_first_step = True
        self.hartrees = 0.0  # the energy as printed
        self.lengths: np.ndarray | None = None  # of the cell vectors, in dynamics at constant pressure
        self.is_isotropic = True
        self.ensemble = ""
        self.has_ghost_atoms = False

    def complete_step(self) -> None:
        step = self.step
        if step.energy is None:
            return
        self.trajectory = self.trajectory or Trajectory(self.path, self.project)
        if self.ensemble == "REFTRAJ":  # It computes the frames of another file, and not its own input.
            step.positions = None
        structure = self.trajectory.take_structure(self.hartrees)
        self.job.cell = self._cell_from_log()
        if structure is not None:
            self.job.numbers = structure.numbers.tolist()
            if structure.cell.any() and self._agrees_with_log(structure.cell):
                self.job.cell = structure.cell.array
            step.positions = structure.positions
        if step.forces is None:
            step.forces = self.trajectory.forces_at(self.hartrees)
        step.fault = step.fault or self._fault()
        if self._has_fixed_atoms():
            step.forces = None
            step.remark = CONSTRAINED
        self.is_first_step = False
        self.lengths = None

    def _cell_from_log(self) -> np.ndarray | None:
        if self.is_first_step or self.first_cell is None:
            return self.first_cell
        if self.run_type == "CELL_OPT" or not self.is_isotropic:
            return None  # Lengths and angles do not say how the cell has turned.
        if self.lengths is None:
            return None if self.ensemble.startswith(("NP", "MSST")) else self.first_cell
        return self.first_cell * (self.lengths / np.linalg.norm(self.first_cell, axis=1))[:, None]

    def _agrees_with_log(self, cell: Cell) -> bool:
        """A file of cells has no energies to be found by, so it may be another run's."""
        if self.job.cell is not None:
            return bool(abs(cell.array - self.job.cell).max() < 2 * _PRINTED_CELL_ERROR)
        if self.lengths is None:
            return True
        return bool(abs(cell.lengths() - self.lengths).max() < 2 * _PRINTED_CELL_ERROR)

    def _fault(self) -> str | None:
        if self.has_ghost_atoms:
            return GHOST_ATOMS
        if self.step.positions is None:
            return _NO_POSITIONS
        if self.job.cell is None and any(self.job.pbc):
            return _NO_CELL
        return None

    def _has_fixed_atoms(self) -> bool:
        """The log does not say which atoms are fixed, but their forces are exactly zero."""
        if self.step.forces is None or self.run_type.startswith("ENERGY"):
            return False
        feels_force = self.step.forces.any(axis=1)
        return bool(feels_force.any() and not feels_force.all())

    @on(r"GLOBAL\| Project name")
    def _project(self, line: str) -> None:
        self.project = line.split()[-1]

    @on(r"GLOBAL\| Run type")
    def _run_type(self, line: str) -> None:
        self.run_type = line.split()[-1]

    @on(r"MD(?:_PAR)?\| Ensemble [Tt]ype")
    def _ensemble(self, line: str) -> None:
        self.ensemble = line.split()[-1]

    @on(r"DFT\| (?:Charge|Multiplicity) -?\d+$")
    def _electrons(self, line: str) -> None:
        _, name, value = line.split()
        self.job.info[name.lower()] = int(value)

    @on(r"(?:CELL|POISSON)\| Periodicity")
    def _periodicity(self, line: str) -> None:
        self.job.pbc = [axis in line.split()[-1] for axis in "XYZ"]

    @on(r"CELL\| Vector a ")
    def _first_cell(self, line: str) -> None:
        if self.step.has_begun or not self.is_first_step:
            return
        rows = table([line, self.next_line(), self.next_line()], 4) * _unit_in(line, "length")
        self.first_cell = rows[:, :3]
        # The vectors have three decimals, and their lengths and angles often more.
        angles = [reals(row, 1)[0] for row in self.following(r"CELL\| Angle")]
        if len(angles) == 3:
            precise = cellpar_to_cell([*rows[:, 3], *angles])
            if np.abs(precise - self.first_cell).max() < _PRINTED_CELL_ERROR:
                self.first_cell = precise

    @on(r"MD\| Cell lengths \[bohr|CELL LNTHS\[bohr")
    def _cell_lengths(self, line: str) -> None:
        self.lengths = np.array(reals(line, 3)) * Bohr

    @on(r"MD\| Cell angles|CELL ANGLS")
    def _cell_angles(self, line: str) -> None:
        """Only a cell whose shape may change has its angles printed."""
        self.is_isotropic = False

    @on("MODULE QUICKSTEP: ATOMIC COORDINATES IN")
    def _first_positions(self, line: str) -> None:
        if self.step.energy is not None:
            self.end_step()
        rows = self.rows(r"\d+ \d+ [A-Za-z]")
        self.job.numbers = [element_of_label(row.split()[2]) for row in rows]
        positions, valences, _ = np.hsplit(table(rows, 5), [3, 4])
        self.step.positions = positions * printed_unit(line.split()[-1], "length")
        self.has_ghost_atoms = bool(valences.any() and not valences.all())

    @on("SCF WAVEFUNCTION OPTIMIZATION")
    def _loop(self, line: str) -> None:
        if self.step.energy is not None:
            self.end_step()
        self.begin_step()

    @on(r"\*.*SCF run NOT converged|outer SCF loop FAILED")
    def _unconverged(self, line: str) -> None:
        self._loop(line)
        self.step.fault = UNCONVERGED

    @on(r"outer SCF loop converged")
    def _converged(self, line: str) -> None:
        """Inner loops may fail on the way."""
        if self.step.fault == UNCONVERGED and self.step.energy is None:
            self.step.fault = None

    @on(r"ENERGY\| Total FORCE_EVAL")
    def _energy(self, line: str) -> None:
        self._loop(line)
        unit = _unit_in(line.partition("energy")[2], "energy")
        self.hartrees = reals(line, 1)[0] * (unit / Hartree)  # The brackets keep the last digit as it is.
        self.step.energy = self.step.free_energy = self.hartrees * Hartree

    @on("ATOMIC FORCES in")
    def _forces(self, line: str) -> None:
        self.step.forces = table(self.rows(r"\d+ \d+ [A-Za-z]")) * _unit_in(line, "forces")

    @on(r"FORCES\| Atomic forces")
    def _forces_with_norms(self, line: str) -> None:
        self.step.forces = table(self.rows(r"FORCES\| \d+ "), 4)[:, :3] * _unit_in(line, "forces")

    @on(r"(?:NUMERICAL )?STRESS TENSOR \[|STRESS\| (?:Analytical|Numerical) stress tensor \[")
    def _stress(self, line: str) -> None:
        self.step.stress = self.numbers(3) * -_unit_in(line, "stress")  # Compression is positive.


def _unit_in(line: str, quantity: str) -> float:
    return printed_unit(re.findall(r"[\[(](.*?)[\])]", line)[0], quantity)
