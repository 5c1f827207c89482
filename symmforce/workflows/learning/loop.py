"""Seed, and then in turn attempt the task, label, test and train, until the evidence is in."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.reading import load_frames
from symmforce.errors import DataWarning, InputError, SimulationError
from symmforce.inference.evaluator import evaluate_frames
from symmforce.potential import Potential, load
from symmforce.workflows.learning.files import LearningFiles
from symmforce.workflows.learning.library import Library
from symmforce.workflows.learning.structures import label_of, shaken
from symmforce.workflows.learning.task import SEED, TEST, Task
from symmforce.workflows.plain import as_plain

logger = logging.getLogger(__name__)

GOOD_ENOUGH = 0.6  # After mere tests with errors under this share of the tolerance, the model is not trained.
LEEWAY = 3.0  # times the tolerance, for a label of an exam that is picked as uncertain and is no test
MAX_FAILURES = 10  # of the teacher in a row


@dataclass(frozen=True)
class LearningProgress:
    """What `learn` passes to its `progress` function."""

    fraction: float  # of the task
    labels: int
    error: float | None  # eV/Å, on the last label, of the model that had not seen it
    tolerance: float
    simulated_fs: float | None


class Loop:
    def __init__(
        self,
        task: Task,
        library: Library,
        files: LearningFiles | None,
        progress: Callable[[LearningProgress], None] | None,
    ) -> None:
        self._task, self._library, self._files, self._progress = task, library, files, progress
        self._student, self._labels = task.setting.student, library.labels
        self._failures_in_a_row = 0
        self._asked: list[Atoms] = []

    def run(self, has_new_options: bool) -> Potential:
        student, task, labels = self._student, self._task, self._labels
        if self._files and self._files.model.exists():
            model = load(self._files.model)
            record = model.metadata.get("learning", {})
            if record.get("stopped") and not has_new_options:
                logger.info("%s is finished already.", self._files.model)
                return model
            student.trained_on, student.started_with = (
                record.get("trained_on", 0),
                record.get("started_with", 0),
            )
            student.take(model, labels)
        task.recall()
        self._library.collect(self._test)
        if student.model is None and not student.knows(task.setting.starts):
            self._seed()
        if student.model is None or student.trained_on < len(labels):
            self._study()
        stopped = "max_labels"
        while (room := self._room()) > 0:
            attempt = task.attempt(labels, room)
            found = self._ask(attempt.requests)
            worst = max((_share_of_limit(label, task.tolerance(labels)) for label in found), default=0)
            if attempt.is_exam and len(found) == len(attempt.requests) and worst < 1:
                stopped = "converged"
                break
            if found and self._room() > 0:
                is_needed = any(label.info["learn_reason"] != TEST for label in found) or attempt.is_exam
                self._study(trains=is_needed or worst > GOOD_ENOUGH)
        student.study(labels, is_last=True, energy_weight=task.energy_weight)
        return self._finish(stopped)

    def show(self) -> None:
        if self._progress:
            task, labels = self._task, self._labels
            error = labels[-1].info.get("learn_error") if labels else None
            self._progress(
                LearningProgress(task.fraction, len(labels), error, task.tolerance(labels), task.simulated_fs)
            )

    def _room(self) -> int:
        return self._task.setting.learning.max_labels - len(self._labels)

    def _seed(self) -> None:
        """A resumed run asks only for the seeds that it lacks, and a start's elements must all be seen."""
        seeds = [atoms for atoms in self._task.seeds() if not self._task.setting.is_wreck(atoms)]
        self._ask(seeds[len(self._labels) :][: max(0, self._room())])
        while lacking := [atoms for atoms in seeds if not self._student.knows([atoms], self._labels)]:
            if self._room() <= 0:
                raise InputError("max_labels is too low for a label of each start")
            self._ask(lacking[:1])

    def _ask(self, requests: list[Atoms]) -> list[Atoms]:
        """A structure whose call has failed is shaken a little before it is tried again."""
        for index, atoms in enumerate(requests):
            if atoms in self._asked and not label_of(atoms, self._labels):
                requests[index] = shaken(atoms, 0, False, self._task.setting.rng)
        self._asked += requests
        found = self._library.ask(requests, self._test)
        self._failures_in_a_row = 0 if found else self._failures_in_a_row + len(requests)
        if self._failures_in_a_row >= (MAX_FAILURES if self._labels else 3):
            cause = f"the teacher's last {self._failures_in_a_row} calls failed: {self._library.last_failure}"
            raise SimulationError(f"{cause}. Mend it, and go on with --resume.")
        return found

    def _test(self, label: Atoms) -> None:
        if (outputs := self._student.test(label)) is not None:
            label.info["learn_error"] = self._task.error(label, outputs)

    def _study(self, trains: bool = True) -> None:
        student = self._student
        self.show()
        if trains or student.model is None:
            student.study(self._labels, energy_weight=self._task.energy_weight)
        else:
            student.take(student.model, self._labels)
        self._save({"stopped": None})

    def _save(self, outcome: dict[str, Any]) -> Potential:
        student, labels = self._student, self._labels
        assert student.model is not None
        tests = [
            {
                "labels": count,
                "reason": label.info.get("learn_reason", SEED),
                "error": label.info["learn_error"],
            }
            for count, label in enumerate(labels)
            if "learn_error" in label.info
        ]
        student.model.metadata["learning"] = as_plain(
            outcome
            | {
                "labels": len(labels),
                "failures": self._library.failures,
                "tolerance": self._task.tolerance(labels),
                "tests": tests,
                "trained_on": student.trained_on,
                "started_with": student.started_with,
            }
        )
        if self._files:
            student.model.save(self._files.model)
        return student.model

    def _finish(self, stopped: str) -> Potential:
        results = self._task.finish(self._labels)
        model = self._save(results | {"stopped": stopped} | ({} if self._files else {"files": []}))
        if stopped != "converged":
            message = f"learning stopped at max_labels = {len(self._labels)}, before it had converged"
            warnings.warn(
                f"{message}; --resume with a higher --max-labels goes on", DataWarning, stacklevel=3
            )
        if self._files and (self._labels or self._student.data):
            from symmforce.report.page import write_report  # It brings matplotlib, which is slow to import.

            with warnings.catch_warnings(action="ignore", category=DataWarning):
                frames = load_frames([*self._student.data, *self._labels], charges=model.sizes.charges)
            outputs = list(
                zip(
                    frames, evaluate_frames(model, self._student.compute, frames, lambda _: True), strict=True
                )
            )
            write_report(
                self._files.report, self._files.model.name, model, {"train": outputs}, self._student.compute
            )
        self.show()
        return model


def _share_of_limit(label: Atoms, tolerance: float) -> float:
    limit = tolerance * (1 if label.info["learn_reason"] == TEST else LEEWAY)
    return label.info.get("learn_error", np.inf) / limit
