"""The labels of a run, and the teacher's calls that give them. None is ever lost or asked for twice."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import NoReturn

from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import append_structure, write_structures
from symmforce.errors import DataWarning, Queued
from symmforce.files import writing
from symmforce.runs.journal import checksum
from symmforce.teachers.calls import FAILURE, RESULT, STRUCTURE, Call, query_in
from symmforce.teachers.codes.template import Template
from symmforce.teachers.query import Query, digest_of
from symmforce.teachers.queue import QUEUED, Queue
from symmforce.teachers.teacher import Teacher, stopped_by

FILED = "label.xyz"  # A result gets this name once it is in the labels' file, where the user may remove it.
CHECKED = "check.xyz"  # A result gets this name if the call only checks something.
SET_ASIDE = "set-aside.xyz"  # A label gets this name if it has failed a check.


class LabelStore:
    """`labels` are the frames of `file`. Each call has a numbered folder in `calls`.

    If it `submits_later`, it makes no call. It writes their inputs and a script, and raises `Queued`.
    """

    def __init__(self, file: Path, calls: Path, teacher: Teacher, submits_later: bool = False) -> None:
        self._file = file
        self._calls = calls.absolute()
        self.teacher = teacher
        self.submits_later = submits_later
        code = teacher.traits.code
        self._queue = Queue(teacher.source, code if isinstance(code, Template) else None, self._calls)
        self._put_off: list[Query] = []  # These checks go with the next round.
        self._failed_in_queue: set[str] = set()  # the keys of such checks
        self.labels: list[Query] = []
        self.last_failure = ""
        if file.exists():
            cut_off_partial_frame(file)
            self.labels = [Query.of(atoms) for atoms in read_extxyz(str(file))]
        self._checked = [query_in(path.parent, CHECKED) for path in self._calls.glob(f"*/{CHECKED}")]

    @property
    def seconds(self) -> float:
        """The teacher has taken this long over the labels and the checks."""
        return sum(each.seconds for each in self.labels + self._checked if each.seconds < math.inf)

    def gather(self) -> None:
        """Read the queued calls that have ended. While most of the last round have not, raise `Queued`."""
        for folder in (ended := self._queue.gather()):
            if (folder / FAILURE).exists():
                self._warn_of(folder, (folder / FAILURE).read_text("utf-8").partition("\n")[0])
                self._failed_in_queue.add(query_in(folder).key)
            elif query_in(folder).check:
                self._take_result(folder, lambda _: None)
        if len(ended) >= 3 and all((folder / FAILURE).exists() for folder in ended):
            raise stopped_by(self.last_failure)
        if self.submits_later and (waiting := self._queue.waiting()):
            last = self._queue.round_of(waiting[-1])
            lacking = sum(self._queue.round_of(folder) == last for folder in waiting)
            if 2 * lacking > last.calls:
                raise Queued(last.script, lacking)

    def count(self, outcome: str) -> int:
        """Count the calls that have left a file of this name, such as `FAILURE`."""
        return sum((folder / outcome).exists() for folder in self._folders())

    def collect(self, annotate: Callable[[Query], None]) -> None:
        """File the results of calls that finished without the run that asked for them."""
        for folder in self._folders():
            if (folder / RESULT).exists() and not (folder / QUEUED).exists():
                self._take_result(folder, annotate)

    def ask(self, queries: Sequence[Query], annotate: Callable[[Query], None]) -> list[Query]:
        """Return the labels that the teacher gives. `annotate` may add to each before it is filed."""
        queries = [self.teacher.resolved(query) for query in queries]
        if self.submits_later and queries:
            self._submit(queries)
        folders, found = self._new_folders(queries), []
        # The calculator gets each structure as its file has it, so that a label is of its own positions.
        answers = self.teacher.answers([Call(query_in(folder), folder) for folder in folders])
        for folder, answer in zip(folders, answers, strict=True):
            if (folder / RESULT).exists():
                found.append(self._take_result(folder, annotate))
            else:
                self._warn_of(
                    folder, answer.failure or "it left no result; do the workers share this folder?"
                )
        return found

    def check(self, query: Query) -> Query:
        return self.checks([query])[0]

    def checks(self, queries: Sequence[Query]) -> list[Query]:
        """Return results that are not filed as labels. A call that fails raises a `SimulationError`."""
        lacking = {query.key: query for query in queries if not self._known_check(query)}
        self.ask(list(lacking.values()), lambda _: None)
        found = [self._known_check(query) for query in queries]
        if not all(found):
            raise stopped_by(self.last_failure)
        return [each for each in found if each]

    def check_in_time(self, query: Query) -> Query | None:
        """Return a `check`, or None if that would take a round of its own. It then goes with the next."""
        if self.submits_later and not self._known_check(query):
            self._put_off.append(query)
            return None
        return self.check(query)

    def _known_check(self, query: Query) -> Query | None:
        """Make the query a check, and return its result if this teacher has given one."""
        self.teacher.resolved(query).check = True
        moments = query.get_initial_magnetic_moments().round(2).tolist()
        settings: tuple = query.kspacing, query.cutoff, moments, query.is_averaged
        settings += (query.cold_smearing,) if query.cold_smearing else ()
        query.key = f"{digest_of(query)}-{checksum([self.teacher.traits.fingerprint, *settings])}"
        if query.key in self._failed_in_queue:
            raise stopped_by(self.last_failure)
        return next((each for each in self._checked if each.key == query.key), None)

    def _submit(self, queries: Sequence[Query]) -> NoReturn:
        waiting = self._queue.waiting()
        asked = {_identity(query_in(folder)) for folder in waiting}
        if new := [query for query in queries if _identity(query) not in asked]:
            new += [query for query in self._put_off if _identity(query) not in asked]
            raise Queued(self._queue.submit(self._new_folders(new)), len(new))
        raise Queued(self._queue.round_of(waiting[0]).script, len(waiting))

    def _new_folders(self, queries: Sequence[Query]) -> list[Path]:
        known = [int(folder.name) for folder in self._folders()] + [label.call for label in self.labels]
        folders = []
        for number, query in enumerate(queries, max(known, default=0) + 1):
            folders.append(self._calls / f"{number:04}")
            with writing(folders[-1]):
                folders[-1].mkdir(parents=True)
            query.call = number
            write_structures(folders[-1] / STRUCTURE, [query])
        return folders

    def _warn_of(self, folder: Path, failure: str) -> None:
        self.last_failure = failure
        message = f"{folder}: the teacher's call failed, and is left out: {failure}"
        warnings.warn(message, DataWarning, stacklevel=3)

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
        label = query_in(folder, RESULT)
        if label.check:
            self._checked.append(label)
        elif label.call not in (other.call for other in self.labels):
            annotate(label)
            append_frame(self._file, label, is_synced=True)
            self.labels.append(label)
        with writing(folder):
            (folder / RESULT).replace(folder / (CHECKED if label.check else FILED))
        return label

    def _folders(self) -> list[Path]:
        return sorted(folder for folder in self._calls.glob("*") if folder.name.isdecimal())


def _identity(query: Query) -> str:
    """Return what two queries share if the answer to one makes the other needless."""
    return query.key or query.subject or digest_of(query)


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
