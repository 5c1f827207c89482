"""Runs at several temperatures, and the figures of order, heat and conduction."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from helpers import alloy, command_line, labelled

import symmforce
from symmforce import DataWarning, InputError, UncertaintyWarning
from symmforce.cli.flags import temperatures_in
from symmforce.results import Prediction
from symmforce.workflows.analyze.arrhenius import fit_line

IONS, SIDE = 40, 20.0


def write_walk(path, temperature, diffusion, together=1, seed=0, frames=1500):
    """Lithium ions walk through fixed sulphur, in groups of `together` that make the same moves."""
    rng = np.random.default_rng(seed)
    start = Atoms(f"Li{IONS}S64", cell=[SIDE] * 3, pbc=True)
    start.positions = np.vstack(
        [rng.uniform(0, SIDE, (IONS, 3)), np.indices((4, 4, 4)).reshape(3, -1).T * SIDE / 4]
    )
    moves = rng.normal(0, np.sqrt(2 * diffusion * 0.25), (frames, IONS // together, 3)).repeat(together, 1)
    written = []
    for index, move in enumerate(moves.cumsum(0)):
        written.append(start.copy())
        written[-1].positions[:IONS] += move
        written[-1].info = {"time_fs": 250.0 * index}
    ase.io.write(path, written)
    return path


def test_walkers_give_their_activation_energy_conductivity_and_haven_ratio(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def diffusion_at(temperature):
        return 30 * np.exp(-0.2 / (units.kB * temperature))

    for temperature in (600, 1000):
        write_walk(f"run-{temperature}.xyz", temperature, diffusion_at(temperature), 2, temperature, 600)
    words = ["analyze", "run-1000.xyz", "run-600.xyz", "--json"]
    assert "give --temperature" in command_line(words, monkeypatch, capsys, 2).err
    found = json.loads(command_line([*words, "--temperature", "1000,600"], monkeypatch, capsys).out)
    assert found["temperatures"] == [600, 1000] and list(found["activation_energy"]) == ["Li"]
    energy = found["activation_energy"]["Li"]
    assert abs(energy["value"] - 0.2) < 3 * energy["error"] < 0.02
    low, high = found["diffusion_at_300K"]["Li"]["interval"]
    assert low / 1.1 < diffusion_at(300) < 1.1 * high < 2 * low
    hot = found["runs"][1]["ionic_conductivity"]
    siemens_per_metre = IONS * units._e**2 * diffusion_at(1000) * 1e-8 / (SIDE**3 * 1e-30 * units._k * 1000)
    assert hot["nernst_einstein"]["value"] == pytest.approx(10 * siemens_per_metre, rel=0.06)
    assert hot["collective"]["value"] == pytest.approx(
        hot["nernst_einstein"]["value"] / hot["haven_ratio"]["value"]
    )
    ratio = found["ionic_conductivity"]["haven_ratio"]
    assert abs(ratio["value"] - 0.5) < 3 * ratio["error"] < 0.2
    assert "Arrhenius plot" in (tmp_path / "run.arrhenius.html").read_text(encoding="utf-8")
    doubled = symmforce.analyze("run-1000.xyz", temperature=1000, ions={"Li": 2})["ionic_conductivity"]
    assert doubled["nernst_einstein"]["value"] == pytest.approx(4 * hot["nernst_einstein"]["value"])


@pytest.mark.parametrize("bend", [0, 0.5])
def test_a_plot_that_bends_is_told_from_a_straight_one(bend):
    temperatures = np.array([500, 700, 1000])
    values = np.exp(-0.3 / (units.kB * temperatures) + [0.02, bend - 0.03, 0.01])
    line = fit_line(temperatures, [Prediction(value, 0.04 * value) for value in values])
    assert line.bends is bool(bend) and (line.extrapolation.note is None) == (not bend)
    assert line.activation_energy.value == pytest.approx(0.3, abs=0.01)


def test_an_ordered_alloy_has_the_order_of_its_lattice(tmp_path):
    crystal = bulk("Cu", a=3.75, cubic=True)
    crystal.symbols[0] = "Au"
    frames = [crystal.repeat(4) for _ in range(8)]
    for index, atoms in enumerate(frames):
        atoms.rattle(0.1, seed=index)
    ase.io.write(tmp_path / "run.xyz", frames)
    shells = symmforce.analyze(tmp_path / "run.xyz", frame_time=100)["short_range_order"]["Cu-Au"]
    assert [shell["value"] for shell in shells] == pytest.approx([-1 / 3, 1, -1 / 3], abs=0.03)


def test_a_cold_crystal_has_the_heat_capacity_of_dulong_and_petit(trained, tmp_path):
    options = {"temperature": 30, "timestep": 6, "interval": 1000, "log_interval": 5, "ensemble": "langevin"}
    symmforce.md(
        trained, bulk("Cu", cubic=True).repeat((2, 2, 1)), tmp_path / "run.xyz", steps=30_000, **options
    )
    found = symmforce.analyze(tmp_path / "run.xyz")["heat_capacity"]
    assert abs(found["value"] - 3 * units._k * units._Nav) < 3.5 * found["error"] < 2.5


def test_temperatures_side_by_side_are_the_runs_that_each_gives_alone(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained.save("m.safetensors")
    alloy().write("start.xyz")
    words = [
        "md",
        "m.safetensors",
        "start.xyz",
        "--temperature",
        "300,450.5",
        "--steps",
        "50",
        "-o",
        "run.xyz",
    ]
    assert "run-300.xyz, run-450.5.xyz" in command_line([*words, "--threads", "2"], monkeypatch, capsys).out
    alone = symmforce.md(trained, "start.xyz", temperature=450.5, steps=50, seed=1)
    np.testing.assert_allclose(ase.io.read("run-450.5.xyz").positions, alone.positions, atol=1e-7)
    (tmp_path / "run-300.xyz").unlink()
    assert "exists already" in command_line(words, monkeypatch, capsys, 2).err
    assert not (tmp_path / "run-300.xyz").exists()
    with pytest.raises(InputError, match="must differ"):
        symmforce.md(trained, alloy(), temperature=[300, 300], steps=1)


@pytest.mark.long
def test_a_run_grows_its_cell_and_goes_on_until_it_is_precise(trained, tmp_path, monkeypatch):
    for name, value in {
        "LEAST_ATOMS": 30,
        "FIRST_STEPS_WITH_SWAPS": 200,
        "FIRST_STEPS": 200,
        "BOUND_STEPS": 2000,
    }.items():
        monkeypatch.setattr(f"symmforce.workflows.md.run.{name}", value)
    cell = bulk("Cu", a=3.85, cubic=True)
    cell.symbols[:2] = "Au"
    last = symmforce.md(
        trained, cell, tmp_path / "a.xyz", swap="Cu Au", temperature=900, precision=0.006, interval=20
    )
    assert len(last) == 32 and ase.io.read(tmp_path / "a.xyz").info["step"] > 200
    assert symmforce.analyze(tmp_path / "a.xyz")["short_range_order"]["Cu-Au"][0]["error"] <= 0.006
    cell.symbols[1] = "Cu"  # So cold, no swap is accepted, and the order has no error at all.
    symmforce.md(
        trained,
        cell,
        tmp_path / "b.xyz",
        swap="Cu Au",
        temperature=20,
        precision=0.01,
        interval=20,
        steps=9000,
    )
    assert ase.io.read(tmp_path / "b.xyz").info["step"] < 9000
    with pytest.warns(DataWarning, match="no atom diffuses"):
        assert len(symmforce.md(trained, cell, temperature=[200, 300], threads=1)) == 2


def test_runs_that_are_too_short_say_how_long_they_must_be(tmp_path):
    paths = [write_walk(tmp_path / f"{kelvin}.xyz", kelvin, 0.06, frames=100) for kelvin in (600, 800)]
    found = symmforce.analyze(paths, tmp_path / "page.html", temperature=[600, 800])
    assert not found.activation_energy and "the atoms need at least" in (tmp_path / "page.html").read_text()


def test_a_lone_diatomic_molecule_has_seven_halves_of_k(tmp_path):
    frames = [labelled(Atoms("O2", [[0, 0, 0], [length, 0, 0]])) for length in np.linspace(1.0, 1.2, 21)]
    model = symmforce.train(frames, epochs=100, preset="g1", threads=1)
    options = {
        "temperature": 100,
        "interval": 1000,
        "log_interval": 10,
        "ensemble": "langevin",
        "friction": 0.05,
    }
    symmforce.md(model, frames[10], tmp_path / "run.xyz", steps=60_000, **options)
    per_molecule = 2 * symmforce.analyze(tmp_path / "run.xyz").heat_capacity.value / (units._k * units._Nav)
    assert per_molecule == pytest.approx(3.5, abs=0.1)


def test_a_run_that_is_lost_does_not_go_on_to_its_precision(trained, tmp_path):
    with pytest.warns(UncertaintyWarning), pytest.warns(DataWarning, match="no frame counts"):
        last = symmforce.md(
            trained,
            alloy(repeat=(3, 3, 3)),
            tmp_path / "run.xyz",
            temperature=6000,
            precision=1e-4,
            steps=1500,
            on_uncertain="warn",
        )
    assert "outside_data_after_fs" in last.info


@pytest.mark.parametrize("text", ["1,000", "1,200", "800,1,000", "298,15"])
def test_a_comma_that_may_be_part_of_a_number_is_refused(text):
    with pytest.raises(InputError, match="could be one number or a list"):
        temperatures_in([text])
    assert temperatures_in(["77,300,1000", "4.0,300"]) == [77, 300, 1000, 4, 300]
