"""The `.npz` archives of rMD17, and those of MD17 and sGDML."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from symmforce.errors import InputError

# The names of the atomic numbers, the positions, the energies and the forces.
_RMD17 = "nuclear_charges", "coords", "energies", "forces"
_SGDML = "z", "R", "E", "F"
_SGDML_UNITS = {"r_unit": "length_unit", "e_unit": "energy_unit"}


def read_npz(path: str) -> list[Atoms]:
    """Every frame, in the archive's units, which each frame declares if they are known."""
    arrays = _load(path)
    names = next((names for names in (_RMD17, _SGDML) if arrays.keys() >= set(names[:2])), None)
    if names is None:
        raise InputError(f"{path}: is a NumPy archive, but not in rMD17's layout ({', '.join(_RMD17)})")
    units = {key: str(arrays[name].astype(str)) for name, key in _SGDML_UNITS.items() if name in arrays}
    if names is _RMD17:
        units = {"energy_unit": "kcal/mol", "length_unit": "Angstrom"}
    numbers, positions, energies, forces = (arrays.get(name) for name in names)
    assert numbers is not None and positions is not None
    if numbers.ndim != 1 or not np.isin(numbers, range(1, len(chemical_symbols))).all():
        raise InputError(f"{path}: {names[0]} should be one atomic number for each atom")
    count = len(np.atleast_1d(positions))
    vectors: list[tuple[int, ...]] = [(count, len(numbers), 3)]
    allowed: list[list[tuple[int, ...]]] = [vectors, [(count,), (count, 1)], vectors]
    for name, shapes in zip(names[1:], allowed, strict=True):
        if name in arrays and (arrays[name].shape not in shapes or arrays[name].dtype.kind not in "iuf"):
            raise InputError(f"{path}: {name} should be numbers in the shape {shapes[0]}")
    if "lattice" in arrays:
        raise InputError(f"{path}: has a lattice, but only archives of molecules are read")
    frames = []
    for index in range(count):
        atoms = Atoms(numbers=numbers, positions=positions[index], info=units)
        if energies is not None:
            atoms.info["energy"] = float(energies[index].item())
        if forces is not None:
            atoms.arrays["forces"] = forces[index].astype(float)
        frames.append(atoms)
    return frames


def _load(path: str) -> dict[str, np.ndarray]:
    try:
        with Path(path).open("rb") as file, np.load(file) as archive:
            wanted = {*_RMD17, *_SGDML, *_SGDML_UNITS, "lattice"}
            return {name: archive[name] for name in archive.files if name in wanted}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: is damaged or cut off, or is no NumPy archive of numbers") from error
