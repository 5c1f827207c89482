"""Any program's trajectory as a stream of frames that have one order of atoms, and a cell."""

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

ID_COLUMNS = "id", "ids", "particle_identifier"


def read_trajectory(path: str, options: AnalysisOptions) -> Iterator[Atoms]:
    """Each frame is in eV and Å. What a file leaves out, the options must give."""
    file_format = format_of(path)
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
        yield atoms


def _in_order_of_ids(atoms: Atoms, location: str) -> Atoms:
    if atoms.info.get("unsorted"):
        raise InputError(f"{location}: has no column id, and LAMMPS writes its atoms in a changing order")
    for name, column in atoms.arrays.items():
        if name.lower() in ID_COLUMNS and column.ndim == 1 and len(np.unique(column)) == len(column):
            return atoms[np.argsort(column)]
    return atoms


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
