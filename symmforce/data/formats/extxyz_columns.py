"""The atom lines of an extxyz frame, as its `Properties` declares them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from symmforce.data.formats.species import parse_species
from symmforce.data.formats.text import NumberedLine, excerpt, parse_real
from symmforce.data.keys import may_be_forces
from symmforce.errors import InputError

PLAIN_XYZ = "species:S:1:pos:R:3"

_SYMBOL_NAMES = {"species", "symbols", "symbol", "element", "elements"}
_NUMBER_NAMES = {"z", "numbers", "atomic_number", "atomic_numbers"}
_POSITION_NAMES = {"pos", "positions", "position", "coords", "coordinates"}
_LOGICALS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


@dataclass(frozen=True)
class Column:
    name: str  # "numbers" and "positions" for the structure itself, else as in the file
    width: int
    dtype: type
    parse: Callable[[str], Any]  # one word to one value; raises ValueError with the cause


def parse_logical(word: str) -> bool:
    try:
        return _LOGICALS[word.lower().strip(".")]
    except KeyError:
        raise ValueError(f"{excerpt(word)} is neither T nor F") from None


def _parse_finite(word: str) -> float:
    value = parse_real(word)
    if not math.isfinite(value):
        raise ValueError(f"{excerpt(word)} is not a finite number")
    return value


def _parse_integer(word: str) -> int:
    if re.fullmatch(r"[-+]?\d{1,18}(\.0*)?", word) is None:
        raise ValueError(f"{excerpt(word)} is not an integer")
    return int(word.partition(".")[0])


def _parse_symbol(word: str) -> int:
    """A species or, for a number in its place, that number negated."""
    return -int(word) if re.fullmatch(r"[1-9]\d{0,2}", word) else parse_species(word)


def _parse_atomic_number(word: str) -> int:
    number = _parse_integer(word)
    if not 0 < number < len(chemical_symbols):
        raise ValueError(f"{excerpt(word)} is not the atomic number of an element")
    return number


_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "R": (float, parse_real),
    "I": (int, _parse_integer),
    "L": (bool, parse_logical),
    "S": (object, str),
}


@lru_cache(maxsize=64)
def parse_properties(declaration: str) -> tuple[Column, ...]:
    """The columns of `name:type:width:...`. Raises ValueError with the cause."""
    fields = [field.strip() for field in declaration.rstrip(":,;").split(":")]
    if len(fields) % 3:
        raise ValueError(f"Properties={excerpt(declaration)} is not a list of name:type:width")
    columns = tuple(_column(*fields[start : start + 3]) for start in range(0, len(fields), 3))
    names = [column.name for column in columns]
    if len(set(names)) < len(names):
        raise ValueError(f"Properties={excerpt(declaration, 120)} declares a column twice")
    if "positions" not in names or not {"species", "numbers"}.intersection(names):
        raise ValueError(f"Properties={excerpt(declaration)} needs species:S:1 (or Z:I:1) and pos:R:3")
    return columns


def _column(name: str, kind: str, count: str) -> Column:
    kind = kind.upper()
    if not name or kind not in _TYPES or not re.fullmatch(r"[1-9]\d{0,6}", count):
        raise ValueError(f"Properties has {excerpt(f'{name}:{kind}:{count}')}, not name:R|I|S|L:width")
    width = int(count)
    if (kind, width) == ("S", 1) and name.lower() in _SYMBOL_NAMES:
        return Column("species", 1, int, _parse_symbol)
    if (kind, width) == ("I", 1) and name.lower() in _NUMBER_NAMES:
        return Column("numbers", 1, int, _parse_atomic_number)
    if kind in "RI" and width == 3 and name.lower() in _POSITION_NAMES:
        return Column("positions", 3, float, _parse_finite)
    if name in ("species", "numbers", "pos", "positions"):
        raise ValueError(f"Properties has {name}:{kind}:{width}; expected species:S:1, Z:I:1 and pos:R:3")
    if kind == "R" and may_be_forces(name):
        return Column(name, width, float, _parse_finite)
    return Column(name, width, *_TYPES[kind])


def parse_in_bulk(lines: list[str], columns: tuple[Column, ...]) -> list[np.ndarray]:
    """One (lines, width) array for each column. Fast, but its ValueError cannot say where a fault is."""
    if not lines:
        return [np.empty((0, column.width), column.dtype) for column in columns]
    # This comes first because the declared width, which sizes the table, may be absurd.
    if len(lines[0].split()) != sum(column.width for column in columns):
        raise ValueError("wrong number of columns")
    layout = [("", float if column.dtype is float else object, (column.width,)) for column in columns]
    table = np.loadtxt(lines, dtype=layout, comments=None, ndmin=1)
    if len(table) < len(lines):
        raise ValueError("a blank line")
    arrays = []
    for index, column in enumerate(columns):
        values = table[f"f{index}"]
        if column.dtype is not float:
            words = values.ravel().tolist()
            meanings = {word: column.parse(word) for word in set(words)}
            values = np.array([meanings[word] for word in words], column.dtype).reshape(values.shape)
        elif column.parse is _parse_finite and not np.isfinite(values).all():
            raise ValueError("not finite")
        arrays.append(values.copy())
    return arrays


def parse_word_by_word(rows: list[NumberedLine], columns: tuple[Column, ...], path: str) -> list[np.ndarray]:
    """The same for lines of the right length, with Fortran's exponents too. Names the line of a fault."""
    values: list[list[Any]] = [[] for _ in columns]
    for number, line in rows:
        words = iter(line.split())
        for column, parsed in zip(columns, values, strict=True):
            try:
                parsed.append([column.parse(next(words)) for _ in range(column.width)])
            except ValueError as error:
                raise InputError(f"{path}, line {number}: in {column.name}, {error}") from None
    return [np.array(parsed, column.dtype) for column, parsed in zip(columns, values, strict=True)]
