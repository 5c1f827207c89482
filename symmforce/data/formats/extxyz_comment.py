"""The `key=value` pairs on the second line of an extxyz frame.

Faults are ValueErrors without a place; the caller knows the file and the line.
"""

import json
import re
from typing import Any

import numpy as np

from symmforce.data.formats.text import excerpt, parse_real
from symmforce.data.keys import meaning_of
from symmforce.data.units import find_unit

BOOLEANS = {"T": True, "F": False} | {
    spelling(word): word == "true"
    for word in ("true", "false")
    for spelling in (str.lower, str.title, str.upper)
}
MATRIX_KEYS = ("stress", "virial")  # ASE writes these as nine numbers, column by column
JSON_PREFIX = "_JSON "

_KEY = r""" "(?:[^"\\]++|\\.)*+" | [^\s=]++ """
_END = r"(?=[\s,;]|$)"
_PAIR = re.compile(
    rf"""
    (?P<key>{_KEY})
    (?: \s*+ (?P<equals>=)
        (?: (?=\s++(?:{_KEY})\s*+=)                       # no value: ASE's way to write an empty string
          | \s*+ (?: "(?P<quoted>(?:[^"\\]++|\\.)*+)"{_END}
                   | "(?P<literal>[^"]*+)"{_END}          # ends in a backslash, as a Windows folder does
                   | ['‘“](?P<single>[^'‘’“”]*+)['’”]{_END}
                   | (?P<list>[\[{{](?:[^\[\]{{}}]|[\[{{][^\[\]{{}}]*+[\]}}])*+[\]}}]){_END}
                   | (?P<number>[-+.\deEdD]++)(?=[,;][A-Za-z_]\w*+\s*+=)   # i=1,E=-17.1
                   | (?P<bare>\S*+)
        ) )
    )? [\s,;]*+
    """,
    re.VERBOSE,
)
_INTEGERS = re.compile(r"(?:[-+]?\d{1,19}+(?: |$))++")
# A D exponent needs a point or a sign, so that a name such as 3d5 stays a name.
_REALS = re.compile(
    r"""(?: [-+−]? (?: (?:\d++\.\d*+|\.\d++) (?:[ed][-+−]?\d++)?
                     | \d++ (?:e[-+]?\d++|d[-+]\d++)?
                     | nan | infinity | inf )
        (?:\ |$) )++""",
    re.IGNORECASE | re.VERBOSE,
)
_VALUE_WITH_UNIT = re.compile(r"([-+−\d.eEdD,\s]*[\d.])\s*([(\[]?[A-Za-z].*)")
_AROUND_UNIT = "()[],;"
_MEANINGFUL_PAIR = re.compile(r"(lattice|properties|energy)\s*=", re.IGNORECASE)


def parse_comment_line(line: str) -> dict[str, Any]:
    """The line's fields. The free text of a plain .xyz file becomes the one field `comment`."""
    line = line.strip()
    if "=" in line:
        try:
            pairs = _with_units_apart(_split_pairs(line))
            return {key: _typed(key, text) for key, text in pairs.items()}
        except ValueError:
            if _MEANINGFUL_PAIR.search(line):
                raise
    return {"comment": line} if line else {}


def _split_pairs(line: str) -> dict[str, tuple[str, bool]]:
    """Each key's text, and whether that is a list in brackets."""
    pairs: dict[str, tuple[str, bool]] = {}
    position = 0
    previous = ""
    while position < len(line):
        match = _PAIR.match(line, position)
        if match is None:
            raise ValueError(f"expected key=value at {excerpt(line[position:])}")
        position = match.end()
        key = match["key"]
        if len(key) > 1 and key[0] == key[-1] == '"':
            key = _unescape(key[1:-1])
        kind = match.lastgroup or "key"
        if kind == "key" and _is_unit_of(previous, key):  # as in energy=3.98 Ha
            _declare_unit(pairs, previous, key)
            continue
        previous = key
        text = {"key": "T", "equals": ""}.get(kind, match[kind])
        if kind == "quoted":
            text = _unescape(text)
        elif kind == "bare" and text.startswith('"'):
            raise ValueError(f"the quotation mark after {excerpt(key + '=')} is not closed")
        value = (text, kind == "list")
        if pairs.setdefault(key, value) != value:
            raise ValueError(f"{excerpt(key)} is given twice, with different values")
    return pairs


def _with_units_apart(pairs: dict[str, tuple[str, bool]]) -> dict[str, tuple[str, bool]]:
    """The pairs, with `energy="3.98 Ha"` and `energy=3.98Ha` as `energy=3.98 energy_unit=Ha`."""
    for key, (text, is_list) in list(pairs.items()):
        match = _VALUE_WITH_UNIT.fullmatch(text) if meaning_of(key) else None
        if match and _is_unit_of(key, match[2]):
            pairs[key] = match[1], is_list
            _declare_unit(pairs, key, match[2])
    return pairs


def _is_unit_of(key: str, word: str) -> bool:
    meaning = meaning_of(key)
    return meaning is not None and find_unit(word.strip(_AROUND_UNIT), meaning.form) is not None


def _declare_unit(pairs: dict[str, tuple[str, bool]], key: str, word: str) -> None:
    value = word.strip(_AROUND_UNIT), False
    if pairs.setdefault(f"{key}_unit", value) != value:
        raise ValueError(f"{excerpt(key)} is given two different units")


def _unescape(text: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", text) if "\\" in text else text


def _typed(key: str, source: tuple[str, bool]) -> Any:
    text, is_list = source
    if key.lower() == "uid" and not text.startswith(JSON_PREFIX):  # a name, even if all digits
        return text
    value = _parse_list(text) if is_list else parse_value(text)
    if key in MATRIX_KEYS and isinstance(value, np.ndarray) and value.shape == (9,):
        return value.reshape(3, 3, order="F")
    return value


def _parse_list(text: str) -> Any:
    value = parse_value(re.sub(r"[\[\]{}]", " ", text))
    if isinstance(value, str):
        return text
    rows = re.findall(r"[\[{]([^\[\]{}]*)[\]}]", text[1:-1])
    lengths = {len(row.replace(",", " ").split()) for row in rows}
    if len(lengths) == 1 and np.size(value) == len(rows) * lengths.pop():
        return np.reshape(value, (len(rows), -1))
    return value


def parse_value(text: str) -> Any:
    """A number, a boolean, an array of either, a JSON value, or else the text itself."""
    if text.startswith(JSON_PREFIX):
        return _parse_json(text)
    words = text.rstrip(";").replace(",", " ").split()
    values: list[Any]
    if not words:
        return text
    joined = " ".join(words)
    if _INTEGERS.fullmatch(joined) and all(abs(int(word)) < 2**63 for word in words):
        values = [int(word) for word in words]
    elif _REALS.fullmatch(joined):
        values = list(map(parse_real, words))
    elif all(word in BOOLEANS for word in words):
        values = [BOOLEANS[word] for word in words]
    else:
        return text
    return values[0] if len(values) == 1 else np.array(values)


def _parse_json(text: str) -> Any:
    try:
        value = json.loads(text.removeprefix(JSON_PREFIX))
    except (ValueError, RecursionError):
        return text
    try:
        array = np.array(value)
    except ValueError:  # ragged
        return value
    return array if array.ndim and array.dtype.kind in "ifb" else value
