"""Real spherical harmonics, and the constant tables that differentiate and multiply them.

Y_lm has mean square one on the sphere, and stands at index l² + l + m.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


def harmonics(unit: Tensor, l_max: int) -> Tensor:
    """Y_lm of unit vectors: (..., 3) -> (..., (l_max + 1)²)."""
    x, y, z = unit.unbind(-1)
    return torch.stack([torch.ones_like(x), *harmonic_terms(x, y, z, l_max)[1:]], -1)


def harmonic_terms(x: Any, y: Any, z: Any, l_max: int) -> list[Any]:
    """The same as a list, for components of any type that has arithmetic. The first is the number 1."""
    values = {}
    cos, sin = x, y  # (x + iy)^m
    diagonal = 1.0
    for m in range(l_max + 1):
        if m > 1:
            cos, sin = x * cos - y * sin, x * sin + y * cos
        if m:
            diagonal *= math.sqrt((2 * m + 1) / (2 * m if m > 1 else 1))
        # The normalised Legendre functions without their factor sin^m, by recurrence in the degree.
        lower, legendre, last_factor = 0.0, diagonal, 1.0
        for degree in range(m, l_max + 1):
            if degree > m:
                factor = math.sqrt((4 * degree**2 - 1) / (degree**2 - m**2))
                lower, legendre = legendre, factor * legendre * z - factor / last_factor * lower
                last_factor = factor
            values[degree, -m] = legendre * sin if m else legendre
            values[degree, m] = legendre * cos if m else legendre
    return [values[key] for key in sorted(values)]


def degrees(l_max: int) -> np.ndarray:
    """The degree l at each index lm."""
    return np.repeat(np.arange(l_max + 1), 2 * np.arange(l_max + 1) + 1)


def sphere_grid(degree: int) -> tuple[Tensor, Tensor]:
    """Points (n, 3) and weights (n,) that average any polynomial up to `degree` over the sphere exactly."""
    heights, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    z, angle = np.meshgrid(heights, np.linspace(0, 2 * np.pi, degree + 1, endpoint=False), indexing="ij")
    points = np.stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z], -1)
    weights = np.repeat(weights, degree + 1) / (2 * (degree + 1))
    return torch.from_numpy(points.reshape(-1, 3)), torch.from_numpy(weights)


@cache
def gaunt_coefficients(l_max: int) -> np.ndarray:
    """G[a, b, c], the mean of Y_a·Y_b·Y_c: the product Y_b·Y_c holds G[a, b, c] of Y_a."""
    points, weights = sphere_grid(3 * l_max)
    y = harmonics(points, l_max).numpy()
    return _without_noise((y.T[:, None] * y.T * weights.numpy()) @ y)


@cache
def gradient_coefficients(l_max: int) -> np.ndarray:
    """D[a, b, axis], such that the solid harmonics S_a = r^l·Y_a obey ∂S_a/∂axis = Σ_b D[a, b, axis]·S_b.

    Only b of degree l - 1 appear. By Euler's theorem the same table gives the harmonics themselves:
    l·S_a = Σ D[a, b, axis]·S_b·r[axis].
    """
    points, weights = sphere_grid(2 * l_max)
    y, degree = harmonics(points, l_max).numpy(), degrees(l_max)
    overlap = (y.T[:, None] * y.T * weights.numpy()) @ points.numpy()
    one_lower = degree[:, None] == degree + 1
    return _without_noise(overlap * (one_lower * (2 * degree[:, None] + 1))[..., None])


def _without_noise(table: np.ndarray) -> np.ndarray:
    return np.where(abs(table) < 1e-10, 0.0, table)
