"""The total charge and the spin that a structure declares."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import ground_state_magnetic_moments

from symmforce.errors import InputError

CHARGE_KEYS = "charge", "total_charge"
SPIN_KEYS = "multiplicity", "spin_multiplicity", "spin", "total_spin"  # Each is read as 2S + 1.
WHOLE = 0.02  # A sum of initial charges or moments this near a whole number states one.
TRIPLETS = "O2", "S2", "OS", "B2", "Si2", "HN", "CH2"  # These common molecules have two unpaired electrons.
_KEYS = frozenset(CHARGE_KEYS + SPIN_KEYS)
_AGREEMENT = 1e-3  # Two keys for one quantity may differ by this much.


class State(NamedTuple):
    """A value is NaN if the structure garbles it, or declares two different ones."""

    charge: float = 0.0  # e
    multiplicity: float = 1.0

    def rounded(self) -> "State":
        """Return the state as a model remembers it. Files often have a charge such as 0.99999."""
        return State(round(self.charge, 2) + 0.0, round(self.multiplicity, 2) + 0.0)


def declared_state(atoms: Atoms) -> dict[str, float]:
    """Return the fields of `State` that the structure declares, under keys in any case of letters."""
    declared: dict[str, float] = {}
    for key, value in atoms.info.items():
        if (name := str(key).lower()) in _KEYS:
            number = _as_number(value)
            first = declared.setdefault(field := "charge" if name in CHARGE_KEYS else "multiplicity", number)
            if not abs(first - number) <= _AGREEMENT:
                declared[field] = math.nan
    if len(atoms) == 1:  # An isolated atom's spin is that of its element.
        declared.pop("multiplicity", None)
    return declared


def state_of(atoms: Atoms) -> State:
    """A structure that declares nothing is a neutral singlet."""
    return State(**declared_state(atoms))


def implied_state(atoms: Atoms) -> dict[str, float]:
    """What the initial charges and moments add up to. A crystal's moments are only a guess to start from."""
    implied = {}
    charge = atoms.get_initial_charges().sum()
    unpaired = abs(atoms.get_initial_magnetic_moments().sum())
    if round(charge) and abs(charge - round(charge)) < WHOLE:
        implied["charge"] = float(round(charge))
    if round(unpaired) and abs(unpaired - round(unpaired)) < WHOLE and not atoms.pbc.any() and len(atoms) > 1:
        implied["multiplicity"] = 1.0 + round(unpaired)
    return implied


def likely_state(atoms: Atoms) -> State:
    """Return a molecule's or a lone atom's state as it is declared or implied, or else its likeliest one."""
    known = implied_state(atoms) | declared_state(atoms)
    charge = known.get("charge", 0.0)
    unpaired = (atoms.numbers.sum() - round(charge)) % 2
    if "multiplicity" not in declared_state(atoms) and (known.get("multiplicity", 0) + unpaired) % 2 == 0:
        # Moments that the electrons cannot have are only a guess to start from.
        known.pop("multiplicity", None)
    if len(atoms) == 1:  # An ion has the spin of the element with as many electrons.
        unpaired = np.nan_to_num(ground_state_magnetic_moments[max(0, atoms.numbers[0] - round(charge))])
        unpaired = round(abs(atoms.get_initial_magnetic_moments()).sum()) or unpaired
    elif not charge and atoms.get_chemical_formula() in TRIPLETS:
        unpaired = 2
    return State(charge, known.get("multiplicity", 1.0 + float(unpaired))).rounded()


def check_electrostatics(atoms: Atoms, location: str) -> None:
    """Refuse a structure that a model with charges cannot take."""
    for name, value in declared_state(atoms).items():
        if not math.isfinite(value):
            keys = CHARGE_KEYS if name == "charge" else SPIN_KEYS
            given = ", ".join(f"{key}={atoms.info[key]}" for key in atoms.info if str(key).lower() in keys)
            raise InputError(f"{location}: its {name} must be one finite number, but it has {given[:200]}")
    if np.count_nonzero(atoms.pbc) == 1:
        raise InputError(
            f"{location}: is periodic along one direction only, which a model with charges cannot sum over; "
            "give it vacuum, and make it periodic along the others too"
        )


def _as_number(value: object) -> float:
    with suppress(TypeError, ValueError):
        return float(np.asarray(value, float).item())
    return math.nan
