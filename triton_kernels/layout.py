"""What the engine's kernels know when they are compiled: the model's sizes, and the plan of their memory."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np

from symmforce.model.architecture import Architecture
from symmforce.model.harmonics import degrees, gaunt_coefficients, gradient_coefficients

BLOCK = 16  # atoms in a program of the network kernel, all of one element
WARPS = 4


@dataclass(frozen=True)
class Scratch:
    """Where each array starts in a program's scratch memory. `name_bar` is the cotangent of `name`."""

    states: int  # slabs of (lm, atom, channel): A, then for each product its two factors, A·W3 and X
    states_bar: int
    features: int  # (atom, feature); later the cotangent of `standard`
    standard: int  # (atom, feature); later the cotangent of `features`
    sums: int  # (layer, atom, hidden), before the bias and SiLU
    sums_bar: int  # (atom, hidden), of one layer at a time
    units: int  # (atom, hidden) after SiLU, of one layer at a time; later their cotangent
    projections: int  # (atom, head)
    size: int


@dataclass(frozen=True)
class Layout:
    """`Architecture` as one compile-time argument. Its repr is the key of the compiled kernel."""

    radial: int
    channels: int
    l_max: int
    shifts: int
    products: int
    l_product: int
    hidden: int
    layers: int
    features: int
    heads: int  # of the probe; 0 without one
    own_matrices: bool  # whether each element has its own set
    slab: int  # the length of one slab of `Scratch.states`
    at: Scratch
    atoms: int = BLOCK
    threads: int = 32 * WARPS

    @classmethod
    def of(cls, sizes: Architecture, heads: int) -> "Layout":
        channels = sizes.channels if sizes.l_max else 0
        slab = (sizes.l_max + 1) ** 2 * BLOCK * channels
        states = (1 + 4 * sizes.products) * slab
        widths = (
            sizes.features,
            sizes.features,
            sizes.layers * sizes.hidden,
            sizes.hidden,
            sizes.hidden,
            heads,
        )
        return cls(
            radial=sizes.radial,
            channels=channels,
            l_max=sizes.l_max,
            shifts=sizes.shifts,
            products=sizes.products,
            l_product=sizes.l_product,
            hidden=sizes.hidden,
            layers=sizes.layers,
            features=sizes.features,
            heads=heads,
            own_matrices=sizes.element_rank > 1,
            slab=slab,
            at=Scratch(*accumulate([0, states, states, *(BLOCK * width for width in widths)])),
        )

    @property
    def gaunt(self) -> tuple:
        """Entry [a][b] holds each c and G[a, b, c] that is not 0."""
        return _gaunt(self.l_product)

    @property
    def recurrence(self) -> tuple:
        """Entry [a][axis] holds each b and D[a, b, axis] / l that is not 0."""
        return _recurrence(self.l_max)


@cache
def _gaunt(l_max: int) -> tuple:
    return _sparse(gaunt_coefficients(l_max))


@cache
def _recurrence(l_max: int) -> tuple:
    return _sparse(gradient_coefficients(l_max).transpose(0, 2, 1) / degrees(l_max).clip(1)[:, None, None])


def _sparse(table: np.ndarray) -> tuple:
    if table.ndim > 1:
        return tuple(map(_sparse, table))
    return tuple((int(index), float(table[index])) for index in np.flatnonzero(table))
