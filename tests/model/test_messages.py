"""What messages add, and that the other features work with them."""

from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from helpers import DEEP_SIZES, TINY, alloy, alloy_frames, command_line, random_model

import symmforce
from symmforce import SymmForceCalculator
from symmforce.backends.select import get_backend
from symmforce.compute import Compute
from symmforce.data.batch import Batch, Neighborhoods
from symmforce.model.stage import run

OPTIONS = TINY | {"messages": 1, "device": "cpu"}


def lone_copper():
    atoms = Atoms("Cu")
    atoms.calc = SinglePointCalculator(atoms, energy=3.51)
    return atoms


@pytest.fixture(scope="module")
def model():
    return symmforce.train([*alloy_frames(40), lone_copper()], epochs=30, **OPTIONS)


@pytest.mark.parametrize("rounds", [0, 1, 2])
def test_each_round_reaches_one_cutoff_further(rounds):
    sizes = replace(DEEP_SIZES, messages=rounds, l_message=2 * bool(rounds))
    calculator = SymmForceCalculator(random_model(sizes), dtype="float64", backend="reference")
    chain = Atoms("Cu5", [[3.0 * k, 0.2 * k * k, 0] for k in range(5)])
    first = calculator.get_potential_energies(chain)[0]
    felt = []
    for atom in range(1, 5):
        moved = chain.copy()
        moved.positions[atom, 0] += 0.2
        felt.append(abs(calculator.get_potential_energies(moved)[0] - first) > 1e-13)
    assert felt == [atom <= rounds + 1 for atom in range(1, 5)]


def test_a_message_stays_bounded_however_large_its_weights():
    model = random_model(DEEP_SIZES)
    batch = model.batch([alloy()])
    sites = run([model.local_stage(get_backend("reference", batch.vectors.device).density)], batch)
    densities = []
    for _ in range(2):
        with torch.no_grad():
            model.rounds[0].send *= 1e8
        densities.append(model.message_stages()[0].receive(batch, sites)[0])
    assert densities[0].abs().max() > 0.1
    torch.testing.assert_close(densities[0], densities[1], rtol=1e-3, atol=1e-3)


def test_the_surroundings_of_some_atoms_give_those_atoms_their_energies():
    model, atoms = random_model(DEEP_SIZES), alloy(repeat=(1, 1, 12))
    compute = Compute.choose(device="cpu", dtype="float64")
    kept = np.isin(np.arange(len(atoms)), [3, 5])
    whole = Neighborhoods.around(atoms, model.numbers, model.cutoff, compute, "test")
    part, mask = whole.surroundings(kept, hops=2)
    assert len(mask) < len(atoms)
    found = model.site_energies(Batch.join([part], compute.device), "reference")[mask]
    torch.testing.assert_close(found, model.site_energies(model.batch([atoms]), "reference")[kept])


def test_it_learns_and_keeps_the_energy_of_an_isolated_atom(model):
    frames = alloy_frames(5, first=500)
    errors = [
        result["forces"] - atoms.get_forces()
        for result, atoms in zip(model.predict(frames), frames, strict=True)
    ]
    assert np.std(errors) < 0.1 * np.std([atoms.get_forces() for atoms in frames])
    assert SymmForceCalculator(model).get_potential_energy(Atoms("Cu")) == pytest.approx(3.51, abs=1e-5)


def test_close_atoms_repel(model):
    dimers = [Atoms("CuAu", [[0, 0, 0], [r, 0, 0]]) for r in np.linspace(0.3, 2.1, 40)]
    assert all(result["forces"][1, 0] > 0 for result in model.predict(dimers))


def test_the_engine_gives_the_uncertainty_of_the_definition(model):
    atoms = alloy(7, repeat=(2, 2, 2))
    (expected,) = model.predict(atoms, backend="reference")
    found = SymmForceCalculator(model).get_property("uncertainty", atoms)
    np.testing.assert_allclose(found, expected["uncertainty"], rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*opposite sign")  # The new element is not fitted at all.
def test_a_fine_tuning_with_a_new_element_starts_from_the_parents_forces(model):
    frames = alloy_frames(40, 50, numbers=(13, 29), rattle=0.01)
    child = symmforce.train(frames, init=model, epochs=1, learning_rate=1e-9, threads=1)
    (expected,), (found,) = (some.predict(alloy(3, rattle=0.03)) for some in (model, child))
    np.testing.assert_allclose(found["forces"], expected["forces"], atol=1e-4)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    def stop_halfway(progress):
        if progress.fraction > 0.5:
            raise KeyboardInterrupt

    frames, output = alloy_frames(12), tmp_path / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(frames, output=output, epochs=6, report=False, progress=stop_halfway, **OPTIONS)
    resumed = symmforce.train(frames, output=output, resume=True, report=False, **OPTIONS)
    unbroken = symmforce.train(frames, epochs=6, **OPTIONS)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_every_command_takes_it(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("model.safetensors")
    ase.io.write("data.xyz", alloy_frames(6, first=100))
    ase.io.write("start.xyz", alloy(repeat=(2, 2, 2)))
    assert "messages" in command_line(["inspect", "model.safetensors"], monkeypatch, capsys).out
    for words, output in (
        ("test model.safetensors data.xyz --report", "report.html"),
        ("predict model.safetensors data.xyz -o", "predicted.xyz"),
        ("select model.safetensors data.xyz -n 2 -o", "picked.xyz"),
        ("md model.safetensors start.xyz --steps 20 --temperature 300 -o", "md.xyz"),
        ("export model.safetensors -o", "model.lammps"),
    ):
        command_line([*words.split(), output], monkeypatch, capsys)
        assert (tmp_path / output).stat().st_size > 0
