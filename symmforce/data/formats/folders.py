"""Which of the files in a folder are data."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ase.io.formats import get_compression

from symmforce.data.formats.deepmd import is_deepmd_system
from symmforce.data.formats.recognition import recognised_format
from symmforce.errors import InputError

DEEPMD = "deepmd"
_ASE_SUFFIXES = {".traj": "traj", ".db": "db"}


def data_in(folder: str, output_formats: Collection[str]) -> dict[str, str]:
    """The format of each output and DeePMD system at any depth, or else of each file of frames.

    The .xyz files beside an output are its input or its trajectory, so they would repeat its frames.
    """
    found = dict(_walk(folder))
    outputs = {path: kind for path, kind in found.items() if kind in (*output_formats, DEEPMD)}
    chosen = outputs or found
    if not chosen:
        raise InputError(f"{folder}: is a directory with no output or training set that SymmForce reads")
    uncompressed = {get_compression(path)[0] for path in chosen}
    return {path: kind for path, kind in chosen.items() if not _has_twin(path, chosen, uncompressed)}


def _walk(top: str) -> Iterator[tuple[str, str]]:
    visited = set()
    for folder, subfolders, names in os.walk(top, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if (real := Path(folder).resolve()) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        if is_deepmd_system(Path(folder)):
            yield folder, DEEPMD
            continue
        for name in sorted(names):
            file = Path(folder, name)
            is_candidate = file.is_file() and not name.startswith(".")
            if is_candidate and (kind := _ASE_SUFFIXES.get(file.suffix) or recognised_format(str(file))):
                yield str(file), kind


def _has_twin(path: str, files: Collection[str], uncompressed: Collection[str]) -> bool:
    """Whether another file holds the same frames. vasprun.xml has more digits than OUTCAR."""
    plain = Path(get_compression(path)[0])
    if str(plain) != path and str(plain) in files and plain.is_file():
        return True
    twins = {plain.name.replace("OUTCAR", "vasprun.xml"), {"ML_AB": "ML_ABN"}.get(plain.name, plain.name)}
    return any(str(plain.with_name(name)) in uncompressed for name in twins - {plain.name})
