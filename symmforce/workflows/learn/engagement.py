"""The teacher of a run: how its calls are made, and what is settled with it before the first label."""

import logging
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.electrons import State, state_of
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.start import repeated
from symmforce.errors import InputError
from symmforce.options.learning import LearnOptions, TeacherOptions
from symmforce.options.reading import DataOptions
from symmforce.runs.resuming import Values
from symmforce.teachers.queue import refuse_unqueueable
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.states import agreed_state, heeded_state, in_state
from symmforce.teachers.store import LabelStore
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.learn.cutouts import Cutter, is_worth_cutting
from symmforce.workflows.learn.melting import Melting
from symmforce.workflows.learn.resolution import (
    COLD,
    HOT,
    MELTING,
    Search,
    flaw_of_own_calculator,
    sample_of,
    smearing_for,
    with_coarser_labels,
)
from symmforce.workflows.learn.sampling import SamplingTask
from symmforce.workflows.learn.student import Student
from symmforce.workflows.learn.task import Task
from symmforce.workflows.opening import Run

logger = logging.getLogger(__name__)

QUEUED_WIDTH = 16  # A queued round has at least this many calls, unless the user says otherwise.
MOST_WORKERS = 8  # By default, no more calls of a DFT code run at a time.
SETTLED = "states", "resolution", "cuts_out"  # A run stores these with its options.


class Engagement:
    """It refuses a calculator that does not suit the starts, and makes no call before `settle`."""

    def __init__(
        self, run: Run, calculator: Any, student: Student, executor: Executor | None, calls: Path
    ) -> None:
        calling, learning = run.choose(TeacherOptions), run.choose(LearnOptions)
        source = CalculatorSource(
            calculator,
            student.has_charges,
            run.choose(DataOptions).free_energy,
            settings=calling.set or {},
            command=calling.command,
        )
        code, cores = source.examine().code, student.compute.threads
        self.is_queued = learning.submit == "later"
        if self.is_queued:
            refuse_unqueueable(source)
        elif code and not executor:
            code.refuse_missing_program()
        # A program that the user starts in a way of their own may take all the cores itself.
        usual = min(cores, MOST_WORKERS) if code and not calling.command else 1
        self.width = learning.workers or (QUEUED_WIDTH if self.is_queued else usual)
        workers = self.width if self.width > 1 and not executor and not self.is_queued else 0
        environment = {"OMP_NUM_THREADS": str(max(1, cores // self.width))} if code else None
        teacher = Teacher(source, workers, calling.timeout, executor, calls.absolute(), environment)
        self.teacher = run.until_the_end.enter_context(teacher)
        self.states: list[dict[str, float]] = []  # the charge and the spin of each start
        self.cuts_out = True

    def take_up(self, starts: Sequence[tuple[str, Atoms]], stored: Values) -> None:
        """Go on with what a run has settled, or else with the states that starts and teacher agree on."""
        traits = self.teacher.traits
        self.states = stored.get("states") or [
            agreed_state(atoms, traits.state, location) for location, atoms in starts
        ]
        self.cuts_out = stored.get("cuts_out", True)
        if code := traits.code:
            for (_, atoms), state in zip(starts, self.states, strict=True):
                code.refuse_unfit(in_state(atoms, state))
            found = stored.get("resolution", {}).items()
            self.teacher.resolution = {
                name: value for name, value in found if name.rpartition("_")[2] not in code.parameters
            }

    @property
    def settled(self) -> dict[str, Any]:
        return dict(zip(SETTLED, (self.states, self.teacher.resolution, self.cuts_out), strict=True))

    def settle_states(self, starts: Sequence[Atoms], store: LabelStore) -> None:
        """Keep of each state what the calculator computes. A DFT code is known to compute all of it."""
        if not self.teacher.traits.code:
            own = self.teacher.traits.state
            self.states = [
                heeded_state(atoms, state, own, store.check)
                for atoms, state in zip(starts, self.states, strict=True)
            ]

    def settle_resolution(self, task: Task, store: LabelStore) -> None:
        """Find a DFT code's k-points and cutoff, or make sure that the user's calculator has sound ones."""
        starts = task.setting.starts
        if code := self.teacher.traits.code:
            is_melting = isinstance(task, Melting)
            tolerances = MELTING if is_melting else COLD if task.is_cold else HOT
            search = Search(code, sample_of(starts), store, tolerances, task.feels_stress)
            self.teacher.resolution = {}  # An earlier teacher of this run may have left its own.
            self.teacher.resolution |= smearing_for(code, starts, store)
            self.teacher.resolution |= search.resolution()
            if is_melting:
                self.teacher.resolution = with_coarser_labels(self.teacher.resolution)
            return
        crystals = [
            atoms
            for atoms in starts
            if filled_directions(atoms).any() and state_of(atoms).rounded() == State()
        ]
        if isinstance(task, SamplingTask) and not task.compares_cells:
            crystals = [repeated(atoms, task.setting.dynamics[0].repeat, "the start") for atoms in crystals]
            if large := next(filter(is_worth_cutting, crystals), None):
                cut = Cutter(large, np.random.default_rng(0)).around(0)
                if not (flaw := flaw_of_own_calculator(cut, store, task.feels_stress)):
                    return
                logger.info("The teacher gets whole cells and no cut-outs, since %s.", flaw)
                self.cuts_out = False
        if task.compares_cells or len({len(atoms) for atoms in crystals}) > 1:
            sample = sample_of(crystals) if task.compares_cells else min(crystals, key=len)
            if flaw := flaw_of_own_calculator(sample, store, task.feels_stress):
                raise InputError(flaw)
