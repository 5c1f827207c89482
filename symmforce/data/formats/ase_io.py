"""Every format that ASE reads, and ASE's habit of keeping labels in a calculator."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ase.db
import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties
from ase.constraints import FixAtoms, FixCartesian, FixScaled

from symmforce.errors import InputError

_PER_ATOM_RESULTS = {"forces", "energies", "stresses", "charges", "magmoms", "born_effective_charges"}


def read_with_ase(path: str, file_format: str) -> Iterator[Atoms]:
    """Every frame, with each field in `info` or `arrays`."""
    count = 0
    try:
        for atoms in map(detached, _frames(str(Path(path).absolute()), file_format)):
            if file_format == "lammps-dump-binary":  # ASE invents an energy of zero.
                atoms.info.pop("energy", None)
            count += 1
            yield atoms
    except Exception as error:  # ASE's parsers fail with every kind of exception
        location = f"{path}, frame {count + 1}" if count else path
        raise InputError(
            f"{location}: ASE cannot read it as {file_format}; it is damaged, cut off or in another format"
        ) from error


def _frames(path: str, file_format: str) -> Iterator[Atoms]:
    if file_format != "db":
        yield from ase.io.iread(path, ":", file_format, parallel=False, do_not_split_by_at_sign=True)
        return
    # ase.io leaves out a row's own keys and data, where labels and weights often are.
    kind = "aselmdb" if path.endswith("aselmdb") else "db"
    for row in ase.db.connect(path, type=kind, serial=True, use_lock_file=False).select():
        atoms = row.toatoms()
        atoms.info.update(row.data)
        atoms.info.update(row.key_value_pairs)
        yield atoms


def detached(atoms: Atoms) -> Atoms:
    """A copy with no calculator and no constraints.

    The calculator's stored results go to `info` and `arrays`, and fixed atoms to the array `move_mask`.
    Constraints of other kinds leave their names in `info["other_constraints"]`.
    """
    copy = Atoms(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    copy.info.update(atoms.info)
    for name, values in atoms.arrays.items():
        if name not in copy.arrays:
            copy.arrays[name] = np.array(values)
    for name, value in stored_results(atoms).items():
        fields: dict[str, Any] = copy.arrays if name in _PER_ATOM_RESULTS else copy.info
        if name in _PER_ATOM_RESULTS and np.ndim(value) > 2:  # ASE cannot write a matrix for each atom
            value = np.reshape(value, (len(atoms), -1))
        clashes = name in fields and not np.array_equal(fields[name], value)
        fields[f"calculator_{name}" if clashes else name] = value if np.isscalar(value) else np.array(value)
    if atoms.constraints:
        mask, others = _move_mask(atoms)
        if not mask.all():
            copy.arrays["move_mask"] = mask
        if others:
            copy.info["other_constraints"] = " ".join(dict.fromkeys(others))
    return copy


def stored_results(atoms: Atoms) -> dict[str, np.ndarray | float]:
    """What the calculator has computed already. Nothing is calculated, and no constraint applied."""
    results = getattr(atoms.calc, "results", None) or {}
    return {name: value for name, value in results.items() if name in all_properties and value is not None}


def check_results_are_current(atoms: Atoms, location: str) -> None:
    """Refuse results that were computed for another structure."""
    computed = getattr(atoms.calc, "atoms", None)
    if computed is None or not stored_results(atoms):
        return
    if not (
        np.array_equal(computed.numbers, atoms.numbers)
        and np.array_equal(computed.pbc, atoms.pbc)
        and np.abs(computed.positions - atoms.positions).max(initial=0) < 1e-10
        and np.abs(computed.cell.array - atoms.cell.array).max() < 1e-10
    ):
        raise InputError(
            f"{location}: its calculator's results are stale: the atoms changed since, or frames share one "
            "calculator; give each frame its own results, as a SinglePointCalculator"
        )


def _move_mask(atoms: Atoms) -> tuple[np.ndarray, list[str]]:
    """Which atoms, or which of their axes, may move; and the names of the constraints that it cannot say."""
    mask, others = np.ones((len(atoms), 3), bool), []
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            mask[constraint.index] = False
        elif isinstance(constraint, FixCartesian):
            mask[constraint.index] &= ~constraint.mask
        elif isinstance(constraint, FixScaled) and (axes := _free_axes(atoms, constraint)) is not None:
            mask[constraint.index] &= axes
        else:
            others.append(type(constraint).__name__)
    return mask[:, 0] if (mask == mask[:, :1]).all() else mask, others


def _free_axes(atoms: Atoms, constraint: FixScaled) -> np.ndarray | None:
    """VASP's selective dynamics frees cell vectors. They may or may not span some of x, y and z."""
    free = atoms.cell.array[~constraint.mask]
    axes = (abs(free) > 1e-8).any(0)
    return axes if axes.sum() == len(free) else None
