"""The charge of each species: from the user, from its element, or from the neutrality of the whole."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from ase import Atoms
from ase.formula import Formula

from symmforce.data.bonds import NOBLE_GASES, NON_METALS, is_metal
from symmforce.data.electronegativity import ELECTRONEGATIVITIES
from symmforce.data.electrons import state_of
from symmforce.errors import InputError
from symmforce.workflows.analyze.molecules import Species

CATIONS = dict.fromkeys(("Li", "Na", "K", "Rb", "Cs", "Ag"), 1.0)
CATIONS |= dict.fromkeys(("Mg", "Ca", "Sr", "Ba", "Zn"), 2.0)
ANIONS = dict.fromkeys(("F", "Cl", "Br", "I"), -1.0) | dict.fromkeys(("O", "S", "Se", "Te"), -2.0)
MOST_UNKNOWNS = 5  # Neutrality decides the charges of no more species than this.


def given_charges(text: str | None, atoms: Atoms) -> dict[str, float] | None:
    """Return those that `--ions` names, by the formula of each element or molecule in Hill's order."""
    if text is None:
        return None
    try:
        pairs = [(Formula(name.strip(), strict=True), float(value)) for name, value in _pairs_in(text)]
    except ValueError:
        pairs = []
    is_sound = [
        len(name) and set(atoms.symbols) >= set(name) and np.isfinite(charge) for name, charge in pairs
    ]
    if not pairs or not all(is_sound):
        example = "as in Li=1,Cl=-1 or Li=1,BF4=-1"
        raise InputError(
            f"ions must give charges to elements or molecules of the run, {example}, not {text!r}"
        )
    return {name.format("hill"): charge for name, charge in pairs}


def _pairs_in(text: str) -> list[list[str]]:
    return [pair.split("=") for pair in text.split(",")]


def charges_of(
    species: Sequence[Species], atoms: Atoms, given: Mapping[str, float] | None
) -> list[float | None]:
    """Return each one's charge, or None where it is in doubt."""
    symbols = set(atoms.symbols)
    has_cations = is_metal(atoms).any() or {"Si", "Ge", "B"} & symbols
    is_hydride = "H" in symbols and symbols & (CATIONS.keys() - {"Ag", "Zn"})
    is_salt = bool((has_cations and symbols & {*ANIONS, "N"}) or is_hydride)
    usual = CATIONS | ANIONS | dict.fromkeys(NOBLE_GASES, 0.0)
    if symbols & {*ANIONS, "N"}:
        usual["H"] = 1.0
    units = [atoms[each.atoms[0]] for each in species]
    charges: list[float | None] = []
    for each, unit in zip(species, units, strict=True):
        if given is None:
            charges.append(None if each.is_molecule else usual.get(each.name) if is_salt else 0.0)
        elif (name := unit.get_chemical_formula()) in given:
            charges.append(given[name])
        elif given.keys() >= set(unit.symbols):
            charges.append(sum(given[symbol] for symbol in unit.symbols))
        else:
            charges.append(None if each.is_molecule else 0.0)
    if sum(len(each.atoms.ravel()) for each in species) < len(atoms):  # The fixed atoms may have any charge.
        return charges
    return _neutralised(charges, [len(each.atoms) for each in species], units, state_of(atoms).charge)


def _neutralised(
    charges: list[float | None], counts: list[int], units: list[Atoms], total: float
) -> list[float | None]:
    """Fill in those on which all ways agree that add up to the total. Low charges are tried first."""
    unknown = [index for index, charge in enumerate(charges) if charge is None]
    lacking = total - sum(count * (charge or 0) for count, charge in zip(counts, charges, strict=True))
    if not 0 < len(unknown) <= MOST_UNKNOWNS:
        return charges
    for highest in (1, 4):
        ways = np.array(list(product(*(_possible_charges(units[index], highest) for index in unknown))))
        ways = ways[abs(ways @ np.take(counts, unknown) - lacking) < 0.5]
        # Of two molecular ions, the anion holds its electrons best.
        if len(ways) == 2 and not ways.sum(0).any():
            pull = [ELECTRONEGATIVITIES[units[index].numbers].mean() for index in unknown]
            ways = ways[[np.argmin(ways @ pull)]]
        if len(ways):
            agreed = {
                index: float(own[0]) for index, own in zip(unknown, ways.T, strict=True) if not np.ptp(own)
            }
            return [agreed.get(index, charge) for index, charge in enumerate(charges)]
    return charges


def _possible_charges(unit: Atoms, highest: int) -> list[int]:
    """A molecule has an even number of electrons, and a metal's ion is positive."""
    if len(unit) > 1:
        return [charge for charge in range(-highest, highest + 1) if (unit.numbers.sum() - charge) % 2 == 0]
    return list(range(-4 if unit.symbols[0] in NON_METALS else 1, 7))
