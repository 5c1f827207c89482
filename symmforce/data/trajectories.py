"""Any program's trajectory as a stream of frames that have one order of atoms, a cell and a time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.cell import Cell

from symmforce.data.formats import has_fixed_units, read_structures, stream_structures
from symmforce.data.formats.outputs.cp2k_trajectory import (
    cell_of,
    cells_beside,
    in_our_terms,
    read_cells,
    refuse_other_vectors,
)
from symmforce.data.formats.recognition import format_of
from symmforce.data.formats.text import open_text, parse_reals
from symmforce.data.frame import location_of
from symmforce.data.geometry import check_structure
from symmforce.data.labelling.declared_units import convert_in_place
from symmforce.errors import InputError
from symmforce.options.analysis import AnalysisOptions

STEP_KEYS = "timestep", "i", "Step"  # under which LAMMPS and CP2K number their steps
ID_COLUMNS = "id", "ids", "particle_identifier"


def read_trajectory(path: str, options: AnalysisOptions) -> Iterator[Atoms]:
    """Each frame is in eV and Å, and has `time_fs`. What a file leaves out, the options must give."""
    file_format = format_of(path)
    clock = _Clock(options.frame_time)
    cells = _Cells(path, file_format, options.cell)
    first = None
    for index, atoms in enumerate(stream_structures(path, file_format, options)):
        location = location_of(path, index)
        if index == 0:
            refuse_other_vectors(path, atoms)
        if not has_fixed_units(file_format):
            convert_in_place(in_our_terms(atoms), options)
        atoms = _in_order_of_ids(atoms, location)
        cells.complete(atoms, location)
        check_structure(atoms, location)
        first = first or atoms
        if not len(atoms) or not np.array_equal(atoms.numbers, first.numbers):
            raise InputError(f"{location}: has no atoms, or not those of the frames before")
        if clock.stamp(atoms, location):
            yield atoms


def _in_order_of_ids(atoms: Atoms, location: str) -> Atoms:
    if atoms.info.get("unsorted"):
        raise InputError(f"{location}: has no column id, and LAMMPS writes its atoms in a changing order")
    for name, column in atoms.arrays.items():
        if name.lower() in ID_COLUMNS and column.ndim == 1 and len(np.unique(column)) == len(column):
            return atoms[np.argsort(column)]
    return atoms


def _step_of(atoms: Atoms) -> int | None:
    return next(
        (int(atoms.info[key]) for key in STEP_KEYS if isinstance(atoms.info.get(key), int | np.integer)), None
    )


class _Clock:
    """With a `frame_time`, it keeps the gaps that the frames' own step numbers show."""

    def __init__(self, frame_time: float | None) -> None:
        self._frame_time = frame_time
        self._time: float | None = None  # fs
        self._step: int | None = None
        self._steps_per_frame: int | None = None

    def stamp(self, atoms: Atoms, location: str) -> bool:
        """Set the frame's `time_fs`. The result is False for a step that a restart has written again."""
        step, before = _step_of(atoms), self._step
        if step is not None and step == before:
            return False
        time = atoms.info.get("time_fs")
        if self._frame_time is not None:
            frames = 1.0
            if step is not None and before is not None and step > before:
                self._steps_per_frame = self._steps_per_frame or step - before
                frames = (step - before) / self._steps_per_frame
            time = 0.0 if self._time is None else self._time + frames * self._frame_time
        if not isinstance(time, int | float | np.number) or not np.isfinite(time):
            raise InputError(f"{location}: has no time_fs; give the fs between frames as --frame-time")
        if self._time is not None and time <= self._time:
            raise InputError(f"{location}: its time_fs is not later than that of the frame before")
        self._step, self._time = step, float(time)
        atoms.info["time_fs"] = self._time
        return True


class _Cells:
    """The cell of frames that have none: from the option `cell`, or from the file that CP2K writes beside."""

    def __init__(self, path: str, file_format: str, given: str | None) -> None:
        self._by_step, self._fixed = cells_beside(path), None
        if given and given.endswith(".cell"):
            self._by_step = read_cells(given)
        elif given:
            self._by_step, self._fixed = {}, _given_cell(given)
        self._may_be_open = file_format != "extxyz" or _declares_periodicity(path)

    def complete(self, atoms: Atoms, location: str) -> None:
        if atoms.pbc.any():
            return
        if (cell := cell_of(atoms, self._by_step)) is not None:
            atoms.cell, atoms.pbc = cell, True
        elif self._fixed is not None:
            atoms.cell, atoms.pbc = self._fixed, self._fixed.mask()
        elif not self._may_be_open:
            advice = "give it with --cell, as a file or as lengths in Å, or give --cell none for a molecule"
            raise InputError(f"{location}: has no cell; {advice}")


def _declares_periodicity(path: str) -> bool:
    with open_text(path) as stream:
        return bool(re.search(r"\b(pbc|properties)\s*=", stream.read(10_000), re.IGNORECASE))


def _given_cell(given: str) -> Cell:
    if given.lower() == "none":
        return Cell.new()
    if Path(given).exists():
        structure = read_structures(given)[-1]
        if structure.pbc.any():
            return Cell(structure.cell.array * structure.pbc[:, None])
    with suppress(ValueError, AssertionError):
        numbers = parse_reals(given)
        if len(numbers) == 9:
            return Cell.new(np.reshape(numbers, (3, 3)))
        if min(numbers) > 0:
            return Cell.new(numbers * 3 if len(numbers) == 1 else numbers)
    raise InputError(
        f"cell must be a file with a periodic cell, none, or 1, 3, 6 or 9 numbers, not {given!r}"
    )
