"""`integrator.take_step`, as the two kernels on either side of a force call.

Everything is float64, so `settings` (timestep, damping, longest move) is read from memory. A tile is
(atoms, 4) with its last column masked, so neighbouring threads read neighbouring words.
"""

import math

import triton
import triton.language as tl

from symmforce.backends import integrator
from symmforce.triton_kernels.status import TOO_FAST

INCREMENT = tl.constexpr(integrator.SPLITMIX_INCREMENT)
FIRST_FACTOR = tl.constexpr(integrator.SPLITMIX_FIRST_FACTOR)
SECOND_FACTOR = tl.constexpr(integrator.SPLITMIX_SECOND_FACTOR)
ANGLE_STEP = tl.constexpr(2 * math.pi / 2**32)


@triton.jit(do_not_specialize=["atoms", "seed", "step"])
def drift_kernel(
    positions: tl.tensor,
    velocities: tl.tensor,
    forces: tl.tensor,
    inverse_mass: tl.tensor,
    settings: tl.tensor,
    status: tl.tensor,
    noise: tl.tensor,
    atoms: tl.tensor,
    seed: tl.int64,
    step: tl.int64,
    ATOMS: tl.constexpr,
) -> None:
    """Half a kick, half a drift, the thermostat, half a drift; or nothing, if an atom is TOO_FAST."""
    if tl.load(status + TOO_FAST) != 0:
        return
    index, live = components(atoms, ATOMS)
    half, damping = 0.5 * tl.load(settings), tl.load(settings + 1)
    before = tl.load(velocities + index, live, 0) + half * acceleration(forces, inverse_mass, index, live)
    after = damping * before + tl.load(noise + index, live, 0) * normal(seed, step, index)
    tl.store(positions + index, tl.load(positions + index, live, 0) + half * before + half * after, live)
    tl.store(velocities + index, after, live)


@triton.jit(do_not_specialize=["atoms", "closing"])
def kick_kernel(
    velocities: tl.tensor,
    forces: tl.tensor,
    inverse_mass: tl.tensor,
    settings: tl.tensor,
    status: tl.tensor,
    atoms: tl.tensor,
    closing: tl.tensor,
    ATOMS: tl.constexpr,
) -> None:
    """The half kick that ends a step, if `closing`; then whether an atom is TOO_FAST for the next step."""
    index, live = components(atoms, ATOMS)
    timestep, longest = tl.load(settings), tl.load(settings + 2)
    kick = 0.5 * timestep * acceleration(forces, inverse_mass, index, live)
    velocity = tl.load(velocities + index, live, 0)
    if closing != 0:
        velocity += kick
        tl.store(velocities + index, velocity, live)
    move = timestep * (velocity + kick)
    within = tl.sum(move * move, 1) <= longest * longest  # false for NaN
    tl.store(status + TOO_FAST + 0 * tl.arange(0, ATOMS), 1, ~within)


@triton.jit
def components(atoms: tl.tensor, ATOMS: tl.constexpr) -> tl.tuple:
    """The program's indices in an (atoms, 3) array, and their mask."""
    atom, axis = tl.program_id(0) * ATOMS + tl.arange(0, ATOMS)[:, None], tl.arange(0, 4)[None, :]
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
