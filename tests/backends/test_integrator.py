"""The definition of a step, and the compiled forms against it."""

import math

import numpy as np
import pytest
from ase import units
from helpers import alloy, random_model

from symmforce.backends import make_engine
from symmforce.backends.integrator import Motion, random_normals, splitmix, take_step
from symmforce.compute import Compute
from symmforce.model.architecture import Architecture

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


@pytest.mark.parametrize(("seed", "first_step"), [(7, 0), (2**63 - 1, 2**32 - 2)])
def test_every_engine_takes_the_langevin_steps_of_the_definition(backend, device, seed, first_step):
    model = random_model(RADIAL_ONLY, (29,))
    engine = make_engine(model, Compute.choose(device=device, dtype="float64", backend=backend))
    reference = make_engine(model, Compute.choose(device="cpu", dtype="float64", backend="reference"))

    def start():
        atoms = alloy(numbers=(29,), repeat=(1, 1, 1))[:3]
        free = np.ones((3, 3))
        free[0, 1] = 0
        return Motion(
            atoms, 0.01 * free, reference(atoms), first_step, 3 * units.fs, free / 63, 0.8, 0.02 * free, seed
        )

    expected, found = start(), start()
    for _ in range(3):
        assert take_step(expected, reference)
    engine.advance(found, 1)
    engine.advance(found, 2)
    assert found.step == first_step + 3
    np.testing.assert_allclose(found.atoms.positions, expected.atoms.positions, rtol=0, atol=1e-12)
    np.testing.assert_allclose(found.velocities, expected.velocities, rtol=0, atol=1e-12)
    assert found.atoms.positions[0, 1] == start().atoms.positions[0, 1]
