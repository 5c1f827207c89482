"""The CPU engine's one kernel: a force call, or steps of dynamics for as long as the Verlet list holds.

A step is `integrator.take_step`.
"""

import math
from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.loops.compiling import kernel, subroutine
from symmforce.backends.cpu.loops.intrinsics import atomic_load, atomic_store, yield_core
from symmforce.backends.cpu.loops.tiles import (
    FINISHED,
    FIRST_BLOCKED_TILE,
    NEXT_TILE,
    PASS,
    PAUSES,
    STOP,
    WANTS_NOVELTY,
    SharedState,
    collect_tile,
    compute_next_tile,
    pass_count,
    tile_count,
)
from symmforce.backends.cpu.loops.verlet import fold_points, move_points, still_holds
from symmforce.backends.integrator import splitmix
from symmforce.backends.totals import Totals
from symmforce.model.uncertainty import UncertaintyFormula, uncertainty_from

# The entries of `Integration.progress`.
STEP = 0
AWAITS_FORCES = 1  # 1 if that step's atoms have moved, but their forces are still to come
NEXT_PASS = 2  # above 0 while the loop has paused before that pass, for the host to sum over the charges

_splitmix = subroutine(splitmix)
_uncertainty_from = subroutine(uncertainty_from)


class Geometry(NamedTuple):
    positions: np.ndarray  # (atoms, 3)
    cell: np.ndarray  # (3, 3)
    deformation: np.ndarray  # This and the next are `verlet.allowed_motion`.
    allowed_distance: float


class Integration(NamedTuple):
    """`Motion` as the kernel takes it. A lone force call is the second half of a step, with no velocities."""

    velocities: np.ndarray
    inverse_mass: np.ndarray
    noise: np.ndarray
    progress: np.ndarray
    last_step: int
    timestep: float
    damping: float
    max_move: float
    seed: int


@kernel
def run(
    totals: Totals,
    shared: SharedState,
    geometry: Geometry,
    motion: Integration,
    formula: UncertaintyFormula,
    uncertainty: np.ndarray,
    thread: int,
) -> float:
    """Every thread calls this. The main one integrates, and the others only help with the tiles.

    It returns the square of the shortest distance that it met. If the atoms have outrun the list, it returns
    early with AWAITS_FORCES set, as it does at a pause. `uncertainty` is empty for a model that has none.
    """
    counters, progress = shared.buffers.counters, motion.progress
    is_main = thread == 0
    closest = np.inf
    while is_main:
        if progress[AWAITS_FORCES]:
            if not progress[NEXT_PASS]:
                built = shared.candidates.built_at
                if not still_holds(
                    built, geometry.positions, geometry.deformation, geometry.allowed_distance
                ):
                    break
                move_points(shared.points, geometry.positions, geometry.cell)
            wants_novelty = len(uncertainty) > 0 and progress[STEP] >= motion.last_step
            for index in range(progress[NEXT_PASS], pass_count(shared)):
                counters[PASS] = index
                counters[WANTS_NOVELTY] = wants_novelty and index == pass_count(shared) - 1
                tile = atomic_load(counters, NEXT_TILE)
                end = tile + tile_count(shared)
                buffers = len(shared.buffers.closest)
                while tile < end:
                    atomic_store(counters, FIRST_BLOCKED_TILE, min(end, tile + buffers))
                    if atomic_load(counters, FINISHED + tile % buffers) == tile + 1:
                        closest = min(closest, collect_tile(totals, shared, tile))
                        tile += 1
                    elif not compute_next_tile(shared, thread):
                        yield_core()
                progress[NEXT_PASS] = (index + 1) % pass_count(shared)
                if progress[NEXT_PASS] and shared.calls[index + 1, PAUSES]:
                    break
            if progress[NEXT_PASS]:
                break
            fold_points(totals.forces, totals.strain_gradients, shared.points)
            for i in range(len(shared.charges.forces)):
                for axis in range(3):
                    totals.forces[i, axis] += shared.charges.forces[i, axis]
            if counters[WANTS_NOVELTY]:
                _write_uncertainty(uncertainty, totals.novelty_sums, shared, formula)
            _kick(motion, totals.forces)
            progress[AWAITS_FORCES] = 0
        if progress[STEP] >= motion.last_step or not _moves_are_small(motion, totals.forces):
            break
        _kick(motion, totals.forces)
        _drift(motion, geometry.positions)
        progress[STEP] += 1
        progress[AWAITS_FORCES] = 1
    if is_main:
        atomic_store(counters, STOP, 1)
    while not atomic_load(counters, STOP):
        if not compute_next_tile(shared, thread):
            yield_core()
    return closest


@subroutine
def _write_uncertainty(
    uncertainty: np.ndarray, sums: np.ndarray, shared: SharedState, formula: UncertaintyFormula
) -> None:
    for point in shared.candidates.center:
        atom, element = shared.points.owner[point], shared.points.element[point]
        uncertainty[atom] = _uncertainty_from(sums[atom], formula.sparsest[element], formula.slope)


@subroutine
def _kick(motion: Integration, forces: np.ndarray) -> None:
    for i in range(len(motion.velocities)):
        for axis in range(3):
            motion.velocities[i, axis] += motion.timestep / 2 * motion.inverse_mass[i, axis] * forces[i, axis]


@subroutine
def _moves_are_small(motion: Integration, forces: np.ndarray) -> bool:
    """Whether the next step moves no atom by more than `max_move`, or by NaN."""
    small = True
    for i in range(len(motion.velocities)):
        square = 0.0
        for axis in range(3):
            kick = motion.timestep / 2 * motion.inverse_mass[i, axis] * forces[i, axis]
            square += (motion.timestep * (motion.velocities[i, axis] + kick)) ** 2
        small &= square <= motion.max_move**2
    return small


@subroutine
def _drift(motion: Integration, positions: np.ndarray) -> None:
    """Half a drift, the thermostat, and half a drift."""
    key = _splitmix(_splitmix(np.uint64(motion.seed)) + np.uint64(motion.progress[STEP]))
    normals = 0.0, 0.0
    for index in range(positions.size):
        i, axis = divmod(index, 3)
        if motion.damping < 1 and index % 2 == 0:
            normals = _two_normals(_splitmix(key + np.uint64(index)))
        before = motion.velocities[i, axis]
        after = motion.damping * before + motion.noise[i, axis] * normals[index % 2]
        positions[i, axis] += motion.timestep / 2 * (before + after)
        motion.velocities[i, axis] = after


@subroutine
def _two_normals(bits: np.uint64) -> tuple[float, float]:
    """Two of `integrator.random_normals`."""
    radius = math.sqrt(-2 * math.log((np.uint32(bits) + 0.5) / 2.0**32))
    angle = (bits >> np.uint64(32)) * (2 * math.pi / 2.0**32)
    return radius * math.cos(angle), radius * math.sin(angle)
