"""The names that files give to atoms."""

import re
from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, chemical_symbols

from symmforce.data.formats.text import excerpt
from symmforce.errors import InputError

# A species is an index into these tables, which list the elements and then the isotopes of hydrogen.
_ISOTOPES = {"D": 2.01410178, "T": 3.01604928}  # masses in u
_SYMBOLS = [*chemical_symbols, *_ISOTOPES]
NUMBERS = np.array([*range(len(chemical_symbols)), *[1] * len(_ISOTOPES)])
_MASSES = np.array([*atomic_masses, *_ISOTOPES.values()])
_MASS_TOLERANCE = 0.06  # u
_SPECIES = {symbol.lower(): index for index, symbol in enumerate(_SYMBOLS) if index > 0}


def parse_species(symbol: str) -> int:
    """The species of a symbol in any case."""
    try:
        return _SPECIES[symbol.lower()]
    except KeyError:
        raise ValueError(f"{excerpt(symbol)} is not the symbol of an element") from None


def element_of_label(label: str) -> int:
    return int(NUMBERS[species_of_label(label)])


def species_of_label(label: str) -> int:
    """The species that a label such as `Fe1`, `Fe_pv`, `H.75`, `O2-` or `Ow` starts with."""
    for start in re.findall(r"^[A-Za-z]{2}", label) + re.findall(r"^[A-Za-z]", label):
        if start.lower() in _SPECIES:
            return _SPECIES[start.lower()]
    raise ValueError(f"{excerpt(label)} does not start with the symbol of an element")


def set_species(atoms: Atoms, species: Sequence[int] | np.ndarray) -> None:
    """Set the atomic numbers, and the masses if there is an isotope and the file gives none."""
    atoms.arrays["numbers"] = NUMBERS[species]
    if np.max(species, initial=0) >= len(chemical_symbols):
        atoms.arrays.setdefault("masses", _MASSES[species])


def masses_with_isotopes(atoms: Atoms, isotopes: str | None) -> np.ndarray:
    """Return the atoms' masses, with those that a text such as `H=2,C0=13` names by element or by index."""
    masses = atoms.get_masses()
    for entry in isotopes.split(",") if isotopes else ():
        from rdkit.Chem import GetPeriodicTable  # It is slow to import.

        found = re.fullmatch(r"\s*([A-Z][a-z]?)(\d{0,9})\s*=\s*(\d{1,3})\s*", entry)
        if not found:
            raise InputError(
                f"isotope must give mass numbers, as in H=2 or C0=13, not {excerpt(isotopes or '')}"
            )
        symbol, index, mass_number = found.groups()
        is_named = atoms.symbols == symbol
        if index:
            is_named &= np.arange(len(atoms)) == int(index)
        if not is_named.any():
            raise InputError(
                f"isotope names {symbol}{index}, but there is no such atom; indices count from 0"
            )
        masses[is_named] = GetPeriodicTable().GetMassForIsotope(symbol, int(mass_number))
        if not masses.all():
            raise InputError(
                f"isotope gives {symbol} the mass number {mass_number}, and no such nucleus is known"
            )
    return masses


def species_of_types(types: np.ndarray, elements: str | Sequence[str] | None, location: str) -> np.ndarray:
    """The species of numbered types, counted from 0, as `--elements` names them."""
    if not elements:
        raise InputError(
            f"{location}: numbers its types of atom, and names no elements; "
            "give them in the order of the types, as in --elements Si,O"
        )
    symbols = elements.replace(",", " ").split() if isinstance(elements, str) else elements
    try:
        species = np.array([parse_species(str(symbol)) for symbol in symbols])
    except ValueError as error:
        raise InputError(f"--elements: {error}") from None
    if types.min(initial=0) < 0:
        raise InputError(f"{location}: has an atom whose type is below the first one")
    if types.max(initial=0) >= len(species):
        raise InputError(f"{location}: has {types.max() + 1} types, but --elements names {len(species)}")
    return species[types]


def species_of_masses(masses: np.ndarray, location: str) -> np.ndarray:
    """The species with these masses in u. A mass that is not plainly one element's is refused."""
    distinct, kind = np.unique(masses, return_inverse=True)
    gaps = abs(distinct[:, None] - _MASSES)
    gaps[:, 0] = np.inf
    nearest, second = np.sort(gaps)[:, :2].T
    if len(unclear := distinct[(nearest > _MASS_TOLERANCE) | (second < 2 * nearest)]):
        raise InputError(
            f"{location}: names no elements, and the mass {unclear[0]:g} is not that of one element; "
            "give them in the order of the types, as in --elements Si,O"
        )
    return gaps.argmin(1)[kind]


def species_of_names(names: Sequence[str], masses: np.ndarray | None) -> np.ndarray | None:
    """Return the species of each atom's name, unless a name is no symbol or its atom's mass belies it.

    A force field may call a carbon CA, and a hydrogen HO.
    """
    distinct, kind = np.unique(np.char.lower(np.asarray(names, str)), return_inverse=True)
    if not all(name in _SPECIES for name in distinct):
        return None
    species = np.array([_SPECIES[name] for name in distinct], int)[kind]
    return species if masses is None or (abs(_MASSES[species] - masses) < 3).all() else None


def set_masses(atoms: Atoms, masses: np.ndarray) -> None:
    """Keep a file's masses, unless they are only the elements' own, rounded."""
    atoms.arrays.pop("masses", None)
    if not np.allclose(masses, atoms.get_masses(), rtol=5e-4, atol=0):
        atoms.arrays["masses"] = np.array(masses, float)


def species_of_numbers(
    numbers: np.ndarray, elements: str | None, are_types: bool, location: str
) -> np.ndarray:
    """Where symbols should stand, numbers are atomic numbers, unless they may count types from 1."""
    if elements or are_types or len(np.unique(numbers)) == numbers.max():
        return species_of_types(numbers - 1, elements, location)
    if numbers.max() >= len(chemical_symbols):
        raise InputError(f"{location}: {numbers.max()} is not the atomic number of an element")
    return numbers
