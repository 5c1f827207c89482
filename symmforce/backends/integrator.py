"""The definition of a step of dynamics.

The CPU and GPU engines compile the same step, and are tested against it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from symmforce.model.outputs import Outputs

MAX_MOVE = 1.0  # Å in one step. An atom that fast has jumped over whatever it should have hit.

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_FIRST_FACTOR = 0xBF58476D1CE4E5B9
SPLITMIX_SECOND_FACTOR = 0x94D049BB133111EB


@dataclass
class Motion:
    """The state of a simulation, in ASE's units and in float64."""

    atoms: Atoms  # Its positions move, and are never wrapped.
    velocities: np.ndarray  # (atoms, 3)
    outputs: Outputs[np.ndarray]  # at the present positions
    step: int
    timestep: float
    inverse_mass: np.ndarray  # (atoms, 3), 0 along a fixed direction
    damping: float  # the share of a velocity that the thermostat keeps in a step; 1 in NVE
    noise: np.ndarray  # (atoms, 3) the deviation of what it adds; 0 in NVE and along a fixed direction
    seed: int

    def kicked_velocities(self) -> np.ndarray:
        """The velocities after the present forces have acted for half a step."""
        return self.velocities + self.timestep / 2 * self.inverse_mass * self.outputs.forces


def take_step(motion: Motion, evaluate: Callable[[Atoms], Outputs[np.ndarray]]) -> bool:
    """One step of BAOAB, which with no friction is velocity Verlet:

        v += dt/2 · F/m        x += dt/2 · v        v = damping·v + noise·N(0, 1)
        x += dt/2 · v          F = forces(x)        v += dt/2 · F/m

    If the step would move an atom by more than MAX_MOVE, or by NaN, nothing changes and the answer is False.
    """
    before = motion.kicked_velocities()
    if not (motion.timestep * np.linalg.norm(before, axis=1) <= MAX_MOVE).all():
        return False
    normals = random_normals(motion.seed, motion.step, before.size).reshape(before.shape)
    motion.velocities[:] = motion.damping * before + motion.noise * normals
    motion.atoms.positions += motion.timestep / 2 * (before + motion.velocities)
    motion.outputs = evaluate(motion.atoms)
    motion.velocities[:] = motion.kicked_velocities()
    motion.step += 1
    return True


def random_normals(seed: int, step: int, count: int) -> np.ndarray:
    """Numbers from N(0, 1) that depend only on the seed, the step and their index.

    A run can therefore go on from any step, and on any back end. Each 64 random bits give two numbers, by
    Box and Muller's transform of their halves.
    """
    key = splitmix(splitmix(np.array([seed], np.uint64)) + np.uint64(step))
    bits = splitmix(key + np.arange(0, count, 2, dtype=np.uint64))
    radius = np.sqrt(-2 * np.log((bits.astype(np.uint32) + 0.5) / 2.0**32))
    angle = (bits >> np.uint64(32)) * (2 * math.pi / 2.0**32)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()[:count]


def splitmix(count: np.ndarray) -> np.ndarray:
    """The count-th number of SplitMix64, in uint64. The CPU engine compiles this function as it stands."""
    bits = (count + np.uint64(1)) * np.uint64(SPLITMIX_INCREMENT)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(SPLITMIX_FIRST_FACTOR)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(SPLITMIX_SECOND_FACTOR)
    return bits ^ (bits >> np.uint64(31))
