"""The model errors of a crystal's pinned figures.

All members of the committee meet the pinned labels, so they hardly scatter. What a check has left open is
then the larger part of a figure's error.
"""

import math
from copy import deepcopy
from typing import Any

import numpy as np

from symmforce.dynamics.modes import WAVENUMBERS
from symmforce.results import Result

# These take the miss of a check to the unit of its figure. A miss in percent needs none.
FACTORS = {"phonons": 1 / WAVENUMBERS, "vacancy_energy": 1e-3, "vacancies": 1e-3, "surfaces": 1.0}


def with_misses(answer: Result) -> dict[str, Any] | None:
    """Return the answer's `model_error`, with each check's miss added in quadrature."""
    errors = deepcopy(answer["model_error"])
    for key, check in (answer.checks or {}).items():
        name, _, part = key.partition(".")
        if not errors or name not in errors or math.isnan(check.miss):
            continue
        if check.unit == "%":
            errors[name] = _widened(errors[name], answer[name], check.shown_miss / 100, 0.0)
        elif name in FACTORS:
            owner, own = (errors[name], part) if part else (errors, name)
            owner[own] = _widened(owner.get(own), None, 0.0, FACTORS[name] * check.shown_miss)
    return errors


def _widened(errors: Any, values: Any, share: float, amount: float) -> Any:
    """Add an `amount` to nested errors, or a `share` of the values, which are nested alike."""
    if errors is None or (share and values is None):
        return errors
    if isinstance(errors, dict):
        return {key: _widened(each, values and values[key], share, amount) for key, each in errors.items()}
    if isinstance(errors, list):
        return [_widened(each, values and values[k], share, amount) for k, each in enumerate(errors)]
    return float(np.hypot(errors, share * values if share else amount))
