"""Files to `ase.Atoms` and back, with every field kept and none interpreted as a label."""

import math
import os
import re
from contextlib import suppress
from io import TextIOWrapper
from itertools import compress, starmap
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import UnknownFileTypeError, filetype, get_compression, ioformats, open_with_compression

from symmforce.data.ase_formats import read_with_ase
from symmforce.data.extxyz import read_extxyz
from symmforce.data.runner import read_runner
from symmforce.data.text import open_text
from symmforce.data.writable import writable
from symmforce.errors import InputError
from symmforce.files import FilePath, replacing
from symmforce.limits import MAX_ATOMS, MAX_COORDINATE
from symmforce.options import DataOptions

_NO_OPTIONS = DataOptions()


def read_structures(path: FilePath, options: DataOptions = _NO_OPTIONS) -> list[Atoms]:
    """Every frame of a file, each field under its own key in `info` or `arrays`.

    Multiplied by `conversion(options)`, the values are in eV and Å. To that end an `input.data` file is
    converted from atomic units here, for each unit that `options` leaves open.
    """
    name = os.fspath(path)
    file_format = _format_of(name)
    if file_format == "extxyz":
        frames = read_extxyz(name)
    elif file_format == "runnerdata":
        frames = read_runner(name, options)
    else:
        frames = read_with_ase(name, file_format)
    if not frames:
        raise InputError(f"{name}: holds no frames")
    for number, atoms in enumerate(frames, 1):
        check_structure(atoms, f"{name}, frame {number}")
    return frames


def _format_of(path: str) -> str:
    # Unlike Path's methods, these answer False for a name that the system rejects.
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise InputError(f"{path}: is a directory or a pipe, not a file; name the data files themselves")
    with open_text(path) as stream:
        head = stream.read(4096)
    if (
        Path(get_compression(path)[0]).suffix.lower() in (".xyz", ".extxyz")
        or re.match(r"\s*\d+[ \t]*\n.*(properties|lattice)\s*=", head, re.IGNORECASE)
        or not head.strip()
    ):
        return "extxyz"
    if re.match(
        r"(?:\s*+#.*+)*+\s*+begin\b.*\s+(comment|lattice|atom|energy|charge|c|#)\s", head, re.IGNORECASE
    ):
        return "runnerdata"
    with suppress(UnknownFileTypeError, OSError, EOFError):
        # ASE takes a relative name that starts with "mysql" or "postgres" for a server.
        if (guess := filetype(str(Path(path).absolute()))) in ioformats:
            return guess
    if re.match(r"\s*\d+[ \t]*\n", head):
        return "extxyz"
    raise InputError(f"{path}: not extxyz, input.data, or any format that ASE recognises")


def check_structure(atoms: Atoms, place: str) -> None:
    """Refuse what no neighbour list can be built for. Cheap enough for every step of a simulation."""
    positions = atoms.positions
    if len(positions) > MAX_ATOMS:
        raise InputError(f"{place}: {len(positions):,} atoms are above the limit of {MAX_ATOMS:,}")
    # Comparisons with NaN are false, so each test is written as "not within".
    if len(positions) and not np.abs(positions).max() <= MAX_COORDINATE:
        atom = int(np.argmin((np.abs(positions) <= MAX_COORDINATE).all(axis=1)))
        raise InputError(
            f"{place}: the position of atom {atom + 1} is {positions[atom].tolist()}; "
            f"it must be finite (no NaN) and within {MAX_COORDINATE:g} Å"
        )
    cell = atoms.cell.array.tolist()
    if not all(math.hypot(*vector) <= MAX_COORDINATE for vector in cell):
        raise InputError(f"{place}: the cell is {cell}; it must be finite and within {MAX_COORDINATE:g} Å")
    periodic = list(compress(cell, atoms.pbc.tolist()))
    if not span(periodic) > 1e-8 * math.prod(starmap(math.hypot, periodic)):
        raise InputError(
            f"{place}: pbc is {atoms.pbc.tolist()}, but the cell (Lattice) has no independent vector "
            "for each periodic direction"
        )


def span(vectors: list[list[float]]) -> float:
    """The length, area or volume of up to three vectors. Plain floats are quicker than numpy here."""
    if len(vectors) < 2:
        return math.hypot(*vectors[0]) if vectors else 1.0
    (ax, ay, az), (bx, by, bz) = vectors[:2]
    nx, ny, nz = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
    if len(vectors) == 2:
        return math.hypot(nx, ny, nz)
    cx, cy, cz = vectors[2]
    return abs(nx * cx + ny * cy + nz * cz)


def write_structures(path: FilePath, frames: list[Atoms]) -> None:
    """Write extxyz, compressed if the name says so. The file appears whole or not at all."""
    with (
        replacing(path) as temporary,
        TextIOWrapper(open_with_compression(str(temporary), "wb"), "utf-8", errors="replace") as stream,
    ):
        for atoms in map(writable, frames):
            columns = ["symbols", *(name for name in atoms.arrays if name != "numbers")]
            ase.io.write(stream, atoms, "extxyz", parallel=False, columns=columns, write_results=False)
