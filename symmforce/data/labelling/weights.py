"""How much a frame and each of its labels count in the fit."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from symmforce.data.formats.text import excerpt
from symmforce.data.keys import words_of
from symmforce.data.labelling.candidates import as_numbers
from symmforce.errors import InputError
from symmforce.labels import labels_to_show

_FRAME_KEYS = "weight", "weights", "frame_weight", "structure_weight", "sample_weight"


def find_weights(
    info: dict[str, Any], forms: Mapping[str, str], location: str
) -> tuple[float, dict[str, float]]:
    """The frame's weight, and the further factors that it has for some labels.

    `forms` says which quantity gave each label. MACE writes weights for both the stress and the virial, with
    zero for the one that the frame lacks.
    """
    fields = {key: value for key, value in info.items() if "weight" in str(key).lower()}
    if not fields:
        return 1.0, {}
    factors = {}
    for name, label in labels_to_show(forms).items():
        # The form that gave the label comes last, so that its weight replaces any other.
        for form in (*label.forms, forms.get(name, name)):
            factor = _weight(fields, (f"{word}_weight" for word in (form, *words_of(form))), location)
            if factor is not None:
                factors[name] = factor
    weight = _weight(fields, _FRAME_KEYS, location)
    return 1.0 if weight is None else weight, factors


def _weight(fields: dict[str, Any], names: Iterable[str], location: str) -> float | None:
    """The value under any of the names, with or without the prefix `config_`."""
    wanted = set(names)
    weights = {}
    for key, value in fields.items():
        if key.lower().removeprefix("config_") in wanted:
            number = as_numbers(value)
            if number is None or number.size != 1 or not 0 <= number.item() < math.inf:
                raise InputError(
                    f"{location}: {key} is {excerpt(value)}; a weight is a finite number, 0 or more"
                )
            weights[key] = number.item()
    if len(set(weights.values())) > 1:
        raise InputError(f"{location}: {' and '.join(weights)} differ; keep one of them")
    return next(iter(weights.values()), None)
