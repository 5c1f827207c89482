"""POSCAR and CONTCAR. ASE parses them, once their elements are named and their flags spelled its way."""

import re
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.io.vasp import read_vasp

from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.species import (
    NUMBERS,
    element_of_label,
    parse_species,
    set_species,
    species_of_types,
)
from symmforce.data.formats.text import read_text
from symmforce.errors import InputError
from symmforce.options.reading import ReadOptions

ELEMENTS_LINE = 5  # counted from 0. VASP 4 has the counts there.


def read_poscar(path: str, options: ReadOptions) -> Iterator[Atoms]:
    lines = [
        re.sub(r"[!#].*", "", line) if number else line
        for number, line in enumerate(read_text(path).splitlines())
    ]
    try:
        if lines[ELEMENTS_LINE].split()[0].isdecimal():
            species = _unnamed_species(path, lines[0], len(lines[ELEMENTS_LINE].split()), options)
            lines.insert(ELEMENTS_LINE, "")
        else:
            labels = lines[ELEMENTS_LINE].split()
            species = [
                parse_species(label) if label in ("D", "T") else element_of_label(label) for label in labels
            ]
        lines[ELEMENTS_LINE] = " ".join(chemical_symbols[number] for number in NUMBERS[species])
        counts = [int(word) for word in lines[ELEMENTS_LINE + 1].split()]
        first = ELEMENTS_LINE + 4
        if lines[ELEMENTS_LINE + 2].strip()[:1] in ("s", "S"):
            for number in range(first, min(first + sum(counts), len(lines))):
                lines[number] = _with_plain_flags(lines[number], f"{path}, line {number + 1}")
        atoms = detached(read_vasp(StringIO("\n".join(lines) + "\n")))
    except InputError:
        raise
    except Exception as error:  # ASE's parsers fail with every kind of exception.
        raise InputError(
            f"{path}: is no valid POSCAR; it is damaged, cut off or in another format"
        ) from error
    velocities = atoms.get_velocities()
    set_species(atoms, np.repeat(species, counts))
    if atoms.has("momenta"):
        atoms.set_velocities(velocities)
    yield atoms


def _unnamed_species(path: str, title: str, kinds: int, options: ReadOptions) -> list[int]:
    """From the option, from the POTCAR beside the file, or from a title that is just the elements."""
    labels = title.split()
    if (potcar := Path(path).with_name("POTCAR")).is_file():
        labels = [
            re.sub(r"[_\d.].*", "", label)
            for label in re.findall(r"TITEL *= *\S+ +(\S+)", read_text(str(potcar)))
        ]
    if not options.elements and len(labels) == kinds:
        with suppress(ValueError):
            return [parse_species(label) for label in labels]
    return species_of_types(np.arange(kinds), options.elements, path).tolist()


def _with_plain_flags(line: str, location: str) -> str:
    """Fortran reads t, .true. and .T. alike."""
    words = line.split()
    flags = [word.lstrip(".")[:1].upper() for word in words[3:6]]
    if len(flags) < 3 or not set(flags) <= {"T", "F"}:
        raise InputError(f"{location}: selective dynamics needs three flags of T or F after the coordinates")
    return " ".join([*words[:3], *flags])
