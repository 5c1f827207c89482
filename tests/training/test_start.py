"""How elements share what the data says of them."""

import numpy as np
import pytest
from helpers import TINY, alloy, alloy_frames, labelled

import symmforce
from symmforce import SymmForceCalculator

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")


def test_a_rare_element_borrows_from_the_common_ones():
    def with_silver(seed):
        atoms = alloy(seed)
        atoms.numbers[0] = 47
        return labelled(atoms)

    unseen = [with_silver(seed) for seed in range(900, 920)]

    def error_on_silver(frames, epochs, seed):
        model = symmforce.train(frames, epochs=epochs, valid_fraction=0, seed=seed, **TINY)
        calculator = SymmForceCalculator(model)
        return np.linalg.norm([calculator.get_forces(atoms)[0] - atoms.get_forces()[0] for atoms in unseen])

    ratios = []
    for seed in range(5):
        rare = [with_silver(800 + 2 * seed), with_silver(801 + 2 * seed)]
        ratios.append(error_on_silver(rare + alloy_frames(60), 25, seed) / error_on_silver(rare, 100, seed))
    assert np.median(ratios) < 0.6


def test_a_model_of_89_elements_trains_and_stays_small(tmp_path):
    frames = alloy_frames(12)
    for index, atoms in enumerate(frames):
        atoms.numbers[:] = atoms.calc.atoms.numbers[:] = (np.arange(8) + 8 * index) % 89 + 1
    seen = []
    model = symmforce.train(frames, epochs=4, valid_fraction=0, progress=seen.append)
    model.save(tmp_path / "model.safetensors")
    assert len(model.elements) == 89
    assert seen[-1].latest.valid_loss < 0.8 * seen[0].latest.valid_loss
    assert (tmp_path / "model.safetensors").stat().st_size < 50e6


def test_noisy_labels_raise_the_penalty():
    def final_penalty(noise, **options):
        frames, rng, seen = alloy_frames(30), np.random.default_rng(0), []
        for atoms in frames:
            atoms.calc.results["forces"] += rng.normal(0, noise, (8, 3))
        symmforce.train(frames, epochs=40, progress=seen.append, **TINY, **options)
        return seen[-1].latest.penalty

    assert final_penalty(0.2) > 3 * final_penalty(0) > 0
    assert final_penalty(0.2, regularization=0) == pytest.approx(0)
