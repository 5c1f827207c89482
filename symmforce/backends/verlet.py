"""What the engines' Verlet lists share: the atoms' periodic images, and the test of whether a list holds.

A point is an atom or one of its periodic images. With images as points of their own, a search needs no
periodicity, and a pair is just two indices.
"""

import math
from typing import Any

import numpy as np
import torch
from ase import Atoms

from symmforce.data.neighbors import compact_cell
from symmforce.model.density import Array

SKIN = 1.2  # Å that a list reaches beyond the cutoff
_IDENTITY = np.eye(3)


def periodic_points(positions: Array, cell: np.ndarray, pbc: np.ndarray, reach: float) -> tuple[Array, Array]:
    """The owners and shifts of the atoms, moved into one cell, and then of their images within `reach` of it.

    A point lies at positions[owner] + shift @ cell, whatever the positions and the cell later become. The
    shifts are whole numbers in float64. Arrays give arrays, and tensors give tensors on the same device.
    """
    xp: Any = np if isinstance(positions, np.ndarray) else torch
    like = {} if xp is np else {"device": positions.device}
    owners = xp.arange(len(positions), **like)
    if not pbc.any():
        return owners, xp.zeros_like(positions)
    _, compact = compact_cell(Atoms(cell=cell, pbc=pbc))
    inverse = np.linalg.inv(compact)[:, pbc]
    fractions = positions @ xp.asarray(inverse, **like)
    shifts = -xp.floor(fractions)
    fractions += shifts
    for axis, margin in enumerate((reach * np.linalg.norm(inverse, axis=0)).tolist()):
        steps = np.arange(1.0, math.ceil(margin) + 1)
        moves = xp.asarray(np.concatenate([steps, -steps]), **like)
        move, source = xp.where(abs(fractions[owners, axis] + moves[:, None] - 0.5) < 0.5 + margin)
        moved = shifts[source]
        moved[:, axis] += moves[move]
        owners = xp.concatenate([owners, owners[source]])
        shifts = xp.concatenate([shifts, moved])
    to_given_cell = (compact[pbc] @ inverse_cell(cell, pbc)).round()
    return owners, shifts @ xp.asarray(to_given_cell, **like)


def inverse_cell(cell: np.ndarray, pbc: np.ndarray) -> np.ndarray:
    """(3, 3) from vectors to fractions of the periodic cell vectors, and to 0 for the others."""
    periodic = cell[pbc]
    return np.linalg.solve(periodic @ periodic.T, periodic).T @ _IDENTITY[pbc]


def allowed_motion(
    deformation: np.ndarray,
    built: np.ndarray,
    inverse: np.ndarray,
    cell: np.ndarray,
    cutoff: float,
    skin: float,
) -> float:
    """Write the `deformation` D since a list was made, and return how far an atom may lie from old @ D.

    The list was made in the cell `built`, with that `inverse_cell`. A pair outside it was over cutoff + skin
    apart, and D shrinks no vector by more than Gershgorin's bound on the eigenvalues of DᵀD allows. Each atom
    may use half of what is left of the skin, which is negative if nothing is.
    """
    for a in range(3):
        for b in range(3):
            deformation[a, b] = a == b
            for k in range(3):
                deformation[a, b] += inverse[a, k] * (cell[k, b] - built[k, b])
    least = math.inf
    for a in range(3):
        bound = 0.0
        for b in range(3):
            product = 0.0
            for k in range(3):
                product += deformation[k, a] * deformation[k, b]
            bound += product if a == b else -abs(product)
        least = min(least, bound if bound > 0 else 0.0)  # NaN counts as 0.
    return (math.sqrt(least) * (cutoff + skin) - cutoff) / 2
