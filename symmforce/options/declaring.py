"""How an option is declared, and how the values that a user gives are checked."""

import ast
import difflib
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, field, fields
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from symmforce.errors import InputError

Group = TypeVar("Group")
Vector = tuple[float, float, float]
Counts = tuple[int, int, int]
CellFreedom = Literal["isotropic", "axes", "full"]
LISTED = "elements", "cell", "swap", "figures", "surface", "between"  # In Python, these texts may be lists.
MAX_FIELD = 100.0  # V/Å, which is far more than any atom withstands


class OnResume(Enum):
    """What becomes of an option when a run goes on. Each group declares one, and a field may differ."""

    FIXED = "It keeps the value that the run began with, and another is refused."
    CHANGEABLE = "It keeps its value, unless another is given."
    OF_THE_MACHINE = "It is not kept."


def option(
    default: Any,
    text: str,
    low: float | None = None,
    high: float | None = None,
    on_resume: OnResume | None = None,
) -> Any:
    """A field with its help text and, for a number, its inclusive range."""
    return field(default=default, metadata={"help": text, "low": low, "high": high, "on_resume": on_resume})


def with_fields(extra: Mapping[str, tuple[Any, Any]]) -> Callable[[type[Group]], type[Group]]:
    """Add fields, each given as its type and its default, to a class that is about to become a dataclass."""

    def add(group: type[Group]) -> type[Group]:
        for name, (kind, default) in extra.items():
            group.__annotations__[name] = kind
            setattr(group, name, default)
        return group

    return add


def choose(group: type[Group], values: Mapping[str, Any], origin: str = "") -> Group:
    """One group of options, checked, from a mapping that may hold others too. None means the default."""
    given = [entry for entry in fields(group) if values.get(entry.name) is not None]  # type: ignore[arg-type]
    return group(**{entry.name: checked_value(entry, values[entry.name], origin) for entry in given})


def refuse_unknown(names: Iterable[str], groups: Iterable[type], origin: str = "") -> None:
    known = [entry.name for group in groups for entry in fields(group)]
    for name in names:
        if name not in known:
            hint = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise InputError(f"{origin}unknown option {name!r}{hint}")


def value_type(entry: Field) -> Any:
    """A field's type without its `| None`."""
    if get_origin(entry.type) in (Union, UnionType):
        return next(kind for kind in get_args(entry.type) if kind is not NoneType)
    return entry.type


def checked_value(entry: Field, value: Any, origin: str = "") -> Any:
    kind = value_type(entry)
    if entry.name in ("ions", "isotope") and isinstance(value, Mapping):
        value = ",".join(f"{symbol}={number}" for symbol, number in value.items())
    if kind is str and entry.name in LISTED and not isinstance(value, str):
        value = ",".join(map(str, value)) if isinstance(value, Iterable) else str(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind in (int, float):
        low, high = entry.metadata["low"], entry.metadata["high"]
        wanted = f"{'a whole number' if kind is int else 'a number'} from {low:g} to {high:g}"
        is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        if is_number and not isinstance(value, bool) and low <= value <= high:
            return kind(value)
    elif kind == Vector:
        wanted = f"three numbers from {-MAX_FIELD:g} to {MAX_FIELD:g}"
        parts = list(value) if isinstance(value, Iterable) else []
        if len(parts) == 3 and all(isinstance(x, numbers.Real) and abs(float(x)) <= MAX_FIELD for x in parts):
            return tuple(map(float, parts))
    elif kind == Counts:
        low, high = entry.metadata["low"], entry.metadata["high"]
        wanted = f"three whole numbers from {low:g} to {high:g}"
        parts = list(value) if isinstance(value, Iterable) else [value] * 3
        if len(parts) == 3 and all(isinstance(n, numbers.Integral) and low <= n <= high for n in parts):
            return tuple(map(int, parts))
    elif kind is dict:
        wanted = "given as NAME=VALUE"
        if isinstance(value, Mapping):
            return dict(value)
        texts = [value] if isinstance(value, str) else value
        if isinstance(texts, list | tuple) and all(re.match(r"\s*\w+\s*=", str(text)) for text in texts):
            pairs = (text.split("=", 1) for text in texts)
            return {name.strip(): _literal(text.strip()) for name, text in pairs}
    elif kind in (bool, str):
        wanted = "true or false" if kind is bool else "text"
        if isinstance(value, kind):
            return value
    else:
        wanted = "one of " + ", ".join(get_args(kind))
        if isinstance(value, str) and value in get_args(kind):
            return value
    raise InputError(f"{origin}{entry.name} must be {wanted}, not {value!r}")


def _literal(text: str) -> Any:
    """Return the number, truth value, list or dict that a text spells, or else the text."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are given, since None stands for the default."""
    return {name: value for name, value in values.items() if value is not None}
