"""Tasks that label the structures that their figures rest on, and test each figure against those calls."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from ase import Atoms

from symmforce.dynamics.modes import Modes
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs
from symmforce.results import Check, Result
from symmforce.teachers.query import Query, digest_of, request
from symmforce.training.pins import Pin
from symmforce.workflows.learn.stationary import TOLERANCE
from symmforce.workflows.learn.task import HEAVY_ENERGIES, TEST, Attempt, Setting, Task
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.structures import moved_to

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer", bound=Result)

# At the default tolerance, a figure passes within this share, or within these eV or cm⁻¹.
SHARE = 0.015
ENERGY = 0.01
WAVENUMBER = 5.0
MOST_ASKS = 10  # The teacher is asked for one subject no more often than this.
# A figure that misses is pinned more closely up to this many times, and each time by this factor.
TIGHTENINGS = 3
TIGHTER = 3.0


@dataclass
class Finding:
    """What the teacher's calls say of some figures. There is a `check` once nothing more is needed."""

    name: str  # the first part of its labels' subjects
    figures: Sequence[str]  # their keys in the answer, with dots between the parts
    requests: list[Query] = field(default_factory=list)
    check: Check | None = None


class Checking(Task):
    """A label's subject is `figure/part/base`. Those on the last base of each figure and part are pinned."""

    energy_weight = HEAVY_ENERGIES

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._closeness = Counter[str]()  # how many times each figure has been tightened
        self.labels: list[Query] = []  # those that have a subject
        self.latest: dict[str, Query] = {}  # by subject
        self.lowest: dict[str, Query] = {}  # in energy, likewise
        self.bench: Workbench
        self._pins: dict[tuple[int, ...], Pin] = {}

    @abstractmethod
    def review(self) -> Iterator[Finding]:
        """Compare the model on the `bench` with the `latest` labels."""

    @abstractmethod
    def pin(self, label: Query) -> Pin:
        """Say how closely the model must meet a label."""

    def tolerance(self, labels: Sequence[Query]) -> float:
        return self.setting.learning.tolerance or TOLERANCE

    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        return label.rmse

    def after_fit(self, labels: Sequence[Query]) -> None:
        self._take(labels)
        self.bench = self.new_bench()
        present = {_without_base(subject): label.subject for subject, label in self.latest.items()}.values()
        pins = []
        for label in (label for label in labels if label.subject in present):
            pin = self._pin_of(label)
            factor = self._leeway / TIGHTER ** self._closeness[label.subject.partition("/")[0]]
            pins.append(
                pin._replace(force=factor * pin.force, virial=factor * pin.virial, energy=factor * pin.energy)
            )
        self.setting.student.pin(pins, labels)

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        asked = Counter(self.setting.journal.finished("asked") or {})

        def requests_of(findings: list[Finding]) -> list[Query]:
            wanted = (
                query
                for finding in findings
                for query in finding.requests
                if not self.setting.is_unphysical(query)
            )
            return [query for query in wanted if asked[_without_base(query.subject)] < MOST_ASKS][
                :labels_left
            ]

        findings = self._findings(labels)
        if not requests_of(findings):
            findings = self._tightened(findings, labels)
        requests = requests_of(findings)
        asked.update(_without_base(query.subject) for query in requests)
        self.setting.journal.keep("asked", dict(asked))
        self.fraction = sum(not each.requests for each in findings) / len(findings)
        self.lacking = "checking the " + ", ".join(
            dict.fromkeys(each.name for each in findings if each.requests)
        )
        return Attempt(requests, is_final_test=not requests)

    def _tightened(self, findings: list[Finding], labels: Sequence[Query]) -> list[Finding]:
        """Pin each figure that misses more closely, for as long as the figures together gain by it."""
        hopeless = set[str]()
        while missed := [
            each.name
            for each in findings
            if each.check and not each.check.passed and each.name not in hopeless
        ]:
            name, parts = missed[0], dict(self.setting.journal.parts)
            if self._closeness[name] >= TIGHTENINGS:
                hopeless.add(name)
                continue
            self._closeness[name] += 1
            self.after_fit(labels)
            if _badness(trial := self._findings(labels)) < _badness(findings):
                findings = trial
                continue
            hopeless.add(name)
            self._closeness[name] -= 1
            self.setting.journal.parts = parts  # The trial may have moved a base.
            self.after_fit(labels)
        return findings

    def checked(self, answer: Answer, labels: Sequence[Query]) -> Answer:
        """Return the answer with the checks of the present model."""
        return replace(answer, checks=self.checks(labels))

    def checks(self, labels: Sequence[Query]) -> dict[str, Check]:
        """Review the present model, and return the worst check of each figure."""
        checks: dict[str, Check] = {}
        for finding in self._findings(labels):
            check = finding.check or Check.lacking()
            for figure in finding.figures:
                checks[figure] = Check.worst([check, checks.get(figure, check)])
        return checks

    def within(self, miss: float, limit: float, unit: str, calls: str) -> Check:
        """Return a check. Its `limit` is that of the default tolerance, and follows another."""
        return Check.of(miss, limit * self._leeway, unit, calls)

    def within_all(self, misses: np.ndarray, limits: np.ndarray, unit: str, calls: str) -> Check:
        """Return the check of the number that uses the most of its limit."""
        worst = int(np.argmax(abs(np.ravel(misses)) / np.ravel(limits)))
        return self.within(np.ravel(misses)[worst], np.ravel(limits)[worst], unit, calls)

    def base(self, name: str, wanted: Atoms, is_near: Callable[[Atoms, Atoms], bool]) -> Atoms:
        """Return the structure that some labels are built on. It stays while it is near the `wanted` one."""
        kept = self.setting.journal.finished(f"base of the {name}")
        if kept and is_near(atoms := moved_to(wanted, *kept), wanted):
            return atoms
        self.setting.journal.keep(f"base of the {name}", (wanted.positions, wanted.cell.array))
        return wanted

    def probe(self, atoms: Atoms, figure: str, part: object, base: Atoms) -> Query:
        query = request(atoms, TEST)
        query.subject = f"{figure}/{part}/{digest_of(base)[:9]}"
        return query

    def lacking_of(self, probes: Sequence[Query]) -> list[Query]:
        return [probe for probe in probes if probe.subject not in self.latest]

    def new_bench(self) -> Workbench:
        student = self.setting.student
        return Workbench(Evaluator(student.model, student.compute.precise()))

    def energy_miss(self, label: Query) -> tuple[float, float]:
        """Return the teacher's eV over the model's at their minima near a label, and how much is unknown.

        Newton's method on the model's Hessian leads to both. Half of what the teacher gains is unknown.
        """
        outputs, modes = self.bench.evaluator.of(label), Modes.of(self.bench.evaluator, label)
        teachers, own = (modes.trusted_gain(forces) for forces in (label.forces, outputs.forces))
        return label.energy + teachers - outputs.energy - own, abs(teachers) / 2

    @property
    def _leeway(self) -> float:
        return self.tolerance([]) / TOLERANCE

    def _pin_of(self, label: Query) -> Pin:
        """A pin holds until the next fit."""
        key = label.call, self.setting.student.trained_on, len(self.labels)
        if key not in self._pins:
            self._pins[key] = self.pin(label)
        return self._pins[key]

    def _take(self, labels: Sequence[Query]) -> None:
        self.labels = probes = [label for label in labels if label.subject]
        self.latest = {label.subject: label for label in probes}
        self.lowest = {label.subject: label for label in sorted(probes, key=lambda each: -each.energy)}

    def _findings(self, labels: Sequence[Query]) -> list[Finding]:
        self._take(labels)
        self.bench = self.new_bench()
        findings = list(self.review())
        for each in findings:
            logger.debug("%s: %d requests, %s", each.figures, len(each.requests), each.check)
        return findings


def _badness(findings: Sequence[Finding]) -> float:
    """Count the figures that have not passed, and those that miss by more the further they do."""
    checks = [each.check for each in findings if each.figures]
    return sum(2 if not check else 0 if check.passed else 2 - check.limit / check.miss for check in checks)


def _without_base(subject: str) -> str:
    return subject.rpartition("/")[0]
