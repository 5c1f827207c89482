"""Factors from the units that a user names to eV and Å."""

import re
from dataclasses import dataclass

from ase import units

from symmforce.errors import InputError
from symmforce.options import DataOptions

# Each unit's factor and spellings. Messages list the first spelling.
_Units = list[tuple[float, tuple[str, ...]]]
_ENERGY: _Units = [
    (1.0, ("eV", "electronvolt")),
    (1e-3, ("meV",)),
    (units.Hartree, ("Hartree", "Ha", "Eh", "au", "atomic")),
    (units.Rydberg, ("Ry", "Rydberg", "Ryd")),
    (units.kcal / units.mol, ("kcal/mol", "kcal", "kcal/mole", "kcal per mol", "kcal mol-1")),
    (units.kJ / units.mol, ("kJ/mol", "kJ", "kJ/mole", "kJ per mol", "kJ mol-1")),
]
_LENGTH: _Units = [
    (1.0, ("Angstrom", "Ang", "A", "Å", "Ångström", "Angstroem")),
    (units.Bohr, ("Bohr", "a0", "au", "atomic")),
    (units.nm, ("nm", "nanometer", "nanometre")),
    (units.nm / 1000, ("pm",)),
]
_PRESSURE: _Units = [
    (units.GPa, ("GPa",)),
    (1000 * units.bar, ("kbar", "kB", "kilobar")),
    (units.bar, ("bar",)),
    (1e6 * units.Pascal, ("MPa",)),
    (units.Pascal, ("Pa", "pascal")),
    (101325 * units.Pascal, ("atm",)),
    (units.Hartree / units.Bohr**3, ("Hartree/Bohr^3", "au", "atomic")),
    (1.0, ("eV/Angstrom^3",)),
]


@dataclass(frozen=True)
class Conversion:
    """Multiply by these to get eV, Å and eV/Å³. Forces take energy / length, and virials energy."""

    energy: float = 1.0
    length: float = 1.0
    stress: float = 1.0


def conversion(options: DataOptions) -> Conversion:
    energy = _factor(options.energy_unit, _ENERGY, "--energy-unit")
    length = _factor(options.length_unit, _LENGTH, "--length-unit")
    if options.stress_unit is None:
        return Conversion(energy, length, energy / length**3)
    density = re.fullmatch(r"(.+)/(.+?)(?:\^3|\*\*3|3|³)", str(options.stress_unit).strip())
    if density and (top := _find(density[1], _ENERGY)) and (bottom := _find(density[2], _LENGTH)):
        return Conversion(energy, length, top / bottom**3)
    return Conversion(energy, length, _factor(options.stress_unit, _PRESSURE, "--stress-unit"))


def _factor(name: str | None, table: _Units, option: str) -> float:
    factor = 1.0 if name is None else _find(str(name), table)
    if factor is None:
        known = ", ".join(spellings[0] for _, spellings in table)
        raise InputError(f"{option}: unknown unit {name!r}; choose from {known}")
    return factor


def _find(name: str, table: _Units) -> float | None:
    wanted = _simplified(name)
    return next((factor for factor, spellings in table if wanted in map(_simplified, spellings)), None)


def _simplified(name: str) -> str:
    return re.sub(r"[\s._/^()-]", "", name.lower()).removesuffix("s")
