import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import fcc111
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import ROOT, TINY, alloy, alloy_frames, labelled

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.data.reading import load_frames
from symmforce.options.training import FitOptions
from symmforce.training.split import split
from symmforce.training.trainer import Trainer


def force_error(model, frames):
    """As a fraction of the forces' own size."""
    calculator, forces = SymmForceCalculator(model), np.concatenate([atoms.get_forces() for atoms in frames])
    return np.linalg.norm(
        np.concatenate([calculator.get_forces(atoms) for atoms in frames]) - forces
    ) / np.linalg.norm(forces)


def isolated(symbol, energy, **cell):
    atoms = Atoms(symbol, **cell)
    atoms.calc = SinglePointCalculator(atoms, energy=energy)
    return atoms


def test_a_fit_predicts_frames_that_it_never_saw(trained):
    frames, calculator = alloy_frames(10, first=500), SymmForceCalculator(trained)
    assert force_error(trained, frames) < 0.05
    assert (
        max(abs(calculator.get_potential_energy(a) - a.get_potential_energy()) / len(a) for a in frames)
        < 0.005
    )


def test_a_short_fit_of_each_sample_reaches_a_real_accuracy():
    for name, epochs, force_limit, energy_limit in (("CuAgAu", 20, 0.02, 1.5), ("ethanol", 60, 0.05, 1.5)):
        frames = symmforce.read(ROOT / "data" / f"{name}.xyz")
        unseen = frames[::5]
        model = symmforce.train([atoms for k, atoms in enumerate(frames) if k % 5], epochs=epochs)
        results = zip(model.predict(unseen), unseen, strict=True)
        errors = [(result["energy"] - atoms.get_potential_energy()) / len(atoms) for result, atoms in results]
        assert force_error(model, unseen) < force_limit, name
        assert 1000 * np.mean(np.abs(errors)) < energy_limit, name  # meV/atom


def test_the_cpu_kernels_train_on_the_gradient_of_the_reference(monkeypatch):
    frames = alloy_frames(4, repeat=(1, 1, 1))
    parent = symmforce.train(frames, epochs=20, **TINY)  # At a fresh start, most gradients are still zero.

    def first_gradient(backend, device):
        seen = []
        monkeypatch.setattr(Trainer, "update", lambda trainer, *_: seen.append(trainer.gradient))
        options = {"dtype": "float64", "epochs": 1, "batch_size": 4, "valid_fraction": 0}
        symmforce.train(frames, init=parent, backend=backend, device=device, **options)
        sizes = [parameter.numel() for parameter in parent.parameters() if parameter.numel()]
        return seen[0].cpu().split(sizes)

    expected = first_gradient("reference", "cpu")
    assert all(gradient.abs().max() > 1e-6 for gradient in expected)
    torch.testing.assert_close(first_gradient("numba", "cpu"), expected, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("preset", ["g1", "fast", "balanced", "accurate", "deep"])
def test_every_preset_learns(preset):
    model = symmforce.train(alloy_frames(32), preset=preset, epochs=12, threads=2)
    assert force_error(model, alloy_frames(5, first=500)) < 0.25


def test_molecules_slabs_and_crystals_with_any_labels_mix():
    slab = fcc111("Au", (2, 2, 2), vacuum=6)
    slab.rattle(0.05)
    others = [
        labelled(slab, ("energy", "forces")),
        labelled(Atoms("CuAu", [[0, 0, 0], [2.4, 0, 0]])),
        alloy(99),
    ]
    partial = [
        labelled(alloy(seed), [label]) for seed, label in enumerate(("energy", "forces", "stress"), 50)
    ]
    model = symmforce.train(alloy_frames(20) + others + partial, epochs=60, valid_fraction=0, **TINY)
    table = model.metadata["errors"]["train"]
    assert [table["frames"], *(table[label]["frames"] for label in ("energy", "forces", "stress"))] == [
        25,
        23,
        23,
        21,
    ]
    assert force_error(model, others[:2]) < 0.25


@pytest.mark.parametrize("label", ["energy", "forces", "stress"])
def test_one_label_alone_is_fitted(label):
    frames = [labelled(alloy(seed), [label]) for seed in range(16)]
    short, long = (
        symmforce.train(frames, epochs=n, valid_fraction=0, **TINY).metadata["errors"]["train"]
        for n in (1, 40)
    )
    assert long[label]["rmse"] < 0.3 * short[label]["rmse"]


AWKWARD = {
    "one frame": lambda: alloy_frames(1),
    "two frames": lambda: alloy_frames(2),
    "one composition": lambda: [labelled(Atoms("CuAu", [[0, 0, 0], [r, 0, 0]])) for r in (2.2, 2.4, 2.6, 3)],
    "an element seen once": lambda: [
        *alloy_frames(8, numbers=(29,)),
        labelled(alloy() + Atoms("H", [[1.9, 0, 0]])),
    ],
    "no neighbours": lambda: [labelled(Atoms("CuAu", [[0, 0, 0], [r, 0, 0]])) for r in (20, 30, 40)],
    "only isolated atoms": lambda: [isolated("Cu", -1.0), isolated("Au", -2.0)],
    "a perfect crystal": lambda: [labelled(alloy(0, (29,), rattle=0))] * 4,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_sets_train_to_finite_results(name, caplog):
    frames = AWKWARD[name]()
    calculator = SymmForceCalculator(symmforce.train(frames, epochs=150, **TINY))
    for atoms in frames:
        assert np.isfinite(calculator.get_forces(atoms)).all()
        assert calculator.get_potential_energy(atoms) == pytest.approx(
            atoms.get_potential_energy(), abs=0.1 * len(atoms)
        )
    assert "diverged" not in caplog.text


def test_isolated_atoms_get_their_energies_at_no_cost_to_the_rest():
    frames, lone = alloy_frames(30), [isolated("Cu", 3.51), isolated("Au", 3.8, cell=[15] * 3, pbc=True)]
    with_lone, without = (symmforce.train(data, epochs=20, **TINY) for data in (lone + frames, frames))
    for atoms in lone:
        assert SymmForceCalculator(with_lone).get_potential_energy(atoms) == pytest.approx(
            atoms.get_potential_energy(), abs=1e-5
        )
    assert force_error(with_lone, frames) < 1.3 * force_error(without, frames)


def test_the_split_is_seeded_and_keeps_isolated_atoms_and_rare_elements_in_training():
    rare = labelled(alloy(0, (47,)))
    frames = load_frames([isolated("Cu", 3.5), rare, *alloy_frames(18)])
    splits = [
        split(frames, FitOptions(valid_fraction=0.5, seed=seed), 5.0)[0] for seed in (0, 0, 1, 2, 3, 4, 5)
    ]
    held_out = [[frame.index for frame in each.validation] for each in splits]
    assert held_out[0] == held_out[1] != held_out[2]
    assert all(len(indices) == 10 and min(indices) >= 2 for indices in held_out)


def test_frame_weights_decide_between_contradicting_labels():
    def energy(low_weight, high_weight):
        frames = alloy_frames(1) + alloy_frames(1)
        frames[1].calc.results["energy"] += 1
        frames[0].info["weight"], frames[1].info["weight"] = low_weight, high_weight
        model = symmforce.train(frames, epochs=5, **TINY)
        return SymmForceCalculator(model).get_potential_energy(frames[0]) - frames[0].get_potential_energy()

    assert [energy(1, 0), energy(1, 1), energy(1, 9)] == pytest.approx([0, 0.5, 0.9], abs=1e-4)


def test_a_seed_fixes_the_model_and_no_global_state_changes():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first, again, other = (
        symmforce.train(alloy_frames(8), epochs=2, seed=seed, device="cpu", **TINY).mlp.first
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
    assert threads == torch.get_num_threads()


def test_the_schedule_fits_a_time_budget(monkeypatch):
    clock, seen = iter(np.arange(0, 1e4, 0.25)), []
    monkeypatch.setattr("symmforce.training.loop.monotonic", lambda: float(next(clock)))
    model = symmforce.train(alloy_frames(8), time=50, progress=seen.append, **TINY)
    assert model.metadata["training"]["seconds"] == 50
    assert seen[-1].latest.learning_rate < 0.02 * max(progress.latest.learning_rate for progress in seen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [alloy()]}, "no frame has an energy"),
        ({"data": []}, "no frames"),
        ({"epoch": 3}, "did you mean epochs"),
        ({"valid": [labelled(alloy(0, (47,)))]}, "holds Ag"),
        ({"hidden": 1024, "channels": 256, "shifts": 32, "element_rank": 8}, "past the limit"),
        ({"resume": True}, "needs the output"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        symmforce.train(**{"data": alloy_frames(3)} | arguments)
