"""The output of Quantum ESPRESSO's pw.x."""

import math
import re

import numpy as np
from ase.units import create_units

from symmforce.data.formats.outputs.scanner import Scanner, on, reals, table
from symmforce.data.formats.outputs.steps import UNCONVERGED
from symmforce.data.formats.species import element_of_label

_UNITS = create_units("2006")  # ASE reads and writes this program's files with these constants.
_RYDBERG, _BOHR = _UNITS["Ry"], _UNITS["Bohr"]
_PRINTED_ACCURACY = 1e-8  # Ry


class Espresso(Scanner):
    first_line = "Program PWSCF"
    last_line = "JOB DONE"

    def reset(self) -> None:
        super().reset()
        self.job.pbc = [True] * 3
        self.alat = math.nan  # Å
        self.electrons: float | None = None
        self.valences: dict[str, float] = {}  # by the name of the species
        self.elements: dict[str, str] = {}  # what each species' pseudopotential is for
        self.threshold = math.inf
        self.accuracy = 0.0

    def complete_step(self) -> None:
        # With scf_must_converge = .false., the program reports convergence whatever the accuracy is.
        if self.step.energy is not None and self.accuracy > self.threshold + _PRINTED_ACCURACY:
            self.step.fault = UNCONVERGED

    @on(r"celldm\(1\)=")
    def _alat(self, line: str) -> None:
        self.end_step()
        self.alat = reals(line)[0] * _BOHR

    @on("number of electrons =")
    def _electrons(self, line: str) -> None:
        self.electrons = reals(line)[0]

    @on("(?:scf )?convergence threshold =")
    def _threshold(self, line: str) -> None:
        self.threshold = reals(line)[0]

    @on("crystal axes:")
    def _first_cell(self, line: str) -> None:
        self.job.cell = self.numbers(3) * self.alat

    @on("atomic species valence mass")
    def _species(self, line: str) -> None:
        for row in self.rows(r"\S+ \d+\.\d+ \S+ .*\("):
            name, valence, _, pseudopotential = row.split(maxsplit=3)
            self.valences[name] = float(valence)
            self.elements[name] = pseudopotential if re.match("[A-Za-z]", pseudopotential) else name

    @on(r"site n\. atom positions \((?:alat|a_0) units")
    def _first_positions(self, line: str) -> None:
        rows = self.rows(r"\d+ \S+ tau\(")
        self._name_atoms([row.split()[1] for row in rows])
        self.step.positions = table(rows) * self.alat

    def _name_atoms(self, names: list[str]) -> None:
        self.job.numbers = [element_of_label(self.elements.get(name, name)) for name in names]
        if self.electrons is not None and self.valences.keys() >= set(names):
            self.job.info["charge"] = round(sum(self.valences[name] for name in names) - self.electrons, 4)

    @on(r"CELL_PARAMETERS \(")
    def _cell(self, line: str) -> None:
        if self.job.cell is not None:  # Before that, it is a copy of the input.
            self.end_step()
            scale = reals(line)[0] * _BOHR if "=" in line else self._length_unit(line)
            self.job.cell = self.numbers(3) * scale

    @on(r"ATOMIC_POSITIONS \(")
    def _positions(self, line: str) -> None:
        if self.job.cell is not None:
            self.end_step()
            axes = self.job.cell if "crystal" in line else np.eye(3) * self._length_unit(line)
            rows = self.rows(r"[A-Za-z]\S*(?: ?-?\d*\.\d+){3}(?: [01]){0,3}$")
            self._name_atoms([row.split()[0] for row in rows])
            self.step.positions = table([row.partition(" ")[2] for row in rows]) @ axes

    def _length_unit(self, line: str) -> float:
        return 1.0 if "angstrom" in line else _BOHR if "bohr" in line else self.alat

    @on("Self-consistent Calculation")
    def _loop(self, line: str) -> None:
        if self.step.forces is not None:
            self.end_step()
        self.begin_step()

    @on("!!? ?total energy =")
    def _energy(self, line: str) -> None:
        self._loop(line)
        self.step.fault = None
        self.accuracy = 0.0
        self.step.energy = self.step.free_energy = reals(line, 1)[0] * _RYDBERG

    @on("estimated scf accuracy <")
    def _accuracy(self, line: str) -> None:
        self.accuracy = math.inf if "*" in line else reals(line)[0]

    @on("convergence NOT achieved|EXX: now go back")
    def _unconverged(self, line: str) -> None:
        """A hybrid functional prints an energy for each round of exact exchange. Only the last one counts."""
        self.begin_step()
        self.step.fault = UNCONVERGED

    @on("Forces acting on atoms")
    def _forces(self, line: str) -> None:
        # With high verbosity, tables of the separate terms follow under headings of their own.
        self.step.forces = table(self.rows(r"atom \d+ type \d+ force =")) * (_RYDBERG / _BOHR)

    @on(r"total stress \(Ry/bohr")
    def _stress(self, line: str) -> None:
        # The columns in kbar overflow long before these do. Compression is positive.
        rows = [reals(self.next_line())[:3] for _ in range(3)]
        self.step.stress = np.reshape(rows, (3, 3)) * (-_RYDBERG / _BOHR**3)
