"""Real spherical harmonics as products of linear factors, a form in which every lm takes the same steps."""

import math

import numpy as np
from numpy.polynomial import Legendre


def harmonic_factors(l_max: int) -> np.ndarray:
    """F (l_max, 4, (l_max + 1)²), with Y_lm(x, y, z) = Π_j F[j, :, lm] · (x, y, z, 1) on the unit sphere.

    Y_lm vanishes on l - |m| circles of latitude and on |m| planes through the poles. Each gives one
    factor, and the other l_max - l factors are 1.
    """
    table = np.zeros((l_max, 4, (l_max + 1) ** 2))
    table[:, 3] = 1
    for degree in range(1, l_max + 1):
        for m in range(-degree, degree + 1):
            order, index = abs(m), degree**2 + degree + m
            legendre = Legendre.basis(degree).deriv(order)
            circles = [(0, 0, 1, -height) for height in legendre.roots().real.astype(float)]
            # sin(nφ) = 2^(n-1) Π_j sin(φ + jπ/n), and cos(nφ) is the same a quarter period on.
            angles = [math.pi * (j + (0.5 if m > 0 else 0)) / order for j in range(order)]
            planes = [(math.sin(angle), math.cos(angle), 0, 0) for angle in angles]
            table[:degree, :, index] = circles + planes

            norm = math.sqrt((2 * degree + 1) * (2 if m else 1) / math.perm(degree + order, 2 * order))
            leading = math.comb(2 * degree, degree) * math.perm(degree, order) / 2**degree  # of `legendre`
            table[0, :, index] *= norm * leading * 2 ** max(order - 1, 0)
    return table
