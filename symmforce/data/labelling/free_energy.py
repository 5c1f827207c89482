"""Whether the energy that is fitted matches the forces, which are the derivative of the free energy."""

from collections.abc import Iterator

import numpy as np

from symmforce.data.frame import Frame
from symmforce.data.keys import meaning_of
from symmforce.data.labelling.candidates import as_numbers
from symmforce.data.units import Conversion

_MATTERS = 1e-3  # eV/atom, about the error of a good fit


class Smearing:
    """Collects the difference between the two energies in the frames that have both, and forces."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.differences: list[float] = []  # eV/atom
        self.key = ""

    def add(self, frame: Frame, units: Conversion) -> None:
        if frame.energy is None or frame.forces is None:
            return
        for key, value in frame.atoms.info.items():
            meaning = meaning_of(str(key))
            number = as_numbers(value) if meaning and meaning.is_free_energy else None
            if number is not None and number.size == 1 and np.isfinite(number).all():
                free_energy = number.item() * units.factor(key, "energy")
                self.frames.append(frame)
                self.differences.append((free_energy - frame.energy) / len(frame.atoms))
                self.key = key
                return

    def warnings(self) -> Iterator[str]:
        if not self.frames:
            return
        # A fit absorbs a constant for each element, so only what remains of the difference matters.
        highest = max(frame.atoms.numbers.max() for frame in self.frames)
        counts = np.array([np.bincount(frame.atoms.numbers, minlength=highest + 1) for frame in self.frames])
        shares = counts / counts.sum(axis=1, keepdims=True)
        constants = np.linalg.lstsq(shares, self.differences, rcond=None)[0]
        spread = np.sqrt(np.mean(np.square(self.differences - shares @ constants)))
        if spread > _MATTERS:
            files = list(dict.fromkeys(frame.file for frame in self.frames))
            where = files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
            yield (
                f"{where}: the gap between the energy and the free energy varies by {1000 * spread:.1f} "
                f"meV/atom, and the forces belong to the free energy; fit that with --energy-key {self.key}"
            )
