"""The CPU engine's one kernel: a force call, or steps of dynamics for as long as the Verlet list holds.

A step is `integrator.take_step`.
"""

import numpy as np

from symmforce.backends.cpu.loops.compiling import kernel, subroutine
from symmforce.backends.cpu.loops.integrator import (
    AWAITS_FORCES,
    NEXT_PASS,
    STEP,
    Integration,
    drift,
    kick,
    moves_are_small,
    record,
)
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
from symmforce.backends.totals import Totals
from symmforce.model.uncertainty import UncertaintyFormula, uncertainty_from

_uncertainty_from = subroutine(uncertainty_from)


@kernel
def run(
    totals: Totals,
    shared: SharedState,
    positions: np.ndarray,
    cell: np.ndarray,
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
                if not still_holds(shared.candidates.built, positions, cell, shared.cutoff):
                    break
                move_points(shared.points, positions, cell)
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
            for component in range(6):
                of_charges = shared.charges.strain_gradient[component]
                motion.strain_gradient[component] = totals.strain_gradients[0, component] + of_charges
            kick(motion, totals.forces)
            record(motion, cell)
            progress[AWAITS_FORCES] = 0
        if progress[STEP] >= motion.last_step or not moves_are_small(motion, totals.forces):
            break
        kick(motion, totals.forces)
        drift(motion, positions, cell)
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
