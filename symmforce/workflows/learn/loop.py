"""Seed, and then in turn attempt the task, label, test and fit, until a model passes its final test."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms

from symmforce.errors import DataWarning, InputError, SimulationError
from symmforce.inference.metrics import errors
from symmforce.potential import Potential
from symmforce.results import as_plain
from symmforce.teachers.calls import FAILURE
from symmforce.teachers.cost import Cost
from symmforce.teachers.magnetism import other_state
from symmforce.teachers.query import Query
from symmforce.teachers.store import SET_ASIDE, LabelStore
from symmforce.workflows.learn.checking import Checking
from symmforce.workflows.learn.checks import holds_up, is_among, set_aside, surprising
from symmforce.workflows.learn.results import Ending, Record, Test
from symmforce.workflows.learn.task import CORRECTION, TEST, Task, TaskResult
from symmforce.workflows.structures import label_of, shaken

logger = logging.getLogger(__name__)

GOOD_ENOUGH = 0.6  # After mere tests with errors under this share of the tolerance, the model is not fitted.
LEEWAY = 3.0  # times the tolerance, for a frame of a final test that is picked as the most uncertain
MAX_FAILURES = 10  # This many failed calls in a row end the run, and three do if none has worked.
LABEL_LIMITS = 300, 2000  # The default limit lies between these.
TEACHER_SECONDS = 900.0  # Between those limits, the calls may take this long in all.
RECENT_ERRORS = 5  # The progress shows the median of this many.
ALMOST_DONE = 0.95  # The progress stays below this until the answer is there.
NO_STRESS = (
    "the calculator gives no stress, so it cannot confirm a relaxed cell; leave out --cell and --pressure"
)


@dataclass(frozen=True)
class LearningProgress:
    """What `learn` passes to its `progress` function."""

    fraction: float  # Half is for running the task, and half for bringing the errors down to the tolerance.
    labels: int
    error: float | None  # eV/Å, on the last label, of the model that had not seen it
    tolerance: float
    simulated_fs: float | None
    remaining: str  # what is still to do, in words
    teacher_seconds: float = 0.0  # of all calls so far
    teacher_seconds_left: float | None = None  # as the calls so far and the fraction let one expect


class Loop:
    """With an `output`, the model is saved there after each fit."""

    def __init__(
        self,
        task: Task,
        store: LabelStore,
        output: Path | None,
        progress: Callable[[LearningProgress], None] | None,
    ) -> None:
        self._task, self._store, self._output, self._progress = task, store, output, progress
        self._student, self._labels = task.setting.student, store.labels
        self._journal = task.setting.journal
        self._seconds_asked = 0.0  # The calls that are running should take this long.
        self._failures_in_a_row = 0
        self._asked: list[Atoms] = []
        self._closing: str | None = None  # what remains once the model has passed its tests

    def run(self) -> Potential:
        student, labels, journal = self._student, self._labels, self._journal
        if journal.finished("sequel") and self._task.sequel:
            self._task = self._task.sequel
        self._store.collect(self._test)
        self._vet(labels[student.trained_on :])
        if not student.has_model and not student.knows(self._task.setting.starts):
            self._seed()
        if self._has_passed_in_the_queue():
            if model := self._conclude("converged"):
                return model
        elif not student.has_model or student.trained_on < len(labels):
            self._fit()
        else:
            self._task.after_fit(labels)
        self._task.go_on(student.had_long_fit)
        while not (model := self._conclude(self._learn())):
            pass
        return model

    def _learn(self) -> Ending:
        """Go on until the task has passed its final test, or has no labels left."""
        student, task, labels = self._student, self._task, self._labels
        while self._labels_left() > 0:
            attempt = task.attempt(labels, self._labels_left())
            if attempt.is_final_test and task.ends_with_long_fit and not student.had_long_fit:
                self._fit(is_long=True)
                task.start_over()
                continue
            test = {"after": len(labels), "calls": len(attempt.requests), "trained_on": student.trained_on}
            self._journal.keep(
                "final test", test if attempt.is_final_test and self._store.submits_later else None
            )
            found = self.ask(attempt.requests)
            while attempt.is_final_test and (others := task.other_tests(len(attempt.requests) - len(found))):
                found += self.ask(others)
            worst = self._worst_of(found)
            if attempt.is_final_test and len(found) == len(attempt.requests) and worst < 1:
                return "converged"
            is_needed = attempt.is_final_test or any(label.reason != TEST or label.subject for label in found)
            if found and self._labels_left() > 0 and (is_needed or worst > GOOD_ENOUGH):
                self._fit()
            elif found:
                student.take(student.model, labels)
        self._fit(is_long=True)
        return "max_labels"

    def _conclude(self, ending: Ending) -> Potential | None:
        """Return the finished model, or None if there is a sequel or a figure has missed its check."""
        if self._task.sequel:
            self._task = self._task.sequel
            self._journal.keep("sequel", True)
            self._journal.keep("final test", None)
            return None
        result = self._result(ending)
        checks = result.answer and result.answer.checks
        if ending == "converged" and checks and not all(check.passed for check in checks.values()):
            ending = "missed"
            retries = self._journal.finished("retries") or 0
            if retries < self._task.retries and self._labels_left() > 0:
                logger.info("A figure has missed its check, so learning goes on.")
                self._journal.keep("retries", retries + 1)
                self._journal.keep("final test", None)
                self._closing = None
                self._fit(is_long=True)
                self._task.start_over()
                return None
        return self._finish(ending, result)

    def _has_passed_in_the_queue(self) -> bool:
        """Say whether the labels that a stopped run has waited for were a final test, which it has passed."""
        test, student = self._journal.finished("final test"), self._student
        if not test or not student.has_model or test["trained_on"] != student.trained_on or not test["calls"]:
            return False
        found = [label for label in self._labels[test["after"] :] if label.reason != CORRECTION]
        return len(found) == test["calls"] and self._worst_of(found) < 1

    def _worst_of(self, found: list[Query]) -> float:
        """Return the largest share of its limit that a label's error takes."""
        tolerance = self._task.tolerance([label for label in self._labels if label.reason != CORRECTION])
        return max(
            (label.error / tolerance / (1 if label.reason == TEST else LEEWAY) for label in found), default=0
        )

    def show_progress(self) -> None:
        if not self._progress:
            return
        task, labels = self._task, self._labels
        tolerance = task.tolerance(labels)
        errors = [label.error for label in labels if label.is_tested]
        excess = max(float(np.median(errors[-RECENT_ERRORS:] or [np.inf])) / tolerance, 1)
        # The errors fall by about the same factor with each doubling of the labels.
        accuracy = 1 - math.log(excess) / math.log(max(*errors, tolerance) / tolerance + 1) if errors else 0.0
        accuracy = task.fraction if isinstance(task, Checking) else accuracy
        fraction = ALMOST_DONE * (task.fraction + accuracy) / 2
        if self._closing is not None:
            fraction, remaining = (ALMOST_DONE, self._closing) if self._closing else (1.0, "nothing")
        elif task.fraction < 1:
            remaining = task.lacking
        else:
            remaining = f"errors {excess:.2g} times as small" if 1.05 < excess < np.inf else "the final test"
        error = labels[-1].error if labels and labels[-1].is_tested else None
        spent = self._store.seconds
        left: float | None
        if fraction <= 0:
            left = self._seconds_asked or None
        elif self._closing is None:
            left = max(self._seconds_asked, spent * (1 / fraction - 1)) + task.closing_seconds(labels)
        else:
            left = self._seconds_asked
        self._progress(
            LearningProgress(
                fraction, len(labels), error, tolerance, task.simulated_fs, remaining, spent, left
            )
        )

    def _labels_left(self) -> int:
        limit = self._task.setting.learning.max_labels or affordable_labels(self._labels)
        return max(limit - self._task.closing_labels, limit // 2) - len(self._labels)

    def _seed(self) -> None:
        """A resumed run asks only for the seeds that it lacks, and a start's elements must all be seen."""
        seeds = [atoms for atoms in self._task.seeds() if not self._task.setting.is_unphysical(atoms)]
        if not (self._store.submits_later and self._labels):  # A few that have failed are not worth a round.
            self.ask(seeds[len(self._labels) :][: max(0, self._labels_left())])
        while lacking := [atoms for atoms in seeds if not self._student.knows([atoms], self._labels)]:
            if self._labels_left() <= 0:
                raise InputError("max_labels is too low for a label of each start")
            self.ask(lacking[:1])

    def ask(self, requests: list[Query]) -> list[Query]:
        """Return the labels that hold up. A structure whose call has failed before is shaken a little."""
        for index, atoms in enumerate(requests):
            if not atoms.subject and atoms in self._asked and not label_of(atoms, self._labels):
                requests[index] = Query.of(shaken(atoms, 0, False, self._task.setting.rng))
        self._asked += requests
        self._seconds_asked = Cost.of(self._labels).seconds(requests)
        self.show_progress()
        found = self._vet(self._store.ask(requests, self._test))
        self._seconds_asked = 0.0
        self._failures_in_a_row = 0 if found else self._failures_in_a_row + len(requests)
        if self._failures_in_a_row >= (MAX_FAILURES if self._labels else 3):
            cause = self._store.last_failure or "their labels did not hold up"
            failed = f"the teacher's last {self._failures_in_a_row} calls failed: {cause}"
            raise SimulationError(f"{failed}. Mend it, and go on with --resume.")
        return found

    def check(self, queries: Sequence[Query]) -> list[Query]:
        """Return results that are not filed as labels, since they have finer k-points than those."""
        kspacing = self._store.teacher.resolution["kspacing"]
        self._seconds_asked = Cost.of(self._labels).seconds(queries, kspacing)
        self.show_progress()
        found = self._store.checks(queries)
        self._seconds_asked = 0.0
        return found

    def _test(self, label: Query) -> None:
        if self._task.needs_stress and label.pbc.any() and "stress" not in label.info:
            raise InputError(NO_STRESS)
        if (outputs := self._student.test(label)) is not None:
            label.error = self._task.error(label, outputs)

    def _vet(self, new: list[Query]) -> list[Query]:
        """Return those of the new labels that are no surprise, or that a second call bears out."""
        for label, cause in [(label, other_state(label, self._labels)) for label in new]:
            if cause:
                set_aside(label, self._store, cause)
        new = [label for label in new if is_among(label, self._labels)]
        sound = [label for label in self._labels if not is_among(label, new)]
        waiting = self._journal.finished("doubted") or []
        doubted = surprising(new, self._labels, self._task.tolerance(sound))
        doubted += [label for label in sound if label.call in waiting]
        if (
            undecided := [label.call for label in doubted if holds_up(label, self._store) is None]
        ) or waiting:
            self._journal.keep("doubted", undecided)
        if any(not is_among(label, self._labels) for label in sound):
            self._student.trained_on = 0  # It has been fitted to a label that has not held up.
        return [label for label in new if is_among(label, self._labels)]

    def _fit(self, is_long: bool = False) -> None:
        self.show_progress()
        task = self._task
        self._student.fit(
            self._labels, task.energy_weight, task.stress_weight, is_long or task.needs_long_fits
        )
        if self._output:
            self._student.draw_committee(self._labels)
        self._save(None, None)
        self._task.after_fit(self._labels)

    def _result(self, ending: Ending) -> TaskResult:
        self._student.draw_committee(self._labels)
        self._closing = "the answer"
        self.show_progress()
        try:
            return self._task.finish(self._labels)
        except SimulationError as error:
            if ending == "converged":
                raise
            warnings.warn(f"the model cannot do the task yet: {error}", DataWarning, stacklevel=2)
            return TaskResult([])

    def _finish(self, ending: Ending, result: TaskResult) -> Potential:
        student = self._student
        self._journal.keep("final test", None)
        self._journal.keep("retries", 0)
        self._journal.keep("asked", {})
        if unseen := student.frames_of(self._labels[student.trained_on :]):
            tested = errors(zip(unseen, student.predict([frame.atoms for frame in unseen]), strict=True))
            student.model.metadata["errors"] = student.model.metadata.get("errors", {}) | {"valid": tested}
        self._save(ending, result)
        self._closing = ""
        self.show_progress()
        return student.model

    def _save(self, ending: Ending | None, result: TaskResult | None) -> None:
        student, labels = self._student, self._labels
        tests = [
            Test(count, label.reason, label.error, count >= student.trained_on)
            for count, label in enumerate(labels)
            if label.is_tested
        ]
        record = Record(
            ending,
            len(labels),
            self._store.count(FAILURE),
            self._store.count(SET_ASIDE),
            self._task.tolerance(labels),
            tests,
            student.trained_on,
            student.started_with,
            student.had_long_fit,
            self._store.seconds,
            self._store.teacher.traits.fingerprint,
            self._store.teacher.resolution,
            files=[str(file) for file in result.files if self._output] if result else None,
            simulated_fs=result.simulated_fs if result else None,
            barrier=result.barrier if result else None,
            answer=result.answer if result else None,
            table=result.answer.table() if result and result.answer else None,
        )
        student.model.metadata["learning"] = as_plain(record)
        if self._output:
            student.model.save(self._output)


def affordable_labels(labels: list[Query]) -> int:
    """Return the default limit, which follows the teacher's cost."""
    seconds = float(np.median([label.seconds for label in labels] or [np.inf]))
    return int(np.clip(TEACHER_SECONDS / max(seconds, 1e-9), *LABEL_LIMITS))
