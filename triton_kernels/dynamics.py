"""`integrator.take_step` in three kernels: bath, drift and, after the force call, kick.

The kick sums over the atoms all that the next step's thermostat and barostat need. The bath is one program,
which turns those sums into factors for the drift. No step reads anything from the host, and once one has
HALTED the rest change nothing, so several can be queued or replayed before the host looks at `status`.

Everything is float64. A tile is (atoms, 4) with its last column masked, so neighbouring threads read
neighbouring words. A 3×3 matrix is a (4, 4) tile likewise.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from symmforce.backends import integrator
from symmforce.triton_kernels.status import HALTED, MOVES, STALE, TOO_FAST

INCREMENT = tl.constexpr(integrator.SPLITMIX_INCREMENT)
FIRST_FACTOR = tl.constexpr(integrator.SPLITMIX_FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(integrator.SPLITMIX_SECOND_FACTOR)
FIRST_CELL_NORMAL = tl.constexpr(integrator.FIRST_CELL_NORMAL)
LONGEST_SQUARE = tl.constexpr(integrator.MAX_MOVE**2)
ANGLE_STEP = tl.constexpr(2 * math.pi / 2**32)
MOST_MODES = tl.constexpr(6)


class Settings(NamedTuple):
    """`Bath` and the timestep, each in memory, since Triton would round a plain number to float32."""

    timestep: Tensor
    center_share: Tensor  # 1 over the total mass if the centre is fixed, and else 0
    damping: Tensor
    rescales: Tensor
    thermal_energy: Tensor
    heating: Tensor
    pressure: Tensor
    cell_rate: Tensor
    cell_energy: Tensor
    stiffening: Tensor
    modes: Tensor  # (MOST_MODES, 3, 3), with zeros for those that are not used
    counts: Tensor  # (3,) int64: the seed, the step at which MOVES was 0, and the mixing interval


class Particles(NamedTuple):
    positions: Tensor  # (atoms, 3)
    velocities: Tensor
    inverse_mass: Tensor
    masses: Tensor  # (atoms, 1)
    noise: Tensor  # (atoms, 3) what the next step's thermostat adds to the velocities


class Sums(NamedTuple):
    """Over the atoms, with b the velocities after the next half kick and n the noise."""

    momenta: Tensor  # (2, 3) Σ m·b and Σ m·n
    kinetic: Tensor  # (3, 3) Σ m·b ⊗ b
    after: Tensor  # Σ m·(damping·b + n)²
    strain_gradient: Tensor  # (6,)


class Factors(NamedTuple):
    """What the bath hands to the drift."""

    drifts: Tensor  # (2, 3) what is taken off b and off n
    shares: Tensor  # (2,) the factors on both
    deformations: Tensor  # (2, 3, 3) of the positions and of the velocities


@triton.jit(do_not_specialize=["atoms", "closing"])
def kick_kernel(
    particles: tl.tuple,
    sums: tl.tuple,
    status: tl.tensor,
    forces: tl.tensor,
    strain_gradients: tl.tensor,
    settings: tl.tuple,
    atoms: tl.tensor,
    closing: tl.tensor,
    ATOMS: tl.constexpr,
) -> None:
    """The half kick that ends a step, if `closing`. Then the next step's noise, its sums, and TOO_FAST."""
    if (tl.load(status + HALTED) != 0) | (tl.load(status + STALE) != 0):
        return
    index, live = components(atoms, ATOMS)
    timestep = tl.load(settings.timestep)
    damping = tl.load(settings.damping)
    kick = 0.5 * timestep * acceleration(forces, particles.inverse_mass, index, live)
    velocity = tl.load(particles.velocities + index, live, 0)
    if closing != 0:
        velocity += kick
        tl.store(particles.velocities + index, velocity, live)
    before = velocity + kick
    within = timestep * timestep * tl.sum(before * before, 1) <= LONGEST_SQUARE  # false for NaN
    tl.store(status + TOO_FAST + 0 * tl.arange(0, ATOMS), 1, ~within)

    seed, step, thermal_energy = clock(settings, status)
    variance = (1 - damping * damping) * thermal_energy * tl.load(particles.inverse_mass + index, live, 0)
    noise = tl.sqrt(variance) * normal(seed, step, index)
    tl.store(particles.noise + index, noise, live)

    mass = tl.load(particles.masses + index // 3, live, 0)
    axis = tl.arange(0, 4)
    tl.atomic_add(sums.momenta + axis, tl.sum(mass * before, 0), axis < 3)
    tl.atomic_add(sums.momenta + 3 + axis, tl.sum(mass * noise, 0), axis < 3)
    entry, inside = entries()
    tl.atomic_add(sums.kinetic + entry, tl.sum((mass * before)[:, :, None] * before[:, None, :], 0), inside)
    after = damping * before + noise
    tl.atomic_add(sums.after, tl.sum(mass * after * after))
    for first in tl.static_range(0, 6, 3):
        parts = tl.load(strain_gradients + index // 3 * 6 + first + index % 3, live, 0)
        tl.atomic_add(sums.strain_gradient + first + axis, tl.sum(parts, 0), axis < 3)


@triton.jit
def bath_kernel(
    factors: tl.tuple, sums: tl.tuple, status: tl.tensor, box: tl.tuple, settings: tl.tuple
) -> None:
    """Begin a step, unless it must halt: write the factors, deform the `box`, and count the move."""
    if (tl.load(status + TOO_FAST) != 0) | (tl.load(status + STALE) != 0):
        tl.store(status + HALTED, 1)
        return
    axis = tl.arange(0, 4)
    entry, inside = entries()
    share = tl.load(settings.center_share)
    damping = tl.load(settings.damping)
    momentum = tl.load(sums.momenta + axis, axis < 3, 0)
    of_noise = tl.load(sums.momenta + 3 + axis, axis < 3, 0)
    tl.store(factors.drifts + axis, share * momentum, axis < 3)
    tl.store(factors.drifts + 3 + axis, share * of_noise, axis < 3)
    kinetic = tl.load(sums.kinetic + entry, inside, 0) - share * momentum[:, None] * momentum[None, :]

    identity = tl.where(inside & (entry % 4 == 0), 1, 0).to(tl.float64)
    old, momentum = tl.sum(kinetic * identity), damping * momentum + of_noise
    new = tl.maximum(tl.load(sums.after) - share * tl.sum(momentum * momentum), 0)
    interval = tl.load(settings.counts + 2)
    step = clock(settings, status)[1]
    does_not_mix = (interval == 0) | (step % tl.maximum(interval, 1) != 0)
    rescales = (tl.load(settings.rescales) != 0) & does_not_mix & (old > 0)
    tl.store(factors.shares, tl.where(rescales, tl.sqrt(new / tl.where(rescales, old, 1)), damping))
    tl.store(factors.shares + 1, tl.where(rescales, 0, 1))

    strain = identity * 0
    if tl.load(settings.cell_rate) != 0:
        strain = barostat(kinetic, sums.strain_gradient, box.cell, identity, settings, status)
    even = identity + 0.5 * product(strain, strain)
    tl.store(factors.deformations + entry, even + strain, inside)
    tl.store(factors.deformations + 9 + entry, tl.trans(even - strain), inside)
    cell = product(tl.load(box.cell + entry, inside, 0), even + strain)
    moves = tl.load(status + MOVES)
    tl.debug_barrier()  # Every thread has now read what the next lines overwrite.
    tl.store(box.cell + entry, cell, inside)
    tl.store(status + MOVES, moves + 1)
    allow_motion(box, cell, identity)


@triton.jit
def barostat(
    kinetic: tl.tensor,
    strain_gradient: tl.tensor,
    cell: tl.tensor,
    identity: tl.tensor,
    settings: tl.tuple,
    status: tl.tensor,
) -> tl.tensor:
    """The strain of `integrator._barostat`."""
    entry, inside = entries()
    row, column = entry // 3, entry % 3
    voigt = tl.where(row == column, row, 6 - row - column)
    virial = kinetic - tl.load(strain_gradient + voigt, inside, 0)
    # A determinant is the sum of the three cyclic products, less that of the three others.
    second, third = 3 + (column + 1) % 3, 6 + (column + 2) % 3
    cyclic = tl.load(cell + second) * tl.load(cell + third) - tl.load(cell + third - 3) * tl.load(
        cell + second + 3
    )
    volume = tl.abs(tl.sum(tl.load(cell + entry, inside & (row == 0), 0) * cyclic))
    seed, step, thermal_energy = clock(settings, status)
    stiffening = tl.load(settings.stiffening) * volume
    stiffness = tl.load(settings.cell_energy) + stiffening
    mobility = tl.load(settings.cell_rate) / stiffness
    isotropic = (1 - 0.75 * stiffening / stiffness) * thermal_energy - tl.load(settings.pressure) * volume
    excess = virial + isotropic * identity
    strain = identity * 0
    for k in range(MOST_MODES):
        mode = tl.load(settings.modes + 9 * k + entry, inside, 0)
        index = tl.full((4, 4), FIRST_CELL_NORMAL, tl.int64) + k
        mean = 0.5 * (normal(seed, step, index) + normal(seed, step + 1, index))
        noise = tl.sqrt(2 * mobility * thermal_energy) * mean
        strain += (mobility * tl.sum(mode * excess) + noise) * mode
    return strain


@triton.jit
def allow_motion(box: tl.tuple, cell: tl.tensor, identity: tl.tensor) -> None:
    """`verlet.allowed_motion`."""
    entry, inside = entries()
    change = cell - tl.load(box.built + entry, inside, 0)
    deformation = identity + product(tl.load(box.inverse + entry, inside, 0), change)
    tl.store(box.deformation + entry, deformation, inside)
    metric = product(tl.trans(deformation), deformation)
    bounds = tl.sum(tl.where(identity > 0, metric, -tl.abs(metric)), 1)
    least = tl.min(tl.where(tl.arange(0, 4) < 3, tl.where(bounds > 0, bounds, 0), float("inf")))
    cutoff, skin = tl.load(box.ranges), tl.load(box.ranges + 1)
    tl.store(box.allowed, (tl.sqrt(least) * (cutoff + skin) - cutoff) / 2)


@triton.jit(do_not_specialize=["atoms"])
def drift_kernel(
    particles: tl.tuple,
    status: tl.tensor,
    forces: tl.tensor,
    factors: tl.tuple,
    settings: tl.tuple,
    atoms: tl.tensor,
    ATOMS: tl.constexpr,
) -> None:
    """Half a kick, half a drift, the thermostat, half a drift, and the deformation."""
    if tl.load(status + HALTED) != 0:
        return
    index, live = components(atoms, ATOMS)
    half = 0.5 * tl.load(settings.timestep)
    before = tl.load(particles.velocities + index, live, 0) - tl.load(factors.drifts + index % 3, live, 0)
    before += half * acceleration(forces, particles.inverse_mass, index, live)
    noise = tl.load(particles.noise + index, live, 0) - tl.load(factors.drifts + 3 + index % 3, live, 0)
    after = tl.load(factors.shares) * before + tl.load(factors.shares + 1) * noise
    position = tl.load(particles.positions + index, live, 0) + half * before + half * after
    entry, inside = entries()
    position = product(position, tl.load(factors.deformations + entry, inside, 0))
    after = product(after, tl.load(factors.deformations + 9 + entry, inside, 0))
    tl.store(particles.positions + index, position, live)
    tl.store(particles.velocities + index, after, live)


@triton.jit
def clock(settings: tl.tuple, status: tl.tensor) -> tl.tuple:
    """The seed, the step that is about to begin, and its kT."""
    step = tl.load(settings.counts + 1) + tl.load(status + MOVES).to(tl.int64)
    thermal_energy = tl.load(settings.thermal_energy) + tl.load(settings.heating) * step.to(tl.float64)
    return tl.load(settings.counts), step, tl.maximum(thermal_energy, 0)


@triton.jit
def entries() -> tl.tuple:
    """The indices in a 3×3 matrix, and their mask."""
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 4)[None, :]
    return 3 * row + column, (row < 3) & (column < 3)


@triton.jit
def product(rows: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    return tl.sum(rows[:, :, None] * matrix[None, :, :], 1)


@triton.jit
def components(atoms: tl.tensor, ATOMS: tl.constexpr) -> tl.tuple:
    """The program's indices in an (atoms, 3) array, and their mask."""
    atom = tl.program_id(0) * ATOMS + tl.arange(0, ATOMS)[:, None]
    axis = tl.arange(0, 4)[None, :]
    return 3 * atom + axis, (atom < atoms) & (axis < 3)


@triton.jit
def acceleration(forces: tl.tensor, inverse_mass: tl.tensor, index: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(forces + index, live, 0) * tl.load(inverse_mass + index, live, 0)


@triton.jit
def normal(seed: tl.tensor, step: tl.tensor, index: tl.tensor) -> tl.tensor:
    """`integrator.random_normals`, at the given indices."""
    zero = tl.full(index.shape, 0, tl.uint64)
    key = splitmix(splitmix(zero + seed.to(tl.uint64)) + step.to(tl.uint64))
    bits = splitmix(key + (index - index % 2).to(tl.uint64))
    radius = tl.sqrt(-2 * tl.log((bits.to(tl.uint32).to(tl.float64) + 0.5) / 4294967296.0))
    angle = (bits >> 32).to(tl.float64) * tl.full(index.shape, ANGLE_STEP, tl.float64)
    return radius * tl.where(index % 2 == 0, tl.cos(angle), tl.sin(angle))


@triton.jit
def splitmix(count: tl.tensor) -> tl.tensor:
    bits = (count + 1) * tl.full(count.shape, INCREMENT, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full(count.shape, FIRST_FACTOR, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full(count.shape, SECOND_FACTOR, tl.uint64)
    return bits ^ (bits >> 31)
