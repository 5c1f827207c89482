"""What `analyze` finds. docs/analysis.md gives the units."""

import math
from dataclasses import dataclass

import numpy as np

from symmforce.results import Result, optional

MEANS = {"temperature": "K", "pressure": "GPa", "potential_energy": "eV", "volume": "Å³", "density": "g/cm³"}
TRANSPORT = {"viscosity": "mPa·s", "thermal_conductivity": "W/(m·K)"}
SPECTRA = "vibrational_spectrum", "infrared_spectrum"
MAX_PAIRS = 21  # that get a panel, and rows of the table
TOO_SHORT = "the run is too short"


@dataclass(frozen=True)
class Estimate:
    """A figure with its standard error. `note` says why it is missing or cannot be trusted."""

    value: float | None = None
    error: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Curve:
    """Values with their standard errors, against the distance `r` in Å, the `time` in ps or a wavenumber."""

    value: np.ndarray
    error: np.ndarray
    r: np.ndarray | None = optional()
    time: np.ndarray | None = optional()


@dataclass(frozen=True)
class Coordination(Estimate):
    radius: float | None = None  # Å


@dataclass(frozen=True)
class Diffusion(Estimate):
    window: tuple[float, float] | None = None  # the first and the last lag of the fit, in ps
    infinite_cell: Estimate | None = optional()  # of a liquid, with Yeh and Hummer's correction


@dataclass(frozen=True)
class Transport(Estimate):
    running_integral: Curve | None = None


@dataclass(frozen=True)
class Spectrum:
    note: str | None
    wavenumbers: np.ndarray | None = optional()  # cm⁻¹
    curves: dict[str, Curve] | None = optional()
    unit: str | None = optional()


@dataclass(frozen=True, eq=False)
class Analysis(Result):
    settled_from: float  # ps
    temperature: Estimate
    pressure: Estimate
    potential_energy: Estimate
    volume: Estimate
    density: Estimate
    frames: int
    rdf: dict[str, Curve]
    coordination: dict[str, Coordination]
    msd: dict[str, Curve]
    diffusion: dict[str, Diffusion]
    vibrational_spectrum: Spectrum
    history: dict[str, np.ndarray]
    infrared_spectrum: Spectrum | None = optional()
    viscosity: Transport | None = optional()
    thermal_conductivity: Transport | None = optional()

    def table(self) -> list[list[str]]:
        """Figures that the system does not have, such as a molecule's density, get no row."""
        rows = [["figure", "value", "unit", "note"], ["settled from", f"{self.settled_from:.4g}", "ps", ""]]
        for name, unit in MEANS.items():
            if (mean := getattr(self, name)).value is not None:
                rows.append(_row(name, mean, unit))
        for element, diffusion in self.diffusion.items():
            if element in self.msd:
                rows.append(_row(f"diffusion of {element}", diffusion, "Å²/ps"))
            if diffusion.infinite_cell:
                rows.append(_row("  in an infinite cell (Yeh–Hummer)", diffusion.infinite_cell, "Å²/ps"))
        for pair, shell in list(self.coordination.items())[: 2 * MAX_PAIRS]:
            center, other = pair.split("-")
            if shell.radius and self.msd:
                rows.append(_row(f"{other} around {center}", shell, f"within {shell.radius:.2f} Å"))
        for name, unit in TRANSPORT.items():
            if figure := getattr(self, name):
                rows.append(_row(name, figure, unit))
        for name in SPECTRA:
            if spectrum := getattr(self, name):
                rows.append([name.replace("_", " "), "", "", spectrum.note or "on the page"])
        return rows


def _row(name: str, figure: Estimate, unit: str) -> list[str]:
    value, error = figure.value, figure.error
    text = "" if value is None else f"{value:.6g}"
    if value is not None and error and math.isfinite(error):
        decimals = min(max(0, 1 - math.floor(math.log10(error))), 9)
        text = f"{value:.{decimals}f} ± {error:.{decimals}f}"
    return [name.replace("_", " "), text, unit, figure.note or ""]
