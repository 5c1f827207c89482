"""What `melt` finds. docs/melting.md gives the units."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from symmforce.results import Estimate, Prediction, Result, Shown, optional


@dataclass(frozen=True)
class Curves:
    """The liquid's figures over the solid's, in eV for an atom."""

    temperatures: np.ndarray
    free_energy: np.ndarray
    enthalpy: np.ndarray
    sampled_temperatures: np.ndarray
    sampled_enthalpy: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Melting(Result):
    formula: str
    pressure: float
    melting_point: Annotated[Prediction, Shown("melting point at {pressure:g} GPa", "K")]
    teacher_correction: Annotated[Estimate | None, Shown("teacher's correction, included", "K")] = optional()
    latent_heat: Annotated[Prediction, Shown("latent heat", "eV/atom")]
    entropy_of_fusion: Annotated[Prediction, Shown("entropy of fusion", "k/atom")]
    volume_change: Annotated[Estimate, Shown("volume change", "%")]
    # These are at the model's own melting point.
    free_energies: Annotated[dict[str, Prediction], Shown("free energy of the {key}", "eV/atom")]
    atoms: int
    curves: Curves
