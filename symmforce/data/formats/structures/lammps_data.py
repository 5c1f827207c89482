"""LAMMPS's data files. ASE parses them, but guesses their elements and their units."""

import re
from collections import defaultdict
from collections.abc import Iterator
from io import StringIO

import numpy as np
from ase import Atoms
from ase.io.lammpsdata import read_lammps_data as read_with_ase

from symmforce.data.formats.lammps_dump import STYLES
from symmforce.data.formats.species import (
    set_masses,
    set_species,
    species_of_masses,
    species_of_names,
    species_of_types,
)
from symmforce.data.formats.text import read_text
from symmforce.errors import InputError
from symmforce.options.reading import ReadOptions

TOPOLOGY = "bonds", "angles", "dihedrals", "mmcharges"  # columns that ASE adds, and that no model reads


def read_lammps_data(path: str, options: ReadOptions) -> Iterator[Atoms]:
    text = read_text(path)
    style = re.search(r"units = (\w+)", text.partition("\n")[0])  # `write_data` notes it in the title.
    if style and style[1] not in STYLES:
        raise InputError(f"{path}: is in LAMMPS's units {style[1]}; only {', '.join(STYLES)} are read")
    text = _with_numbered_types(text)
    try:
        atoms = read_with_ase(
            StringIO(text), Z_of_type=defaultdict(lambda: 1, {0: 1}), atom_style=_atom_style(text, path)
        )
    except InputError:
        raise
    except Exception as error:  # ASE's parsers fail with every kind of exception.
        raise InputError(f"{path}: is no valid LAMMPS data file; it is damaged or cut off") from error
    velocities = atoms.get_velocities()
    masses = atoms.arrays.pop("masses", None)
    set_species(atoms, _species(text, atoms.arrays["type"], masses, options, path))
    if masses is not None:
        set_masses(atoms, masses)
    if atoms.has("momenta"):
        atoms.set_velocities(velocities * (STYLES[style[1]].velocity if style else 1))
    for name in TOPOLOGY:
        atoms.arrays.pop(name, None)
    if style:
        atoms.info |= {
            "energy_unit": STYLES[style[1]].energy_unit,
            "length_unit": STYLES[style[1]].length_unit,
        }
    if abs((total := atoms.get_initial_charges().sum()) - round(total)) < 0.01 and round(total):
        atoms.info["charge"] = round(total)
    yield atoms


def _section(text: str, title: str) -> list[str]:
    found = re.search(rf"(?m)^[ \t]*{title}[ \t]*(?:#.*)?\n\s*((?:[ \t]*\d.*\n?)+)", text)
    return found[1].splitlines() if found else []


def _with_numbered_types(text: str) -> str:
    """Put the types' numbers where their labels stand, since ASE sorts the atoms and leaves their labels."""
    kinds = "Improper", "Dihedral", "Angle", "Bond", "Atom"
    rows = [row.split() for kind in kinds for row in _section(text, f"{kind} Type Labels")]
    numbers = {row[1]: row[0] for row in rows if len(row) > 1}
    if not numbers:
        return text
    title, *lines = text.splitlines()
    defines_labels = False
    for index, line in enumerate(lines):
        content, mark, remark = line.partition("#")
        words = content.split()
        if words and not any(word[0].isdecimal() for word in words):  # This is a section's heading.
            defines_labels = words[-1] == "Labels"
        elif not defines_labels:
            lines[index] = " ".join(numbers.get(word, word) for word in words) + f" {mark}{remark}"
    return "\n".join([title, *lines, ""])


def _atom_style(text: str, path: str) -> str | None:
    """With six columns and no remark, the third is a charge or a type, which a decimal point tells."""
    if named := re.search(r"(?m)^[ \t]*Atoms[ \t]*#[ \t]*(atomic|charge|full|molecular|bond|angle)\b", text):
        return named[1]
    rows = [row.partition("#")[0].split() for row in _section(text, "Atoms")]
    if not rows or len(rows[0]) not in (6, 9):
        return {5: "atomic", 8: "atomic", 7: "full", 10: "full"}.get(len(rows[0])) if rows else None
    if all(row[2].isdecimal() and int(row[2]) for row in rows):
        raise InputError(
            f"{path}: its atom style may be charge or molecular; name it, as in `Atoms # charge`"
        )
    return "charge"


def _species(
    text: str, types: np.ndarray, masses: np.ndarray | None, options: ReadOptions, path: str
) -> np.ndarray:
    """From the option, from labels or remarks that are elements, or else from the masses."""
    labels = [row.split()[:2] for row in _section(text, "Atom Type Labels")]
    remarks = [[row.split()[0], row.partition("#")[2].strip()] for row in _section(text, "Masses")]
    for named in () if options.elements else (labels, remarks):
        by_type = {int(kind): name for kind, name in named}
        species = species_of_names([by_type.get(kind, "") for kind in types.tolist()], masses)
        if species is not None:
            return species
    if options.elements or masses is None:
        return species_of_types(types - 1, options.elements, path)
    return species_of_masses(masses, path)
