"""Lines and numbers of text files, for the formats that we parse ourselves."""

import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import TextIOWrapper

from ase.io.formats import open_with_compression

from symmforce.errors import InputError
from symmforce.limits import MAX_LINE_LENGTH

NumberedLine = tuple[int, str]  # counted from 1

_PYTHON_SPELLING = str.maketrans("dD−", "ee-")


class CutOffError(InputError):
    """The file ends inside a frame."""


@contextmanager
def open_text(path: str) -> Iterator[TextIOWrapper]:
    """Open a plain or compressed file. Any failure to read it becomes an InputError."""
    try:
        # Everything that a fit uses is ASCII, so a stray byte in a remark need not stop it.
        with TextIOWrapper(open_with_compression(path, "rb"), "utf-8-sig", errors="replace") as stream:
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = (
            getattr(error, "strerror", None) or "it is damaged or cut off, or not compressed as its name says"
        )
        raise InputError(f"{path}: cannot read it: {cause}") from error


def read_text(path: str) -> str:
    """The whole of a small file."""
    with open_text(path) as stream:
        return "".join(line for _, line in numbered_lines(stream, path))


def numbered_lines(stream: TextIOWrapper, path: str) -> Iterator[NumberedLine]:
    """The stream's lines, never holding more of one than the limit allows."""
    for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if "\0" in line:
            raise InputError(f"{path}, line {number}: this is binary data, not UTF-8 text")
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path}, line {number}: longer than the limit of {MAX_LINE_LENGTH:,} characters"
            )
        yield number, line


def parse_real(word: str) -> float:
    """Like `float`, but also for Fortran's 1.0D+01 and a typographic minus."""
    if "_" not in word:  # Python alone reads 1_0 as ten
        try:
            return float(word)
        except ValueError:
            with suppress(ValueError):
                return float(word.translate(_PYTHON_SPELLING))
    raise ValueError(f"{excerpt(word)} is not a number")


def parse_reals(text: str) -> list[float]:
    """The numbers in `text`, whatever brackets and commas stand between them."""
    return [parse_real(word) for word in re.findall(r"[^\s,;\[\]{}()]+", text)]


def excerpt(value: object, length: int = 50) -> str:
    """A value quoted for a message: short, and on one line."""
    text = " ".join(str(value)[: 20 * length].split())
    return repr(text if len(text) <= length else text[:length] + "...")
