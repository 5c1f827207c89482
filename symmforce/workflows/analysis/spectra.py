"""The vibrational and the infrared spectrum, and the transport that the logs' currents give."""

import math
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols
from scipy import fft

from symmforce.dynamics.logs import STRESS_COLUMNS, vector_columns
from symmforce.workflows.analysis.reading import Columns
from symmforce.workflows.analysis.series import (
    BLOCKS,
    TOO_SHORT,
    Estimate,
    green_kubo,
    is_aliased,
    over_blocks,
    power_spectrum,
)

SHORTEST_SEGMENT, LONGEST_SEGMENT = 32, 1024  # samples
SAMPLE_ATOMS = 200  # of each element, whose velocities are kept for one segment
WAVENUMBER = 1e15 / (100 * units._c)  # cm⁻¹ in 1/fs


class Spectrum:
    """Welch's mean over half-overlapping segments of several series. It holds one segment at a time."""

    def __init__(self, samples: int, spacing: float) -> None:
        self._length = min(samples // BLOCKS * 2, LONGEST_SEGMENT) // 2 * 2
        self._spacing, self._samples, self._added = spacing, samples, 0
        self._segment: list[list[np.ndarray]] = []
        self._blocks: dict[int, list[Any]] = {}  # the number of segments in each, and their sum

    def add(self, series: list[np.ndarray]) -> None:
        """One sample of each series."""
        if self._length < SHORTEST_SEGMENT:
            return
        self._segment.append(series)
        self._added += 1
        if len(self._segment) == self._length:
            powers = [
                power_spectrum(np.array(one), self._spacing) for one in zip(*self._segment, strict=True)
            ]
            count, total = self._blocks.get(
                block := (self._added - self._length // 2) * BLOCKS // self._samples, (0, 0)
            )
            self._blocks[block] = [count + 1, total + np.array(powers)]
            del self._segment[: self._length // 2]

    def results(self, names: list[str], factor: float, flag: str) -> dict[str, Any]:
        """`flag` is the option of `md` that says how often the series are sampled."""
        if not self._blocks:
            return {"note": TOO_SHORT}
        value, error = over_blocks(
            factor * np.array([total / count for count, total in self._blocks.values()])
        )
        if any(map(is_aliased, value)):
            return {"note": sparse(flag, self._spacing)}
        curves = {name: {"value": value[k], "error": error[k]} for k, name in enumerate(names)}
        return {
            "note": None,
            "wavenumbers": WAVENUMBER * fft.rfftfreq(self._length, self._spacing),
            "curves": curves,
        }


def sparse(flag: str, spacing: float) -> str:
    return f"samples {spacing:g} fs apart are too sparse; run md with a lower {flag}"


class Vibrations:
    """Each element's density of states, from its velocities. Each curve's area is 3, the modes of an atom."""

    def __init__(self, example: Atoms, frames: int, spacing: float) -> None:
        numbers = np.unique(example.numbers)
        members = [np.flatnonzero(example.numbers == number) for number in numbers]
        self._chosen = [atoms[:: math.ceil(len(atoms) / SAMPLE_ATOMS)] for atoms in members]
        self._names = [chemical_symbols[number] for number in numbers]
        self._spectrum = Spectrum(frames, spacing)
        self._has_momenta = True

    def add(self, index: int, atoms: Atoms) -> None:
        self._has_momenta &= np.shape(atoms.arrays.get("momenta", ())) == (len(atoms), 3)
        if self._has_momenta:
            self._spectrum.add([atoms.arrays["momenta"][chosen] for chosen in self._chosen])

    def results(self) -> dict[str, Any]:
        found = self._spectrum.results(self._names, 1.0, "--interval")
        for curve in found.get("curves", {}).values():
            area = curve["value"].sum() * found["wavenumbers"][1] or 1
            curve |= {name: 3 * values / area for name, values in curve.items()}
        return {
            "vibrational_spectrum": found if self._has_momenta else {"note": "the frames have no momenta"}
        }


def infrared(log: Columns, spacing: float, temperature: float, volume: float | None) -> dict[str, Any]:
    """The absorption coefficient times the refractive index in cm⁻¹ or, without a volume, a cross section.

    α·n = ∫₀^∞ ⟨J(0)·J(t)⟩·cos(ωt) dt / (3·ε₀·c·V·kT), with J the current Σ Z·v.
    """
    currents = np.transpose([log[name] for name in vector_columns("current")])
    spectrum = Spectrum(len(currents), spacing)
    for current in currents:
        spectrum.add([current])
    square_metres = (units._e * 1e-10) ** 2 / 1e-15 / (3 * units._eps0 * units._c * units._k * temperature)
    factor = square_metres * 1e20 if volume is None else square_metres / (volume * 1e-30) / 100
    return spectrum.results(["all"], factor, "--dipole-interval") | {
        "unit": "Å²" if volume is None else "cm⁻¹"
    }


def viscosity(log: Columns, spacing: float, temperature: float, volume: float) -> dict[str, Any]:
    """mPa·s: V/kT · ∫₀^∞ ⟨σ(0)·σ(t)⟩ dt, over the five independent shear stresses."""
    xx, yy, zz, *shears = (log[name] for name in STRESS_COLUMNS)
    series = np.transpose([*shears, (xx - yy) / 2, (xx + yy - 2 * zz) / math.sqrt(12)])
    factor = 1e3 * volume * 1e-30 * 1e18 * 1e-15 / (units._k * temperature)
    return _scaled(*green_kubo(series, spacing, sparse("--log-interval", spacing)), factor)


def thermal_conductivity(log: Columns, spacing: float, temperature: float, volume: float) -> dict[str, Any]:
    """W/(m·K): ∫₀^∞ ⟨J(0)·J(t)⟩ dt / (V·kT²), as the mean over the axes.

    A fit first removes what the current shares with the elements' flows, which is energy that they carry.
    """
    heat = np.transpose([log[name] for name in vector_columns("heat")])
    elements = [name.removesuffix("_x") for name in log if name.startswith("flow_") and name.endswith("_x")]
    if len(elements) > 1:
        flows = np.array([[log[name] for name in vector_columns(element)] for element in elements])
        flows = flows.T.reshape(heat.size, -1)
        heat = heat - (flows @ np.linalg.lstsq(flows, heat.ravel(), rcond=1e-6)[0]).reshape(heat.shape)
    factor = (units._e * 1e-10) ** 2 / 1e-15 / (volume * 1e-30 * units._k * temperature**2)
    return _scaled(*green_kubo(heat, spacing, sparse("--heat-interval", spacing)), factor)


def _scaled(estimate: Estimate, curve: dict[str, Any] | None, factor: float) -> dict[str, Any]:
    running = curve and curve | {name: factor * curve[name] for name in ("value", "error")}
    return vars(estimate.scaled(factor)) | {"running_integral": running}
