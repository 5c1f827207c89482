"""The total charge and the spin that a structure declares."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.errors import InputError

CHARGE_KEYS = "charge", "total_charge"
SPIN_KEYS = "multiplicity", "spin_multiplicity", "spin", "total_spin"  # Each is read as 2S + 1.
_KEYS = frozenset(CHARGE_KEYS + SPIN_KEYS)
_AGREEMENT = 1e-3  # Two keys for one quantity may differ by this much.


class State(NamedTuple):
    """A value is NaN if the structure garbles it, or declares two different ones."""

    charge: float = 0.0  # e
    multiplicity: float = 1.0

    def rounded(self) -> "State":
        """As a model remembers it. Files often have a charge such as 0.99999."""
        return State(round(self.charge, 2) + 0.0, round(self.multiplicity, 2) + 0.0)


def declared_state(atoms: Atoms) -> dict[str, float]:
    """Those fields of `State` that the structure declares, under keys in any case of letters."""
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
