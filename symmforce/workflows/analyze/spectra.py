"""The vibrational and the infrared spectrum, and the transport that the logs' currents give."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols
from scipy import fft, signal

from symmforce.dynamics.logs import Columns, vector_columns
from symmforce.workflows.analyze.results import TOO_SHORT, Curve, Spectrum, Transport
from symmforce.workflows.analyze.series import BLOCKS, green_kubo, is_aliased, over_blocks, power_spectrum

SHORTEST_SEGMENT, LONGEST_SEGMENT = 32, 1024  # samples
SAMPLE_ATOMS = 200  # of each element, whose velocities are kept for one segment
MAX_PEAKS, FAINTEST_PEAK = 12, 0.04
SLOWEST_PEAK = 20.0  # cm⁻¹. A slower band is a molecule's turning, and no vibration.
WAVENUMBER = 1e15 / (100 * units._c)  # cm⁻¹ in 1/fs


class Welch:
    """The mean spectrum of half-overlapping segments of several series. It holds one segment at a time."""

    def __init__(self, samples: int, spacing: float) -> None:
        self._length = min(samples // BLOCKS * 2, LONGEST_SEGMENT) // 2 * 2
        self._spacing, self._samples, self._added = spacing, samples, 0
        self._segment: list[Mapping[str, np.ndarray]] = []
        self._counts = np.zeros(BLOCKS)  # the segments in each stretch of the run
        self._powers: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((BLOCKS, self._length // 2 + 1)))

    def add(self, sample: Mapping[str, np.ndarray]) -> None:
        if self._length < SHORTEST_SEGMENT:
            return
        self._segment.append(sample)
        self._added += 1
        if len(self._segment) == self._length:
            block = (self._added - self._length // 2) * BLOCKS // self._samples
            self._counts[block] += 1
            for name in sample:
                series = np.array([each[name] for each in self._segment], float)
                self._powers[name][block] += power_spectrum(series, self._spacing)
            del self._segment[: self._length // 2]

    def spectrum(self, flag: str) -> Spectrum:
        """`flag` is the option of `md` that says how often the series are sampled."""
        if not (is_filled := self._counts > 0).any():
            return Spectrum(TOO_SHORT)
        counts = self._counts[is_filled, None]
        curves = {name: Curve(*over_blocks(sums[is_filled] / counts)) for name, sums in self._powers.items()}
        if any(is_aliased(curve.value) for curve in curves.values()):
            return Spectrum(sparse(flag, self._spacing))
        return Spectrum(
            None, wavenumbers=WAVENUMBER * fft.rfftfreq(self._length, self._spacing), curves=curves
        )


def sparse(flag: str, spacing: float) -> str:
    return f"samples {spacing:g} fs apart are too sparse; run md with a lower {flag}"


def _scaled(curve: Curve, factor: float) -> Curve:
    return replace(curve, value=factor * curve.value, error=factor * curve.error)


def momenta_by_element(atoms: Atoms) -> dict[str, np.ndarray]:
    """The velocities of a sample of the atoms."""
    momenta = {}
    for number in np.unique(atoms.numbers):
        members = np.flatnonzero(atoms.numbers == number)
        momenta[chemical_symbols[number]] = atoms.arrays["momenta"][
            members[:: math.ceil(len(members) / SAMPLE_ATOMS)]
        ]
    return momenta


def density_of_states(spectrum: Spectrum) -> Spectrum:
    """From the spectrum of each element's velocities. Each curve's area becomes 3, the modes of an atom."""
    if spectrum.curves is None or spectrum.wavenumbers is None:
        return spectrum
    width = spectrum.wavenumbers[1]
    curves = {
        name: _scaled(curve, 3 / (curve.value.sum() * width or 1)) for name, curve in spectrum.curves.items()
    }
    return replace(spectrum, curves=curves, peaks=_peaks(spectrum.wavenumbers, curves.values()))


def _peaks(wavenumbers: np.ndarray, curves: Iterable[Curve]) -> np.ndarray:
    """Those of the curves' sum that stand out of its noise, and of the strongest band's height."""
    values, errors = np.sum([(curve.value, np.nan_to_num(curve.error)) for curve in curves], 0)
    places, found = signal.find_peaks(values, prominence=np.maximum(3 * errors, FAINTEST_PEAK * values.max()))
    strongest_first = wavenumbers[places[np.argsort(-found["prominences"])]]
    return np.sort(strongest_first[strongest_first >= SLOWEST_PEAK][:MAX_PEAKS])


def infrared(log: Columns, spacing: float, temperature: float, volume: float | None) -> Spectrum:
    """The absorption coefficient times the refractive index in cm⁻¹ or, without a volume, a cross section.

    α·n = ∫₀^∞ ⟨J(0)·J(t)⟩·cos(ωt) dt / (3·ε₀·c·V·kT), with J the current Σ Z·v. If that is screened by an
    unknown ε∞, only the shape is known.
    """
    is_screened = "current_x" not in log
    columns = vector_columns("screened_current" if is_screened else "current")
    if not log.keys() >= set(columns):
        return Spectrum("the log of the dipole has no current")
    currents = np.transpose([log[name] for name in columns])
    welch = Welch(len(currents), spacing)
    for current in currents:
        welch.add({"all": current})
    spectrum = welch.spectrum("--dipole-interval")
    if spectrum.curves is None:
        return spectrum
    curve = spectrum.curves["all"]
    square_metres = (units._e * 1e-10) ** 2 / 1e-15 / (3 * units._eps0 * units._c * units._k * temperature)
    if is_screened:
        factor, unit = 1 / (curve.value.max() or 1), "relative to the highest band, since the model lacks ε∞"
    elif volume is None:
        factor, unit = square_metres * 1e20, "Å²"
    else:
        factor, unit = square_metres / (volume * 1e-30) / 100, "cm⁻¹"
    assert spectrum.wavenumbers is not None
    return replace(
        spectrum,
        curves={"all": _scaled(curve, factor)},
        unit=unit,
        peaks=_peaks(spectrum.wavenumbers, [curve]),
    )


def viscosity(stresses: np.ndarray, spacing: float, temperature: float, volume: float) -> Transport:
    """mPa·s: V/kT · ∫₀^∞ ⟨σ(0)·σ(t)⟩ dt, over the five independent shears of stresses (samples, 6) in GPa."""
    xx, yy, zz, *shears = stresses.T
    series = np.transpose([*shears, (xx - yy) / 2, (xx + yy - 2 * zz) / math.sqrt(12)])
    factor = 1e3 * volume * 1e-30 * 1e18 * 1e-15 / (units._k * temperature)
    return green_kubo(math.sqrt(factor) * series, spacing, sparse("--sample-interval", spacing))


def thermal_conductivity(log: Columns, spacing: float, temperature: float, volume: float) -> Transport:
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
    return green_kubo(math.sqrt(factor) * heat, spacing, sparse("--heat-interval", spacing))
