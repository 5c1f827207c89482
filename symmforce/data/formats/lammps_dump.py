"""LAMMPS's text dumps, with the atoms in the order of their ids.

ASE parses each frame. But it invents an energy of zero, takes types for atomic numbers, ignores image flags,
and prefers wrapped positions to unwrapped ones.
"""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import ase.io
import numpy as np
from ase import Atoms

from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.species import set_masses, set_species, species_of_masses, species_of_types
from symmforce.data.formats.text import CutOffError, numbered_lines, open_text, parse_real
from symmforce.errors import InputError
from symmforce.options.reading import ReadOptions


class Style(NamedTuple):
    energy_unit: str
    length_unit: str
    time_fs: float
    velocity: float  # in Å/ps


STYLES = {  # that `dump_modify units yes` may declare
    "metal": Style("eV", "Angstrom", 1000.0, 1.0),
    "real": Style("kcal/mol", "Angstrom", 1.0, 1000.0),
    "electron": Style("Hartree", "Bohr", 1.0, 512.396),
}
# ASE passes columns through unread under these names.
_PASSED = {name: f"i_{name}" for name in ("ix", "iy", "iz")} | {"mass": "v_mass"}


def read_lammps_dump(path: str, options: ReadOptions) -> Iterator[Atoms]:
    """A frame's `info` says if it is `unwrapped` for certain, and has `time_fs` if the dump tells that."""
    style, time, count = None, None, 0
    for text, is_last in _blocks(path):
        location = f"{path}, frame {count + 1}"
        if declared := re.match(r"ITEM: UNITS\s+(\S+)", text):
            if declared[1] not in STYLES:
                raise InputError(
                    f"{path}: is in LAMMPS's units {declared[1]}; only {', '.join(STYLES)} are read"
                )
            style = STYLES[declared[1]]
        elif declared := re.match(r"ITEM: TIME\s+([-+.\deE]+)\s", text):
            time = parse_real(declared[1])
        elif text.startswith("ITEM: TIMESTEP"):
            atoms = _frame(text, options, location, is_last)
            atoms.info |= _in_style(atoms, style, time)
            count += 1
            yield atoms


def _blocks(path: str) -> Iterator[tuple[str, bool]]:
    """The text of each frame and of whatever stands between the frames, and whether the file ends with it."""
    lines: list[str] = []
    with open_text(path) as stream:
        for _, line in numbered_lines(stream, path):
            if line.startswith(("ITEM: TIME", "ITEM: UNITS")):
                yield "".join(lines), False
                lines = []
            if line.strip():
                lines.append(line)
    yield "".join(lines), True


def _frame(text: str, options: ReadOptions, location: str, is_last: bool) -> Atoms:
    count = re.search(r"ITEM: NUMBER OF ATOMS\s+(\d+)", text)
    head, marker, body = text.partition("ITEM: ATOMS")
    heading, _, rows = body.partition("\n")
    if not count or rows.count("\n") != int(count[1]) or not text.endswith("\n"):
        fault = CutOffError if is_last else InputError
        raise fault(f"{location}: is cut off, or does not have the NUMBER OF ATOMS that it declares")
    columns = heading.split()
    is_unwrapped = not {"xu", "xsu"}.isdisjoint(columns)
    passed = _PASSED | {name: f"v_{name}" for name in ("x", "y", "z", "xs", "ys", "zs") if is_unwrapped}
    if {"type", "element"}.isdisjoint(columns):
        del passed["mass"]
    renamed = " ".join([marker, *(passed.get(name, name) for name in columns)])
    try:
        (parsed,) = ase.io.iread(
            io.StringIO(f"{head}{renamed}\n{rows}"), ":", "lammps-dump-text", parallel=False
        )
    except Exception as error:  # ASE's parsers fail with every kind of exception.
        raise InputError(f"{location}: its box or its columns do not match their ITEM lines") from error
    atoms = detached(parsed)
    atoms.info.pop("energy", None)
    extra = {name: atoms.arrays.pop(passed[name]).ravel() for name in columns if name in passed}
    if {"ix", "iy", "iz"} <= extra.keys() and not is_unwrapped:
        atoms.positions += np.transpose([extra["ix"], extra["iy"], extra["iz"]]) @ atoms.cell.array
        is_unwrapped = True
    atoms.info |= {"unwrapped": True} if is_unwrapped else {}
    atoms.info |= {} if "id" in columns else {"unsorted": True}
    _name_atoms(atoms, columns, extra.get("mass"), options, location)
    return atoms


def _name_atoms(
    atoms: Atoms, columns: list[str], masses: np.ndarray | None, options: ReadOptions, location: str
) -> None:
    velocities = atoms.get_velocities()
    if "type" in columns and (options.elements or ("element" not in columns and masses is None)):
        set_species(atoms, species_of_types(atoms.arrays["type"] - 1, options.elements, location))
    elif "element" not in columns and masses is not None:
        set_species(atoms, species_of_masses(masses, location))
    if masses is not None:
        set_masses(atoms, masses)
    if atoms.has("momenta"):  # ASE computed them with the masses of other elements.
        atoms.set_velocities(velocities)


def _in_style(atoms: Atoms, style: Style | None, time: float | None) -> dict[str, Any]:
    """Convert the velocities, which ASE has taken for Å/ps, and return what the style adds to `info`."""
    if style is None:
        return {"velocities_assumed": "metal"} if atoms.has("momenta") else {}
    if atoms.has("momenta"):
        atoms.arrays["momenta"] *= style.velocity
    info: dict[str, Any] = {"energy_unit": style.energy_unit, "length_unit": style.length_unit}
    return info if time is None else info | {"time_fs": time * style.time_fs}
