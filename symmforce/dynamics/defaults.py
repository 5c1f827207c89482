"""The timestep, the thermostat and the sampling that suit a start, where the user names none."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.backends.interface import Engine
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.start import free_directions
from symmforce.options.dynamics import DynamicsOptions

# The steps that a run may be given by default, in fs.
TIMESTEPS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.4, 0.5, 0.8, 1.0, 1.25, 2.0, 2.5, 4.0)
MAX_PHASE = 0.4  # radians of the stiffest vibration in one step
MAX_COOLING = 0.009  # A step of dt lowers the kinetic temperature by the share ⟨ω²⟩·dt² / 4.
# Hot atoms meet stiffer walls than the start shows. So a step's move is bounded too, in Å: that of the
# lightest atom at its thermal speed, and that of the start's fastest.
MAX_THERMAL_MOVE, MAX_MOVE = 0.03, 0.1
SAMPLES_PER_PERIOD, LONGEST_SAMPLE = 2.8, 20.0  # of the stiffest vibration; and in fs
FEW_ATOMS = 24  # So few exchange too little energy among their modes, even in a periodic cell.
LANCZOS_STEPS, PROBE_MOVE = 10, 0.003  # and in Å
PROBED_ATOMS = 200  # in all random vectors together
SOFTEST = 1e-9  # 1/fs, the frequency that stands for no vibration at all


class Vibrations(NamedTuple):
    """Angular frequencies, in 1/fs."""

    highest: float
    rms: float


def with_defaults(options: DynamicsOptions, engine: Engine, atoms: Atoms, records: bool) -> DynamicsOptions:
    """The options with a timestep, a kind of thermostat and, if the run `records`, a sample interval."""
    if options.thermostat and options.ensemble is None:
        is_bulk = len(atoms) > FEW_ATOMS and filled_directions(atoms).any()
        options = replace(options, ensemble="csvr" if is_bulk else "mixed")
    if options.swap and options.sample_interval is None:  # Exchanges leave no spectrum and no viscosity.
        options = replace(options, sample_interval=0)
    needs_interval = records and options.sample_interval is None
    if options.timestep and not needs_interval:
        return options
    vibrations = vibrations_of(engine, atoms)
    timestep = options.timestep or _timestep(vibrations, atoms, options)
    if needs_interval:
        spacing = min(LONGEST_SAMPLE, 2 * math.pi / (SAMPLES_PER_PERIOD * vibrations.highest))
        options = replace(options, sample_interval=max(1, int(spacing / timestep)))
    return replace(options, timestep=timestep)


def _timestep(vibrations: Vibrations, atoms: Atoms, options: DynamicsOptions) -> float:
    hottest = max(options.temperature or 0, options.final_temperature or 0)
    thermal_speed = math.sqrt(3 * units.kB * hottest / atoms.get_masses().min()) * units.fs
    fastest = np.linalg.norm(atoms.get_velocities(), axis=1).max() * units.fs
    longest = 1 / max(
        vibrations.highest / MAX_PHASE,
        vibrations.rms / math.sqrt(4 * MAX_COOLING),
        thermal_speed / MAX_THERMAL_MOVE,
        fastest / MAX_MOVE,
    )
    return max((step for step in TIMESTEPS if step <= longest), default=TIMESTEPS[0])


def vibrations_of(engine: Engine, atoms: Atoms) -> Vibrations:
    """By Lanczos's method on the mass-weighted Hessian, whose products are differences of forces."""
    weights = free_directions(atoms) / np.sqrt(atoms.get_masses())[:, None]
    forces, moved = engine(atoms).forces, atoms.copy()

    def hessian_times(vector: np.ndarray) -> np.ndarray:
        scale = PROBE_MOVE / abs(weights * vector).max()
        moved.positions = atoms.positions + scale * weights * vector
        return weights * (forces - engine(moved).forces) / scale

    # A random vector's overlap with its product is the mean of all ω², up to noise that more of them lower.
    count = min(LANCZOS_STEPS, math.ceil(PROBED_ATOMS / len(atoms)))
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (count, *weights.shape)) * (weights > 0)
    if not probes.any():
        return Vibrations(SOFTEST, SOFTEST)
    mean_square = sum(np.vdot(probe, hessian_times(probe)) for probe in probes) / np.vdot(probes, probes)
    vector = probes[0]
    previous = np.zeros_like(vector)
    diagonal, beside = list[float](), list[float]()  # of the tridiagonal matrix that stands for the Hessian
    while len(diagonal) < LANCZOS_STEPS and (length := float(np.linalg.norm(vector))) > 1e-6:
        vector = vector / length
        product = hessian_times(vector)
        diagonal.append(float(np.sum(product * vector)))
        beside.append(length)
        previous, vector = vector, product - diagonal[-1] * vector - length * previous
    if not np.isfinite(diagonal).all():
        return Vibrations(SOFTEST, SOFTEST)
    squares = np.linalg.eigvalsh(np.diag(diagonal) + np.diag(beside[1:], -1))
    highest, rms = np.sqrt([abs(squares).max(), max(mean_square, 0)]) * units.fs + SOFTEST
    return Vibrations(float(highest), float(rms))
