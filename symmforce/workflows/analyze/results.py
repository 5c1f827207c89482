"""What `analyze` finds. docs/analysis.md gives the units."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from symmforce.results import Estimate, Figure, Prediction, Result, Shown, declared_figures, optional

TRANSPORT = "viscosity", "thermal_conductivity"
SPECTRA = "vibrational_spectrum", "infrared_spectrum"
PEAKS_PER_ROW = 4
MAX_PAIRS = 21  # At most this many get a panel, and rows of the table.
ROOM_TEMPERATURE = 300.0  # K
TOO_SHORT = "the run is too short"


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
class Diffusion(Prediction):
    window: tuple[float, float] | None = None  # the first and the last lag of the fit, in ps
    infinite_cell: Estimate | None = optional()  # of a liquid, with Yeh and Hummer's correction


@dataclass(frozen=True)
class Molecule:
    """The molecules or molecular ions of one formula."""

    count: int
    charge: float | None
    diffusion: Diffusion  # of their centres of mass


@dataclass(frozen=True)
class Shell(Prediction):
    """Warren and Cowley's parameter of one shell of neighbours."""

    radius: float | None = None  # Å, at which it ends


@dataclass(frozen=True)
class Conduction:
    nernst_einstein: Annotated[Prediction, Shown("ionic conductivity, Nernst–Einstein", "mS/cm")]
    collective: Annotated[Prediction, Shown("ionic conductivity, collective", "mS/cm")]
    haven_ratio: Annotated[Estimate, Shown("Haven ratio")]
    charges: dict[str, float]


@dataclass(frozen=True)
class Transport(Estimate):
    running_integral: Curve | None = None


@dataclass(frozen=True)
class Spectrum:
    note: str | None
    wavenumbers: np.ndarray | None = optional()  # cm⁻¹
    curves: dict[str, Curve] | None = optional()
    unit: str | None = optional()
    peaks: np.ndarray | None = optional()  # cm⁻¹, of the strongest bands


@dataclass(frozen=True, eq=False)
class Steady:
    """These figures belong to a run at one temperature, and to each part of a ramp."""

    temperature: Annotated[Estimate, Shown("temperature", "K")]
    pressure: Annotated[Estimate, Shown("pressure", "GPa")]
    potential_energy: Annotated[Estimate, Shown("potential energy", "eV")]
    volume: Annotated[Estimate, Shown("volume", "Å³")]
    density: Annotated[Estimate, Shown("density", "g/cm³")]
    diffusion: Annotated[dict[str, Diffusion], Shown("diffusion of {key}", "Å²/ps")]
    ionic_conductivity: Annotated[Conduction | None, Shown()] = optional()
    viscosity: Annotated[Transport | None, Shown("viscosity", "mPa·s")] = optional()
    thermal_conductivity: Annotated[Transport | None, Shown("thermal conductivity", "W/(m·K)")] = optional()


@dataclass(frozen=True)
class Stretch(Steady):
    """The figures of one part of a ramp."""

    keeps_empty_keys = True

    def figures(self) -> list[Figure]:
        """Return those that are shown against the temperature."""
        means = declared_figures(self, "potential_energy", "density")
        others = declared_figures(self, "diffusion", "ionic_conductivity", *TRANSPORT)
        sound = [
            each
            for each in others
            if not each.value.note and each.path[-1] not in ("collective", "haven_ratio")
        ]
        return [each for each in (*means, *sound) if each.value.value is not None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Analysis(Result, Steady):
    settled_from: Annotated[float, Shown("settled from", "ps", 4)]
    frames: int
    rdf: dict[str, Curve]
    coordination: dict[str, Coordination]
    msd: dict[str, Curve]
    vibrational_spectrum: Spectrum
    history: dict[str, np.ndarray]
    heat_capacity: Annotated[Prediction | None, Shown("heat capacity", "J/(K·mol of atoms)")] = optional()
    short_range_order: dict[str, list[Shell]] | None = optional()
    swap_acceptance: Annotated[float | None, Shown("swaps accepted", "%", 2, 100)] = optional()
    infrared_spectrum: Spectrum | None = optional()
    molecules: dict[str, Molecule] | None = optional()
    ramp: list[Stretch] | None = optional()

    def figures(self) -> Iterator[Figure]:
        """Figures that the system does not have, such as a molecule's density, get no row."""
        yield from declared_figures(self, "settled_from")
        means = "temperature", "pressure", "potential_energy", "volume", "density", "heat_capacity"
        yield from (each for each in declared_figures(self, *means) if each.value.value is not None)
        if self.swap_acceptance is not None:
            yield from (*declared_figures(self, "swap_acceptance"), *self.order_figures())
        for each in declared_figures(self, "diffusion"):
            if each.path[-1] in self.msd:
                yield each
            if each.value.infinite_cell:
                yield Figure("  in an infinite cell (Yeh–Hummer)", each.value.infinite_cell, each.unit)
        for formula, molecule in list((self.molecules or {}).items())[:MAX_PAIRS]:
            charge = f", of charge {molecule.charge:+g}" if molecule.charge else ""
            yield Figure(f"diffusion of {molecule.count} {formula}{charge}", molecule.diffusion, "Å²/ps")
        yield from declared_figures(self, "ionic_conductivity", *TRANSPORT)
        for pair, shell in list(self.coordination.items())[: 2 * MAX_PAIRS]:
            center, other = pair.split("-")
            if shell.radius and self.density.value:
                yield Figure(f"{other} around {center}", shell, f"within {shell.radius:.2f} Å")
        for name in SPECTRA:
            if (spectrum := getattr(self, name)) and self.swap_acceptance is None:
                peaks = [] if spectrum.peaks is None else [f"{peak:.0f}" for peak in spectrum.peaks]
                for line in range(0, len(peaks) or 1, PEAKS_PER_ROW):
                    title = "" if line else f"peaks of the {name.replace('_', ' ')}"
                    shown = " ".join(peaks[line : line + PEAKS_PER_ROW])
                    yield Figure(title, shown, "cm⁻¹" if peaks else "", note=spectrum.note or "")
        for stretch in self.ramp or ():
            yield from _at(stretch.temperature.value or 0, stretch.figures())

    def order_figures(self) -> Iterator[Figure]:
        for pair, shells in list((self.short_range_order or {}).items())[:MAX_PAIRS]:
            for number, shell in enumerate(shells, 1):
                yield Figure(f"order of {pair}, shell {number}", shell, f"within {shell.radius:.2f} Å")


@dataclass(frozen=True)
class Extrapolation(Prediction):
    interval: tuple[float, float] | None = None  # that holds the value with a probability of 95%


@dataclass(frozen=True)
class ExtrapolatedConduction(Conduction):
    """At `ROOM_TEMPERATURE`."""

    activation_energy: Annotated[Prediction, Shown("activation energy of σ·T", "eV")]


@dataclass(frozen=True, eq=False)
class Arrhenius(Result):
    """Runs of one material at several temperatures."""

    temperatures: list[float]
    activation_energy: Annotated[dict[str, Prediction], Shown("activation energy of {key}", "eV")]
    diffusion_at_300K: Annotated[dict[str, Extrapolation], Shown("diffusion of {key}", "Å²/ps")]
    bends: dict[str, bool | None]  # None for only two temperatures
    runs: list[Analysis]
    ionic_conductivity: Annotated[ExtrapolatedConduction | None, Shown()] = optional()

    def figures(self) -> Iterator[Figure]:
        declared = list(super().figures())
        yield from (each for each in declared if "activation_energy" in each.path)
        yield from _at(ROOM_TEMPERATURE, (each for each in declared if "activation_energy" not in each.path))
        for temperature, run in zip(self.temperatures, self.runs, strict=True):
            own = [
                each
                for each in declared_figures(run, "diffusion")
                if each.path[-1] in self.activation_energy or each.value.value is None or not each.value.note
            ]
            own += declared_figures(run, "ionic_conductivity")
            if run.swap_acceptance is not None:
                own += [*declared_figures(run, "heat_capacity"), *run.order_figures()]
            yield from _at(temperature, own)


def _at(temperature: float, figures: Iterable[Figure]) -> Iterator[Figure]:
    return (each._replace(label=f"{temperature:.0f} K: {each.label}") for each in figures)
