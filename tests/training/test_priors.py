import numpy as np
import pytest
from ase import Atoms
from helpers import ROOT, TINY, alloy_frames, examples_of

import symmforce
from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.training.priors.bonds import BondPrior
from symmforce.training.priors.demand import Demand, add_penalties
from symmforce.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
ETHANOL = ROOT / "data" / "ethanol.xyz"


def bonds_of(source, numbers):
    return BondPrior(examples_of(source, numbers), numbers)


def test_a_solid_has_no_bond_to_cut():
    assert bonds_of(alloy_frames(5), [29, 79]).cuts == []


def test_a_ring_is_never_cut_and_a_side_group_moves_whole():
    angles = np.arange(3) * 2 * np.pi / 3
    ring = 0.87 * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    atoms = Atoms("C3OH", [*ring, [2.27, 0, 0], [3.2, 0, 0]])
    atoms.arrays["forces"] = -0.1 * (atoms.positions - atoms.positions.mean(0))
    bonds = bonds_of(atoms, [1, 6, 8])
    sides = {frozenset(np.flatnonzero(cut.moving == cut.moving[4])) for cut in bonds.cuts}
    assert sides == {frozenset([4]), frozenset([3, 4])}
    stretched = next(cut for cut in bonds.cuts if cut.moving.sum() == 2).stretched(1.7)
    atoms.positions[3:, 0] += 0.3
    np.testing.assert_allclose(stretched.positions, atoms.positions, atol=1e-12)
    expected = atoms.positions[stretched.neighbor] - atoms.positions[stretched.center]
    np.testing.assert_allclose(stretched.vectors, expected, atol=1e-12)


@pytest.mark.parametrize(("gap", "cut_hydrogens"), [(2.75, {2, 4, 5}), (4.5, {1, 2, 4, 5})])
def test_a_proton_in_a_hydrogen_bond_is_left_alone(gap, cut_hydrogens):
    donor = [[0, 0, 0], [0.97, 0, 0], [-0.24, 0.94, 0]]
    acceptor = np.add([[0, 0, 0], [0.3, -0.5, 0.77], [0.3, -0.5, -0.77]], [gap, 0, 0])
    atoms = Atoms("OHHOHH", [*donor, *acceptor])
    atoms.arrays["forces"] = -0.1 * (atoms.positions - atoms.positions[[0, 0, 0, 3, 3, 3]])
    # The graph of bonds has a fragment for each molecule, so a cut moves either one hydrogen or its OH.
    cuts = [cut for cut in bonds_of(atoms, [1, 8]).cuts if cut.moving.sum() == 1]
    assert {int(cut.moving.argmax()) for cut in cuts} == cut_hydrogens


def test_the_penalty_has_the_gradient_that_it_reports():
    rng = np.random.default_rng(0)
    demands = bonds_of(ETHANOL, [1, 6, 8]).draw(rng, 500)
    forces, direction = rng.normal(size=(2, 9 * len(demands), 3))
    gradient = np.zeros_like(forces)
    assert add_penalties(demands, forces, gradient) > 0
    ahead, behind = (add_penalties(demands, forces + h * direction, gradient.copy()) for h in (1e-6, -1e-6))
    assert (ahead - behind) / 2e-6 == pytest.approx((gradient * direction).sum(), rel=1e-5)


def weakest_pull_on_a_hydrogen(**options):
    frames = symmforce.read(ETHANOL)[::3]
    model = symmforce.train(frames, epochs=60, preset="fast", threads=1, **options)
    calculator, pulls = symmforce.SymmForceCalculator(model), []
    for hydrogen in np.flatnonzero(frames[0].numbers == 1):
        atoms = frames[0].copy()
        partner = np.argsort(atoms.get_distances(hydrogen, range(9)))[1]
        atoms.set_distance(partner, hydrogen, 1.5 * atoms.get_distance(partner, hydrogen), fix=0)
        bond = atoms.get_distance(hydrogen, partner, vector=True)
        pulls.append(calculator.get_forces(atoms)[hydrogen] @ bond / np.linalg.norm(bond))
    return min(pulls)


def test_it_is_the_prior_that_draws_back_a_hydrogen_pulled_far_past_the_data():
    assert weakest_pull_on_a_hydrogen() > max(1.0, weakest_pull_on_a_hydrogen(bond_prior=False) + 0.5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["BondPrior", "DimerPrior"]),
        ({"zbl": False}, []),
        ({"bond_prior": False}, ["DimerPrior"]),
        ({"dimer_prior": False}, ["BondPrior"]),
        ({"zbl": False, "bond_prior": True}, ["BondPrior"]),
    ],
)
def test_each_prior_has_its_switch_and_follows_zbl_without_it(options, expected, monkeypatch):
    seen = []
    monkeypatch.setattr(Trainer, "update", lambda trainer, *_: seen.append(trainer.priors))
    model = symmforce.train(alloy_frames(1), epochs=1, **TINY, **options)
    assert [type(prior).__name__ for prior in seen[0]] == expected
    assert model.repulsion.onset.any() == options.get("zbl", True)


def test_the_dimer_prior_needs_the_repulsion():
    with pytest.raises(symmforce.InputError, match="needs zbl"):
        symmforce.train(alloy_frames(1), zbl=False, dimer_prior=True)


def test_a_wild_force_pulls_on_a_fit_no_harder_than_a_merely_wrong_one():
    """A force's gradient in the weights grows with the force, so the penalty's slope must fall as fast."""
    dimer = Neighborhoods.dimers(np.zeros(1, int), np.ones(1), 1, Compute.choose(device="cpu"))
    apart = np.array([[[0.0, 0, 0], [1, 0, 0]]])
    pulls = []
    for force in (-0.5, -10, -1e4):
        gradient = np.zeros((2, 3))
        add_penalties([Demand(dimer, apart, 0.0, 1.0)], force * apart[0], gradient)
        pulls.append(force * gradient[1, 0])
    assert pulls[0] == pytest.approx(2 * 0.5**2, rel=0.1)
    assert pulls[1] < pulls[2] < 1.1 * pulls[1]
