"""The exports of format versions 1 to 4: pickles that hold the bytes of a model's file, and its precision."""

import pickletools
from pathlib import Path

from symmforce.errors import InputError
from symmforce.files import FilePath

BEGINNING = b"symmforce.simulation.lammps"  # The first few bytes name this module.


def is_pickled_export(path: FilePath) -> bool:
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return BEGINNING in file.read(64)


def unpack(path: FilePath) -> tuple[bytes, str]:
    """Return the model's bytes and the dtype. The pickle is only parsed, so nothing in it can run."""
    try:
        values = [value for _, value, _ in pickletools.genops(Path(path).read_bytes())]
        (model,) = (value for value in values if isinstance(value, bytes))
    except ValueError as error:
        raise InputError(f"{path}: is a damaged export") from error
    return model, "float64" if "float64" in values else "float32"
