"""What `analyze` finds. docs/analysis.md gives the units."""

from dataclasses import dataclass

import numpy as np

from symmforce.results import FIGURE_COLUMNS, Estimate, Prediction, Result, figure_row, optional

MEANS = {"temperature": "K", "pressure": "GPa", "potential_energy": "eV", "volume": "Å³", "density": "g/cm³"}
TRANSPORT = {"viscosity": "mPa·s", "thermal_conductivity": "W/(m·K)"}
SPECTRA = "vibrational_spectrum", "infrared_spectrum"
PEAKS_PER_ROW = 4
MAX_PAIRS = 21  # that get a panel, and rows of the table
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
    nernst_einstein: Prediction  # mS/cm
    collective: Prediction
    haven_ratio: Estimate  # the first over the second
    charges: dict[str, float]

    def rows(self) -> list[list[str]]:
        return [
            figure_row("ionic conductivity, Nernst–Einstein", self.nernst_einstein, "mS/cm"),
            figure_row("ionic conductivity, collective", self.collective, "mS/cm"),
            figure_row("Haven ratio", self.haven_ratio, ""),
        ]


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


@dataclass(frozen=True)
class Stretch:
    """The figures of one part of a ramp."""

    temperature: Estimate
    pressure: Estimate
    potential_energy: Estimate
    volume: Estimate
    density: Estimate
    diffusion: dict[str, Diffusion]
    ionic_conductivity: Conduction | None
    viscosity: Transport | None
    thermal_conductivity: Transport | None

    def figures(self) -> dict[tuple[str, str], Estimate]:
        """Return those that are shown against the temperature, by their names and units."""
        figures = {(name, MEANS[name]): getattr(self, name) for name in ("potential_energy", "density")}
        figures |= {(f"diffusion of {name}", "Å²/ps"): each for name, each in self.diffusion.items()}
        figures |= {(name, unit): getattr(self, name) for name, unit in TRANSPORT.items()}
        if self.ionic_conductivity:
            figures["ionic conductivity, Nernst–Einstein", "mS/cm"] = self.ionic_conductivity.nernst_einstein
        is_shown = {key: each and each.value is not None for key, each in figures.items()}
        return {
            key: each for key, each in figures.items() if is_shown[key] and (key[0] in MEANS or not each.note)
        }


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
    heat_capacity: Prediction | None = optional()
    short_range_order: dict[str, list[Shell]] | None = optional()
    swap_acceptance: float | None = optional()
    ionic_conductivity: Conduction | None = optional()
    infrared_spectrum: Spectrum | None = optional()
    viscosity: Transport | None = optional()
    thermal_conductivity: Transport | None = optional()
    molecules: dict[str, Molecule] | None = optional()
    ramp: list[Stretch] | None = optional()

    def table(self) -> list[list[str]]:
        """Figures that the system does not have, such as a molecule's density, get no row."""
        rows = [FIGURE_COLUMNS, ["settled from", f"{self.settled_from:.4g}", "", "ps", ""]]
        for name, unit in MEANS.items():
            if (mean := getattr(self, name)).value is not None:
                rows.append(figure_row(name, mean, unit))
        if self.heat_capacity and self.heat_capacity.value is not None:
            rows.append(figure_row("heat capacity", self.heat_capacity, "J/(K·mol of atoms)"))
        if self.swap_acceptance is not None:
            rows.append(["swaps accepted", f"{100 * self.swap_acceptance:.2g}", "", "%", ""])
            rows += self.order_rows()
        for element, diffusion in self.diffusion.items():
            if element in self.msd:
                rows.append(figure_row(f"diffusion of {element}", diffusion, "Å²/ps"))
            if diffusion.infinite_cell:
                rows.append(
                    figure_row("  in an infinite cell (Yeh–Hummer)", diffusion.infinite_cell, "Å²/ps")
                )
        for formula, molecule in list((self.molecules or {}).items())[:MAX_PAIRS]:
            charge = f", of charge {molecule.charge:+g}" if molecule.charge else ""
            rows.append(
                figure_row(f"diffusion of {molecule.count} {formula}{charge}", molecule.diffusion, "Å²/ps")
            )
        if self.ionic_conductivity:
            rows += self.ionic_conductivity.rows()
        for pair, shell in list(self.coordination.items())[: 2 * MAX_PAIRS]:
            center, other = pair.split("-")
            if shell.radius and self.density.value:
                rows.append(figure_row(f"{other} around {center}", shell, f"within {shell.radius:.2f} Å"))
        for name, unit in TRANSPORT.items():
            if figure := getattr(self, name):
                rows.append(figure_row(name, figure, unit))
        for name in SPECTRA:
            if (spectrum := getattr(self, name)) and self.swap_acceptance is None:
                peaks = [] if spectrum.peaks is None else [f"{peak:.0f}" for peak in spectrum.peaks]
                for line in range(0, len(peaks) or 1, PEAKS_PER_ROW):
                    title = "" if line else f"peaks of the {name.replace('_', ' ')}"
                    shown = " ".join(peaks[line : line + PEAKS_PER_ROW])
                    rows.append([title, shown, "", "cm⁻¹" if peaks else "", spectrum.note or ""])
        for stretch in self.ramp or ():
            at = f"{stretch.temperature.value or 0:.0f} K"
            rows += [
                figure_row(f"{at}: {name}", each, unit) for (name, unit), each in stretch.figures().items()
            ]
        return rows

    def order_rows(self) -> list[list[str]]:
        rows = []
        for pair, shells in list((self.short_range_order or {}).items())[:MAX_PAIRS]:
            for number, shell in enumerate(shells, 1):
                rows.append(
                    figure_row(f"order of {pair}, shell {number}", shell, f"within {shell.radius:.2f} Å")
                )
        return rows


@dataclass(frozen=True)
class Extrapolation(Prediction):
    interval: tuple[float, float] | None = None  # that holds the value with a probability of 95%


@dataclass(frozen=True)
class ExtrapolatedConduction(Conduction):
    """At `ROOM_TEMPERATURE`."""

    activation_energy: Prediction


@dataclass(frozen=True, eq=False)
class Arrhenius(Result):
    """Runs of one material at several temperatures."""

    temperatures: list[float]
    activation_energy: dict[str, Prediction]
    diffusion_at_300K: dict[str, Extrapolation]
    bends: dict[str, bool | None]  # None for only two temperatures
    runs: list[Analysis]
    ionic_conductivity: ExtrapolatedConduction | None = optional()

    def table(self) -> list[list[str]]:
        def at(temperature: float, rows: list[list[str]]) -> list[list[str]]:
            return [[f"{temperature:.0f} K: {name}", *cells] for name, *cells in rows]

        rows, extrapolated = [FIGURE_COLUMNS], []
        for element, energy in self.activation_energy.items():
            rows.append(figure_row(f"activation energy of {element}", energy, "eV"))
            extrapolated.append(
                figure_row(f"diffusion of {element}", self.diffusion_at_300K[element], "Å²/ps")
            )
        if self.ionic_conductivity:
            rows.append(
                figure_row("activation energy of σ·T", self.ionic_conductivity.activation_energy, "eV")
            )
            extrapolated += self.ionic_conductivity.rows()
        rows += at(ROOM_TEMPERATURE, extrapolated)
        for temperature, run in zip(self.temperatures, self.runs, strict=True):
            own = [
                figure_row(f"diffusion of {name}", diffusion, "Å²/ps")
                for name, diffusion in run.diffusion.items()
                if name in self.activation_energy or diffusion.value is None or diffusion.note is None
            ]
            if run.ionic_conductivity:
                own += run.ionic_conductivity.rows()
            if run.swap_acceptance is not None and run.heat_capacity:
                own += [
                    figure_row("heat capacity", run.heat_capacity, "J/(K·mol of atoms)"),
                    *run.order_rows(),
                ]
            rows += at(temperature, own)
        return rows
