"""The teacher's correction of a melting point, from its energies of both phases in small cells."""

import logging
import math
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.data.geometry import counts_for
from symmforce.inference.evaluator import Evaluator
from symmforce.results import Check, Estimate
from symmforce.runs.journal import Journal
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.correction import Energies, energy_gaps, known_gaps
from symmforce.workflows.melt.curves import crossing
from symmforce.workflows.melt.phases import FRAMES, Phases
from symmforce.workflows.melt.search import Search

logger = logging.getLogger(__name__)

TEACHER_ATOMS = 32  # A cell that a teacher is given has at least this many.
QUICK_CALL = 10.0  # A teacher that takes fewer seconds for that cell gets one of twice the atoms.
TEACHER_STEPS = 1200  # Each phase runs this long. In a longer run, a small cell may melt or freeze by chance.
TEACHER_FRAMES = 4  # The teacher is first given this many of each phase, and then as many at a time.
SECOND_ORDER = 0.1  # This share of the teacher's correction counts as unknown.
CHECKED_SHARE = 0.02  # The melting point passes its check within this share.


class Corrector(NamedTuple):
    """The teacher that corrects a melting point."""

    energies: Energies
    seconds: float  # of a call on `TEACHER_ATOMS`

    @property
    def atoms(self) -> int:
        """The teacher's cells have at least this many."""
        return 2 * TEACHER_ATOMS if self.seconds < QUICK_CALL else TEACHER_ATOMS


class Correction(NamedTuple):
    shift: float  # eV for an atom, by which the teacher raises the liquid over the solid
    shift_error: float
    melting_point: float  # K
    kelvin: Estimate  # by which the melting point has moved
    check: Check


def corrected(search: Search, small: Phases, evaluator: Evaluator, teacher: Energies) -> Correction:
    """Ask the teacher for frames of the `small` cell, until the check passes or there are no more."""
    temperature, kelvin_per_shift = search.melting_point, search.melting_point / search.latent_heat
    # Left free, so small a cell would swing far more than matter does.
    small.fix_cells(search.crystal, search.solid.nearest(temperature), search.liquid.nearest(temperature))
    for shift, error in _teachers_shifts(small, temperature, evaluator, teacher):
        melting_point = crossing(search.solid, search.liquid, shift)
        kelvin = Estimate(melting_point - temperature, kelvin_per_shift * error)
        if (check := _check(kelvin, melting_point)).passed:
            break
    # The small cell itself may move the free energy of an atom by about kT / atoms.
    error = math.hypot(error, units.kB * temperature / len(small.crystal))
    return Correction(shift, error, melting_point, kelvin, check)


def _check(correction: Estimate, melting_point: float) -> Check:
    """What is left is the correction's own error, and its second order."""
    assert correction.value is not None and correction.error is not None
    miss = math.hypot(correction.error, SECOND_ORDER * correction.value) / melting_point
    return Check.of(100 * miss, 100 * CHECKED_SHARE, "%", "the energies of both phases")


def _teachers_shifts(
    small: Phases, temperature: float, evaluator: Evaluator, teacher: Energies
) -> Iterator[tuple[float, float]]:
    """Yield the eV for an atom by which the teacher raises the liquid over the solid, and its error.

    Before each further pair, the phase that is less well known gets more calls.
    """
    count = len(small.crystal)
    logger.info("Asking the teacher for frames of %d atoms.", count)
    molten = small.melt()
    phases = small.lasting(molten, temperature, TEACHER_STEPS)
    # The teacher's shift changes with the temperature, so a phase follows the other if that had to retreat.
    farthest = max((phase.temperature for phase in phases), key=lambda each: abs(each - temperature))
    phases = small.lasting(molten, farthest, TEACHER_STEPS)
    stride = FRAMES // TEACHER_FRAMES
    batches = [[phase.frames[first::stride] for first in range(stride)] for phase in phases]
    gaps = np.split(energy_gaps(teacher, evaluator, [frame for each in batches for frame in each.pop()]), 2)
    while True:
        known = known_gaps(gaps)
        solid, liquid = (each.mean() - each.var(ddof=1) / (2 * units.kB * temperature) for each in known)
        squares = np.array([each.var(ddof=1) / len(each) for each in known])
        yield (liquid - solid) / count, math.sqrt(squares.sum()) / count
        if not batches[worse := int(squares.argmax())]:
            return
        logger.info("The teacher's correction is still unsure, so it gets %d more frames.", TEACHER_FRAMES)
        gaps[worse] = np.append(gaps[worse], energy_gaps(teacher, evaluator, batches[worse].pop()))


def corrector_of(teacher: Teacher, cell: Atoms, journal: Journal) -> Corrector:
    def energies(frames: Sequence[Atoms]) -> list[float]:
        return [teacher.label(atoms, journal, is_averaged=True).energy for atoms in frames]

    def time_a_call() -> float:
        began = monotonic()
        energies([cell.repeat(counts_for(cell, TEACHER_ATOMS))])
        return monotonic() - began

    return Corrector(energies, journal.remember("seconds of a call", time_a_call))
