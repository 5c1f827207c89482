"""Gaussian's input. ASE's reader drops its charge, spin and units, and refuses frozen atoms."""

import re
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.io.zmatrix import parse_zmatrix
from ase.units import Bohr

from symmforce.data.formats.species import set_species, species_of_label
from symmforce.data.formats.text import parse_real, read_text
from symmforce.errors import InputError


def read_gaussian_input(path: str) -> Iterator[Atoms]:
    """One frame for each job that has a structure of its own."""
    text = re.sub(r"(?m)^[ \t]*(!.*|%.*)\n|!.*", "", read_text(path))
    for job in re.split(r"(?i)--link1--", text):
        route, *sections = (part.strip() for part in re.split(r"\n[ \t]*\n", job.strip()))
        if re.search(r"(?i)geom\w*\W+(all)?check", route):
            continue
        try:
            yield _structure(route, sections[1], sections[2:])
        except (ValueError, IndexError, KeyError, RuntimeError) as error:
            cause = error if isinstance(error, ValueError) else "it lacks its title, its charge or its atoms"
            raise InputError(f"{path}: is no valid input of Gaussian: {cause}") from error


class _Row(NamedTuple):
    """A line of the molecule's specification, such as `C(Iso=13) -1 0.0 0.0 1.2`."""

    label: str
    isotope: str | None
    words: list[str]

    @classmethod
    def of(cls, line: str) -> "_Row":
        isotope = re.search(r"(?i)\(.*iso\s*=\s*([\d.]+)", line)
        label, *words = re.sub(r"\(.*?\)|,", " ", line).split()
        if re.search(r"(?i)(^|-)bq", label):
            raise ValueError("it has ghost atoms")
        return cls(label, isotope[1] if isotope else None, words)

    @property
    def freeze_code(self) -> list[str]:
        return self.words[:1] if len(self.words) > 3 and self.words[0] in ("0", "-1") else []

    @property
    def coordinates(self) -> list[float]:
        x, y, z = map(parse_real, self.words[len(self.freeze_code) :][:3])
        return [x, y, z]


def _structure(route: str, specification: str, later_sections: list[str]) -> Atoms:
    geometry, *variables = re.split(r"(?im)^\s*(?:variables|constants):?\s*$", specification)
    state, *lines = geometry.strip().splitlines()
    charge, multiplicity, *_ = map(int, state.replace(",", " ").split())
    vectors = [row.coordinates for row in map(_Row.of, lines) if row.label.lower() == "tv"]
    rows = [row for row in map(_Row.of, lines) if row.label.lower() != "tv"]
    is_cartesian = len(rows[0].words) >= 3
    positions = (
        [row.coordinates for row in rows] if is_cartesian else _z_matrix(rows, [*variables, *later_sections])
    )
    is_real = [not re.fullmatch(r"(?i)x\d*", row.label) for row in rows]
    rows = list(compress(rows, is_real))

    scale = Bohr if re.search(r"(?i)units?\s*[=(]\S*\b(au|bohr)", route) else 1.0
    atoms = Atoms(
        positions=scale * np.array(positions)[is_real], info={"charge": charge, "multiplicity": multiplicity}
    )
    set_species(
        atoms, [int(row.label) if row.label.isdecimal() else species_of_label(row.label) for row in rows]
    )
    for axis, vector in enumerate(vectors):
        atoms.cell[axis], atoms.pbc[axis] = scale * np.array(vector), True
    if any(row.isotope for row in rows):
        atoms.set_masses(
            [_mass(row.isotope, number) for row, number in zip(rows, atoms.numbers, strict=True)]
        )
    if is_cartesian and any(is_frozen := [row.freeze_code == ["-1"] for row in rows]):
        atoms.arrays["move_mask"] = ~np.array(is_frozen)
    if re.search(r"(?i)modred", route) and any(re.search(r"(?im)\sF\s*$", part) for part in later_sections):
        atoms.info["other_constraints"] = "ModRedundant"
    return atoms


def _z_matrix(rows: list[_Row], sections: list[str]) -> np.ndarray:
    """ASE finds the positions, once atoms are referred to by number and the variables are filled in."""
    values = dict(re.findall(r"(?m)^\s*([A-Za-z]\w*)\s*[=\s]\s*([-+.\d]+)", "\n".join(sections)))
    values |= {f"-{name}": str(-float(value)) for name, value in values.items()}
    numbers = {row.label: str(number) for number, row in enumerate(rows, 1)}
    lines = [
        ["H", *((values if k % 2 else numbers).get(word, word) for k, word in enumerate(row.words[:6]))]
        for row in rows
    ]
    return parse_zmatrix([" ".join(line) for line in lines]).positions


def _mass(isotope: str | None, number: int) -> float | None:
    """A whole number is a mass number. ASE takes None for the element's own mass."""
    if isotope is None or not isotope.isdecimal():
        return None if isotope is None else float(isotope)
    from rdkit.Chem import GetPeriodicTable  # It is slow to import.

    return GetPeriodicTable().GetMassForIsotope(int(number), int(isotope)) or float(isotope)
