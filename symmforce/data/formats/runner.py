"""A reader of `input.data`, the format of RuNNer and n2p2.

Recent versions of ASE read it too, but they accept a cut-off structure, drop comments and fix the units.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms
from ase.units import Bohr, Hartree

from symmforce.data.formats.species import parse_species, set_species
from symmforce.data.formats.text import excerpt, numbered_lines, open_text, parse_real
from symmforce.errors import InputError
from symmforce.limits import MAX_ATOMS
from symmforce.options.reading import ReadOptions

# What follows `atom x y z element`, unless the `begin` line names the columns as RuNNer 2 does.
_CLASSIC_COLUMNS = {"charge": 1, "atom_energy": 1, "forces": 3}


@dataclass
class _Structure:
    """What has been read since `begin`."""

    columns: dict[str, int]
    info: dict[str, Any]
    species: list[int] = field(default_factory=list)
    rows: list[list[float]] = field(default_factory=list)
    lattice: list[list[float]] = field(default_factory=list)


def read_runner(path: str, options: ReadOptions) -> list[Atoms]:
    """Every structure. Hartree and Bohr become eV and Å, unless `options` names that unit itself."""
    energy_factor = Hartree if options.energy_unit is None else 1.0
    length_factor = Bohr if options.length_unit is None else 1.0
    frames: list[Atoms] = []
    structure = None
    with open_text(path) as stream:
        for number, line in numbered_lines(stream, path):
            words = line.lstrip("\ufeff").split()
            if not words or words[0].startswith("#"):
                continue
            keyword = words[0].lower()
            try:
                if structure is None:
                    if keyword != "begin":
                        raise ValueError(f"expected 'begin', found {excerpt(line)}")
                    structure = _begin(words[1:])
                elif keyword == "end":
                    frames.append(_finish(structure, energy_factor, length_factor))
                    structure = None
                else:
                    _add_line(structure, keyword, words[1:])
            except ValueError as error:
                raise InputError(f"{path}, frame {len(frames) + 1}, line {number}: {error}") from None
    if structure is not None:
        raise InputError(f"{path}, frame {len(frames) + 1}: the file is cut off; the frame has no 'end'")
    return frames


def _begin(words: list[str]) -> _Structure:
    sets = [word for word in words if word.lower().startswith("set=")]  # n2p2's train or test
    info = dict(word.lower().split("=", 1) for word in sets)
    names = [word for word in words if word not in sets]
    if not names:
        return _Structure(_CLASSIC_COLUMNS, info)
    matches = [re.fullmatch(r"([\w-]+)(?:\(([1-9]\d{0,5})\))?", name) for name in names[2:]]
    columns = {match[1]: int(match[2] or 1) for match in matches if match}
    if not names[0].startswith("position") or len(columns) != len(names) - 2:
        raise ValueError("expected columns such as 'position(3) element forces(3)' after 'begin'")
    return _Structure(columns, info)


def _add_line(structure: _Structure, keyword: str, words: list[str]) -> None:
    if keyword == "atom":
        _expect(keyword, words, 4 + sum(structure.columns.values()))
        if len(structure.species) == MAX_ATOMS:
            raise ValueError(f"more atoms than the limit of {MAX_ATOMS:,}")
        structure.species.append(parse_species(words.pop(3)))
        structure.rows.append(_finite(words))
    elif keyword == "lattice":
        _expect(keyword, words, 3)
        structure.lattice.append(_finite(words))
    elif keyword in ("energy", "charge"):
        _expect(keyword, words, 1)
        if keyword in structure.info:
            raise ValueError(f"a second '{keyword}' line in one frame")
        (structure.info[keyword],) = _finite(words)
    elif keyword in ("comment", "c"):
        structure.info["comment"] = " ".join([*structure.info.get("comment", "").split(), *words])
    elif keyword == "begin":
        raise ValueError("'begin' before the 'end' of this frame")
    else:
        raise ValueError(f"{excerpt(keyword)} is none of atom, lattice, energy, charge, comment and end")


def _expect(keyword: str, words: list[str], count: int) -> None:
    if len(words) != count:
        raise ValueError(f"{len(words)} values after '{keyword}', where {count} should stand")


def _finite(words: list[str]) -> list[float]:
    values = [parse_real(word) for word in words]
    if not all(map(math.isfinite, values)):
        raise ValueError(f"not every number is finite in {excerpt(' '.join(words), 120)}")
    return values


def _finish(structure: _Structure, energy_factor: float, length_factor: float) -> Atoms:
    if len(structure.lattice) not in (0, 3):
        raise ValueError(f"{len(structure.lattice)} 'lattice' lines, where 3 or none should stand")
    if not structure.rows:
        raise ValueError("the frame has no 'atom' line")
    table = np.array(structure.rows)
    atoms = Atoms(positions=table[:, :3] * length_factor, info=structure.info)
    set_species(atoms, structure.species)
    if structure.lattice:
        atoms.set_cell(np.array(structure.lattice) * length_factor)
        atoms.pbc = True
    if "energy" in atoms.info:
        atoms.info["energy"] *= energy_factor
    if "charge" in atoms.info:
        atoms.info["total_charge"] = atoms.info.pop("charge")
    force_factor = energy_factor / length_factor
    factors = {"force": force_factor, "forces": force_factor, "atom_energy": energy_factor}
    start = 3
    for name, width in structure.columns.items():
        values = table[:, start] if width == 1 else table[:, start : start + width]
        atoms.arrays.setdefault(name, values * factors.get(name, 1.0))
        start += width
    return atoms
