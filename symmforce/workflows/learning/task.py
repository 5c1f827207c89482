"""What the loop needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.model.outputs import Outputs
from symmforce.options import LearnOptions
from symmforce.workflows.learning.structures import WreckTest
from symmforce.workflows.learning.student import Student

# Why a label was asked for, as its `learn_reason` says.
SEED, UNCERTAIN, TEST = "seed", "uncertain", "test"


@dataclass(frozen=True)
class Setting:
    """What every task is given."""

    starts: list[Atoms]
    student: Student
    learning: LearnOptions
    options: dict[str, Any]  # all that the user gave
    stem: Path  # A result's file is this with an ending.
    rng: np.random.Generator
    is_wreck: WreckTest
    show: Callable[[], None]  # It reports the progress.

    def file(self, ending: str) -> Path:
        return self.stem.with_name(f"{self.stem.name}.{ending}")


@dataclass(frozen=True)
class Attempt:
    requests: list[Atoms]
    is_exam: (
        bool  # The task has run through, so learning ends if all that is asked for is under the tolerance.
    )


class Task(ABC):
    fraction = 0.0  # of the task that has run
    simulated_fs: float | None = None
    energy_weight: float | None = None  # in the loss

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def recall(self) -> None:  # noqa: B027
        """Take up what the task's files hold of a run that is resumed."""

    @abstractmethod
    def seeds(self) -> list[Atoms]:
        """The first requests, for a model that knows nothing."""

    @abstractmethod
    def attempt(self, labels: Sequence[Atoms], room: int) -> Attempt:
        """Run with the student's model, as far as it is trusted. Ask for at most `room` labels."""

    @abstractmethod
    def error(self, label: Atoms, outputs: Outputs[np.ndarray]) -> float:
        """eV/Å, what is held against the tolerance."""

    @abstractmethod
    def tolerance(self, labels: Sequence[Atoms]) -> float:
        """eV/Å"""

    @abstractmethod
    def finish(self, labels: Sequence[Atoms]) -> dict[str, Any]:
        """Write the result with the last model, and return the `files` and any figures."""


def latest_error(labels: Sequence[Atoms], default: float, reason: str = TEST) -> float:
    """That of the last label which was asked for for this reason."""
    alike = (label.info for label in reversed(labels) if label.info.get("learn_reason") == reason)
    return next((info["learn_error"] for info in alike if "learn_error" in info), default)
