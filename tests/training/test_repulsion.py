"""Below the data's distances the model must repel, and hard simulations must survive."""

from copy import deepcopy
from itertools import combinations_with_replacement

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from helpers import ROOT, TINY, alloy_frames

import symmforce
from symmforce import SymmForceCalculator
from symmforce.compute import Compute
from symmforce.data.neighbors import find_neighbors
from symmforce.training.repulsion import raise_walls

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")


def dimer_curve(model, pair, distances):
    calculator = SymmForceCalculator(model, dtype="float64")
    return np.array([calculator.get_potential_energy(Atoms(pair, [[0, 0, 0], [0, 0, r]])) for r in distances])


@pytest.fixture(scope="module")
def ethanol():
    frames = symmforce.read(ROOT / "data" / "ethanol.xyz")[:260]
    return symmforce.train(frames, epochs=25, threads=1), frames[0]


def assert_dimers_rise_inwards(model):
    """A wall has no slope at its onset, so `raise_walls` vouches for all but the first 2%."""
    onset = model.repulsion.onset.view(len(model.numbers), -1)
    for (i, a), (j, b) in combinations_with_replacement(enumerate(model.elements), 2):
        assert (
            np.diff(dimer_curve(model, [a, b], onset[i, j].item() * np.linspace(0.98, 0.05, 150))) > 0
        ).all(), (a, b)


def test_dimers_rise_from_the_shortest_distance_in_the_data():
    frames = alloy_frames(40)
    model = symmforce.train(frames, epochs=20, valid_fraction=0, **TINY)
    distances = [np.linalg.norm(find_neighbors(atoms, 3.0)[2], axis=1).min() for atoms in frames]
    assert model.repulsion.onset.min().item() == pytest.approx(min(distances), abs=1e-5)
    assert_dimers_rise_inwards(model)


def test_dimers_rise_also_for_pairs_that_never_met(ethanol):
    apart = alloy_frames(10, numbers=(29,)) + alloy_frames(10, numbers=(79,))
    assert_dimers_rise_inwards(symmforce.train(apart, epochs=40, **TINY))
    assert_dimers_rise_inwards(ethanol[0])  # which has a single oxygen atom


def test_very_close_atoms_have_the_zbl_energy(trained):
    x = 0.25 * (29**0.23 + 79**0.23) / 0.4685
    screening = np.dot(
        [0.1818, 0.5099, 0.2802, 0.02817], np.exp(-x * np.array([3.2, 0.9423, 0.4029, 0.2016]))
    )
    assert dimer_curve(trained, "CuAu", [0.25])[0] == pytest.approx(
        14.3996 * 29 * 79 / 0.25 * screening, rel=0.01
    )


def test_a_head_on_recoil_conserves_energy(trained):
    atoms = bulk("Cu", a=3.7, cubic=True).repeat(2)
    atoms.calc, velocities = SymmForceCalculator(trained), np.zeros((32, 3))
    velocities[0, :2] = np.sqrt(1000 / atoms.get_masses()[0])  # 1 keV towards a nearest neighbour
    atoms.set_velocities(velocities)
    dynamics, totals, potential = VelocityVerlet(atoms, 0.025 * units.fs), [], []
    dynamics.attach(
        lambda: (totals.append(atoms.get_total_energy()), potential.append(atoms.get_potential_energy()))
    )
    dynamics.run(600)
    assert np.ptp(potential) > 400
    assert np.ptp(totals) < 1


def test_a_molecule_keeps_its_bonds_when_hotter_than_its_data(ethanol):
    model, atoms = ethanol[0], ethanol[1].copy()
    atoms.calc, start = SymmForceCalculator(model), atoms.get_all_distances()
    atoms.set_momenta(
        np.random.default_rng(0).normal(size=(9, 3)) * np.sqrt(units.kB * 2000 * atoms.get_masses())[:, None]
    )
    dynamics, changes, bonded = VelocityVerlet(atoms, 0.5 * units.fs), [], start < 1.6
    dynamics.attach(lambda: changes.append(abs(atoms.get_all_distances() - start)[bonded].max()), interval=5)
    dynamics.run(4000)
    assert 0.1 < max(changes) < 0.5


def test_an_alloy_melts_with_no_atoms_falling_into_each_other(trained):
    atoms = alloy_frames(1, repeat=(2, 2, 2))[0]
    atoms.calc, start = SymmForceCalculator(trained, max_uncertainty=1e9), atoms.positions.copy()
    atoms.set_momenta(
        np.random.default_rng(0).normal(size=(32, 3)) * np.sqrt(units.kB * 7000 * atoms.get_masses())[:, None]
    )
    dynamics, closest = VelocityVerlet(atoms, 3 * units.fs), []
    dynamics.attach(
        lambda: closest.append(np.linalg.norm(find_neighbors(atoms, 3.0)[2], axis=1).min()), interval=5
    )
    dynamics.run(1500)
    assert min(closest) > 1.5
    assert np.linalg.norm(atoms.positions - start, axis=1).mean() > 2


def test_a_hole_far_inside_the_data_is_closed_without_touching_its_edge(trained):
    """A lone atom of very low energy makes the dimer's fall where the neighbour fades."""
    holed = deepcopy(trained)
    holed.repulsion.wall.zero_()
    holed.isolated.fill_(-300)
    holed.lone_range.fill_(0.1)
    onset = holed.repulsion.onset[0].item()
    edge = onset * np.linspace(1, 0.9, 6)
    before = dimer_curve(holed, "Cu2", edge)
    raise_walls(holed, np.array([1000, 1000]), Compute.choose(device="cpu"))
    assert holed.repulsion.wall[0] > 0
    np.testing.assert_allclose(dimer_curve(holed, "Cu2", edge), before)
    assert_dimers_rise_inwards(holed)


def test_a_pair_that_has_hardly_met_gets_a_gentler_wall(trained):
    model, walls = deepcopy(trained), []
    model.repulsion.onset.mul_(1.3)  # The dimers attract there, so only a wall makes them repel.
    for atoms in (1000, 2):
        raise_walls(model, np.array([atoms, atoms]), Compute.choose(device="cpu"))
        walls.append(model.repulsion.wall.max().item())
    assert 0 < walls[1] < walls[0] / 10
