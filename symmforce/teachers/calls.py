"""One call of a calculator, in whichever process makes it.

A call with a folder leaves its result or its failure there, so neither is lost if the main process dies.
"""

import errno
import shutil
import tempfile
import traceback
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import write_structures
from symmforce.errors import InputError
from symmforce.files import writing
from symmforce.teachers.query import Query
from symmforce.teachers.source import CalculatorSource, described

STRUCTURE = "structure.xyz"
RESULT = "result.xyz"
FAILURE = "failure.txt"
RESERVE = ".reserve"  # This file holds the disk space for the result while the calculator runs.
FULL_DISK = 1_000_000  # A call that fails with fewer bytes than this free has failed for want of space.


class Call(NamedTuple):
    atoms: Atoms
    folder: Path | None = None  # Without one, the call works in a folder that goes afterwards.


class Answer(NamedTuple):
    atoms: Query  # It has its results and its `seconds`, unless the call has failed.
    failure: str | None = None


def answer(source: CalculatorSource, call: Call, scratch: Path | None = None) -> Answer:
    """Make the call in this process. One with no folder gets a temporary one in `scratch`."""
    if call.folder is None:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            return _attempt(source, call, Path(folder))
    with writing(call.folder):
        (call.folder / RESERVE).write_bytes(b" " * (8192 + 1000 * len(call.atoms)))
    try:
        found = _attempt(source, call, call.folder)
    finally:
        (call.folder / RESERVE).unlink(missing_ok=True)
    if not found.failure:
        keep_result(call.folder, found.atoms)
    return found


def keep_result(folder: Path, label: Query) -> None:
    write_structures(folder / RESULT, [label])


def query_in(folder: Path, name: str = STRUCTURE) -> Query:
    """Return the structure in a file of a call's folder."""
    (atoms,) = read_extxyz(str(folder / name))
    return Query.of(atoms)


def _attempt(source: CalculatorSource, call: Call, folder: Path) -> Answer:
    began = monotonic()
    try:
        label = Query.of(source.label(call.atoms.copy(), folder))
    except (Exception, SystemExit) as error:
        return failed(call, described(error), error)
    label.seconds = round(monotonic() - began, 6)
    return Answer(label)


def failed(call: Call, cause: str, error: BaseException | None = None) -> Answer:
    """Record a failure. A full disk is none of the calculator's, and raises an `InputError`."""
    if folder := call.folder:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_full or shutil.disk_usage(folder).free < FULL_DISK:
            advice = "free some, and go on with --resume"
            raise InputError(f"{folder}: cannot write there: no space is left; {advice}")
        details = "".join(traceback.format_exception(error)) if error else ""
        with writing(folder / FAILURE):
            (folder / FAILURE).write_text(f"{cause}\n\n{details}", "utf-8", errors="replace")
    return Answer(Query.of(call.atoms), cause)
