"""Telling the user of a total charge or a spin that a model was not trained on."""

import warnings
from collections.abc import Mapping
from typing import Any

from ase import Atoms

from symmforce.data.electrons import State, declared_state
from symmforce.errors import DataWarning

MAX_LISTED = 8  # states in a message


class StateWatch:
    """It warns once of each state that is not among the `states` in a model's metadata."""

    def __init__(self, metadata: Mapping[str, Any], has_charges: bool) -> None:
        self._trained = [State(*state) for state in metadata.get("states", [])]
        self._has_charges = has_charges
        self._reported: set[str] = set()

    def check(self, atoms: Atoms, location: str = "the structure") -> None:
        if not self._trained:
            return
        declared = declared_state(atoms)
        # To a model with charges, a structure that declares nothing is a neutral singlet.
        names = State._fields if self._has_charges else tuple(declared)
        if len(atoms) == 1:
            names = ("charge",) if declared.get("charge") else ()
        if not names:
            return
        found = _described(State(**declared).rounded(), names)
        known = list(dict.fromkeys(_described(state, names) for state in self._trained))
        if found in known or found in self._reported:
            return
        self._reported.add(found)
        listed = "; ".join(known[:MAX_LISTED]) + ("; and more" if len(known) > MAX_LISTED else "")
        effect = (
            "its results are extrapolated" if self._has_charges else "without --charges it cannot see that"
        )
        message = f"{location}: has {found}, but the model was trained on {listed}, and {effect}"
        warnings.warn(message, DataWarning, stacklevel=2)


def _described(state: State, names: tuple[str, ...]) -> str:
    return " and ".join(f"{name} {getattr(state, name):g}" for name in names)
