"""The parts of `integrator.take_step`: the jobs on the atoms, and what the conductor does between them."""

import math
from typing import Any

from symmforce.backends.cpu.compiler.grids import Span
from symmforce.backends.cpu.compiler.kernel import Work
from symmforce.backends.cpu.compiler.lanes import (
    Lanes,
    as_real,
    clamp,
    picked,
    plain_function,
    sqrt,
    total,
    zeros,
)
from symmforce.backends.cpu.compiler.tracing import (
    Index,
    Integer,
    Variable,
    constant,
    flag,
    leave_if,
    loop,
    when,
)
from symmforce.backends.cpu.kernels.forces import VOIGT
from symmforce.backends.cpu.stepping.arguments import (
    AXES,
    EngineForm,
    Progress,
    batches,
    cross,
    is_multiple,
    rows_of,
    times,
    unit_vector,
)
from symmforce.backends.cpu.stepping.tiles import FORCE
from symmforce.backends.integrator import (
    FIRST_CELL_NORMAL,
    MAX_MOVE,
    SPLITMIX_FIRST_FACTOR,
    SPLITMIX_INCREMENT,
    SPLITMIX_SECOND_FACTOR,
)
from symmforce.model.outputs import VOIGT_COLUMNS, VOIGT_ROWS
from symmforce.model.strain import VOIGT_INDEX
from symmforce.model.uncertainty import DEFICIT_ONSET, TINY

# What a batch sums, with v the velocity and n the noise. KINETIC is m·v ⊗ v, and OVERLAP is m·v·n.
KINETIC = Span(0, 6)
# A force call sums these beside it.
VIRIAL = Span(6, 9)
MISSED = Span(15, 1)  # Σ r²/m, with r the force that a twin misses
# A move sums these in their place.
MOMENTUM = Span(6, 3)
NOISE_MOMENTUM = Span(9, 3)
OVERLAP = Span(12, 1)
NOISE_SQUARE = Span(13, 1)
MASS = Span(14, 1)
TOO_FAST = Span(15, 1)  # the number of atoms that would move over MAX_MOVE
# The `orders` of a move: the matrices on positions and velocities, and the centre's velocity and noise.
ON_POSITIONS, ON_VELOCITIES, CENTER, FACTORS = range(4)


def collect(form: EngineForm, given: Any, work: Work) -> None:
    """Add up the threads' forces, and give the second kick unless the host is to add forces first."""
    is_outer = is_outer_step(given)
    for batch, start, stop in batches(work, given.atoms):
        kinetic, virial, missed = Variable(zeros(6)), Variable(zeros(9)), Variable(zeros())
        for atom in loop(stop, start):
            sums = Variable(zeros(4))
            for thread in loop(given.threads):
                sums.value += given.force_sums[given.atoms * thread + atom, FORCE]
                given.force_sums[given.atoms * thread + atom, FORCE] = 0.0
            given.forces[atom, AXES] = picked(sums.value, range(3))
            virial.value += given.virials.reshape(0, 9)[atom, Span(0, 9)]
            with when(given.has_charges > 0):
                given.forces[atom, AXES] += given.charge_forces[atom, AXES]
            with when(is_outer > 0):
                difference = given.model_forces[atom, AXES] - given.forces[atom, AXES]
                given.forces[atom, AXES] += as_real(given.inner_steps) * difference
                own = total(difference * difference * given.inverse_mass[atom, AXES])
                missed.value += own
                with when(given.most_missed < own):
                    given.progress[Progress.ASTRAY] = constant(1)
            with when(given.terms > 0):
                given.forces[atom, AXES] += given.restraint_forces[atom, AXES]
            with when(given.progress[Progress.WANTS_NOVELTY] > 0):
                given.uncertainty[atom] = _uncertainty(given, atom, picked(sums.value, [3]))
            with when(given.is_moving > given.progress[Progress.AWAITS_ADDED]):
                kinetic.value += _kick(given, atom)
        given.sums[batch, KINETIC], given.sums[batch, VIRIAL] = kinetic.value, virial.value
        given.sums[batch, MISSED] = missed.value


def kick(form: EngineForm, given: Any, work: Work) -> None:
    """Give the second kick alone."""
    for batch, start, stop in batches(work, given.atoms):
        kinetic = Variable(zeros(6))
        for atom in loop(stop, start):
            kinetic.value += _kick(given, atom)
        given.sums[batch, KINETIC] = kinetic.value


def _kick(given: Any, atom: Integer) -> Lanes:
    """Kick one atom, and return its m·v ⊗ v."""
    given.velocities[atom, AXES] = velocity = _kicked(given, atom)
    return given.masses[atom] * _outer(velocity, velocity)


def _uncertainty(given: Any, atom: Integer, weighted: Lanes) -> Lanes:
    """Apply the `UncertaintyFormula` to one atom."""
    own, _, weights, count = (given.novelty_sums[atom, column] for column in range(4))
    share_of_sparsest = (count + TINY) / given.sparsest[given.atom_element[atom]]
    deficit = given.deficit_slope * clamp(DEFICIT_ONSET - share_of_sparsest, 0.0)
    return sqrt((own + weighted / (weights + TINY)) * 0.5 + deficit * deficit)


def write_strain_gradient(given: Any, sums: Lanes) -> None:
    virial = _part(sums, VIRIAL)
    upper, lower = (
        [3 * a + b for a, b in zip(*order, strict=True)]
        for order in ((VOIGT_ROWS, VOIGT_COLUMNS), (VOIGT_COLUMNS, VOIGT_ROWS))
    )
    given.strain_gradient[VOIGT] = 0.5 * (picked(virial, upper) + picked(virial, lower))
    with when(is_outer_step(given) > 0):
        of_model = given.model_strain_gradient[VOIGT] + given.model_charge_strain_gradient[VOIGT]
        given.missed_strain_gradient[VOIGT] = of_model - given.strain_gradient[VOIGT]
        given.missed[0] += _part(sums, MISSED)


def record(given: Any, sums: Lanes) -> None:
    """Do what `Motion.record` does."""
    with when(given.is_moving * is_multiple(given.progress[Progress.STEP], given.tape_interval) > 0):
        row, volume = given.tape_filled[0], Variable(zeros() + 1.0)
        with when(zeros() < _volume(given)):
            volume.value = _volume(given)
        given.tape_filled[0], given.tape_steps[row] = row + 1, given.progress[Progress.STEP]
        given.tape_stresses[row, VOIGT] = (_strain_gradient(given) - _part(sums, KINETIC)) / volume.value
        for k in loop(given.followed):
            given.tape_velocities[row * given.followed + k, AXES] = given.velocities[
                given.tape_atoms[k], AXES
            ]


def prepare(form: EngineForm, given: Any, work: Work) -> None:
    """Draw the thermostat's noise, and sum what `plan_move` needs of the velocities after the first kick."""
    key, noises = _key(given, 0), given.noise.reshape(0, 3)
    variance = (1 - given.damping * given.damping) * _thermal_energy(given)
    for batch, start, stop in batches(work, given.atoms):
        with when(given.damping < 1.0):
            for index in loop(3 * stop, 3 * start, step=2):
                given.noise[index], given.noise[index + 1] = _two_normals(key, index)
        sums = {
            span: Variable(zeros(span.width))
            for span in (KINETIC, MOMENTUM, NOISE_MOMENTUM, OVERLAP, NOISE_SQUARE, MASS)
        }
        slow = Variable(0)
        for atom in loop(stop, start):
            velocity, mass = _kicked(given, atom), given.masses[atom]
            noises[atom, AXES] = noise = noises[atom, AXES] * sqrt(variance * given.inverse_mass[atom, AXES])
            terms = (
                _outer(velocity, velocity),
                velocity,
                noise,
                total(velocity * noise),
                total(noise * noise),
                1.0,
            )
            for running, term in zip(sums.values(), terms, strict=True):
                running.value += mass * term
            slow.value += flag(given.timestep * given.timestep * total(velocity * velocity) < MAX_MOVE**2)
        for span, running in sums.items():
            given.sums[batch, span] = running.value
        given.sums[batch, TOO_FAST] = as_real(stop - start - slow.value)


def plan_move(given: Any, sums: Lanes) -> None:
    """Write the `orders` of the thermostat and the barostat, and move the cell.

    It leaves if an atom is too fast.
    """
    leave_if(zeros() < _part(sums, TOO_FAST))
    mass = _part(sums, MASS)
    drift, noise_drift = (
        as_real(given.fixes_center) / mass * _part(sums, span) for span in (MOMENTUM, NOISE_MOMENTUM)
    )
    kinetic = _part(sums, KINETIC) - mass * _outer(drift, drift)
    old = total(picked(kinetic, range(3)))
    overlap = _part(sums, OVERLAP) - mass * total(drift * noise_drift)
    new = (
        given.damping * (given.damping * old + 2 * overlap)
        + _part(sums, NOISE_SQUARE)
        - mass * total(noise_drift * noise_drift)
    )
    orders, factors = given.orders, given.orders[FACTORS, 0]
    orders[CENTER, 0, AXES], orders[CENTER, 1, AXES] = drift, noise_drift
    factors[0], factors[1] = given.damping, 1.0  # on the velocities and on the noise
    mixes = is_multiple(given.progress[Progress.STEP], given.mixing_interval)
    with when(given.rescales > mixes), when(zeros() < old):
        factors[0], factors[1] = sqrt(new / old), 0.0
    with when(given.mode_count > 0):
        strain = _strain(given, kinetic)
        for axis, row in enumerate(strain):
            second_order = unit_vector(axis) + 0.5 * times(row, strain)
            orders[ON_POSITIONS, axis, AXES] = second_order + row
            for column in range(3):
                orders[ON_VELOCITIES, column, axis] = picked(second_order - row, [column])
        for axis, row in enumerate(rows_of(given.cell)):
            given.cell[axis, AXES] = times(row, orders[ON_POSITIONS])


def move(form: EngineForm, given: Any, work: Work) -> None:
    """Apply the first kick, half a drift, the thermostat, half a drift, and the barostat."""
    orders, noises = given.orders, given.noise.reshape(0, 3)
    for _, start, stop in batches(work, given.atoms):
        for atom in loop(stop, start):
            before = _kicked(given, atom) - orders[CENTER, 0, AXES]
            velocity_factor, noise_factor = orders[FACTORS, 0, 0], orders[FACTORS, 0, 1]
            after = velocity_factor * before + noise_factor * (noises[atom, AXES] - orders[CENTER, 1, AXES])
            given.positions[atom, AXES] += 0.5 * given.timestep * (before + after)
            given.velocities[atom, AXES] = after
            with when(given.mode_count > 0):
                given.positions[atom, AXES] = times(given.positions[atom, AXES], orders[ON_POSITIONS])
                given.velocities[atom, AXES] = times(after, orders[ON_VELOCITIES])


def _strain(given: Any, kinetic: Lanes) -> list[Lanes]:
    """Return the rows of `integrator._barostat`."""
    volume, thermal_energy = _volume(given), _thermal_energy(given)
    stiffness = given.cell_energy + given.stiffening * volume
    mobility, power = given.cell_rate / stiffness, given.stiffening * volume / stiffness
    tensor = kinetic - _strain_gradient(given)
    isotropic = (1 - 0.75 * power) * thermal_energy - given.pressure * volume
    excess = [picked(tensor, VOIGT_INDEX[axis].tolist()) + isotropic * unit_vector(axis) for axis in range(3)]
    strain = [Variable(zeros(3)) for _ in range(3)]
    for mode in loop(given.mode_count):
        assert isinstance(mode, Index)
        rows = rows_of(given.modes[mode])
        is_second = as_real(mode % 2)
        amount = mobility * total(sum((a * b for a, b in zip(rows, excess, strict=True)), zeros(3)))
        for later in range(2):
            first, second = _two_normals(_key(given, later), mode - mode % 2 + FIRST_CELL_NORMAL)
            normal = (1 - is_second) * first + is_second * second
            amount += 0.5 * sqrt(2 * mobility * thermal_energy) * normal
        for running, row in zip(strain, rows, strict=True):
            running.value += amount * row
    return [running.value for running in strain]


def _kicked(given: Any, atom: Integer) -> Lanes:
    return (
        given.velocities[atom, AXES]
        + 0.5 * given.timestep * given.inverse_mass[atom, AXES] * given.forces[atom, AXES]
    )


def _outer(a: Lanes, b: Lanes) -> Lanes:
    return picked(a, VOIGT_ROWS) * picked(b, VOIGT_COLUMNS)


def _part(sums: Lanes, span: Span) -> Lanes:
    assert isinstance(span.start, int)
    return picked(sums, range(span.start, span.start + span.width))


def is_outer_step(given: Any) -> Index:
    """Return 1 in a twin's loop at the steps at which the model acts, and otherwise 0."""
    return is_multiple(given.progress[Progress.STEP], given.inner_steps)


def _thermal_energy(given: Any) -> Lanes:
    return clamp(given.thermal_energy + given.heating * as_real(given.progress[Progress.STEP]), 0.0)


def _strain_gradient(given: Any) -> Lanes:
    own = given.strain_gradient[VOIGT] + given.charge_strain_gradient[VOIGT]
    return own + given.missed_strain_gradient[VOIGT]


def _volume(given: Any) -> Lanes:
    a, b, c = rows_of(given.cell)
    return plain_function("fabs", total(a * cross(b, c)))


def _splitmix(count: Index) -> Index:
    bits = count.wrapping_sum(1).wrapping_product(SPLITMIX_INCREMENT)
    bits = (bits ^ (bits >> 30)).wrapping_product(SPLITMIX_FIRST_FACTOR)
    bits = (bits ^ (bits >> 27)).wrapping_product(SPLITMIX_SECOND_FACTOR)
    return bits ^ (bits >> 31)


def _key(given: Any, later: int) -> Index:
    return _splitmix(_splitmix(given.seed).wrapping_sum(given.progress[Progress.STEP] + later))


def _two_normals(key: Index, index: Integer) -> tuple[Lanes, Lanes]:
    """Return the numbers of `integrator.random_normals` at an even index and the next."""
    bits = _splitmix(key.wrapping_sum(index))
    radius = sqrt(-2 * plain_function("log", (as_real(bits & (2**32 - 1)) + 0.5) * 2.0**-32))
    angle = as_real(bits >> 32) * (2 * math.pi / 2.0**32)
    return radius * plain_function("cos", angle), radius * plain_function("sin", angle)
