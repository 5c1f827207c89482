"""The options for reading structures and their labels."""

from dataclasses import dataclass
from typing import Any

from symmforce.errors import InputError
from symmforce.labels import LABELS, all_forms, label_of
from symmforce.options.declaring import OnResume, option, with_fields


def _key_option(form: str) -> Any:
    label = label_of(form)
    what = label.description if form == label.name else f"the {form}, if files have it for the {label.name}"
    return option(None, f"Key of {what}. Needed only if candidates differ; `none` leaves the label out.")


@dataclass(frozen=True)
class ReadOptions:
    """What a file may leave unsaid: the units of its numbers, and the elements of its types."""

    on_resume = OnResume.CHANGEABLE

    energy_unit: str | None = option(
        None, "Unit of energies: eV (default; Hartree in input.data), meV, Hartree, Ry, kcal/mol or kJ/mol."
    )
    length_unit: str | None = option(
        None, "Unit of lengths: Angstrom (default; Bohr in input.data), Bohr or nm."
    )
    stress_unit: str | None = option(None, "Unit of stresses: energy/length³ (default), GPa, kbar or bar.")
    elements: str | None = option(None, "Elements of numbered types, in order, as in Si,O.")

    draw_occupancies: int | None = option(
        None, "A seed with which to draw an ordered supercell of a CIF's partly occupied sites.", 0, 2**63 - 1
    )

    def unnamed_units(self) -> list[str]:
        """The quantities for which no option names a unit."""
        return [name for name in ("energy", "length", "stress") if getattr(self, f"{name}_unit") is None]


@dataclass(frozen=True)
@with_fields({f"{form}_key": (str | None, _key_option(form)) for form in all_forms()})
class DataOptions(ReadOptions):
    """The options for reading and, as `energy_key` and so on, the keys that hold the labels."""

    dipole_unit: str | None = option(None, "Unit of dipoles: e·length (default), Debye or au.")
    free_energy: bool = option(True, "With smearing, take the free energy, to which the forces belong.")

    @property
    def fits_free_energy(self) -> bool:
        return self.free_energy and self.key_of("energy") is None

    def key_of(self, form: str) -> str | None:
        return getattr(self, f"{form}_key")

    def refuse_keys_of_charges(self) -> None:
        """A model without charges cannot fit the labels that need them, so their keys are refused."""
        for name, label in LABELS.items():
            if label.needs_charges and (self.key_of(name) or "none").lower() != "none":
                raise InputError(f"{name}_key is for a model with charges, which --charges gives")
