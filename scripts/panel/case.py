"""What the panel needs of a system."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ase.calculators.calculator import Calculator

SHARE = 0.03
ENERGY = 0.02  # eV
WAVENUMBER = 10.0  # cm⁻¹


class Row(NamedTuple):
    name: str
    ours: float | None
    theirs: float
    slack: float = 0.0  # It is right within this, if that is more than the share.
    is_flagged: bool = False  # The answer says that the figure may be wrong.

    @property
    def is_right(self) -> bool:
        return self.ours is not None and abs(self.ours - self.theirs) <= max(
            self.slack, SHARE * abs(self.theirs)
        )

    def __str__(self) -> str:
        ours = "none" if self.ours is None else f"{self.ours:.4g}"
        return f"{self.name} {ours} for {self.theirs:.4g}" + " (said so)" * self.is_flagged


class Case(NamedTuple):
    task: str
    start: Callable[[], object]
    teacher: Callable[[], Calculator]
    direct: Callable[[Calculator, Path, dict], dict]  # It may start from our model's files and answer.
    rows: Callable[[dict, dict], list[Row]]  # from our answer and the direct figures


def row_of(answer: dict, key: str, name: str, ours: float | None, theirs: float, slack: float = 0.0) -> Row:
    """Return a row that is flagged if the figure is missing, or if its check under this key has failed."""
    has_failed = not answer.get("checks", {}).get(key, {}).get("passed", True)
    return Row(name, ours, theirs, slack, ours is None or has_failed)
