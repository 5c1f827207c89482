import ase.io
import numpy as np
import pytest
from ase.calculators.emt import EMT
from helpers import alloy, labelled

import symmforce
from symmforce import InputError
from symmforce.inference.selection import REPRESENTATIVES


def test_it_picks_the_uncertain_frames_and_passes_over_their_near_copies(trained):
    pool = [alloy(seed) for seed in range(20)]
    for seed, rattle in ((100, 0.3), (101, 0.2), (102, 0.2)):
        for copy in range(4):
            pool.append(alloy(seed, rattle=rattle))
            pool[-1].rattle(0.002, seed=copy)
    picked = symmforce.select(trained, pool, 4)
    assert sorted((index - 20) // 4 for index in picked[:3]) == [0, 1, 2]
    assert picked[3] < 20


def test_equal_frames_are_each_picked_once(trained):
    assert sorted(symmforce.select(trained, [alloy()] * 3, 3)) == [0, 1, 2]


def test_the_output_keeps_labels_but_not_what_md_computed(trained, tmp_path):
    symmforce.md(trained, alloy(), tmp_path / "run.xyz", steps=100, temperature=900)
    ase.io.write(tmp_path / "dft.xyz", known := labelled(alloy(1)))
    pool = [tmp_path / "run.xyz", tmp_path / "dft.xyz"]
    picked = symmforce.select(trained, pool, 3, tmp_path / "picked.xyz")
    frames = dict(zip(picked, ase.io.read(tmp_path / "picked.xyz", ":"), strict=True))
    assert (frames[0].calc, frames[1].calc) == (None, None)
    assert frames[2].get_potential_energy() == known.get_potential_energy()
    assert frames[1].info["symmforce_origin"].endswith("run.xyz, frame 2")
    expected = ase.io.read(pool[0]).arrays["symmforce_uncertainty"]
    np.testing.assert_allclose(frames[1].arrays["symmforce_uncertainty"], expected, rtol=1e-3)
    for arguments, message in {
        (4,): "has only 3",
        (0,): "count must be",
        (1, pool[1], True): "is an input",
    }.items():
        with pytest.raises(InputError, match=message):
            symmforce.select(trained, pool, *arguments)


def test_results_of_another_structure_or_of_the_model_are_not_written(trained, tmp_path):
    pool, shared = [alloy(seed) for seed in range(3)], EMT()
    for atoms, calculator in zip(pool, (shared, shared, symmforce.SymmForceCalculator(trained)), strict=True):
        atoms.calc = calculator
        atoms.get_forces()
    picked = symmforce.select(trained, pool, 3, tmp_path / "picked.xyz")
    frames = dict(zip(picked, ase.io.read(tmp_path / "picked.xyz", ":"), strict=True))
    assert [frames[k].calc is None for k in range(3)] == [True, False, True]


def test_large_frames_are_compared_by_a_few_atoms_and_near_copies_are_still_passed_over(trained):
    pool = [alloy(0, rattle=rattle).repeat(5) for rattle in (0.15, 0.25, 0.25)]
    pool[2].rattle(0.001, seed=0)
    assert len(pool[0]) > 2 * REPRESENTATIVES
    first, second = symmforce.select(trained, pool, 2)
    assert first > 0
    assert second == 0
