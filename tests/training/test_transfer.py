from copy import deepcopy

import numpy as np
import pytest
import torch
from ase import Atoms
from helpers import TINY, alloy, alloy_frames, labelled

import symmforce
from symmforce import InputError

STILL = {"epochs": 1, "learning_rate": 1e-9, "threads": 1}


def force_error(model, frames):
    results = zip(model.predict(frames), frames, strict=True)
    return np.sqrt(
        np.mean(np.vstack([result["forces"] - atoms.get_forces() for result, atoms in results]) ** 2)
    )


def shifted(frames, offsets):
    for atoms in frames:
        atoms.calc.results["energy"] += sum(offsets.get(symbol, 0) for symbol in atoms.symbols)
    return frames


@pytest.fixture
def little_rehearsal(monkeypatch):
    """It is for tests in which nothing depends on how well the old data is remembered."""
    monkeypatch.setattr("symmforce.training.inversion.ATOMS", 100)


@pytest.mark.parametrize(
    ("before", "after"),
    [((29,), (29, 79)), ((29, 79), (29,)), ((29, 79), (13, 29, 47)), ((29, 79), (13, 28, 46, 47))],
)
def test_widening_a_model_keeps_its_forces(before, after, little_rehearsal):
    old = symmforce.train(alloy_frames(12, numbers=before), epochs=8, **TINY)
    new = symmforce.train(alloy_frames(40, 50, numbers=after, rattle=0.01), init=old, **STILL)
    assert new.numbers == tuple(sorted({*before, *after}))
    (expected,), (found,) = (model.predict(alloy(3, before, rattle=0.03)) for model in (old, new))
    np.testing.assert_allclose(found["forces"], expected["forces"], atol=1e-4)


def test_other_offsets_are_taken_up_before_the_first_step(trained):
    offsets = {"Cu": -1000.0, "Au": -20000.0}
    model = symmforce.train(shifted(alloy_frames(10, 200), offsets), init=trained, **STILL)
    (atoms,) = shifted(alloy_frames(1, 300), offsets)
    assert model.predict(atoms)[0]["energy"] == pytest.approx(atoms.get_potential_energy(), abs=0.1)


def test_a_new_element_in_one_composition_leaves_the_old_offsets_alone(trained, little_rehearsal):
    frames = [alloy(seed, (29,)) for seed in range(10)]
    for atoms in frames:
        atoms.numbers[0] = 47
    model = symmforce.train(shifted(list(map(labelled, frames)), {"Ag": -4000.0}), init=trained, **STILL)
    before, after = (each.predict(alloy())[0]["energy"] for each in (trained, model))
    assert after == pytest.approx(before, abs=1e-2)


def test_isolated_atoms_move_with_the_offsets():
    old = symmforce.train([*alloy_frames(12), labelled(Atoms("Cu"))], epochs=8, **TINY)
    new = symmforce.train(shifted(alloy_frames(12), {"Cu": -500.0}), init=old, **STILL)
    before, after = (model.predict(Atoms("Cu"))[0]["energy"] for model in (old, new))
    assert after - before == pytest.approx(-500, abs=0.1)


def test_a_few_frames_with_a_new_element_beat_a_fit_from_nothing(trained):
    few, test = (alloy_frames(count, first, numbers=(29, 47, 79)) for count, first in ((6, 100), (10, 200)))
    weights = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    tuned = symmforce.train(few, init=trained, epochs=60, threads=1)
    fresh = symmforce.train(few, preset="fast", epochs=60, threads=1)
    assert force_error(tuned, test) < 0.6 * force_error(fresh, test)
    assert force_error(tuned, alloy_frames(10, 300)) < 0.5 * force_error(fresh, alloy_frames(10, 300))
    assert force_error(tuned, alloy_frames(10, 300)) < 2 * force_error(trained, alloy_frames(10, 300))
    torch.testing.assert_close(trained.state_dict(), weights, rtol=0, atol=0)


def test_a_fine_tuning_resumes_to_the_same_weights_without_its_parent(trained, tmp_path, little_rehearsal):
    def interrupt(now):
        if now.fraction > 0.5:
            raise KeyboardInterrupt

    frames, output = alloy_frames(10, numbers=(29, 47)), tmp_path / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(frames, init=trained, epochs=6, threads=1, output=output, progress=interrupt)
    resumed = symmforce.train(frames, threads=1, output=output, resume=True)
    whole = symmforce.train(frames, init=trained, epochs=6, threads=1)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_sizes_cannot_change_and_the_parent_is_never_replaced(trained, tmp_path):
    trained.save(file := tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="has hidden = 16, which cannot be changed"):
        symmforce.train(alloy_frames(3), init=file, hidden=8)
    with pytest.raises(InputError, match="is an input"):
        symmforce.train(alloy_frames(3), init=file, output=file, overwrite=True)


def test_the_old_data_stays_known_after_a_few_new_frames(trained):
    few, old_kind = alloy_frames(4, 100, numbers=(29, 47)), alloy_frames(10, 300)
    forgetful = deepcopy(trained)
    forgetful.uncertainty = None
    forgetful.metadata["sample"] = []
    tuned, without = (
        symmforce.train(few, init=parent, epochs=20, threads=1) for parent in (trained, forgetful)
    )
    kept, lost = (
        np.sqrt(np.mean([result["uncertainty"] ** 2 for result in model.predict(old_kind)]) / 3)
        for model in (tuned, without)
    )
    assert 0.4 < kept / force_error(tuned, old_kind) < 2.5
    assert lost > 10 * kept
    assert tuned.uncertainty.shortest[0, 2] == trained.uncertainty.shortest[0, 1]


def test_a_checkpoint_of_another_kind_of_run_is_not_taken_for_the_fine_tuning(trained, tmp_path):
    settings = {"output": tmp_path / "model.safetensors", "epochs": 1, "report": False, "resume": True}
    symmforce.train(alloy_frames(3), **settings)
    with pytest.raises(InputError, match="is no fine-tuning"):
        symmforce.train(alloy_frames(3), init=trained, **settings)


@pytest.mark.filterwarnings("ignore:.*no better than the model")  # It has seen these frames.
def test_a_fine_tuning_goes_on_only_with_its_own_parent(trained, tmp_path):
    frames = alloy_frames(6)
    settings = {"output": tmp_path / "model.safetensors", "report": False, "resume": True}
    symmforce.train(frames, init=trained, epochs=2, **settings)
    other = symmforce.train(frames, epochs=1)
    with pytest.raises(InputError, match="is the fine-tuning of another model"):
        symmforce.train(frames, init=other, **settings)
    with pytest.raises(InputError, match=r"missing\.safetensors"):
        symmforce.train(frames, init=tmp_path / "missing.safetensors", **settings)
    assert symmforce.train(frames, init=trained, epochs=3, **settings).metadata["training"]["epochs"] == 3


@pytest.mark.filterwarnings("ignore:.*looks like GPa")
def test_denser_frames_do_not_move_the_range_of_the_isolated_atoms_term():
    lone = labelled(Atoms("Cu"))
    parent = symmforce.train([*alloy_frames(12), lone], epochs=8, **TINY)
    dense = [alloy(seed) for seed in range(6)]
    for atoms in dense:
        atoms.set_cell(0.9 * atoms.cell, scale_atoms=True)
    tuned = symmforce.train([*map(labelled, dense), lone], init=parent, **STILL)
    assert tuned.lone_range[0] == parent.lone_range[0] > 0


def test_an_element_that_the_new_frames_lack_is_kept_within_twice_its_error(trained):
    copper, with_gold = alloy_frames(40, 100, numbers=(29,), rattle=0.15), alloy_frames(20, 300)
    tuned = symmforce.train(copper, init=trained, epochs=60, threads=1)
    assert force_error(tuned, with_gold) < 2 * force_error(trained, with_gold)
    unseen = alloy_frames(10, 400, numbers=(29,), rattle=0.15)
    assert force_error(tuned, unseen) < 0.5 * force_error(trained, unseen)


def test_a_parent_without_a_sample_warns_that_it_may_forget(trained):
    parent = deepcopy(trained)
    del parent.metadata["sample"]
    with pytest.warns(symmforce.DataWarning, match="the new frames lack Au, .* may forget"):
        symmforce.train(alloy_frames(5, numbers=(29,)), init=parent, epochs=2)
