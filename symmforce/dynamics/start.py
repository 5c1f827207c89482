"""From a user's structure to the `Motion` that a simulation starts with."""

import logging
import math
import warnings

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian

from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Engine
from symmforce.data.electrons import CHARGE_KEYS, SPIN_KEYS
from symmforce.errors import DataWarning, InputError
from symmforce.options import DynamicsOptions

logger = logging.getLogger(__name__)

# The fields of the start that a simulation keeps. Others, such as labels, would go stale.
KEPT_COLUMNS = (
    "numbers",
    "positions",
    "momenta",
    "masses",
    "move_mask",
    "tags",
    "initial_magmoms",
    "initial_charges",
)
KEPT_KEYS = *CHARGE_KEYS, *SPIN_KEYS  # in any case of letters


def constraints_for(fixed: np.ndarray) -> list[FixAtoms | FixCartesian]:
    """ASE's constraints for a mask (atoms, 3) of the directions that are fixed."""
    groups = [
        (np.flatnonzero((fixed == axes).all(1)), axes) for axes in np.unique(fixed[fixed.any(1)], axis=0)
    ]
    return [FixAtoms(indices) if axes.all() else FixCartesian(indices, axes) for indices, axes in groups]


def starting_atoms(source: Atoms, location: str) -> Atoms:
    """The part of a structure that dynamics uses, checked."""
    if not len(source):
        raise InputError(f"{location}: has no atoms")
    if other := source.info.get("other_constraints"):
        advice = "md can only fix atoms along x, y and z; for others, use the calculator"
        raise InputError(f"{location}: has the constraints {other}, and {advice}")
    atoms = Atoms(cell=source.cell, pbc=source.pbc)
    atoms.info = {key: value for key, value in source.info.items() if str(key).lower() in KEPT_KEYS}
    atoms.arrays = {name: source.arrays[name].copy() for name in KEPT_COLUMNS if name in source.arrays}
    for name, shapes in (("masses", [()]), ("momenta", [(3,)]), ("move_mask", [(), (3,)])):
        column = atoms.arrays.get(name)
        if column is not None and (
            column.shape[1:] not in shapes
            or column.dtype.kind not in "fib"
            or not np.isfinite(column).all()
            or (name == "masses" and column.min() <= 0)
        ):
            raise InputError(f"{location}: its column {name} has the wrong width, or impossible values")
    for name in source.arrays:
        if name.lower() in ("vel", "velo", "velocity", "velocities", "mass"):
            message = f"{location}: the column {name} is not used; only ASE's momenta and masses are"
            warnings.warn(message, DataWarning, stacklevel=3)
    return atoms


def set_in_motion(
    engine: Engine, atoms: Atoms, location: str, settings: DynamicsOptions, step: int, fresh: bool
) -> Motion:
    """A `fresh` simulation may need velocities drawn. One that is resumed keeps its own."""
    if settings.ensemble == "langevin" and settings.temperature is None:
        raise InputError("the ensemble langevin needs a temperature")
    ensemble = f"Langevin dynamics at {settings.temperature:g} K" if settings.thermostat else "NVE"
    logger.info("%s, of %d atoms, in steps of %g fs.", ensemble, len(atoms), settings.timestep)
    masses = atoms.get_masses()[:, None]
    timestep = settings.timestep * units.fs
    free = np.ones((len(atoms), 3), bool)
    if "move_mask" in atoms.arrays:
        free &= atoms.arrays["move_mask"].reshape(len(atoms), -1) != 0
    thermal = np.sqrt(units.kB * (settings.temperature or 0) / masses) * free  # a velocity's deviation
    velocities = atoms.get_momenta() / masses * free
    if fresh and settings.temperature is not None and not (settings.thermostat and velocities.any()):
        logger.info("Drawing velocities at %g K.", settings.temperature)
        velocities = _drawn_velocities(thermal, masses, settings.seed)
    damping = math.exp(-settings.friction * settings.timestep) if settings.thermostat else 1.0
    noise = math.sqrt(1 - damping**2) * thermal
    outputs = engine(atoms, location)
    return Motion(atoms, velocities, outputs, step, timestep, free / masses, damping, noise, settings.seed)


def _drawn_velocities(thermal: np.ndarray, masses: np.ndarray, seed: int) -> np.ndarray:
    """Maxwell–Boltzmann velocities, at exactly the temperature, with no drift unless an atom is fixed."""
    velocities = thermal * np.random.default_rng(seed).normal(size=thermal.shape)
    if thermal.all() and len(masses) > 1:
        velocities -= (masses * velocities).sum(0) / masses.sum()
    return velocities * math.sqrt((masses * thermal**2).sum() / ((masses * velocities**2).sum() or 1))
