"""The whole model in one pass over each block of atoms, with no autograd and nothing leaving the cache.

The plain form gives site energies and g = ∂E/∂(edge vector). The dual form gives the gradient of any loss on
them. With ē = ∂loss/∂(site energy) and v = ∂loss/∂g, that gradient is the tangent of ∂E/∂weights when the
vectors move along v and the cotangent 1 of each site energy, its seed, moves along ē.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.kernels.compiling import kernel, subroutine
from symmforce.backends.cpu.kernels.edges import (
    BLOCK,
    DISTANCE,
    DISTANCE_BAR,
    ENVELOPE,
    ENVELOPE_SLOPE,
    EdgeSpace,
    edge_space,
    expand_angles,
    expand_radial,
    pull_radial,
    pull_vectors,
    smooth_cutoff,
    spread_cotangent,
    sum_density,
)
from symmforce.backends.cpu.kernels.grids import Grid, add_to, item, store, window
from symmforce.backends.cpu.kernels.invariants import invariants_backward, invariants_forward
from symmforce.backends.cpu.kernels.lanes import exp, highest, scalar, zero_like
from symmforce.backends.cpu.kernels.mlp import mlp_backward, mlp_forward, write_novelty
from symmforce.backends.cpu.kernels.network import Block, NetworkSpace, PaddedSizes, Transposes, network_space
from symmforce.backends.cpu.kernels.profile import Phase, lap
from symmforce.backends.weights import AMPLITUDES, DECAYS, ONSET, REACH, WALL, Constants, Weights
from symmforce.model.density import Edges


class PackedModel(NamedTuple):
    """A model as `cpu.padding` lays it out."""

    sizes: PaddedSizes
    weights: Weights
    transposes: Transposes
    constants: Constants
    own_matrices: bool  # whether each element has its own set


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    edges: EdgeSpace
    network: NetworkSpace
    clock: np.ndarray | None  # for `profile.lap`


class SiteResults(NamedTuple):
    """What the plain kernel writes."""

    energy: np.ndarray  # (atoms,) without the offsets
    novelty: np.ndarray  # (atoms,) if the model has an uncertainty
    gradient: np.ndarray  # (edges, 3) g


def workspace(
    sizes: PaddedSizes, vectors: np.ndarray, most_edges: int, owner: Hashable, clock: np.ndarray | None = None
) -> Workspace:
    """The owner's workspace for atoms of up to `most_edges` edges. It is dual if the vectors are."""
    edges = edge_space(vectors, most_edges, sizes.l_max, sizes.radial, owner)
    return Workspace(edges, network_space(sizes, vectors, owner), clock)


@kernel
def evaluate_sites(
    out: SiteResults,
    model: PackedModel,
    vectors: Grid,
    edges: Edges,
    element: np.ndarray,
    atoms: np.ndarray,
    space: Workspace,
) -> None:
    """Write the results of `atoms`, which are indices sorted by element."""
    start = 0
    while start < len(atoms):
        block = atoms[start : _block_end(atoms, element, start)]
        for member in range(BLOCK):
            store(space.network.seed, member, 0, 1.0)
        _forward_and_back(model, vectors, edges, element[block[0]], block, space, None)
        _add_repulsion(model.constants.repulsion, space.edges, space.network.energy)
        lap(space.clock, Phase.RADIAL_BACK)
        pull_vectors(out.gradient, space.edges, edges, block)
        lap(space.clock, Phase.HARMONICS_BACK)
        for member in range(len(block)):
            out.energy[block[member]] = space.network.energy[member, 0]
        if model.constants.probe.size:
            write_novelty(out.novelty, space.network, model.constants.probe, element[block[0]], block)
        start += len(block)


@kernel
def training_gradient(
    gradient: Weights,
    seeds: Grid,
    model: PackedModel,
    vectors: Grid,
    edges: Edges,
    element: np.ndarray,
    atoms: np.ndarray,
    space: Workspace,
) -> None:
    """Add the part of `atoms` to the gradient in the weights. The seeds and the vectors are dual."""
    start = 0
    while start < len(atoms):
        block = atoms[start : _block_end(atoms, element, start)]
        for member in range(BLOCK):
            store(space.network.seed, member, 0, 0.0)
        for member in range(len(block)):
            store(space.network.seed, member, 0, item(seeds, block[member], 0))
        _forward_and_back(model, vectors, edges, element[block[0]], block, space, gradient)
        start += len(block)


@subroutine
def _block_end(atoms: np.ndarray, element: np.ndarray, start: int) -> int:
    """A block ends when it is full, or where the element changes."""
    stop = start + 1
    while stop < min(start + BLOCK, len(atoms)) and element[atoms[stop]] == element[atoms[start]]:
        stop += 1
    return stop


@subroutine
def _forward_and_back(
    model: PackedModel,
    vectors: Grid,
    edges: Edges,
    element: int,
    atoms: np.ndarray,
    space: Workspace,
    gradient: Weights | None,
) -> None:
    """From a block's vectors to its energies, and back to the cotangents of distances and harmonics."""
    network, sizes, weights = space.network, model.sizes, model.weights
    multiple = 2 if sizes.channels % 16 == 0 else 4
    rows = -(-len(atoms) // multiple) * multiple  # The atoms that pad the block have no edges.
    block = Block(element, element if model.own_matrices else 0, rows)
    expand_angles(space.edges, vectors, edges, atoms)
    lap(space.clock, Phase.HARMONICS)
    expand_radial(space.edges, weights.radial)
    lap(space.clock, Phase.RADIAL)
    for member in range(rows):
        sum_density(window(network.density, member, 0, rows), space.edges, member)
    lap(space.clock, Phase.DENSITY)
    invariants_forward(network, sizes, weights, block)
    lap(space.clock, Phase.INVARIANTS)
    mlp_forward(network, sizes, weights, model.constants, block)
    mlp_backward(network, sizes, weights, model.transposes, model.constants, gradient, block)
    lap(space.clock, Phase.MLP)
    invariants_backward(network, sizes, model.transposes, gradient, block)
    lap(space.clock, Phase.INVARIANTS_BACK)
    for member in range(len(atoms)):
        spread_cotangent(window(network.density_bar, member, 0, rows), space.edges, member, gradient is None)
    lap(space.clock, Phase.DENSITY_BACK)
    if gradient is None:
        pull_radial(space.edges, weights.radial, None)
    else:
        pull_radial(space.edges, weights.radial, gradient.radial)
    if model.constants.lone_range[element] > 0:
        for member in range(len(atoms)):
            _add_lone_energy(model, space, member, element, gradient)


@subroutine
def _add_lone_energy(
    model: PackedModel, space: Workspace, member: int, element: int, gradient: Weights | None
) -> None:
    """`LoneAtomStage` for one atom of a block."""
    geometry = space.edges.geometry
    slots = range(space.edges.first[member], space.edges.first[member + 1])
    seed = item(space.network.seed, member, 0)
    lone = item(model.weights.lone, element, 0)
    coordination = zero_like(seed)
    for slot in slots:
        coordination += item(geometry, ENVELOPE, slot)
    alone, slope = smooth_cutoff(coordination, 1 / model.constants.lone_range[element])
    add_to(space.network.energy, member, 0, lone * alone)
    for slot in slots:
        add_to(geometry, DISTANCE_BAR, slot, seed * lone * slope * item(geometry, ENVELOPE_SLOPE, slot))
    if gradient is not None:
        add_to(gradient.lone, element, 0, highest(seed * alone))


@subroutine
def _add_repulsion(table: Grid, space: EdgeSpace, energy: Grid) -> None:
    """Add half of `Repulsion.pair_energy` for each edge that is shorter than its pair's onset."""
    for member in range(BLOCK):
        for slot in range(space.first[member], space.first[member + 1]):
            distance = item(space.geometry, DISTANCE, slot)
            pair = space.pair[np.uint64(slot)]
            if scalar(distance) < scalar(item(table, pair, ONSET)):
                value, slope = _pair_energy(table, pair, distance)
                add_to(energy, member, 0, 0.5 * value)
                add_to(space.geometry, DISTANCE_BAR, slot, 0.5 * slope)


@subroutine
def _pair_energy(table: Grid, pair: int, distance: Grid) -> tuple:
    """The repulsion and its slope."""
    screened = zero_like(distance)
    screened_slope = zero_like(distance)
    for k in range(DECAYS - AMPLITUDES):
        decay = item(table, pair, DECAYS + k)
        term = item(table, pair, AMPLITUDES + k) * exp(-1 * decay * distance) / distance
        screened += term
        screened_slope -= term * (decay + 1 / distance)
    reach = item(table, pair, REACH)
    switch, slope_in_square = smooth_cutoff(distance * distance, 1 / (reach * reach))
    depth = item(table, pair, ONSET) - distance
    wall = item(table, pair, WALL) * depth * depth
    slope = screened_slope * switch + screened * slope_in_square * 2 * distance - 3 * wall
    return screened * switch + wall * depth, slope
