"""The ways in which a cell may change, for the barostat and for relaxations."""

from itertools import combinations

import numpy as np

from symmforce.model.outputs import VOIGT_COLUMNS, VOIGT_ROWS

VOIGT_INDEX = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])  # of each entry of a symmetric matrix


def strain_modes(cell: np.ndarray, pbc: np.ndarray, freedom: str) -> np.ndarray:
    """(modes, 3, 3) matrices G such that a small amount ξ of one takes each row vector r to r + ξ·r·G.

    Only periodic directions change. `isotropic` keeps the cell's shape, `axes` its angles, and `full`
    nothing but its orientation.
    """
    vectors = cell[pbc]
    if not len(vectors):
        return np.zeros((0, 3, 3))
    if freedom == "axes":
        return np.linalg.pinv(vectors).T[:, :, None] * vectors[:, None]
    axes = np.eye(3) if pbc.all() else np.linalg.qr(vectors.T)[0].T
    stretches = axes[:, :, None] * axes[:, None]
    if freedom == "isotropic":
        return stretches.sum(0, keepdims=True) / np.sqrt(len(axes))
    shears = [(np.outer(a, b) + np.outer(b, a)) / np.sqrt(2) for a, b in combinations(axes, 2)]
    return np.array([*stretches, *shears])


def as_matrix(voigt: np.ndarray) -> np.ndarray:
    """(..., 6) -> (..., 3, 3)"""
    return voigt[..., VOIGT_INDEX]


def as_voigt(matrix: np.ndarray) -> np.ndarray:
    """(..., 3, 3) -> (..., 6)"""
    return matrix[..., VOIGT_ROWS, VOIGT_COLUMNS]
