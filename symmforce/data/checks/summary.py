"""What a data set holds, and which of its frames deserve a second look."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from ase.data import chemical_symbols

from symmforce.data.checks.bad_frames import composition_residuals, find_bad_frames
from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors
from symmforce.labels import ENERGY, LABELS, Label, labels_to_show
from symmforce.results import optional

OUTLIER_SCORE = 10  # robust deviations from the median


@dataclass(frozen=True)
class Extent:
    min: float
    mean: float
    max: float
    unit: str | None = optional()

    @classmethod
    def of(cls, values: np.ndarray, unit: str | None = None) -> "Extent":
        return cls(values.min().item(), values.mean().item(), values.max().item(), unit=unit)


@dataclass(frozen=True)
class BadFrame:
    frame: str
    reason: str


@dataclass(frozen=True)
class Outlier:
    frame: str
    quantity: str
    value: float
    unit: str


@dataclass(frozen=True)
class Summary:
    """Frames are named as in messages: by file, and counted from 1."""

    frames: int
    atoms: int
    atoms_per_frame: Extent
    elements: dict[str, int]
    periodicity: dict[str, int]
    config_types: dict[str, int]
    labels: dict[str, int]
    keys: dict[str, list[str]]
    ranges: dict[str, Extent]
    cutoff: float
    shortest_distances: dict[str, float]
    neighbors_per_atom: Extent
    isolated_atoms: int
    bad_frames: list[BadFrame]
    duplicates: list[list[str]]
    outliers: list[Outlier]


def summarize(frames: Sequence[Frame], cutoff: float | None = None) -> Summary:
    sizes = np.array([frame.size for frame in frames])
    numbers, counts = np.unique(np.concatenate([frame.atoms.numbers for frame in frames]), return_counts=True)
    labels = labels_to_show(name for frame in frames for name in frame.keys)
    values = {name: _label_values(frames, label) for name, label in labels.items()}
    cutoff = cutoff or choose_cutoff(frames)
    shortest, neighbors = _geometry(frames, cutoff)
    return Summary(
        frames=len(frames),
        atoms=int(sizes.sum()),
        atoms_per_frame=Extent.of(sizes),
        elements={
            chemical_symbols[number]: int(count) for number, count in zip(numbers, counts, strict=True)
        },
        periodicity=Counter(("molecule", "wire", "slab", "bulk")[frame.atoms.pbc.sum()] for frame in frames),
        config_types=Counter(frame.config_type for frame in frames if frame.config_type),
        labels={label: len(found) for label, found in values.items()},
        keys={label: sorted({frame.keys[label] for frame in found}) for label, found in values.items()},
        ranges={
            label: Extent.of(np.concatenate(list(found.values())), LABELS[label].value_unit)
            for label, found in values.items()
            if found
        },
        cutoff=cutoff,
        shortest_distances=shortest,
        neighbors_per_atom=Extent.of(np.concatenate(neighbors) if sizes.any() else np.zeros(1)),
        isolated_atoms=sum(count.tolist() == [0] for count in neighbors),
        bad_frames=[BadFrame(frames[index].location, why) for index, why in find_bad_frames(frames).items()],
        duplicates=_duplicates(frames),
        outliers=[outlier for name in labels for outlier in _outliers(LABELS[name], values[name])],
    )


def _label_values(frames: Sequence[Frame], label: Label) -> dict[Frame, np.ndarray]:
    """The numbers of each frame that has the label, in its `value_unit`."""
    values = {}
    for frame in frames:
        if label.name in frame.labels:
            divisor = len(frame.atoms) if label.shown_per_atom else 1
            values[frame] = np.ravel(frame.labels[label.name]) * label.value_scale / divisor
    return values


def _geometry(frames: Sequence[Frame], cutoff: float) -> tuple[dict[str, float], list[np.ndarray]]:
    """The shortest distance of each pair of elements, and for each frame its atoms' numbers of neighbours."""
    shortest, neighbors = np.full((len(chemical_symbols),) * 2, np.inf), []
    for frame in frames:
        center, neighbor, vectors = find_neighbors(frame.atoms, cutoff, location=frame.location)
        numbers = frame.atoms.numbers
        pair = numbers[center] * len(shortest) + numbers[neighbor]
        np.minimum.at(shortest.ravel(), pair, np.linalg.norm(vectors, axis=1))
        neighbors.append(np.bincount(center, minlength=len(numbers)))
    pairs = np.argwhere(np.triu(np.isfinite(shortest)))
    return {
        f"{chemical_symbols[a]}-{chemical_symbols[b]}": shortest[a, b].item() for a, b in pairs
    }, neighbors


def _duplicates(frames: Sequence[Frame]) -> list[list[str]]:
    """Groups of frames with the same atoms in the same places, in any order, to 10⁻⁵ Å."""
    groups = defaultdict(list)
    for frame in frames:
        atoms = frame.atoms
        rows = np.column_stack([atoms.numbers, atoms.positions.round(5)]) + 0.0  # adding 0 turns -0 into 0
        cell = atoms.cell.array.round(5) * atoms.pbc[:, None] + 0.0
        groups[sha256(rows[np.lexsort(rows.T)].tobytes() + cell.tobytes()).digest()].append(frame.location)
    return [group for group in groups.values() if len(group) > 1]


def _outliers(label: Label, values: dict[Frame, np.ndarray]) -> list[Outlier]:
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
        Outlier(frames[index].location, what, measure[index].item(), label.value_unit)
        for index in np.argsort(-distance)
        if distance[index] > OUTLIER_SCORE * deviation
    ]
