"""Results as JSON can hold them."""

import math
from typing import Any

import numpy as np


def as_plain(value: Any) -> Any:
    """Arrays become lists, NumPy's numbers Python's, and a number that is not finite None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
