"""Finding labels in another convention, by comparing them with the trained model.

Energies, forces and stresses all come from one function, so a model cannot follow a part of the data that has
the wrong sign or order. That part then fits much better once it is put right.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from symmforce.data.frames import Frame
from symmforce.data.summary import composition_residuals
from symmforce.nn.evaluator import Result
from symmforce.training.metrics import UNITS, label_pairs

FAR_BETTER = 0.5  # the ratio of RMSEs that earns a warning
MIN_VALUES = 12  # fewer could agree by chance
SHEARS = np.array(["yz", "xz", "xy"])


def convention_doubts(frames: Sequence[Frame], results: Sequence[Result]) -> list[str]:
    """One message for each label of a file, or else of a config_type in it, that looks wrong."""
    files: dict[str, list[tuple[Frame, Result]]] = defaultdict(list)
    for frame, result in zip(frames, results, strict=True):
        files[frame.file].append((frame, result))
    messages = []
    for file, members in files.items():
        types = defaultdict(list)
        for member in members:
            types[member[0].config_type].append(member)
        by_type = {name: dict(_doubts(group)) for name, group in types.items()} if len(types) > 1 else {}
        whole = dict(_doubts(members))
        for label in ("forces", "stress"):
            found = {name: doubts[label] for name, doubts in by_type.items() if label in doubts}
            if label in whole and len(found) in (0, len(types)):
                messages.append(f"{file}: {whole[label]}")
            else:
                messages += [f"{file}, config_type {name!r}: {doubt}" for name, doubt in found.items()]
    return messages


def _doubts(group: list[tuple[Frame, Result]]) -> Iterator[tuple[str, str]]:
    pairs = [label_pairs(*member) for member in group]
    if _energies_run_backwards(group):
        yield "forces", "the forces have the opposite sign to what the energies need; are they gradients?"
    for label, noun in (("forces", "forces"), ("stress", "stresses")):
        if not (present := [pair[label] for pair in pairs if label in pair]):
            continue
        given, predicted = map(np.concatenate, zip(*present, strict=True))
        candidates = [(given, -given, predicted, "with the opposite sign")]
        if label == "stress":
            shear, expected = given[:, 3:], predicted[:, 3:]
            for order in map(list, list(permutations(range(3)))[1:]):
                moved = SHEARS[np.not_equal(order, range(3))]
                how = (
                    " and ".join(moved) + " swapped"
                    if len(moved) == 2
                    else "swapped to " + " ".join(SHEARS[order])
                )
                how = f"with the shear components {how}"
                candidates.append((shear, shear[:, order], expected, how))
                candidates.append(
                    (
                        given,
                        -np.hstack([given[:, :3], shear[:, order]]),
                        predicted,
                        f"with the opposite sign, and {how}",
                    )
                )
        scored = [
            (
                _rms(changed - model) / before,
                f"RMSE {_rms(changed - model):.3g} against {before:.3g} {UNITS[label]}",
                how,
            )
            for values, changed, model, how in candidates
            if values.size >= MIN_VALUES and (before := _rms(values - model)) > 0
        ]
        if scored and (best := min(scored, key=lambda score: round(score[0], 1)))[0] < FAR_BETTER:
            yield label, f"the {noun} fit far better {best[2]} ({best[1]})"


def _energies_run_backwards(group: list[tuple[Frame, Result]]) -> bool:
    """If all forces are flipped, the model may follow them, and it is the energies that do not fit."""
    both = [
        (frame, result) for frame, result in group if frame.energy is not None and frame.forces is not None
    ]
    if len(both) < MIN_VALUES:
        return False
    structures = [frame.atoms for frame, _ in both]
    given = composition_residuals(structures, [frame.energy or 0.0 for frame, _ in both])
    predicted = composition_residuals(structures, [result.energy for _, result in both])
    return _rms(given) > 1e-6 and _rms(given + predicted) < FAR_BETTER * _rms(given - predicted)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
