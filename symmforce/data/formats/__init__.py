"""Reading files into `ase.Atoms`, with every field kept and none interpreted as a label."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ase import Atoms
from ase.io.formats import UnknownFileTypeError, filetype, get_compression, ioformats

from symmforce.data.formats.ase_io import read_with_ase
from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.runner import read_runner
from symmforce.data.formats.text import open_text
from symmforce.data.geometry import check_structure
from symmforce.errors import InputError
from symmforce.files import FilePath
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
