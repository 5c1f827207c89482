"""From a user's structure to the `Motion` that a simulation starts with."""

import math
import warnings

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian

from symmforce.backends.integrator import Bath, Motion
from symmforce.backends.interface import Engine
from symmforce.data.electrons import CHARGE_KEYS, SPIN_KEYS, state_of
from symmforce.data.formats.ase_io import detached
from symmforce.data.reading import structures_of
from symmforce.errors import DataWarning, InputError
from symmforce.files import FilePath
from symmforce.limits import MAX_ATOMS
from symmforce.model.strain import strain_modes
from symmforce.options.declaring import Counts
from symmforce.options.dynamics import DynamicsOptions
from symmforce.options.reading import ReadOptions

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

# The barostat's time holds for this bulk modulus times the volume of an atom, in eV: 10 GPa and 10 Å³.
BAROSTAT_ENERGY = 100 * units.GPa
STIFFENING = 4.0  # A bulk modulus grows by about this times the pressure.
LEAST_BAROSTAT_STEPS = 20  # A time of fewer steps would let the cell of a stiff solid or molecule overshoot.
MIXING_INTERVAL = 10  # steps. The ensemble `mixed` so has a tenth of Langevin's friction.
LEAST_DRIFT = 1e-8  # of the kinetic energy. With less in it, the centre of mass counts as at rest.


def constraints_for(fixed: np.ndarray) -> list[FixAtoms | FixCartesian]:
    """ASE's constraints for a mask (atoms, 3) of the directions that are fixed."""
    groups = [
        (np.flatnonzero((fixed == axes).all(1)), axes) for axes in np.unique(fixed[fixed.any(1)], axis=0)
    ]
    return [FixAtoms(indices) if axes.all() else FixCartesian(indices, axes) for indices, axes in groups]


def as_ase_atoms(atoms: Atoms) -> Atoms:
    """Return the same object, with ASE's constraints in place of its column `move_mask`."""
    if "move_mask" in atoms.arrays:
        atoms.set_constraint(constraints_for(~free_directions(atoms)))
        del atoms.arrays["move_mask"]
    return atoms


def refuse_unfit_start(atoms: Atoms, location: str) -> None:
    if not len(atoms):
        raise InputError(f"{location}: has no atoms")
    if other := atoms.info.get("other_constraints"):
        advice = "atoms can only be fixed along x, y and z; for others, use the calculator"
        raise InputError(f"{location}: has the constraints {other}, and {advice}")
    for name, shapes in (("masses", [()]), ("momenta", [(3,)]), ("move_mask", [(), (3,)])):
        column = atoms.arrays.get(name)
        if column is not None and (
            column.shape[1:] not in shapes
            or column.dtype.kind not in "fib"
            or not np.isfinite(column).all()
            or (name == "masses" and column.min() <= 0)
        ):
            raise InputError(f"{location}: its column {name} has the wrong width, or impossible values")


def starting_atoms(source: Atoms, location: str) -> Atoms:
    """The part of a structure that dynamics uses, checked."""
    refuse_unfit_start(source, location)
    atoms = Atoms(cell=source.cell, pbc=source.pbc)
    atoms.info = {key: value for key, value in source.info.items() if str(key).lower() in KEPT_KEYS}
    atoms.arrays = {name: source.arrays[name].copy() for name in KEPT_COLUMNS if name in source.arrays}
    for name in source.arrays:
        if name.lower() in ("vel", "velo", "velocity", "velocities", "mass"):
            message = f"{location}: the column {name} is not used; only ASE's momenta and masses are"
            warnings.warn(message, DataWarning, stacklevel=3)
    return atoms


def read_start(source: Atoms | FilePath, options: ReadOptions) -> tuple[str, Atoms]:
    """The `starting_atoms` of a structure or of a file's last frame, after what messages call it."""
    location = "the structure" if isinstance(source, Atoms) else str(source)
    _, structure = structures_of(source, options)[-1]
    return location, starting_atoms(detached(structure), location)


def repeated(atoms: Atoms, counts: Counts | None, location: str) -> Atoms:
    """A supercell, whose charge and unpaired electrons are those of all its copies."""
    if counts is None or (copies := math.prod(counts)) == 1:
        return atoms
    if (~atoms.pbc & (np.array(counts) > 1)).any():
        raise InputError(f"{location}: can be repeated only along the cell vectors that are periodic")
    if copies * len(atoms) > MAX_ATOMS:
        raise InputError(f"{location}: {copies:,} copies are past the limit of {MAX_ATOMS:,} atoms")
    supercell, state = atoms.repeat(counts), state_of(atoms)
    for key in [key for key in supercell.info if str(key).lower() in KEPT_KEYS]:
        total = copies * state.charge if key.lower() in CHARGE_KEYS else 1 + copies * (state.multiplicity - 1)
        supercell.info[key] = int(total) if float(total).is_integer() else total
    return supercell


def set_in_motion(
    engine: Engine, atoms: Atoms, location: str, settings: DynamicsOptions, step: int, fresh: bool
) -> Motion:
    """A `fresh` simulation may need velocities drawn. One that is resumed keeps its own.

    The thermostat is at `settings.temperature` at this step.
    """
    free = free_directions(atoms)
    assert settings.timestep
    masses = atoms.get_masses()[:, None]
    velocities = atoms.get_momenta() / masses * free
    # Copies with equal velocities would stay equal for ever.
    keeps_velocities = settings.thermostat and velocities.any() and math.prod(settings.repeat or [1]) == 1
    draws = fresh and settings.temperature is not None and not keeps_velocities
    is_free = settings.free_center
    if is_free is None:
        is_free = not settings.thermostat and not draws and has_drift(masses, velocities, LEAST_DRIFT)
    bath = _bath(settings, atoms, step)._replace(
        fixes_center=not is_free and bool(free.all()) and len(atoms) > 1
    )
    motion = Motion(
        atoms, velocities, engine(atoms, location), step, settings.timestep * units.fs, free / masses, bath
    )
    if draws:
        motion.velocities = _drawn_velocities(motion)
    motion.velocities = motion.without_drift(motion.velocities)
    return motion


def free_directions(atoms: Atoms) -> np.ndarray:
    """(atoms, 3) whether each atom may move along each axis."""
    mask = atoms.arrays.get("move_mask", np.ones(len(atoms)))
    return np.ones((len(atoms), 3), bool) & (mask.reshape(len(atoms), -1) != 0)


def is_free_molecule(atoms: Atoms) -> bool:
    """Whether a structure may turn as a whole at no cost."""
    return not atoms.pbc.any() and bool(free_directions(atoms).all())


def refuse_contradictions(settings: DynamicsOptions, atoms: Atoms, location: str) -> None:
    if settings.ensemble not in (None, "nve") and settings.temperature is None:
        raise InputError(f"the ensemble {settings.ensemble} needs a temperature")
    for name in ("final_temperature", "pressure", "swap"):
        if getattr(settings, name) is not None and not settings.thermostat:
            raise InputError(f"{name} needs a thermostat: a temperature, and an ensemble other than nve")
    if settings.pressure is None:
        if settings.cell:
            raise InputError("cell says what a barostat changes, so it needs a pressure, such as 0")
    elif not atoms.pbc.any() or not atoms.cell.volume:
        raise InputError(f"{location}: a barostat needs a periodic cell with a volume")
    elif not free_directions(atoms).all():
        raise InputError(f"{location}: has fixed atoms, which a barostat would move with the cell")


def _bath(settings: DynamicsOptions, atoms: Atoms, step: int) -> Bath:
    assert settings.timestep
    now = units.kB * (settings.temperature or 0)
    final = now if settings.final_temperature is None else units.kB * settings.final_temperature
    heating = (final - now) / (settings.steps - step) if settings.steps > step else 0.0
    bath = Bath(
        damping=math.exp(-settings.friction * settings.timestep) if settings.thermostat else 1.0,
        rescales=settings.ensemble in ("csvr", "mixed"),
        mixing_interval=MIXING_INTERVAL if settings.ensemble == "mixed" else 0,
        thermal_energy=now - heating * step,
        heating=heating,
        seed=settings.seed,
    )
    if settings.pressure is None:
        return bath
    steps = max(settings.barostat_time / settings.timestep, LEAST_BAROSTAT_STEPS)
    return bath._replace(
        pressure=settings.pressure * units.GPa,
        cell_rate=1 / (3 * steps),
        cell_energy=BAROSTAT_ENERGY * len(atoms),
        stiffening=STIFFENING * abs(settings.pressure) * units.GPa,
        modes=strain_modes(atoms.cell.array, atoms.pbc, settings.cell or "isotropic"),
    )


def has_drift(masses: np.ndarray, velocities: np.ndarray, least: float) -> bool:
    """Whether the centre of mass has over this share of the kinetic energy."""
    of_center = np.square((masses * velocities).sum(0)).sum() / masses.sum()
    return bool(of_center > least * (masses * velocities**2).sum())


def _drawn_velocities(motion: Motion) -> np.ndarray:
    """Maxwell–Boltzmann velocities, at exactly the bath's temperature."""
    normals = np.random.default_rng(motion.bath.seed).normal(size=motion.inverse_mass.shape)
    velocities = motion.without_drift(np.sqrt(motion.inverse_mass) * normals)
    wanted = motion.degrees_of_freedom * motion.thermal_energy
    return velocities * math.sqrt(wanted / ((motion.masses * velocities**2).sum() or 1))
