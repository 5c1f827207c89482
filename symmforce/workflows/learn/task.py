"""What the loop needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import Atoms

from symmforce.model.outputs import Outputs
from symmforce.options.dynamics import BiasOptions, DynamicsOptions, FieldOptions
from symmforce.options.free_energy import FreeEnergyOptions
from symmforce.options.learning import FigureOptions, LearnOptions
from symmforce.results import Result
from symmforce.runs.journal import Journal, checksum
from symmforce.teachers.cost import Cost
from symmforce.teachers.query import Query
from symmforce.workflows.learn.student import Student
from symmforce.workflows.structures import Plausibility

# These are the reasons for which a label is asked.
SEED = "seed"
UNCERTAIN = "uncertain"
TEST = "test"
CORRECTION = "correction"
HEAVY_ENERGIES = 300.0  # Energies get this weight in the loss if a task's answer turns on a few meV.


@dataclass(frozen=True)
class Setting:
    """What every task is given."""

    starts: list[Atoms]
    student: Student
    learning: LearnOptions
    dynamics: list[DynamicsOptions]  # one for each temperature
    field: FieldOptions
    stem: Path  # A result's file is this with an ending.
    rng: np.random.Generator
    is_unphysical: Plausibility
    show_progress: Callable[[], None]
    ask: Callable[[list[Query]], list[Query]]  # the teacher, for the labels of some requests that hold up
    check: Callable[[list[Query]], list[Query]]  # likewise, for results that are not filed as labels
    precision: float | None
    journal: Journal  # A task keeps here what it goes on from after a stop.
    figures: FigureOptions
    bias: BiasOptions
    free_energy: FreeEnergyOptions
    width: int  # A round may as well have this many calls.
    resolution: dict[str, float]  # of a DFT code, as `resolution.py` has found it
    cuts_out: bool  # whether the teacher gets cut-outs of a large structure

    @property
    def is_queued(self) -> bool:
        """Each round then costs a wait, so rounds should be few and wide."""
        return self.learning.submit == "later"

    def file(self, ending: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{ending}")

    def journal_of_model(self, name: str, conditions: object) -> Journal:
        """Return a journal of the present model alone. It spares the model's runs after a stop or a queue."""
        assert self.journal.path
        identity = checksum([self.student.model.digest(), conditions])
        return Journal(self.journal.path.with_name(f"{name}-{identity}.json"), is_resumed=True)

    def write_page(self, name: str, sections: Iterable[str]) -> Path:
        from symmforce.report.html import write_page  # It brings matplotlib, which is slow to import.

        write_page(path := self.file(f"{name}.html"), path.stem, sections)
        return path


@dataclass(frozen=True)
class Attempt:
    requests: list[Query]
    is_final_test: bool  # The task has run through, so learning ends if the model passes all requests.


@dataclass(frozen=True)
class TaskResult:
    files: list[Path]
    simulated_fs: float | None = None
    barrier: float | None = None  # eV
    answer: Result | None = None  # of the command that the task is named for


class Task(ABC):
    fraction = 0.0  # of the task that has run
    lacking = "the rest of the task"  # It says what remains while the fraction is below 1.
    simulated_fs: float | None = None
    energy_weight: float | None = None  # in the loss
    stress_weight: float | None = None
    needs_stress = False
    feels_stress = False  # A wrong stress would change its answer.
    compares_cells = False  # Its answer rests on the energies of cells of unlike sizes.
    is_cold = False  # Its answer rests on the stresses of a perfect crystal.
    sequel: "Task | None" = None  # It takes over once this one has passed its test.
    closing_labels = 0  # that `finish` asks for
    retries = 1  # If its answer misses a check, it is fitted for longer and goes on, this many times.
    ends_with_long_fit = False
    needs_long_fits = False  # from now on

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def seeds(self) -> list[Query]:
        """Return the first requests, for a model that knows nothing."""

    @abstractmethod
    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        """Run with the student's model, as far as it is trusted."""

    def closing_seconds(self, labels: Sequence[Query]) -> float:
        """Return how long the teacher should take for the calls of `finish`."""
        return self.closing_labels * Cost.of(labels).seconds(labels[-1:])

    def after_fit(self, labels: Sequence[Query]) -> None:  # noqa: B027
        """Make any last change to a new model."""

    def start_over(self) -> None:  # noqa: B027
        """The model may be the last one, so the next attempt must owe nothing to earlier ones."""

    def go_on(self, was_last_run: bool) -> None:  # noqa: B027
        """Take up a stopped run, which may have been in the run that follows a long fit."""

    def other_tests(self, count: int) -> list[Query]:
        """Return stand-ins for frames of a final test whose calls have failed."""
        return []

    @abstractmethod
    def error(self, label: Query, outputs: Outputs[np.ndarray]) -> float:
        """Return the eV/Å that are held against the tolerance."""

    @abstractmethod
    def tolerance(self, labels: Sequence[Query]) -> float:
        """Return it in eV/Å."""

    @abstractmethod
    def finish(self, labels: Sequence[Query]) -> TaskResult:
        """Write the result, which must be that of the student's present model."""


def latest_error(labels: Sequence[Query], default: float, reason: str = TEST) -> float:
    """Return that of the last label which was asked for for this reason."""
    return next(
        (label.error for label in reversed(labels) if label.reason == reason and label.is_tested), default
    )
