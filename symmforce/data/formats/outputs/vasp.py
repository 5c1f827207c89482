"""The conventions that VASP's files share."""

import numpy as np
from ase import units
from ase.stress import voigt_6_to_full_3x3_stress

STRESS_PER_KBAR = -1000 * units.bar  # VASP counts compression as positive.
DEFAULT_EDIFF = 1e-4  # eV
FIXED_DENSITY = 10  # From this ICHARG on, the density is not updated.


def stress_from_kbar(values: list[float]) -> np.ndarray:
    """(3, 3) the stress from VASP's XX YY ZZ XY YZ ZX."""
    return voigt_6_to_full_3x3_stress(np.take(values, [0, 1, 2, 4, 5, 3])) * STRESS_PER_KBAR


def has_run_out(iterations: int, change: float, nelm: float, ediff: float) -> bool:
    """Whether the electronic loop stopped only because of NELM. VASP 5 claims convergence even then.

    EDIFF = 0 asks for exactly NELM iterations, which are then held to the default.
    """
    return iterations >= nelm and not abs(change) < (ediff or DEFAULT_EDIFF)
