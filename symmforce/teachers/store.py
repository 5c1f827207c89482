"""The labels of a run, and the teacher's calls that give them. None is ever lost or asked for twice."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path

from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import append_structure, write_structures
from symmforce.errors import DataWarning, InputError
from symmforce.files import writing
from symmforce.teachers.teacher import FAILURE, RESULT, STRUCTURE, Teacher, record_failure

FILED = "label.xyz"  # A result's name once it is in the labels' file, from which the user may then remove it.
CHECKED = "check.xyz"  # its name if the call only checks something
SET_ASIDE = "set-aside.xyz"  # its name if it has failed a check
CHECK_KEY = "learn_check"  # in a structure whose result is no label


@dataclass(frozen=True)
class Calling:
    """Where the calls run. With `is_apart`, each gets a process of its own, for at most `timeout` seconds."""

    executor: Executor | None = None
    is_apart: bool = False
    timeout: float | None = None


class LabelStore:
    """`labels` are the frames of `file`. Each call has a numbered folder in `calls`."""

    def __init__(self, file: Path, calls: Path, teacher: Teacher, calling: Calling) -> None:
        self._file, self._calls = file, calls.absolute()
        self._teacher, self._calling = teacher, calling
        self.labels: list[Atoms] = []
        self.last_failure = ""
        if file.exists():
            cut_off_partial_frame(file)
            self.labels = list(read_extxyz(str(file)))

    def count(self, outcome: str) -> int:
        """The calls that have left a file of this name, such as `FAILURE`."""
        return sum((folder / outcome).exists() for folder in self._folders())

    def collect(self, annotate: Callable[[Atoms], None]) -> None:
        """File the results of calls that finished without the run that asked for them."""
        for folder in self._folders():
            if (folder / RESULT).exists():
                self._take_result(folder, annotate)

    def ask(self, structures: Sequence[Atoms], annotate: Callable[[Atoms], None]) -> list[Atoms]:
        """The labels that the teacher gives. `annotate` may add to each before it is filed."""
        known = [int(folder.name) for folder in self._folders()] + [_call_of(label) for label in self.labels]
        folders = []
        for number, atoms in enumerate(structures, max(known, default=0) + 1):
            folders.append(self._calls / f"{number:04}")
            with writing(folders[-1]):
                folders[-1].mkdir(parents=True)
            atoms.info["learn_call"] = number
            write_structures(folders[-1] / STRUCTURE, [atoms])
        found = []
        for folder in self._finished(folders):
            if (folder / RESULT).exists():
                found.append(self._take_result(folder, annotate))
                continue
            if not (folder / FAILURE).exists():
                record_failure(folder, "it left no result; do the workers share this folder?")
            self.last_failure = cause = (folder / FAILURE).read_text("utf-8").partition("\n")[0]
            warnings.warn(
                f"{folder}: the teacher's call failed, and is left out: {cause}", DataWarning, stacklevel=2
            )
        return found

    def check(self, atoms: Atoms) -> Atoms | None:
        """The teacher's result for a structure, which is not filed, or None if the call fails."""
        atoms.info[CHECK_KEY] = True
        return next(iter(self.ask([atoms], lambda _: None)), None)

    def set_aside(self, label: Atoms) -> Path:
        """Move a label out of the labels' file, to the file in its call's folder that is returned."""
        folder = self._calls / f"{_call_of(label):04}"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_structures(folder / SET_ASIDE, [label])
        self.labels[:] = [other for other in self.labels if other is not label]
        write_structures(self._file, self.labels)
        (folder / FILED).unlink(missing_ok=True)
        return folder / SET_ASIDE

    def _finished(self, folders: list[Path]) -> Iterator[Path]:
        """Make the calls, and yield each folder as its call ends."""
        executor, teacher = self._calling.executor, self._teacher
        call = (
            partial(teacher.call_apart, timeout=self._calling.timeout)
            if self._calling.is_apart
            else teacher.call
        )
        if executor is None:
            for folder in folders:
                call(folder)
                yield folder
            return
        futures = {executor.submit(_call, call, folder, secrets.token_hex(8)): folder for folder in folders}
        try:
            for future in as_completed(futures):
                if isinstance(error := future.exception(), InputError):
                    raise error
                if error:
                    record_failure(futures[future], f"the executor raised {error!r}")
                yield futures[future]
        finally:
            for future in futures:
                future.cancel()

    def _take_result(self, folder: Path, annotate: Callable[[Atoms], None]) -> Atoms:
        (label,) = read_extxyz(str(folder / RESULT))
        is_label = CHECK_KEY not in label.info
        if is_label and _call_of(label) not in map(_call_of, self.labels):
            annotate(label)
            append_frame(self._file, label, is_synced=True)
            self.labels.append(label)
        with writing(folder):
            (folder / RESULT).replace(folder / (FILED if is_label else CHECKED))
        return label

    def _folders(self) -> list[Path]:
        return sorted(folder for folder in self._calls.glob("*") if folder.name.isdecimal())


def _call(call: Callable[[Path], None], folder: Path, token: str) -> None:
    """A new token keeps an executor that caches from taking this for an earlier call in the same folder."""
    call(folder)


def _call_of(label: Atoms) -> int:
    return int(label.info.get("learn_call", 0))


def append_frame(path: Path, atoms: Atoms, is_synced: bool) -> None:
    """Add a frame in one write. If it `is_synced`, this waits until the disk has it."""
    append_structure(text := StringIO(), atoms)
    with writing(path), path.open("ab") as file:
        file.write(text.getvalue().encode())
        if is_synced:
            file.flush()
            os.fsync(file.fileno())


def cut_off_partial_frame(path: Path) -> None:
    """For a file that a killed run was appending to. One that only lacks its last newline gets that."""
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
