"""The driving force of homogeneous nonequilibrium dynamics."""

import numpy as np
import pytest
from helpers import CHARGED_SIZES, DEEP_SIZES, ODD_SIZES, alloy, random_model

from symmforce.compute import Compute
from symmforce.dynamics.drive import SEGMENT, Drive, HeatDrive
from symmforce.dynamics.simulate import Simulation
from symmforce.dynamics.twin import choosing, making
from symmforce.inference.heat import HeatCurrent
from symmforce.options.dynamics import DynamicsOptions

PRECISE = Compute.choose(device="cpu", dtype="float64", threads=1)
DIRECTION = np.array([1, 2, 2]) / 3


def test_the_engines_own_virials_are_those_of_the_heat_current():
    model, atoms = random_model(ODD_SIZES), alloy()
    engine = Simulation(model, atoms, DynamicsOptions(timestep=1), PRECISE).engine
    engine.moment_interval = 3
    for _ in range(2):  # An earlier call leaves nothing behind.
        engine(atoms)
    expected = HeatCurrent(model, PRECISE).virials(atoms, np.eye(3))
    np.testing.assert_allclose(engine.site_virials().swapaxes(0, 1), expected, atol=1e-9)


def work_and_current(model, atoms, strength, interval, segments, **options):
    """Return the energy that a run in NVE gains, and what its measured current says that it should."""
    options = DynamicsOptions(segments * SEGMENT * interval, temperature=600, ensemble="nve", **options)
    gains = []
    for own in strength, 0.0:  # Without the force, the energy varies by the steps' error alone.
        simulation = Simulation(model, atoms.copy(), options, PRECISE)
        drive = HeatDrive(simulation, model, Drive(own, DIRECTION, interval))
        before = simulation.thermo().total_eV
        simulation.run([])
        gains.append(simulation.thermo().total_eV - before)
        if own:
            expected = strength * np.sum(drive.spectra) * SEGMENT * interval * simulation.motion.timestep
            momentum = (simulation.motion.masses * simulation.motion.velocities).sum(0)
    np.testing.assert_allclose(momentum, 0, atol=1e-8)
    return gains[0] - gains[1], expected


@pytest.mark.parametrize("sizes", [ODD_SIZES, DEEP_SIZES, CHARGED_SIZES], ids=["local", "deep", "charges"])
def test_the_force_does_the_work_that_the_current_says(sizes):
    gain, expected = work_and_current(random_model(sizes), alloy(), 0.5, 1, 12, timestep=0.02, inner_steps=1)
    assert gain == pytest.approx(expected, rel=0.03) and abs(expected) > 1e-3


def test_so_do_its_impulses_beside_a_twin(trained, monkeypatch):
    monkeypatch.setattr(choosing, "FIT_STEPS", 200)
    monkeypatch.setattr(making, "POOL_ATOMS", 2000)
    atoms = alloy(repeat=(3, 3, 3), rattle=0.02)
    gain, expected = work_and_current(trained, atoms, 0.05, 4, 6, timestep=2, inner_steps=2)
    assert gain == pytest.approx(expected, rel=0.05) and expected > 0.2
