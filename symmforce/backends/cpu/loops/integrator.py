"""The parts of `integrator.take_step`, as the CPU engine's loop calls them."""

import math
from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.loops.compiling import subroutine
from symmforce.backends.integrator import FIRST_CELL_NORMAL, MAX_MOVE, Bath, Motion, Tape, splitmix
from symmforce.model.strain import VOIGT_INDEX

# The entries of `Integration.progress`.
STEP = 0
AWAITS_FORCES = 1  # 1 if that step's atoms have moved, but their forces are still to come
NEXT_PASS = 2  # above 0 while the loop has paused before that pass, for the host to sum over the charges

NUMBERS_OF_BATH = "damping", "thermal_energy", "heating", "pressure", "compliance"

_splitmix = subroutine(splitmix)


class Integration(NamedTuple):
    """`Motion` as the kernel takes it. A lone force call is the second half of a step, with no velocities."""

    velocities: np.ndarray  # (atoms, 3)
    masses: np.ndarray  # (atoms, 1)
    inverse_mass: np.ndarray  # (atoms, 3)
    strain_gradient: np.ndarray  # (6,) of the last force call
    progress: np.ndarray
    last_step: int
    timestep: float
    bath: Bath
    tape: Tape
    noise: np.ndarray  # (atoms, 3) room for what the thermostat adds to the velocities
    matrices: np.ndarray  # (3, 3, 3) room for the barostat

    @classmethod
    def of(cls, motion: Motion, steps: int) -> "Integration":
        """The kernel is compiled for one type of each field, and does not check it."""
        bath = motion.bath
        numbers = {name: float(getattr(bath, name)) for name in NUMBERS_OF_BATH}
        return cls(
            velocities=motion.velocities,
            masses=np.array(motion.masses, float),
            inverse_mass=np.array(motion.inverse_mass, float, order="C"),
            strain_gradient=motion.outputs.strain_gradients.sum(0, dtype=float),
            progress=np.array([motion.step, 0, 0], np.int64),
            last_step=motion.step + steps,
            timestep=float(motion.timestep),
            bath=Bath(
                fixes_center=bool(bath.fixes_center),
                rescales=bool(bath.rescales),
                mixing_interval=int(bath.mixing_interval),
                modes=np.array(bath.modes, float, order="C"),
                seed=bath.seed,
                **numbers,
            ),
            tape=motion.tape,
            noise=np.zeros(motion.velocities.shape),
            matrices=np.zeros((3, 3, 3)),
        )

    def needs_stress(self) -> bool:
        """Whether the barostat or the tape reads that of the present step."""
        interval = self.tape.interval
        return len(self.bath.modes) > 0 or (interval > 0 and self.progress[STEP] % interval == 0)

    @classmethod
    def at_rest(cls) -> "Integration":
        nothing, progress = np.zeros((0, 3)), np.zeros(3, np.int64)
        return cls(
            nothing,
            nothing,
            nothing,
            np.zeros(6),
            progress,
            0,
            0.0,
            Bath(),
            Tape.blank(),
            nothing,
            np.zeros((3, 3, 3)),
        )


@subroutine
def kick(motion: Integration, forces: np.ndarray) -> None:
    for i in range(len(motion.velocities)):
        for axis in range(3):
            motion.velocities[i, axis] += motion.timestep / 2 * motion.inverse_mass[i, axis] * forces[i, axis]


@subroutine
def moves_are_small(motion: Integration, forces: np.ndarray) -> bool:
    """Whether the next step moves no atom by more than MAX_MOVE, or by NaN."""
    small = True
    for i in range(len(motion.velocities)):
        square = 0.0
        for axis in range(3):
            gain = motion.timestep / 2 * motion.inverse_mass[i, axis] * forces[i, axis]
            square += (motion.timestep * (motion.velocities[i, axis] + gain)) ** 2
        small &= square <= MAX_MOVE**2
    return small


@subroutine
def drift(motion: Integration, positions: np.ndarray, cell: np.ndarray) -> None:
    """Half a drift, the thermostat, half a drift, and the barostat."""
    bath, velocities = motion.bath, motion.velocities
    thermal_energy = max(0.0, bath.thermal_energy + bath.heating * motion.progress[STEP])
    if bath.damping != 1:
        _draw_noise(motion, (1 - bath.damping**2) * thermal_energy)
    if bath.fixes_center:
        _remove_drift(velocities, motion.masses)
        _remove_drift(motion.noise, motion.masses)
    strain, deformation = motion.matrices[0], motion.matrices[1]
    if len(bath.modes):
        _write_strain(strain, motion, abs(_determinant(cell)), thermal_energy)
    mixes = bath.mixing_interval > 0 and motion.progress[STEP] % bath.mixing_interval == 0
    kept, added = _rescaling(motion) if bath.rescales and not mixes else (bath.damping, 1.0)
    for i in range(len(velocities)):
        for axis in range(3):
            after = kept * velocities[i, axis] + added * motion.noise[i, axis]
            positions[i, axis] += motion.timestep / 2 * (velocities[i, axis] + after)
            velocities[i, axis] = after
    if len(bath.modes):
        _write_exponential(deformation, strain, 1.0, False)
        _multiply(positions, deformation)
        _multiply(cell, deformation)
        _write_exponential(deformation, strain, -1.0, True)
        _multiply(velocities, deformation)


@subroutine
def record(motion: Integration, cell: np.ndarray) -> None:
    """`Motion.record`."""
    tape, step, velocities = motion.tape, motion.progress[STEP], motion.velocities
    if tape.interval == 0 or step % tape.interval:
        return
    row, volume = tape.filled[0], abs(_determinant(cell)) or 1.0
    tape.filled[0] += 1
    tape.steps[row] = step
    for a in range(3):
        for b in range(a + 1):
            total = motion.strain_gradient[VOIGT_INDEX[a, b]]
            for i in range(len(velocities)):
                total -= motion.masses[i, 0] * velocities[i, a] * velocities[i, b]
            tape.stresses[row, VOIGT_INDEX[a, b]] = total / volume
        for k in range(len(tape.atoms)):
            tape.velocities[row, k, a] = velocities[tape.atoms[k], a]


@subroutine
def _draw_noise(motion: Integration, energy: float) -> None:
    key = _key(motion.bath.seed, motion.progress[STEP])
    normals = 0.0, 0.0
    for index in range(motion.noise.size):
        i, axis = divmod(index, 3)
        if index % 2 == 0:
            normals = _two_normals(key, index)
        motion.noise[i, axis] = math.sqrt(energy * motion.inverse_mass[i, axis]) * normals[index % 2]


@subroutine
def _remove_drift(velocities: np.ndarray, masses: np.ndarray) -> None:
    for axis in range(3):
        momentum = mass = 0.0
        for i in range(len(velocities)):
            momentum += masses[i, 0] * velocities[i, axis]
            mass += masses[i, 0]
        for i in range(len(velocities)):
            velocities[i, axis] -= momentum / mass


@subroutine
def _rescaling(motion: Integration) -> tuple[float, float]:
    """The factors on the velocities and on the noise."""
    old = new = 0.0
    for i in range(len(motion.velocities)):
        for axis in range(3):
            before = motion.velocities[i, axis]
            old += motion.masses[i, 0] * before**2
            new += motion.masses[i, 0] * (motion.bath.damping * before + motion.noise[i, axis]) ** 2
    return (math.sqrt(new / old), 0.0) if old > 0 else (motion.bath.damping, 1.0)


@subroutine
def _write_strain(strain: np.ndarray, motion: Integration, volume: float, thermal_energy: float) -> None:
    bath, step, excess = motion.bath, motion.progress[STEP], motion.matrices[2]
    for a in range(3):
        for b in range(a + 1):
            virial = (a == b) * thermal_energy / 4 - motion.strain_gradient[VOIGT_INDEX[a, b]]
            for i in range(len(motion.velocities)):
                virial += motion.masses[i, 0] * motion.velocities[i, a] * motion.velocities[i, b]
            excess[a, b] = excess[b, a] = virial / volume - bath.pressure * (a == b)
            strain[a, b] = strain[b, a] = 0
    for k in range(len(bath.modes)):
        amount = 0.0
        for later in range(2):
            normal = _two_normals(_key(bath.seed, step + later), FIRST_CELL_NORMAL + k - k % 2)[k % 2]
            amount += math.sqrt(2 * bath.compliance * thermal_energy / volume) * normal / 2
        for a, b in np.ndindex(3, 3):
            amount += bath.compliance * bath.modes[k, a, b] * excess[a, b]
        for a, b in np.ndindex(3, 3):
            strain[a, b] += amount * bath.modes[k, a, b]


@subroutine
def _write_exponential(result: np.ndarray, strain: np.ndarray, sign: float, transposed: bool) -> None:
    for a, b in np.ndindex(3, 3):
        square = strain[a, 0] * strain[0, b] + strain[a, 1] * strain[1, b] + strain[a, 2] * strain[2, b]
        result[(b, a) if transposed else (a, b)] = (a == b) + sign * strain[a, b] + square / 2


@subroutine
def _multiply(rows: np.ndarray, matrix: np.ndarray) -> None:
    """rows = rows @ matrix"""
    for i in range(len(rows)):
        x, y, z = rows[i, 0], rows[i, 1], rows[i, 2]
        for axis in range(3):
            rows[i, axis] = x * matrix[0, axis] + y * matrix[1, axis] + z * matrix[2, axis]


@subroutine
def _determinant(cell: np.ndarray) -> float:
    total = 0.0
    for a in range(3):
        b, c = (a + 1) % 3, (a + 2) % 3
        total += cell[0, a] * (cell[1, b] * cell[2, c] - cell[1, c] * cell[2, b])
    return total


@subroutine
def _key(seed: int, step: int) -> np.uint64:
    return _splitmix(_splitmix(np.uint64(seed)) + np.uint64(step))


@subroutine
def _two_normals(key: np.uint64, index: int) -> tuple[float, float]:
    """Those of `integrator.random_normals` at an even index and the next."""
    bits = _splitmix(key + np.uint64(index))
    radius = math.sqrt(-2 * math.log((np.uint32(bits) + 0.5) / 2.0**32))
    angle = (bits >> np.uint64(32)) * (2 * math.pi / 2.0**32)
    return radius * math.cos(angle), radius * math.sin(angle)
