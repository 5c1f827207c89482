"""The diffusion constants in the slopes of mean squared displacements."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols
from ase.geometry import minkowski_reduce
from scipy.special import erfc

from symmforce.results import Estimate
from symmforce.workflows.analyze.displacements import BOUND, LONGEST_LAG, Curves, Displacements
from symmforce.workflows.analyze.results import TOO_SHORT, Curve, Diffusion

WINDOW = 3  # The slope is fitted from some lag up to about this many times as much,
SHORTEST_LAG = 0.5  # which is at least SHORTEST_LAG ps, after the atoms' free flight.
# These are slopes of log(displacement²) against log(lag).
LEVEL = 0.5  # Below this, a displacement has levelled off.
RISING = 0.85  # Below this, atoms that have hardly moved are bound.
LINEAR = 0.95, 1.15  # A random walk lies in this range.
BALLISTIC = 1.5  # Above this, the atoms fly freely.
# These are mean squared displacements in Å².
LEFT_ITS_CAGE = 1.5  # An atom of a liquid has then left its neighbours.
SEVERAL_JUMPS = 9.0  # In a solid atoms often jump back, and so need this much.
COLLECTIVE_PRECISION = 0.15  # as a share of the charges' collective diffusion
# The error of a jump's barrier is about the work of an atom's uncertainty over this many Å.
JUMP_LENGTH = 0.25
LIQUID_JUMP_LENGTH = 0.08  # A liquid's atoms meet many unlike barriers, whose errors mostly cancel.


class Motions(NamedTuple):
    """An atom of a molecule also turns with it, which is no diffusion. So it has its molecule's figures."""

    msd: dict[str, Curve]  # by element
    diffusion: dict[str, Diffusion]  # by element
    of_species: list[Diffusion]
    is_liquid: bool


def motions_of(displacements: Displacements, example: Atoms, temperature: float | None) -> Motions:
    species = displacements.species
    shares: dict[str, dict[int, int]] = {}  # for each element, its atoms in a unit of each species
    for number in np.unique(example.numbers):
        counts = {k: int(np.sum(example.numbers[each.atoms[0]] == number)) for k, each in enumerate(species)}
        if any(counts.values()):
            shares[chemical_symbols[number]] = {k: count for k, count in counts.items() if count}
    if not displacements.dimensions or displacements.is_ambiguous:
        note = "the frames are too far apart to unwrap; write them more often, or unwrapped"
        none = Diffusion(note=note if displacements.dimensions else "a lone molecule or cluster has none")
        return Motions({}, dict.fromkeys(shares, none), [none] * len(species), False)
    has_framework = displacements.bound_species().any()

    def diffusion_of(weights: Mapping[int, int]) -> Diffusion:
        least = SEVERAL_JUMPS if has_framework else LEFT_ITS_CAGE
        found = _diffusion(displacements.curves(weights), least, displacements)
        uncertainty = displacements.uncertainty(np.concatenate([species[k].atoms.ravel() for k in weights]))
        if temperature and found.note is None and found.value and np.isfinite(uncertainty):
            length = JUMP_LENGTH if has_framework else LIQUID_JUMP_LENGTH
            return replace(found, model_error=found.value * length * uncertainty / (units.kB * temperature))
        return found

    curves = {symbol: displacements.curves(weights) for symbol, weights in shares.items()}
    msd = {name: Curve(c.mean, c.error(np.eye(len(c.lags))), time=c.lags) for name, c in curves.items()}
    diffusion = {symbol: diffusion_of(weights) for symbol, weights in shares.items()}
    flows = not has_framework and all(each.note is None for each in diffusion.values())
    return Motions(msd, diffusion, [diffusion_of({k: 1}) for k in range(len(species))], flows)


def collective_share(displacements: Displacements, charges: np.ndarray, latest: float) -> Estimate:
    """How far the sum of the species' charges moves, over how far it would if each ion went its own way.

    That sum is a single random walker. So the window is the last up to the lag `latest` that is precise.
    """
    curves = displacements.charge_curves(charges)
    starts = np.flatnonzero((curves[0].lags >= SHORTEST_LAG) & (curves[0].lags <= latest)).tolist()
    fits = [[_fit(curve, start, displacements) for curve in curves] for start in starts]
    precise = [pair for pair in fits if pair[1].error < COLLECTIVE_PRECISION * pair[1].value]
    alone, together = precise[-1] if precise else fits[0]
    return Estimate(together.value / alone.value, together.error / alone.value)


class _Fit(NamedTuple):
    """A straight line through one window of lags."""

    value: float  # Å²/ps
    error: float
    window: tuple[float, float]
    reached: float  # Å², at the first lag
    exponent: float  # the slope of log(displacement²) against log(lag)
    chance: float  # the share by which the slope of independent random walkers would scatter


def _fit(curve: Curves, start: int, run: Displacements) -> _Fit:
    lags, mean = curve.lags, curve.mean
    window = slice(start, lags.searchsorted(1.001 * WINDOW * lags[start]))
    first, last = lags[window][[0, -1]].tolist()
    weights = np.zeros(len(lags))
    weights[window] = np.linalg.pinv(np.vander(lags[window], 2))[0] / (2 * run.dimensions)
    value = float(weights @ mean)
    # Few atoms or stretches may fail to show how much independent random walkers scatter.
    chance = math.sqrt(2 * (first + last) / (run.dimensions * curve.walkers * run.duration))
    error = max(float(curve.error(weights[None])[0]), abs(value) * chance)
    exponent = np.polyfit(np.log(lags[window]), np.log(mean[window].clip(1e-30)), 1)[0]
    return _Fit(value, error, (first, last), mean[start], exponent, chance)


def _diffusion(curve: Curves, least: float, run: Displacements) -> Diffusion:
    """Take the first window after several jumps whose slope lasts, or the last one past `least` Å²."""
    lags = curve.lags
    starts = np.flatnonzero((lags >= SHORTEST_LAG) & (WINDOW * lags <= 1.001 * lags.max(initial=0)))
    if not (fits := [_fit(curve, start, run) for start in starts.tolist()]):
        return Diffusion(note=TOO_SHORT)

    def is_diffusive(index: int) -> bool:
        fit = fits[index]
        slows = any(
            fit.value - each.value > 3 * max(each.error, each.chance * fit.value) for each in fits[index:]
        )
        return fit.reached >= SEVERAL_JUMPS and LEVEL < fit.exponent < LINEAR[1] and not slows

    late = fits[next(filter(is_diffusive, range(len(fits))), -1)]
    has_hardly_moved = curve.mean[-1] < 2 * BOUND
    if late.exponent < (RISING if has_hardly_moved else LEVEL):
        cause = "the atoms are bound" + ("" if has_hardly_moved else f" within {curve.mean[-1]:.2g} Å²")
        note = f"{cause}, or {TOO_SHORT}; the value is an upper limit"
        return Diffusion(max(late.value, 0) + 2 * late.error, late.error, note, late.window)
    if late.exponent > BALLISTIC:
        return Diffusion(note=f"{TOO_SHORT}: the atoms still fly freely")
    if late.reached < least:
        needed = late.window[0] * least / late.reached * WINDOW / LONGEST_LAG
        return Diffusion(note=f"{TOO_SHORT}: the atoms need at least {needed:.2g} ps to move far enough")
    # Atoms that never jump back give the same slope sooner, where it is more precise.
    for fit in fits[: fits.index(late)]:
        is_linear = fit.reached >= LEFT_ITS_CAGE and LINEAR[0] < fit.exponent < LINEAR[1]
        if is_linear and abs(fit.value - late.value) < 2 * late.error:
            return Diffusion(fit.value, fit.error, None, fit.window)
    return Diffusion(late.value, late.error, None, late.window)


def in_infinite_cell(
    diffusion: Estimate, viscosity: Estimate, temperature: float, cell: np.ndarray
) -> Estimate:
    """A liquid flows back through the images of a periodic cell, which slows diffusion by kT·ξ / (6π·η·L).

    L is the cube root of the volume (Yeh and Hummer, J. Phys. Chem. B 108, 15873).
    """
    if not (viscosity.value and viscosity.error and diffusion.value and diffusion.error):
        return Estimate(note=f"it needs the viscosity, and {viscosity.note}")
    side = abs(np.linalg.det(cell)) ** (1 / 3)
    square_metres_per_second = (
        units._k * temperature * shape_factor(cell) / (6e-13 * math.pi * viscosity.value * side)
    )
    correction = 1e8 * square_metres_per_second
    error = math.hypot(diffusion.error, correction * viscosity.error / viscosity.value)
    return Estimate(diffusion.value + correction, error)


def shape_factor(cell: np.ndarray) -> float:
    """Return ξ for the mean over the directions, which is Ewald's sum for one charge. A cube has 2.837."""
    cell = np.asarray(minkowski_reduce(cell)[0]) / abs(np.linalg.det(cell)) ** (1 / 3)

    def lengths(basis: np.ndarray) -> np.ndarray:
        counts = np.ceil(4 * np.linalg.norm(np.linalg.inv(basis), axis=0)).astype(int)
        found = np.linalg.norm(np.array(list(product(*(range(-n, n + 1) for n in counts)))) @ basis, axis=1)
        return found[found > 0]

    distances, waves = lengths(cell), lengths(np.linalg.inv(cell).T)
    direct = np.sum(erfc(math.sqrt(math.pi) * distances) / distances)
    return float(3 - direct - np.sum(np.exp(-math.pi * waves**2) / (math.pi * waves**2)))
