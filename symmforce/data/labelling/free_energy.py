"""The free energy of a calculation with smearing, whose gradient the forces are."""

from dataclasses import replace

from symmforce.data.frame import Frame
from symmforce.data.keys import meaning_of
from symmforce.data.labelling.candidates import as_numbers

MAX_SMEARING = 1.0  # eV/atom. A larger gap between the two energies is another zero, and no smearing.


def smearing_of(frame: Frame) -> tuple[str, float] | None:
    """The key of the free energy that a frame has beside its energy, and by how many eV that is higher.

    The free energy of a molecule without forces is that of its thermochemistry, so it does not count.
    """
    if frame.energy is None or (frame.forces is None and not frame.atoms.pbc.any()):
        return None
    for key, value in frame.atoms.info.items():
        meaning = meaning_of(str(key))
        number = as_numbers(value) if meaning and meaning.is_free_energy else None
        if number is not None and number.size == 1:
            gap = number.item() * frame.units.factor(key, "energy") - frame.energy
            return (key, gap) if 0 < abs(gap) < MAX_SMEARING * len(frame.atoms) else None
    return None


def with_free_energy(frame: Frame, smearing: tuple[str, float] | None) -> Frame:
    """The frame with its free energy as its label, given its `smearing_of`."""
    if smearing is None or frame.energy is None:
        return frame
    key, gap = smearing
    labels = frame.labels | {"energy": frame.labels["energy"] + gap}
    return replace(frame, labels=labels, keys=frame.keys | {"energy": key})
