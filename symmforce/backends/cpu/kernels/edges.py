"""The steps from neighbour vectors to the density and back, for one block of atoms.

A block's edges are copied side by side into a small workspace that stays in cache. Geometry and harmonics
are vectorised over edges, and radial functions over k, so a pair's parameters are one contiguous load. An
atom's density is then the matrix product Y[lm, edge] @ R[edge, k], with no padding and no scatter.
"""

from collections.abc import Hashable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.kernels.algebra import SparseTable, contract, matmul, padded, sparse_table
from symmforce.backends.cpu.kernels.compiling import subroutine
from symmforce.backends.cpu.kernels.grids import (
    Grid,
    add_to,
    item,
    load,
    store,
    transpose_tile,
    transposed,
    window,
)
from symmforce.backends.cpu.kernels.lanes import WIDTH, clamp, exp, highest, sqrt, total, zero_like
from symmforce.model.density import Edges
from symmforce.model.envelopes import CUTOFF_EPS
from symmforce.model.harmonics import degrees, gradient_coefficients

BLOCK = 12  # atoms

# The rows of `EdgeSpace.geometry`.
UNIT = 0  # three rows, for x, y and z
DISTANCE = 3
ENVELOPE = 4
ENVELOPE_SLOPE = 5
FADE = 6
DISTANCE_BAR = 7
UNIT_BAR = 8  # three rows
GEOMETRY_ROWS = 11


class EdgeSpace(NamedTuple):
    """One thread's workspace. The atoms of a block are its members, and each of their edges has a slot."""

    first: np.ndarray  # (BLOCK + 1,) each atom's first slot
    pair: np.ndarray  # (slots,)
    geometry: np.ndarray  # grid (GEOMETRY_ROWS, slots)
    harmonics: np.ndarray  # grid (lm, slots)
    harmonics_bar: np.ndarray
    gaussians: np.ndarray  # grid (slots, K)
    radial: np.ndarray
    radial_by_k: np.ndarray  # grid (K, slots)
    raising: SparseTable  # the harmonics of degree l from those of l - 1
    lowering: SparseTable  # their gradients


def most_edges(edges: Edges[np.ndarray]) -> int:
    """The largest number of edges that an atom has."""
    return int((edges.first[1:] - edges.first[:-1]).max(initial=0))


def edge_space(vectors: np.ndarray, most: int, l_max: int, width: int, owner: Hashable) -> EdgeSpace:
    """The owner's workspace for atoms of up to `most` edges, which is dual if the vectors are."""
    # Rows are an odd number of cache lines long, or a column would crowd into a few sets of the cache.
    slots = BLOCK * padded(most, 16) + 16
    return _edge_space(owner, vectors.shape[:-2], vectors.dtype, slots, l_max, width)


@lru_cache(64)
def _edge_space(
    owner: Hashable, parts: tuple[int, ...], dtype: np.dtype, slots: int, l_max: int, width: int
) -> EdgeSpace:
    def grid(rows: int, columns: int) -> np.ndarray:
        return aligned_zeros((*parts, rows, columns), dtype)

    raising, lowering = _tables(l_max, dtype)
    return EdgeSpace(
        first=np.zeros(BLOCK + 1, np.int64),
        pair=np.zeros(slots, np.int64),
        geometry=grid(GEOMETRY_ROWS, slots),
        harmonics=grid((l_max + 1) ** 2, slots),
        harmonics_bar=grid((l_max + 1) ** 2, slots),
        gaussians=grid(slots, width),
        radial=grid(slots, width),
        radial_by_k=grid(width, slots),
        raising=raising,
        lowering=lowering,
    )


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = np.prod(shape)
    memory = np.zeros(size + 16, dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + size].reshape(shape)


@cache
def _tables(l_max: int, dtype: np.dtype) -> tuple[SparseTable, SparseTable]:
    gradient = gradient_coefficients(l_max)
    raising = gradient[1:] / degrees(l_max)[1:, None, None]
    return sparse_table(raising, dtype), sparse_table(gradient.transpose(2, 0, 1), dtype)


@subroutine
def expand_angles(space: EdgeSpace, vectors: Grid, edges: Edges, atoms: np.ndarray) -> None:
    """Fill the workspace with the geometry and the harmonics of the atoms' edges."""
    slots = _gather(space, vectors, edges, atoms)
    geometry, harmonics = space.geometry, space.harmonics
    _measure(geometry, slots, vectors.shape[-1] == 1, edges.cutoff)
    for slot in range(0, slots, WIDTH):
        store(harmonics, 0, slot, zero_like(load(harmonics, 0, slot)) + 1)
    lower, unit = window(harmonics, 0, 0, 1), window(geometry, UNIT, 0, 1)
    contract(window(harmonics, 1, 0, 1), lower, unit, space.raising, slots)


@subroutine
def expand_radial(space: EdgeSpace, parameters: Grid) -> None:
    """Fill the workspace with the radial functions.

    `parameters` has rows of weights, then of eta, then of Fs.
    """
    geometry = space.geometry
    pairs = parameters.shape[-2] // 3
    for slot in range(space.first[BLOCK]):
        distance = item(geometry, DISTANCE, slot)
        envelope = item(geometry, ENVELOPE, slot)
        pair = space.pair[np.uint64(slot)]
        for k in range(0, parameters.shape[-1], WIDTH):
            offset = load(parameters, 2 * pairs + pair, k) - distance
            gaussian = exp(-1 * load(parameters, pairs + pair, k) * offset * offset)
            store(space.gaussians, slot, k, gaussian)
            store(space.radial, slot, k, load(parameters, pair, k) * envelope * gaussian)


@subroutine
def _gather(space: EdgeSpace, vectors: Grid, edges: Edges, atoms: np.ndarray) -> int:
    """Copy the atoms' edges into the workspace, and return their number."""
    slot = 0
    for member in range(BLOCK):
        if member < len(atoms):
            for edge in range(edges.first[atoms[member]], edges.first[atoms[member] + 1]):
                store(space.geometry, UNIT, slot, item(vectors, edge, 0))
                if vectors.shape[-1] == 3:
                    store(space.geometry, UNIT + 1, slot, item(vectors, edge, 1))
                    store(space.geometry, UNIT + 2, slot, item(vectors, edge, 2))
                pair = space.pair[np.uint64(slot)] = edges.pair[np.uint64(edge)]
                store(space.geometry, FADE, slot, edges.fade[np.uint32(pair)])
                slot += 1
        space.first[member + 1] = slot
    return slot


@subroutine
def _measure(geometry: Grid, slots: int, signed: bool, cutoff: float) -> None:
    """Turn vectors into directions, distances, envelopes and the envelopes' slopes."""
    for slot in range(0, slots, WIDTH):
        x, y, z = load(geometry, UNIT, slot), load(geometry, UNIT + 1, slot), load(geometry, UNIT + 2, slot)
        if signed:
            distance = clamp(x, -cutoff, cutoff)
        else:
            distance = sqrt(x * x + y * y + z * z)
            inverse = 1 / distance
            store(geometry, UNIT, slot, x * inverse)
            store(geometry, UNIT + 1, slot, y * inverse)
            store(geometry, UNIT + 2, slot, z * inverse)
        smooth, smooth_slope = smooth_cutoff(distance, 1 / cutoff)
        fade = load(geometry, FADE, slot)
        steepness = 2 * fade / clamp(fade * fade, 1e-30, np.inf)  # 2 / fade, or 0
        t = clamp(1 + (distance - fade) * steepness, 0, 1)
        rise = t * t * t * (10 + t * (6 * t - 15))
        rise_slope = 30 * steepness * t * t * (1 - t) * (1 - t)
        store(geometry, DISTANCE, slot, distance)
        store(geometry, ENVELOPE, slot, smooth * rise)
        store(geometry, ENVELOPE_SLOPE, slot, smooth_slope * rise + smooth * rise_slope)


@subroutine
def smooth_cutoff(distance: Grid, inverse_cutoff: float) -> tuple:
    """fc and its slope."""
    x = distance * inverse_cutoff
    pole = 1 / clamp(1 - x * x, CUTOFF_EPS, 1)
    value = exp(1 - pole)
    return value, -2 * inverse_cutoff * value * x * pole * pole


@subroutine
def sum_density(density: Grid, space: EdgeSpace, member: int) -> None:
    """Write density[lm, k] for one member of the block."""
    first = space.first[member]
    count = space.first[member + 1] - first
    shape = space.harmonics.shape[-2], count, space.radial.shape[-1]
    matmul(density, window(space.harmonics, 0, first, 1), window(space.radial, first, 0, 1), shape, False)


@subroutine
def spread_cotangent(cotangent: Grid, space: EdgeSpace, member: int, angular: bool) -> None:
    """From an atom's cotangent[lm, k] to that of its radial functions, in their place, and of its harmonics.

    Call it for the members in order, because each overwrites a few slots of the next.
    """
    first = space.first[member]
    count = space.first[member + 1] - first
    lm, width = space.harmonics.shape[-2], space.radial.shape[-1]
    radial = window(space.radial, first, 0, 1)
    if angular and lm > 1:
        by_k = window(space.radial_by_k, 0, 0, 1)
        for slot in range(0, count, WIDTH):
            for k in range(0, width, WIDTH):
                transpose_tile(window(by_k, k, slot, 1), window(radial, slot, k, 1))
        target = window(space.harmonics_bar, 1, first, 1)
        matmul(target, window(cotangent, 1, 0, 1), by_k, (lm - 1, width, count), False)
    matmul(radial, transposed(window(space.harmonics, 0, first, 1)), cotangent, (count, lm, width), False)


@subroutine
def pull_radial(space: EdgeSpace, parameters: Grid, gradient: Grid | None) -> None:
    """From the radial functions' cotangents to the distances', adding to `gradient` if it is given."""
    geometry = space.geometry
    pairs = parameters.shape[-2] // 3
    for slot in range(space.first[BLOCK]):
        distance = item(geometry, DISTANCE, slot)
        envelope = item(geometry, ENVELOPE, slot)
        pair = space.pair[np.uint64(slot)]
        envelope_slope = item(geometry, ENVELOPE_SLOPE, slot)
        distance_bar = zero_like(load(space.radial, slot, 0))
        for k in range(0, parameters.shape[-1], WIDTH):
            offset = distance - load(parameters, 2 * pairs + pair, k)
            bare = load(space.radial, slot, k) * load(space.gaussians, slot, k)
            weighted = bare * load(parameters, pair, k)
            along = weighted * envelope * offset
            center_bar = 2 * load(parameters, pairs + pair, k) * along
            distance_bar += weighted * envelope_slope - center_bar
            if gradient is not None:
                add_to(gradient, pair, k, highest(bare * envelope))
                add_to(gradient, pairs + pair, k, highest(-1 * along * offset))
                add_to(gradient, 2 * pairs + pair, k, highest(center_bar))
        store(geometry, DISTANCE_BAR, slot, total(distance_bar))


@subroutine
def pull_vectors(gradient: Grid, space: EdgeSpace, edges: Edges, atoms: np.ndarray) -> None:
    """From the cotangents of distances and harmonics to gradient[edge, axis]."""
    geometry = space.geometry
    slots = space.first[BLOCK]
    axes = gradient.shape[-1]
    if axes == 3:
        harmonics_bar, harmonics = window(space.harmonics_bar, 0, 0, 1), window(space.harmonics, 0, 0, 1)
        contract(window(geometry, UNIT_BAR, 0, 1), harmonics_bar, harmonics, space.lowering, slots)
        for slot in range(0, slots, WIDTH):
            # g = r̄·u + (ū - u·(u·ū)) / r, since only the part of ū across u turns the direction.
            inverse = 1 / load(geometry, DISTANCE, slot)
            along = load(geometry, DISTANCE_BAR, slot)
            for axis in range(3):
                along -= load(geometry, UNIT + axis, slot) * load(geometry, UNIT_BAR + axis, slot) * inverse
            for axis in range(3):
                turn = load(geometry, UNIT_BAR + axis, slot) * inverse
                store(geometry, UNIT_BAR + axis, slot, along * load(geometry, UNIT + axis, slot) + turn)
    row = UNIT_BAR if axes == 3 else DISTANCE_BAR
    for member in range(len(atoms)):
        shift = edges.first[atoms[member]] - space.first[member]
        for slot in range(space.first[member], space.first[member + 1]):
            store(gradient, slot + shift, 0, highest(item(geometry, row, slot)))
            if axes == 3:
                store(gradient, slot + shift, 1, highest(item(geometry, row + 1, slot)))
                store(gradient, slot + shift, 2, highest(item(geometry, row + 2, slot)))
