"""Timing the phases of a force call from inside the kernel."""

from enum import IntEnum

import numpy as np

from symmforce.backends.cpu.kernels.compiling import subroutine
from symmforce.backends.cpu.kernels.machine import ticks


class Phase(IntEnum):
    OTHER = 0
    NEIGHBORS = 1
    HARMONICS = 2
    RADIAL = 3
    DENSITY = 4
    INVARIANTS = 5
    MLP = 6
    INVARIANTS_BACK = 7
    DENSITY_BACK = 8
    RADIAL_BACK = 9
    HARMONICS_BACK = 10
    FORCES = 11


@subroutine
def lap(clock: np.ndarray | None, phase: Phase) -> None:
    """Add the ticks since the last lap, which clock[-1] holds, to the phase's. None compiles to nothing."""
    if clock is not None:
        now = ticks()
        clock[phase.value] += now - clock[-1]
        clock[-1] = now
