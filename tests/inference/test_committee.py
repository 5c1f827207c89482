import numpy as np
import pytest
from ase.build import fcc111
from ase.calculators.emt import EMT
from helpers import ROOT, alloy

import symmforce
from symmforce.compute import Compute
from symmforce.inference.committee import MEMBERS, OF_ENERGIES, Committee, scatter
from symmforce.inference.evaluator import Evaluator

COMPUTE = Compute.choose(device="cpu", dtype="float64")


def test_a_member_is_the_model_with_its_draws_energy_added(trained):
    evaluator, atoms = Evaluator(trained, COMPUTE), alloy(500)
    committee = Committee(evaluator)
    changes = [member.of(atoms).energy - evaluator.of(atoms).energy for member in committee.members()]
    np.testing.assert_allclose(changes, committee.energies(atoms)[:MEMBERS], atol=1e-8)


@pytest.mark.parametrize("rattle", [0.08, 0.11])
def test_the_scatter_has_the_size_of_the_energies_errors_inside_the_data_and_beyond(trained, rattle):
    evaluator = Evaluator(trained, COMPUTE)
    scores = [
        (evaluator.of(atoms).energy - EMT().get_potential_energy(atoms))
        / Committee(evaluator).error_of_energy([(1, atoms)])
        for atoms in (alloy(seed, rattle=rattle) for seed in range(500, 540))
    ]
    assert np.mean(np.abs(scores) < 2) >= 0.75 and np.median(np.abs(scores)) > 0.2


@pytest.mark.filterwarnings("ignore:.*the model is unfinished")
def test_a_model_of_an_earlier_release_has_none():
    committee = Committee(Evaluator(symmforce.load(ROOT / "tests/stored/v3/model.safetensors"), COMPUTE))
    assert not committee and np.isnan(committee.error_of_energy([(1, alloy())]))


def test_the_error_of_a_surface_that_no_frame_shows_is_widened_until_it_holds(trained):
    evaluator = Evaluator(trained, COMPUTE)
    committee, misses = Committee(evaluator), []
    for metal, a in ("Cu", 3.6), ("Au", 4.05):
        slab = fcc111(metal, (2, 2, 3), a, vacuum=6)
        assert committee.widening([slab]) > 2 * committee.widening([alloy(1, rattle=0.03)])
        gap = evaluator.of(slab).energy - EMT().get_potential_energy(slab)
        misses.append(abs(gap) / committee.error_of_energy([(1, slab)]))
    assert max(misses) < 2


def test_the_slopes_in_the_volume_are_the_members_pressures(trained):
    evaluator, atoms = Evaluator(trained, COMPUTE), alloy(500)
    committee = Committee(evaluator)
    own, *others = (
        each.of(atoms).strain_gradients.sum(0)[:3].mean() for each in (evaluator, *committee.members())
    )
    expected = OF_ENERGIES * committee.widening([atoms]) * np.subtract(others, own) / atoms.cell.volume
    np.testing.assert_allclose(
        committee.volume_slopes(atoms)[:MEMBERS], expected, atol=0.2 * scatter(expected)
    )
