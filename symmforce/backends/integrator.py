"""The definition of a step of dynamics.

The CPU and GPU engines compile the same step, and are tested against it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.backends.restraint import Restraint
from symmforce.model.outputs import Outputs
from symmforce.model.strain import as_matrix, as_voigt

MAX_MOVE = 1.0  # Å in one step. An atom that fast has jumped over whatever it should have hit.

FIRST_CELL_NORMAL = 2**40  # the index of the barostat's first random number, far beyond those of the atoms

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_FIRST_FACTOR = 0xBF58476D1CE4E5B9
SPLITMIX_SECOND_FACTOR = 0x94D049BB133111EB


class Bath(NamedTuple):
    """What acts on the atoms besides their forces, in ASE's units. With the defaults, nothing does."""

    fixes_center: bool = False  # whether the centre of mass is held at rest
    damping: float = 1.0  # the share of a velocity that Langevin's friction leaves after a step
    rescales: bool = False  # whether the thermostat gives all velocities one factor
    # Above 0, a thermostat that rescales is Langevin's at each multiple of this step.
    mixing_interval: int = 0
    thermal_energy: float = 0.0  # kT at step 0
    heating: float = 0.0  # what kT gains in each step
    pressure: float = 0.0
    # In a step, an excess pressure p strains the cell by cell_rate · p·V / (cell_energy + stiffening · V).
    cell_rate: float = 0.0
    cell_energy: float = 1.0
    stiffening: float = 0.0
    modes: np.ndarray = np.zeros((0, 3, 3))  # the `strain_modes` of the barostat
    seed: int = 0


class Tape(NamedTuple):
    """Room for what spectra and the viscosity need every few steps.

    Its owner empties it before it is full.
    """

    interval: int  # steps between samples, or 0 for none
    atoms: np.ndarray  # (followed,) the indices of those whose velocities are kept
    filled: np.ndarray  # (1,) the samples that it holds
    steps: np.ndarray  # (capacity,)
    stresses: np.ndarray  # (capacity, 6) eV/Å³ with the kinetic part, or in eV for a cell without a volume
    velocities: np.ndarray  # (capacity, followed, 3)

    @classmethod
    def blank(cls, interval: int = 0, atoms: ArrayLike = (), capacity: int = 0) -> "Tape":
        followed = np.array(atoms, np.int64)
        rows = np.zeros(capacity, np.int64), np.zeros((capacity, 6)), np.zeros((capacity, len(followed), 3))
        return cls(interval, followed, np.zeros(1, np.int64), *rows)


class AddedForce(NamedTuple):
    """A force beside the model's, such as a bias. It acts at each multiple of `interval` steps.

    `add(step, atoms, outputs)` changes the forces and the strain gradients of the outputs in place.
    """

    add: Callable[[int, Atoms, Outputs[np.ndarray]], None]
    interval: int = 1
    restraint: Restraint | None = None  # If the force is that of a restraint, an engine may compile it.
    # If it scales the model's forces down, this gives their largest share in a range of steps.
    model_share: Callable[[range], float] | None = None

    @classmethod
    def of(cls, restraint: Restraint) -> "AddedForce":
        return cls(restraint.add, restraint=restraint)


@dataclass
class Motion:
    """The state of a simulation, in ASE's units and in float64."""

    atoms: Atoms  # Its positions and its cell move. The positions are never wrapped.
    velocities: np.ndarray  # (atoms, 3)
    outputs: Outputs[np.ndarray]  # at the present positions
    step: int
    timestep: float
    inverse_mass: np.ndarray  # (atoms, 3), 0 along a fixed direction
    bath: Bath
    tape: Tape = field(default_factory=Tape.blank)
    added: Sequence[AddedForce] = ()  # The `outputs` include them.

    def add_forces(self, step: int, outputs: Outputs[np.ndarray]) -> Outputs[np.ndarray]:
        """Return the same outputs, with the added forces that act at this step."""
        for force in self.added:
            if step % force.interval == 0:
                force.add(step, self.atoms, outputs)
        return outputs

    @property
    def masses(self) -> np.ndarray:
        """(atoms, 1)"""
        return self.atoms.get_masses()[:, None]

    @property
    def thermal_energy(self) -> float:
        """The bath's present kT."""
        return max(0.0, self.bath.thermal_energy + self.bath.heating * self.step)

    @property
    def degrees_of_freedom(self) -> int:
        return int(np.count_nonzero(self.inverse_mass)) - 3 * self.bath.fixes_center

    def kicked_velocities(self) -> np.ndarray:
        """The velocities after the present forces have acted for half a step."""
        return self.velocities + self.timestep / 2 * self.inverse_mass * self.outputs.forces

    def without_drift(self, velocities: np.ndarray) -> np.ndarray:
        """Less that of the centre of mass, if the bath fixes it."""
        if not self.bath.fixes_center:
            return velocities
        masses = self.masses
        return velocities - (masses * velocities).sum(0) / masses.sum()

    def stress(self) -> np.ndarray:
        """(6,) as `Tape.stresses`."""
        kinetic = (self.masses * self.velocities).T @ self.velocities
        return (self.outputs.strain_gradients.sum(0) - as_voigt(kinetic)) / (self.atoms.cell.volume or 1)

    def needs_stress_at(self, step: int) -> bool:
        """Whether the barostat or the tape reads it."""
        return len(self.bath.modes) > 0 or (self.tape.interval > 0 and step % self.tape.interval == 0)

    def record(self) -> None:
        """Add a sample to the tape, if one is due."""
        tape, row = self.tape, self.tape.filled[0]
        if tape.interval and self.step % tape.interval == 0:
            tape.steps[row] = self.step
            tape.stresses[row] = self.stress()
            tape.velocities[row] = self.velocities[tape.atoms]
            tape.filled[0] += 1


def take_step(motion: Motion, evaluate: Callable[[Atoms], Outputs[np.ndarray]]) -> bool:
    """One step of BAOAB, which with no bath is velocity Verlet:

        v += dt/2 · F/m        x += dt/2 · v        v = thermostat(v)        x += dt/2 · v
        the barostat deforms x, v and the cell      F = forces(x)            v += dt/2 · F/m

    If the step would move an atom by more than MAX_MOVE, or by NaN, nothing changes and the answer is False.
    """
    atoms, kicked = motion.atoms, motion.kicked_velocities()
    if not (motion.timestep * np.linalg.norm(kicked, axis=1) <= MAX_MOVE).all():
        return False
    before = motion.without_drift(kicked)
    motion.velocities[:] = _thermostat(motion, before)
    atoms.positions += motion.timestep / 2 * (before + motion.velocities)
    if len(motion.bath.modes):
        strain = _barostat(motion, before)
        atoms.positions = atoms.positions @ _exponential(strain)
        atoms.cell = atoms.cell.array @ _exponential(strain)
        motion.velocities[:] = motion.velocities @ _exponential(-strain).T
    motion.outputs = motion.add_forces(motion.step + 1, evaluate(atoms))
    motion.velocities[:] = motion.kicked_velocities()
    motion.step += 1
    motion.record()
    return True


def _thermostat(motion: Motion, before: np.ndarray) -> np.ndarray:
    """Langevin's friction and noise, or else one factor that gives the kinetic energy which those would give.

    The second is the velocity rescaling of Bussi, Donadio and Parrinello, J. Chem. Phys. 126, 014101 (2007).
    """
    bath = motion.bath
    noise = np.sqrt((1 - bath.damping**2) * motion.thermal_energy * motion.inverse_mass)
    normals = random_normals(bath.seed, motion.step, before.size).reshape(before.shape)
    after = bath.damping * before + motion.without_drift(noise * normals)
    old, new = ((motion.masses * velocities**2).sum() for velocities in (before, after))
    mixes = bath.mixing_interval and motion.step % bath.mixing_interval == 0
    if bath.rescales and not mixes and old > 0:
        return before * math.sqrt(new / old)
    return after


def _barostat(motion: Motion, velocities: np.ndarray) -> np.ndarray:
    """(3, 3) a step's strain, by the cell rescaling of Bernetti and Bussi, J. Chem. Phys. 153, 114107 (2020).

    Each mode drifts with its excess pressure, and diffuses. The mobility is the inverse of an energy, the
    bulk modulus times the volume. For each atom, that differs far less between a gas, a liquid and a solid
    than the modulus does.

    A mode's noise is the mean of this step's number and the next one's, which gives an elastic cell the right
    variance at any step (Leimkuhler and Matthews). Steps in ln V need an added pressure of kT / V. A mobility
    that goes as V^(-s) takes s·kT / V off that, and gives a quarter of it back, since successive noises have
    a covariance of 1/4.
    """
    bath, volume = motion.bath, motion.atoms.cell.volume
    stiffness = bath.cell_energy + bath.stiffening * volume
    mobility, power = bath.cell_rate / stiffness, bath.stiffening * volume / stiffness
    virial = (motion.masses * velocities).T @ velocities - as_matrix(motion.outputs.strain_gradients.sum(0))
    isotropic = (1 - 0.75 * power) * motion.thermal_energy - bath.pressure * volume
    excess = np.einsum("kab,ab->k", bath.modes, virial + isotropic * np.eye(3))
    normals = [random_normals(bath.seed, motion.step + k, len(excess), FIRST_CELL_NORMAL) for k in (0, 1)]
    noise = math.sqrt(2 * mobility * motion.thermal_energy) * np.mean(normals, 0)
    return np.einsum("k,kab->ab", mobility * excess + noise, bath.modes)


def _exponential(strain: np.ndarray) -> np.ndarray:
    """To second order, since a step's strain is about 10⁻⁴."""
    return np.eye(3) + strain + strain @ strain / 2


def random_normals(seed: int, step: int, count: int, first: int = 0) -> np.ndarray:
    """Numbers from N(0, 1) that depend only on the seed, the step and their index.

    A run can therefore go on from any step, and on any back end. Each 64 random bits give two numbers, by
    Box and Muller's transform of their halves.
    """
    key = splitmix(splitmix(np.array([seed], np.uint64)) + np.uint64(step))
    bits = splitmix(key + np.arange(first, first + count, 2, dtype=np.uint64))
    radius = np.sqrt(-2 * np.log((bits.astype(np.uint32) + 0.5) / 2.0**32))
    angle = (bits >> np.uint64(32)) * (2 * math.pi / 2.0**32)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()[:count]


def splitmix(count: np.ndarray) -> np.ndarray:
    """The count-th number of SplitMix64, in uint64."""
    bits = (count + np.uint64(1)) * np.uint64(SPLITMIX_INCREMENT)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(SPLITMIX_FIRST_FACTOR)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(SPLITMIX_SECOND_FACTOR)
    return bits ^ (bits >> np.uint64(31))
