"""What the name of a field says about the label that it holds."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from symmforce.labels import LABELS, all_forms


class Certainty(Enum):
    SURE = auto()  # `energy`, `dft_energy`: a label, so a value of the wrong shape is an error
    LIKELY = auto()  # `energy_pbe`, `force_field`: a label if its value has the shape of one
    RELATED = auto()  # `formation_energy`, `gradient`: used only if an option names it


@dataclass(frozen=True)
class Meaning:
    form: str  # the name of a label, or of another form of one
    certainty: Certainty
    is_free_energy: bool = False


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OTHER_FORMS = {"virial": ("virial", "virials")}
_SHORT_NAMES = {
    **{key: Meaning(name, Certainty.LIKELY) for name, label in LABELS.items() for key in label.short_keys},
    **dict.fromkeys(_words("fx f_x grad gradient gradients"), Meaning("forces", Certainty.RELATED)),
}
_GLUED = re.compile(r"(tot|total|pot|potential|free|dft|ref|qm)(energy|forces?|stress|virials?)")
# With one of these words in its name, a field is a setting, a statistic or another quantity altogether.
_OTHER_QUANTITY = _words(
    """symmforce unused weight weights sigma error errors err std stdev var variance uncertainty rmse mae
    unit units key mask has is field cutoff threshold tolerance tol convergence max min rms norm drift
    kinetic kin fermi band bandgap homo lumo orbital excitation ionization zpe thermal conserved
    hull barrier activation constant constants mises"""
)
# With one of these, it is a part of the label, the label after some arithmetic, or in a unit of its own.
_RELATED_QUANTITY = _words(
    """per peratom local site mean formation binding cohesive atomization atomisation adsorption interaction
    inter intra intermolecular intramolecular
    relative rel delta diff difference zero gibbs surface vacancy defect strain hydrostatic shear magnetic mag
    xc exchange correlation nuclear repulsion ewald electrostatic coulomb dispersion correction entropy
    hartree ha au ry kcal kcalmol kj kjmol mev gpa kbar bar debye"""
)


def words_of(form: str) -> tuple[str, ...]:
    """The words that name a quantity in a key."""
    return LABELS[form].words if form in LABELS else _OTHER_FORMS[form]


@lru_cache(maxsize=4096)
def meaning_of(key: str) -> Meaning | None:
    """The label that a key stands for, in any case and with any prefix or suffix."""
    if key == "E":  # This is CP2K's energy. A small e may be anything.
        return Meaning("energy", Certainty.LIKELY)
    if key.lower() in _SHORT_NAMES:
        return _SHORT_NAMES[key.lower()]
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{3})", " ", key).lower()
    # VASP's energy(sigma->0) is an energy, not an error bar.
    spaced = re.sub(r"sigma[\W_]*0", "sigma0", spaced)
    words = re.findall(r"[a-z]+\d*|\d+", _GLUED.sub(r"\1 \2", spaced))
    if _OTHER_QUANTITY.intersection(words):
        return None
    # The virial comes after the stress, so `virial_stress` is a stress.
    form = next((form for form in all_forms() if set(words_of(form)).intersection(words)), None)
    if form is None:
        return None
    if _RELATED_QUANTITY.intersection(words):
        certainty = Certainty.RELATED
    elif words[-1] in words_of(form) and words[-1] not in ("energies", "stresses"):
        certainty = Certainty.SURE
    else:
        certainty = Certainty.LIKELY
    return Meaning(form, certainty, is_free_energy=form == "energy" and "free" in words)


def may_be_forces(key: str) -> bool:
    return meaning_of(key) == Meaning("forces", Certainty.SURE)
