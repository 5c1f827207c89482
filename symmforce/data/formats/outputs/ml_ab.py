"""ML_AB, the training set of VASP's own force fields."""

import re

import numpy as np

from symmforce.data.formats.outputs.scanner import Scanner, on
from symmforce.data.formats.outputs.steps import UNEVEN
from symmforce.data.formats.outputs.vasp import stress_from_kbar
from symmforce.data.formats.species import element_of_label
from symmforce.data.formats.text import parse_reals


class MlAb(Scanner):
    first_line = r"\d\.\d Version"
    last_line = "(?!)"  # There is none. The header says how many configurations follow.

    def reset(self) -> None:
        super().reset()
        self.job.pbc = [True] * 3
        self.remaining = 0
        self.atoms = 0
        self.diagonal: list[float] = []

    def is_whole(self, line: str) -> bool:
        """A number that is cut off has fewer digits than its neighbour, or lacks its exponent."""
        tails = re.findall(r"\.(\d+)(E[-+]\d+)?(?= |$)", line, re.IGNORECASE)
        if len(tails) != 3:
            return False
        (digits, exponent), (last_digits, last_exponent) = tails[1:]
        return len(last_digits) >= len(digits) and len(last_exponent) in (0, len(exponent) or 5)

    @on("The number of configurations")
    def _count(self, line: str) -> None:
        self.remaining = int(self.find(r"\d+$"))

    @on("Configuration num")
    def _configuration(self, line: str) -> None:
        self.end_step()
        self.begin_step()
        self.job.cell = None
        self.diagonal = []
        self.remaining -= 1

    @on("The number of atoms$")
    def _atoms(self, line: str) -> None:
        self.atoms = int(self.find(r"\d+$"))

    @on("Atom types and atom numbers")
    def _elements(self, line: str) -> None:
        self.job.numbers = []
        for row in self.rows(r"[A-Z]\S* \d+$"):
            name, count = row.split()
            self.job.numbers += [element_of_label(name)] * int(count)
        if len(self.job.numbers) != self.atoms:
            self.step.fault = UNEVEN

    @on("Primitive lattice vectors")
    def _cell(self, line: str) -> None:
        self.job.cell = self._vectors(3)

    @on(r"Atomic positions \(ang|Wycoff positions \(Cartesian")
    def _positions(self, line: str) -> None:
        self.step.positions = self._vectors(len(self.job.numbers))

    @on(r"Total energy \(eV")
    def _energy(self, line: str) -> None:
        (self.step.energy,) = parse_reals(self.find("(?!---)"))
        self.step.free_energy = self.step.energy

    @on(r"Forces \(eV")
    def _forces(self, line: str) -> None:
        self.step.forces = self._vectors(len(self.job.numbers))
        self.is_running = self.remaining > 0

    @on("XX YY ZZ")
    def _diagonal(self, line: str) -> None:
        self.begin_step()
        self.diagonal = self._vectors(1)[0].tolist()

    @on("XY YZ ZX")
    def _stress(self, line: str) -> None:
        values = self.diagonal + self._vectors(1)[0].tolist()
        if any(values):  # Scripts that write this format put zeros where they have no stress.
            self.step.stress = stress_from_kbar(values)
        self.end_step()
        self.is_running = self.remaining > 0

    def _vectors(self, count: int) -> np.ndarray:
        """(count, 3) the next rows. Scripts write this format too, so a number may have no decimal point."""
        rows = [self.find("(?!---)"), *(self.next_line() for _ in range(count - 1))]
        return np.asarray_chkfinite([parse_reals(row) for row in rows]).reshape(count, 3)
