"""What a run reports as it goes."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from symmforce.files import replacing
from symmforce.labels import LABELS, labels_to_show
from symmforce.options.declaring import with_fields

CURVE_ROWS = 100  # of the history, that a model keeps as its learning curve


@dataclass(frozen=True)
@with_fields({f"{name}_rmse": (float | None, None) for name in LABELS})
class Record:
    """One validation, and one row of the history. It ends with `energy_rmse` and so on for each label."""

    epoch: float
    step: int
    seconds: float
    learning_rate: float
    penalty: float  # on the weights, until the next row
    rollbacks: int
    train_loss: float | None  # the mean over the steps since the last row
    valid_loss: float

    def rmse(self, label: str) -> float | None:
        """The validation error in the label's `error_unit`, or None if no frame has the label."""
        return getattr(self, f"{label}_rmse")


@dataclass(frozen=True)
class TrainingProgress:
    """What `train` passes to its `progress` function after each step."""

    fraction: float  # of the schedule, from 0 to 1
    seconds: float
    latest: Record

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * (1 - self.fraction) / self.fraction if self.fraction > 0 else None


def learning_curve(records: Sequence[Record]) -> dict[str, list]:
    """The losses and errors by epoch, at evenly spread rows of the history."""
    rows = sorted({round(k * (len(records) - 1) / (CURVE_ROWS - 1)) for k in range(CURVE_ROWS)})
    columns = "epoch", "train_loss", "valid_loss", *(f"{name}_rmse" for name in LABELS)
    return {column: [getattr(records[row], column) for row in rows] for column in columns}


def write_history(path: Path, records: Sequence[Record]) -> None:
    shown = labels_to_show(name for name in LABELS if records[0].rmse(name) is not None)
    absent = {f"{name}_rmse" for name in LABELS if name not in shown}
    columns = [entry.name for entry in fields(Record) if entry.name not in absent]
    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([getattr(record, column) for column in columns] for record in records)
