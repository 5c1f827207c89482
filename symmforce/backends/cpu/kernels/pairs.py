"""The stages that depend on distances alone. Each adds to an atom's energy and to its `distance_bar`."""

from typing import Any

from symmforce.backends.cpu.compiler.grids import Grid
from symmforce.backends.cpu.compiler.lanes import Lanes, Real, clamp, exp, total, zeros
from symmforce.backends.cpu.compiler.tracing import Index, Variable, when
from symmforce.backends.cpu.kernels.edges import EDGES, AtomEdges, smooth_cutoff
from symmforce.backends.weights import AMPLITUDES, DECAYS, ONSET, REACH, WALL, WALL_START


def add_repulsion(energy: Grid, edges: AtomEdges, seed: Real) -> None:
    """Add half of `Repulsion.pair_energy` for each edge that is shorter than its pair's onset."""
    for chunk, lane, edge in edges.each():
        table, distance = edges.given.repulsion[edges.given.pair[edge]], chunk.distance[lane]
        with when(distance < table[ONSET]):
            value, slope = _pair_energy(table, distance)
            energy[0] += 0.5 * value
            chunk.distance_bar[lane] += 0.5 * seed * slope


def add_lone_energy(energy: Grid, edges: AtomEdges, element: Index, seed: Real, bar: Any) -> None:
    """`LoneAtomStage`. It adds to `bar.lone`, if `bar` is given."""
    limit, lone = edges.given.lone_range[element], edges.given.lone[element]
    with when(zeros() < limit):
        coordination = Variable(zeros(parts=len(energy.parts)))
        for chunk, _, _ in edges.chunks():
            coordination.value += total(chunk.envelope[EDGES])
        alone, slope = smooth_cutoff(coordination.value, 1 / limit)
        energy[0] += lone * alone
        for chunk, _, _ in edges.chunks():
            chunk.distance_bar[EDGES] += seed * lone * slope * chunk.envelope_slope[EDGES]
        if bar is not None:
            bar.lone[element] += (seed * alone).highest


def _pair_energy(table: Grid, distance: Lanes) -> tuple[Lanes, Lanes]:
    """The repulsion and its slope."""
    screened = screened_slope = zeros()
    for k in range(DECAYS - AMPLITUDES):
        decay = table[DECAYS + k]
        term = table[AMPLITUDES + k] * exp(-decay * distance) / distance
        screened += term
        screened_slope -= term * (decay + 1 / distance)
    switch, slope_in_square = smooth_cutoff(distance * distance, 1 / (table[REACH] * table[REACH]))
    depth = clamp(table[WALL_START] - distance, low=0.0)
    wall = table[WALL] * depth * depth
    slope = screened_slope * switch + screened * slope_in_square * 2 * distance - 3 * wall
    return screened * switch + wall * depth, slope
