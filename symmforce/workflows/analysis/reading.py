"""A trajectory as a stream of frames, and its logs as columns."""

import csv
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import chain, islice
from pathlib import Path

import numpy as np
from ase import Atoms

from symmforce.data.formats.extxyz import CutOffError, read_extxyz
from symmforce.data.formats.recognition import format_of
from symmforce.data.formats.text import excerpt, open_text, parse_real
from symmforce.data.frame import location_of
from symmforce.data.geometry import check_structure
from symmforce.dynamics.logs import Sample, log_path
from symmforce.errors import InputError

Columns = dict[str, np.ndarray]
SAMPLE_COLUMNS = {entry.name for entry in fields(Sample)}


@dataclass(frozen=True)
class Survey:
    """What a first pass over the frames finds."""

    path: Path
    last: Atoms
    columns: Columns  # time_fs, potential_eV and volume_A3 of each frame, with NaN for what it lacks
    is_cut_off: bool

    @classmethod
    def of(cls, path: Path, frame_time: float | None) -> "Survey":
        if (found := format_of(str(path))) != "extxyz":
            raise InputError(f"{path}: is {found}, and analyze reads extxyz; `ase convert` makes that")
        rows: list[tuple[float, float, float]] = []
        last, is_cut_off = None, False
        try:
            for index, atoms in enumerate(read_extxyz(str(path))):
                location = location_of(str(path), index)
                check_structure(atoms, location)
                if not len(atoms) or not (last is None or np.array_equal(atoms.numbers, last.numbers)):
                    raise InputError(f"{location}: has no atoms, or not those of the frames before")
                time = _number(atoms, "time_fs") if frame_time is None else index * frame_time
                if math.isnan(time):
                    raise InputError(
                        f"{location}: has no time_fs; give the fs between frames as --frame-time"
                    )
                if rows and time <= rows[-1][0]:
                    raise InputError(f"{location}: its time_fs is not later than that of the frame before")
                rows.append((time, _number(atoms, "energy"), atoms.cell.volume or math.nan))
                last = atoms
        except CutOffError:  # The run is still being written, or was killed.
            if last is None:
                raise
            is_cut_off = True
        if last is None:
            raise InputError(f"{path}: holds no frames")
        return cls(
            path,
            last,
            dict(zip(("time_fs", "potential_eV", "volume_A3"), np.array(rows).T, strict=True)),
            is_cut_off,
        )

    def frames(self, chosen: range) -> Iterator[Atoms]:
        return islice(read_extxyz(str(self.path)), chosen.start, chosen.stop)

    def log(self, name: str) -> Columns | None:
        """The columns of one of `md`'s logs up to the last frame, if it is there."""
        path = log_path(
            self.path.with_suffix("") if self.path.suffix in (".gz", ".bz2", ".xz") else self.path, name
        )
        if "time_fs" not in self.last.info or not path.is_file():
            return None
        columns = _read_log(path)
        kept = columns["time_fs"] <= self.columns["time_fs"][-1]
        return {name: values[kept] for name, values in columns.items()} if kept.any() else None


def _number(atoms: Atoms, key: str) -> float:
    value = atoms.info.get(key)
    return float(value) if isinstance(value, int | float | np.number) else math.nan


def _read_log(path: Path) -> Columns:
    """Its columns of `md`'s that are not empty. A last row that is cut short is left out."""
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
    return name in SAMPLE_COLUMNS or name.startswith(("current_", "heat_", "flow_"))


def _finite(field: str, name: str) -> float:
    with suppress(ValueError):
        if math.isfinite(number := parse_real(field)):
            return number
    raise ValueError(f"{name} is {excerpt(field)}, which is no finite number")


def even_stretch(times: np.ndarray, start: float) -> range:
    """The indices of the longest stretch of evenly spaced times from `start` on."""
    first = min(int(times.searchsorted(start)), len(times) - 1)
    gaps = np.diff(times[first:])
    changes = np.flatnonzero(~np.isclose(gaps[1:], gaps[:-1], rtol=1e-4, atol=0)) + 1
    bounds = np.concatenate([[0], changes, [len(gaps)]])
    longest = np.diff(bounds).argmax()
    return range(first + bounds[longest], first + bounds[longest + 1] + 1)
