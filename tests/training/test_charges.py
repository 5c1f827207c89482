"""Fitting charges, and every command with the result. The teacher is HF molecules with point charges."""

import warnings

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.optimize import BFGS
from ase.vibrations import Infrared
from helpers import CHARGED_SIZES, TINY, alloy, command_line, random_model
from scipy.spatial.transform import Rotation

import symmforce
from symmforce import DataWarning, InputError, SymmForceCalculator
from symmforce.model.coulomb import COULOMB

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
OPTIONS = TINY | {"charges": True, "device": "cpu", "cutoff": 3.0, "batch_size": 8, "energy_unit": "eV"}
CHARGE = 0.5  # e, on the hydrogen of a neutral frame


def pair(seed, distance=None, charge=0, labels=("energy", "forces")):
    """Two molecules that lie farther apart than the cutoff. A total charge also lengthens their bonds."""
    rng = np.random.default_rng(seed)
    halves = Rotation.random(2, rng).apply([0.5, 0, 0]) * rng.uniform(0.85, 1.05, (2, 1))
    centers = np.array([[0, 0, 0], [distance or rng.uniform(4.5, 6), 0, 0]])
    atoms = Atoms("HFHF", np.stack([centers + halves, centers - halves], 1).reshape(4, 3))
    atoms.info["charge"] = charge
    charges = np.array([CHARGE, -CHARGE] * 2) + charge / 4
    positions = torch.tensor(atoms.positions, requires_grad=True)
    bonds = (positions[::2] - positions[1::2]).norm(dim=1)
    between = torch.tensor(np.outer(charges[:2], charges[2:])) / torch.cdist(positions[:2], positions[2:])
    energy = (bonds - 0.95 - 0.05 * charge).square().sum() + COULOMB * between.sum() + 9 * charge
    results = {
        "energy": energy.item(),
        "forces": -torch.autograd.grad(energy, positions)[0].numpy(),
        "dipole": charges @ atoms.positions,
        "born_effective_charges": charges[:, None, None] * np.eye(3),
    }
    atoms.calc = SinglePointCalculator(atoms, **{name: results[name] for name in labels})
    return atoms


def pairs(count, **options):
    return [pair(seed, **options) for seed in range(count)]


def relative_error(model, frames, name):
    given = np.array([atoms.calc.results[name] for atoms in frames])
    return np.std([results[name] for results in model.predict(frames)] - given) / given.std()


@pytest.fixture(scope="module")
def model():
    return symmforce.train(pairs(80), epochs=120, **OPTIONS)


def test_energies_and_forces_alone_teach_it_the_dipoles_and_the_far_field(model):
    far = [pair(seed, 9.0, labels=("energy", "dipole")) for seed in range(100, 120)]
    assert relative_error(model, far, "dipole") < 0.15
    assert relative_error(model, far, "energy") < 0.15


def test_the_electronegative_element_is_negative_whichever_way_the_fit_began(monkeypatch):
    monkeypatch.setattr("symmforce.training.charges.START_CHARGE", -0.3)
    model = symmforce.train(pairs(40), epochs=30, **OPTIONS)
    (results,) = model.predict(pair(200))
    assert np.sign(results["charges"]).tolist() == [1, -1, 1, -1]
    assert relative_error(model, pairs(10), "forces") < 0.3


@pytest.mark.parametrize("name", ["dipole", "born_effective_charges"])
def test_a_label_of_the_charges_is_fitted_and_reported(name, tmp_path):
    frames = pairs(30, distance=200.0, labels=("energy", "forces", name))  # Forces say nothing of charges.
    for atoms in frames:
        atoms.calc.results[name] *= -1  # against the electronegativities
    ase.io.write(tmp_path / "data.xyz", [_as_fields(atoms, name) for atoms in frames])
    model = symmforce.train(tmp_path / "data.xyz", output=tmp_path / "m.safetensors", epochs=200, **OPTIONS)
    assert relative_error(model, frames, name) < 0.05
    label = name.replace("_effective", "")
    assert model.metadata["errors"]["train"][label]["rmse"] < 0.03
    assert label in (tmp_path / "m.report.html").read_text(encoding="utf-8")


def test_noisy_dipoles_do_not_raise_the_penalty(monkeypatch):
    """The weights stand still, so that both fits have the same errors in their energies and forces."""
    monkeypatch.setattr("symmforce.training.schedule.MAX_PENALTY", np.inf)

    def penalty(noise):
        frames, rng, seen = pairs(30, labels=("energy", "forces", "dipole")), np.random.default_rng(0), []
        for atoms in frames:
            atoms.calc.results["dipole"] += noise * rng.normal(size=3)
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            symmforce.train(frames, epochs=1, learning_rate=1e-8, progress=seen.append, **OPTIONS)
        return seen[-1].latest.penalty

    assert penalty(30) == pytest.approx(penalty(0), rel=0.75)


def _as_fields(atoms, name):
    """As people write them, since ASE's extxyz cannot write a calculator's Born charges."""
    copy = atoms.copy()
    results = dict(atoms.calc.results)
    if name == "dipole":
        copy.info["REF_dipole"] = results.pop(name)
    else:
        copy.arrays["BEC"] = results.pop(name).reshape(-1, 9)
    copy.calc = SinglePointCalculator(copy, **results)
    return copy


def test_dipoles_are_converted_from_debye(tmp_path):
    atoms = pair(0)
    atoms.info["dipole"] = np.array([0.0, 1.85, 0.0])
    ase.io.write(tmp_path / "data.xyz", atoms)
    (found,) = symmforce.read(tmp_path / "data.xyz", dipole_key="dipole", dipole_unit="Debye")
    np.testing.assert_allclose(found.get_dipole_moment(), [0, 1.85 * units.Debye, 0])


def test_a_dipole_is_left_out_where_the_cell_cuts_a_molecule():
    frames = pairs(6, labels=("energy", "forces", "dipole"))
    for atoms in frames:
        results = atoms.calc.results
        atoms.cell, atoms.pbc = [14, 14, 14], True
        atoms.wrap()
        atoms.calc = SinglePointCalculator(atoms, **results)
    with pytest.warns(DataWarning, match="dipole is not fitted here and in 5 more"):
        assert "dipole" not in symmforce.train(frames, epochs=1, **OPTIONS).metadata["errors"]["train"]


def test_a_cation_and_its_neutral_twin_are_told_apart_and_another_charge_warns():
    frames = [*pairs(30), *pairs(30, charge=1)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        model = symmforce.train(frames, epochs=200, **OPTIONS)
        for charge in (0, 1):
            twins = [pair(seed, charge=charge) for seed in range(100, 110)]
            assert relative_error(model, twins, "forces") < 0.15
            assert model.predict(twins)[0]["energy"] == pytest.approx(
                twins[0].calc.results["energy"], abs=0.03
            )
    with pytest.warns(DataWarning, match="has charge -1 and multiplicity 1, but the model was trained on"):
        SymmForceCalculator(model).get_forces(pair(0, charge=-1))


def test_ases_infrared_gives_the_intensity_of_the_born_charges(model, tmp_path):
    atoms = Atoms("HF", [[0, 0, 0], [0.95, 0, 0]], calculator=SymmForceCalculator(model, dtype="float64"))
    BFGS(atoms, logfile=None).run(fmax=1e-5)
    infrared = Infrared(atoms, name=tmp_path / "cache", delta=1e-4)
    infrared.run()
    infrared.read()
    born = atoms.calc.get_born_effective_charges(atoms)[0, 0, 0]
    expected = (born / units.Debye) ** 2 * (1 / atoms.get_masses()).sum()
    assert infrared.intensities[-1] == pytest.approx(expected, rel=1e-3)


def test_a_given_dielectric_constant_scales_the_born_charges_of_a_cell():
    boxed = Atoms(pair(0), cell=[12, 9, 9], pbc=True)
    plain, screened = (
        symmforce.train(pairs(8), epochs=1, dielectric_constant=value, **OPTIONS).predict(boxed)[0]
        for value in (1, 4)
    )
    np.testing.assert_allclose(
        screened["born_effective_charges"], 2 * plain["born_effective_charges"], atol=1e-6
    )


def test_a_fine_tuning_keeps_the_charges_or_adds_them(model):
    child = symmforce.train(pairs(20), init=model, epochs=1, learning_rate=1e-9, threads=1, energy_unit="eV")
    for name in ("forces", "charges"):
        np.testing.assert_allclose(*(each.predict(pair(99))[0][name] for each in (child, model)), atol=1e-4)
    local = symmforce.train(pairs(40), epochs=30, **OPTIONS | {"charges": False})
    grown = symmforce.train(
        pairs(40),
        init=local,
        charges=True,
        epochs=120,
        threads=1,
        batch_size=8,
        regularization=0,
        energy_unit="eV",
    )
    far = [pair(seed) for seed in range(100, 120)]
    assert relative_error(grown, far, "forces") < relative_error(local, far, "forces") / 2


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    def stop_halfway(progress):
        if progress.fraction > 0.5:
            raise KeyboardInterrupt

    frames = pairs(12, labels=("energy", "forces", "dipole", "born_effective_charges"))
    output = tmp_path / "model.safetensors"
    with pytest.raises(KeyboardInterrupt):
        symmforce.train(frames, output=output, epochs=6, report=False, progress=stop_halfway, **OPTIONS)
    resumed = symmforce.train(frames, output=output, resume=True, report=False, threads=1)
    unbroken = symmforce.train(frames, epochs=6, **OPTIONS)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_the_engine_gives_the_uncertainty_of_the_definition(model):
    (expected,) = model.predict(pair(3, 3.0), backend="reference")
    found = SymmForceCalculator(model).get_property("uncertainty", pair(3, 3.0))
    np.testing.assert_allclose(found, expected["uncertainty"], rtol=1e-3)


def test_a_resumed_simulation_keeps_its_field_and_its_charge(model, tmp_path):
    options = {"timestep": 0.5, "electric_field": (0, 0.3, 0), "dtype": "float64", "free_center": True}
    with pytest.warns(DataWarning, match="charge 1"):
        unbroken = symmforce.md(model, pair(0, charge=1), steps=40, **options)
        symmforce.md(model, pair(0, charge=1), tmp_path / "run.xyz", steps=20, **options)
        resumed = symmforce.md(model, pair(0, charge=1), tmp_path / "run.xyz", steps=40, resume=True)
    np.testing.assert_allclose(resumed.positions, unbroken.positions, atol=1e-6)
    np.testing.assert_allclose(resumed.get_momenta().sum(0), [0, 0.3 * 20 * units.fs, 0], atol=1e-6)


def test_every_command_takes_it_or_says_why_not(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("model.safetensors")
    ase.io.write("data.xyz", [pair(seed, labels=("energy", "forces", "dipole")) for seed in range(100, 106)])
    assert "dipole" in command_line(["test", "model.safetensors", "data.xyz"], monkeypatch, capsys).out
    for words, output in (
        ("predict model.safetensors data.xyz -o", "predicted.xyz"),
        ("md model.safetensors data.xyz --steps 20 --electric-field 0 0 -0.1 -o", "md.xyz"),
    ):
        command_line([*words.split(), output], monkeypatch, capsys)
        last = ase.io.read(output)
        dipole = last.arrays["symmforce_charges"] @ last.positions
        np.testing.assert_allclose(last.info["symmforce_dipole"], dipole, atol=1e-6)
    command_line(
        ["select", "model.safetensors", "data.xyz", "-n", "2", "-o", "picked.xyz"], monkeypatch, capsys
    )
    assert [atoms.info["charge"] for atoms in ase.io.read("picked.xyz", ":")] == [0, 0]
    lines = command_line(["export", "model.safetensors"], monkeypatch, capsys).out
    assert "kspace_style pppm" in lines and (tmp_path / "model.so").exists()


def test_options_of_charges_need_charges():
    for option in ({"dipole_key": "dipole"}, {"dielectric_constant": 2}):
        with pytest.raises(InputError, match="charges"):
            symmforce.train(pairs(4, labels=("energy", "dipole")), epochs=1, **TINY, **option)


def test_born_charges_of_bulk_matter_need_the_dielectric_constant():
    model, crystal = random_model(CHARGED_SIZES), alloy()
    model.charges.log_screening.data.zero_()
    (screened,), (true,) = model.predict(crystal), model.predict(crystal, dielectric_constant=4)
    assert screened.keys().isdisjoint({"born_effective_charges", "dipole"})
    np.testing.assert_allclose(
        true["born_effective_charges"], 2 * screened["screened_born_effective_charges"]
    )
    with pytest.raises(symmforce.InputError, match="--dielectric-constant"):
        symmforce.SymmForceCalculator(model).get_born_effective_charges(crystal)
    with pytest.raises(symmforce.InputError, match="--dielectric-constant"):
        symmforce.md(model, crystal, steps=1, electric_field=(0, 0, 0.1))
    assert "born_effective_charges" in model.predict(Atoms(crystal, pbc=False))[0]
