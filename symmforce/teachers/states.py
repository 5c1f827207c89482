"""The total charge and the spin that a calculator computes, which its label must be filed with.

Calculators take them from their own arguments, from `atoms.info`, or from the sums of the initial charges and
moments. So a structure is posed in the last two ways at once, and the first is checked against it.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.data.electrons import CHARGE_KEYS, SPIN_KEYS, WHOLE, State, declared_state, implied_state
from symmforce.errors import DataWarning, InputError, SimulationError
from symmforce.teachers.query import Query, request

SAME_ENERGY = 1e-3  # Two states whose energies differ by fewer eV than this are one to the calculator.
ARGUMENTS = {
    "charge": "charge",
    "tot_charge": "charge",
    "mult": "multiplicity",
    "multiplicity": "multiplicity",
}


def own_state(calculator: Any) -> dict[str, float]:
    """Return those fields of `State` that the calculator's arguments set."""

    def flattened(arguments: Mapping) -> Iterator[tuple[str, Any]]:
        for name, value in arguments.items():
            yield from flattened(value) if isinstance(value, Mapping) else [(str(name).lower(), value)]

    arguments = getattr(calculator, "parameters", None)
    pairs = flattened(arguments) if isinstance(arguments, Mapping) else ()
    return {
        ARGUMENTS[name]: float(value)
        for name, value in pairs
        if name in ARGUMENTS and isinstance(value, Real)
    }


def agreed_state(atoms: Atoms, own: Mapping[str, float], location: str) -> dict[str, float]:
    """Return the state that the teacher's `own` arguments and the structure agree on, or a refusal."""
    declared = declared_state(atoms)
    for name, value in declared.items():
        if not np.isfinite(value):
            raise InputError(f"{location}: its {name} must be one finite number")
        if own.get(name, value) != value:
            advice = "make the two agree"
            raise InputError(
                f"{location}: has the {name} {value:g}, but the calculator is set to {own[name]:g}; {advice}"
            )
    state = implied_state(atoms) | dict(own) | declared
    return {
        name: value for name, value in state.items() if name in declared or value != getattr(State(), name)
    }


def heeded_state(
    start: Atoms, state: Mapping[str, float], own: Mapping[str, float], ask: Callable[[Query], Query]
) -> dict[str, float]:
    """Return the part of a state that the teacher computes. It must not ignore what the start declares.

    Unless its `own` arguments settle it, the teacher labels the start with and without the charge or spin.
    """
    doubted = [name for name, value in state.items() if name not in own and value != getattr(State(), name)]
    if not doubted:
        return dict(state)
    rest = {name: value for name, value in state.items() if name not in doubted}
    plain = request(in_state(start, rest), "check")
    for column in ("initial_charges", "initial_magmoms"):
        plain.arrays.pop(column, None)
    with_state = ask(request(in_state(start, state), "check"))
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            without = ask(plain)
    except SimulationError:  # An odd count of electrons may fail.
        return dict(state)
    if abs(without.energy - with_state.energy) > SAME_ENERGY:
        return dict(state)
    if declared := [name for name in doubted if name in declared_state(start)]:
        raise InputError(
            f"the calculator ignores the start's {declared[0]} of {state[declared[0]]:g}, and gives the "
            "same energy without; set it in the calculator's own arguments, or take it out of the start"
        )
    return rest


def in_state(atoms: Atoms, state: Mapping[str, float]) -> Atoms:
    """Return a copy that declares this state and no other."""
    copy = atoms.copy()
    copy.info = {
        key: value for key, value in atoms.info.items() if str(key).lower() not in CHARGE_KEYS + SPIN_KEYS
    }
    copy.info |= {name: int(value) if value == int(value) else value for name, value in state.items()}
    return copy


def posed(atoms: Atoms) -> Atoms:
    """Return a copy that shows its declared state in every way that a calculator may read."""
    copy, state = atoms.copy(), declared_state(atoms)
    if "charge" in state:
        charges = copy.get_initial_charges()
        if excess := state["charge"] - charges.sum():
            charges[copy.numbers.argmax()] += excess
            copy.set_initial_charges(charges)
        copy.info["total_charge"] = copy.info["charge"] = copy.info.get("charge", state["charge"])
    if "multiplicity" in state:
        moments = copy.get_initial_magnetic_moments()
        if moments.ndim == 1 and abs(abs(moments.sum()) + 1 - state["multiplicity"]) > WHOLE:
            moments[copy.numbers.argmax()] += state["multiplicity"] - 1 - moments.sum()
            copy.set_initial_magnetic_moments(moments)
        copy.info |= dict.fromkeys(
            ("multiplicity", "spin", "spin_multiplicity"), round(state["multiplicity"])
        )
    return copy
