"""Factors from the units that a user or a file names to eV and Å."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ase import units

from symmforce.errors import InputError
from symmforce.labels import LABELS
from symmforce.options.reading import ReadOptions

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
_FORCE: _Units = [(units.Hartree / units.Bohr, ("au", "atomic"))]
_DIPOLE: _Units = [
    (1.0, ("e·Å", "eA", "e*Å", "e*A", "eÅ", "eAng", "e*Ang", "e*Angstrom", "e Angstrom", "e·Angstrom")),
    (units.Debye, ("Debye", "D")),
    (units.Bohr, ("au", "atomic", "e Bohr", "e*Bohr", "e·Bohr", "ea0")),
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
    # A file's own by key or quantity, or a dipole's.
    declared: Mapping[str, float] = field(default_factory=dict)

    def factor(self, key: str, form: str) -> float:
        """The factor for the field `key`, which holds the quantity `form`."""
        for name in (key.lower(), form):
            if name in self.declared:
                return self.declared[name]
        if form == "stress":
            return self.stress
        if form == "virial":
            return self.energy
        return self.energy ** LABELS[form].energy_power / self.length ** -LABELS[form].length_power


def conversion(options: ReadOptions) -> Conversion:
    energy = _named(options.energy_unit, "energy", _ENERGY)
    length = _named(options.length_unit, "length", _LENGTH)
    stress = (
        energy / length**3
        if options.stress_unit is None
        else _named(options.stress_unit, "stress", _PRESSURE)
    )
    dipole_unit = getattr(options, "dipole_unit", None)
    return Conversion(
        energy, length, stress, {"dipole": _named(dipole_unit, "dipole", _DIPOLE)} if dipole_unit else {}
    )


def find_unit(name: str, quantity: str) -> float | None:
    """The factor of a unit of length, or of a label's quantity, or None if it is no such unit."""
    if quantity == "length":
        return _find(name, _LENGTH)
    if quantity in ("energy", "virial"):
        return _find(name, _ENERGY)
    if quantity == "forces":
        return _ratio(name, "", 1) or _find(name, _FORCE)
    if quantity == "stress":
        return _ratio(name, r"(?:\^3|\*\*3|3|³)", 3) or _find(name, _PRESSURE)
    return _find(name, _DIPOLE) if quantity == "dipole" else None


def printed_unit(name: str, quantity: str) -> float:
    """The factor of a unit that a program prints. The caller adds the place to the ValueError."""
    factor = find_unit(name, quantity)
    if factor is None:
        raise ValueError(f"{name!r} is not a known unit of {quantity}")
    return factor


def _ratio(name: str, exponent: str, power: int) -> float | None:
    """The factor of an energy over a power of a length."""
    match = re.fullmatch(rf"(.+)/(.+?){exponent}", name.strip())
    if match and (energy := _find(match[1], _ENERGY)) and (length := _find(match[2], _LENGTH)):
        return energy / length**power
    return None


def _named(name: str | None, quantity: str, table: _Units) -> float:
    factor = 1.0 if name is None else find_unit(str(name), quantity)
    if factor is None:
        known = ", ".join(spellings[0] for _, spellings in table)
        raise InputError(f"--{quantity}-unit: unknown unit {name!r}; choose from {known}")
    return factor


def _find(name: str, table: _Units) -> float | None:
    wanted = _simplified(name)
    return next((factor for factor, spellings in table if wanted in map(_simplified, spellings)), None)


def _simplified(name: str) -> str:
    return re.sub(r"[\s._/^()-]", "", name.lower()).removesuffix("s")
