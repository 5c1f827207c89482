"""The structures that a baseline labels: short runs of our own dynamics, from each real frame in turn."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from time import monotonic

import numpy as np
from ase import Atoms, units

from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.backends.select import make_engine
from symmforce.compute import Compute
from symmforce.dynamics.defaults import vibrations_of
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.dynamics.start import starting_atoms
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import InputError, SimulationError
from symmforce.inference.guard import force_scale
from symmforce.options.dynamics import DynamicsOptions
from symmforce.potential import Potential
from symmforce.teachers.query import bare_copy
from symmforce.training.plan import Plan
from symmforce.workflows.borrow.baseline import Baseline
from symmforce.workflows.structures import Plausibility

TEMPERATURES = 200.0, 4000.0  # A start is taken to have a temperature between these K.
USUAL_RANGE = 0.8, 1.3  # Most runs are between these multiples of their start's temperature.
HOT_SHARE = 0.3  # This share of the runs goes up to ABOVE_THE_DATA K higher.
ABOVE_THE_DATA = 400.0
STRAIN = 0.01  # A crystal's strain has this deviation in each component, and again in all lengths together.
PHASE = 0.6  # The stiffest vibration turns by these radians in a step. The frames need not be canonical.
LONGEST_TIMESTEP = 5.0  # fs
WILD = 5.0  # A run ends once its RMS force is this many times the data's.
MAX_EMPTY_RUNS = 50
MODEL_SECONDS_PER_ATOM = 1e-5  # A step of dynamics takes about this long.
EXPLORING_SHARE = 0.3  # The dynamics between two frames may take this share of the baseline's time.
INTERVALS = 25, 200  # Two frames lie between these many steps apart.
FRAMES_PER_RUN = 2, 40
RUNS_PER_START = 4


def fill_pool(
    baseline: Baseline,
    starts: Sequence[Atoms],
    hottest: float | None,
    plan: Plan,
    explorer: Potential,
    atoms: float,
    seconds: float,
    stays_near: bool = False,
) -> None:
    """Add frames until the whole pool has these atoms, or has taken these seconds of the baseline's."""
    cost, pool = max(baseline.seconds_per_atom, 1e-7), baseline.pool
    wanted = min(atoms, seconds / cost) - sum(frame.size for frame in pool)
    interval = int(np.clip(EXPLORING_SHARE * cost / MODEL_SECONDS_PER_ATOM, *INTERVALS))
    per_run = int(np.clip(wanted / sum(map(len, starts)) / RUNS_PER_START, *FRAMES_PER_RUN))
    if stays_near:
        interval, per_run = INTERVALS[0], FRAMES_PER_RUN[0]
    rng = np.random.default_rng([plan.fit.seed, len(pool)])
    compute = replace(plan.compute.on_cpu(), threads=1)  # The baseline's workers take the other cores.
    frames = explore(explorer, starts, hottest, per_run, interval, compute, rng)
    baseline.add_to_pool(_until(frames, wanted, monotonic() + seconds))


def _until(frames: Iterator[Atoms], atoms: float, deadline: float) -> Iterator[Atoms]:
    while atoms > 0 and monotonic() < deadline and (frame := next(frames, None)) is not None:
        atoms -= len(frame)
        yield frame


def explore(
    model: Potential,
    starts: Sequence[Atoms],
    hottest: float | None,
    frames_per_run: int,
    interval: int,
    compute: Compute,
    rng: np.random.Generator,
) -> Iterator[Atoms]:
    """Yield frames that lie `interval` steps apart. They end only if the model gives no dynamics at all."""
    starts = [
        starting_atoms(bare_copy(atoms), "a start") for atoms in starts if len(atoms) > 1 or atoms.pbc.any()
    ]
    if not starts:
        return
    engine = make_engine(model, compute)
    is_unphysical = Plausibility(starts)
    conditions: dict[int, tuple[float, float]] = {}
    frames: list[Atoms] = []

    def keep(motion: Motion, _: Thermo) -> None:
        if not motion.step:
            return
        is_wild = np.sqrt(np.mean(motion.outputs.forces**2)) > WILD * force_scale(model)
        if is_wild or is_unphysical(motion.atoms):
            raise SimulationError("the run has left what the model knows")
        frames.append(bare_copy(motion.atoms))

    empty_runs = 0
    for index in cycle(rng.permutation(len(starts)).tolist()):
        if index not in conditions:
            conditions[index] = _temperature_and_timestep(engine, starts[index])
        own, timestep = conditions[index]
        is_hot = rng.random() < HOT_SHARE
        temperature = (
            rng.uniform(own, max(own, own + ABOVE_THE_DATA if hottest is None else hottest))
            if is_hot
            else own * rng.uniform(*USUAL_RANGE)
        )
        seed = int(rng.integers(2**62))
        options = DynamicsOptions(
            frames_per_run * interval, timestep, temperature, ensemble="langevin", seed=seed
        )
        with suppress(SimulationError, InputError):
            Simulation(model, _strained(starts[index], rng), options, compute).run(
                [Observer.every(interval, keep)]
            )
        empty_runs = 0 if frames else empty_runs + 1
        if empty_runs > MAX_EMPTY_RUNS:
            return
        yield from frames
        frames.clear()


def _temperature_and_timestep(engine: Engine, atoms: Atoms) -> tuple[float, float]:
    """Return them in K and fs. At a temperature T, the forces have ⟨F² / m⟩ = kT·⟨ω²⟩."""
    vibrations = vibrations_of(engine, atoms)
    mean_square = np.mean(engine(atoms).forces ** 2 / atoms.get_masses()[:, None])
    temperature = mean_square / (vibrations.rms / units.fs) ** 2 / units.kB
    return float(np.clip(temperature, *TEMPERATURES)), min(LONGEST_TIMESTEP, PHASE / vibrations.highest)


def _strained(start: Atoms, rng: np.random.Generator) -> Atoms:
    atoms = start.copy()
    if atoms.pbc.all():
        strain = rng.normal(0, STRAIN, (3, 3)) + np.eye(3) * rng.normal(0, STRAIN)
        atoms.set_cell(atoms.cell @ (np.eye(3) + (strain + strain.T) / 2), scale_atoms=True)
    return atoms
