"""From the windows' samples to the profile F(ξ) = −kT·ln P(ξ), by pymbar's MBAR (Shirts and Chodera 2008).

The errors are a jackknife's, which leaves out one stretch of all runs from one end at a time.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import find_peaks
from scipy.special import logsumexp

from symmforce.workflows.free_energy.windows import Window

BINS = 40  # between the two ends
SETTLING_SHARE = 0.15  # This share of each run does not count.
STRETCHES = 4  # of each run
FEWEST_SAMPLES = 20  # A bin at the edge with fewer is left out.


@cache
def _mbar() -> Any:
    """pymbar logs advice on other modules when it is imported."""
    logger = logging.getLogger("pymbar")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.ERROR)
    from pymbar import MBAR

    return MBAR


def settled_values(window: Window) -> list[np.ndarray]:
    return [each.values[int(SETTLING_SHARE * len(each.values)) :] for each in window.walkers]


class States(NamedTuple):
    """These bins are the outer edge of the first state, the top, and the outer edge of the last."""

    first: int
    top: int
    last: int


class Joined:
    """`energies` are in eV at the bins' `centers`."""

    def __init__(self, windows: Sequence[Window], span: float, thermal_energy: float) -> None:
        self._windows = windows
        self.thermal_energy = thermal_energy
        runs = [
            (k, side, run) for k, each in enumerate(windows) for side, run in enumerate(settled_values(each))
        ]
        self._values = np.concatenate([run for _, _, run in runs])
        self._owner = np.concatenate([np.full(len(run), k) for k, _, run in runs])
        self._part = np.concatenate(
            [STRETCHES * side + STRETCHES * np.arange(len(run)) // len(run) for _, side, run in runs]
        )
        self._biases = np.array([each.energies(self._values) for each in windows]) / thermal_energy
        self.width = span / BINS
        bins = np.floor(self._values / self.width).astype(int)
        well_filled = bins.min() + np.flatnonzero(np.bincount(bins - bins.min()) >= FEWEST_SAMPLES)
        self._edges = self.width * np.arange(well_filled[0], well_filled[-1] + 2)
        self.centers = (self._edges[1:] + self._edges[:-1]) / 2
        self._free_energies = None
        self.energies = self._profile(np.ones(len(self._values), bool))

    @cached_property
    def left_out(self) -> np.ndarray:
        """The profiles without each of the jackknife's parts."""
        return np.array([self._profile(self._part != part) for part in range(2 * STRETCHES)])

    def from_each_end(self) -> np.ndarray:
        """Return (2, bins) the profile of the runs from the first end, and that of the others."""
        return np.array([self._profile(self._part // STRETCHES == side) for side in range(2)])

    def noise_between_ends(self, figure: Callable[[np.ndarray], Any]) -> Any:
        """Return the error of a difference between `from_each_end`, from the scatter within each."""
        values = np.array([figure(row) for row in self.left_out])
        by_side = values.reshape(2, STRETCHES, *values.shape[1:])
        return 2 * (2 * STRETCHES - 1) * np.sqrt(by_side.var(1, ddof=1).mean(0) / (2 * STRETCHES))

    def estimate(self, figure: Callable[[np.ndarray], Any]) -> tuple[Any, Any]:
        """Return a function of the profile, and its error."""
        scatter = np.std([figure(row) for row in self.left_out], 0)
        return figure(self.energies), math.sqrt(len(self.left_out) - 1) * scatter

    def shift(self, corrections: np.ndarray) -> None:
        self.energies, self.left_out = self.energies + corrections, self.left_out + corrections

    def free_energy_of(self, energies: np.ndarray, first: int, last: int, top: int) -> float:
        """Return −kT·ln ∫ exp(−F/kT) dξ over these bins. The top's is shared between its two sides."""
        weights = self.width * np.where(np.arange(first, last + 1) == top, 0.5, 1.0)
        return -self.thermal_energy * logsumexp(-energies[first : last + 1] / self.thermal_energy, b=weights)

    def states(self, low: float, high: float) -> States | None:
        """Return the most prominent maximum between the ends. A state ends at the next one beyond its end."""
        peaks, found = find_peaks(self.energies, prominence=self.thermal_energy / 2)
        is_between = (low < self.centers[peaks]) & (self.centers[peaks] < high)
        if not is_between.any():
            return None
        top = peaks[np.argmax(found["prominences"] * is_between)]
        first = peaks[self.centers[peaks] <= low].max(initial=0)
        return States(
            int(first), int(top), int(peaks[self.centers[peaks] >= high].min(initial=len(self.centers) - 1))
        )

    def _profile(self, is_kept: np.ndarray) -> np.ndarray:
        counts, biases = (
            np.bincount(self._owner[is_kept], minlength=len(self._windows)),
            self._biases[:, is_kept],
        )
        solver = ({"method": "adaptive", "options": {"min_sc_iter": 0}},)
        found = _mbar()(
            biases, counts, relative_tolerance=1e-5, initial_f_k=self._free_energies, solver_protocol=solver
        )
        if self._free_energies is None:
            self._free_energies = found.f_k
        logs = -logsumexp(found.f_k[:, None] - biases, 0, b=counts[:, None])
        bins = np.searchsorted(self._edges, self._values[is_kept], "right")
        sums = np.full(len(self._edges) + 1, -math.inf)
        np.logaddexp.at(sums, bins, logs)
        energies = -self.thermal_energy * (sums[1:-1] - logsumexp(logs))
        is_known = np.isfinite(energies)
        return np.interp(self.centers, self.centers[is_known], energies[is_known])
