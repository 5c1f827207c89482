"""The labels of a run, and the teacher's calls that give them. None is ever lost or asked for twice."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from io import StringIO
from itertools import islice
from pathlib import Path

from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import append_structure, write_structures
from symmforce.errors import DataWarning, InputError
from symmforce.workflows.learning.teacher import FAILURE, RESULT, STRUCTURE, Teacher, record_failure

FILED = "label.xyz"  # A result's name once it is in the labels' file, from which the user may then remove it.


class Library:
    """`labels` are the frames of `file`. Each call has a numbered folder in `calls`."""

    def __init__(
        self,
        file: Path,
        calls: Path,
        teacher: Teacher,
        executor: Executor | None,
        is_apart: bool,
        timeout: float | None,
    ) -> None:
        """With `is_apart`, each call gets a process of its own."""
        self._file, self._calls = file, calls.absolute()
        self._teacher, self._executor, self._is_apart, self._timeout = teacher, executor, is_apart, timeout
        self.labels: list[Atoms] = []
        self.last_failure = ""
        if file.exists():
            _cut_off_partial_frame(file)
            self.labels = list(read_extxyz(str(file)))

    @property
    def failures(self) -> int:
        return sum((folder / FAILURE).exists() for folder in self._folders())

    def collect(self, annotate: Callable[[Atoms], None]) -> None:
        """File the results of calls that finished without the run that asked for them."""
        for folder in self._folders():
            if (folder / RESULT).exists():
                self._file_result(folder, annotate)

    def ask(self, structures: Sequence[Atoms], annotate: Callable[[Atoms], None]) -> list[Atoms]:
        """The labels that the teacher gives. `annotate` may add to each before it is filed."""
        known = [int(folder.name) for folder in self._folders()] + [_call_of(label) for label in self.labels]
        folders = []
        for number, atoms in enumerate(structures, max(known, default=0) + 1):
            folders.append(self._calls / f"{number:04}")
            folders[-1].mkdir(parents=True)
            atoms.info["learn_call"] = number
            write_structures(folders[-1] / STRUCTURE, [atoms])
        before = len(self.labels)
        for folder in self._finished(folders):
            if (folder / RESULT).exists():
                self._file_result(folder, annotate)
                continue
            if not (folder / FAILURE).exists():
                record_failure(folder, "it left no result; do the workers share this folder?")
            self.last_failure = cause = (folder / FAILURE).read_text("utf-8").partition("\n")[0]
            warnings.warn(
                f"{folder}: the teacher's call failed, and is left out: {cause}", DataWarning, stacklevel=2
            )
        return self.labels[before:]

    def _finished(self, folders: list[Path]) -> Iterator[Path]:
        """Make the calls, and yield each folder as its call ends."""
        call: Callable = self._teacher.call_apart if self._is_apart else self._teacher.call
        more = (self._timeout,) if self._is_apart else ()
        if self._executor is None:
            for folder in folders:
                call(folder, *more)
                yield folder
            return
        futures = {self._executor.submit(call, folder, *more): folder for folder in folders}
        try:
            for future in as_completed(futures):
                if error := future.exception():
                    record_failure(futures[future], f"the executor raised {error!r}")
                yield futures[future]
        finally:
            for future in futures:
                future.cancel()

    def _file_result(self, folder: Path, annotate: Callable[[Atoms], None]) -> None:
        (label,) = read_extxyz(str(folder / RESULT))
        if _call_of(label) not in map(_call_of, self.labels):
            annotate(label)
            append_structure(text := StringIO(), label)
            try:
                with self._file.open("ab") as file:
                    file.write(text.getvalue().encode())
                    file.flush()
                    os.fsync(file.fileno())
            except OSError as error:
                raise InputError(f"{self._file}: cannot write there: {error.strerror}") from error
            self.labels.append(label)
        (folder / RESULT).replace(folder / FILED)

    def _folders(self) -> list[Path]:
        return sorted(folder for folder in self._calls.glob("*") if folder.name.isdecimal())


def _call_of(label: Atoms) -> int:
    return int(label.info.get("learn_call", 0))


def _cut_off_partial_frame(path: Path) -> None:
    """Its call's folder still has it whole. A file that only lacks its last newline gets that."""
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
