"""What the engine's kernels know when they are compiled: the model's sizes, and the plan of their memory."""

from dataclasses import dataclass, replace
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
    features: int  # (atom, feature)
    standard: int
    sums: int  # (layer, atom, hidden), before the bias and SiLU
    sums_bar: int
    units: int  # (layer, atom, hidden), after them
    units_bar: int
    projections: int  # (atom, head)
    standard_bar: int  # Unless the dual kernel follows, these two take the room of `features` and `standard`.
    features_bar: int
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
    parts: int  # 2 if the tangents of all that follow it
    atoms: int = BLOCK
    threads: int = 32 * WARPS

    @classmethod
    def of(cls, sizes: Architecture, heads: int, is_dual: bool = False) -> "Layout":
        channels = sizes.channels if sizes.l_max else 0
        slab = (sizes.l_max + 1) ** 2 * BLOCK * channels
        states = (1 + 4 * sizes.products) * slab
        widths = (
            *[sizes.features] * 2,
            *[sizes.layers * sizes.hidden] * 4,
            heads,
            *[sizes.features * is_dual] * 2,
        )
        at = Scratch(*accumulate([0, states, states, *(BLOCK * width for width in widths)]))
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
            at=at if is_dual else replace(at, standard_bar=at.features, features_bar=at.standard),
            parts=1 + is_dual,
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
