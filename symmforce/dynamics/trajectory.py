"""A simulation's files, which grow by whole frames and whole rows, and from which it can go on."""

import logging
import mmap
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from numbers import Integral
from pathlib import Path

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.data.formats import read_structures
from symmforce.data.formats.writing import append_structure, check_extxyz_name
from symmforce.data.frame import is_from_md
from symmforce.dynamics.logs import LOGS, SERIES, Log, Row, Series, is_log_of, log_path, read_log
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import InputError
from symmforce.files import FilePath, writing
from symmforce.inference.screening import is_screened
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.training.twin_file import Twin

logger = logging.getLogger(__name__)

# In the frames from the one at which a run was found to have left the data: the last time that is trusted.
LOST_KEY = "outside_data_after_fs"
COMMITTEE_KEY = "symmforce_committee"  # The frames of a run with swaps have `Committee.energies` here.
SLOPES_KEY = "symmforce_committee_slopes"  # Those of a run with a barostat have `Committee.volume_slopes`.


class Trajectory:
    """The frames in extxyz, and beside them the logs."""

    def __init__(self, path: FilePath, resume: bool) -> None:
        check_extxyz_name(path, compressed=False)
        self.path = Path(path)
        self._intact_bytes = 0  # up to the end of the last whole frame
        # run.xyz and run.extxyz must not share their logs, so the later of the two keeps its ending in them.
        namesake = self.path.with_suffix(".extxyz" if self.path.suffix.lower() == ".xyz" else ".xyz")
        is_later = namesake.exists() and not (resume and self.path.exists())
        self._name_logs(keeps_ending=is_later or log_path(self.path, "energies", True).exists())

    def _name_logs(self, keeps_ending: bool) -> None:
        self._logs = {name: Log(log_path(self.path, name, keeps_ending)) for name in LOGS}
        self._series = {name: Series(log_path(self.path, name, keeps_ending)) for name in SERIES}
        self._twin_path = log_path(self.path, "twin", keeps_ending)
        self._kept_twin: Twin | None = None

    @property
    def files(self) -> list[Path]:
        return [self.path, *(log.path for log in self._beside()), self._twin_path]

    def twin(self) -> Twin | None:
        """Return the twin that the run had at its last frame."""
        self._kept_twin = Twin.load(self._twin_path) if self._twin_path.exists() else None
        return self._kept_twin

    def keep_twin(self, twin: Twin | None) -> None:
        if twin is None:
            self._twin_path.unlink(missing_ok=True)
        elif twin is not self._kept_twin:
            twin.save(self._twin_path)
        self._kept_twin = twin

    def _beside(self) -> list[Log | Series]:
        return [*self._logs.values(), *self._series.values()]

    def last_frame(self, start: Atoms) -> Atoms | None:
        """The frame to go on from, if the run has got so far. What was written after it will be cut off."""
        energies = self._logs["energies"].path
        if not self.path.stat().st_size or _died_in_first_frame(self.path, energies):
            return None
        last, self._intact_bytes = _last_frame(self.path, start)
        if _is_of_another_run(energies, last):
            self._name_logs(keeps_ending=True)
        for log in self._beside():
            log.keep_up_to(last.info["step"])
        return last

    @contextmanager
    def open(self) -> Iterator[None]:
        """Whatever ends the block, no part of a frame or a row is left in the files."""
        with writing(self.path):
            self._cut_off_partial_writes()
            try:
                yield
            except KeyboardInterrupt:
                logger.warning("Stopped. --resume goes on from the last frame of %s.", self.path)
                raise
            finally:
                self._cut_off_partial_writes()

    def _cut_off_partial_writes(self) -> None:
        with self.path.open("ab") as stream:
            stream.truncate(self._intact_bytes)
        for log in self._beside():
            log.cut_off_the_rest()

    def append_row(self, log: str, row: Row) -> None:
        self._logs[log].append(row)

    def append_samples(self, series: str, rows: np.ndarray) -> None:
        self._series[series].append(rows)

    def append_frame(self, model: Model, motion: Motion, thermo: Thermo) -> None:
        atoms = with_results(motion.atoms, motion.outputs, model)
        atoms.set_velocities(motion.velocities)
        atoms.info |= {"step": thermo.step, "time_fs": thermo.time_fs}
        if "md_final_temperature" in atoms.info:
            atoms.info["md_present_temperature"] = motion.thermal_energy / units.kB
        with self.path.open("a", encoding="utf-8", newline="\n") as frames:
            append_structure(frames, atoms)
        self._intact_bytes = self.path.stat().st_size


def _is_of_another_run(log: Path, last: Atoms) -> bool:
    with suppress(InputError):  # `Log.keep_up_to` names what is wrong with it.
        return not is_log_of(read_log(log), np.array([last.info["time_fs"]]), np.array([last.info["energy"]]))
    return False


def ensemble_of(frame: Atoms) -> str | None:
    """Name the ensemble that wrote the frame. Up to format version 3, frames leave out Langevin's."""
    return frame.info.get("md_ensemble", "langevin" if "md_temperature" in frame.info else None)


def with_results(source: Atoms, outputs: Outputs[np.ndarray], model: Model) -> Atoms:
    """A copy with the model's results, under names that `is_from_md` knows for no labels."""
    atoms = source.copy()
    atoms.arrays["forces"] = outputs.forces
    if outputs.uncertainty is not None:
        atoms.arrays["symmforce_uncertainty"] = outputs.uncertainty
    if outputs.charges is not None and outputs.dipoles is not None:
        atoms.arrays["symmforce_charges"] = outputs.charges
        name = "symmforce_screened_dipole" if is_screened(model, atoms) else "symmforce_dipole"
        atoms.info[name] = outputs.dipoles.sum(0)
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
