"""What `properties` finds for a crystal or a molecule. docs/properties.md gives the units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from ase import units

from symmforce.results import Figure, Result, Shown, under_key

TEMPERATURE_STEP = 10.0  # The thermal properties are given at multiples of this many K.
OUTSIDE = "outside the data"
MODULI = "bulk_modulus", "shear_modulus", "youngs_modulus", "poissons_ratio"
LEAST_SHOWN = 0.002  # An elastic constant under this share of the largest gets no row.
# These figures rest on the structures of another, whose entry in `outside_data` holds for them.
RESTS_ON = dict.fromkeys([*MODULI, "standard_elastic"], "elastic") | {
    "conventional_cell": "lattice",
    "density": "lattice",
    "heat_capacity": "phonons",
    "vacancy_energy": "vacancies",
}


def _at_300_k(curve: np.ndarray) -> dict[str, tuple[int]]:
    index = round(300 / TEMPERATURE_STEP)
    return {"300 K": (index,)} if index < len(curve) else {}


def _distinct_constants(elastic: np.ndarray) -> dict[str, tuple[int, int]]:
    """Return those that are not about 0, and that do not repeat an earlier one of their kind."""
    resolution = LEAST_SHOWN * abs(elastic).max()
    seen: list[tuple] = []
    shown = {}
    for a, b in zip(*np.triu_indices(6), strict=True):
        kind, value = (a == b, a < 3, b < 3), elastic[a, b]
        is_repeat = any(kind == other and abs(value - earlier) < resolution / 10 for other, earlier in seen)
        if abs(value) > resolution and not is_repeat:
            seen.append((kind, value))
            shown[f"C{a + 1}{b + 1}"] = int(a), int(b)
    return shown


@dataclass(frozen=True)
class BirchMurnaghan:
    volume: float
    bulk_modulus: Annotated[float, Shown("equation of state: B", "GPa", 4)]
    pressure_derivative: Annotated[float, Shown("equation of state: dB/dP", "", 3)]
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
    highest: Annotated[float, Shown("highest phonon", "THz", 4)]
    lo_to_splitting: bool
    special_points: dict[str, np.ndarray]
    bands: list[BandSegment]
    density_of_states: DensityOfStates


@dataclass(frozen=True)
class HeatCapacity:
    temperatures: np.ndarray
    values: Annotated[np.ndarray, Shown("heat capacity, {key}", "J/(K·mol of atoms)", 4, at=_at_300_k)]


@dataclass(frozen=True)
class ThermalExpansion:
    temperatures: np.ndarray
    volumes: np.ndarray
    linear_coefficient: Annotated[
        np.ndarray, Shown("linear expansion, {key}", "10⁻⁶/K", 3, 1e6, at=_at_300_k)
    ]


@dataclass(frozen=True)
class Vacancy:
    element: str
    multiplicity: int
    removal_energy: float
    converged: bool
    outside_data: bool | None  # None for a model that has no uncertainty


@dataclass(frozen=True)
class Surface:
    energy: Annotated[float | None, Shown("surface ({key})", "J/m²", 3)]
    converged: bool
    outside_data: bool | None


@dataclass(frozen=True, eq=False)
class CrystalProperties(Result):
    formula: str
    space_group: Annotated[str, Shown("space group")]
    lattice: np.ndarray
    conventional_cell: Annotated[dict[str, float], Shown("{key}", "Å", 5)]
    density: Annotated[float, Shown("density", "g/cm³", 4)]
    energy_per_atom: float
    elastic: np.ndarray | None
    # These are in the axes of the conventional cell, as tables give them.
    standard_elastic: Annotated[np.ndarray | None, Shown("{key}", "GPa", 4, at=_distinct_constants)]
    bulk_modulus: Annotated[float | None, Shown("bulk modulus", "GPa", 4)]
    shear_modulus: Annotated[float | None, Shown("shear modulus", "GPa", 4)]
    youngs_modulus: Annotated[float | None, Shown("Young's modulus", "GPa", 4)]
    poissons_ratio: Annotated[float | None, Shown("Poisson's ratio", "", 4)]
    equation_of_state: Annotated[BirchMurnaghan | None, Shown()]
    phonons: Annotated[PhononSpectrum | None, Shown()]
    heat_capacity: Annotated[HeatCapacity | None, Shown()]
    thermal_expansion: Annotated[ThermalExpansion | None, Shown()]
    vacancy_energy: Annotated[float | None, Shown("vacancy", "eV", 3)]
    vacancies: list[Vacancy]
    surfaces: Annotated[dict[str, Surface], Shown()]
    outside_data: dict[str, bool | None]
    uncertainty: dict[str, float | None]
    model_error: dict[str, Any] | None  # with the keys and the shapes of the figures above

    def figures(self) -> Iterator[Figure]:
        for each in super().figures():
            name = each.path[0]
            is_outside = self.outside_data.get(RESTS_ON.get(name, name))
            if name == "surfaces":
                is_outside = self.surfaces[each.path[1]].outside_data
            unit = "degrees" if each.label in ("alpha", "beta", "gamma") else each.unit
            yield each._replace(unit=unit, note=OUTSIDE if is_outside else "")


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
    # The energy, the zero-point energy and the spectrum are those of the lowest conformer.
    energy: Annotated[float, Shown("energy", "eV", 8)]
    zero_point_energy: Annotated[float, Shown("zero-point energy", "eV", 5)]
    enthalpy: Annotated[float, Shown("enthalpy at {temperature:g} K", "eV", 8)]
    entropy: Annotated[float, Shown("entropy at 1 atm", "J/(K·mol)", 4, units.mol / units.J)]
    free_energy: Annotated[float, Shown("free energy", "eV", 8)]
    frequencies: np.ndarray
    infrared_intensities: np.ndarray | None
    conformers: list[Conformer]
    model_error: MoleculeErrors | None

    def figures(self) -> Iterator[Figure]:
        yield from super().figures()
        for k, each in enumerate(self.conformers):
            note = OUTSIDE if each.outside_data else "" if each.converged else "no minimum"
            yield Figure(f"conformer {k + 1}", each.energy, "meV", 4, 1000, ("conformer_energies", k), note)
            if each.population is not None:
                yield Figure("  population", each.population, "%", 3, 100, ("populations", k))
        for k, frequency in enumerate(self.frequencies):
            note = "" if self.infrared_intensities is None else f"{self.infrared_intensities[k]:.1f} km/mol"
            yield Figure(f"mode {k + 1}", frequency, "cm⁻¹", 5, path=("frequencies", k), note=note)
