"""ORCA's output."""

import re

import numpy as np
from ase.units import Bohr, Hartree

from symmforce.data.formats.outputs.scanner import Scanner, integers, on, reals, table
from symmforce.data.formats.outputs.steps import EXCITED, GHOST_ATOMS, UNCONVERGED
from symmforce.data.formats.species import element_of_label


class Orca(Scanner):
    first_line = r"\* O R C A \*"
    last_line = r"\*+ORCA TERMINATED NORMALLY"

    @on(r"CARTESIAN COORDINATES \(ANGSTROEM\)")
    def _positions(self, line: str) -> None:
        self.end_step()
        rows = self.rows(r"[A-Za-z]\S* [-\d*]")
        # Q is a point charge, a colon marks a ghost atom, and > marks a potential that embeds the others.
        if any(re.match(r"Q |\w+[:>]", row) for row in rows):
            self.step.fault = GHOST_ATOMS
            return
        self.job.numbers = [element_of_label(row) for row in rows]
        self.step.positions = table(rows)

    @on("NO LB ZA FRAG MASS")
    def _nuclear_charges(self, line: str) -> None:
        if any(reals(row)[0] == 0 for row in self.rows(r"\d+ \S+ \d+\.\d")):
            self.step.fault = GHOST_ATOMS

    @on(r"Total Charge Charge \.+ ")
    def _charge(self, line: str) -> None:
        self.job.info["charge"] = integers(line)[0]

    @on(r"Multiplicity Mult \.+ ")
    def _multiplicity(self, line: str) -> None:
        self.job.info["multiplicity"] = integers(line)[0]

    @on("SCF SETTINGS")
    def _loop(self, line: str) -> None:
        self.begin_step()

    @on(r"\* SCF NOT CONVERGED|\*? ?The (?:wavefunction IS NOT YET|Coupled-Cluster iterations have NOT)")
    def _unconverged(self, line: str) -> None:
        self.begin_step()
        self.step.fault = UNCONVERGED

    @on(r"DE\(CIS\) =|(?:[\w-]*EOM-CCSD|ADC\(2\)) RESULTS|ROCIS-EXCITATION SPECTRA")
    def _excited_states(self, line: str) -> None:
        """ORCA adds the first excitation to its final energy, even if only a spectrum was asked for."""
        self.step.fault = EXCITED

    @on("FINAL SINGLE POINT ENERGY")
    def _energy(self, line: str) -> None:
        if self.step.energy is not None and self.step.forces is not None:
            self.end_step()
        self.begin_step()
        if "not fully converged" in line:
            self.step.fault = UNCONVERGED
        self.step.energy = reals(line, 1)[0] * Hartree

    @on(r"CARTESIAN GRADIENT(?: \(NUMERICAL\))?$|The final MP2 gradient|The cartesian numerical gradient")
    def _gradient(self, line: str) -> None:
        self.step.forces = table(self.rows(r"\d+(?: \S+)? ?: ")) * (-Hartree / Bohr)

    @on("Total Dipole Moment :")
    def _dipole(self, line: str) -> None:
        if self.job.info.get("charge") == 0:  # That of an ion refers to an origin that ORCA chooses.
            self.step.dipole = np.array(reals(line, 3)) * Bohr
