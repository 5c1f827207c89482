"""VASP's OUTCAR."""

import math
import re

import numpy as np

from symmforce.data.formats.outputs import vasp
from symmforce.data.formats.outputs.scanner import Scanner, integers, on, reals, table
from symmforce.data.formats.outputs.steps import MACHINE_LEARNED, NOT_SELF_CONSISTENT, UNCONVERGED, Step
from symmforce.data.formats.species import element_of_label


class Outcar(Scanner):
    first_line = r"vasp\.\d"
    last_line = "General timing and accounting"

    def reset(self) -> None:
        super().reset()
        self.job.pbc = [True] * 3
        self.potcars: list[int] = []  # The file lists them twice.
        self.counts: list[int] = []
        self.valences: list[float] = []
        self.nelm = math.inf
        self.ediff = vasp.DEFAULT_EDIFF
        self.has_fixed_density = False
        self.iterations = 0
        self.change = 0.0
        self.is_old = False  # Versions up to 5.2 may print a step's energy before its forces.
        self.has_energy = False  # whether any step of the job has given one

    def _start_job(self, line: str) -> None:
        super()._start_job(line)
        self.is_old = re.match(r"vasp\.(4|5\.[012])\.", line) is not None

    def _finish_job(self, line: str) -> None:
        # Linear response iterates again after the last step, but that is no further step.
        if self.has_energy and self.step.energy is None and self.step.forces is None:
            self.step = Step()
        super()._finish_job(line)

    @on("POTCAR: ")
    def _potcar(self, line: str) -> None:
        words = line.split()
        self.potcars.append(element_of_label(words[1] if "1/r" in line else words[2]))

    @on("ions per type =")
    def _counts(self, line: str) -> None:
        self.counts = integers(" ".join([line, *self.following(r"[\d ]+$")]))
        if len(self.potcars) < len(self.counts):
            raise ValueError("the POTCAR lines above do not name every type of atom")
        self.job.numbers = np.repeat(self.potcars[: len(self.counts)], self.counts).tolist()

    @on("ZVAL =")
    def _valences(self, line: str) -> None:
        self.valences = reals(" ".join([line, *self.following(r"[\d. ]+$")]))

    @on(r"NELECT = \S+ total number")
    def _charge(self, line: str) -> None:
        if len(self.valences) == len(self.counts):
            self.job.info["charge"] = round(float(np.dot(self.valences, self.counts)) - reals(line)[0], 4)

    @on(r"NELM = ?\d+; NELMIN")
    def _nelm(self, line: str) -> None:
        self.nelm = integers(line)[0]

    @on(r"EDIFF = \S+ stopping")
    def _ediff(self, line: str) -> None:
        self.ediff = reals(line)[0]

    @on(r"ICHARG = \d+ charge")
    def _icharg(self, line: str) -> None:
        self.has_fixed_density = integers(line)[0] >= vasp.FIXED_DENSITY

    @on(r"-+ Iteration")
    def _iteration(self, line: str) -> None:
        if self.step.energy is not None:
            self.end_step()
        self.begin_step()
        self.iterations += 1

    @on("total energy-change")
    def _change(self, line: str) -> None:
        self.change = max(map(abs, reals(line.partition(":")[2])))

    @on(r"-+ aborting loop (?!because EDIFF is reached)")
    def _aborted(self, line: str) -> None:
        self.step.fault = UNCONVERGED

    @on("in kB ")
    def _stress(self, line: str) -> None:
        self.begin_step()
        self.step.stress = vasp.stress_from_kbar(reals(line, 6))

    @on("direct lattice vectors")
    def _cell(self, line: str) -> None:
        self.job.cell = self.numbers(3, 6)[:, :3]

    @on("position of ions in cartesian coordinates")
    def _first_positions(self, line: str) -> None:
        if not (self.has_energy or self.step.has_begun):
            self.step.positions = table(self.following(r"-?\d+\.\d"))

    @on("POSITION TOTAL-FORCE")
    def _forces(self, line: str) -> None:
        self.begin_step()
        if not self.job.numbers:
            return
        rows = [self.find(r".*\d\.\d"), *(self.next_line() for _ in self.job.numbers[1:])]
        if "FORCE-w/o" in line:  # Three more columns give the forces without dispersion.
            rows = [" ".join(row.split()[:6]) for row in rows]
        self.step.positions, self.step.forces = np.hsplit(table(rows, 6), 2)
        if self.step.energy is not None:
            self.end_step()

    @on("(?:ML )?FREE ENERGIE OF THE ION-ELECTRON")
    def _energies(self, line: str) -> None:
        self.begin_step()
        if line.startswith("ML"):
            self.step.fault = MACHINE_LEARNED
        elif self.has_fixed_density:
            self.step.fault = NOT_SELF_CONSISTENT
        elif vasp.has_run_out(self.iterations, self.change, self.nelm, self.ediff):
            self.step.fault = UNCONVERGED
        self.iterations = 0
        lines = self.find("free energy"), self.find(".*sigma->0")
        if not any(re.search(r"\*\*|NaN", text) for text in lines):
            # Some builds follow each energy with the one without dispersion.
            self.step.free_energy = reals(lines[0])[0]
            self.step.energy = reals(lines[1].partition("sigma->0")[2])[0]
        self.has_energy = True
        if not self.is_old or self.step.forces is not None or self.step.energy is None:
            self.end_step()
