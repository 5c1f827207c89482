"""What `melt` finds. docs/melting.md gives the units."""

from dataclasses import dataclass

import numpy as np

from symmforce.results import FIGURE_COLUMNS, Estimate, Prediction, Result, figure_row, optional


@dataclass(frozen=True)
class Curves:
    """The liquid's figures over the solid's, in eV for an atom."""

    temperatures: np.ndarray
    free_energy: np.ndarray
    enthalpy: np.ndarray
    sampled_temperatures: np.ndarray
    sampled_enthalpy: np.ndarray


@dataclass(frozen=True, eq=False)
class Melting(Result):
    formula: str
    pressure: float
    melting_point: Prediction
    latent_heat: Prediction
    entropy_of_fusion: Prediction
    volume_change: Estimate
    free_energies: dict[str, Prediction]  # of the solid and the liquid, at the model's own melting point
    atoms: int
    curves: Curves
    teacher_correction: Estimate | None = optional()  # K, which `melting_point` includes

    def table(self) -> list[list[str]]:
        rows = [
            FIGURE_COLUMNS,
            figure_row(f"melting point at {self.pressure:g} GPa", self.melting_point, "K"),
        ]
        if self.teacher_correction:
            rows.append(figure_row("teacher's correction, included", self.teacher_correction, "K"))
        rows.append(figure_row("latent heat", self.latent_heat, "eV/atom"))
        rows.append(figure_row("entropy of fusion", self.entropy_of_fusion, "k/atom"))
        rows.append(figure_row("volume change", self.volume_change, "%"))
        return rows + [
            figure_row(f"free energy of the {name}", each, "eV/atom")
            for name, each in self.free_energies.items()
        ]
