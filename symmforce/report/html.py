"""One HTML file with everything in it, and no script. Every text goes in through `escape`."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from io import BytesIO
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from symmforce.files import FilePath, replacing
from symmforce.results import Result

MAX_ROWS = 200  # of a table
DPI = 120
HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="SymmForce">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h1, td { overflow-wrap: anywhere; }
h2 { margin: 1.6em 0 0.2em; }
p { margin: 0.3em 0 0.8em; color: #444; }
strong { color: #a33; font-weight: 500; }
img { max-width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; margin-bottom: 1em; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2em 1.4em 0.2em 0; border-bottom: 1px solid #ddd; text-align: left; }
</style>"""


def write_page(path: FilePath, title: str, sections: Iterable[str]) -> None:
    """`sections` may be a generator, whose figures are then drawn in matplotlib's default style."""
    with matplotlib.style.context("default"), np.errstate(all="ignore"):
        parts = [HEAD, tag("title", title), tag("h1", title), *sections, "</html>\n"]
    with replacing(path) as temporary:
        temporary.write_text("\n".join(parts), "utf-8", errors="replace")


def is_our_page(path: Path) -> bool:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(len(HEAD)) == HEAD
    except OSError:
        return False


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def heading(title: str, explanation: str) -> str:
    return tag("h2", title) + tag("p", explanation)


def table(header: Iterable[str], rows: Sequence[Iterable[str]]) -> str:
    lines = ["".join(tag("th", cell) for cell in header)]
    lines += ["".join(tag("td", cell) for cell in row) for row in rows[:MAX_ROWS]]
    rest = tag("p", f"And {len(rows) - MAX_ROWS} more.") if len(rows) > MAX_ROWS else ""
    return "<div><table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>" + rest


def findings(result: Result) -> str:
    """A workflow's notes, and the columns of its table that hold anything."""
    columns = [column for column in zip(*result.table(), strict=True) if any(column[1:])]
    if not columns:
        return verdict(result.notes, "There are no figures.")
    header, *rows = zip(*columns, strict=True)
    has_notes = header[-1] == "note" and any(row[-1] and not row[-1].startswith("checked") for row in rows)
    fine = "Mind the notes beside the figures." if has_notes else "No check speaks against these figures."
    return verdict(result.notes, fine) + table(header, rows)


def verdict(doubts: Iterable[str], otherwise: str) -> str:
    return "".join(tag("strong", doubt) + "<br>" for doubt in doubts) or tag("p", otherwise)


def image(figure: Figure, description: str) -> str:
    figure.savefig(picture := BytesIO(), format="png", dpi=DPI, metadata={"Software": None})
    source = "data:image/png;base64," + b64encode(picture.getvalue()).decode()
    return f'<img alt="{escape(description)}" width="{100 * figure.get_figwidth():.0f}" src="{source}">'
