"""The files beside a trajectory, which grow by whole rows: CSV logs, and arrays of the frequent samples."""

import csv
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from symmforce.data.formats.text import excerpt, open_text, parse_real
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import InputError

Row = Mapping[str, float | None]
Columns = dict[str, np.ndarray]

LOGS = "energies", "dipole", "heat"
SERIES = "stresses", "velocities"
THERMO_COLUMNS = {entry.name for entry in fields(Thermo)}


def log_path(trajectory: Path, name: str, keeps_ending: bool) -> Path:
    """Return the file of a log, a series or the twin, as in run.energies.csv or run.xyz.energies.csv."""
    stem = trajectory.name if keeps_ending else trajectory.stem
    ending = "csv" if name in LOGS else "npy" if name in SERIES else "safetensors"
    return trajectory.with_name(f"{stem}.{name}.{ending}")


def vector_columns(name: str) -> list[str]:
    return [f"{name}_{axis}" for axis in "xyz"]


def is_log_of(log: Columns, times: np.ndarray, energies: np.ndarray) -> bool:
    """Whether the log of the energies has nothing but the frames' own energies at their times."""
    if "potential_eV" not in log:
        return True
    _, rows, frames = np.intersect1d(log["time_fs"], times, return_indices=True)
    return not (abs(log["potential_eV"][rows] - energies[frames]) > 1e-4 + 1e-8 * abs(energies[frames])).any()


class Log:
    """A file that has columns keeps them, so a run of an earlier release goes on as it began."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._intact_bytes = 0  # up to the end of the last whole row
        self._columns: list[str] = []

    def keep_up_to(self, step: int) -> None:
        """Later rows belong to frames that were never finished."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            size = len(header := file.readline())
            names = header.decode("utf-8-sig", "replace").rstrip()
            if not header.endswith(b"\n") and "step,time_fs,".startswith(names[:13]):
                return  # The run was killed in its header.
            if not names.startswith("step,time_fs,"):
                cause = "its first line is not as `md` writes it, with commas and no quotes"
                raise InputError(f"{self.path}: {cause}; move it away, and a new log is begun")
            for row in file:
                number, comma, _ = row.partition(b",")
                if number.isdigit() and (int(number) > step or not comma):
                    break
                size += len(row)
        self._intact_bytes, self._columns = size, names.split(",")

    def cut_off_the_rest(self) -> None:
        """With nothing to keep, the file goes, so that no log outlives its run."""
        if not self._intact_bytes:
            self.path.unlink(missing_ok=True)
            return
        with self.path.open("ab") as file:
            file.truncate(self._intact_bytes)

    def append(self, row: Row) -> None:
        self._columns = self._columns or list(row)
        # The logs of format version 3 have the screened dipole under the plain name.
        values = [row.get(name, row.get(f"screened_{name}")) for name in self._columns]
        text = ",".join("" if value is None else str(value) for value in values)
        with self.path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            header = ",".join(self._columns).encode() + b"\n"
            # An editor may have dropped the last newline.
            before = {b"": header, b"\n": b""}.get(file.read(1), b"\n")
            file.write(before + text.encode() + b"\n")
            size = file.tell()
        self._intact_bytes = size


def read_log(path: Path) -> Columns:
    """Return the log's columns that `md` has filled. A last row that is cut short is left out."""
    with open_text(str(path)) as stream:
        reader = csv.reader(stream)
        try:
            header = [name.strip() for name in next(reader, [])]
            if "time_fs" not in header:
                raise InputError(f"{path}: its first line is not as `md` writes it, with commas and time_fs")
            rows = (row for row in reader if "".join(row).strip())
            first = next(rows, [])
            used = [
                k for k, field in enumerate(first[: len(header)]) if field.strip() and _is_of_md(header[k])
            ]
            used = sorted({*used, header.index("time_fs")})

            def numbers() -> Iterator[float]:
                for row in chain([first] if first else [], rows):
                    if len(row) < len(header) and not stream.read(1):
                        return
                    for k in used:
                        yield _finite(row[k] if k < len(row) else "", header[k])

            table = np.fromiter(numbers(), float).reshape(-1, len(used))
        except InputError:
            raise
        except (csv.Error, ValueError) as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None
    return {header[k]: column for k, column in zip(used, table.T, strict=True)}


def _is_of_md(name: str) -> bool:
    return name in THERMO_COLUMNS or name.startswith(("current_", "screened_current_", "heat_", "flow_"))


def _finite(field: str, name: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := parse_real(field)):
            return number
    raise ValueError(f"{name} is {excerpt(field)}, which is no finite number")


class Series:
    """An array of records in NumPy's own format. Its header counts only rows that are whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._kind: np.dtype | None = None
        self._rows = 0

    def keep_up_to(self, step: int) -> None:
        if (rows := read_series(self.path)) is not None:
            self._kind, self._rows = rows.dtype, int(rows["step"].searchsorted(step, "right"))

    def cut_off_the_rest(self) -> None:
        if self._kind is None or not self._rows:
            self.path.unlink(missing_ok=True)
        else:
            self.append(np.zeros(0, self._kind))

    def append(self, rows: np.ndarray) -> None:
        self._kind = rows.dtype

        def write_header(count: int) -> None:  # NumPy pads it to one length, however many rows it counts.
            file.seek(0)
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(rows) | {"shape": (count,)})

        with self.path.open("rb+" if self._rows else "wb") as file:
            write_header(self._rows)
            file.seek(self._rows * rows.itemsize, 1)
            file.write(rows.tobytes())
            file.truncate()
            write_header(self._rows + len(rows))
        self._rows += len(rows)


def read_series(path: Path) -> np.ndarray | None:
    """The records, which stay on disk, or None if there are none."""
    with suppress(OSError, ValueError, EOFError):
        rows = np.load(path, mmap_mode="r")
        return rows if {"step", "time_fs"} <= set(rows.dtype.names or ()) else None
    return None
