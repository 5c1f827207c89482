"""What a data set holds, and which of its frames deserve a second look."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.units import GPa

from symmforce.data.cutoff import choose_cutoff
from symmforce.data.frames import Frame
from symmforce.data.neighbors import find_neighbors

OUTLIER_SCORE = 10  # robust deviations from the median
MIN_DEVIATION = {"energy": 0.05, "forces": 0.2, "stress": 1.0}  # so that a uniform set has no false outliers
RANGE_UNITS = {"energy": "eV/atom", "forces": "eV/Å", "stress": "GPa"}


def summarize(frames: Sequence[Frame], cutoff: float | None = None) -> dict[str, Any]:
    """A description that JSON can hold. Frames are named as in messages: by file, and counted from 1."""
    sizes = [len(frame.atoms) for frame in frames]
    numbers, counts = np.unique(np.concatenate([frame.atoms.numbers for frame in frames]), return_counts=True)
    values = {label: _label_values(frames, label) for label in RANGE_UNITS}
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
            label: _extent(np.concatenate(list(found.values()))) | {"unit": RANGE_UNITS[label]}
            for label, found in values.items()
            if found
        },
        **_geometry(frames, cutoff or choose_cutoff(frames)),
        "duplicates": _duplicates(frames),
        "outliers": [outlier for label, found in values.items() for outlier in _outliers(label, found)],
    }


def _composition_residuals(structures: Sequence[Atoms], energies: Sequence[float]) -> np.ndarray:
    """Each energy per atom, less what a constant for each element explains."""
    counts = np.array([np.bincount(atoms.numbers, minlength=len(chemical_symbols)) for atoms in structures])
    sizes = counts.sum(1)
    fractions, per_atom = counts[:, counts.any(0)] / sizes[:, None], np.array(energies) / sizes
    root = np.ones(len(sizes))
    for _ in range(
        10
    ):  # reweighting towards the least absolute error, so that outliers do not move the constants
        residuals = (
            per_atom - fractions @ np.linalg.lstsq(root[:, None] * fractions, root * per_atom, rcond=1e-9)[0]
        )
        root = (abs(residuals) + 1e-3) ** -0.5
    return residuals


def _label_values(frames: Sequence[Frame], label: str) -> dict[Frame, np.ndarray]:
    found = [frame for frame in frames if getattr(frame, label) is not None and len(frame.atoms)]
    divisors = {
        "energy": lambda frame: len(frame.atoms),
        "forces": lambda frame: 1,
        "stress": lambda frame: GPa,
    }
    return {frame: np.ravel(getattr(frame, label)) / divisors[label](frame) for frame in found}


def _extent(values: np.ndarray) -> dict[str, Any]:
    return {"min": values.min().item(), "mean": values.mean().item(), "max": values.max().item()}


def _geometry(frames: Sequence[Frame], cutoff: float) -> dict[str, Any]:
    shortest, neighbors = np.full((len(chemical_symbols),) * 2, np.inf), []
    for frame in frames:
        found, numbers = find_neighbors(frame.atoms, cutoff, place=frame.place), frame.atoms.numbers
        pair = numbers[found.center] * len(shortest) + numbers[found.neighbor]
        np.minimum.at(shortest.ravel(), pair, np.linalg.norm(found.vectors, axis=1))
        neighbors.append(np.bincount(found.center, minlength=len(numbers)))
    counts, pairs = np.concatenate(neighbors), zip(*np.triu(np.isfinite(shortest)).nonzero(), strict=True)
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
        groups[sha256(rows[np.lexsort(rows.T)].tobytes() + cell.tobytes()).digest()].append(frame.place)
    return [places for places in groups.values() if len(places) > 1]


def _outliers(label: str, values: dict[Frame, np.ndarray]) -> list[dict[str, Any]]:
    frames = [frame for frame in values if len(frame.atoms) > 1 or frame.atoms.pbc.any()]
    if len(frames) < 5:
        return []
    if label == "energy":
        energies = [frame.energy or 0.0 for frame in frames]
        measure, what = (
            _composition_residuals([frame.atoms for frame in frames], energies),
            "energy above its composition's",
        )
    else:
        measure, what = (
            np.array([abs(values[frame]).max() for frame in frames]),
            f"largest component of {label}",
        )
    distance = abs(measure - np.median(measure))
    deviation = max(1.4826 * float(np.median(distance)), MIN_DEVIATION[label])
    return [
        {
            "frame": frames[index].place,
            "quantity": what,
            "value": measure[index].item(),
            "unit": RANGE_UNITS[label],
        }
        for index in np.argsort(-distance)
        if distance[index] > OUTLIER_SCORE * deviation
    ]
