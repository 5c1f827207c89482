"""A few calls of a teacher, which check and correct the figure of a workflow."""

from typing import Any

from ase import Atoms

from symmforce.errors import SimulationError
from symmforce.teachers.teacher import Teacher
from symmforce.teachers.workers import answer


class Asker:
    """A call gives a structure its `energy` and `forces`.

    A calculator that cannot be made is refused at once.
    """

    def __init__(self, calculator: Any) -> None:
        self._teacher = Teacher(calculator)
        self.fingerprint = self._teacher.examine(travels=False).fingerprint

    def __call__(self, atoms: Atoms) -> Atoms:
        found = answer(self._teacher, atoms)
        if found.failure:
            raise SimulationError(
                f"the teacher's call failed: {found.failure}. Mend it, and go on with --resume."
            )
        return found.atoms
