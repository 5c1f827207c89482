"""How much a frame and each of its labels count in the fit."""

import math
from typing import Any

from symmforce.data.labels import as_numbers
from symmforce.data.text import excerpt
from symmforce.errors import InputError


def _spellings(*names: str) -> frozenset[str]:
    return frozenset(prefix + name for name in names for prefix in ("", "config_"))


_FRAME = _spellings("weight", "weights") | {"frame_weight", "structure_weight", "sample_weight"}
_ENERGY = _spellings("energy_weight")
_FORCES = _spellings("force_weight", "forces_weight")
_STRESS = _spellings("stress_weight")
_VIRIAL = _spellings("virial_weight", "virials_weight")


def find_weights(
    info: dict[str, Any], from_virial: bool, place: str
) -> tuple[float, tuple[float, float, float]]:
    """The frame's weight, and the further factors for its energy, forces and stress."""
    fields = {key: value for key, value in info.items() if "weight" in str(key).lower()}
    if not fields:
        return 1.0, (1.0, 1.0, 1.0)
    # MACE writes both, with zero for the one that the frame lacks.
    first, second = (_VIRIAL, _STRESS) if from_virial else (_STRESS, _VIRIAL)
    stress = _weight(fields, first, place, default=_weight(fields, second, place))
    factors = (_weight(fields, _ENERGY, place), _weight(fields, _FORCES, place), stress)
    return _weight(fields, _FRAME, place), factors


def _weight(fields: dict[str, Any], names: frozenset[str], place: str, default: float = 1.0) -> float:
    weights = {}
    for key, value in fields.items():
        if key.lower() in names:
            number = as_numbers(value)
            if number is None or number.size != 1 or not 0 <= number.item() < math.inf:
                raise InputError(
                    f"{place}: {key} is {excerpt(value)}; a weight is a finite number, 0 or more"
                )
            weights[key] = number.item()
    if len(set(weights.values())) > 1:
        raise InputError(f"{place}: {' and '.join(weights)} differ; keep one of them")
    return next(iter(weights.values()), default)
