"""The thermostats, the barostat and the logs of `md`."""

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.constraints import FixAtoms
from helpers import CHARGED_SIZES, alloy, random_model

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.model.architecture import Architecture
from symmforce.potential import Potential

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
IDEAL_GAS = Potential(Architecture(0.5, 1, 1, 0, 1, 0, 0, 1, 1, zbl=False), (29, 79))


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def md(start=None, output="run.xyz", model=trained, **options):
        return symmforce.md(model, start or alloy(), output, **{"timestep": 4, "dtype": "float64"} | options)

    return md


def log(name="energies"):
    return np.genfromtxt(f"run.{name}.csv", delimiter=",", names=True)


@pytest.mark.parametrize("ensemble", ["langevin", "csvr", "mixed"])
def test_the_centre_of_mass_stays_at_rest_unless_asked(run, ensemble):
    start = alloy()
    start.set_velocities(np.random.default_rng(0).normal(0.02, 0.02, (8, 3)))
    for free, lowest, highest in ((None, 0, 1e-9), (True, 0.05, np.inf)):
        last = run(start, None, steps=300, temperature=600, ensemble=ensemble, free_center=free)
        assert lowest <= np.linalg.norm(last.get_center_of_mass() - start.get_center_of_mass()) < highest


@pytest.mark.parametrize(("fixed", "freedom"), [([], 9), ([0, 1], 6)])
def test_rescaling_gives_the_canonical_kinetic_energy_and_turns_no_velocity(run, fixed, freedom):
    gas = alloy(repeat=(1, 1, 1))
    gas.set_constraint(FixAtoms(fixed))
    options = {"model": IDEAL_GAS, "temperature": 500, "ensemble": "csvr", "friction": 0.1}
    first = run(gas, None, steps=0, **options).get_velocities().ravel()
    last = run(gas, steps=20_000, interval=10**6, log_interval=4, **options).get_velocities().ravel()
    assert first @ last == pytest.approx(np.linalg.norm(first) * np.linalg.norm(last))
    kinetic = log()["kinetic_eV"] / (units.kB * 500)
    assert (kinetic.mean(), kinetic.var()) == pytest.approx((freedom / 2, freedom / 2), rel=0.1)
    assert log()["temperature_K"].mean() == pytest.approx(500, rel=0.035)


@pytest.mark.parametrize(("ensemble", "free_center", "mean"), [("langevin", True, 5), ("csvr", False, 4)])
@pytest.mark.long
def test_an_ideal_gas_has_the_gamma_distribution_of_volumes(run, ensemble, free_center, mean):
    """Four atoms have ⟨V⟩ = 5 kT/P, or 4 with their centre at rest. The error of the mean is 0.03."""
    gas, pressure = Atoms(alloy()[:4], cell=[30, 30, 30]), 0.01
    # At this temperature, both parts of the cell's stiffness count.
    options = {
        "temperature": 3000,
        "timestep": 5,
        "pressure": pressure,
        "barostat_time": 0.05,
        "friction": 0.05,
    }
    options |= {"ensemble": ensemble, "free_center": free_center, "sample_interval": 0}
    run(gas, model=IDEAL_GAS, steps=1_000_000, interval=10**6, log_interval=100, **options)
    volumes = log()["volume_A3"] * pressure * units.GPa / (units.kB * 3000)
    assert volumes.mean() == pytest.approx(mean, abs=0.11)
    assert volumes.var() == pytest.approx(mean, rel=0.15)


@pytest.mark.parametrize("start_over_true", [0.2, 5])
def test_the_default_barostat_finds_the_density_of_a_gas_at_one_bar(run, start_over_true):
    """The run lasts 1 ns, and the error of the mean is 4%."""
    gas, pressure = alloy(repeat=(2, 2, 2)), 1e-4
    volume = len(gas) * units.kB * 300 / (pressure * units.GPa)
    gas.set_cell(np.cbrt(start_over_true * volume) * np.eye(3), scale_atoms=True)
    options = {"temperature": 300, "pressure": pressure, "timestep": 10, "sample_interval": 0}
    run(gas, model=IDEAL_GAS, steps=100_000, interval=10**5, log_interval=100, **options)
    assert log()["volume_A3"][200:].mean() == pytest.approx(volume, rel=0.16)


@pytest.mark.parametrize("cell", ["isotropic", "axes", "full"])
def test_the_barostat_changes_what_it_may_until_that_stress_is_gone(run, cell):
    start = bulk("Cu", a=3.75).repeat(3)
    start.numbers[::2] = 79
    last = run(
        start,
        steps=8000,
        interval=4000,
        log_interval=10,
        temperature=30,
        pressure=1.5,
        barostat_time=100,
        cell=cell,
    )
    rows = log()[100:]
    assert rows["pressure_GPa"].mean() == pytest.approx(1.5, abs=0.1)
    assert log()["density_g_cm3"][-1] == pytest.approx(
        1.66053907 * last.get_masses().sum() / last.get_volume()
    )
    assert np.allclose(last.cell.angles(), 60) == (cell != "full")
    assert np.allclose(last.cell.lengths(), last.cell.lengths()[0]) == (cell == "isotropic")
    if cell == "full":
        stress = [rows[f"stress_{axes}_GPa"].mean() for axes in ("xx", "yy", "zz", "yz", "xz", "xy")]
        np.testing.assert_allclose(stress, [-1.5] * 3 + [0] * 3, atol=0.15)


def test_a_slabs_barostat_leaves_its_vacuum_alone(run):
    slab = fcc111("Cu", (2, 2, 3), a=3.8, vacuum=6)
    last = run(slab, steps=200, temperature=300, pressure=0, cell="full")
    np.testing.assert_allclose(last.cell[2], slab.cell[2], atol=1e-12)
    assert abs(last.cell.lengths()[0] - slab.cell.lengths()[0]) > 0.01


def test_the_logged_stress_is_ases_with_the_kinetic_part(run, trained):
    last = run(steps=10, temperature=900)
    last.calc = SymmForceCalculator(trained, dtype="float64")
    np.testing.assert_allclose(list(log()[-1])[-6:], last.get_stress(include_ideal_gas=True) / units.GPa)


def test_a_ramp_is_linear(run):
    gas = alloy(repeat=(5, 5, 5))
    run(gas, model=IDEAL_GAS, steps=400, temperature=1000, final_temperature=200, friction=0.2, timestep=2)
    np.testing.assert_allclose(log()["temperature_K"], [1000, 800, 600, 400, 200], rtol=0.15)


def test_a_resumed_run_carries_every_option(run):
    options = {"steps": 60, "interval": 20, "log_interval": 5, "heat_interval": 4, "repeat": (2, 1, 1)}
    options |= {
        "temperature": 300,
        "final_temperature": 900,
        "ensemble": "csvr",
        "pressure": 2,
        "cell": "full",
    }
    whole = run(**options)
    logs = log(), log("heat")

    def stop(now):
        if now.latest.step > 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(progress=stop, overwrite=True, **options)
    with pytest.raises(InputError, match="another repeat"):
        run(resume=True, repeat=2)
    resumed = run(resume=True)
    np.testing.assert_allclose(resumed.positions, whole.positions, atol=1e-6)
    np.testing.assert_allclose(resumed.cell, whole.cell, atol=1e-6)
    for found, expected in zip((log(), log("heat")), logs, strict=True):
        np.testing.assert_allclose(found.tolist(), expected.tolist(), rtol=1e-4, atol=1e-5)
    for steps in (80, 100):
        run(resume=True, steps=steps)
        assert ase.io.read("run.xyz").info["md_present_temperature"] == pytest.approx(900)


def test_threads_and_intervals_do_not_change_a_run_at_constant_pressure(run):
    same = {
        "steps": 60,
        "temperature": 2000,
        "pressure": 5,
        "cell": "full",
        "output": None,
        "dtype": "float32",
    }
    one = run(alloy(repeat=(3, 3, 4)), threads=1, **same)
    two = run(alloy(repeat=(3, 3, 4)), threads=3, log_interval=7, **same)
    np.testing.assert_array_equal(one.positions, two.positions)


def test_a_supercell_has_the_charge_of_its_copies_and_velocities_of_its_own(run):
    start = alloy()
    start.info = {"Charge": -1, "multiplicity": 2}
    start.set_velocities(np.ones((8, 3)) / 100)
    last = run(start, model=IDEAL_GAS, steps=0, repeat=(1, 3, 1), temperature=300, ensemble="csvr")
    assert (len(last), last.info["Charge"], last.info["multiplicity"]) == (24, -3, 4)
    assert not np.allclose(*last.get_velocities()[[0, 8]])


def test_options_that_contradict_each_other_are_refused(run):
    fixed, molecule = Atoms(alloy(), constraint=FixAtoms([0])), Atoms(alloy(), pbc=False)
    for message, options in {
        "pressure needs a thermostat": {"pressure": 0},
        "final_temperature needs a thermostat": {"temperature": 1, "final_temperature": 9, "ensemble": "nve"},
        "needs a pressure": {"temperature": 1, "cell": "full"},
        "has fixed atoms": {"start": fixed, "temperature": 1, "pressure": 0},
        "needs a periodic cell": {"start": molecule, "temperature": 1, "pressure": 0},
        "that are periodic": {"start": molecule, "repeat": 2},
        "past the limit": {"repeat": 1000},
        "three whole numbers": {"repeat": (2, 2)},
        "needs a model with charges": {"dipole_interval": 1},
        "periodic throughout": {"model": random_model(CHARGED_SIZES), "start": molecule, "heat_interval": 1},
    }.items():
        with pytest.raises(InputError, match=message):
            run(**options)


def test_the_logged_current_is_the_dipoles_rate_and_no_log_outlives_its_run(run, tmp_path):
    cluster, model = Atoms(alloy(), pbc=False), random_model(CHARGED_SIZES)
    run(cluster, model=model, steps=2, timestep=0.01, temperature=300, ensemble="nve", dipole_interval=1)
    rows = np.array(log("dipole").tolist())
    np.testing.assert_allclose(rows[1, 5:], (rows[2, 2:5] - rows[0, 2:5]) / 0.02, rtol=1e-4)
    run(steps=1, overwrite=True)
    assert not (tmp_path / "run.dipole.csv").exists()
