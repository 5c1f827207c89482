"""What `barrier` finds. docs/rates.md gives the units."""

from dataclasses import dataclass

import numpy as np

from symmforce.results import FIGURE_COLUMNS, Estimate, Prediction, Result, figure_row, optional

UNITS = {
    "barrier": "eV",
    "reverse_barrier": "eV",
    "reaction_energy": "eV",
    "zero_point_correction": "eV",
    "reverse_zero_point_correction": "eV",
    "free_energy_barrier": "eV",
    "reverse_free_energy_barrier": "eV",
    "prefactor": "THz",
    "reverse_prefactor": "THz",
    "classical_rate": "1/s",
    "reverse_classical_rate": "1/s",
    "tunnelling_factor": "",
    "rate": "1/s",
    "reverse_rate": "1/s",
    "imaginary_frequency": "THz",
}
THERMAL = (
    "rate",
    "energy_barrier",
    "tunnelling_factor",
)  # The figures whose names end so depend on the temperature.


@dataclass(frozen=True)
class Profile:
    """The images of the path, with the refined saddle as the highest."""

    distances: np.ndarray  # Å along it
    energies: np.ndarray  # eV above the first
    slopes: np.ndarray  # eV/Å along it


@dataclass(frozen=True, eq=False)
class Barrier(Result):
    barrier: Prediction
    reverse_barrier: Prediction
    reaction_energy: Prediction
    zero_point_correction: Prediction
    reverse_zero_point_correction: Prediction
    free_energy_barrier: Prediction
    reverse_free_energy_barrier: Prediction
    prefactor: Prediction
    reverse_prefactor: Prediction
    classical_rate: Prediction
    reverse_classical_rate: Prediction
    tunnelling_factor: Prediction
    rate: Prediction
    reverse_rate: Prediction
    imaginary_frequency: Prediction
    temperature: float
    imaginary_modes: int
    converged: bool
    outside_data: bool | None
    path: Profile
    mechanism: str  # what breaks, forms or moves
    matching: np.ndarray  # (atoms,) the index in the last end of each atom of the first
    teacher_correction: Estimate | None = optional()  # eV, which `barrier` includes

    def table(self) -> list[list[str]]:
        rows = [FIGURE_COLUMNS, ["mechanism", "", "", "", self.mechanism]]
        for name, unit in UNITS.items():
            shown = f"{name} at {self.temperature:g} K" if name.endswith(THERMAL) else name
            rows.append(figure_row(shown, getattr(self, name), unit))
        if self.teacher_correction:
            rows.append(figure_row("teacher's correction, included", self.teacher_correction, "eV"))
        return rows
