import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS
from helpers import TINY, alloy, alloy_frames, labelled, random_model
from scipy.stats import spearmanr

import symmforce
from symmforce import InputError, SymmForceCalculator, UncertaintyError, UncertaintyWarning

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")


def errors_and_uncertainties(model, frames):
    results = model.predict(frames)
    errors = [
        np.linalg.norm(r["forces"] - EMT().get_forces(a), axis=1)
        for a, r in zip(frames, results, strict=True)
    ]
    return np.array(errors), np.array([result["uncertainty"] for result in results])


def test_on_new_frames_like_the_data_it_is_the_size_of_the_error():
    model = symmforce.train(alloy_frames(60), alloy_frames(30, 100), epochs=30, preset="fast", threads=1)
    errors, uncertainties = errors_and_uncertainties(model, [alloy(seed) for seed in range(500, 540)])
    assert np.sqrt(np.mean((errors / uncertainties) ** 2)) == pytest.approx(1, abs=0.3)


def test_it_ranks_frames_by_their_error(trained):
    frames = [alloy(600 + k, rattle=rattle) for k, rattle in enumerate(np.linspace(0.02, 0.3, 30))]
    errors, uncertainties = errors_and_uncertainties(trained, frames)
    assert spearmanr(errors.max(1), uncertainties.max(1)).statistic > 0.8


def test_every_engine_follows_the_formula_also_after_steps_of_dynamics(trained, backend, device, tmp_path):
    start, options = alloy(1, repeat=(1, 1, 1)), {"device": device, "backend": backend}
    start.cell[2] *= 1.4  # a gap, so that neighbours are missing
    trained.save(file := tmp_path / "model.safetensors")
    atoms = symmforce.md(file, start, tmp_path / "run.xyz", steps=3, timestep=1, sample_interval=0, **options)
    element, model = (atoms.numbers == 79).astype(int), trained.uncertainty
    probe = model.probe.numpy()[element][:, trained.sizes.live_features()]
    novelty = (np.einsum("af,afh->ah", trained.descriptors(atoms), probe) ** 2).sum(1)
    i, j, distance = neighbor_list("ijd", atoms, trained.cutoff)
    x = distance / trained.cutoff
    around = np.bincount(i, (1 - x) ** 3 * novelty[j]) / np.bincount(i, (1 - x) ** 3)
    deficit = 0.98 - np.bincount(i, 1 - x**8) / model.sparsest.numpy()[element]
    assert deficit.min() > 0
    expected = np.sqrt((novelty + around) / 2 + (model.slope.item() * deficit) ** 2)
    for found in (
        SymmForceCalculator(file, **options).get_property("uncertainty", atoms),
        symmforce.read(tmp_path / "run.xyz")[-1].arrays["symmforce_uncertainty"],
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_surface_stands_out_from_the_bulk_under_it(trained):
    slab = alloy(2, repeat=(2, 2, 4))
    slab.pbc[2] = False
    uncertainty, height = trained.predict(slab)[0]["uncertainty"], slab.get_scaled_positions(wrap=False)[:, 2]
    assert uncertainty[height < 0.05].min() > 10 * uncertainty[abs(height - 0.44) < 0.1].max()


def squeezed():
    atoms = alloy(repeat=(2, 2, 2))
    atoms.numbers[[4, 5]] = 29, 79
    atoms.set_distance(4, 5, 1.7, mic=True)
    return atoms


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (squeezed(), r"atom with index [45] .*: it is 1\.70 Å from the .* come no closer than 2\.\d\d Å"),
        (Atoms("Au2", [[0, 0, 0], [0, 0, 2.7]]), r"the Au atom with index \d .*: it has 1 neighbours within"),
    ],
)
def test_the_guard_names_the_atom_and_the_cause(trained, atoms, message):
    strict = SymmForceCalculator(trained, max_uncertainty=0.3, on_uncertain="raise")
    assert strict.get_property("uncertainty", alloy(700)).max() < 0.3
    for _ in range(2):
        with pytest.raises(UncertaintyError, match=message):
            strict.get_forces(atoms)
    lenient = SymmForceCalculator(trained, max_uncertainty=0.3)
    with pytest.warns(UncertaintyWarning, match=message) as caught:
        for structure in (atoms, alloy(700), atoms):
            lenient.get_forces(structure)
    assert len(caught) == 1


def test_a_pair_that_never_met_is_named():
    frames = [*alloy_frames(8, numbers=(29,)), *alloy_frames(8, numbers=(79,))]
    model = symmforce.train(frames, epochs=3, preset="fast", threads=1)
    with pytest.raises(UncertaintyError, match=r"(Cu and Au|Au and Cu) never meet"):
        SymmForceCalculator(model, max_uncertainty=0, on_uncertain="raise").get_forces(alloy())


def test_md_stops_with_the_uncertain_frame_written(trained, tmp_path):
    options = {
        "temperature": 5000,
        "timestep": 3,
        "interval": 5,
        "max_uncertainty": 0.3,
        "on_uncertain": "raise",
    }
    with pytest.raises(UncertaintyError, match="at step"):
        symmforce.md(trained, alloy(), tmp_path / "run.xyz", **options)
    *earlier, last = (
        atoms.arrays["symmforce_uncertainty"].max() for atoms in symmforce.read(tmp_path / "run.xyz")
    )
    assert max(earlier) <= 0.3 < last


def test_a_limit_needs_a_model_with_an_uncertainty_and_a_known_action(trained):
    with pytest.raises(InputError, match="has no uncertainty"):
        SymmForceCalculator(random_model(), max_uncertainty=1)
    with pytest.raises(InputError, match="one of warn, raise"):
        SymmForceCalculator(trained, on_uncertain="stop")


def test_descriptors_are_invariant_and_follow_the_atoms(trained):
    atoms, order = alloy(2), np.random.default_rng(0).permutation(8)
    moved = atoms[order]
    moved.rotate(40, (1, 2, 3), rotate_cell=True)
    before, after = (trained.descriptors(structure, dtype="float64") for structure in (atoms, moved))
    np.testing.assert_allclose(after, before[order], atol=1e-9)
    assert before.std(0).min() > 0


def test_predict_gives_what_the_calculator_does_for_each_structure(trained):
    frames = [alloy(0), Atoms("Cu"), Atoms(), alloy(1, repeat=(2, 2, 2))]
    calculator = SymmForceCalculator(trained, dtype="float64")
    for atoms, results in zip(frames, trained.predict(frames, dtype="float64"), strict=True):
        assert ("stress" in results) == atoms.pbc.all()
        for name, value in results.items():
            np.testing.assert_allclose(value, calculator.get_property(name, atoms), atol=1e-9)
    with pytest.raises(InputError, match="frame 2 holds Fe"):
        trained.predict([alloy(), Atoms("Fe")])


@pytest.mark.parametrize("kind", ["ideal crystals", "minima"])
def test_a_fit_to_frames_at_rest_does_not_claim_to_know_forces(kind):
    """All its training forces are zero or nearly so, and so are its errors on them."""
    frames = [bulk("Cu", a=a, cubic=True) for a in np.linspace(3.45, 3.75, 12)]
    if kind == "minima":
        frames = [Atoms(alloy(seed), calculator=EMT()) for seed in range(12)]
        for atoms in frames:
            BFGS(atoms, logfile=None).run(0.005)
    model = symmforce.train(list(map(labelled, frames)), epochs=100, **TINY)
    probe = labelled(alloy(99, np.unique(frames[0].numbers), rattle=0.12))
    (result,) = model.predict(probe)
    error = np.sqrt(3 * np.mean((result["forces"] - probe.get_forces()) ** 2))
    assert 0.2 < np.sqrt(np.mean(result["uncertainty"] ** 2)) / error < 5
