"""What `properties` finds for a crystal. docs/properties.md gives the units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from symmforce.results import Result, under_key

ROOM_TEMPERATURE = 300.0  # K
OUTSIDE = "outside the data"
MODULI = {
    "bulk_modulus": ("bulk modulus", "GPa"),
    "shear_modulus": ("shear modulus", "GPa"),
    "youngs_modulus": ("Young's modulus", "GPa"),
    "poissons_ratio": ("Poisson's ratio", ""),
}
LEAST_SHOWN = 0.002  # times the largest elastic constant


@dataclass(frozen=True)
class BirchMurnaghan:
    volume: float
    bulk_modulus: float
    pressure_derivative: float
    volumes: np.ndarray
    energies: np.ndarray
    fitted_energies: np.ndarray


@dataclass(frozen=True)
class BandSegment:
    distances: np.ndarray
    frequencies: np.ndarray
    start: str = under_key("from")
    end: str = under_key("to")


@dataclass(frozen=True)
class DensityOfStates:
    frequencies: np.ndarray
    states: np.ndarray


@dataclass(frozen=True)
class PhononSpectrum:
    """Frequencies are in THz, and negative where they are imaginary."""

    stable: bool
    lowest: float
    highest: float
    lo_to_splitting: bool
    special_points: dict[str, np.ndarray]
    bands: list[BandSegment]
    density_of_states: DensityOfStates


@dataclass(frozen=True)
class HeatCapacity:
    temperatures: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class ThermalExpansion:
    temperatures: np.ndarray
    volumes: np.ndarray
    linear_coefficient: np.ndarray


@dataclass(frozen=True)
class Vacancy:
    element: str
    multiplicity: int
    removal_energy: float
    converged: bool
    outside_data: bool | None  # None for a model that has no uncertainty


@dataclass(frozen=True)
class Surface:
    energy: float
    converged: bool
    outside_data: bool | None


@dataclass(frozen=True, eq=False)
class CrystalProperties(Result):
    formula: str
    space_group: str
    lattice: np.ndarray
    conventional_cell: dict[str, float]
    density: float
    energy_per_atom: float
    elastic: np.ndarray
    bulk_modulus: float
    shear_modulus: float | None
    youngs_modulus: float | None
    poissons_ratio: float | None
    equation_of_state: BirchMurnaghan | None
    phonons: PhononSpectrum
    heat_capacity: HeatCapacity | None
    thermal_expansion: ThermalExpansion | None
    vacancy_energy: float
    vacancies: list[Vacancy]
    surfaces: dict[str, Surface]
    outside_data: dict[str, bool | None]
    uncertainty: dict[str, float | None]

    def table(self) -> list[list[str]]:
        rows = [["figure", "value", "unit", "warning"], ["space group", self.space_group, "", ""]]
        outside = self.outside_data

        def add(name: str, values: Any, unit: str, is_outside: bool | None, digits: int = 4) -> None:
            text = "  ".join(f"{value:.{digits}g}" for value in np.ravel(values))
            rows.append([name, text, unit, OUTSIDE if is_outside else ""])

        cell = list(self.conventional_cell.values())
        add("a, b, c", cell[:3], "Å", outside["lattice"], 5)
        add("α, β, γ", cell[3:], "degrees", outside["lattice"], 5)
        add("density", self.density, "g/cm³", outside["lattice"])
        for name, constant in _distinct_constants(self.elastic):
            add(name, constant, "GPa", outside["elastic"])
        for key, (name, unit) in MODULI.items():
            if self[key] is not None:
                add(name, self[key], unit, outside["elastic"])
        if state := self.equation_of_state:
            add("equation of state: B", state.bulk_modulus, "GPa", outside["equation_of_state"])
            add("equation of state: dB/dP", state.pressure_derivative, "", outside["equation_of_state"], 3)
        add("highest phonon", self.phonons.highest, "THz", outside["phonons"])
        if capacity := self.heat_capacity:
            value = np.interp(ROOM_TEMPERATURE, capacity.temperatures, capacity.values)
            add("heat capacity, 300 K", value, "J/(K·mol of atoms)", outside["phonons"])
        if (expansion := self.thermal_expansion) and ROOM_TEMPERATURE in expansion.temperatures:
            value = np.interp(ROOM_TEMPERATURE, expansion.temperatures, expansion.linear_coefficient)
            add("linear expansion, 300 K", 1e6 * value, "10⁻⁶/K", outside["thermal_expansion"], 3)
        add("vacancy", self.vacancy_energy, "eV", outside["vacancies"], 3)
        for plane, surface in self.surfaces.items():
            add(f"surface ({plane})", surface.energy, "J/m²", surface.outside_data, 3)
        return rows


def _distinct_constants(elastic: np.ndarray) -> Iterator[tuple[str, float]]:
    """Those that are not about 0, and that do not repeat an earlier one of their kind."""
    resolution = LEAST_SHOWN * abs(elastic).max()
    seen: list[tuple] = []
    for a, b in zip(*np.triu_indices(6), strict=True):
        kind, value = (a == b, a < 3, b < 3), elastic[a, b]
        if abs(value) > resolution and not any(
            k == kind and abs(v - value) < resolution / 10 for k, v in seen
        ):
            seen.append((kind, value))
            yield f"C{a + 1}{b + 1}", value
