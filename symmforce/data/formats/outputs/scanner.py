"""Walking through a text output, in which certain lines announce what follows."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

import numpy as np

from symmforce.data.formats.outputs.steps import Job, Step, Steps
from symmforce.data.formats.text import excerpt, numbered_lines, open_text, parse_real
from symmforce.errors import InputError

Handler = TypeVar("Handler", bound=Callable[[Any, str], None])

# Fortran leaves no space before the minus sign of a number that fills its field.
_REAL = re.compile(r"[-+−]?(?<![\d.])\d*+\.\d++(?:[eEdD][-+]?\d++)?+(?!\.)")
_MAX_HEADING_LINES = 12  # between the line that announces a table and its first row


def on(pattern: str) -> Callable[[Handler], Handler]:
    """Have a method called with each line that starts with the pattern. Runs of spaces count as one."""

    def mark(method: Handler) -> Handler:
        method.pattern = pattern  # type: ignore[attr-defined]
        return method

    return mark


def reals(line: str, count: int | None = None) -> list[float]:
    """The numbers with a decimal point in a line. A field that overflowed or is NaN makes them too few."""
    values = [parse_real(word) for word in _REAL.findall(line)]
    if not values or (count is not None and len(values) != count):
        raise ValueError(f"{excerpt(line, 80)} lacks a number, or has one too many")
    return values


def integers(line: str) -> list[int]:
    """The whole numbers that stand as words in a line."""
    return [int(word) for word in re.findall(r"(?<![^\s=(])-?\d+(?![^\s;)])", line)]


def table(rows: list[str], width: int = 3) -> np.ndarray:
    return np.array([reals(row, width) for row in rows]).reshape(-1, width)


class _EndOfFile(Exception):
    """The file ends where more had to follow."""


class Scanner:
    """The base of a reader, whose methods are marked with `on` and fill `step` and `job`."""

    first_line: ClassVar[str]  # the pattern of a line that starts a job
    last_line: ClassVar[str]  # the pattern of a line that only a finished job has

    def __init__(self, path: str) -> None:
        self.path = path
        self.steps = Steps()
        self.step = Step()
        self.line_number = 0
        self.is_running = False
        self._put_back: str | None = None
        self._unreadable: str | None = None  # one reason for all such steps, which names the first
        self.reset()

    def reset(self) -> None:
        """Forget the job before. Readers add their own state."""
        self.job = Job()

    @classmethod
    def read(cls, path: str) -> Steps:
        return cls(path)._scan()

    def _scan(self) -> Steps:
        marked = {
            name: method.pattern for name, method in vars(type(self)).items() if hasattr(method, "pattern")
        }
        patterns = {"_start_job": self.first_line, "_finish_job": self.last_line} | marked
        markers = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items()))
        with open_text(self.path) as stream, suppress(_EndOfFile):
            self._lines = self._whole_lines(numbered_lines(stream, self.path))
            while True:
                line = self.next_line()
                if marker := markers.match(line):
                    self._handle(str(marker.lastgroup), line)
        self._break_off()
        return self.steps

    def begin_step(self) -> None:
        """Note that something is being computed for the current geometry."""
        self.step.has_begun = True
        self.is_running = True

    def end_step(self) -> None:
        """Keep or count the step. The next one has no positions until the file gives them."""
        if self.step.has_begun:
            self.complete_step()
            self.steps.add(self.step, self.job)
        self.step = Step()

    def complete_step(self) -> None:
        """Settle whatever a reader can judge only when it has seen the whole step."""

    def next_line(self) -> str:
        """The next line that is not blank, with single spaces between its words."""
        line = self._put_back or next(self._lines, None)
        self._put_back = None
        if line is None:
            raise _EndOfFile
        return line

    def find(self, pattern: str) -> str:
        """The first of the next few lines that starts with the pattern."""
        for _ in range(_MAX_HEADING_LINES):
            if re.match(pattern, line := self.next_line()):
                return line
        raise ValueError("the values that were announced above are missing")

    def rows(self, pattern: str) -> list[str]:
        """The rows of the next table, each of which starts with the pattern."""
        return [self.find(pattern), *self.following(pattern)]

    def following(self, pattern: str) -> list[str]:
        """The next lines, for as long as they start with the pattern."""
        lines = []
        while re.match(pattern, line := self.next_line()):
            lines.append(line)
        self._put_back = line
        return lines

    def numbers(self, count: int, width: int = 3) -> np.ndarray:
        """(count, width) the next table, whose heading holds no decimal number."""
        first = self.find(r".*\d\.\d")
        return table([first, *(self.next_line() for _ in range(count - 1))], width)

    def _whole_lines(self, lines: Iterator[tuple[int, str]]) -> Iterator[str]:
        for number, line in lines:
            self.line_number = number
            text = " ".join(line.lstrip("\ufeff").split())
            # A line without its end may stop in the middle of a number.
            if text and (line.endswith("\n") or self.is_whole(text)):
                yield text

    def is_whole(self, line: str) -> bool:
        """Whether the file's last line can be trusted although no line break follows it."""
        return re.match(self.last_line, line) is not None

    def _handle(self, method: str, line: str) -> None:
        start = self.line_number
        try:
            getattr(self, method)(line)
        except InputError:  # It is about another file, and names that.
            raise
        except (ValueError, IndexError) as error:
            if not self.step.has_begun:
                cause = (
                    error if isinstance(error, ValueError) else f"{excerpt(line)} is not in the usual form"
                )
                raise InputError(f"{self.path}, from line {start}: {cause}") from None
            self._unreadable = self._unreadable or f"with unreadable numbers (the first from line {start})"
            self.step.fault = self.step.fault or self._unreadable

    def _start_job(self, line: str) -> None:
        self._break_off()
        self.reset()

    def _finish_job(self, line: str) -> None:
        self.end_step()
        self.is_running = False

    def _break_off(self) -> None:
        self.steps.is_cut_off |= self.is_running
        if self.step.has_begun:
            self.complete_step()
            self.steps.add_last(self.step, self.job)
        self.step = Step()
        self.is_running = False
