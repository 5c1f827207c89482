"""The task `conductivity`: a crystal's third derivatives, or the dynamics of any other matter.

Take the forces after a thermal move u, and after −u. Half their difference is the harmonic force, and their
mean comes from the third derivatives. So such a pair of calls tests both.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from ase import Atoms

from symmforce.data.geometry import counts_for
from symmforce.errors import InputError
from symmforce.options.conductivity import ConductivityOptions
from symmforce.options.dynamics import GuardOptions
from symmforce.options.learning import FigureOptions
from symmforce.results import Check
from symmforce.teachers.query import Query, digest_of
from symmforce.training.pins import Pin
from symmforce.workflows.conductivity.boltzmann import (
    Boltzmann,
    Unstable,
    counts_of_width,
    refuse_missing_phono3py,
)
from symmforce.workflows.conductivity.by_phonons import COARSE
from symmforce.workflows.conductivity.harmonic import Vibrating, made_symmetric
from symmforce.workflows.conductivity.matter import Kind, Matter
from symmforce.workflows.conductivity.results import Conduction
from symmforce.workflows.conductivity.run import Chooser, find_conductivities, suits_phonons
from symmforce.workflows.conductivity.sample import SOFT_BAROSTAT_TIME
from symmforce.workflows.learn.checking import Finding
from symmforce.workflows.learn.crystal.task import SUPERCELL, Crystal
from symmforce.workflows.learn.dynamics import Dynamics
from symmforce.workflows.learn.task import Setting, Task, TaskResult
from symmforce.workflows.structures import moved_to

FIGURE = "thermal_conductivity"
HEATS = 1.0, 1 / 3  # A round has a pair at each of these shares of the highest temperature.
MOST_ROUNDS = 8
CHECKED_SHARE = 0.04  # The conductivity passes within this share.
FORCE_SHARE = 0.005  # A pin holds a pair's forces to this share of their RMS.
STIFFNESS_POWER = 3.5  # At fixed third derivatives, the conductivity goes as this power of the second.
TEACHER_ATOMS = 48  # The cell of the dynamics has at least this many.
STEPS = 5000  # of the dynamics at each temperature


def conduction_task(setting: Setting) -> Task:
    if len(setting.starts) > 1:
        raise InputError("the task conductivity takes one structure")
    matter = Matter.of(setting.starts[0], "the start")
    if suits_phonons(matter) and not setting.dynamics[0].pressure:
        return ThirdDerivatives(setting, matter)
    return HeatedMatter(setting, matter)


def _options_of(setting: Setting) -> list[ConductivityOptions]:
    return [
        ConductivityOptions(
            each.temperature or ConductivityOptions.temperature,
            each.pressure or 0.0,
            precision=setting.precision or ConductivityOptions.precision,
            seed=each.seed,
        )
        for each in setting.dynamics
    ]


def _answer(setting: Setting, matter: Matter) -> Conduction:
    student, options = setting.student, _options_of(setting)
    journal = setting.journal_of_model("conductivity", options[0].pressure)
    arguments = student.model, matter, options, GuardOptions(), student.compute, journal
    return find_conductivities(*arguments, is_series=len(options) > 1)


def _result(setting: Setting, found: Conduction) -> TaskResult:
    from symmforce.workflows.conductivity.page import sections  # It brings matplotlib.

    return TaskResult([setting.write_page("conductivity", sections(found))], answer=found)


class HeatedMatter(Dynamics):
    """It learns from dynamics at constant pressure, whose frames also test it."""

    def __init__(self, setting: Setting, matter: Matter) -> None:
        self._matter = matter
        (start,) = setting.starts
        runs = [
            replace(each, steps=max(each.steps, STEPS), temperature=own.temperature, pressure=own.pressure)
            for each, own in zip(setting.dynamics, _options_of(setting), strict=True)
        ]
        if matter.kind is Kind.AMORPHOUS:
            runs = [replace(each, barostat_time=SOFT_BAROSTAT_TIME) for each in runs]
        super().__init__(
            replace(setting, starts=[start.repeat(counts_for(start, TEACHER_ATOMS))], dynamics=runs)
        )

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        trajectories = super().finish(labels).files
        result = _result(self.setting, _answer(self.setting, self._matter))
        return replace(result, files=[*trajectories, *result.files])


class ThirdDerivatives(Crystal):
    """Primitive cells settle the lattice and the long waves. Pairs follow, until new ones change little.

    A crystal that then needs dynamics goes on as `HeatedMatter`.
    """

    retries = 0

    def __init__(self, setting: Setting, matter: Matter) -> None:
        refuse_missing_phono3py()
        super().__init__(replace(setting, figures=FigureOptions("elastic")), matter.atoms)
        self._matter = matter
        self._temperatures = [each.temperature for each in _options_of(setting)]
        self._rough_values: dict[tuple[str, int], float | None] = {}
        self._solvers: dict[str, Boltzmann] = {}
        self.sequel = HeatedMatter(setting, matter) if setting.journal.finished("sequel") else None

    def review(self) -> Iterator[Finding]:
        findings = list(super().review())
        yield from (Finding(each.name, [], each.requests) for each in findings)
        if any(each.name == "lattice" and not each.check for each in findings) and not self.setting.is_queued:
            yield Finding("third derivatives", [FIGURE])
        else:
            yield self._pairs(self.base("lattice", self._start, lambda *_: True))

    def pin(self, label: Query) -> Pin:
        if label.subject.startswith("third derivatives"):
            return Pin(label, FORCE_SHARE * float(np.sqrt(np.mean(label.forces**2))))
        return super().pin(label)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        return _result(self.setting, self.checked(_answer(self.setting, self._matter), labels))

    def _pairs(self, base: Atoms) -> Finding:
        """A round is judged by what the model had expected of it, which the journal keeps."""
        journal, finding = self.setting.journal, Finding("third derivatives", [FIGURE])
        supercell = base.repeat(counts_of_width(base, SUPERCELL))
        name = f"pairs on {digest_of(base)}"
        rounds = journal.finished(name) or []
        if rounds:
            probes = self._probes(supercell, base, len(rounds), rounds[-1]["moves"])
            if lacking := self.lacking_of(probes):
                return replace(finding, requests=lacking)
            finding.check = self._check(rounds[-1], probes, base)
            is_anharmonic = len(rounds) > 1 and self._needs_dynamics()
            self.sequel = HeatedMatter(self.setting, self._matter) if is_anharmonic else None
            if finding.check.passed or is_anharmonic or len(rounds) >= MOST_ROUNDS:
                return finding
        modes, rng = Vibrating(self.bench.evaluator, supercell).modes, self.setting.rng
        moves = [modes.thermal_move(share * max(self._temperatures), rng).round(6) for share in HEATS]
        probes = self._probes(supercell, base, len(rounds) + 1, moves)
        forces = [self.bench.evaluator.of(probe).forces for probe in probes]
        journal.keep(name, [*rounds, {"moves": moves, "forces": forces, "value": self._rough_value(base)}])
        return Finding(finding.name, finding.figures, probes)

    def _probes(self, supercell: Atoms, base: Atoms, number: int, moves: Sequence) -> list[Query]:
        return [
            self.probe(
                moved_to(supercell, supercell.positions + sign * np.array(move)),
                "third derivatives",
                f"{number}:{sign * index}",
                base,
            )
            for index, move in enumerate(moves, 1)
            for sign in (1, -1)
        ]

    def _check(self, expected: dict, probes: Sequence[Query], base: Atoms) -> Check:
        """Scattering goes with the third derivatives' square, and so does the harm of their random errors."""
        own = np.array(expected["forces"])
        teachers = np.array([self.latest[probe.subject].forces for probe in probes])
        harmonic, third = (
            np.array([forces[::2] + sign * forces[1::2] for forces in (own, teachers)]) for sign in (-1, 1)
        )
        stiffer = np.vdot(*harmonic) / np.vdot(harmonic[1], harmonic[1]) - 1
        stronger = np.vdot(third[0], third[0]) / np.vdot(third[1], third[1]) - 1
        wrong = np.square(third[0] - third[1]).sum() / np.square(third[1]).sum()
        misses = [abs(STIFFNESS_POWER * stiffer - stronger) + wrong, 1.0]
        if expected["value"] and (value := self._rough_value(base)):
            misses[1] = abs(expected["value"] / value - 1)
        calls = f"{len(probes)} new displacements of {len(probes[0])} atoms"
        return self.within(100 * max(misses), 100 * CHECKED_SHARE, "%", calls)

    def _rough_value(self, base: Atoms) -> float | None:
        """Return the model's conductivity on the coarse mesh, if it has one."""
        crystal, key = made_symmetric(base), digest_of(base)
        if key not in self._solvers:
            counts, threads = counts_of_width(crystal, SUPERCELL), self.setting.student.compute.threads
            self._solvers = {key: Boltzmann(crystal, counts, np.zeros(len(crystal)), threads)}
        if (name := (key, self.setting.student.model.digest())) not in self._rough_values:
            self._rough_values[name] = None
            self._solvers[key].take(self.bench.evaluator, crystal)
            with suppress(Unstable):
                solution = self._solvers[key].solve(COARSE, self._temperatures[:1])
                self._rough_values[name] = float(solution.tensors[0].trace() / 3)
        return self._rough_values[name]

    def _needs_dynamics(self) -> bool:
        chooser = Chooser(self.new_bench(), self._matter, ConductivityOptions())
        return any(chooser.choose(temperature).method == "dynamics" for temperature in self._temperatures)
