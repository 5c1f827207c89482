"""What a workflow returns. A figure is declared once, and the table, the JSON and the page follow."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

COLUMNS = ["figure", "value", "model error", "unit", "note"]
DIGITS = 6  # A figure with no error is shown with this many, unless it declares otherwise.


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

    def __post_init__(self) -> None:
        if self.model_error is not None:  # NaN comes from a model that has no committee.
            known = float(self.model_error) if math.isfinite(self.model_error) else None
            object.__setattr__(self, "model_error", known)


@dataclass(frozen=True)
class Check:
    """How far a figure lies from what the teacher's direct `calls` give. Without them, the `miss` is NaN."""

    miss: float
    limit: float
    unit: str
    calls: str
    passed: bool

    @classmethod
    def of(cls, miss: float, limit: float, unit: str, calls: str) -> "Check":
        return cls(abs(float(miss)), float(limit), unit, calls, bool(abs(miss) <= limit))

    @classmethod
    def lacking(cls) -> "Check":
        return cls.of(math.nan, math.nan, "", "")

    @staticmethod
    def worst(checks: "Iterable[Check]") -> "Check":
        return max(checks, key=lambda each: np.nan_to_num(each.miss / each.limit, nan=np.inf))

    @property
    def shown_miss(self) -> float:
        """A few calls cannot vouch for less than a tenth of the limit."""
        return max(self.miss, self.limit / 10)

    @property
    def note(self) -> str:
        if math.isnan(self.miss):
            return "NOT CHECKED: the teacher's calls have not settled it"
        miss = f"{self.shown_miss:.2g} {self.unit}".replace(" %", "%")
        return f"checked to {miss} by {self.calls}" if self.passed else f"MISSES by {miss} on {self.calls}"


class Figure(NamedTuple):
    """One row of a table. The `value` is a number, an `Estimate` or text."""

    label: str
    value: Any
    unit: str = ""
    digits: int = DIGITS
    factor: float = 1.0  # It takes the value to the unit.
    path: tuple = ()  # These keys lead to it in the JSON, and to its error under `model_error`.
    note: str = ""

    def row(self, model_errors: Any = None) -> list[str]:
        """Return the `COLUMNS`, with the digits that the errors leave."""
        if isinstance(self.value, str):
            return [self.label, self.value, "", self.unit, self.note]
        found = self.value
        if not isinstance(found, Estimate):
            found = Prediction(found, model_error=_under(model_errors, self.path))
        note = self.note or found.note or ""
        if interval := getattr(found, "interval", None):
            note = f"95%: {_rounded(interval[0], 2)} to {_rounded(interval[1], 2)}" + (note and f"; {note}")
        if found.value is None:
            return [self.label, "", "", self.unit, note]
        numbers = found.value, found.error, getattr(found, "model_error", None)
        value, error, model_error = (self.factor * np.array(numbers, float)).tolist()
        digits = self.digits
        if 100 * abs(value) < error < math.inf:  # It lies below the last digit of its error.
            value = 0.0
        if value and (errors := [each for each in (error, model_error) if 0 < each < math.inf]):
            digits = 2 + math.floor(math.log10(abs(value))) - math.floor(math.log10(max(errors)))
        text = _rounded(value + 0.0, min(max(digits, 2), 12))
        if abs(value) * 10.0**-digits / 2 < error < math.inf:
            text += f" ± {_rounded(error, 2)}"
        return [
            self.label,
            text,
            "" if math.isnan(model_error) else _rounded(model_error, 2),
            self.unit,
            note,
        ]


class Shown(NamedTuple):
    """This declares a field as a figure: `barrier: Annotated[Prediction, Shown("barrier", "eV")]`.

    The label may name other fields, as in "rate at {temperature:g} K". A dict gives a row for each `{key}`,
    and so does an array whose keys and indices `at` returns. A field with no label is a dataclass that
    declares figures of its own.
    """

    label: str = ""
    unit: str = ""
    digits: int = DIGITS
    factor: float = 1.0
    at: Callable[[Any], Mapping[str, Any]] | None = None


def optional() -> Any:
    """Declare a field whose key is left out while it is None."""
    return field(default=None, kw_only=True, metadata={"is_optional": True})


def under_key(key: str) -> Any:
    """Declare a field whose key is not its name."""
    return field(metadata={"key": key})


def declared_figures(owner: Any, *names: str, path: tuple = (), key: str = "") -> Iterator[Figure]:
    """Yield the figures of a dataclass in the order of its fields, or only those of the named fields."""
    for entry in fields(owner):
        (shown,), value = getattr(entry.type, "__metadata__", [None]), getattr(owner, entry.name)
        if shown is None or value is None or (names and entry.name not in names):
            continue
        own = (*path, entry.name)
        if shown.at:
            items = [(name, value[index], (*own, *index)) for name, index in shown.at(value).items()]
        elif isinstance(value, dict):
            items = [(name, item, (*own, name)) for name, item in value.items()]
        else:
            items = [(key, value, own)]
        for name, item, place in items:
            if shown.label:
                label = shown.label.format(key=name, **vars(owner))
                yield Figure(label, item, shown.unit, shown.digits, shown.factor, place)
            else:
                yield from declared_figures(item, path=place, key=name)


def as_plain(value: Any) -> Any:
    """Turn dataclasses into dicts, arrays into lists, and a number that is not finite into None."""
    if is_dataclass(value):
        keeps_all = getattr(value, "keeps_empty_keys", False)
        shown = [
            entry
            for entry in fields(value)
            if keeps_all or not entry.metadata.get("is_optional") or getattr(value, entry.name) is not None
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
    # Each is under its figure's keys, with dots between them.
    checks: dict[str, Check] | None = field(default=None, kw_only=True, metadata={"is_optional": True})

    def __post_init__(self) -> None:
        self.update(as_plain(self))

    def figures(self) -> Iterator[Figure]:
        return declared_figures(self)

    def table(self) -> list[list[str]]:
        """Return a header, and a row for each figure."""
        rows = [COLUMNS]
        for figure in self.figures():
            row = figure.row(self.get("model_error"))
            if check := self._check_of(figure):
                row[-1] = "; ".join(filter(None, [row[-1], check.note]))
            rows.append(row)
        return rows

    def _check_of(self, figure: Figure) -> Check | None:
        keys = (".".join(map(str, figure.path[:length])) for length in range(len(figure.path), 0, -1))
        return next((self.checks[key] for key in keys if self.checks and key in self.checks), None)


def _under(nested: Any, path: tuple) -> Any:
    """Return what lies under these keys and indices, or None."""
    try:
        return reduce(getitem, path, nested) if path else None
    except (KeyError, IndexError, TypeError):
        return None


def _rounded(number: float, digits: int) -> str:
    """Write a number to these significant digits, and with an exponent only if it is very large or small."""
    if not 1e-4 <= abs(number) < 1e7:
        return f"{number:.{digits}g}"
    decimals = digits - 1 - math.floor(math.log10(abs(number)))
    return f"{round(number, decimals):.{max(0, decimals)}f}"
