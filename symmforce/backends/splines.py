"""What the CPU's and the GPU's meshes for the Coulomb sum share: their size, and their B-splines."""

import math
from functools import cache

import numpy as np
from scipy import fft

from symmforce.errors import InputError
from symmforce.limits import MAX_MESH_POINTS

# The splines' order, and the mesh's spacing in widths of the smearing, for each precision.
RESOLUTIONS = {"float32": (8, 0.6), "float64": (12, 0.3)}


def fewest_points(box: np.ndarray, precision: str, smearing: float) -> np.ndarray:
    """(3,) that a mesh needs along each of the box's vectors."""
    order, spacing = RESOLUTIONS[precision]
    return np.maximum(np.ceil(np.linalg.norm(box, axis=1) / (spacing * smearing)), order)


def mesh_shape(box: np.ndarray, precision: str, smearing: float) -> np.ndarray:
    """(3,) at least the `fewest_points`, in numbers that an FFT takes quickly."""
    if (fewest := fewest_points(box, precision, smearing)).prod() > MAX_MESH_POINTS:
        sides = " × ".join(f"{side:.0f}" for side in np.linalg.norm(box, axis=1))
        raise InputError(
            f"the charges need a mesh over {sides} Å, which is past the limit of {MAX_MESH_POINTS:,} "
            "points; give a molecule or a slab pbc=False along its vacuum"
        )
    return np.array([fft.next_fast_len(int(count), real=True) for count in fewest])


@cache
def spline_table(order: int) -> np.ndarray:
    """(power, point) the cardinal B-spline's weight on each point, as a polynomial in the fraction."""
    table = np.zeros((order, order))
    for power, point in np.ndindex(table.shape):
        piece = order - 1 - point
        terms = (
            (-1) ** k * math.comb(order, k) * (piece - k) ** (order - 1 - power) for k in range(piece + 1)
        )
        table[power, point] = math.comb(order - 1, power) * sum(terms) / math.factorial(order - 1)
    return table
