"""A structure with its labels."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from ase import Atoms

from symmforce.data.spool import Spoolable
from symmforce.data.units import Conversion

IN_MEMORY = "frames"  # Messages use this in place of a file's name for Atoms that came from no file.


@dataclass(frozen=True, eq=False)
class Frame(Spoolable):
    """One structure, with whichever labels it has. The dictionaries are keyed by the names of `LABELS`."""

    atoms: Atoms  # in Å, with no calculator and no constraints
    labels: dict[str, np.ndarray] = field(default_factory=dict)  # in eV and Å
    keys: dict[str, str] = field(default_factory=dict)  # the key under which the file had each label
    weight: float = 1.0
    label_weights: dict[str, float] = field(default_factory=dict)  # further factors, where they are not 1
    config_type: str = ""
    file: str = IN_MEMORY
    index: int = 0  # in the file, counted from 0
    units: Conversion = field(default_factory=Conversion)  # from those of the file, for the other fields
    assumed_units: tuple[str, ...] = ()  # the quantities that were taken to be in eV and Å, unasked

    @cached_property
    def composition(self) -> dict[int, int]:
        """The number of atoms of each atomic number. It stays in memory if the atoms go to disk."""
        return dict(Counter(self.atoms.numbers.tolist()))

    @property
    def size(self) -> int:
        return sum(self.composition.values())

    @property
    def energy(self) -> float | None:
        return float(self.labels["energy"]) if "energy" in self.labels else None

    @property
    def forces(self) -> np.ndarray | None:
        return self.labels.get("forces")

    @property
    def location(self) -> str:
        return location_of(self.file, self.index)

    def weight_of(self, label: str) -> float:
        """How much a label of this frame counts in the fit, which is 0 if the frame lacks it."""
        present = self.keys or self.labels  # The keys are never on disk.
        return self.weight * self.label_weights.get(label, 1.0) if label in present else 0.0


def location_of(file: str, index: int) -> str:
    """How a message names a frame."""
    return f"{file}, frame {index + 1}"


def is_from_md(atoms: Atoms, energy: object) -> bool:
    """Whether a frame's energy is still the model's own that `md` or `relax` wrote, and so is no label."""
    own = atoms.info.get("symmforce_energy")
    is_simulated = "time_fs" in atoms.info or "relax_steps" in atoms.info
    return is_simulated and isinstance(own, float) and isinstance(energy, float) and energy == own
