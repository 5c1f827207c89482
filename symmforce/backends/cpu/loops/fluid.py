"""The Uhlenbeck–Ford fluid, whose free energy is known:  U = -strength · Σ_pairs ln(1 - exp(-r² / σ²))."""

import math

import numpy as np

from symmforce.backends.cpu.loops.compiling import kernel

REACH = 3.7  # times σ, where a pair has a millionth of `strength`


@kernel
def fluid_energy(
    forces: np.ndarray,
    fractions: np.ndarray,
    cell: np.ndarray,
    element: np.ndarray,
    widths: np.ndarray,
    strength: float,
) -> float:
    """It adds to the `forces`.

    `widths` has σ for each pair of elements, and the cell is over 2·REACH·σ wide.
    """
    energy = 0.0
    for i in range(len(fractions)):
        for j in range(i):
            a = fractions[j, 0] - fractions[i, 0]
            b = fractions[j, 1] - fractions[i, 1]
            c = fractions[j, 2] - fractions[i, 2]
            a, b, c = a - np.rint(a), b - np.rint(b), c - np.rint(c)
            x = a * cell[0, 0] + b * cell[1, 0] + c * cell[2, 0]
            y = a * cell[0, 1] + b * cell[1, 1] + c * cell[2, 1]
            z = a * cell[0, 2] + b * cell[1, 2] + c * cell[2, 2]
            square, width_square = x * x + y * y + z * z, widths[element[i], element[j]] ** 2
            if square < REACH**2 * width_square:
                bell = math.exp(-square / width_square)
                energy -= strength * math.log1p(-bell)
                push = 2 * strength * bell / ((1 - bell) * width_square)
                for axis, component in enumerate((x, y, z)):
                    forces[j, axis] += push * component
                    forces[i, axis] -= push * component
    return energy
