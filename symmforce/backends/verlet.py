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
    to_given_cell = (compact[pbc] @ np.linalg.pinv(cell[pbc])).round() @ _IDENTITY[pbc]
    return owners, shifts @ xp.asarray(to_given_cell, **like)


def allowed_motion(
    built: np.ndarray, cell: np.ndarray, pbc: np.ndarray, cutoff: float
) -> tuple[np.ndarray, float]:
    """For a list made in the cell `built`: the deformation D since, and how far an atom may lie from old @ D.

    A pair outside the list was over cutoff + SKIN apart, and D shrinks no vector by more than its smallest
    singular value. Each atom may use half of what is left of the skin, which is negative if nothing is.
    """
    if built.tobytes() == cell.tobytes():
        return _IDENTITY, SKIN / 2
    if not np.isfinite(cell).all():
        return _IDENTITY, -1.0
    deformation = _IDENTITY + np.linalg.pinv(built[pbc]) @ (cell - built)[pbc]
    shrinkage = np.linalg.svd(deformation, compute_uv=False)[-1]
    return deformation, (shrinkage * (cutoff + SKIN) - cutoff) / 2
