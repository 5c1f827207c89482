"""The stated error against that of independent frames, and what a model file gives away."""

import warnings
from copy import deepcopy

import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.verlet import VelocityVerlet
from helpers import ROOT, TINY, alloy, alloy_frames, labelled

import symmforce
from symmforce.data.reading import load_frames
from symmforce.options.training import FitOptions
from symmforce.training.split import split
from symmforce.workflows.export import export


def trajectory(count, steps_apart, seed):
    atoms, frames = alloy(rattle=0.1), []
    atoms.set_momenta(np.random.default_rng(seed).normal(0, 2.5, (8, 3)))
    atoms.calc = EMT()
    dynamics = VelocityVerlet(atoms, 2 * units.fs)
    for _ in range(count):
        dynamics.run(steps_apart)
        frames.append(labelled(atoms))
    return frames


@pytest.fixture(scope="module")
def close_frames():
    return trajectory(160, 1, seed=0)


def test_a_trajectory_is_held_out_in_blocks_even_if_it_is_shuffled_and_wrapped(close_frames):
    order = np.random.default_rng(0).permutation(160)
    shuffled = [close_frames[index].copy() for index in order]
    for atoms in shuffled:
        atoms.wrap()
    main, crossed = split(load_frames(shuffled), FitOptions(), 5.0)
    assert (len(main.validation), len(crossed.fold.validation)) == (8, 48)
    for fold in (main, crossed.fold):
        times = np.sort(order[[frame.index for frame in fold.validation]])
        assert np.count_nonzero(np.diff(times) > 1) <= 4


def test_unrelated_frames_are_cross_validated_only_while_they_are_few():
    frames = load_frames([alloy(seed) for seed in range(200)])
    assert split(frames[:25], FitOptions(), 5.0)[1]
    assert not split(frames, FitOptions(), 5.0)[1]


@pytest.mark.parametrize("kind", ["close frames", "few frames"])
def test_the_stated_error_and_the_uncertainty_are_those_of_new_frames(close_frames, kind):
    if kind == "close frames":
        # One trajectory's error can be half of another's, so the new frames are from several.
        sets = close_frames, trajectory(160, 1, seed=7), trajectory(160, 1, seed=8)
        new = [atoms for seed in range(1, 7) for atoms in trajectory(10, 30, seed)]
    else:
        ethanol = symmforce.read(ROOT / "data/ethanol.xyz")
        sets, new = (ethanol[::14], ethanol[4::14], ethanol[8::14]), ethanol[1::2]
    ratios = []
    for seed, frames in enumerate(sets):  # One fit's ratio scatters by a third, so their mean is judged.
        model = symmforce.train(frames, epochs=120, seed=seed, **TINY)
        results = model.predict(new)
        error = np.std(
            [each["forces"] - atoms.get_forces() for each, atoms in zip(results, new, strict=True)]
        )
        stated = model.metadata["errors"]["valid"]["forces"]["rmse"] / 1000
        uncertainty = np.sqrt(np.mean([each["uncertainty"] ** 2 for each in results]) / 3)
        ratios.append([stated / error, uncertainty / error])
    of_stated, of_uncertainty = np.exp(np.log(ratios).mean(0))
    assert 1 / 1.5 < of_stated < 1.5
    assert 0.5 < of_uncertainty < 2


def test_perfect_crystals_among_the_frames_do_not_lower_the_stated_error():
    crystals = [labelled(bulk("Cu", a=a, cubic=True).repeat((1, 1, 2))) for a in np.linspace(3.6, 4, 12)]
    new, ratios = [*crystals, *alloy_frames(12, 1000, numbers=(29,))], []
    for seed in range(5):
        model = symmforce.train(
            [*crystals, *alloy_frames(12, 100 * seed, numbers=(29,))], epochs=100, seed=seed, **TINY
        )
        errors = [each["forces"] - a.get_forces() for each, a in zip(model.predict(new), new, strict=True)]
        ratios.append(model.metadata["errors"]["valid"]["forces"]["rmse"] / 1000 / np.std(errors))
    assert min(ratios) > 1 / 2.5 and np.median(ratios) < 2.5


def test_a_frame_with_forces_is_held_out_wherever_one_can_be_spared():
    crystals = [labelled(bulk("Cu", a=a, cubic=True)) for a in np.linspace(3.5, 3.8, 20)]
    frames = load_frames([*crystals, *alloy_frames(3, numbers=(29,))])
    for seed in range(30):
        main, crossed = split(frames, FitOptions(seed=seed), 5.0)
        assert all(any(frame.size == 8 for frame in part.validation) for part in (main, crossed.fold))


@pytest.mark.parametrize("is_released", [False, True])
def test_no_coordinate_and_no_folder_goes_into_a_model_or_an_export(tmp_path, trained, is_released):
    model = symmforce.load(ROOT / "tests/stored/v3/deep.safetensors") if is_released else deepcopy(trained)
    model.metadata["learning"] = {"files": [str(tmp_path / "run.xyz")]}
    model.save(tmp_path / "model.safetensors")
    export(tmp_path / "model.safetensors", tmp_path / "model.so")
    for name in ("model.safetensors", "model.so"):
        contents = (tmp_path / name).read_bytes()
        assert b'"positions"' not in contents and tmp_path.name.encode() not in contents
    saved = symmforce.load(tmp_path / "model.safetensors").metadata
    assert saved["largest_uncertainty"] > 0
    assert {key for outline in saved["sample"] for key in outline} == {
        "periodic",
        "info",
        "numbers",
        "volume",
    }


@pytest.mark.parametrize("noise", [0.0, 0.3])
def test_held_out_frames_choose_a_strong_penalty_for_noisy_labels_alone(noise, monkeypatch):
    monkeypatch.setattr("symmforce.training.cross_validation.TRIAL_STEPS", 400)
    frames, rng = alloy_frames(16), np.random.default_rng(0)
    for atoms in frames:
        atoms.calc.results["forces"] += rng.normal(0, noise, (len(atoms), 3))
    with warnings.catch_warnings(action="ignore", category=symmforce.DataWarning):
        model = symmforce.train(frames, epochs=110, preset="fast", threads=1)
    assert (model.metadata["options"]["penalty"] > 1e-3) == bool(noise)
