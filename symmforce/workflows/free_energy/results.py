"""What `barrier --free-energy` finds. docs/free-energies.md gives the units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from symmforce.results import Estimate, Figure, Prediction, Result, Shown, optional


@dataclass(frozen=True)
class Profile:
    """The free energies are in eV above the first state's lowest."""

    coordinate: np.ndarray
    free_energy: np.ndarray
    error: np.ndarray
    from_first_end: np.ndarray
    from_last_end: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class FreeEnergy(Result):
    free_energy_barrier: Annotated[Prediction, Shown("free energy barrier at {temperature:g} K", "eV")]
    reverse_free_energy_barrier: Annotated[Prediction, Shown("reverse free energy barrier", "eV")]
    reaction_free_energy: Annotated[Prediction, Shown("reaction free energy", "eV")]
    profile_height: Annotated[Prediction, Shown("height of the profile", "eV")]
    teacher_correction: Annotated[Estimate | None, Shown("teacher's correction, included", "eV")] = optional()
    transmission: Annotated[Estimate, Shown("transmission coefficient")]
    rate: Annotated[Prediction, Shown("rate at {temperature:g} K", "1/s")]
    reverse_rate: Annotated[Prediction, Shown("reverse rate", "1/s")]
    temperature: float
    mechanism: str | None
    coordinate: str
    unit: str  # of the coordinate
    top: float | None  # its value there
    profile: Profile
    hysteresis: float  # eV, by which the runs from the two ends differ at most
    windows: int
    time_ps: float  # of all their runs

    def figures(self) -> Iterator[Figure]:
        if self.mechanism:
            yield Figure("mechanism", "", note=self.mechanism)
        yield Figure("coordinate", "", note=self.coordinate)
        yield from super().figures()
