"""From runs at several temperatures to activation energies, and to room temperature."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import units
from scipy.stats import chi2

from symmforce.results import Estimate, Prediction
from symmforce.workflows.analyze.results import (
    ROOM_TEMPERATURE,
    Analysis,
    Arrhenius,
    ExtrapolatedConduction,
    Extrapolation,
)

BENT = 0.01  # A straight line is refused if its points would scatter so far by chance less often than this.
DISTINCT = 1.02  # the least ratio of two temperatures that give a slope


class Line(NamedTuple):
    activation_energy: Prediction
    extrapolation: Extrapolation
    bends: bool | None


def fit_line(temperatures: Sequence[float], figures: Sequence[Prediction], power: int = 0) -> Line | None:
    """ln(figure · T^power) against 1/kT, by weighted least squares.

    None without two temperatures that have it.
    """
    rows = [
        (temperature, each.value, each.error, each.model_error)
        for temperature, each in zip(temperatures, figures, strict=True)
        if each.note is None and each.value and each.error
    ]
    kelvins, values, errors, model_errors = np.array(rows, float).reshape(-1, 4).T
    if len(rows) < 2 or kelvins.max() < DISTINCT * kelvins.min():
        return None
    inverse = (1 / kelvins - 1 / ROOM_TEMPERATURE) / units.kB
    logs, weights = np.log(values * (kelvins / ROOM_TEMPERATURE) ** power), values / errors
    (slope, intercept), covariance = np.polyfit(inverse, logs, 1, w=weights, cov="unscaled")
    misfit = np.sum((weights * (logs - slope * inverse - intercept)) ** 2)
    freedom = len(rows) - 2
    bends = bool(chi2.sf(misfit, freedom) < BENT) if freedom else None
    slope_error, spread = np.sqrt(covariance.diagonal() * (misfit / freedom if bends else 1))
    value = math.exp(intercept)
    low, high = value * np.exp([-1.96 * spread, 1.96 * spread])
    barrier_error = float(np.mean(model_errors / values * units.kB * kelvins))
    is_known = math.isfinite(barrier_error)
    note = "the plot bends, so no one line holds" if bends else None
    return Line(
        Prediction(-slope, slope_error, note, model_error=barrier_error if is_known else None),
        Extrapolation(
            value,
            value * spread,
            note,
            (low, high),
            model_error=value * barrier_error / (units.kB * ROOM_TEMPERATURE) if is_known else None,
        ),
        bends,
    )


def arrhenius(temperatures: list[float], runs: list[Analysis]) -> Arrhenius:
    fitted = {
        name: fit_line(temperatures, [run.diffusion[name] for run in runs]) for name in runs[0].diffusion
    }
    lines = {name: line for name, line in fitted.items() if line}
    notes = [
        f"At {kelvin:.0f} K: {note}"
        for kelvin, run in zip(temperatures, runs, strict=True)
        for note in run.notes
    ]
    notes += [
        f"The Arrhenius plot of {name} bends: the mechanism or the phase changes, so do not extrapolate."
        for name, line in lines.items()
        if line.bends
    ]
    if not lines and runs[0].swap_acceptance is None:
        notes.append("No element diffuses at two of the temperatures, so there is no activation energy.")
    return Arrhenius(
        temperatures,
        {name: line.activation_energy for name, line in lines.items()},
        {name: line.extrapolation for name, line in lines.items()},
        {name: line.bends for name, line in lines.items()},
        runs,
        ionic_conductivity=_conduction(temperatures, runs),
        notes=notes,
    )


def _conduction(temperatures: list[float], runs: list[Analysis]) -> ExtrapolatedConduction | None:
    """The runs are seldom long enough to show how the Haven ratio changes, so its mean is taken."""
    found = [
        (kelvin, each)
        for kelvin, run in zip(temperatures, runs, strict=True)
        if (each := run.ionic_conductivity)
    ]
    line = fit_line([kelvin for kelvin, _ in found], [each.nernst_einstein for _, each in found], power=1)
    if line is None:
        return None
    own, charges = line.extrapolation, found[-1][1].charges
    ratios = [(each.haven_ratio.value, each.haven_ratio.error) for _, each in found if each.haven_ratio.value]
    if not ratios:
        missing = found[0][1].haven_ratio.note
        return ExtrapolatedConduction(
            own, Prediction(note=missing), Estimate(note=missing), charges, line.activation_energy
        )
    assert own.value and own.error
    values, errors = np.array(ratios, float).T
    weights = (values / errors) ** 2
    ratio = math.exp(np.average(np.log(values), weights=weights))
    ratio_spread = weights.sum() ** -0.5
    value, spread = own.value / ratio, math.hypot(own.error / own.value, ratio_spread)
    interval = value * math.exp(-1.96 * spread), value * math.exp(1.96 * spread)
    model_error = own.model_error and own.model_error / ratio
    collective = Extrapolation(value, value * spread, own.note, interval, model_error=model_error)
    return ExtrapolatedConduction(
        own, collective, Estimate(ratio, ratio * ratio_spread), charges, line.activation_energy
    )
