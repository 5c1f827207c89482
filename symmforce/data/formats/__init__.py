"""Reading files into `ase.Atoms`, with every field kept and none interpreted as a label."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from ase import Atoms

from symmforce.data.formats.ase_io import read_with_ase
from symmforce.data.formats.contents import Contents, describe_losses
from symmforce.data.formats.deepmd import read_deepmd
from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.folders import DEEPMD, data_in
from symmforce.data.formats.lammps_dump import read_lammps_dump
from symmforce.data.formats.mtp import read_mtp
from symmforce.data.formats.npz import read_npz
from symmforce.data.formats.outputs.aims import Aims
from symmforce.data.formats.outputs.castep import Castep
from symmforce.data.formats.outputs.cp2k import Cp2k
from symmforce.data.formats.outputs.cp2k_trajectory import refuse_other_vectors
from symmforce.data.formats.outputs.espresso import Espresso
from symmforce.data.formats.outputs.gaussian import Gaussian
from symmforce.data.formats.outputs.ml_ab import MlAb
from symmforce.data.formats.outputs.orca import Orca
from symmforce.data.formats.outputs.outcar import Outcar
from symmforce.data.formats.outputs.steps import Steps
from symmforce.data.formats.outputs.vasprun import read_vasprun
from symmforce.data.formats.recognition import format_of
from symmforce.data.formats.runner import read_runner
from symmforce.data.formats.structures.cif import read_cif
from symmforce.data.formats.structures.gaussian_input import read_gaussian_input
from symmforce.data.formats.structures.lammps_data import read_lammps_data
from symmforce.data.formats.structures.pdb import read_pdb
from symmforce.data.formats.structures.poscar import read_poscar
from symmforce.data.formats.structures.sdf import read_sdf
from symmforce.data.formats.xdatcar import read_xdatcar
from symmforce.data.frame import location_of
from symmforce.data.geometry import check_structure
from symmforce.errors import InputError
from symmforce.files import FilePath
from symmforce.options.reading import ReadOptions

_NO_OPTIONS = ReadOptions()

_OUTPUTS: dict[str, Callable[[str], Steps]] = {
    "vasp-out": Outcar.read,
    "vasp-xml": read_vasprun,
    "espresso-out": Espresso.read,
    "cp2k-out": Cp2k.read,
    "gaussian-out": Gaussian.read,
    "orca-output": Orca.read,
    "castep-castep": Castep.read,
    "aims-output": Aims.read,
}
_STEP_READERS = _OUTPUTS | {"vasp-ml-ab": MlAb.read}
_FRAME_READERS: dict[str, Callable[[str, ReadOptions], Iterable[Atoms]]] = {
    "extxyz": lambda path, options: read_extxyz(path, options.elements),
    "npz": lambda path, _: read_npz(path),
    "runnerdata": read_runner,
    "mtp": read_mtp,
    "lammps-dump-text": read_lammps_dump,
    "vasp-xdatcar": read_xdatcar,
    DEEPMD: read_deepmd,
    "cif": read_cif,
    "vasp": read_poscar,
    "proteindatabank": lambda path, _: read_pdb(path),
    "sdf": lambda path, _: read_sdf(path),
    "lammps-data": read_lammps_data,
    "gaussian-in": lambda path, _: read_gaussian_input(path),
}
# These formats hold numbers in whatever units their writer chose. Every other one has fixed units.
_OPEN_UNITS = {"extxyz", "runnerdata", "npz", "traj", "db", "json"}
_OPEN_UNITS |= {"lammps-data", "lammps-dump-text", "lammps-dump-binary"}


# It gets a structure, its file, its index there, and whether the format has put it in eV and Å already.
Convert = Callable[[Atoms, str, int, bool], Any]


def read_contents(path: FilePath, options: ReadOptions, convert: Convert) -> list[Contents]:
    """What a file holds, or each of the data files in a folder. At least one frame is among it.

    Each structure is converted as soon as it is read, so a file need not fit in memory.
    """
    name = os.fspath(path)
    # Unlike Path's methods, these answer False for a name that the system rejects.
    if os.path.isdir(name):  # noqa: PTH112
        formats = data_in(name, _OUTPUTS)
    elif os.path.exists(name) and not os.path.isfile(name):  # noqa: PTH110, PTH113
        raise InputError(f"{name}: is a pipe or a device, not a file")
    else:
        formats = {name: format_of(name)}
    files = [_read_file(file, file_format, options, convert) for file, file_format in formats.items()]
    if not any(contents.structures for contents in files):
        if losses := describe_losses(files):
            raise InputError(f"{name}: has no step that can be used; {losses}")
        if _STEP_READERS.keys() & formats.values():
            raise InputError(f"{name}: holds no energy of a self-consistent calculation")
        raise InputError(f"{name}: holds no frames")
    return files


def read_structures(path: FilePath, options: ReadOptions = _NO_OPTIONS) -> list[Atoms]:
    """Every frame of a file or a folder, each field under its own key in `info` or `arrays`.

    Formats with fixed units give eV and Å, and the others their own numbers. An `input.data` file is
    converted from atomic units here, for each unit that `options` leaves open.
    """
    files = read_contents(path, options, lambda atoms, *_: atoms)
    return [atoms for contents in files for atoms in contents.structures]


def steps_in(folder: str) -> list[Steps]:
    """What each output of a DFT code in a folder holds."""
    return [_OUTPUTS[kind](path) for path, kind in data_in(folder, _OUTPUTS).items() if kind in _OUTPUTS]


def stream_structures(path: str, file_format: str, options: ReadOptions) -> Iterable[Atoms]:
    """The frames of a file, read one at a time where its format allows that."""
    if file_format in _STEP_READERS:
        return _STEP_READERS[file_format](path).frames
    if file_format in _FRAME_READERS:
        return _FRAME_READERS[file_format](path, options)
    return read_with_ase(path, file_format)


def has_fixed_units(file_format: str) -> bool:
    return file_format not in _OPEN_UNITS


def _read_file(path: str, file_format: str, options: ReadOptions, convert: Convert) -> Contents:
    has_steps = file_format in _STEP_READERS
    steps = _STEP_READERS[file_format](path) if has_steps else Steps()
    structures = steps.frames if has_steps else stream_structures(path, file_format, options)
    converted = []
    for index, atoms in enumerate(structures):
        if index == 0:
            refuse_other_vectors(path, atoms)
        check_structure(atoms, location_of(path, index))
        converted.append(convert(atoms, path, index, has_fixed_units(file_format)))
    return Contents(path, converted, steps.left_out, steps.remarks, steps.is_cut_off)
