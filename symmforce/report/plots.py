"""The report's figures. They hold no text from users' files, which matplotlib would read as formulas."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.figure import Figure

from symmforce.data.batch import Neighborhoods
from symmforce.data.frame import Frame
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import Evaluated, force_errors, label_pairs
from symmforce.labels import ENERGY, LABELS
from symmforce.model.envelopes import envelope
from symmforce.report.panels import COLUMNS, logarithmic, panels

Sets = Mapping[str, Sequence[Evaluated]]  # by name: train, valid or test

MAX_POINTS = 20_000  # in a scatter plot
MAX_PAIRS = 9  # of elements, that get a panel
SAMPLE_ATOMS = 20_000  # whose distances are shown
DOTS: dict = {"linestyle": "", "marker": ".", "markersize": 4, "markeredgewidth": 0, "alpha": 0.6}


def learning_curves(history: Mapping[str, list]) -> Figure:
    curves = {"loss": {"train": "train_loss", "valid": "valid_loss"}}
    for name, label in LABELS.items():
        if any(history.get(f"{name}_rmse", [])):
            curves[f"{name} RMSE, {label.error_unit}"] = {"valid": f"{name}_rmse"}
    figure, boxes = panels(len(curves), 2 if len(curves) == 4 else COLUMNS)
    for axes, (title, columns) in zip(boxes, curves.items(), strict=True):
        for name, column in columns.items():
            values = np.array(history[column], float)
            axes.plot(
                history["epoch"], np.where(values > 0, values, np.nan), f"C{int(name == 'valid')}", label=name
            )
        axes.set(xlabel="epoch", ylabel=title)
        logarithmic(axes, "y")
    boxes[0].legend()
    return figure


def errors_on_new_labels(learning: Mapping) -> Figure:
    figure, (axes,) = panels(1, size=(7.2, 3.2))
    for reason, name in (("uncertain", "picked as uncertain"), ("test", "drawn as a test")):
        points = [
            (test["labels"], max(test["error"], 1e-6))
            for test in learning["tests"]
            if test["reason"] == reason
        ]
        axes.plot(*np.reshape(points, (-1, 2)).T, "o", markersize=4, label=name)
    axes.axhline(learning["tolerance"], color="0.3", linestyle="dashed", linewidth=0.8, label="tolerance")
    axes.set(xlabel="labels before it", ylabel="force error, eV/Å")
    logarithmic(axes, "y")
    axes.legend()
    return figure


def parity(sets: Sets, offsets: Mapping[int, float]) -> Figure:
    """Energies are shown above the model's offsets, or compositions would dwarf everything else."""
    points: dict[str, dict[str, list]] = {label: {} for label in LABELS}
    for name, members in sets.items():
        for frame, outputs in members:
            for label, pair in label_pairs(frame, outputs).items():
                zero = np.mean([offsets[z] for z in frame.atoms.numbers]) if label == ENERGY.name else 0
                points[label].setdefault(name, []).append(_in_value_unit(pair, label) - zero)
    shown = [label for label in LABELS if points[label]]
    figure, boxes = panels(len(shown))
    for axes, label in zip(boxes, shown, strict=True):
        for name, parts in points[label].items():
            given, found = np.concatenate(parts, 1)
            kept = _thinned(abs(found - given))
            axes.plot(given[kept], found[kept], color=f"C{list(sets).index(name)}", label=name, **DOTS)
        axes.axline((given[0], given[0]), slope=1, color="0.3", linewidth=0.6)
        unit = LABELS[label].value_unit
        axes.set(title=label, xlabel=f"label, {unit}", ylabel=f"model, {unit}")
    boxes[0].legend()
    return figure


def _in_value_unit(pair: tuple[np.ndarray, np.ndarray], label: str) -> np.ndarray:
    return np.reshape(pair, (2, -1)) * LABELS[label].value_scale / LABELS[label].error_scale


def uncertainty(sets: Sets) -> Figure | None:
    figure, (by_atom, by_frame) = panels(2)
    for color, (name, members) in enumerate(sets.items()):
        frames = [
            1000 * np.stack([outputs.uncertainty, force_errors(frame, outputs)]).clip(min=1e-4)
            for frame, outputs in members
            if frame.forces is not None and outputs.uncertainty is not None and len(frame.atoms)
        ]
        if frames:
            atoms = np.concatenate(frames, 1)
            by_atom.plot(*atoms[:, _thinned(atoms[1])], color=f"C{color}", label=name, **DOTS)
            by_frame.plot(*np.transpose([frame.max(1) for frame in frames]), color=f"C{color}", **DOTS)
    if not by_atom.lines:
        return None
    for axes, title in ((by_atom, "each atom"), (by_frame, "each frame's largest")):
        logarithmic(axes, "xy")
        axes.plot(*[axes.get_xlim()] * 2, color="0.3", linewidth=0.6, scalex=False)
        axes.set(title=title, xlabel="uncertainty, meV/Å", ylabel="force error, meV/Å")
    by_atom.legend()
    return figure


def distances_by_pair(evaluator: Evaluator, frames: Sequence[Frame]) -> dict[int, np.ndarray]:
    """For the commonest pairs of elements in a sample of the frames; of a pair's two orders, the first."""
    sample = frames[:: sum(len(frame.atoms) for frame in frames) // SAMPLE_ATOMS + 1]
    found = [evaluator.prepare(frame.atoms, frame.location) for frame in sample]
    pair = np.concatenate([structure.pair for structure in found])
    distance = np.concatenate([structure.distances for structure in found])
    elements = len(evaluator.model.numbers)
    counts = np.bincount(pair, minlength=elements**2)
    ranked = [p for p in np.argsort(-counts, kind="stable").tolist() if p // elements <= p % elements]
    return {p: distance[pair == p] for p in sorted(ranked[:MAX_PAIRS])}


def dimers(evaluator: Evaluator, distances: Mapping[int, np.ndarray]) -> Figure:
    model = evaluator.model
    figure, boxes = panels(len(distances))
    r = np.linspace(0.3, model.cutoff, 200)
    for axes, (pair, seen) in zip(boxes, distances.items(), strict=True):
        (outputs,) = evaluator(
            [Neighborhoods.dimers(np.full(len(r), pair), r, len(model.numbers), evaluator.compute)]
        )
        energy = outputs.energies.reshape(-1, 2).sum(1)
        energy -= energy[-1]
        axes.plot(r, energy)
        axes.axvspan(0, seen.min(initial=model.cutoff), color="0.9")
        top = max(5.0, 1.2 * energy[r > seen.min(initial=model.cutoff)].max(initial=0))
        axes.set(xlim=(0, model.cutoff), ylim=(energy.min() - 0.5, top), xlabel="Å", ylabel="eV")
        axes.set_title("–".join(model.elements[k] for k in divmod(pair, len(model.numbers))))
    return figure


def radial_functions(evaluator: Evaluator, distances: Mapping[int, np.ndarray]) -> Figure:
    model = evaluator.model
    figure, boxes = panels(len(distances))
    table = model.radial(model.mixing.own()).cpu()
    fade = model.repulsion.fade.cpu()
    r = torch.linspace(0, model.cutoff, 200, dtype=table.dtype)[:, None]
    for axes, (pair, seen) in zip(boxes, distances.items(), strict=True):
        weight, eta, centers = table[:, pair]
        curves = (weight * envelope(r, model.cutoff, fade[pair]) * (-eta * (r - centers) ** 2).exp()).numpy()
        counts, edges = np.histogram(seen, 80, (0, model.cutoff))
        axes.stairs(counts * abs(curves).max() / max(1, counts.max()), edges, fill=True, color="0.85")
        axes.plot(r.numpy(), curves, linewidth=0.9)
        center, neighbor = (model.elements[k] for k in divmod(pair, len(model.numbers)))
        axes.set(title=f"{neighbor} around {center}", xlabel="Å", xlim=(0, model.cutoff))
    return figure


def _thinned(errors: np.ndarray) -> np.ndarray:
    """Indices of at most about MAX_POINTS, the worst always among them."""
    return np.union1d(np.arange(0, len(errors), len(errors) // MAX_POINTS + 1), np.argsort(errors)[-200:])
