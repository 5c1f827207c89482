"""Errors of a model on labelled frames."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.frame import Frame
from symmforce.labels import LABELS, Label
from symmforce.model.outputs import Outputs

Evaluated = tuple[Frame, Outputs[np.ndarray]]  # a frame, and what a model gives for it
ErrorTable = dict[str, Any]  # "frames", and for each label that some frame has: rmse, mae, unit and frames


def predicted_label(label: Label, outputs: Outputs[np.ndarray], atoms: Atoms) -> np.ndarray:
    """What a model gives for a label of one structure, in eV and Å."""
    values = getattr(outputs, label.output)
    if label.per_atom:
        return values
    return values.sum(0) / atoms.cell.volume if label.per_volume else values.sum(0)


def error_scale(label: Label, frame: Frame) -> float:
    """The factor from eV and Å to the label's `error_unit`."""
    return label.error_scale / frame.size if label.shown_per_atom else label.error_scale


def label_pairs(frame: Frame, outputs: Outputs[np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each label of the frame, its values and the model's, as rows of components in `error_unit`."""
    pairs = {}
    for name, given in frame.labels.items():
        label = LABELS[name]
        scale = error_scale(label, frame)
        predicted = predicted_label(label, outputs, frame.atoms)
        pairs[name] = (
            scale * given.reshape(-1, label.components),
            scale * predicted.reshape(-1, label.components),
        )
    return pairs


def force_errors(frame: Frame, outputs: Outputs[np.ndarray]) -> np.ndarray:
    """(atoms,) eV/Å, the length of each atom's error."""
    return np.linalg.norm(outputs.forces - frame.forces, axis=1)


def error_sums(frame: Frame, outputs: Outputs[np.ndarray]) -> dict[str, np.ndarray]:
    """The `sums_of` the errors in each label that the frame has."""
    return {
        name: sums_of(predicted - given) for name, (given, predicted) in label_pairs(frame, outputs).items()
    }


def sums_of(errors: np.ndarray) -> np.ndarray:
    """(3,) the number of errors, the sum of their squares, and the sum of their sizes."""
    return np.array([errors.size, np.square(errors).sum(), np.abs(errors).sum()])


def tabulate(frames: Iterable[Mapping[str, np.ndarray]]) -> ErrorTable:
    """The RMSE and MAE over all components of each label, from each frame's `error_sums`."""
    frames = list(frames)
    table: ErrorTable = {"frames": len(frames)}
    for name, label in LABELS.items():
        if sums := [frame[name] for frame in frames if name in frame]:
            count, squares, sizes = np.sum(sums, 0).tolist()
            rmse = (squares / count) ** 0.5
            table[name] = {"rmse": rmse, "mae": sizes / count, "unit": label.error_unit, "frames": len(sums)}
    return table


def errors(evaluated: Iterable[Evaluated]) -> ErrorTable:
    return tabulate(error_sums(frame, outputs) for frame, outputs in evaluated)
