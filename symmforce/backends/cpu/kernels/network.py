"""What the kernels of the invariants and of the MLP share: their sizes and their workspace.

A block has atoms of one element, so every layer is a matrix product with that element's weights.
"""

from collections.abc import Hashable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.kernels.algebra import SparseTable, sparse_table
from symmforce.backends.cpu.kernels.edges import BLOCK, aligned_zeros
from symmforce.model.harmonics import gaunt_coefficients
from symmforce.model.uncertainty import HEADS


class PaddedSizes(NamedTuple):
    """`Architecture`, with every width padded to whole vectors."""

    radial: int
    channels: int
    l_max: int
    shifts: int
    products: int
    l_product: int
    hidden: int
    layers: int
    features: int


class Block(NamedTuple):
    element: int
    stack: int  # which set of matrices is this element's
    atoms: int  # padded, so that atoms · channels is a multiple of WIDE


class Transposes(NamedTuple):
    """Each matrix of `Weights` transposed, for the pullback."""

    embed: np.ndarray
    mix: np.ndarray
    first: np.ndarray
    deeper: np.ndarray


class NetworkSpace(NamedTuple):
    """One thread's workspace of grids."""

    density: np.ndarray  # (lm · atom, radial)
    density_bar: np.ndarray
    states: np.ndarray  # slabs of (lm · atom, channels): A, then for each product its two factors, A·W3 and X
    states_bar: np.ndarray
    features: np.ndarray  # (atom, features)
    features_bar: np.ndarray
    hidden: np.ndarray  # (layer · atom, hidden) after SiLU
    hidden_slope: np.ndarray
    hidden_bar: np.ndarray
    heads: np.ndarray  # (atom, HEADS) of the uncertainty
    seed: np.ndarray  # (atom, 1) the cotangent of each site energy
    energy: np.ndarray  # (atom, 1)
    gaunt: SparseTable


def network_space(sizes: PaddedSizes, vectors: np.ndarray, owner: Hashable) -> NetworkSpace:
    """The owner's workspace, which is dual if the vectors are."""
    return _network_space(owner, vectors.shape[:-2], vectors.dtype, sizes)


@lru_cache(64)
def _network_space(
    owner: Hashable, parts: tuple[int, ...], dtype: np.dtype, sizes: PaddedSizes
) -> NetworkSpace:
    def grid(rows: int, columns: int) -> np.ndarray:
        return aligned_zeros((*parts, rows, columns), dtype)

    density_rows = (sizes.l_max + 1) ** 2 * BLOCK
    state_rows = density_rows + 4 * sizes.products * (sizes.l_product + 1) ** 2 * BLOCK + 1
    return NetworkSpace(
        density=grid(density_rows, sizes.radial),
        density_bar=grid(density_rows, sizes.radial),
        states=grid(state_rows, sizes.channels),
        states_bar=grid(state_rows, sizes.channels),
        features=grid(BLOCK, sizes.features),
        features_bar=grid(BLOCK, sizes.features),
        hidden=grid(sizes.layers * BLOCK, sizes.hidden),
        hidden_slope=grid(sizes.layers * BLOCK, sizes.hidden),
        hidden_bar=grid(sizes.layers * BLOCK, sizes.hidden),
        heads=grid(BLOCK, HEADS),
        seed=grid(BLOCK, 1),
        energy=grid(BLOCK, 1),
        gaunt=_gaunt(sizes.l_product, dtype),
    )


@cache
def _gaunt(l_max: int, dtype: np.dtype) -> SparseTable:
    return sparse_table(gaunt_coefficients(l_max), dtype)
