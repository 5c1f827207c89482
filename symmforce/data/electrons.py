"""The total charge and the spin that a structure declares."""

from numbers import Real

from ase import Atoms

CHARGE_KEYS = "charge", "total_charge"
SPIN_KEYS = "multiplicity", "spin_multiplicity", "spin", "total_spin"


def total_charge(atoms: Atoms) -> float:
    """In e, and 0 if the structure declares none."""
    return _first_number(atoms, CHARGE_KEYS) or 0.0


def spin(atoms: Atoms) -> float | None:
    """As the structure declares it. Programs differ in whether that is 2S + 1 or 2S."""
    return _first_number(atoms, SPIN_KEYS)


def _first_number(atoms: Atoms, keys: tuple[str, ...]) -> float | None:
    fields = {str(key).lower(): value for key, value in atoms.info.items() if isinstance(value, Real)}
    return next((float(fields[key]) for key in keys if key in fields), None)
