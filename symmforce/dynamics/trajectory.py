"""A simulation's files, which grow by whole frames and whole rows, and from which it can go on."""

import logging
import mmap
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from numbers import Integral
from pathlib import Path

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.data.formats import read_structures
from symmforce.data.formats.writing import append_structure, check_extxyz_name
from symmforce.data.frame import is_from_md
from symmforce.dynamics.logs import LOGS, Log, Row, Sample, log_path
from symmforce.errors import InputError
from symmforce.files import FilePath, check_output, locked, refuse_inputs
from symmforce.model.outputs import Outputs

logger = logging.getLogger(__name__)


class Trajectory:
    """The frames in extxyz, and beside them the logs. Without a path, nothing is written."""

    def __init__(self, path: FilePath | None, inputs: Iterable[object]) -> None:
        self.path = None if path is None else Path(path)
        self._logs = {name: Log(log_path(self.path, name)) for name in LOGS} if self.path else {}
        self._files = [self.path, *(log.path for log in self._logs.values())] if self.path else []
        self._intact_bytes = 0  # up to the end of the last whole frame
        if self.path:
            check_extxyz_name(self.path, compressed=False)
            refuse_inputs(self._files, inputs)

    def locked(self) -> AbstractContextManager[None]:
        return locked(*self._files[:2])

    def prepare(self, start: Atoms, resume: bool, overwrite: bool) -> Atoms | None:
        """Refuse files that must not be written, and return the frame to go on from, if any."""
        if resume and not self.path:
            raise InputError("resume needs the output of the run to go on with")
        resuming = resume and self._files[0].is_file()
        for file in self._files:
            check_output(file, overwrite or resuming)
        if not resuming or not self.path or not self.path.stat().st_size:
            return None
        if _died_in_first_frame(self.path, self._logs["energies"].path):
            return None
        last, self._intact_bytes = _last_frame(self.path, start)
        for log in self._logs.values():
            log.keep_up_to(last.info["step"])
        return last

    @contextmanager
    def open(self) -> Iterator[None]:
        """Whatever ends the block, no part of a frame or a row is left in the files."""
        try:
            self._cut_off_partial_writes()
            try:
                yield
            except KeyboardInterrupt:
                if self.path:
                    logger.warning("Stopped. --resume goes on from the last frame of %s.", self.path)
                raise
            finally:
                self._cut_off_partial_writes()
        except OSError as error:
            raise InputError(f"{self.path}: cannot write there: {error.strerror}") from error

    def _cut_off_partial_writes(self) -> None:
        if self.path:
            with self.path.open("ab") as stream:
                stream.truncate(self._intact_bytes)
        for log in self._logs.values():
            log.cut_off_the_rest()

    def append_row(self, log: str, row: Row) -> None:
        if self.path:
            self._logs[log].append(row)

    def append_frame(self, motion: Motion, sample: Sample) -> None:
        if not self.path:
            return
        atoms = with_results(motion.atoms, motion.outputs)
        atoms.set_velocities(motion.velocities)
        atoms.info |= {"step": sample.step, "time_fs": sample.time_fs}
        if "md_final_temperature" in atoms.info:
            atoms.info["md_present_temperature"] = motion.thermal_energy / units.kB
        with self.path.open("a", encoding="utf-8", newline="\n") as frames:
            append_structure(frames, atoms)
        self._intact_bytes = self.path.stat().st_size


def with_results(source: Atoms, outputs: Outputs[np.ndarray]) -> Atoms:
    """A copy with the model's results, under names that `is_from_md` knows for no labels."""
    atoms = source.copy()
    atoms.arrays["forces"] = outputs.forces
    if outputs.uncertainty is not None:
        atoms.arrays["symmforce_uncertainty"] = outputs.uncertainty
    if outputs.charges is not None and outputs.dipoles is not None:
        atoms.arrays["symmforce_charges"] = outputs.charges
        atoms.info["symmforce_dipole"] = outputs.dipoles.sum(0)
    atoms.info |= dict.fromkeys(("energy", "symmforce_energy"), outputs.energy)
    if atoms.cell.volume:
        atoms.info["stress"] = outputs.strain_gradients.sum(0) / atoms.cell.volume
    return atoms


def _first_count(path: Path) -> int:
    """The number of atoms that the first line gives, or 0."""
    with path.open("rb") as file:
        text = file.readline(20).decode("utf-8-sig", "replace").strip()
    return int(text) if text.isdecimal() else 0


def _died_in_first_frame(path: Path, log: Path) -> bool:
    """A row is written before its frame, so the log then has just one, and the frame is not whole."""
    if (
        not log.is_file()
        or log.stat().st_size > 1000
        or not re.fullmatch(rb"step,time_fs,.*\n0,.*\n", log.read_bytes())
    ):
        return False
    lines = _first_count(path) + 2
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") for line in islice(file, lines)) < lines


def _last_frame(path: Path, start: Atoms) -> tuple[Atoms, int]:
    """The last whole frame and where it ends, without reading those before it. A part may follow it."""
    atoms = _first_count(path)
    count, lines = b"%d" % atoms, atoms + 2
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:

        def begin_before(limit: int) -> int:
            return max(text.rfind(b"\n" + count + ending, 0, limit) for ending in (b"\n", b"\r\n")) + 1

        begin = begin_before(len(text))
        if text[begin:].count(b"\n") < lines:
            begin = begin_before(begin)
        *frame, rest = text[begin:].split(b"\n", lines)
        end = len(text) - len(rest)
    only_a_part_follows = count.startswith(rest.lstrip().partition(b"\n")[0].rstrip())
    if len(frame) == lines and only_a_part_follows:
        with tempfile.TemporaryDirectory() as folder, suppress(InputError):
            (Path(folder) / path.name).write_bytes(b"\n".join([*frame, b""]))
            (last,) = read_structures(Path(folder) / path.name)
            ours = is_from_md(last, last.info.get("energy")) and isinstance(last.info.get("step"), Integral)
            copies = int(np.prod(last.info.get("md_repeat", 1))) if ours else 0
            if (
                ours
                and len(last) == copies * len(start)
                and (last.numbers == np.tile(start.numbers, copies)).all()
            ):
                return last, end
    advice = "to go on from it, give it as the start, with a new output"
    raise InputError(f"{path}: does not end with a frame that `md` wrote for these atoms; {advice}")
