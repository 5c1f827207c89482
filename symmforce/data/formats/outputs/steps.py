"""The steps of a calculation: which of them become frames, and why the others do not."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms

# Why a step is left out. Each follows a count, as in "2 unconverged".
UNCONVERGED = "unconverged"
NOT_SELF_CONSISTENT = "not self-consistent"
MACHINE_LEARNED = "machine-learned"
CUT_OFF = "cut off"
NO_POSITIONS = "without positions"
NO_CELL = "without a cell"
NO_ENERGY = "without an energy"
GHOST_ATOMS = "with ghost atoms or point charges"
EXCITED = "with excited states"
UNEVEN = "with tables that differ in their number of atoms"

# What the user should know of a step that is kept. Each follows a count too.
CONSTRAINED = "without forces, since those on fixed atoms are set to zero"


@dataclass
class Step:
    """What has been read of one geometry, in eV and Å."""

    has_begun: bool = False  # Codes also print geometries for which they compute nothing.
    fault: str | None = None  # why it is left out
    remark: str | None = None  # why it needs a warning although it is kept
    positions: np.ndarray | None = None  # (atoms, 3)
    energy: float | None = None
    free_energy: float | None = None
    forces: np.ndarray | None = None  # (atoms, 3), in the axes of the positions
    stress: np.ndarray | None = None  # (3, 3), tension positive
    dipole: np.ndarray | None = None  # (3,) in e·Å


@dataclass
class Job:
    """What the steps of one run of the program share."""

    numbers: list[int] = field(default_factory=list)
    cell: np.ndarray | None = None  # the latest one
    pbc: list[bool] = field(default_factory=lambda: [False] * 3)
    info: dict[str, Any] = field(default_factory=dict)  # the total charge and the multiplicity


@dataclass
class Steps:
    """The frames of a file, and a count of what gave none."""

    frames: list[Atoms] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # steps, by the reason
    remarks: Counter[str] = field(default_factory=Counter)  # frames, by the remark
    is_cut_off: bool = False

    def add(self, step: Step, job: Job) -> None:
        if fault := step.fault or _gap_in(step, job):
            self.left_out[fault] += 1
            return
        atoms = Atoms(numbers=job.numbers, positions=step.positions, cell=job.cell, pbc=job.pbc)
        atoms.info.update(job.info)
        for name in ("energy", "free_energy", "stress", "dipole"):
            if getattr(step, name) is not None:
                atoms.info[name] = getattr(step, name)
        if step.forces is not None:
            atoms.arrays["forces"] = step.forces
        if step.remark:
            self.remarks[step.remark] += 1
        self.frames.append(atoms)

    def add_last(self, step: Step, job: Job) -> None:
        """Add the step in which a job broke off, unless some of its labels may still have been to come."""
        lacks_stress = step.stress is None and bool(self.frames) and "stress" in self.frames[-1].info
        if step.energy is None or (step.positions is not None and (step.forces is None or lacks_stress)):
            step.fault = step.fault or CUT_OFF
        self.add(step, job)


def _gap_in(step: Step, job: Job) -> str | None:
    if step.energy is None:
        return NO_ENERGY
    if step.positions is None:
        return NO_POSITIONS
    if any(job.pbc) and job.cell is None:
        return NO_CELL
    tables = [table for table in (step.positions, step.forces) if table is not None]
    if any(len(table) != len(job.numbers) for table in tables):
        return UNEVEN
    return None
