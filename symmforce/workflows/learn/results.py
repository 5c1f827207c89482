"""What a learned model keeps of its run, as `metadata["learning"]`."""

from dataclasses import dataclass
from typing import Literal

from symmforce.results import Result, optional

Ending = Literal["converged", "max_labels", "missed"]


@dataclass(frozen=True)
class Test:
    """The error on one label, of the model that had not seen it."""

    labels: int  # before it
    reason: str
    error: float  # eV/Å
    is_of_this_model: bool  # rather than of an earlier one


@dataclass(frozen=True)
class Record:
    stopped: Ending | None  # None while the run goes on
    labels: int
    failures: int
    set_aside: int
    tolerance: float  # eV/Å
    tests: list[Test]
    trained_on: int  # labels
    started_with: int  # frames at the last random start
    had_long_fit: bool
    teacher_seconds: float  # of all calls together
    teacher: int  # its fingerprint
    resolution: dict[str, float]  # of a DFT code
    files: list[str] | None = optional()
    simulated_fs: float | None = optional()
    barrier: float | None = optional()  # eV
    answer: Result | None = optional()
    table: list[list[str]] | None = optional()  # of the answer
