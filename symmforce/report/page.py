"""The page of `train` and `test`."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from symmforce import __version__
from symmforce.compute import Compute
from symmforce.files import FilePath
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import error_sums, label_pairs, sums_of, tabulate
from symmforce.labels import FORCES, LABELS
from symmforce.potential import Potential
from symmforce.report import plots
from symmforce.report.html import heading, image, table, tag, verdict, write_page
from symmforce.report.plots import Sets
from symmforce.report.structures import drawn
from symmforce.storage.outcome import shortcomings

ROUGH = 0.15  # of the forces' size
WORST = 10  # frames that are listed for each label
COLUMNS = {name: f"{name}, {label.error_unit}" for name, label in LABELS.items()}


def write_report(path: FilePath, title: str, model: Potential, sets: Sets, compute: Compute) -> None:
    write_page(path, title, _sections(model, sets, compute))


def _sections(model: Potential, sets: Sets, compute: Compute) -> Iterator[str]:
    evaluator = Evaluator(model, compute)
    sizes = f"cutoff {model.cutoff:g} Å; {model.summary()['parameters']:,} weights"
    yield _verdict(model, sets)
    yield tag("p", f"{' '.join(model.elements)}; {sizes}. SymmForce {__version__}.")
    yield image(
        drawn({"the first frame": next(frame.atoms for members in sets.values() for frame, _ in members)}),
        "A frame",
    )
    if (learning := model.metadata.get("learning")) and learning["tests"]:
        yield heading("Errors on new labels", "Each is of the model that had not seen that label yet.")
        yield image(plots.errors_on_new_labels(learning), "Error against the number of labels")
    yield heading("Errors", "RMSE / MAE. Only frames that were not trained on show what to expect.")
    yield _by_group(sets, by_type=False)
    if "train" in sets and model.metadata.get("training", {}).get("cross_validated"):
        expected = model.metadata["errors"]["valid"]
        figures = [
            f"{_errors(expected, name)} for {column}" for name, column in COLUMNS.items() if name in expected
        ]
        yield tag(
            "p", f"Those held out are too few or too alike. Cross-validation expects {'; '.join(figures)}."
        )
    if history := model.metadata.get("history"):
        yield heading(
            "Learning curves", "A validation error that is still falling at the end asks for more time."
        )
        yield image(plots.learning_curves(history), "Learning curves")
    yield heading(
        "Model against labels", "Energies are per atom, above the model's offsets for the elements."
    )
    yield image(
        plots.parity(sets, dict(zip(model.numbers, model.offsets.tolist(), strict=True))), "Parity plots"
    )
    yield heading("Errors by element", "RMSE / MAE of the force components.")
    yield _by_element(model, sets)
    if any(frame.config_type for members in sets.values() for frame, _ in members):
        yield heading("Errors by config_type", "RMSE / MAE.")
        yield _by_group(sets, by_type=True)
    yield heading("Worst frames", "By RMSE. The index counts from 0, as in ASE. Look here for faulty labels.")
    yield from _worst(sets)
    if figure := plots.uncertainty(sets):
        yield heading("Uncertainty against error", "On new frames, points should scatter about the line.")
        yield image(figure, "Force error against uncertainty")
    distances = plots.distances_by_pair(
        evaluator, [frame for members in sets.values() for frame, _ in members]
    )
    advice = "There they should rise inwards. Unless the data has dimers, the rest is extrapolation."
    yield heading(
        "Dimer curves", f"Of up to {plots.MAX_PAIRS} pairs. Grey is closer than in these frames. {advice}"
    )
    yield image(plots.dimers(evaluator, distances), "Dimer curves")
    yield heading("Radial functions", "As learned, over a histogram of these frames' distances.")
    yield image(plots.radial_functions(evaluator, distances), "Radial functions")


def _verdict(model: Potential, sets: Sets) -> str:
    """The force error to expect, and whatever speaks against the model."""
    doubts = [f"The model {shortcoming}."] if (shortcoming := shortcomings(model.metadata)) else []
    if model.metadata.get("learning", {}).get("stopped") == "max_labels":
        doubts.append("Learning stopped at --max-labels, before it had converged.")
    tested = tabulate(error_sums(*pair) for pair in sets.get("test", ()))
    expected = tested if FORCES.name in tested else model.metadata.get("errors", {}).get("valid", {})
    forces = [frame.forces for members in sets.values() for frame, _ in members if frame.forces is not None]
    if (
        FORCES.name not in expected
        or not forces
        or not (size := np.sqrt(np.mean(np.concatenate(forces) ** 2)))
    ):
        return verdict(doubts, "No frame with forces was held out, so the error on new ones is unknown.")
    error = expected[FORCES.name]["rmse"]
    share = error / FORCES.error_scale / size
    if share > ROUGH:
        doubts.append("That is rough. More frames, or a --baseline, would lower it.")
    amount = f"{_number(error)} {FORCES.error_unit}, or {share:.1%} of their size"
    answer = f"Forces on new frames like these are off by {amount}."
    return tag("h3", answer) + verdict(doubts, "No check speaks against the model.")


def _columns(sets: Sets) -> dict[str, str]:
    present = {name for members in sets.values() for frame, _ in members for name in frame.labels}
    return {name: column for name, column in COLUMNS.items() if name in present}


def _by_group(sets: Sets, by_type: bool) -> str:
    groups = defaultdict(list)
    for set_name, members in sets.items():
        for frame, outputs in members:
            key = (frame.config_type or "(none)", set_name) if by_type else (set_name,)
            groups[key].append(error_sums(frame, outputs))
    rows, columns = [], _columns(sets)
    for key in sorted(groups):
        errors = tabulate(groups[key])
        rows.append([*key, str(errors["frames"]), *(_errors(errors, label) for label in columns)])
    names = ["config_type", "set"] if by_type else ["set"]
    return table([*names, "frames", *columns.values()], rows)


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
        shown = _errors(tabulate({FORCES.name: part} for part in sums), FORCES.name)
        atoms = round(sum(count for count, _, _ in sums) / FORCES.components)
        rows.append([model.elements[model.numbers.index(number)], name, str(atoms), shown])
    return table(["element", "set", "atoms", COLUMNS[FORCES.name]], rows)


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
            + [_number(errors[each]["rmse"]) if each in errors else "" for each in columns]
            for name, frame, errors in ranked[:WORST]
        ]
        if rows:
            header = ["file", "index", "set", "config_type", "atoms", *columns.values()]
            yield tag("h3", f"In {label}") + table(header, rows)


def _errors(errors: dict, label: str) -> str:
    return " / ".join(_number(errors[label][kind]) for kind in ("rmse", "mae")) if label in errors else ""


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
