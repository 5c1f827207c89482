"""A system of DeePMD-kit: a folder with `type.raw`, and arrays in `set.*/*.npy` or in `*.raw`."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase import Atoms

from symmforce.data.formats.species import parse_species, set_species, species_of_types
from symmforce.data.formats.text import numbered_lines, open_text, parse_real
from symmforce.errors import InputError
from symmforce.options.reading import ReadOptions


def is_deepmd_system(folder: Path) -> bool:
    return (folder / "type.raw").is_file()


def read_deepmd(path: str, options: ReadOptions) -> Iterator[Atoms]:
    system = Path(path)
    types = _array(system / "type.raw").ravel()
    is_periodic = not (system / "nopbc").exists()
    # The .npy files are made from the .raw files, so a folder with both holds each frame twice.
    sets = [(folder, ".npy") for folder in sorted(system.glob("set.*")) if folder.is_dir()]
    for folder, suffix in sets or [(system, ".raw")]:
        arrays = _arrays(folder, suffix, len(types), is_periodic)
        # With mixed types each frame has its own, and -1 pads a frame that has fewer atoms.
        all_types = arrays.pop("real_atom_types", np.tile(types, (len(arrays["coord"]), 1))).astype(int)
        species = _species(system, all_types.clip(min=0), options)
        for index, is_real in enumerate(all_types >= 0):
            row = {name: array[index] for name, array in arrays.items()}
            yield _frame(row, species[index], is_real)


def _frame(row: dict[str, np.ndarray], species: np.ndarray, is_real: np.ndarray) -> Atoms:
    atoms = Atoms(positions=row["coord"].reshape(-1, 3)[is_real])
    set_species(atoms, species[is_real])
    if "box" in row and row["box"].any():
        atoms.set_cell(row["box"].reshape(3, 3))
        atoms.pbc = True
        if "virial" in row and row["virial"].any():  # Zeros stand in for a virial that was not computed.
            atoms.info["virial"] = row["virial"].reshape(3, 3)
    if "energy" in row:
        atoms.info["energy"] = row["energy"].item()
    if "force" in row:
        atoms.arrays["forces"] = row["force"].reshape(-1, 3)[is_real]
    return atoms


def _arrays(folder: Path, suffix: str, atoms: int, is_periodic: bool) -> dict[str, np.ndarray]:
    """The arrays that the folder has, each with one row for each frame."""
    widths = {"coord": 3 * atoms, "force": 3 * atoms, "energy": 1, "virial": 9, "real_atom_types": atoms}
    if is_periodic:
        widths["box"] = 9
    arrays: dict[str, np.ndarray] = {}
    for name, width in widths.items():
        file = folder / (name + suffix)
        if not file.exists():
            if name in ("coord", "box"):
                hint = "; a system of molecules needs an empty file nopbc" if name == "box" else ""
                raise InputError(f"{file}: is missing{hint}")
            continue
        values = _array(file)
        count = len(arrays["coord"]) if arrays else values.size // max(width, 1)
        if values.size != count * width or not values.size:
            frames = count or "its"
            raise InputError(f"{file}: has {values.size} numbers, not {width} for each of {frames} frames")
        arrays[name] = values.reshape(count, width)
    return arrays


def _array(file: Path) -> np.ndarray:
    if file.suffix == ".npy":
        try:
            return np.load(file).astype(float)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{file}: is damaged or cut off, or is no NumPy array of numbers") from error
    rows = []
    with open_text(str(file)) as stream:
        for number, line in numbered_lines(stream, str(file)):
            try:
                rows.append(np.array([parse_real(word) for word in line.partition("#")[0].split()]))
            except ValueError as error:
                raise InputError(f"{file}, line {number}: {error}") from None
    return np.concatenate([np.empty(0), *rows])


def _species(system: Path, types: np.ndarray, options: ReadOptions) -> np.ndarray:
    file = system / "type_map.raw"
    names = []
    if file.exists():
        with open_text(str(file)) as stream:
            names = stream.read().split()
    # dpdata writes Type_0, Type_1 and so on when it does not know the elements.
    if all(re.fullmatch(r"type_\d+", name, re.IGNORECASE) for name in names):
        return species_of_types(types, options.elements, str(system))
    if types.max() >= len(names):
        raise InputError(f"{file}: names {len(names)} elements, but there are {types.max() + 1} types")
    species = np.zeros(len(names), int)
    try:
        for kind in np.unique(types):
            # Two kinds of one element have names such as Fe1 and Fe2, or Fe_up and Fe_down.
            species[kind] = parse_species(re.sub(r"(?<=[A-Za-z])[\d_].*", "", names[kind]))
    except ValueError as error:
        if options.elements:
            return species_of_types(types, options.elements, str(system))
        raise InputError(f"{file}: {error}; name the types' elements in order, with --elements") from None
    return species[types]
