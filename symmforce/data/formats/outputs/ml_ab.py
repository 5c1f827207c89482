"""ML_AB, the training set of VASP's own force fields."""

import re

from symmforce.data.formats.outputs.scanner import Scanner, on, reals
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
        self.diagonal: list[float] = []

    def is_whole(self, line: str) -> bool:
        """A number that is cut off has fewer digits than its neighbour, or lacks its exponent."""
        tails = re.findall(r"\.(\d+)(E[-+]\d+)?(?= |$)", line)
        return len(tails) == 3 and len(tails[2][0]) >= len(tails[1][0]) and len(tails[2][1]) in (0, 5)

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

    @on("Atom types and atom numbers")
    def _elements(self, line: str) -> None:
        self.job.numbers = []
        for row in self.rows(r"[A-Z]\S* \d+$"):
            name, count = row.split()
            self.job.numbers += [element_of_label(name)] * int(count)

    @on("Primitive lattice vectors")
    def _cell(self, line: str) -> None:
        self.job.cell = self.numbers(3)

    @on(r"Atomic positions \(ang|Wycoff positions \(Cartesian")
    def _positions(self, line: str) -> None:
        self.step.positions = self.numbers(len(self.job.numbers))

    @on(r"Total energy \(eV")
    def _energy(self, line: str) -> None:
        (self.step.energy,) = parse_reals(self.find("(?!---)"))
        self.step.free_energy = self.step.energy

    @on(r"Forces \(eV")
    def _forces(self, line: str) -> None:
        self.step.forces = self.numbers(len(self.job.numbers))

    @on("XX YY ZZ")
    def _diagonal(self, line: str) -> None:
        self.diagonal = reals(self.find("(?!---)"), 3)

    @on("XY YZ ZX")
    def _stress(self, line: str) -> None:
        self.step.stress = stress_from_kbar(self.diagonal + reals(self.find("(?!---)"), 3))
        self.end_step()
        self.is_running = self.remaining > 0
