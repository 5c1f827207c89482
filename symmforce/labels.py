"""The table of labels, which the options, the readers, the loss, the errors and the report all follow.

This module imports nothing heavy, because `symmforce --help` reads it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

GPA_IN_EV_PER_CUBIC_ANGSTROM = 1 / 160.21766208  # ASE's value


@dataclass(frozen=True)
class Label:
    """A quantity that frames may hold, and that a model is fitted to.

    A model gives every output by atom. A label of the whole frame is the sum of that output over its atoms.
    """

    name: str  # It also names the options `<name>_key` and `<name>_weight`.
    description: str
    output: str  # the field of `model.outputs.Outputs` that predicts it

    # How files name it. A key may have any case, prefix and suffix around one of the words.
    words: tuple[str, ...]
    short_keys: tuple[str, ...] = ()  # These count only as whole keys.
    other_forms: tuple[str, ...] = ()  # quantities with keys of their own, which the reader converts into it

    needs_charges: bool = False  # It is looked for only on behalf of a model with charges.

    # What it is, in eV and Å.
    shape: tuple[int, ...] = ()  # (6,) stands for a symmetric matrix, in the order xx yy zz yz xz xy.
    per_atom: bool = False  # whether there is one value of that shape for each atom
    per_volume: bool = False  # whether the sum over the atoms is divided by the cell's volume
    energy_power: int = 0  # Its unit is eV to this power, times Å to the next.
    length_power: int = 0

    weight: float = 1.0  # the default factor on its mean squared error in the loss
    # In a set whose frames have fewer atoms than this on average, that default falls in proportion.
    full_weight_atoms: int = 1

    # How values and errors are shown.
    shown_per_atom: bool = False  # whether a frame's value is divided by its number of atoms
    value_unit: str = ""
    value_scale: float = 1.0  # from eV and Å to `value_unit`
    error_unit: str = ""
    error_scale: float = 1.0  # from eV and Å to `error_unit`
    usual_spread: float = 1.0  # in `value_unit`; `inspect` assumes at least this much between frames

    @property
    def forms(self) -> tuple[str, ...]:
        """The quantities that a file may give it as."""
        return self.name, *self.other_forms

    @property
    def components(self) -> int:
        return math.prod(self.shape)


ENERGY = Label(
    name="energy",
    description="the energy",
    output="energies",
    words=("energy", "energies", "ener", "etot", "etotal", "epot", "toten"),
    short_keys=("pe", "e_tot", "e_total", "e_pot", "e_dft", "e_ref"),
    energy_power=1,
    weight=30.0,
    full_weight_atoms=60,  # A small frame's energy per atom is noisy, and would drown its forces.
    shown_per_atom=True,
    value_unit="eV/atom",
    error_unit="meV/atom",
    error_scale=1000.0,
    usual_spread=0.05,
)
FORCES = Label(
    name="forces",
    description="the forces",
    output="forces",
    words=("force", "forces", "frc"),
    short_keys=("f", "f_dft", "f_ref"),
    shape=(3,),
    per_atom=True,
    energy_power=1,
    length_power=-1,
    value_unit="eV/Å",
    error_unit="meV/Å",
    error_scale=1000.0,
    usual_spread=0.2,
)
STRESS = Label(
    name="stress",
    description="the stress (tension positive)",
    output="strain_gradients",
    words=("stress", "stresses"),
    other_forms=("virial",),
    shape=(6,),
    per_volume=True,
    energy_power=1,
    length_power=-3,
    weight=0.1,
    value_unit="GPa",
    value_scale=1 / GPA_IN_EV_PER_CUBIC_ANGSTROM,
    error_unit="GPa",
    error_scale=1 / GPA_IN_EV_PER_CUBIC_ANGSTROM,
)
DIPOLE = Label(
    name="dipole",
    description="the dipole",
    output="dipoles",
    words=("dipole", "dipoles"),
    needs_charges=True,
    shape=(3,),
    length_power=1,
    weight=100.0,
    value_unit="e·Å",
    error_unit="e·Å",
)
BORN_CHARGES = Label(
    name="born_charges",
    description="the Born effective charges",
    output="born_charges",
    words=("born", "bec", "becs"),
    needs_charges=True,
    shape=(3, 3),
    per_atom=True,
    weight=0.3,
    value_unit="e",
    error_unit="e",
)

LABELS = {label.name: label for label in (ENERGY, FORCES, STRESS, DIPOLE, BORN_CHARGES)}


def labels_for(charges: bool) -> dict[str, Label]:
    """The labels that a model with or without charges can be fitted to."""
    return {name: label for name, label in LABELS.items() if charges or not label.needs_charges}


def labels_to_show(present: Iterable[str]) -> dict[str, Label]:
    """Those that any model can have, and whichever of the others are present."""
    names = set(present)
    return {name: label for name, label in LABELS.items() if name in names or not label.needs_charges}


def label_of(form: str) -> Label:
    """The label that a quantity gives: its own, or the stress for the virial."""
    return next(label for label in LABELS.values() if form in label.forms)


def all_forms() -> list[str]:
    return [form for label in LABELS.values() for form in label.forms]
