"""One HTML file with everything in it, and no script. Every text goes in through `escape`."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from io import BytesIO

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from symmforce import __version__
from symmforce.compute import Compute
from symmforce.files import FilePath, replacing
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import error_sums, label_pairs, sums_of, tabulate
from symmforce.labels import FORCES, LABELS, labels_to_show
from symmforce.potential import Potential
from symmforce.report import plots
from symmforce.report.plots import Sets

WORST = 10  # frames that are listed for each label
MAX_ROWS = 200  # of a table
DPI = 120
HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h1, td { overflow-wrap: anywhere; }
h2 { margin: 1.6em 0 0.2em; }
p { margin: 0.3em 0 0.8em; color: #444; }
img { max-width: 100%; }
div { overflow-x: auto; }
table { border-collapse: collapse; margin-bottom: 1em; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2em 1.4em 0.2em 0; border-bottom: 1px solid #ddd; text-align: left; }
</style>"""
COLUMNS = {name: f"{name}, {label.error_unit}" for name, label in LABELS.items()}


def write_report(path: FilePath, title: str, model: Potential, sets: Sets, compute: Compute) -> None:
    with matplotlib.style.context("default"), np.errstate(all="ignore"):
        parts = [
            HEAD,
            _tag("title", title),
            _tag("h1", title),
            *_sections(model, sets, compute),
            "</html>\n",
        ]
    with replacing(path) as temporary:
        temporary.write_text("\n".join(parts), "utf-8", errors="replace")


def _sections(model: Potential, sets: Sets, compute: Compute) -> Iterator[str]:
    evaluator = Evaluator(model, compute)
    sizes = f"cutoff {model.cutoff:g} Å; {model.summary()['parameters']:,} weights"
    yield _tag(
        "p",
        f"{' '.join(model.elements)}; {sizes}. SymmForce {__version__}.",
    )
    yield _heading("Errors", "RMSE / MAE. Only frames that were not trained on show what to expect.")
    yield _by_group(sets, by_type=False)
    if history := model.metadata.get("history"):
        yield _heading(
            "Learning curves", "A validation error that is still falling at the end asks for more time."
        )
        yield _image(plots.learning_curves(history), "Learning curves")
    yield _heading(
        "Model against labels", "Energies are per atom, above the model's offsets for the elements."
    )
    yield _image(
        plots.parity(sets, dict(zip(model.numbers, model.offsets.tolist(), strict=True))), "Parity plots"
    )
    yield _heading("Errors by element", "RMSE / MAE of the force components.")
    yield _by_element(model, sets)
    yield _heading("Errors by config_type", "RMSE / MAE.")
    yield _by_group(sets, by_type=True)
    yield _heading(
        "Worst frames", "By RMSE. The index counts from 0, as in ASE. Look here for faulty labels."
    )
    yield from _worst(sets)
    if figure := plots.uncertainty(sets):
        yield _heading("Uncertainty against error", "On new frames, points should scatter about the line.")
        yield _image(figure, "Force error against uncertainty")
    distances = plots.distances_by_pair(
        evaluator, [frame for members in sets.values() for frame, _ in members]
    )
    advice = "There they should rise inwards. Unless the data has dimers, the rest is extrapolation."
    yield _heading(
        "Dimer curves", f"Of up to {plots.MAX_PAIRS} pairs. Grey is closer than in these frames. {advice}"
    )
    yield _image(plots.dimers(evaluator, distances), "Dimer curves")
    yield _heading("Radial functions", "As learned, over a histogram of these frames' distances.")
    yield _image(plots.radial_functions(evaluator, distances), "Radial functions")


def _columns(sets: Sets) -> dict[str, str]:
    present = (name for members in sets.values() for frame, _ in members for name in frame.labels)
    return {name: COLUMNS[name] for name in labels_to_show(present)}


def _by_group(sets: Sets, by_type: bool) -> str:
    groups = defaultdict(list)
    for set_name, members in sets.items():
        for frame, outputs in members:
            key = (frame.config_type or "(none)", set_name) if by_type else (set_name,)
            groups[key].append(error_sums(frame, outputs))
    rows, columns = [], _columns(sets)
    for key in sorted(groups):
        table = tabulate(groups[key])
        rows.append([*key, str(table["frames"]), *(_errors(table, label) for label in columns)])
    names = ["config_type", "set"] if by_type else ["set"]
    return _table([*names, "frames", *columns.values()], rows)


def _by_element(model: Potential, sets: Sets) -> str:
    groups = defaultdict(list)
    for name, members in sets.items():
        for frame, outputs in members:
            if frame.forces is not None:
                given, predicted = label_pairs(frame, outputs)[FORCES.name]
                for number in np.unique(frame.atoms.numbers):
                    groups[number, name].append(sums_of((predicted - given)[frame.atoms.numbers == number]))
    rows = []
    for (number, name), sums in sorted(groups.items()):
        errors = _errors(tabulate({FORCES.name: part} for part in sums), FORCES.name)
        atoms = round(sum(count for count, _, _ in sums) / FORCES.components)
        rows.append([model.elements[model.numbers.index(number)], name, str(atoms), errors])
    return _table(["element", "set", "atoms", COLUMNS[FORCES.name]], rows)


def _worst(sets: Sets) -> Iterator[str]:
    frames = [
        (name, frame, tabulate([error_sums(frame, outputs)]))
        for name in sets
        for frame, outputs in sets[name]
    ]
    columns = _columns(sets)
    for label in ("forces", "energy"):
        ranked = sorted(
            (entry for entry in frames if label in entry[2]), key=lambda entry: -entry[2][label]["rmse"]
        )
        rows = [
            [frame.file, str(frame.index), name, frame.config_type, frame.atoms.get_chemical_formula()]
            + [_number(table[each]["rmse"]) if each in table else "" for each in columns]
            for name, frame, table in ranked[:WORST]
        ]
        if rows:
            yield _tag("h3", f"In {label}") + _table(
                ["file", "index", "set", "config_type", "atoms", *columns.values()], rows
            )


def _errors(table: dict, label: str) -> str:
    return " / ".join(_number(table[label][kind]) for kind in ("rmse", "mae")) if label in table else ""


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= value < 1e6 else f"{value:.3g}"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _heading(title: str, explanation: str) -> str:
    return _tag("h2", title) + _tag("p", explanation)


def _table(header: Iterable[str], rows: Sequence[Iterable[str]]) -> str:
    lines = ["".join(_tag("th", cell) for cell in header)]
    lines += ["".join(_tag("td", cell) for cell in row) for row in rows[:MAX_ROWS]]
    rest = _tag("p", f"And {len(rows) - MAX_ROWS} more.") if len(rows) > MAX_ROWS else ""
    return "<div><table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>" + rest


def _image(figure: Figure, description: str) -> str:
    figure.savefig(picture := BytesIO(), format="png", dpi=DPI, metadata={"Software": None})
    source = "data:image/png;base64," + b64encode(picture.getvalue()).decode()
    return f'<img alt="{escape(description)}" width="{100 * figure.get_figwidth():.0f}" src="{source}">'
