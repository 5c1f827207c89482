"""The statistics of time series: where they settle, their means, their spectra and their integrals."""

import math
from typing import Any

import numpy as np
from scipy import fft, signal, special

from symmforce.results import Estimate
from symmforce.workflows.analyze.results import TOO_SHORT, Curve, Transport

BLOCKS = 8  # stretches of a run, whose scatter gives an error bar
LEAST_SAMPLES = 10  # independent ones, for an error bar that means something
# A series is too sparse if the top tenth of its spectrum has over this share of the mean power. For an
# exponential decay, that is where neighbouring samples correlate by a half.
ALIASED = 1 / 3
LEVEL_FREQUENCIES = 32  # Fewer cannot show that a spectrum is level.
RISING = 0.01  # It is not level if chance would make its lowest frequencies so strong this seldom.
# A spectrum's plateau ends where the next bands differ from it by PLATEAU_ERRORS error bars. A mean of under
# FEW_FREQUENCIES is often low by chance, so only a fall counts there, and it takes EARLY_FALL error bars.
PLATEAU_ERRORS = 2.5
FEW_FREQUENCIES = 16
EARLY_FALL = 3.2
NOT_LEVEL = "its integral has not levelled off, so it may be larger; run for longer"


def over_blocks(blocks: np.ndarray) -> tuple[Any, Any]:
    """The mean along the first axis and its standard error, which is NaN for a single block."""
    error = blocks.std(0, ddof=1) / math.sqrt(len(blocks)) if len(blocks) > 1 else np.nan * blocks[0]
    return blocks.mean(0), error


def settling_index(values: np.ndarray) -> tuple[int, bool]:
    """Where to cut the start, and whether the rest has settled.

    The cut gives the rest's mean its least variance as if its samples were independent (White's rule MSER),
    and takes at most half. The rest has not settled if a still later cut would do far better.
    """
    if len(values) < 2 * LEAST_SAMPLES:
        return len(values) // 4, True
    backwards = (values - values[len(values) // 2 :].mean())[::-1]
    counts = np.arange(1, len(values) + 1)
    variances = np.cumsum(backwards**2) / counts - (np.cumsum(backwards) / counts) ** 2
    scores = (variances / counts)[::-1]
    cut = int(scores[: len(values) // 2 + 1].argmin())
    return cut, bool(scores[: 3 * len(values) // 4].min() >= 0.7 * scores[cut])


def mean_of(values: np.ndarray) -> Estimate:
    """The error allows for the correlation, which is summed up to its first zero."""
    mean, count = float(values.mean()), len(values)
    if count > 1 and np.ptp(values) <= 1e-12 * abs(mean):
        return Estimate(mean, 0.0)
    if count < 3:
        return Estimate(mean, None, TOO_SHORT)
    correlation = signal.correlate(values - mean, values - mean, method="fft")[count - 1 :]
    correlation /= correlation[0]
    samples = count / (2 * correlation[: np.argmax(correlation <= 0)].sum() - 1)
    error = float(values.std(ddof=1)) / math.sqrt(samples)
    return Estimate(mean, error, TOO_SHORT if samples < LEAST_SAMPLES else None)


def power_spectrum(series: np.ndarray, spacing: float) -> np.ndarray:
    """Return for series (samples, ...) the sum of their ∫₀^∞ ⟨x(0)·x(t)⟩·cos(ωt) dt at `fft.rfftfreq`."""
    window = signal.get_window("hann", len(series))
    columns = series.reshape(len(series), -1)
    return (
        np.square(abs(fft.rfft(window[:, None] * columns, axis=0))).sum(1) * spacing / (2 * window @ window)
    )


def is_aliased(power: np.ndarray) -> bool:
    return bool(power[-max(1, len(power) // 10) :].mean() > ALIASED * power.mean())


def green_kubo(series: np.ndarray, spacing: float, sparse: str) -> Transport:
    """∫₀^∞ ⟨x(0)·x(t)⟩ dt for series (samples, components) alike.

    It is half the spectrum at zero frequency. That is the mean over the lowest frequencies, whose number
    doubles for as long as the next as many agree with it. The last doubling is then undone, since it already
    holds a bias. `sparse` is the note for series that are sampled too seldom.
    """
    count, components = series.shape
    if count < 64:
        return Transport(note=TOO_SHORT)
    series = series - series.mean(0)
    if not series.any():
        return Transport(note="its current does not fluctuate")
    power = np.square(abs(fft.rfft(series, axis=0)[1:])).mean(1) * spacing / (2 * count)
    if is_aliased(power):
        return Transport(note=sparse)
    used = 2
    while 2 * used <= len(power):
        if _plateau_ends(power, used, components):
            break
        used *= 2
    used //= 2
    value = float(power[:used].mean())
    if used < 4:  # The spectrum has not levelled off.
        return Transport(note=TOO_SHORT)

    lags = min(count // used, count // BLOCKS)
    blocks = series[: count // BLOCKS * BLOCKS].reshape(BLOCKS, -1, components)
    length = blocks.shape[1]
    sums = fft.irfft(np.square(abs(fft.rfft(blocks, 2 * length, axis=1))).mean(2))[:, : lags // 2 + 1]
    correlations = sums / (length - np.arange(sums.shape[1]))
    integrals = spacing * (correlations.cumsum(1) - (correlations + correlations[:, :1]) / 2)
    shown = slice(None, None, integrals.shape[1] // 400 + 1)
    times = spacing / 1000 * np.arange(integrals.shape[1])[shown]
    running = Curve(*over_blocks(integrals[:, shown]), time=times)
    note = None if _is_level(power[:used], components) else NOT_LEVEL
    return Transport(value, value / math.sqrt(used * components), note, running)


def _plateau_ends(power: np.ndarray, used: int, components: int) -> bool:
    """Say whether it ends after the `used` frequencies. A real slope goes on beyond the next band."""
    bands = np.array([power[used : 2 * used].mean(), power[used : 4 * used].mean()])
    error = math.sqrt(2 / (used * components))
    falls = np.log(power[:used].mean() / bands) / error
    if used < FEW_FREQUENCIES:
        return bool((falls > EARLY_FALL).all())
    return bool((abs(falls) > PLATEAU_ERRORS).all())


def _is_level(power: np.ndarray, components: int) -> bool:
    """An integral that still rises at long times has a spectrum that still rises towards zero frequency."""
    if len(power) < LEVEL_FREQUENCIES:
        return False
    counts = 2 ** np.arange(int(math.log2(len(power))) - 1)
    lowest, upper = power.cumsum()[counts - 1] / counts, power[len(power) // 2 :]
    chances = special.fdtrc(2 * components * counts, 2 * components * len(upper), lowest / upper.mean())
    return bool(chances.min() > RISING)
