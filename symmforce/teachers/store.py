"""The labels of a run, and the teacher's calls that give them. None is ever lost or asked for twice."""

import os
import warnings
from collections.abc import Callable, Sequence
from io import StringIO
from itertools import islice
from pathlib import Path

from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import append_structure, write_structures
from symmforce.errors import DataWarning
from symmforce.files import writing
from symmforce.teachers.calls import RESULT, Call
from symmforce.teachers.query import Query
from symmforce.teachers.teacher import Teacher, stopped_by

STRUCTURE = "structure.xyz"
FILED = "label.xyz"  # A result gets this name once it is in the labels' file, where the user may remove it.
CHECKED = "check.xyz"  # A result gets this name if the call only checks something.
SET_ASIDE = "set-aside.xyz"  # A label gets this name if it has failed a check.


class LabelStore:
    """`labels` are the frames of `file`. Each call has a numbered folder in `calls`."""

    def __init__(self, file: Path, calls: Path, teacher: Teacher) -> None:
        self._file = file
        self._calls = calls.absolute()
        self._teacher = teacher
        self.labels: list[Query] = []
        self.last_failure = ""
        if file.exists():
            cut_off_partial_frame(file)
            self.labels = [Query.of(atoms) for atoms in read_extxyz(str(file))]

    def count(self, outcome: str) -> int:
        """Count the calls that have left a file of this name, such as `FAILURE`."""
        return sum((folder / outcome).exists() for folder in self._folders())

    def collect(self, annotate: Callable[[Query], None]) -> None:
        """File the results of calls that finished without the run that asked for them."""
        for folder in self._folders():
            if (folder / RESULT).exists():
                self._take_result(folder, annotate)

    def ask(self, queries: Sequence[Query], annotate: Callable[[Query], None]) -> list[Query]:
        """Return the labels that the teacher gives. `annotate` may add to each before it is filed."""
        known = [int(folder.name) for folder in self._folders()] + [label.call for label in self.labels]
        folders = []
        for number, query in enumerate(queries, max(known, default=0) + 1):
            folders.append(self._calls / f"{number:04}")
            with writing(folders[-1]):
                folders[-1].mkdir(parents=True)
            query.call = number
            write_structures(folders[-1] / STRUCTURE, [query])
        found = []
        # The calculator gets each structure as its file has it, so that a label is of its own positions.
        calls = [Call(next(iter(read_extxyz(str(folder / STRUCTURE)))), folder) for folder in folders]
        answers = self._teacher.answers(calls)
        for folder, answer in zip(folders, answers, strict=True):
            if (folder / RESULT).exists():
                found.append(self._take_result(folder, annotate))
                continue
            self.last_failure = answer.failure or "it left no result; do the workers share this folder?"
            message = f"{folder}: the teacher's call failed, and is left out: {self.last_failure}"
            warnings.warn(message, DataWarning, stacklevel=2)
        return found

    def check(self, query: Query) -> Query:
        """Return the teacher's result, which is not filed. A call that fails raises a `SimulationError`."""
        query.check = True
        if not (found := self.ask([query], lambda _: None)):
            raise stopped_by(self.last_failure)
        return found[0]

    def set_aside(self, label: Query) -> Path:
        """Move a label out of the labels' file, to the file in its call's folder that is returned."""
        folder = self._calls / f"{label.call:04}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_structures(folder / SET_ASIDE, [label])
        self.labels[:] = [other for other in self.labels if other is not label]
        write_structures(self._file, self.labels)
        (folder / FILED).unlink(missing_ok=True)
        return folder / SET_ASIDE

    def _take_result(self, folder: Path, annotate: Callable[[Query], None]) -> Query:
        (label,) = map(Query.of, read_extxyz(str(folder / RESULT)))
        if not label.check and label.call not in (other.call for other in self.labels):
            annotate(label)
            append_frame(self._file, label, is_synced=True)
            self.labels.append(label)
        with writing(folder):
            (folder / RESULT).replace(folder / (CHECKED if label.check else FILED))
        return label

    def _folders(self) -> list[Path]:
        return sorted(folder for folder in self._calls.glob("*") if folder.name.isdecimal())


def append_frame(path: Path, atoms: Atoms, is_synced: bool) -> None:
    """Add a frame in one write. If it `is_synced`, this waits until the disk has it."""
    append_structure(text := StringIO(), atoms)
    with writing(path), path.open("ab") as file:
        file.write(text.getvalue().encode())
        if is_synced:
            file.flush()
            os.fsync(file.fileno())


def cut_off_partial_frame(path: Path) -> None:
    """Mend a file that a killed run was appending to. One that only lacks its last newline gets that."""
    with path.open("rb+") as file:
        end = 0
        while line := file.readline():
            if not line.strip():
                continue
            count = line.decode("utf-8-sig", "replace").strip()
            if not count.isdecimal():
                return  # The reader names the fault.
            rest = list(islice(file, int(count) + 1))
            if len(rest) <= int(count) or not rest[-1].endswith(b"\n"):
                if len(rest) > max(2, int(count)) and len(rest[-1].rstrip()) == len(rest[-2].rstrip()):
                    file.write(b"\n")
                else:
                    file.truncate(end)
                return
            end = file.tell()
