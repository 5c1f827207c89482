"""Every option, declared once. Flags, TOML keys and Python arguments all come from these fields.

This module imports nothing heavy, because `symmforce --help` reads it.
"""

from dataclasses import dataclass, field
from typing import Any


def option(default: Any, text: str, low: float | None = None, high: float | None = None) -> Any:
    """A field with its help text and, for a number, its inclusive range."""
    return field(default=default, metadata={"help": text, "low": low, "high": high})


@dataclass(frozen=True)
class DataOptions:
    """Which keys hold the labels, and in which units."""

    energy_key: str | None = option(None, "Key of the energy. Found by itself unless candidates differ.")
    forces_key: str | None = option(None, "Column of the forces.")
    stress_key: str | None = option(None, "Key of the stress (tension positive).")
    virial_key: str | None = option(None, "Key of the virial (-stress × volume).")
    energy_unit: str | None = option(None, "Unit of energies: eV (default), meV, Hartree, Ry, kcal/mol or kJ/mol.")
    length_unit: str | None = option(None, "Unit of lengths: Angstrom (default), Bohr or nm.")
    stress_unit: str | None = option(None, "Unit of stresses: energy/length³ (default), GPa, kbar or bar.")
