"""Inner steps with a twin."""

import logging
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from helpers import CHARGED_SIZES, DEEP_SIZES, ODD_SIZES, alloy, random_model

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.cpu.twin_engine import TwinEngine
from symmforce.backends.integrator import AddedForce
from symmforce.compute import Compute
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.dynamics.start import starting_atoms
from symmforce.dynamics.twin import choosing, making, stepper
from symmforce.options.dynamics import DynamicsOptions
from symmforce.training.twin_file import Twin

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
PRECISE = Compute.choose(device="cpu", dtype="float64", threads=1)


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choosing, "FIT_STEPS", 200)
    monkeypatch.setattr(making, "POOL_ATOMS", 2000)


def crystal(repeat=2):
    atoms = bulk("Cu", a=3.85, cubic=True).repeat(repeat)
    atoms.symbols[::2] = "Au"
    return atoms


def simulation(model, atoms=None, twin=None, compute=PRECISE, **options):
    options = DynamicsOptions(**{"timestep": 4, "temperature": 600} | options)
    return Simulation(model, starting_atoms(atoms or crystal(), ""), options, compute, twin=twin)


@pytest.mark.parametrize("sizes", [ODD_SIZES, DEEP_SIZES, CHARGED_SIZES], ids=["local", "deep", "charges"])
@pytest.mark.parametrize("has_spring", [False, True])
def test_the_compiled_loop_is_tuckermans_scheme(sizes, has_spring):
    model, twin = random_model(sizes), random_model(ODD_SIZES, seed=1)
    run = simulation(model, alloy(), timestep=0.05, ensemble="nve", inner_steps=1)
    motion, start = run.motion, run.motion.atoms.copy()
    atoms, velocities, masses = start.copy(), motion.velocities.copy(), motion.masses
    whole, small = (SymmForceCalculator(each, dtype="float64") for each in (model, twin))

    def spring(atoms):
        pull = has_spring * 30 * (start.positions - atoms.positions)
        return pull - pull.mean(0)

    def add(step, atoms, outputs):
        outputs.forces[:] += spring(atoms)

    step = motion.timestep
    for _ in range(4):
        velocities += 3 * step / 2 * (whole.get_forces(atoms) - small.get_forces(atoms)) / masses
        for _ in range(3):
            velocities += step / 2 * (small.get_forces(atoms) + spring(atoms)) / masses
            atoms.positions += step * velocities
            velocities += step / 2 * (small.get_forces(atoms) + spring(atoms)) / masses
        velocities += 3 * step / 2 * (whole.get_forces(atoms) - small.get_forces(atoms)) / masses
    if has_spring:
        run.add_forces(AddedForce(add))
    engine = TwinEngine(twin, run.engine, 3, PRECISE)
    for steps in (3, 9):
        engine.advance(motion, steps)
    np.testing.assert_allclose(motion.atoms.positions, atoms.positions, atol=1e-9)
    np.testing.assert_allclose(motion.velocities, velocities, atol=1e-7)
    np.testing.assert_allclose(motion.outputs.forces, whole.get_forces(atoms), atol=1e-6)


def test_a_model_that_is_its_own_twin_takes_the_plain_steps_under_a_barostat(trained):
    plain, inner = (simulation(trained, pressure=2, cell="full", inner_steps=1) for _ in range(2))
    plain.engine.advance(plain.motion, 200)
    TwinEngine(trained, inner.engine, 4, PRECISE).advance(inner.motion, 200)
    np.testing.assert_allclose(inner.motion.atoms.cell, plain.motion.atoms.cell, atol=1e-7)
    np.testing.assert_allclose(inner.motion.velocities, plain.motion.velocities, atol=1e-7)


def test_the_barostat_feels_the_models_stress_and_not_the_twins(trained):
    plain, inner = (simulation(trained, pressure=5, steps=600, inner_steps=count) for count in (1, 3))
    volumes = []
    for run in plain, inner:
        run.run([Observer.every(6, lambda _, thermo: volumes.append(thermo.volume_A3))])
    of_plain, of_inner = np.reshape(volumes, (2, -1))[:, 30:].mean(1)
    assert inner.twin and of_inner == pytest.approx(of_plain, rel=0.003)
    assert of_plain < 0.99 * crystal().get_volume()


def test_what_is_written_between_outer_steps_is_the_models_and_keeps_the_energy(trained):
    options = {"timestep": 4, "temperature": 1000, "ensemble": "nve", "steps": 500, "interval": 10}
    symmforce.md(trained, crystal(), "run.xyz", inner_steps=3, **options)
    frames, calculator = ase.io.read("run.xyz", ":"), SymmForceCalculator(trained)
    assert [frame.info["step"] for frame in frames] == list(range(0, 501, 10))
    for frame in frames[-3:]:
        np.testing.assert_allclose(frame.get_forces(), calculator.get_forces(frame.copy()), atol=1e-4)
    energies = np.array([frame.get_total_energy() for frame in frames]) / len(crystal())
    assert np.ptp(energies) < 0.01 * 1.5 * units.kB * 1000
    steps = np.load("run.stresses.npy")["step"]
    assert set(np.diff(steps)) == {steps[0]} and steps[0] % 3 == 0


def test_a_run_goes_on_with_its_twin_and_threads_change_no_bit(trained):
    options = {"timestep": 4, "temperature": 600, "inner_steps": 4, "interval": 20}
    whole = [symmforce.md(trained, crystal(3), steps=80, threads=threads, **options) for threads in (1, 2)]
    np.testing.assert_array_equal(whole[0].positions, whole[1].positions)
    symmforce.md(trained, crystal(3), "run.xyz", steps=40, **options)
    written = Path("run.twin.safetensors").stat().st_mtime_ns
    resumed = symmforce.md(trained, crystal(3), "run.xyz", steps=80, resume=True)
    assert Path("run.twin.safetensors").stat().st_mtime_ns == written
    np.testing.assert_allclose(resumed.positions, whole[0].positions, atol=2e-5)
    symmforce.md(trained, crystal(3), "run.xyz", steps=1, temperature=600, overwrite=True)
    assert not Path("run.twin.safetensors").exists()


def test_only_a_long_run_makes_a_twin(trained):
    slow = random_model(DEEP_SIZES)
    assert not simulation(trained, steps=3000).twin
    assert not simulation(trained, steps=10**7, inner_steps=1).twin
    assert not simulation(slow, steps=10**7, log_interval=1).twin
    assert not simulation(trained, steps=10**7, compute=replace(PRECISE, neighbor_list="ase")).twin
    assert simulation(trained, steps=10**7).twin.trial.inner_steps > 2


def test_a_twin_that_is_wrong_is_replaced(trained, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(stepper, "REVIEW", 20)
    monkeypatch.setattr(choosing.Chooser, "price", 10)
    cold = simulation(trained, temperature=20, inner_steps=3).twin
    run = simulation(trained, twin=cold, temperature=1000, inner_steps=3, steps=400)
    assert run.twin is cold
    run.run([])
    assert "no longer follows" in caplog.text and run.twin.trial.missed > 3 * cold.trial.missed


@pytest.mark.parametrize("declared", [0.02, 1.0])
def test_a_twin_stays_where_the_models_forces_hardly_count(trained, monkeypatch, declared):
    monkeypatch.setattr(stepper, "REVIEW", 20)
    cold = simulation(trained, temperature=100, inner_steps=3).twin
    cold = cold.with_missed(cold.trial.missed / 3)
    run = simulation(trained, twin=cold, temperature=300, inner_steps=3, steps=400)
    sites = run.motion.atoms.positions.copy()

    def onto_springs(step, atoms, outputs):
        outputs.forces[:] = 0.02 * outputs.forces - 3.0 * (atoms.positions - sites)

    run.add_forces(AddedForce(onto_springs, model_share=lambda _: declared))
    run.run([])
    assert (run.twin is cold) == (declared < 1)


def test_steps_that_blow_up_with_a_twin_are_undone_and_taken_plainly(trained):
    sound = simulation(trained, inner_steps=2).twin
    wild = random_model(ODD_SIZES)
    wild.mlp.scale *= 1e5
    plain = simulation(trained, steps=30, inner_steps=1)
    run = simulation(trained, twin=Twin(wild, sound.trial), steps=30)
    for each in plain, run:
        each.run([])
    np.testing.assert_allclose(run.motion.atoms.positions, plain.motion.atoms.positions, atol=1e-9)


def test_inner_steps_that_drift_in_nve_are_given_up(trained):
    sound = simulation(trained, inner_steps=2).twin
    resonant = Twin(sound.model, replace(sound.trial, inner_steps=14, missed=np.inf))
    run = simulation(trained, twin=resonant, temperature=1200, ensemble="nve", steps=6000)
    run.run([])
    assert not run.twin or run.twin.trial.inner_steps < 14


def test_a_large_structure_is_fitted_by_pieces_whose_counted_forces_are_whole(trained, monkeypatch):
    monkeypatch.setattr(making, "MOST_ATOMS", 400)
    monkeypatch.setattr(making, "SETTLING_STEPS", 20)
    run = simulation(trained, crystal((4, 4, 12)), inner_steps=1)
    pair = making.hot_pairs(run.engine, run.motion, trained.cutoff, 20)[0][0]
    counted = pair.weights.any(1)
    assert len(counted) == 400 and 0 < counted.sum() < 200
    forces = CpuEngine(trained, PRECISE)(pair.after.atoms).forces
    np.testing.assert_allclose(forces[counted], pair.after.forces[counted], atol=1e-8)


def test_samples_between_outer_steps_are_refused(trained):
    with pytest.raises(InputError, match="multiple of inner_steps"):
        symmforce.md(trained, crystal(), "run.xyz", temperature=600, inner_steps=4, sample_interval=6)
