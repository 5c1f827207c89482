"""Adding windows until they overlap and cover both states, and running them until the figures are precise."""

import logging
import math
from collections.abc import Sequence
from itertools import pairwise
from time import monotonic

import numpy as np

from symmforce.errors import SimulationError
from symmforce.runs.journal import Journal
from symmforce.workflows.free_energy.profile import Joined, States, settled_values
from symmforce.workflows.free_energy.windows import Sampler, Window

logger = logging.getLogger(__name__)

FIRST_STEPS = 2000  # of each run
LEAST_STEPS = 6000  # Shorter runs do not show their own error.
GROWTH = 1.25, 2.0  # From one round to the next, the runs grow by a factor between these.
ROUND_WORK = 5e7  # A round has no more steps than this over the atoms, so that a stop loses little.
OVERLAP = 0.1  # The samples of neighbouring windows must reach past these quantiles of each other.
MOST_WINDOWS = 60
WALL = 4.0  # Beyond an end, windows are added until the profile has risen by this many kT.
FARTHEST = 0.7  # They lie within this share of the range from their end.


def sampled(
    sampler: Sampler, precision: float, deadline: float, journal: Journal
) -> tuple[list[Window], Joined]:
    """Return the windows in rising order, and their profile. The `precision` is in eV."""
    reaction, name = sampler.reaction, f"windows at {sampler.temperature:g} K"
    level = logging.INFO if precision < math.inf else logging.DEBUG  # A run that only explores says nothing.
    if kept := journal.finished(name):
        windows = list(map(Window.from_journal, kept))
    else:
        logger.log(level, "Leading a run from each end along %s.", reaction.name)
        windows = sampler.first_windows()
    steps = max(FIRST_STEPS, *(walker.steps for window in windows for walker in window.walkers))
    while True:
        sampler.extend(windows, steps)
        journal.keep(name, windows)
        if len(windows) > MOST_WINDOWS:
            raise SimulationError(
                f"{reaction.name} jumps across some value, where no window can hold it; give another --along"
            )
        new = _fillers(sampler, windows)
        if not new:
            joined = Joined(windows, reaction.high - reaction.low, sampler.thermal_energy)
            new = _outer_windows(sampler, windows, joined) if reaction.last else []
        if new:
            windows = sorted([*windows, *new], key=lambda window: window.center)
            continue
        error = largest_error(joined, joined.states(reaction.low, reaction.high))
        time_ps = steps * sampler.timestep / 1000
        logger.log(
            level,
            "%d windows of twice %.3g ps give an error of %.2g meV.",
            len(windows),
            time_ps,
            1000 * error,
        )
        if (error <= precision and steps >= LEAST_STEPS) or monotonic() > deadline:
            return windows, joined
        wanted = steps * (np.clip((error / precision) ** 2, *GROWTH) - 1) if steps >= LEAST_STEPS else steps
        steps += math.ceil(
            min(wanted, max(FIRST_STEPS, ROUND_WORK / (2 * len(windows) * len(reaction.first))))
        )


def differences(joined: Joined, states: States, energies: np.ndarray) -> np.ndarray:
    """Return the top's F less each state's free energy, and the last state's less the first's."""
    first = joined.free_energy_of(energies, states.first, states.top, states.top)
    last = joined.free_energy_of(energies, states.top, states.last, states.top)
    return np.array([energies[states.top] - first, energies[states.top] - last, last - first])


def relative(joined: Joined, energies: np.ndarray) -> np.ndarray:
    """Return a profile above its mean over the bins within a few kT of the lowest."""
    is_low = joined.energies < joined.energies.min() + WALL * joined.thermal_energy
    return energies - energies[is_low].mean()


def largest_error(joined: Joined, states: States | None) -> float:
    """With no barrier, the profile's own mean error counts."""
    if states:
        return float(joined.estimate(lambda energies: differences(joined, states, energies))[1].max())
    return float(np.median(joined.estimate(lambda energies: relative(joined, energies))[1]))


def _fillers(sampler: Sampler, windows: Sequence[Window]) -> list[Window]:
    """Return a window for each gap.

    On a slope, a run stays below its window's centre, and the more so under a soft spring. So the windows are
    ordered by where their runs are, and a new centre lies as far above its gap as the slope will pull.
    """
    values = [np.concatenate(settled_values(each)) for each in windows]
    lows, middles, highs = np.transpose(
        [np.quantile(each, [OVERLAP / 2, 0.5, 1 - OVERLAP / 2]) for each in values]
    )
    slopes = [
        window.stiffness * (window.center - middle) for window, middle in zip(windows, middles, strict=True)
    ]
    samples = np.concatenate(values)
    fewest = OVERLAP / 2 * len(samples) / len(windows)
    new = []
    for one, other in pairwise(middles.argsort()):
        distance = middles[other] - middles[one] + 1e-9
        counts, _ = np.histogram(samples, middles[one] + np.linspace(0, distance, 5))
        is_thin = distance > sampler.spacing / 2 and counts.min() < fewest
        below, above = highs[middles <= middles[one]].max(), lows[middles >= middles[other]].min()
        if below < above or is_thin:
            gap = (below + above) / 2 if below < above else middles[one] + distance / 2
            slope = (slopes[one] + slopes[other]) / 2
            pushed_off = [each for each in windows if middles[one] < each.center < middles[other]]
            # The spring is as narrow as the gap, holds on the slope, and is stiffer than any that has failed.
            stiffness = max(
                sampler.thermal_energy / (distance / 4) ** 2,
                abs(slope) / (distance / 2),
                *(2 * each.stiffness for each in pushed_off),
            )
            center = gap + slope / stiffness
            new.append(sampler.window_beside([windows[one], windows[other]], float(center), float(stiffness)))
    return new


def _outer_windows(sampler: Sampler, windows: Sequence[Window], joined: Joined) -> list[Window]:
    reaction, new = sampler.reaction, []
    middle, span = (reaction.low + reaction.high) / 2, reaction.high - reaction.low
    states = joined.states(reaction.low, reaction.high)
    top = (
        states.top
        if states
        else int(np.searchsorted(joined.centers, middle).clip(0, len(joined.centers) - 1))
    )
    for window, sign, side in (
        (windows[0], -1, joined.energies[top::-1]),
        (windows[-1], 1, joined.energies[top:]),
    ):
        center = window.center + sign * sampler.spacing
        has_wall = side[side.argmin() :].max() > side.min() + WALL * sampler.thermal_energy
        has_passed_a_top = side[side.argmin() :].max() > side[-1] + sampler.thermal_energy
        if not (has_wall or has_passed_a_top) and abs(center - middle) < (0.5 + FARTHEST) * span:
            new.append(sampler.window_beside([window], center, sampler.stiffness))
    return new
