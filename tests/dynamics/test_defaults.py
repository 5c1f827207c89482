"""What `md` does when no flag says: its timestep, its thermostat, its samples and its guard."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc110
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin
from ase.md.verlet import VelocityVerlet
from ase.vibrations import VibrationsData
from helpers import CHARGED_SIZES, alloy, command_line, labelled, random_model

import symmforce
from symmforce import InputError, SymmForceCalculator, UncertaintyError, UncertaintyWarning
from symmforce.dynamics.defaults import vibrations_of
from symmforce.inference.guard import Guard
from symmforce.model.outputs import Outputs
from symmforce.options.dynamics import GuardOptions


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log(name="run.energies.csv"):
    return np.genfromtxt(name, delimiter=",", names=True)


def test_the_vibrations_are_those_of_the_hessian(trained):
    atoms, calculator = alloy(repeat=(2, 2, 2), rattle=0.03), SymmForceCalculator(trained)
    frequencies = VibrationsData.from_2d(atoms, calculator.get_hessian(atoms)).get_energies().real
    frequencies *= units._e / units._hbar * 1e-15
    found = vibrations_of(calculator.engine, atoms)
    assert found.highest == pytest.approx(frequencies.max(), rel=0.03)
    assert found.rms == pytest.approx(np.sqrt(np.mean(frequencies**2)), rel=0.05)


def test_light_atoms_get_a_step_that_keeps_the_temperature_and_it_is_printed(trained, caplog):
    atoms = alloy(repeat=(2, 2, 2), rattle=0.03)
    atoms.set_masses([0.25] * len(atoms))
    with caplog.at_level(logging.INFO, "symmforce"):
        last = symmforce.md(
            trained, atoms, "run.xyz", steps=8000, temperature=300, log_interval=4, friction=0.3
        )
    assert f"in steps of {last.info['md_timestep']:g} fs" in caplog.text and last.info["md_timestep"] < 0.5
    assert log()["temperature_K"][100:].mean() == pytest.approx(300, rel=0.025)  # At 1 fs it is 270.
    assert symmforce.md(trained, alloy(), steps=0, temperature=300).info["md_timestep"] == 4


def test_bulk_matter_keeps_its_dynamics_and_few_atoms_share_their_energy(trained):
    assert (
        symmforce.md(trained, alloy(repeat=(2, 2, 2)), steps=0, temperature=300).info["md_ensemble"] == "csvr"
    )
    # Rescaling alone would keep a motion along x for ever.
    start = Atoms("Cu4", alloy(repeat=(1, 1, 1), rattle=0).positions, cell=[3.85] * 3, pbc=True)
    start.set_velocities([[0.01, 0, 0], [-0.01, 0, 0]] * 2)
    symmforce.md(trained, start, "run.xyz", steps=20_000, temperature=30, interval=10**6)
    velocities = np.load("run.velocities.npy")["Cu"].astype(float) / (1000 * units.fs)
    kelvins = start.get_masses()[0] * np.square(velocities[100:]).sum(1).mean(0) / (3 * units.kB)
    assert kelvins == pytest.approx([30] * 3, rel=0.3)


@pytest.mark.parametrize("engine", [{}, {"neighbor_list": "ase"}], ids=["fused", "plain"])
@pytest.mark.parametrize("has_charges", [False, True])
def test_the_samples_are_the_logs_and_go_on_with_the_run(trained, engine, has_charges):
    model = random_model(CHARGED_SIZES) if has_charges else trained
    options = {
        "temperature": 300,
        "interval": 6,
        "sample_interval": 3,
        "timestep": 0.5,
        "dtype": "float64",
    } | engine
    symmforce.md(model, alloy(), "run.xyz", steps=12, **options)
    symmforce.md(model, alloy(), "run.xyz", steps=24, resume=True, **engine)
    stresses, velocities, last = (
        np.load("run.stresses.npy"),
        np.load("run.velocities.npy"),
        ase.io.read("run.xyz"),
    )
    assert stresses["step"].tolist() == velocities["step"].tolist() == list(range(3, 25, 3))
    np.testing.assert_allclose(stresses["stress_GPa"][1::2], np.array(log().tolist())[1:, -6:], rtol=1e-4)
    expected = last.get_velocities()[last.numbers == 79] * 1000 * units.fs
    np.testing.assert_allclose(velocities["Au"][-1], expected, rtol=2e-3)


def test_two_trajectories_of_one_stem_keep_their_own_logs_and_a_new_state_is_not_averaged_with_the_old(
    trained,
):
    start = alloy(repeat=(2, 2, 2), rattle=0.03)
    for name, kelvin in (("s.xyz", 200), ("s.extxyz", 600)):
        symmforce.md(trained, start, name, steps=1500, temperature=kelvin, log_interval=5, overwrite=True)
    for name, kelvin in (("s.xyz", 200), ("s.extxyz", 600)):
        assert symmforce.analyze(name)["temperature"]["value"] == pytest.approx(kelvin, rel=0.07)
    symmforce.md(trained, start, "s.xyz", steps=2500, temperature=500, resume=True)
    assert symmforce.analyze("s.xyz")["temperature"]["value"] == pytest.approx(500, rel=0.07)
    Path("s.energies.csv").replace("s.extxyz.energies.csv")
    found = symmforce.analyze("s.extxyz")
    assert (
        found["temperature"]["value"] == pytest.approx(600, rel=0.15) and "another run" in found["notes"][0]
    )


def slab():
    """The model has seen no surface."""
    return fcc110("Cu", (2, 3, 4), a=3.7, vacuum=6)


def test_a_run_outside_the_data_stops_and_gives_no_figure(trained):
    with pytest.raises(UncertaintyError, match=r"outside the model's data .*`symmforce select`.* run\.xyz"):
        symmforce.md(trained, slab(), "run.xyz", steps=2000, temperature=300)
    assert ase.io.read("run.xyz").info["step"] == log()["step"][-1] < 600
    with pytest.raises(InputError, match="left its model's data"):
        symmforce.analyze("run.xyz")
    with pytest.warns(UncertaintyWarning):
        assert symmforce.md(trained, slab(), steps=700, temperature=300, on_uncertain="warn")


@pytest.mark.parametrize(("case", "is_stopped"), [("vacancy", False), ("expanded", False), ("hot", True)])
def test_the_guard_stops_a_run_if_the_teacher_finds_its_forces_wrong(warm_copper, case, is_stopped):
    start = bulk("Cu", a=3.62 * (1.025 if case == "expanded" else 1), cubic=True).repeat(3)[
        case == "vacancy" :
    ]
    options = {"temperature": 3200 if case == "hot" else 500, "steps": 1500, "timestep": 4, "interval": 250}
    with warnings.catch_warnings(action="ignore"):
        symmforce.md(warm_copper, start, "run.xyz", on_uncertain="warn", **options)
    frames = ase.io.read("run.xyz", "3:")
    true = np.array([labelled(atoms).get_forces() for atoms in frames])
    error = np.std([atoms.get_forces() for atoms in frames] - true) / true.std()
    assert (error > 0.08) if is_stopped else (error < 0.05)
    assert ("outside_data_after_fs" in frames[-1].info) == is_stopped


@pytest.fixture(scope="module")
def warm_copper():
    atoms, frames = bulk("Cu", a=3.62, cubic=True).repeat(2), []
    atoms.calc = EMT()
    dynamics = Langevin(
        atoms, 5 * units.fs, temperature_K=500, friction=0.2, rng=np.random.default_rng(0), fixcm=False
    )
    for _ in range(42):
        dynamics.run(12)
        frames.append(labelled(atoms))
    return symmforce.train(frames[2:], epochs=100, preset="fast", threads=1)


def test_one_dip_does_not_save_an_atom_that_stays_outside(trained):
    guard, atoms = Guard(trained, GuardOptions()), alloy(repeat=(5, 5, 5))
    calm = Outputs(np.zeros(500), np.zeros((500, 3)), np.zeros((500, 6)), np.zeros(500))
    outside = replace(calm, uncertainty=1.1 * guard.alarms[-1].limit * np.eye(500)[0])
    assert any(guard.follow(atoms, outside if check % 10 else calm) for check in range(80))
    assert not any(guard.follow(atoms, calm if check % 2 else outside) for check in range(400))


def test_the_calculator_stops_lost_dynamics_and_leaves_sound_runs_and_collisions_alone(trained):
    def run(atoms, steps, timestep):
        atoms.calc = SymmForceCalculator(trained)
        VelocityVerlet(atoms, timestep * units.fs).run(steps)

    lost, sound, struck = slab(), alloy(rattle=0.05), alloy(repeat=(2, 2, 2), rattle=0.01)
    for atoms in (lost, sound):
        atoms.set_momenta(np.random.default_rng(0).normal(0, 1.3, (len(atoms), 3)))
    struck.set_momenta(np.eye(len(struck), 3) * [120, 0, 0])
    with pytest.warns(UncertaintyWarning), pytest.raises(UncertaintyError):
        run(lost, 700, 2)
    with warnings.catch_warnings(action="error"):
        run(sound, 700, 4)
        run(struck, 700, 0.1)


@pytest.mark.filterwarnings("ignore:.*Skipping unhashable information")
def test_a_minimum_outside_the_data_has_not_converged(trained, monkeypatch, capsys):
    with pytest.warns(UncertaintyWarning, match="1 of 2 frames end outside"):
        inside, outside = symmforce.relax(trained, [alloy(), slab()])
    assert (inside.info["converged"], outside.info["converged"], outside.info["outside_data"]) == (
        True,
        False,
        True,
    )
    trained.save("model.safetensors")
    ase.io.write("slab.xyz", slab())
    command_line(["relax", "model.safetensors", "slab.xyz", "-o", "out.xyz"], monkeypatch, capsys, status=1)


def test_a_relaxation_that_is_stopped_keeps_its_finished_frames(trained):
    def stop(fraction):
        if fraction >= 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        symmforce.relax(trained, [alloy(seed) for seed in range(6)], "out.xyz", progress=stop)
    assert (
        sorted(atoms.info["converged"] for atoms in ase.io.read("out.xyz", ":")) == [False] * 3 + [True] * 3
    )
