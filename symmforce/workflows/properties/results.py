"""What `properties` finds for a crystal or a molecule. docs/properties.md gives the units."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from ase import units

from symmforce.results import FIGURE_COLUMNS, Result, under_key

TEMPERATURE_STEP, AT_300_K = 10.0, 30  # in K, of the thermal properties; and an index into them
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
    standard_elastic: np.ndarray  # in the axes of the conventional cell, as tables give them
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
    model_error: dict[str, Any] | None  # with the keys and the shapes of the figures above

    def table(self) -> list[list[str]]:
        rows = [FIGURE_COLUMNS, ["space group", self.space_group, "", "", ""]]
        outside, errors = self.outside_data, self.model_error or {}

        def add(name: str, path: tuple, unit: str, kind: str, digits: int = 4, factor: float = 1) -> None:
            """`path` leads to the figure among the keys."""
            if (value := _at(self, path)) is not None:
                error = _at(errors, path)
                shown = "" if error is None else f"{factor * error:.2g}"
                is_outside = self.surfaces[path[1]].outside_data if kind == "surfaces" else outside[kind]
                rows.append(
                    [name, f"{factor * value:.{digits}g}", shown, unit, OUTSIDE if is_outside else ""]
                )

        for name in self.conventional_cell:
            add(name, ("conventional_cell", name), "Å" if len(name) == 1 else "degrees", "lattice", 5)
        add("density", ("density",), "g/cm³", "lattice")
        for a, b in _distinct_constants(self.standard_elastic):
            add(f"C{a + 1}{b + 1}", ("standard_elastic", a, b), "GPa", "elastic")
        for key, (name, unit) in MODULI.items():
            add(name, (key,), unit, "elastic")
        add("equation of state: B", ("equation_of_state", "bulk_modulus"), "GPa", "equation_of_state")
        add(
            "equation of state: dB/dP",
            ("equation_of_state", "pressure_derivative"),
            "",
            "equation_of_state",
            3,
        )
        add("highest phonon", ("phonons", "highest"), "THz", "phonons")
        add("heat capacity, 300 K", ("heat_capacity", "values", AT_300_K), "J/(K·mol of atoms)", "phonons")
        expansion = "thermal_expansion", "linear_coefficient", AT_300_K
        add("linear expansion, 300 K", expansion, "10⁻⁶/K", "thermal_expansion", 3, 1e6)
        add("vacancy", ("vacancy_energy",), "eV", "vacancies", 3)
        for plane in self.surfaces:
            add(f"surface ({plane})", ("surfaces", plane, "energy"), "J/m²", "surfaces", 3)
        return rows


@dataclass(frozen=True)
class Conformer:
    energy: float  # eV above the lowest
    free_energy: float  # eV above that conformer's, with the degeneracy
    population: float | None  # None if the model cannot vouch for it
    degeneracy: int  # 2 if its mirror image is another shape of the same molecule
    symmetry_number: int  # with the turns of the free rotors
    free_rotors: list[tuple[int, int]]  # the atoms at the ends of each bond about which a group turns freely
    frequencies: np.ndarray  # cm⁻¹
    infrared_intensities: np.ndarray | None  # km/mol
    positions: np.ndarray
    converged: bool
    outside_data: bool | None


@dataclass(frozen=True)
class MoleculeErrors:
    """The last four are those of the thermal parts alone, since no energy has a meaning by itself."""

    conformer_energies: np.ndarray
    populations: np.ndarray
    frequencies: np.ndarray
    infrared_intensities: np.ndarray | None
    zero_point_energy: float
    enthalpy: float
    entropy: float
    free_energy: float


@dataclass(frozen=True, eq=False)
class MoleculeProperties(Result):
    formula: str
    smiles: str | None
    multiplicity: int
    temperature: float
    energy: float  # This, the zero-point energy and the spectrum are those of the lowest conformer.
    zero_point_energy: float
    enthalpy: float
    entropy: float
    free_energy: float
    frequencies: np.ndarray
    infrared_intensities: np.ndarray | None
    conformers: list[Conformer]
    model_error: MoleculeErrors | None

    def table(self) -> list[list[str]]:
        rows, errors = [FIGURE_COLUMNS], self["model_error"] or {}

        def add(
            name: str, value: float, decimals: int, path: tuple, unit: str, factor: float = 1, note: str = ""
        ) -> None:
            error = _at(errors, path)
            rows.append(
                [
                    name,
                    f"{factor * value:z.{decimals}f}",
                    "" if error is None else f"{factor * error:.{decimals}f}",
                    unit,
                    note,
                ]
            )

        add("energy", self.energy, 4, ("energy",), "eV")
        add("zero-point energy", self.zero_point_energy, 4, ("zero_point_energy",), "eV")
        add(f"enthalpy at {self.temperature:g} K", self.enthalpy, 4, ("enthalpy",), "eV")
        add("entropy at 1 atm", self.entropy, 1, ("entropy",), "J/(K·mol)", units.mol / units.J)
        add("free energy", self.free_energy, 4, ("free_energy",), "eV")
        for k, each in enumerate(self.conformers):
            note = OUTSIDE if each.outside_data else "" if each.converged else "no minimum"
            add(f"conformer {k + 1}", each.energy, 1, ("conformer_energies", k), "meV", 1000, note)
            if each.population is not None:
                add("  population", each.population, 1, ("populations", k), "%", 100)
        for k, frequency in enumerate(self.frequencies):
            strength = (
                "" if self.infrared_intensities is None else f"{self.infrared_intensities[k]:.1f} km/mol"
            )
            add(f"mode {k + 1}", frequency, 1, ("frequencies", k), "cm⁻¹", note=strength)
        return rows


def _at(nested: Any, path: tuple) -> Any:
    """What lies under these keys and indices, or None."""
    try:
        return reduce(getitem, path, nested)
    except (KeyError, IndexError, TypeError):
        return None


def _distinct_constants(elastic: np.ndarray) -> Iterator[tuple[int, int]]:
    """Those that are not about 0, and that do not repeat an earlier one of their kind."""
    resolution = LEAST_SHOWN * abs(elastic).max()
    seen: list[tuple] = []
    for a, b in zip(*np.triu_indices(6), strict=True):
        kind, value = (a == b, a < 3, b < 3), elastic[a, b]
        is_repeat = any(kind == other and abs(value - earlier) < resolution / 10 for other, earlier in seen)
        if abs(value) > resolution and not is_repeat:
            seen.append((kind, value))
            yield int(a), int(b)
