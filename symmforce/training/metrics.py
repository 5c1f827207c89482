"""Errors of a model on labelled frames."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from ase.stress import full_3x3_to_voigt_6_stress
from ase.units import GPa

from symmforce.data.frames import Frame
from symmforce.nn.evaluator import Result

UNITS = {"energy": "meV/atom", "forces": "meV/Å", "stress": "GPa"}

Errors = dict[str, Any]  # "frames", and for each label that some frame has: rmse, mae, unit and frames


def label_pairs(frame: Frame, result: Result) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each label that the frame has, its values and the model's, in UNITS."""
    atoms, pairs = frame.atoms, {}
    if frame.energy is not None and len(atoms):
        pairs["energy"] = (
            np.array([frame.energy]) * 1000 / len(atoms),
            np.array([result.energy]) * 1000 / len(atoms),
        )
    if frame.forces is not None and len(atoms):
        pairs["forces"] = 1000 * frame.forces, 1000 * result.forces
    if frame.stress is not None and atoms.cell.volume > 0:
        pairs["stress"] = (
            full_3x3_to_voigt_6_stress(frame.stress)[None] / GPa,
            result.stress(atoms)[None] / GPa,
        )
    return pairs


def errors(frames: Sequence[Frame], results: Iterable[Result]) -> Errors:
    """RMSE and MAE over frames for the energy per atom, and over components for forces and stress."""
    differences: dict[str, list[np.ndarray]] = {label: [] for label in UNITS}
    for frame, result in zip(frames, results, strict=True):
        for label, (given, predicted) in label_pairs(frame, result).items():
            differences[label].append((predicted - given).ravel())
    table: Errors = {"frames": len(frames)}
    for label, parts in differences.items():
        if parts:
            values = np.concatenate(parts)
            rmse, mae = float(np.sqrt(np.mean(values**2))), float(np.mean(abs(values)))
            table[label] = {"rmse": rmse, "mae": mae, "unit": UNITS[label], "frames": len(parts)}
    return table
