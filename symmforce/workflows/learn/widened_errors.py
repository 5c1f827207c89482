"""The model errors of pinned figures.

All members of the committee meet the pinned labels, so they hardly scatter. What a check has left open is
then the larger part of a figure's error.
"""

import math
from copy import deepcopy
from itertools import repeat
from typing import Any

from symmforce.dynamics.modes import WAVENUMBERS
from symmforce.results import Result

# These take the miss of a check to the unit of its figure. A miss in percent needs none.
FACTORS = {
    "phonons": 1 / WAVENUMBERS,
    "vacancy_energy": 1e-3,
    "vacancies": 1e-3,
    "surfaces": 1.0,
    "frequencies": 1.0,
}


def with_misses(answer: Result) -> dict[str, Any] | None:
    """Return the answer's `model_error`, with each check's miss added in quadrature."""
    errors = deepcopy(answer["model_error"])
    for key, check in (answer.checks or {}).items():
        name, _, part = key.partition(".")
        if not errors or name not in errors or math.isnan(check.miss):
            continue
        if check.unit == "%":
            errors[name] = _widened(errors[name], _scaled(answer[name], check.shown_miss / 100))
        elif name in FACTORS:
            owner, own = (errors[name], part) if part else (errors, name)
            owner[own] = _widened(owner.get(own), FACTORS[name] * check.shown_miss)
    return errors


def _scaled(values: Any, share: float) -> Any:
    if isinstance(values, dict):
        return {key: _scaled(each, share) for key, each in values.items()}
    if isinstance(values, list):
        return [_scaled(each, share) for each in values]
    return share * values if isinstance(values, float) else None


def _widened(errors: Any, misses: Any) -> Any:
    """The `misses` are nested as the errors are, or are one number for all."""
    if errors is None or misses is None:
        return errors
    if isinstance(errors, dict):
        own = misses if isinstance(misses, dict) else dict.fromkeys(errors, misses)
        return {key: _widened(each, own[key]) for key, each in errors.items()}
    if isinstance(errors, list):  # A corrected curve may end sooner than the committee's.
        return list(map(_widened, errors, misses if isinstance(misses, list) else repeat(misses)))
    return math.hypot(errors, misses)
