"""Timing the phases of a force call from inside the kernel."""

from enum import IntEnum

from symmforce.backends.cpu.compiler.grids import Grid
from symmforce.backends.cpu.compiler.tracing import INT64, Index, external


class Phase(IntEnum):
    OUTSIDE = 0  # the neighbour list, the sums of the forces, and Python
    HARMONICS = 1
    RADIAL = 2
    DENSITY = 3
    INVARIANTS = 4
    MLP = 5
    UNCERTAINTY = 6
    INVARIANTS_BACK = 7
    EDGES_BACK = 8
    MESSAGES = 9


def lap(clock: Grid | None, phase: Phase) -> None:
    """Add the ticks since the last lap, which the clock's last entry holds, to the phase's."""
    if clock is not None:
        now = Index(external("llvm.readcyclecounter", INT64))
        clock[phase.value] += now - clock[len(Phase)]
        clock[len(Phase)] = now
