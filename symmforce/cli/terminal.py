"""Everything that the commands print. Text from users' files stays text: no markup, no escape codes."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from symmforce.errors import DataWarning, UncertaintyWarning
from symmforce.labels import LABELS

if TYPE_CHECKING:
    from symmforce.results import Result


def is_silent_process() -> bool:
    """Under `torchrun`, rank 0 alone prints."""
    return "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0"


def say(text: str, stream: TextIO | None = None) -> None:
    if is_silent_process():
        return
    stream = stream or sys.stdout
    text = "".join(
        letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text
    )
    print(text, file=stream, flush=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def say_errors(sets: Mapping[str, Mapping[str, Any]]) -> None:
    """A table of `metrics.errors` for each named set."""
    rows = [["set", "label", "frames", "RMSE", "MAE", "unit"]]
    for name, table in sets.items():
        for label in LABELS:
            if row := table.get(label):
                counted = f"{row['frames']} of {table['frames']}"
                rows.append([name, label, counted, f"{row['rmse']:.4g}", f"{row['mae']:.4g}", row["unit"]])
    say_table(rows)


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), sys.stderr)


@contextmanager
def showing_messages() -> Iterator[None]:
    """Show the library's log and warnings as plain lines on standard error."""
    logger = logging.getLogger("symmforce")
    handler = _ToStandardError()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(action="default", category=DataWarning):
            warnings.simplefilter("default", UncertaintyWarning)
            warnings.showwarning = lambda message, *_: say(f"Warning: {message}", sys.stderr)  # type: ignore[assignment]
            yield
    finally:
        logger.removeHandler(handler)


def run_with_page(
    workflow: Callable[..., "Result"], page: Path | None, default: Path, overwrite: bool, as_json: bool
) -> None:
    """Run a workflow that takes its page and `overwrite`. Under its default name, a page of ours is replaced.

    The figures go to the standard output, and the notes and the page's name to the standard error.
    """
    from symmforce.report.html import is_our_page  # It brings matplotlib, which is slow to import.

    with redirect_stdout(sys.stderr):  # A calculator may print.
        found = workflow(page or default, overwrite=overwrite or (not page and is_our_page(default)))
    if as_json:
        say_json(found)
    else:
        say_table(found.table())
    for line in (*found.notes, f"Wrote {page or default}"):
        say(line, sys.stderr)
