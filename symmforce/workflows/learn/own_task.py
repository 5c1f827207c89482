"""The user's own function as a task."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.formats.writing import write_structures
from symmforce.dynamics.start import as_ase_atoms
from symmforce.inference.guard import UNGUARDED
from symmforce.interfaces.calculator import SymmForceCalculator
from symmforce.potential import Potential
from symmforce.teachers.query import Query
from symmforce.workflows.learn.sampling import Interruption, SamplingTask
from symmforce.workflows.learn.task import Attempt, Setting, TaskResult


class WatchedCalculator(SymmForceCalculator):
    """It shows each structure to `see`, as do its copies."""

    see: Callable[[Atoms, np.ndarray], None]

    def calculate(self, *arguments: Any, **keywords: Any) -> None:
        super().calculate(*arguments, **keywords)
        assert self.atoms is not None
        self.see(self.atoms, self.results["uncertainty"])


class OwnTask(SamplingTask):
    """The user's function, which starts over in each attempt. Structures that it returns are its result."""

    def __init__(self, setting: Setting, function: Callable, takes_a_list: bool) -> None:
        super().__init__(setting)
        self._function, self._takes_a_list = function, takes_a_list
        self._result: Any = None
        self._run_with: Potential | None = None

    def attempt(self, labels: Sequence[Query], labels_left: int) -> Attempt:
        self.start_over()  # What it does may depend on the model.
        return super().attempt(labels, labels_left)

    def finish(self, labels: Sequence[Query]) -> TaskResult:
        if self._run_with is not self.setting.student.model:
            self._begin_leg(labels)
            self._run()
        frames = [self._result] if isinstance(self._result, Atoms) else self._result
        if not (
            isinstance(frames, list | tuple) and frames and all(isinstance(each, Atoms) for each in frames)
        ):
            return TaskResult([])
        write_structures(path := self.setting.file("task.xyz"), [atoms.copy() for atoms in frames])
        return TaskResult([path])

    def _run(self) -> bool:
        setting, student = self.setting, self.setting.student
        options = student.compute.options() | vars(setting.field)
        structures = [as_ase_atoms(atoms.copy()) for atoms in setting.starts]
        for index, atoms in enumerate(structures):
            atoms.calc = WatchedCalculator(student.model, **options, max_uncertainty=UNGUARDED)
            atoms.calc.see = lambda atoms, uncertainty, index=index: self._see(atoms, uncertainty, index)
        arguments = structures if self._takes_a_list else structures[0], structures[0].calc
        self._result, self._run_with = None, student.model
        with suppress(Interruption):
            self._result = self._function(*arguments[: len(inspect.signature(self._function).parameters)])
            self.fraction = 1.0
            return True
        return False
