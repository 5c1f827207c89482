"""The flux over the barrier, from free runs that start on it (Bennett 1977; Chandler 1978).

    rate = P(top) / P(first state) · ⟨ξ̇·θ(ξ̇)⟩ · transmission

A start's velocities are drawn in proportion to their flux. It counts +1 if it goes on to the last state and,
run backwards, comes from the first. It counts −1 for the reverse, and otherwise 0.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple

import numpy as np

from symmforce.dynamics.simulate import Simulation
from symmforce.options.dynamics import DynamicsOptions
from symmforce.runs.journal import Journal
from symmforce.threads import stop_if_interrupted
from symmforce.workflows.free_energy.profile import Joined, States
from symmforce.workflows.free_energy.windows import SITE_INTERVAL, Sampler, Walker, Window
from symmforce.workflows.structures import moved_to

logger = logging.getLogger(__name__)

STIFFER = 4.0  # The starts come from a window at the top with this many times the nearest one's stiffness.
STARTS = 16  # from each end, in a round
DRAWS = 2  # of the velocities, for each start
MOST_ROUNDS = 8
LEAST_ERROR = 0.1  # The transmission need be known no better than to this share.
LOOK_INTERVAL = 10  # steps
LONGEST_RUN = 4000  # steps. A run that has reached neither state counts for the side that it is on.
# A run has reached a state once the profile has fallen by this many kT, or to within kT of its floor.
FALL = 5.0


class Flux(NamedTuple):
    speed: float  # ⟨ξ̇·θ(ξ̇)⟩ on the top, in ASE's unit of time
    transmission: float
    error: float  # of the transmission


def flux_over(
    sampler: Sampler,
    windows: Sequence[Window],
    joined: Joined,
    states: States,
    deadline: float,
    journal: Journal,
) -> Flux:
    logger.info("Counting how often runs from the top turn back.")
    top = float(joined.centers[states.top])
    nearest = min(windows, key=lambda each: abs(np.mean(np.append(*(w.values for w in each.walkers))) - top))
    window = sampler.window_beside([nearest], top, STIFFER * nearest.stiffness)
    limits = _arrivals(joined, states)
    rows: list = []

    def one_round(number: int) -> list:
        def from_one_end(side: int, threads: int) -> list:
            seed = sampler.seed_for("top", number, side)
            start = Walker(window.walkers[side].positions, window.walkers[side].velocities)
            walker = sampler.run(start, window, SITE_INTERVAL * (STARTS + 2), seed, threads, STARTS + 2)
            window.walkers[side] = walker
            shooter = _Shooter(sampler, top, limits, np.random.default_rng(seed), threads)
            return [shooter.shoot(positions) for positions in walker.frames[-STARTS:]]

        return [row for rows in sampler.in_runs(from_one_end, range(2)) for row in rows]

    for number in range(MOST_ROUNDS):
        name = f"runs from {top:.4g} at {sampler.temperature:g} K, round {number}"
        rows += journal.remember(name, partial(one_round, number))
        values, speeds, counts = np.transpose(rows)
        # Each start lies a little off the top, where more runs cross and more turn back.
        lower = joined.energies[states.top] - np.interp(values, joined.centers, joined.energies)
        terms = speeds / speeds.mean() * counts * np.exp(lower / sampler.thermal_energy)
        flux = Flux(speeds.mean(), min(1.0, terms.mean()), terms.std(ddof=1) / math.sqrt(len(terms)))
        if flux.error < LEAST_ERROR * flux.transmission or monotonic() > deadline:
            break
    return flux


def _arrivals(joined: Joined, states: States) -> tuple[float, float]:
    """Return the values of ξ at which a run has reached the first state, and the last."""
    found = []
    for bins in np.arange(states.top, states.first - 1, -1), np.arange(states.top, states.last + 1):
        energies = joined.energies[bins] / joined.thermal_energy
        floor = max(energies[0] - FALL, min(energies.min() + 1, (3 * energies.min() + energies[0]) / 4))
        found.append(float(joined.centers[bins[np.argmax(energies <= floor)]]))
    return found[0], found[1]


class _Shooter:
    def __init__(
        self,
        sampler: Sampler,
        top: float,
        limits: tuple[float, float],
        rng: np.random.Generator,
        threads: int,
    ) -> None:
        self._coordinate = sampler.reaction.coordinate.near(top)
        self._thermal_energy = sampler.thermal_energy
        self._top, self._limits, self._rng = top, limits, rng
        options = DynamicsOptions(timestep=sampler.timestep, inner_steps=1, free_center=True)
        atoms = moved_to(sampler.reaction.first, sampler.reaction.first.positions)
        self._simulation = Simulation(
            sampler.model, atoms, options, replace(sampler.compute, threads=threads)
        )

    def shoot(self, positions: np.ndarray) -> tuple[float, float, float]:
        """Return a start's ξ, its ⟨ξ̇·θ(ξ̇)⟩, and its mean count."""
        stop_if_interrupted()
        roots = np.sqrt(self._simulation.motion.inverse_mass)
        value, gradient = self._coordinate(positions)
        length = float(np.linalg.norm(roots * gradient))
        across, counts = roots * gradient / length, []
        for _ in range(DRAWS):
            normals = self._rng.normal(size=positions.shape)
            normals += (self._rng.rayleigh() - np.vdot(normals, across)) * across
            velocities = math.sqrt(self._thermal_energy) * roots * normals
            counts.append(
                int(self._arrives(positions, velocities)) - int(self._arrives(positions, -velocities))
            )
        return value, length * math.sqrt(self._thermal_energy / math.tau), float(np.mean(counts))

    def _arrives(self, positions: np.ndarray, velocities: np.ndarray) -> bool:
        """Say whether a free run ends in the last state."""
        motion, engine = self._simulation.motion, self._simulation.engine
        motion.atoms.positions[:], motion.velocities[:] = positions, velocities
        motion.outputs = engine(motion.atoms)
        for _ in range(LONGEST_RUN // LOOK_INTERVAL):
            engine.advance(motion, LOOK_INTERVAL)
            value = self._coordinate(motion.atoms.positions)[0]
            if not self._limits[0] < value < self._limits[1]:
                break
        return value > self._top
