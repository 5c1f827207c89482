"""What a workflow returns: typed fields to compute with, and the same figures as JSON can hold them."""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np


def optional() -> Any:
    """A field whose key is left out while it is None."""
    return field(default=None, kw_only=True, metadata={"is_optional": True})


def under_key(key: str) -> Any:
    """A field whose key is not its name."""
    return field(metadata={"key": key})


def as_plain(value: Any) -> Any:
    """Dataclasses become dicts, arrays become lists, and a number that is not finite becomes None."""
    if is_dataclass(value):
        shown = [
            e
            for e in fields(value)
            if not e.metadata.get("is_optional") or getattr(value, e.name) is not None
        ]
        value = {entry.metadata.get("key", entry.name): getattr(value, entry.name) for entry in shown}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True, eq=False)
class Result(dict):
    """As a dict, it is what its command prints with `--json`. Its attributes are the same, with types."""

    notes: list[str] = field(kw_only=True)  # what the reader must know, in whole sentences

    def __post_init__(self) -> None:
        self.update(as_plain(self))

    def table(self) -> list[list[str]]:
        """A header, and a row for each figure."""
        raise NotImplementedError


@dataclass(frozen=True)
class Estimate:
    """A figure with its standard error. `note` says why it is missing or cannot be trusted."""

    value: float | None = None
    error: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Prediction(Estimate):
    """`model_error` is one standard deviation of how far the figure lies from that of the model's teacher."""

    model_error: float | None = field(default=None, kw_only=True)


FIGURE_COLUMNS = ["figure", "value", "model error", "unit", "note"]


def figure_row(name: str, figure: Estimate, unit: str) -> list[str]:
    """The `FIGURE_COLUMNS`, with the digits that the errors leave."""
    value, model_error = figure.value, getattr(figure, "model_error", None)
    text = ""
    if value is not None:
        errors = [error for error in (figure.error, model_error) if error and math.isfinite(error)]
        digits = 6
        if errors and value:
            digits = 2 + math.floor(math.log10(abs(value))) - math.floor(math.log10(max(errors)))
        text = _rounded(value, min(max(digits, 2), 12))
        if figure.error and figure.error in errors and figure.error > abs(value) * 10.0**-digits / 2:
            text += f" ± {_rounded(figure.error, 2)}"
    note = figure.note or ""
    if interval := getattr(figure, "interval", None):
        note = f"95%: {_rounded(interval[0], 2)} to {_rounded(interval[1], 2)}" + (note and f"; {note}")
    shown_error = "" if model_error is None or value is None else _rounded(model_error, 2)
    return [name.replace("_", " "), text, shown_error, unit, note]


def _rounded(number: float, digits: int) -> str:
    """To these significant digits, and with an exponent only if it is very large or small."""
    if not 1e-4 <= abs(number) < 1e7:
        return f"{number:.{digits}g}"
    decimals = digits - 1 - math.floor(math.log10(abs(number)))
    return f"{round(number, decimals):.{max(0, decimals)}f}"
