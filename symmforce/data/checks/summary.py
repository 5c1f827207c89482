"""What a data set holds, and which of its frames deserve a second look."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from symmforce.data.checks.bad_frames import composition_residuals, find_bad_frames
from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors
from symmforce.labels import ENERGY, LABELS, Label, labels_to_show

OUTLIER_SCORE = 10  # robust deviations from the median


def summarize(frames: Sequence[Frame], cutoff: float | None = None) -> dict[str, Any]:
    """A description that JSON can hold. Frames are named as in messages: by file, and counted from 1."""
    sizes = [len(frame.atoms) for frame in frames]
    numbers, counts = np.unique(np.concatenate([frame.atoms.numbers for frame in frames]), return_counts=True)
    labels = labels_to_show(name for frame in frames for name in frame.keys)
    values = {name: _label_values(frames, label) for name, label in labels.items()}
    periodicity = Counter(("molecule", "wire", "slab", "bulk")[frame.atoms.pbc.sum()] for frame in frames)
    return {
        "frames": len(frames),
        "atoms": sum(sizes),
        "atoms_per_frame": _extent(np.array(sizes)),
        "elements": {
            chemical_symbols[number]: int(count) for number, count in zip(numbers, counts, strict=True)
        },
        "periodicity": dict(periodicity),
        "config_types": dict(Counter(frame.config_type for frame in frames if frame.config_type)),
        "labels": {label: len(found) for label, found in values.items()},
        "keys": {label: sorted({frame.keys[label] for frame in found}) for label, found in values.items()},
        "ranges": {
            label: _extent(np.concatenate(list(found.values()))) | {"unit": LABELS[label].value_unit}
            for label, found in values.items()
            if found
        },
        **_geometry(frames, cutoff or choose_cutoff(frames)),
        "bad_frames": [
            {"frame": frames[index].location, "reason": reason}
            for index, reason in find_bad_frames(frames).items()
        ],
        "duplicates": _duplicates(frames),
        "outliers": [outlier for name in labels for outlier in _outliers(LABELS[name], values[name])],
    }


def _label_values(frames: Sequence[Frame], label: Label) -> dict[Frame, np.ndarray]:
    """The numbers of each frame that has the label, in its `value_unit`."""
    values = {}
    for frame in frames:
        if label.name in frame.labels:
            divisor = len(frame.atoms) if label.shown_per_atom else 1
            values[frame] = np.ravel(frame.labels[label.name]) * label.value_scale / divisor
    return values


def _extent(values: np.ndarray) -> dict[str, Any]:
    return {"min": values.min().item(), "mean": values.mean().item(), "max": values.max().item()}


def _geometry(frames: Sequence[Frame], cutoff: float) -> dict[str, Any]:
    shortest, neighbors = np.full((len(chemical_symbols),) * 2, np.inf), []
    for frame in frames:
        center, neighbor, vectors = find_neighbors(frame.atoms, cutoff, location=frame.location)
        numbers = frame.atoms.numbers
        pair = numbers[center] * len(shortest) + numbers[neighbor]
        np.minimum.at(shortest.ravel(), pair, np.linalg.norm(vectors, axis=1))
        neighbors.append(np.bincount(center, minlength=len(numbers)))
    counts = np.concatenate(neighbors)
    pairs = np.argwhere(np.triu(np.isfinite(shortest)))
    return {
        "cutoff": cutoff,
        "shortest_distances": {
            f"{chemical_symbols[a]}-{chemical_symbols[b]}": shortest[a, b].item() for a, b in pairs
        },
        "neighbors_per_atom": _extent(counts if len(counts) else np.zeros(1)),
        "isolated_atoms": sum(count.tolist() == [0] for count in neighbors),
    }


def _duplicates(frames: Sequence[Frame]) -> list[list[str]]:
    """Groups of frames with the same atoms in the same places, in any order, to 10⁻⁵ Å."""
    groups = defaultdict(list)
    for frame in frames:
        atoms = frame.atoms
        rows = np.column_stack([atoms.numbers, atoms.positions.round(5)]) + 0.0  # adding 0 turns -0 into 0
        cell = atoms.cell.array.round(5) * atoms.pbc[:, None] + 0.0
        groups[sha256(rows[np.lexsort(rows.T)].tobytes() + cell.tobytes()).digest()].append(frame.location)
    return [group for group in groups.values() if len(group) > 1]


def _outliers(label: Label, values: dict[Frame, np.ndarray]) -> list[dict[str, Any]]:
    frames = [frame for frame in values if len(frame.atoms) > 1 or frame.atoms.pbc.any()]
    if len(frames) < 5:
        return []
    if label is ENERGY:
        measure = composition_residuals(frames)
        what = "energy above its composition's"
    else:
        measure = np.array([abs(values[frame]).max() for frame in frames])
        what = f"largest component of {label.name}"
    distance = abs(measure - np.median(measure))
    deviation = max(1.4826 * float(np.median(distance)), label.usual_spread)
    return [
        {
            "frame": frames[index].location,
            "quantity": what,
            "value": measure[index].item(),
            "unit": label.value_unit,
        }
        for index in np.argsort(-distance)
        if distance[index] > OUTLIER_SCORE * deviation
    ]
