"""Umbrella windows. Each has two runs: one that was led there from the first end, and one from the last."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import AddedForce, Motion
from symmforce.backends.restraint import Restraint
from symmforce.compute import Compute
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.defaults import MAX_PHASE
from symmforce.dynamics.simulate import Observer, Simulation, Watch
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import SimulationError
from symmforce.options.dynamics import DynamicsOptions
from symmforce.potential import Potential
from symmforce.threads import side_by_side
from symmforce.workflows.free_energy.reaction import Reaction
from symmforce.workflows.structures import moved_to

INTERVALS = 10  # At first, the windows divide the range into this many.
SETTLING_STEPS = 2000  # at the start of a sweep
LEADING_STEPS = 300  # in each window of a sweep
STIFFEST = 32  # A sweep makes a spring no more than this many times as stiff.
TRACE_INTERVAL = 10  # steps between a new run's samples
# A run with more samples than the first number keeps only every second, if those tell nearly as much. It
# does so in any case with more than the second.
USUAL_SAMPLES, MOST_SAMPLES = 1000, 20_000
ALIKE = 0.3  # Samples in a row tell nearly the same at this correlation.
FRAMES = 8  # that a run keeps
FRICTION = 0.005  # 1/fs
SITE_INTERVAL = 200  # steps between looks at whether another atom has hopped
OFF_SITE = 0.65  # An atom has left its site once it has moved this share of a hop.
MOST_RETURNS = 20  # in a row
STRAYING = (
    "the hopping atom keeps escaping sideways, or others keep leaving their sites, so windows cannot hold "
    "this hop; lower the temperature, or leave out --free-energy for its harmonic rate"
)


@dataclass
class Walker:
    """One of a window's runs."""

    positions: np.ndarray
    velocities: np.ndarray
    steps: int = 0
    interval: int = TRACE_INTERVAL
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the coordinate
    frames: list[np.ndarray] = field(default_factory=list)  # the latest positions

    @classmethod
    def from_journal(cls, kept: dict[str, Any]) -> "Walker":
        positions, velocities, values, frames = (
            np.array(kept[name], float) for name in ("positions", "velocities", "values", "frames")
        )
        return cls(positions, velocities, kept["steps"], kept["interval"], values, list(frames))


@dataclass
class Window:
    center: float
    stiffness: float
    walkers: list[Walker]

    @classmethod
    def from_journal(cls, kept: dict[str, Any]) -> "Window":
        return cls(kept["center"], kept["stiffness"], list(map(Walker.from_journal, kept["walkers"])))

    def energies(self, values: np.ndarray) -> np.ndarray:
        return self.stiffness * (values - self.center) ** 2 / 2


class Sampler:
    """`watch` gives each run an observer, which may end it."""

    def __init__(
        self,
        model: Potential,
        reaction: Reaction,
        temperature: float,
        seed: int,
        compute: Compute,
        watch: Watch,
    ) -> None:
        self.model = model
        self.reaction = reaction
        self.temperature = temperature
        self.thermal_energy = units.kB * temperature
        self.compute = compute
        self.watch = watch
        self.runs_at_once = compute.threads
        self._seed = seed
        self.spacing = (reaction.high - reaction.low) / INTERVALS
        self.stiffness = self.thermal_energy / (self.spacing / 2) ** 2
        is_bulk = filled_directions(reaction.first).any()
        self._options = DynamicsOptions(
            temperature=temperature,
            ensemble="mixed" if is_bulk else "langevin",
            friction=FRICTION * (2 if is_bulk else 1),
            inner_steps=1,  # A twin that is fitted at an end would not know the barrier.
        )
        ends = filter(None, [reaction.first, reaction.last])
        self.timestep = min(Simulation(model, end.copy(), self._options, compute).timestep for end in ends)

    def seed_for(self, *names: object) -> int:
        return zlib.crc32(repr((self._seed, *names)).encode())

    def in_runs(self, work: Callable[[Any, int], Any], tasks: Sequence) -> list:
        """Do `work(task, its threads)` for each task, side by side or in turn."""
        if self.runs_at_once == 1:
            return [work(task, self.compute.threads) for task in tasks]
        return side_by_side(work, tasks, self.compute.threads)

    def first_windows(self) -> list[Window]:
        """Lead a run through them from each end. With one structure, lead it there and back."""
        reaction = self.reaction
        beyond = reaction.last is not None
        centers = reaction.low + self.spacing * np.arange(-beyond, INTERVALS + 1 + beyond)
        if reaction.last:
            sweeps = [(reaction.first, centers), (reaction.last, centers[::-1])]
            up, down = self.in_runs(lambda each, threads: self._sweep(each[0], each[1], threads), sweeps)
        else:
            up = self._sweep(reaction.first, centers, self.compute.threads)
            down = self._sweep(
                moved_to(reaction.first, up[-1].walkers[0].positions), centers[::-1], self.compute.threads
            )
        pairs = zip(up, down[::-1], strict=True)
        return [Window(a.center, max(a.stiffness, b.stiffness), a.walkers + b.walkers) for a, b in pairs]

    def window_beside(self, neighbors: Sequence[Window], center: float, stiffness: float) -> Window:
        """Return a new one, whose two runs come from the first and the last of its `neighbors`."""
        starts = neighbors[0].walkers[0], neighbors[-1].walkers[1]
        return Window(center, stiffness, [Walker(each.positions, each.velocities) for each in starts])

    def extend(self, windows: Sequence[Window], steps: int) -> None:
        """Take each of their runs on to this many steps."""
        tasks = [
            (window, side) for window in windows for side in range(2) if window.walkers[side].steps < steps
        ]

        def extend_one(task: tuple[Window, int], threads: int) -> None:
            window, side = task
            walker = window.walkers[side]
            seed = self.seed_for(window.center, side, walker.steps)
            window.walkers[side] = self.run(walker, window, steps - walker.steps, seed, threads)

        self.in_runs(extend_one, tasks)
        if not all(any(len(walker.values) for walker in window.walkers) for window in windows):
            raise SimulationError(STRAYING)

    def _sweep(self, start: Atoms, centers: np.ndarray, threads: int) -> list[Window]:
        """Return a window with one run for each centre. A spring is stiffened until it holds its run."""
        reaction, walker = self.reaction, Walker(start.positions, np.zeros_like(start.positions))
        value = reaction.coordinate.near(centers[0])(start.positions)[0]
        approach = np.linspace(value, centers[0], math.ceil(abs(value - centers[0]) / self.spacing) + 1)[:-1]
        windows, stiffness = [], self.stiffness
        for number, center in enumerate([*approach, *centers]):
            is_inside = reaction.low < center < reaction.high
            stiffness = max(self.stiffness, stiffness / 2) if is_inside else self.stiffness
            while True:
                steps = LEADING_STEPS if number else SETTLING_STEPS
                seed = self.seed_for("sweep", centers[0], number, stiffness)
                led = self.run(walker, Window(center, stiffness, []), steps, seed, threads)
                walker = Walker(led.positions, led.velocities)
                lags = abs(led.values[len(led.values) // 2 :] - center)
                if not (
                    is_inside
                    and lags.size
                    and lags.mean() > self.spacing
                    and stiffness < STIFFEST * self.stiffness
                ):
                    break
                stiffness *= 2
            windows.append(Window(float(center), stiffness, [walker]))
        return windows[len(approach) :]

    def run(
        self, walker: Walker, window: Window, steps: int, seed: int, threads: int, frames: int = FRAMES
    ) -> Walker:
        """Return the walker after these further steps."""
        atoms = moved_to(self.reaction.first, walker.positions)
        atoms.set_velocities(walker.velocities)
        coordinate = self.reaction.coordinate.near(window.center)
        gradient = coordinate(atoms.positions)[1]
        frequency = math.sqrt(window.stiffness * np.sum(gradient**2 / atoms.get_masses()[:, None])) * units.fs
        timestep = min(self.timestep, MAX_PHASE / frequency)
        options = replace(self._options, steps=steps, timestep=timestep, seed=seed)
        simulation = Simulation(self.model, atoms, options, replace(self.compute, threads=threads))
        trace, kept = np.zeros(steps // walker.interval + 1), list(walker.frames)
        restraint = Restraint(coordinate, window.center, window.stiffness, walker.interval, trace)
        simulation.add_forces(AddedForce.of(restraint))
        observers = [self.watch(simulation)]
        if self.reaction.hoppers:
            observers.insert(0, Observer.every(SITE_INTERVAL, OnSites(self.reaction, restraint), True))
        interval = SITE_INTERVAL * math.ceil(steps / frames / SITE_INTERVAL)
        observers.append(
            Observer.every(interval, lambda motion, _: kept.append(motion.atoms.positions.round(4)))
        )
        simulation.run(observers)
        del kept[len(walker.frames)]  # That is the start.
        values = np.append(walker.values, trace[1:][np.isfinite(trace[1:])].round(5))
        values, stride = thinned(values)
        positions, velocities = atoms.positions.round(5), simulation.motion.velocities.round(7)
        return Walker(
            positions, velocities, walker.steps + steps, stride * walker.interval, values, kept[-frames:]
        )


def thinned(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the samples that a run keeps, and their stride among the given ones."""
    stride = 1
    while len(values) > USUAL_SAMPLES:
        if len(values) <= MOST_SAMPLES and np.corrcoef(values[1:], values[:-1])[0, 1] < ALIKE:
            break
        values, stride = values[::2], 2 * stride
    return values, stride


class OnSites:
    """It takes a run back once another hop has spoilt it, and strikes those samples from the trace.

    In a hot crystal, other atoms hop into a vacancy too, and the coordinate would then lead nowhere.
    """

    def __init__(self, reaction: Reaction, restraint: Restraint) -> None:
        assert reaction.last
        self._restraint = restraint
        self._sites = reaction.first.positions
        self._hoppers = list(reaction.hoppers)
        ways = (reaction.last.positions - self._sites)[self._hoppers]
        self._farthest = OFF_SITE * np.linalg.norm(ways, axis=1).max()
        self._directions = ways / np.linalg.norm(ways, axis=1, keepdims=True)
        self._states: deque[Motion] = deque(maxlen=2)  # The later one may be on its way to a hop already.
        self._returns = 0

    def has_strayed(self, positions: np.ndarray) -> bool:
        moves = positions - self._sites
        moves -= np.median(moves, 0)
        own = moves[self._hoppers]
        moves[self._hoppers] -= (own * self._directions).sum(1, keepdims=True) * self._directions
        return bool(np.linalg.norm(moves, axis=1).max() > self._farthest)

    def __call__(self, motion: Motion, _: Thermo) -> None:
        if not self._states or not self.has_strayed(motion.atoms.positions):
            self._states.append(
                replace(motion, atoms=motion.atoms.copy(), velocities=motion.velocities.copy())
            )
            self._returns = 0
            return
        self._returns += 1
        if self._returns > MOST_RETURNS:
            raise SimulationError(STRAYING)
        sound, interval = self._states[0], self._restraint.interval
        self._restraint.trace[self._states[-1].step // interval + 1 : motion.step // interval + 1] = math.nan
        motion.atoms.positions[:], motion.outputs = sound.atoms.positions, sound.outputs
        # Reversed, the atoms go back the way that they came, and so not into the same hop.
        motion.velocities[:] = sound.velocities * (-1) ** self._returns
        self._states = deque([replace(sound, step=motion.step)], maxlen=2)
