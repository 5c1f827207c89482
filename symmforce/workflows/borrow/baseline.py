"""The cheap labels: from a calculator, whose every call is kept, or from the user's own files."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.writing import write_structures
from symmforce.data.frame import Frame
from symmforce.errors import DataWarning, InputError
from symmforce.teachers.calls import Answer, Call
from symmforce.teachers.query import bare_copy, digest_of
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.store import append_frame, cut_off_partial_frame
from symmforce.teachers.teacher import CannotTravel, Teacher
from symmforce.teachers.workers import TOO_SLOW

logger = logging.getLogger(__name__)

NAMES = "energy", "forces", "stress"  # These labels are borrowed.
# No reader takes a key that starts with symmforce_ for a label, so these frames never pass for real ones.
BASELINE = "symmforce_baseline_"
BORROWED = "symmforce_borrowed_"
DIGEST = BASELINE + "structure"
FINGERPRINT = BASELINE + "fingerprint"
SECONDS = BASELINE + "seconds"
FAILURE = BASELINE + "failure"
IS_POOL = BASELINE + "pool"
WEIGHT = BORROWED + "weight"
MAX_FAILURES = 20  # After this many in a row, the baseline is asked no more.
REPORT_SECONDS = 20.0  # A line of progress is logged this often.


class Baseline(ExitStack):
    """A calculator, with the calls that it has answered. Each is appended to the `file`, if there is one.

    It may ignore a charge or a spin, since the real frames judge and correct whatever it computes.
    """

    def __init__(self, calculator: Any, threads: int, file: Path | None, timeout: float) -> None:
        super().__init__()
        source = CalculatorSource(calculator, reuses_calculator=True)
        try:
            teacher = Teacher(source, threads, timeout, environment={"OMP_NUM_THREADS": "1"})
        except CannotTravel:
            logger.info("The baseline cannot be sent to other processes, so it runs here, with no timeout.")
            teacher = Teacher(source)
        self._teacher = self.enter_context(teacher)
        self.fingerprint = teacher.traits.fingerprint
        self._threads = threads
        self._file = file
        self._calls: list[Atoms] = []

    def start_anew(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)

    def recall(self, real: Sequence[Frame] = ()) -> None:
        """Take up the calls in the file. Its first must be of the first `real` frame, if any is given."""
        if not self._file or not self._file.exists():
            return
        cut_off_partial_frame(self._file)
        self._calls = list(read_extxyz(str(self._file))) if self._file.stat().st_size else []
        if any(atoms.info.get(FINGERPRINT) != self.fingerprint for atoms in self._calls):
            raise InputError(
                f"{self._file}: is of another baseline; give that one, or start anew with --overwrite"
            )
        if real and self._calls and self._calls[0].info[DIGEST] != digest_of(real[0].atoms):
            raise InputError(f"{self._file}: is of other data; give the same, or start anew with --overwrite")

    @property
    def pool(self) -> list[Frame]:
        """These frames were made for the baseline to label, and have its labels."""
        return [_frame(atoms, BASELINE) for atoms in self._pool_calls()]

    @property
    def seconds_per_atom(self) -> float:
        """Take all workers to be busy. The median leaves out the calls that load the calculator."""
        return float(np.median([atoms.info[SECONDS] / len(atoms) for atoms in self._calls])) / self._threads

    def labels_of(self, frames: Sequence[Frame]) -> list[Frame | None]:
        """Return each real frame with the baseline's labels, or None if its call fails."""
        digests = [digest_of(frame.atoms) for frame in frames]
        known = {atoms.info[DIGEST] for atoms in self._calls}
        lacking = {
            digest: frame.atoms for digest, frame in zip(digests, frames, strict=True) if digest not in known
        }
        self._ask(lacking.values(), is_pool=False)
        found = {atoms.info[DIGEST]: atoms for atoms in self._calls if FAILURE not in atoms.info}
        return [_frame(found[digest], BASELINE) if digest in found else None for digest in digests]

    def add_to_pool(self, structures: Iterable[Atoms]) -> None:
        self._ask(structures, is_pool=True)

    def keep_borrowed(self, borrowed: Sequence[Frame]) -> None:
        """Write the labels that the `pool` has got beside the baseline's own."""
        for atoms, frame in zip(self._pool_calls(), borrowed, strict=True):
            _put_borrowed(atoms, frame)
        if self._file:
            write_structures(self._file, self._calls)

    def _pool_calls(self) -> list[Atoms]:
        return [atoms for atoms in self._calls if atoms.info[IS_POOL] and FAILURE not in atoms.info]

    def _ask(self, structures: Iterable[Atoms], is_pool: bool) -> None:
        def prepared() -> Iterator[Call]:
            for source in structures:
                have_all_failed = all(FAILURE in each.info for each in self._calls[-MAX_FAILURES:])
                has_hung = len(failures) > 1 and failures[-1].startswith(TOO_SLOW)
                if have_all_failed and (has_hung or len(failures) >= MAX_FAILURES):
                    return
                atoms = bare_copy(source)
                atoms.info |= {DIGEST: digest_of(source), FINGERPRINT: self.fingerprint, IS_POOL: is_pool}
                yield Call(atoms)

        failures: list[str] = []
        report_due = monotonic() + REPORT_SECONDS
        for answer in self._teacher.answers(prepared()):
            self._keep(answer)
            if monotonic() > report_due:
                logger.info("The baseline has labelled %d frames.", len(self._calls))
                report_due = monotonic() + REPORT_SECONDS
            failures += [answer.failure] if answer.failure else []
        if failures:
            message = (
                f"{len(failures)} calls of the baseline failed, and are left out; the first: {failures[0]}"
            )
            warnings.warn(message, DataWarning, stacklevel=2)

    def _keep(self, answer: Answer) -> None:
        atoms = answer.atoms
        atoms.info.pop("free_energy", None)
        atoms.info[SECONDS] = atoms.info.pop("learn_seconds", 0.0)
        if answer.failure:
            atoms.info[FAILURE] = answer.failure
        else:
            found = {"forces": atoms.arrays.pop("forces")}
            _put(
                atoms, found | {name: atoms.info.pop(name) for name in NAMES if name in atoms.info}, BASELINE
            )
        self._calls.append(atoms)
        if self._file:
            append_frame(self._file, atoms, is_synced=False)


def write_borrowed(file: Path | None, borrowed: Sequence[Frame]) -> None:
    """Write frames whose cheap labels the user has in another file."""
    structures = [bare_copy(frame.atoms) for frame in borrowed]
    for atoms, frame in zip(structures, borrowed, strict=True):
        _put_borrowed(atoms, frame)
    if file and structures:
        write_structures(file, structures)


def read_borrowed(file: Path) -> list[Frame]:
    """Return the frames that a run has written with their borrowed labels."""
    structures = read_extxyz(str(file)) if file.exists() else []
    frames = [
        replace(_frame(atoms, BORROWED), weight=float(atoms.info[WEIGHT]))
        for atoms in structures
        if WEIGHT in atoms.info
    ]
    if not frames:
        raise InputError(f"{file}: lacks the labels that the run has borrowed; start anew with --overwrite")
    return frames


def _put(atoms: Atoms, labels: dict[str, np.ndarray], prefix: str) -> None:
    for name, value in labels.items():
        if name == "forces":
            atoms.arrays[prefix + name] = np.asarray(value, float)
        else:
            atoms.info[prefix + name] = float(value) if name == "energy" else np.asarray(value, float)


def _put_borrowed(atoms: Atoms, frame: Frame) -> None:
    _put(atoms, frame.labels, BORROWED)
    atoms.info[WEIGHT] = frame.weight


def _frame(atoms: Atoms, prefix: str) -> Frame:
    fields = atoms.info | atoms.arrays
    labels = {name: np.asarray(fields[prefix + name], float) for name in NAMES if prefix + name in fields}
    return Frame(bare_copy(atoms), labels, file="the baseline's frames")
