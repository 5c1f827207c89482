"""A spring on a reaction coordinate."""

import numpy as np
import pytest
from helpers import CHARGED_SIZES, ODD_SIZES, alloy, random_model

from symmforce.backends.cpu.twin_engine import TwinEngine
from symmforce.backends.integrator import AddedForce
from symmforce.backends.restraint import Restraint, Term
from symmforce.compute import Compute
from symmforce.dynamics.simulate import Simulation
from symmforce.options.dynamics import DynamicsOptions
from symmforce.workflows.free_energy.reaction import Part, coordinate_of

PRECISE = Compute.choose(device="cpu", dtype="float64", threads=1)
PARTS = {
    "distances": [Part(Term.DISTANCE, (0, 1)), Part(Term.DISTANCE, (1, 7), -0.5)],
    "projection": [Part(Term.PROJECTION, (0, 5), 1.0, np.array([0.6, 0.0, 0.8]))],
    "angle": [Part(Term.ANGLE, (0, 1, 2))],
    "torsion": [Part(Term.TORSION, (0, 1, 2, 3))],
}


def test_its_values_are_ases_and_its_gradients_their_slopes():
    atoms = alloy()
    expected = {
        "distances": atoms.get_distance(0, 1, mic=True) - atoms.get_distance(1, 7, mic=True) / 2,
        "projection": atoms.get_distance(0, 5, mic=True, vector=True) @ [0.6, 0.0, 0.8],
        "angle": atoms.get_angle(0, 1, 2, mic=True),
        "torsion": atoms.get_dihedral(0, 1, 2, 3, mic=True),
    }
    move = 1e-6 * np.random.default_rng(0).normal(size=atoms.positions.shape)
    for name, parts in PARTS.items():
        coordinate = coordinate_of(parts, atoms, atoms).near(expected[name])
        value, gradient = coordinate(atoms.positions)
        assert value == pytest.approx(expected[name])
        change = coordinate(atoms.positions + move)[0] - coordinate(atoms.positions - move)[0]
        assert change == pytest.approx(2 * np.vdot(gradient, move), rel=1e-6)


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize(("sizes", "inner_steps"), [(ODD_SIZES, 1), (CHARGED_SIZES, 1), (ODD_SIZES, 3)])
def test_the_compiled_spring_is_the_defined_one(name, sizes, inner_steps):
    model, runs = random_model(sizes), []
    for is_compiled in True, False:
        options = DynamicsOptions(timestep=0.2, temperature=500, inner_steps=1)
        simulation = Simulation(model, alloy(), options, PRECISE)
        atoms, is_angle = simulation.motion.atoms, name in ("angle", "torsion")
        coordinate = coordinate_of(PARTS[name], atoms, atoms)
        center = coordinate(atoms.positions)[0] + (100 if is_angle else 0.5)
        restraint = Restraint(coordinate.near(center), center, 0.01 if is_angle else 50, 2, np.zeros(7))
        simulation.add_forces(AddedForce.of(restraint) if is_compiled else AddedForce(restraint.add))
        engine = simulation.engine
        if inner_steps > 1:
            engine = TwinEngine(random_model(ODD_SIZES, seed=1), engine, inner_steps, PRECISE)
        engine.advance(simulation.motion, 12)
        np.testing.assert_allclose(restraint.trace[-1], restraint.coordinate(atoms.positions)[0], rtol=1e-8)
        runs.append(np.append(simulation.motion.velocities, restraint.trace))
    np.testing.assert_allclose(*runs, rtol=1e-7, atol=1e-9)
