"""Writing extxyz through ASE, with every field put into a form that its writer does not lose or garble."""

import json
import math
import re
from collections.abc import Sequence
from io import TextIOWrapper
from typing import Any, TextIO

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms
from ase.io.formats import open_with_compression
from ase.spacegroup import Spacegroup
from ase.stress import voigt_6_to_full_3x3_stress

from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.extxyz_comment import JSON_PREFIX, MATRIX_KEYS, parse_value
from symmforce.errors import InputError
from symmforce.files import FilePath, replacing


def write_structures(path: FilePath, frames: Sequence[Atoms]) -> None:
    """Write extxyz, compressed if the name says so. The file appears whole or not at all."""
    with (
        replacing(path) as temporary,
        TextIOWrapper(open_with_compression(str(temporary), "wb"), "utf-8", errors="replace") as stream,
    ):
        for atoms in frames:
            append_structure(stream, atoms)


def append_structure(stream: TextIO, atoms: Atoms) -> None:
    atoms = _writable(atoms)
    columns = ["symbols", *(name for name in atoms.arrays if name != "numbers")]
    ase.io.write(stream, atoms, "extxyz", parallel=False, columns=columns, write_results=False)


def check_extxyz_name(path: FilePath, compressed: bool = True) -> None:
    if not re.search(r"\.(ext)?xyz" + r"(\.(gz|bz2|xz))?" * compressed + "$", str(path), re.IGNORECASE):
        raise InputError(f"{path}: the output is extxyz, so its name must end in .xyz or .extxyz")


def _writable(original: Atoms) -> Atoms:
    """A copy whose fields survive ASE's writer, and then both our reader and ASE's."""
    atoms = detached(original)
    atoms.info = {str(key): _writable_value(key, value) for key, value in atoms.info.items()}
    atoms.arrays = {
        re.sub(r"[\s:]", "_", name): _writable_column(array) for name, array in atoms.arrays.items()
    }
    if "move_mask" in atoms.arrays and len(atoms):
        # ASE writes this column only if some atom is fixed; the values then come from the array.
        atoms.set_constraint(FixAtoms([0]))
    return atoms


def _writable_value(key: str, value: Any) -> Any:
    if isinstance(value, Spacegroup):
        value = value.symbol
    if key in MATRIX_KEYS and isinstance(value, list | tuple | np.ndarray):
        # ASE's reader fails on anything but nine numbers under these keys.
        return voigt_6_to_full_3x3_stress(value) if np.shape(value) == (6,) else np.asarray(value)
    if isinstance(value, int | float | np.number | np.bool_):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.size > 1 and value.dtype.kind in "ifb":
        return value
    if isinstance(value, str) and _is_plain(value):
        return value
    text = json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
    # Readers undo one level of backslashes, which ASE's writer does not add.
    return JSON_PREFIX + text.replace("\\", "\\\\")


def _is_plain(text: str) -> bool:
    """Whether the text reads back as itself, rather than as a number, a flag or a piece of the next key."""
    return (
        text.isprintable()
        and bool(text.strip(" ,"))
        and not re.search(r"[\\“‘]|=$", text)
        and parse_value(text) is text
    )


def _writable_column(array: np.ndarray) -> np.ndarray:
    if array.ndim > 2:
        array = array.reshape(len(array), math.prod(array.shape[1:]))
    if array.dtype.kind in "fib":
        return array
    if array.dtype.kind == "u":
        return array.astype(int)
    # A column's strings cannot be quoted, so they can be neither empty nor hold a space.
    words = ["_".join(str(item).split()) or "_" for item in array.flat]
    return np.array(words, dtype=object).reshape(array.shape)
