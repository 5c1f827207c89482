"""Finding labels in another convention, by comparing them with the trained model.

Energies, forces and stresses all come from one function, so a model cannot follow a part of the data that has
the wrong sign or order. That part then fits much better once it is put right.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii

from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors
from symmforce.inference.metrics import Evaluated, label_pairs
from symmforce.labels import FORCES, STRESS, Label

FAR_BETTER = 0.5  # the ratio of RMSEs that earns a warning
CLEARLY_BETTER = 0.8  # the ratio by which a more involved correction must beat a simpler one
MIN_VALUES = 12  # Fewer could agree by chance.
# The pressure has the wrong sign if it correlates this well with the volume, and the model, which also
# follows the energies, misses it by this share of its spread. Either alone happens in good data.
WRONG_CORRELATION = 0.4
UNEXPLAINED_PRESSURE = 0.3
SHEARS = np.array(["yz", "xz", "xy"])


class Correction(NamedTuple):
    """Another way to read a label."""

    description: str
    components: slice  # those that it is judged on
    values: np.ndarray  # of those components, corrected


def convention_warnings(evaluated: Sequence[Evaluated]) -> list[str]:
    """One message for each label of a file, or else of a config_type in it, that looks wrong."""
    files: dict[str, list[Evaluated]] = defaultdict(list)
    for frame, outputs in evaluated:
        files[frame.file].append((frame, outputs))
    messages = []
    for file, members in files.items():
        types = defaultdict(list)
        for frame, outputs in members:
            types[frame.config_type].append((frame, outputs))
        by_type = {name: _problems(group) for name, group in types.items()} if len(types) > 1 else {}
        whole = _problems(members)
        for label in (FORCES.name, STRESS.name):
            found = {name: problems[label] for name, problems in by_type.items() if label in problems}
            if label in whole and len(found) in (0, len(types)):
                messages.append(f"{file}: {whole[label]}")
            else:
                messages += [f"{file}, config_type {name!r}: {problem}" for name, problem in found.items()]
    return messages


def _problems(group: list[Evaluated]) -> dict[str, str]:
    """What looks wrong in a group of frames, by label."""
    problems = {}
    if _squeezed_pairs_attract([frame for frame, _ in group]):
        problems[FORCES.name] = "the forces pull the closest atoms together, so they need the opposite sign"
    pairs = [label_pairs(frame, outputs) for frame, outputs in group]
    if _pressure_rises_with_volume(group):
        problems[STRESS.name] = (
            "the stresses have the pressure rise with the volume, so they need the opposite sign"
        )
    for label, noun in ((FORCES, "forces"), (STRESS, "stresses")):
        if present := [pair[label.name] for pair in pairs if label.name in pair]:
            given, predicted = map(np.concatenate, zip(*present, strict=True))
            if advice := _best_correction(given, predicted, label):
                problems[label.name] = f"the {noun} fit far better {advice}"
        if FORCES.name in problems:
            break  # Wrong forces spoil the model's stresses, which then judge nothing.
    return problems


def _best_correction(given: np.ndarray, predicted: np.ndarray, label: Label) -> str | None:
    advice = None
    ratio_to_beat = FAR_BETTER
    for description, components, values in _corrections(given, label):
        before = _rms(given[:, components] - predicted[:, components])
        after = _rms(values - predicted[:, components])
        if values.size >= MIN_VALUES and after < ratio_to_beat * before:
            measure = "RMSE" if values.shape == given.shape else "shear RMSE"
            advice = f"{description} ({measure} {after:.3g} against {before:.3g} {label.error_unit})"
            ratio_to_beat = CLEARLY_BETTER * after / before
    return advice


def _corrections(given: np.ndarray, label: Label) -> Iterator[Correction]:
    """The simplest comes first."""
    yield Correction("with the opposite sign", slice(None), -given)
    if label is not STRESS:
        return
    # A model can learn a wrong pressure, but the forces fix its shear stresses, so those are judged alone.
    for sign, order in product((1, -1), map(list, permutations(range(3)))):
        changes = ["with the opposite sign"] if sign < 0 else []
        moved = SHEARS[np.not_equal(order, range(3))]
        if len(moved) == 2:
            changes.append(f"with the shear components {' and '.join(moved)} swapped")
        elif len(moved) == 3:
            changes.append(f"with the shear components swapped to {' '.join(SHEARS[order])}")
        if changes:
            yield Correction(", and ".join(changes), slice(3, None), sign * given[:, 3:][:, order])


def _squeezed_pairs_attract(frames: list[Frame]) -> bool:
    """If all forces are flipped, the model follows them. But the most compressed bonds must still repel."""
    frames = [frame for frame in frames if len(frame.atoms) > 3]
    pushes = []
    for frame in frames[:: len(frames) // 200 + 1]:
        center, neighbor, vectors = find_neighbors(frame.atoms, 3.5)
        if frame.forces is not None and len(center):
            radii = covalent_radii[frame.atoms.numbers]
            lengths = np.linalg.norm(vectors, axis=1) / (radii[center] + radii[neighbor])
            k = lengths.argmin()
            apart = frame.forces[neighbor[k]] - frame.forces[center[k]]
            pushes.append((lengths[k], apart @ vectors[k]))
    tightest = [push for _, push in sorted(pushes)[: max(MIN_VALUES, len(pushes) // 4)]]
    return len(tightest) >= MIN_VALUES and bool(np.mean(np.less(tightest, -0.1)) > 0.8)


def _pressure_rises_with_volume(group: list[Evaluated]) -> bool:
    """Small cells let a model follow flipped stresses part of the way. But matter must resist compression."""
    by_composition = defaultdict(list)
    for frame, outputs in group:
        if pair := label_pairs(frame, outputs).get(STRESS.name):
            given, predicted = (-stress[0, :3].mean() for stress in pair)
            volume = np.log(frame.atoms.cell.volume / len(frame.atoms))
            by_composition[frame.atoms.get_chemical_formula(empirical=True)].append(
                (volume, given, predicted)
            )
    centered = [np.array(rows) - np.mean(rows, 0) for rows in by_composition.values() if len(rows) > 1]
    if sum(len(rows) - 1 for rows in centered) < MIN_VALUES:
        return False
    volumes, given, predicted = np.concatenate(centered).T
    is_rising = np.mean(volumes * given) > WRONG_CORRELATION * _rms(volumes) * _rms(given)
    return is_rising and _rms(volumes) > 1e-3 and _rms(predicted - given) > UNEXPLAINED_PRESSURE * _rms(given)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
