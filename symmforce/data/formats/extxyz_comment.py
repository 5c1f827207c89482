"""The `key=value` pairs on the second line of an extxyz frame.

Faults are ValueErrors without a place; the caller knows the file and the line.
"""

import json
import re
from typing import Any

import numpy as np

from symmforce.data.formats.text import excerpt, parse_real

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
_MEANINGFUL_PAIR = re.compile(r"(lattice|properties|energy)\s*=", re.IGNORECASE)


def parse_comment_line(line: str) -> dict[str, Any]:
    """The line's fields. The free text of a plain .xyz file becomes the one field `comment`."""
    line = line.strip()
    if "=" in line:
        try:
            return {key: _typed(key, text) for key, text in _split_pairs(line).items()}
        except ValueError:
            if _MEANINGFUL_PAIR.search(line):
                raise
    return {"comment": line} if line else {}


def _split_pairs(line: str) -> dict[str, tuple[str, bool]]:
    """Each key's text, and whether that is a list in brackets."""
    pairs: dict[str, tuple[str, bool]] = {}
    position = 0
    while position < len(line):
        match = _PAIR.match(line, position)
        if match is None:
            raise ValueError(f"expected key=value at {excerpt(line[position:])}")
        position = match.end()
        key = match["key"]
        if len(key) > 1 and key[0] == key[-1] == '"':
            key = _unescape(key[1:-1])
        kind = match.lastgroup or "key"
        text = {"key": "T", "equals": ""}.get(kind, match[kind])
        if kind == "quoted":
            text = _unescape(text)
        elif kind == "bare" and text.startswith('"'):
            raise ValueError(f"the quotation mark after {excerpt(key + '=')} is not closed")
        value = (text, kind == "list")
        if pairs.setdefault(key, value) != value:
            raise ValueError(f"{excerpt(key)} is given twice, with different values")
    return pairs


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
