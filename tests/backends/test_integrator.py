"""The definition of a step, and the compiled forms against it."""

import math
from dataclasses import replace

import numpy as np
import pytest
from ase import units
from helpers import CHARGED_SIZES, MESH_ERROR, ODD_SIZES, alloy, random_model

from symmforce.backends.integrator import AddedForce, Bath, Motion, random_normals, splitmix, take_step
from symmforce.backends.select import make_engine
from symmforce.compute import Compute
from symmforce.dynamics.simulate import Simulation
from symmforce.model.architecture import Architecture
from symmforce.model.strain import strain_modes
from symmforce.options.dynamics import DynamicsOptions

RADIAL_ONLY = Architecture(3.3, 2, 1, 0, 1, 0, 0, 3, 1, zbl=False)  # the least work for Triton's interpreter


def test_splitmix_gives_the_published_sequence_for_the_seed_zero():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert splitmix(np.arange(3, dtype=np.uint64)).tolist() == published


def test_the_noise_is_normal_and_independent():
    noise = np.array([random_normals(2**63 - 1, step, 999) for step in range(2**32 - 50, 2**32 + 50)])
    error = 4 / math.sqrt(noise.size)  # four standard errors of a mean with variance 1
    assert abs(noise.mean()) < error
    assert abs((noise**2).mean() - 1) < math.sqrt(2) * error
    assert abs((noise**4).mean() - 3) < math.sqrt(96) * error
    for axis, shift in (0, 1), (1, 1), (1, 2), (1, 3):
        assert abs((noise * np.roll(noise, shift, axis)).mean()) < error


def test_the_noise_depends_on_the_high_bits_of_the_seed_and_of_the_step():
    usual = random_normals(7, 0, 30)
    assert (random_normals(7 + 2**40, 0, 30) != usual).all()
    assert (random_normals(7, 2**32, 30) != usual).all()


LANGEVIN = Bath(damping=0.8, thermal_energy=0.07, seed=7)
RESCALING = LANGEVIN._replace(fixes_center=True, rescales=True, heating=0.01)


@pytest.mark.parametrize(
    ("bath", "first_step", "freedom", "charges"),
    [
        (LANGEVIN._replace(seed=2**63 - 1), 2**32 - 2, None, False),
        (LANGEVIN._replace(fixes_center=True), 0, "axes", False),
        (RESCALING._replace(mixing_interval=2), 5, "full", False),
        (RESCALING, 0, "isotropic", True),
    ],
)
def test_every_engine_takes_the_steps_of_the_definition(fused_backend, bath, first_step, freedom, charges):
    backend, device = fused_backend
    model = random_model(replace(RADIAL_ONLY, charges=charges), (29,))
    engine = make_engine(model, Compute.choose(device=device, dtype="float64", backend=backend))
    reference = make_engine(model, Compute.choose(device="cpu", dtype="float64", backend="reference"))

    def start():
        atoms = alloy(numbers=(29,), repeat=(1, 1, 1))[:3]
        atoms.set_masses([63, 40, 90])
        free = np.ones((3, 3))
        free[0, 1] = bath.fixes_center
        modes = strain_modes(atoms.cell.array, atoms.pbc, freedom) if freedom else bath.modes
        # This barostat outdates the list at once.
        own = bath._replace(pressure=2.0, cell_rate=0.06, cell_energy=40.0, stiffening=1.0, modes=modes)
        inverse_mass = free / atoms.get_masses()[:, None]
        velocities = free * np.random.default_rng(0).normal(0.01, 0.01, (3, 3))
        return Motion(atoms, velocities, reference(atoms), first_step, 3 * units.fs, inverse_mass, own)

    expected, found = start(), start()
    for _ in range(3):
        assert take_step(expected, reference)
    engine.advance(found, 1)
    engine.advance(found, 2)
    assert found.step == first_step + 3
    tolerance = {"rtol": 0, "atol": MESH_ERROR if charges else 1e-12}
    np.testing.assert_allclose(found.atoms.positions, expected.atoms.positions, **tolerance)
    np.testing.assert_allclose(found.atoms.cell, expected.atoms.cell, **tolerance)
    np.testing.assert_allclose(found.velocities, expected.velocities, **tolerance)
    np.testing.assert_allclose(
        found.outputs.forces, expected.outputs.forces, rtol=0, atol=100 * tolerance["atol"]
    )
    assert (found.atoms.positions[0, 1] == start().atoms.positions[0, 1]) == (not bath.fixes_center)


@pytest.mark.parametrize("sizes", [ODD_SIZES, CHARGED_SIZES], ids=["local", "charges"])
def test_the_compiled_loop_adds_forces_as_the_definition_does(sizes):
    def pull(step, atoms, outputs):
        outputs.forces[1] -= step * atoms.positions[1]
        outputs.strain_gradients[0, :3] += outputs.energy

    ends = []
    for backend in ("numba", "reference"):
        options = DynamicsOptions(7, 0.2, 300, pressure=0.0, ensemble="langevin")
        compute = Compute.choose(device="cpu", backend=backend, dtype="float64")
        simulation = Simulation(random_model(sizes), alloy(), options, compute)
        simulation.add_forces(AddedForce(pull, interval=2))
        simulation.run([])
        ends.append(np.vstack([simulation.motion.velocities, simulation.motion.atoms.cell]))
    free = Simulation(random_model(sizes), alloy(), options, compute)
    free.run([])
    np.testing.assert_allclose(*ends, atol=1e-5)
    assert abs(free.motion.velocities - simulation.motion.velocities).max() > 1e-3
