"""The units that a frame declares, in fields such as `energy_unit=Ha` or `units="kcal/mol Angstrom"`."""

import re
from dataclasses import dataclass, field
from typing import Any

from ase import Atoms

from symmforce.data.formats.text import excerpt
from symmforce.data.keys import Certainty, meaning_of
from symmforce.data.labelling.candidates import as_numbers
from symmforce.data.units import Conversion, conversion, find_unit
from symmforce.options.reading import ReadOptions

_DECLARATION = re.compile(r"(?:(.+?)[-_ ]?)?units?|units?[-_ ](.+)", re.IGNORECASE)
_LENGTHS = {"length", "lengths", "distance", "pos", "position", "positions", "coords", "coordinates"}
_GENERAL_NAMES = {"force": "forces", "virials": "virial", "dipoles": "dipole"}
_GENERAL_NAMES |= dict.fromkeys(_LENGTHS, "length")
_SYSTEMS = {
    "metal": "eV Angstrom",
    "real": "kcal/mol Angstrom",
    **dict.fromkeys(("atomic", "au", "a.u.", "atomic units", "atomic_units"), "Hartree Bohr"),
}


@dataclass
class Declarations:
    """The factors to eV and Å, by "length", by the name of a quantity, or by one key in lower case."""

    factors: dict[str, float] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)  # declarations whose unit we do not know

    def over(self, units: Conversion, options: ReadOptions) -> Conversion:
        """The conversion in which the options decide only what is not declared."""
        if not self.factors:
            return units
        energy = self.factors.get("energy", units.energy)
        length = self.factors.get("length", units.length)
        stress = energy / length**3 if options.stress_unit is None else units.stress
        return Conversion(
            energy, length, self.factors.get("stress", stress), {**units.declared, **self.factors}
        )


def take_declarations(info: dict[str, Any]) -> Declarations:
    """Remove the declarations from `info`, since they would be untrue of the converted frame."""
    found = Declarations()
    for key in [key for key in info if "unit" in str(key).lower()]:
        match = _DECLARATION.fullmatch(key)
        if match is None:
            continue
        subject = match[1] or match[2]
        pairs = {subject: info[key]} if subject else _pairs_in(info[key])
        factors = {}
        for name, unit in pairs.items():
            if quantity := _quantity_of(str(name)):
                factors[_GENERAL_NAMES.get(name.lower(), name.lower())] = find_unit(str(unit), quantity)
        if not pairs or None in factors.values():
            found.unknown.append(excerpt(f"{key}={info[key]}"))
        elif factors:
            del info[key]
        found.factors |= {name: factor for name, factor in factors.items() if factor is not None}
    return found


def scale_lengths(atoms: Atoms, units: Conversion) -> None:
    if units.length != 1:
        atoms.positions *= units.length
        atoms.cell.array *= units.length


def convert_in_place(atoms: Atoms, options: ReadOptions) -> None:
    """Bring a structure to eV and Å, with every field that may be a label, and choose none of those."""
    units = take_declarations(atoms.info).over(conversion(options), options)
    scale_lengths(atoms, units)
    for fields in (atoms.info, atoms.arrays):
        for key, value in fields.items():
            meaning = meaning_of(str(key))
            if meaning is None or meaning.certainty is Certainty.RELATED:
                continue
            factor = units.factor(key, meaning.form)
            if factor != 1 and (numbers := as_numbers(value)) is not None:
                fields[key] = numbers * factor


def _quantity_of(name: str) -> str | None:
    if name.lower() in _LENGTHS:
        return "length"
    meaning = meaning_of(name)
    # Those have no unit to convert.
    return meaning.form if meaning and meaning.form != "born_charges" else None


def _pairs_in(value: Any) -> dict[str, str]:
    """The unit of each quantity, from a table, from `energy:Ha length:Bohr`, or from a list of units."""
    if isinstance(value, dict):
        return value
    text = _SYSTEMS.get(str(value).lower(), str(value))
    if pairs := re.findall(r"""(\w+)["']?\s*[:=]\s*["']?([^\s,;"'{}]+)""", text):
        return dict(pairs)
    units = {}
    for word in re.findall(r"[^\s,;]+", text):
        kinds = [kind for kind in ("energy", "length", "forces", "stress") if find_unit(word, kind)]
        if not kinds:
            return {}
        units[kinds[0]] = word
    return units
