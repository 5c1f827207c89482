"""What `barrier` finds. docs/rates.md gives the units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from symmforce.results import Estimate, Figure, Prediction, Result, Shown, optional


@dataclass(frozen=True)
class Profile:
    """The images of the path, with the refined saddle as the highest."""

    distances: np.ndarray  # Å along it
    energies: np.ndarray  # eV above the first
    slopes: np.ndarray  # eV/Å along it


@dataclass(frozen=True, eq=False)
class Barrier(Result):
    barrier: Annotated[Prediction, Shown("barrier", "eV")]
    reverse_barrier: Annotated[Prediction, Shown("reverse barrier", "eV")]
    reaction_energy: Annotated[Prediction, Shown("reaction energy", "eV")]
    zero_point_correction: Annotated[Prediction, Shown("zero point correction", "eV")]
    reverse_zero_point_correction: Annotated[Prediction, Shown("reverse zero point correction", "eV")]
    free_energy_barrier: Annotated[Prediction, Shown("free energy barrier at {temperature:g} K", "eV")]
    reverse_free_energy_barrier: Annotated[
        Prediction, Shown("reverse free energy barrier at {temperature:g} K", "eV")
    ]
    prefactor: Annotated[Prediction, Shown("prefactor", "THz")]
    reverse_prefactor: Annotated[Prediction, Shown("reverse prefactor", "THz")]
    classical_rate: Annotated[Prediction, Shown("classical rate at {temperature:g} K", "1/s")]
    reverse_classical_rate: Annotated[Prediction, Shown("reverse classical rate at {temperature:g} K", "1/s")]
    tunnelling_factor: Annotated[Prediction, Shown("tunnelling factor at {temperature:g} K")]
    rate: Annotated[Prediction, Shown("rate at {temperature:g} K", "1/s")]
    reverse_rate: Annotated[Prediction, Shown("reverse rate at {temperature:g} K", "1/s")]
    imaginary_frequency: Annotated[Prediction, Shown("imaginary frequency", "THz")]
    temperature: float
    imaginary_modes: int
    converged: bool
    outside_data: bool | None
    path: Profile
    mechanism: str  # what breaks, forms or moves
    matching: np.ndarray  # (atoms,) the index in the last end of each atom of the first
    teacher_correction: Annotated[Estimate | None, Shown("teacher's correction, included", "eV")] = optional()

    def figures(self) -> Iterator[Figure]:
        yield Figure("mechanism", "", note=self.mechanism)
        yield from super().figures()
