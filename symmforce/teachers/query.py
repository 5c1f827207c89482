"""A structure that a teacher is asked for. With the answer in it, it is a label."""

import hashlib
from typing import Any, Generic, TypeVar

import numpy as np
from ase import Atoms

from symmforce.data.electrons import CHARGE_KEYS, SPIN_KEYS, state_of

PASSED_COLUMNS = "numbers", "positions", "tags", "masses", "initial_magmoms", "initial_charges"
Value = TypeVar("Value")


class _Noted(Generic[Value]):
    """An attribute that lives in `info`, as `learn_` and its name, so that files keep it."""

    def __init__(self, default: Value) -> None:
        self._default = default

    def __set_name__(self, _: type, name: str) -> None:
        self._key = f"learn_{name}"

    def __get__(self, atoms: Atoms, _: Any) -> Value:
        return atoms.info.get(self._key, self._default)

    def __set__(self, atoms: Atoms, value: Value) -> None:
        atoms.info[self._key] = value

    def __delete__(self, atoms: Atoms) -> None:
        atoms.info.pop(self._key, None)


class Query(Atoms):
    reason = _Noted("seed")  # why `learn` has asked for it
    start = _Noted(0)  # the index of the start that it stems from
    end = _Noted[int | None](None)  # 0 or -1, if it is an end of a path
    probe = _Noted(False)  # whether it tests the curvature at a stationary point
    check = _Noted(False)  # whether it only checks the teacher, and is no label
    subject = _Noted("")  # the figure that it checks, and which of that figure's structures it is
    needs_stress = _Noted(False)  # even from a calculator that has only energies for it
    key = _Noted("")  # By this, a check that has been made is found again.
    # A DFT code takes these in place of its own, in 1/Å and eV. Its k-points are those that the `mesh_cell`
    # would get, which keeps them the same in strained cells.
    kspacing = _Noted[float | None](None)
    cutoff = _Noted[float | None](None)
    mesh_cell = _Noted[Any](None)
    cold_smearing = _Noted[float | None](None)  # eV. A code that `takes_cold_smearing` uses it, if it is set.
    is_averaged = _Noted(False)  # whether only the mean over such frames counts, which needs fewer k-points
    magnetism = _Noted[Any](None)  # the net and the absolute moment in μB, for each magnetic atom
    smeared = _Noted(0.0)  # The smearing of the electrons has lowered the energy by these eV.
    call = _Noted(0)  # the number of its call's folder
    seconds = _Noted(np.inf)  # the duration of the call
    # These three are in eV/Å, and are of the model that had not seen the label.
    error = _Noted(np.inf)  # what the task holds against its tolerance
    rmse = _Noted(np.inf)  # of the forces
    novelty = _Noted(0.0)  # the RMS uncertainty, with a factor of 1

    @classmethod
    def of(cls, atoms: Atoms) -> "Query":
        """Return the same structure under this type. The two share their data."""
        query = cls()
        vars(query).update(vars(atoms))
        return query

    @property
    def is_tested(self) -> bool:
        return self.error < np.inf

    @property
    def energy(self) -> float:
        return self.info["energy"]

    @property
    def forces(self) -> np.ndarray:
        return self.arrays["forces"]


def bare_copy(source: Atoms) -> Atoms:
    """Return a copy with only what a teacher reads."""
    atoms = Atoms(cell=source.cell, pbc=source.pbc)
    atoms.arrays = {name: source.arrays[name].copy() for name in PASSED_COLUMNS if name in source.arrays}
    atoms.info = {key: value for key, value in source.info.items() if key.lower() in CHARGE_KEYS + SPIN_KEYS}
    return atoms


def request(source: Atoms, reason: str, start: int = 0) -> Query:
    """Return a `bare_copy` that says why `learn` asks for it, and which start it stems from."""
    query = Query.of(bare_copy(source))
    query.reason = reason
    query.start = start
    return query


def repeat_of(label: Query) -> Query:
    """Return a request that only checks a label, with the same k-points."""
    query = request(label, "check", label.start)
    if label.mesh_cell is not None:
        query.mesh_cell = label.mesh_cell
        query.kspacing = label.kspacing
    return query


def digest_of(atoms: Atoms) -> str:
    """Return a name that one structure has in every file, unless they round it very differently."""
    parts = atoms.numbers, atoms.positions, atoms.cell.array * atoms.pbc[:, None], state_of(atoms)
    rounded = b"".join((np.round(np.asarray(part, float), 4) + 0.0).tobytes() for part in parts)
    return "s" + hashlib.sha256(rounded).hexdigest()[:20]  # With a letter, it never reads as a number.
