"""The product of two functions on the sphere, channel by channel, cut off at the degree of its factors.

A function goes from its harmonics to rings of constant z, on each of which it is a Fourier series in the
longitude. There the product is a short convolution. Gauss's rule in z then takes it back, exactly.

Rings have the shape (2·l_max + 1, heights · channels). The complex coefficient of order m ≥ 0 has its real
part in row l_max + m, and its imaginary part in row l_max - m.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, Span, spans, subroutine
from symmforce.backends.cpu.compiler.lanes import Lanes, dot
from symmforce.model.harmonics import harmonic_terms


def ring_shape(l_max: int, channels: int) -> tuple[int, int]:
    return 2 * l_max + 1, len(_quadrature(l_max)[0]) * channels


@subroutine
def to_rings(rings: Grid, x: Grid) -> None:
    """From x[lm, channel]. A harmonic is even or odd in z, so two rings share each sum."""
    l_max = rings.shape[0] // 2
    weights, table = _quadrature(l_max)
    rings = rings.reshape(2 * l_max + 1, len(weights), x.shape[1])
    for c, m, even, odd in _orders(l_max, x.shape[1]):
        values = {lm: x[lm, c] for lm in even + odd}
        for north, south in _mirrored(len(weights)):
            factors = table[north] * (0.5 if m else 1.0)
            same = dot((factors[lm], values[lm]) for lm in even)
            if odd and north != south:
                opposite = dot((factors[lm], values[lm]) for lm in odd)
                rings[l_max + m, north, c], rings[l_max + m, south, c] = same + opposite, same - opposite
            else:
                rings[l_max + m, north, c] = rings[l_max + m, south, c] = same


@subroutine
def from_rings(x: Grid, rings: Grid) -> None:
    l_max = rings.shape[0] // 2
    weights, table = _quadrature(l_max)
    rings = rings.reshape(2 * l_max + 1, len(weights), x.shape[1])
    for c, m, even, odd in _orders(l_max, x.shape[1]):
        sums, differences = {}, {}
        for north, south in _mirrored(len(weights)):
            above, below = rings[l_max + m, north, c], rings[l_max + m, south, c]
            sums[north] = above if north == south else above + below
            if north != south:
                differences[north] = above - below
        for harmonics, combined in ((even, sums), (odd, differences)):
            for lm in harmonics:
                x[lm, c] = dot((weights[ring] * table[ring, lm], value) for ring, value in combined.items())


@subroutine
def multiply_rings(product: Grid, left: Grid, right: Grid) -> None:
    l_max = product.shape[0] // 2
    for span in spans(product.shape[1]):
        a, b = (_coefficients(rings, span) for rings in (left, right))
        for m in range(l_max + 1):
            real: list[tuple[Lanes, Lanes]] = []
            imaginary: list[tuple[Lanes, Lanes]] = []
            for first in range(m - l_max, l_max + 1) if m else range(1, l_max + 1):
                (a_real, a_imaginary), (b_real, b_imaginary) = a[first], b[m - first]
                real.append((a_real, b_real))
                if a_imaginary and b_imaginary:
                    real.append((-a_imaginary, b_imaginary))
                imaginary += [pair for pair in ((a_real, b_imaginary), (a_imaginary, b_real)) if all(pair)]
            if m:
                product[l_max + m, span], product[l_max - m, span] = dot(real), dot(imaginary)
            else:  # The terms of the negative orders equal those of the positive ones.
                doubled = [(2.0, dot(real))] if real else []
                product[l_max, span] = dot([(a[0][0], b[0][0]), *doubled])


def _coefficients(rings: Grid, span: Span) -> dict[int, tuple]:
    """The real and the imaginary part of each order. A negative order is the conjugate of the positive."""
    l_max = rings.shape[0] // 2
    coefficients: dict[int, tuple] = {0: (rings[l_max, span], None)}
    for m in range(1, l_max + 1):
        real, imaginary = rings[l_max + m, span], rings[l_max - m, span]
        coefficients |= {m: (real, imaginary), -m: (real, -imaginary)}
    return coefficients


def _orders(l_max: int, channels: int) -> Iterator[tuple[Span, int, list[int], list[int]]]:
    """A loop over the channels and the orders m, with the harmonics that are even in z and the odd ones."""
    for c in spans(channels):
        for m in range(-l_max, l_max + 1):
            harmonics = [degree * (degree + 1) + m for degree in range(abs(m), l_max + 1)]
            yield c, m, harmonics[::2], harmonics[1::2]


def _mirrored(count: int) -> list[tuple[int, int]]:
    return [(ring, count - 1 - ring) for ring in range((count + 1) // 2)]


@cache
def _quadrature(l_max: int) -> tuple[np.ndarray, np.ndarray]:
    """The rings' weights, and (rings, lm) each harmonic without its factor cos(m·φ) or sin(m·φ)."""
    z, weights = np.polynomial.legendre.leggauss(3 * l_max // 2 + 1)
    values = np.stack(np.broadcast_arrays(z, *harmonic_terms(np.sqrt(1 - z * z), 0 * z, z, l_max))[1:], 1)
    of_cosine = [
        degree * (degree + 1) + abs(m) for degree in range(l_max + 1) for m in range(-degree, degree + 1)
    ]
    return weights / 2, values[:, of_cosine]
