"""A simulation's two files, which grow by whole frames and whole rows, and from which it can go on."""

import logging
import mmap
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import astuple, dataclass, fields
from itertools import islice
from numbers import Integral
from pathlib import Path

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.data.formats import read_structures
from symmforce.data.formats.writing import append_structure, check_extxyz_name
from symmforce.data.frame import is_from_md
from symmforce.errors import InputError
from symmforce.files import FilePath, check_output, locked, refuse_inputs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """One row of the log."""

    step: int
    time_fs: float
    potential_eV: float
    kinetic_eV: float
    total_eV: float
    temperature_K: float  # over all directions that are not fixed, as in ASE
    pressure_GPa: float | None  # with the kinetic part; None without a volume

    @classmethod
    def of(cls, motion: Motion, time: float) -> "Sample":
        kinetic = float(np.einsum("i,ix,ix", motion.atoms.get_masses(), *[motion.velocities] * 2)) / 2
        temperature = 2 * kinetic / (units.kB * max(1, int(np.count_nonzero(motion.inverse_mass))))
        potential = motion.outputs.energy
        volume = motion.atoms.cell.volume
        virial = 2 * kinetic - motion.outputs.strain_gradients[:, :3].sum()
        pressure = float(virial / (3 * volume * units.GPa)) if volume else None
        return cls(
            motion.step, round(time, 9), potential, kinetic, potential + kinetic, temperature, pressure
        )


HEADER = ",".join(entry.name for entry in fields(Sample)).encode() + b"\n"


class Trajectory:
    """The frames in extxyz, and beside them the log in CSV. Without a path, nothing is written."""

    def __init__(self, path: FilePath | None, inputs: Iterable[object]) -> None:
        self.path = None if path is None else Path(path)
        self._files = [self.path, self.path.with_suffix(".energies.csv")] if self.path else []
        self._intact_bytes = [0, 0]  # of each file, up to the end of its last whole frame or row
        if self.path:
            check_extxyz_name(self.path, compressed=False)
            refuse_inputs(self._files, inputs)

    def locked(self) -> AbstractContextManager[None]:
        return locked(*self._files)

    def prepare(self, start: Atoms, resume: bool, overwrite: bool) -> Atoms | None:
        """Refuse files that must not be written, and return the frame to go on from, if any."""
        if resume and not self.path:
            raise InputError("resume needs the output of the run to go on with")
        resuming = resume and self._files[0].is_file()
        for file in self._files:
            check_output(file, overwrite or resuming)
        if not resuming or not self.path or not self.path.stat().st_size:
            return None
        log = self._files[1]
        if _died_in_first_frame(self.path, log, len(start)):
            return None
        last, self._intact_bytes[0] = _last_frame(self.path, start)
        self._intact_bytes[1] = _rows_up_to(log, last.info["step"]) if log.exists() else 0
        return last

    @contextmanager
    def open(self) -> Iterator[None]:
        """Whatever ends the block, no part of a frame is left in the files."""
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
        for file, size in zip(self._files, self._intact_bytes, strict=False):
            with file.open("ab") as stream:
                stream.truncate(size)

    def append(self, motion: Motion, sample: Sample) -> None:
        if not self._files:
            return
        atoms = motion.atoms.copy()
        atoms.set_velocities(motion.velocities)
        atoms.arrays["forces"] = motion.outputs.forces
        if motion.outputs.uncertainty is not None:
            atoms.arrays["symmforce_uncertainty"] = motion.outputs.uncertainty
        if motion.outputs.charges is not None and motion.outputs.dipoles is not None:
            atoms.arrays["symmforce_charges"] = motion.outputs.charges
            atoms.info["symmforce_dipole"] = motion.outputs.dipoles.sum(0)
        atoms.info |= {"step": sample.step, "time_fs": sample.time_fs}
        atoms.info |= dict.fromkeys(("energy", "symmforce_energy"), sample.potential_eV)
        if atoms.cell.volume:
            atoms.info["stress"] = motion.outputs.strain_gradients.sum(0) / atoms.cell.volume
        row = ",".join("" if value is None else str(value) for value in astuple(sample))
        with self._files[1].open("ab+") as log:
            log.seek(max(0, log.tell() - 1))
            before = {b"": HEADER, b"\n": b""}.get(log.read(1), b"\n")  # An editor may drop the last newline.
            log.write(before + row.encode() + b"\n")
        with self._files[0].open("a", encoding="utf-8", newline="\n") as frames:
            append_structure(frames, atoms)
        self._intact_bytes = [file.stat().st_size for file in self._files]


def _died_in_first_frame(path: Path, log: Path, atoms: int) -> bool:
    """A row is written before its frame, so the log then has just one, and the frame is not whole."""
    if (
        not log.is_file()
        or log.stat().st_size > 1000
        or not re.fullmatch(HEADER + rb"0,.*\n", log.read_bytes())
    ):
        return False
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") for line in islice(file, atoms + 2)) < atoms + 2


def _last_frame(path: Path, start: Atoms) -> tuple[Atoms, int]:
    """The last whole frame and where it ends, without reading those before it. A part may follow it."""
    count = b"%d" % len(start)
    lines = len(start) + 2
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
            if ours and np.array_equal(last.numbers, start.numbers):
                return last, end
    advice = "to go on from it, give it as the start, with a new output"
    raise InputError(f"{path}: does not end with a frame that `md` wrote for these atoms; {advice}")


def _rows_up_to(log: Path, step: int) -> int:
    """The length of the log without the rows of frames that were never finished."""
    with log.open("rb") as file:
        size = len(header := file.readline())
        if header.removeprefix(b"\xef\xbb\xbf").rstrip() not in (HEADER.rstrip(), b""):
            cause = "its first line is not as `md` writes it, with commas and no quotes"
            raise InputError(f"{log}: {cause}; move it away, and a new log is begun")
        for row in file:
            number, comma, _ = row.partition(b",")
            if number.isdigit() and (int(number) > step or not comma):
                break
            size += len(row)
    return size
