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
from symmforce.data.formats.species import (
    set_masses,
    set_species,
    species_of_masses,
    species_of_names,
    species_of_types,
)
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
CARBON_MASSES = 11.9, 13.1  # u, around those of its stable isotopes
# ASE passes columns through unread under these names.
_PASSED = {name: f"i_{name}" for name in ("ix", "iy", "iz", "typelabel")} | {"mass": "v_mass"}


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
    columns, rows, labels = _without_labels(heading.split(), rows, location)
    is_unwrapped = not {"xu", "xsu"}.isdisjoint(columns)
    passed = _PASSED | {name: f"v_{name}" for name in ("x", "y", "z", "xs", "ys", "zs") if is_unwrapped}
    if {"type", "element"}.isdisjoint(columns):  # ASE needs one column by which to name the atoms.
        passed |= {"typelabel": "type"} if labels else {"mass": "mass"}
    renamed = " ".join([marker, *(passed.get(name, name) for name in columns)])
    try:
        (parsed,) = ase.io.iread(
            io.StringIO(f"{head}{renamed}\n{rows}"), ":", "lammps-dump-text", parallel=False
        )
    except Exception as error:  # ASE's parsers fail with every kind of exception.
        raise InputError(f"{location}: its box or its columns do not match their ITEM lines") from error
    atoms = detached(parsed)
    atoms.info.pop("energy", None)
    extra = {
        name: atoms.arrays.pop(passed[name]).ravel() for name in columns if passed.get(name, name) != name
    }
    if {"ix", "iy", "iz"} <= extra.keys() and not is_unwrapped:
        atoms.positions += np.transpose([extra["ix"], extra["iy"], extra["iz"]]) @ atoms.cell.array
        is_unwrapped = True
    atoms.info |= {"unwrapped": True} if is_unwrapped else {}
    atoms.info |= {} if "id" in columns else {"unsorted": True}
    names = np.array(labels)[extra["typelabel"] - 1] if labels else None
    velocities, masses = atoms.get_velocities(), extra.get("mass")
    if (species := _species(atoms, columns, names, masses, options, location)) is not None:
        set_species(atoms, species)
    if masses is not None:
        set_masses(atoms, masses)
    if atoms.has("momenta"):  # ASE computed them with the masses of other elements.
        atoms.set_velocities(velocities)
    return atoms


def _without_labels(columns: list[str], rows: str, location: str) -> tuple[list[str], str, list[str]]:
    """Return the columns, the rows with numbers from 1 in place of the type labels, and those labels.

    `dump_modify types labels` puts labels into the column `type`, which then counts as `typelabel`.
    """
    first = dict(zip(columns, rows.partition("\n")[0].split(), strict=False))
    if not first.get("type", "1").isdecimal():
        columns = ["typelabel" if name == "type" else name for name in columns]
    if "typelabel" not in columns or not rows:
        return columns, rows, []
    table = [row.split() for row in rows.splitlines()]
    if any(len(row) != len(columns) for row in table):
        raise InputError(f"{location}: its columns do not match their ITEM line")
    place = columns.index("typelabel")
    labels = sorted({row[place] for row in table})
    for row in table:
        row[place] = str(labels.index(row[place]) + 1)
    return columns, "".join(" ".join(row) + "\n" for row in table), labels


def _species(
    atoms: Atoms,
    columns: list[str],
    labels: np.ndarray | None,
    masses: np.ndarray | None,
    options: ReadOptions,
    location: str,
) -> np.ndarray | None:
    """Return the species from the option, the labels or the masses, or None if ASE's elements hold."""
    types = atoms.arrays["type"] if "type" in columns else np.ones(len(atoms), int)
    if options.elements and "type" in columns:
        return species_of_types(types - 1, options.elements, location)
    if "element" in columns and (atoms.numbers != 6).any():
        return None
    # Without `dump_modify element`, LAMMPS calls every atom C. So anything else that tells of them comes
    # first.
    if labels is not None and (species := species_of_names(labels.tolist(), masses)) is not None:
        return species
    if masses is not None:
        is_carbon = (
            "element" in columns and CARBON_MASSES[0] < masses.min() <= masses.max() < CARBON_MASSES[1]
        )
        return None if is_carbon else species_of_masses(masses, location)
    if labels is not None:
        raise InputError(
            f"{location}: its type labels are not all elements; dump `mass`, or `type` for --elements"
        )
    if "element" in columns and len(set(types.tolist())) > 1:
        raise InputError(
            f"{location}: calls all its types C, as LAMMPS does without `dump_modify element`; give the "
            "elements in the order of the types, as in --elements Si,O or C,C"
        )
    if "type" in columns and "element" not in columns:
        return species_of_types(types - 1, options.elements, location)
    if options.elements and "element" in columns:
        if len(options.elements.replace(",", " ").split()) > 1:
            raise InputError(f"{location}: calls every atom C, and has no column `type` for --elements")
        return species_of_types(types - 1, options.elements, location)
    return None


def _in_style(atoms: Atoms, style: Style | None, time: float | None) -> dict[str, Any]:
    """Convert the velocities, which ASE has taken for Å/ps, and return what the style adds to `info`."""
    if style is None:
        return {"velocities_assumed": "metal"} if atoms.has("momenta") else {}
    if atoms.has("momenta"):
        atoms.arrays["momenta"] *= style.velocity
    info: dict[str, Any] = {"energy_unit": style.energy_unit, "length_unit": style.length_unit}
    return info if time is None else info | {"time_fs": time * style.time_fs}
