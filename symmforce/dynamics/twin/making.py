"""Making a twin for a simulation: a hot run gives its frames, and a trial in NVE its inner steps."""

import math
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from ase import Atoms

from symmforce.backends.integrator import Bath, Motion, Tape
from symmforce.backends.interface import Engine
from symmforce.data.frame import Frame
from symmforce.dynamics.thermo import Thermo
from symmforce.errors import InputError

if TYPE_CHECKING:
    from symmforce.training.twin import Pair

HOTTER = 1.2  # The twin's frames are this many times as hot as the simulation.
FRICTION = 0.01  # of their thermostat, in one step
SETTLING_STEPS = 200
POOL_ATOMS = 15_000  # The earlier frames of all pairs have about this many together.
PAIRS = 20, 700  # The number of pairs lies between these.
MOST_ATOMS = 1200  # Of a larger structure, a frame keeps this many around one atom.
TRIAL_SAMPLES = 80  # of the total energy


def side_run(motion: Motion, bath: Bath) -> Motion:
    """Return a copy at step 0, with another bath, and with no tape and no added forces."""
    return replace(
        motion,
        atoms=motion.atoms.copy(),
        velocities=motion.velocities.copy(),
        outputs=deepcopy(motion.outputs),
        step=0,
        bath=bath,
        tape=Tape.blank(),
        added=(),
    )


def reaches(engine: Engine, motion: Motion, step: int) -> bool:
    """Go on to this step, and say whether the motion has got there without blowing up."""
    with suppress(InputError):  # Atoms have met, or flown off.
        engine.advance(motion, step - motion.step)
    return motion.step == step


def thermal_energy_of(motion: Motion) -> float:
    """Return kT, of the atoms or of the thermostat, whichever is hotter."""
    return max(
        2 * Thermo.of(motion, 0.0).kinetic_eV / max(1, motion.degrees_of_freedom), motion.thermal_energy
    )


def hot_pairs(
    engine: Engine, motion: Motion, cutoff: float, steps: int
) -> tuple[list["Pair"], Motion | None]:
    """Return pairs of frames from these steps of a hotter copy, and its last state unless it has blown up."""
    from symmforce.training.twin import Pair  # A run with no twin need not import the training.

    rng = np.random.default_rng([motion.bath.seed, motion.step])
    bath = motion.bath._replace(
        damping=math.exp(-FRICTION),
        rescales=False,
        thermal_energy=HOTTER * thermal_energy_of(motion),
        heating=0.0,
        seed=int(rng.integers(2**62)),
    )
    hot, pairs = side_run(motion, bath), []
    hot.outputs = engine(hot.atoms)
    count = int(np.clip(POOL_ATOMS // len(hot.atoms), *PAIRS))
    elements = np.unique(hot.atoms.numbers)
    for number, step in enumerate(SETTLING_STEPS + steps * np.arange(count) // count):
        if not reaches(engine, hot, int(step)):
            return [], None
        center = rng.choice(np.flatnonzero(hot.atoms.numbers == elements[number % len(elements)]))
        kept, counted = _piece(hot.atoms, center, cutoff)
        atoms = hot.atoms.copy()
        before = _frame(engine, atoms, kept)
        atoms.positions += hot.timestep * hot.velocities
        pairs.append(Pair(before, _frame(engine, atoms, kept), hot.inverse_mass[kept] * counted[:, None]))
    return [pair for pair in pairs if pair.weights.any()], hot


def _piece(atoms: Atoms, center: int, cutoff: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the atoms to keep, and which of them have all that a twin's force depends on."""
    if len(atoms) <= MOST_ATOMS:
        return np.arange(len(atoms)), np.ones(len(atoms), bool)
    distances = atoms.get_distances(center, range(len(atoms)), mic=True)
    kept = np.argsort(distances, kind="stable")[:MOST_ATOMS]
    return kept, distances[kept] <= max(0.0, distances[kept[-1]] - 2 * cutoff)


def _frame(engine: Engine, whole: Atoms, kept: np.ndarray) -> Frame:
    atoms = Atoms(whole.numbers[kept], whole.positions[kept], cell=whole.cell, pbc=whole.pbc)
    return Frame(atoms, {"forces": engine(whole).forces[kept]})


def energy_noise(engine: Engine, motion: Motion, interval: int) -> float:
    """Return the eV by which the total energy of a copy in NVE varies, with a sample at this interval."""
    trial, energies = side_run(motion, Bath(fixes_center=motion.bath.fixes_center)), []
    for step in range(interval, interval * (TRIAL_SAMPLES + 1), interval):
        if not reaches(engine, trial, step):
            return math.inf
        energies.append(Thermo.of(trial, 0.0).total_eV)
    return float(np.nan_to_num(np.std(energies), nan=math.inf))
