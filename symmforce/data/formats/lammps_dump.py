"""LAMMPS's text dumps. ASE parses them, but invents an energy of zero and takes types for atomic numbers."""

import io
import re
from collections.abc import Iterator

import ase.io
from ase import Atoms

from symmforce.data.formats.ase_io import detached
from symmforce.data.formats.species import set_species, species_of_types
from symmforce.data.formats.text import numbered_lines, open_text
from symmforce.errors import InputError
from symmforce.options import ReadOptions

# The units of energy and length in the styles that `dump_modify units yes` may declare.
_STYLES = {"metal": ("eV", "Angstrom"), "real": ("kcal/mol", "Angstrom"), "electron": ("Hartree", "Bohr")}


def read_lammps_dump(path: str, options: ReadOptions) -> list[Atoms]:
    frames: list[Atoms] = []
    units: dict[str, str] = {}
    for text in _blocks(path):
        if style := re.search(r"ITEM: UNITS\s+(\S+)", text):
            if style[1] not in _STYLES:
                raise InputError(
                    f"{path}: is in LAMMPS's units {style[1]}; only {', '.join(_STYLES)} are read"
                )
            units = dict(zip(("energy_unit", "length_unit"), _STYLES[style[1]], strict=True))
        if "ITEM: TIMESTEP" in text:
            frames.append(_frame(text, options, f"{path}, frame {len(frames) + 1}"))
            frames[-1].info.update(units)
    return frames


def _blocks(path: str) -> Iterator[str]:
    """The text of each frame, and of whatever stands between the frames."""
    lines: list[str] = []
    with open_text(path) as stream:
        for _, line in numbered_lines(stream, path):
            if line.startswith(("ITEM: TIME", "ITEM: UNITS")):
                yield "".join(lines)
                lines = []
            if line.strip():
                lines.append(line)
    yield "".join(lines)


def _frame(text: str, options: ReadOptions, location: str) -> Atoms:
    count = re.search(r"ITEM: NUMBER OF ATOMS\s+(\d+)", text)
    heading, *rows = text.partition("ITEM: ATOMS")[2].splitlines() or [""]
    if not count or len(rows) != int(count[1]) or not text.endswith("\n"):
        raise InputError(f"{location}: is cut off, or does not have the NUMBER OF ATOMS that it declares")
    try:
        (parsed,) = ase.io.iread(io.StringIO(text), ":", "lammps-dump-text", parallel=False)
    except Exception as error:  # ASE's parsers fail with every kind of exception.
        raise InputError(f"{location}: its box or its columns do not match their ITEM lines") from error
    atoms = detached(parsed)
    atoms.info.pop("energy", None)
    if not {"element", "mass"}.intersection(heading.split()):
        velocities = atoms.get_velocities()
        set_species(atoms, species_of_types(atoms.numbers - 1, options.elements, location))
        if atoms.has("momenta"):  # ASE computed them with the masses of the wrong elements.
            atoms.set_velocities(velocities)
    return atoms
