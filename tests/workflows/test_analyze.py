"""`analyze` on made-up runs whose figures are known, and on a real one."""

import json
import tracemalloc

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from helpers import CHARGED_SIZES, alloy, command_line, random_model
from scipy.signal import lfilter

import symmforce
from symmforce import InputError
from symmforce.workflows.analyze import spectra
from symmforce.workflows.analyze.diffusion import in_infinite_cell, motions_of, shape_factor
from symmforce.workflows.analyze.displacements import Displacements
from symmforce.workflows.analyze.molecules import Species
from symmforce.workflows.analyze.results import Estimate
from symmforce.workflows.analyze.series import green_kubo, mean_of, settling_index
from symmforce.workflows.analyze.structure import BIN, _end_of_first_shell


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decaying(count, columns, time, seed=0):
    """Series of variance 1, whose correlation is exp(-lag / time)."""
    kept, noise = np.exp(-1 / time), np.random.default_rng(seed).normal(size=(count + 20 * time, columns))
    return lfilter([np.sqrt(1 - kept**2)], [1, -kept], noise, axis=0)[-count:]


def write_walk(frames, wrapped=False, breathing=0.0):
    """Li diffuses at 0.5 Å²/ps among heavy atoms that rattle, while all drift. Frames are 0.1 ps apart."""
    rng, start = np.random.default_rng(0), bulk("LiAu", "rocksalt", a=6, cubic=True).repeat(2)
    start.set_masses(np.where(start.numbers == 3, 1e-3, 200))
    is_mobile, position, written = (start.numbers == 3)[:, None], start.positions.copy(), []
    for index in range(frames):
        position += 0.3 + is_mobile * rng.normal(0, np.sqrt(2 * 0.5 * 0.1), position.shape)
        atoms = Atoms(start, positions=position + ~is_mobile * rng.normal(0, 0.05, position.shape))
        atoms.set_cell(atoms.cell * (1 + breathing * rng.normal()), scale_atoms=True)
        if wrapped:
            atoms.wrap()
        else:
            atoms.info = {"time_fs": 100.0 * index, "symmforce_energy": 0.0}
        written.append(atoms)
    ase.io.write("run.xyz", written)


@pytest.mark.parametrize("options", [{}, {"wrapped": True}, {"breathing": 0.01}])
def test_a_random_walk_gives_its_diffusion_and_a_lattice_its_shells(options):
    write_walk(300, **options)
    found = symmforce.analyze("run.xyz", frame_time=100 if "wrapped" in options else None, skip=0)
    lithium, gold = found["diffusion"]["Li"], found["diffusion"]["Au"]
    assert lithium["note"] is None and 0.005 < lithium["error"] < 0.04
    assert lithium["value"] == pytest.approx(0.5, abs=3 * lithium["error"])
    assert "bound" in gold["note"] and 0 <= gold["value"] < 1e-3
    assert found["coordination"]["Au-Au"]["value"] == pytest.approx(12, abs=0.01)
    r, g = (np.array(found["rdf"]["Au-Au"][name]) for name in ("r", "value"))
    assert 31 / 12**3 * (4 * np.pi * r**2 * g)[r < 5].sum() * (r[1] - r[0]) == pytest.approx(12, rel=0.005)
    assert found["density"]["value"] == pytest.approx(32 * 200 * 1.660539 / 12**3, rel=0.005)


def test_memory_does_not_grow_with_the_frames(monkeypatch):
    # vesin leaves garbage after each search, which is collected at no fixed time.
    monkeypatch.setattr("symmforce.workflows.analyze.structure.SAMPLE_ATOMS", 50 * 64)
    peaks = []
    for frames in (100, 100, 500):
        write_walk(frames)
        tracemalloc.start()
        symmforce.analyze("run.xyz", skip=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 400 * 64 * 3 * 8 / 2


def test_error_bars_have_the_size_of_the_scatter():
    means = [mean_of(decaying(4000, 1, 20, seed)[:, 0]) for seed in range(100)]
    assert np.std([mean.value / mean.error for mean in means]) == pytest.approx(1, abs=0.2)
    integrals = [green_kubo(decaying(20_000, 3, 10, seed), 2.0, "") for seed in range(100)]
    assert np.mean([each.value for each in integrals]) == pytest.approx(20, rel=0.05)
    assert np.sqrt(np.mean([((each.value - 20) / each.error) ** 2 for each in integrals])) < 1.6


def test_series_that_are_too_short_or_too_sparse_say_so():
    assert "too short" in mean_of(decaying(100, 1, 200)[:, 0]).note
    assert "too short" in green_kubo(decaying(400, 3, 200), 1.0, "sparse").note
    assert green_kubo(np.random.default_rng(0).normal(size=(5000, 3)), 1.0, "sparse").note == "sparse"


def test_an_integral_that_still_rises_says_so():
    level = [decaying(20_000, 3, 10, seed) for seed in range(100)]
    assert sum(bool(green_kubo(series, 2.0, "").note) for series in level) < 15
    tails = (0.2 * decaying(20_000, 3, 600, 999 + seed) for seed in range(100))
    found = [green_kubo(series + tail, 2.0, "") for series, tail in zip(level, tails, strict=True)]
    # The whole integral is 68, of which the slow tail has 48.
    too_low = [each for each in found if each.value and each.value < 68 - 3 * each.error]
    assert sum(not each.note for each in too_low) < len(too_low) / 4


def test_the_start_is_cut_where_it_has_settled_and_a_drift_is_noticed():
    noise, steps = decaying(2000, 1, 3)[:, 0], np.arange(2000)
    cut, has_settled = settling_index(noise + 30 * np.exp(-steps / 60))
    assert has_settled and 150 < cut < 500
    assert not settling_index(noise + steps / 40)[1]


def test_transport_comes_in_its_units():
    """At 300 K in 1,000 Å³, for series that decay in 50 fs. The expected values are worked out in SI."""
    series, thermal = decaying(100_000, 9, 10).T, 1.380649e-23 * 300
    stresses = np.transpose([*np.sqrt(2) * series[:3], *series[3:6]])
    expected = 1e-27 / thermal * 1e18 * 50e-15 * 1e3
    assert spectra.viscosity(stresses, 5, 300, 1000).value == pytest.approx(expected, rel=0.1)

    log = {}
    for axis, heat, flow in zip("xyz", series[:3], series[3:6], strict=True):
        log |= {f"heat_{axis}": heat + 7 * flow, f"flow_Li_{axis}": flow, f"flow_F_{axis}": -0.4 * flow}
        log[f"current_{axis}"] = heat
    integral = (1.602177e-19 * 1e5) ** 2 * 50e-15
    found = spectra.thermal_conductivity(log, 5, 300, 1000).value
    assert found == pytest.approx(integral / (1e-27 * thermal * 300), rel=0.1)
    absorption = spectra.infrared(log, 5, 300, 1000).curves["all"].value[:3].mean()
    assert absorption == pytest.approx(
        integral / (8.854188e-12 * 2.997925e8 * 1e-27 * thermal) / 100, rel=0.15
    )


def test_an_oscillator_peaks_at_its_wavenumber():
    frames = [Atoms("H2", [[0, 0, 0], [1, 0, 0]], info={"time_fs": 2.0 * k}) for k in range(600)]
    for k, atoms in enumerate(frames):
        atoms.set_momenta(np.outer([1, -1], [np.cos(2 * np.pi * 2 * k / 20), 0, 0]))
    ase.io.write("run.xyz", frames)
    found = symmforce.analyze("run.xyz", "page.html")
    spectrum = found["vibrational_spectrum"]
    assert np.average(spectrum["wavenumbers"], weights=spectrum["curves"]["H"]["value"]) == pytest.approx(
        1667.8, abs=2
    )
    assert spectrum["peaks"] == pytest.approx([1667.8], abs=spectrum["wavenumbers"][1])
    assert found["density"]["value"] is found["diffusion"]["H"]["value"] is None


def test_a_molecules_turning_is_no_peak():
    frames = [Atoms("H2", [[0, 0, 0], [1, 0, 0]], info={"time_fs": 4.0 * k}) for k in range(6000)]
    for atoms in frames:
        stretch, turn = np.cos(2 * np.pi * atoms.info["time_fs"] / np.array([20, 2500]))
        atoms.set_momenta(np.outer([1, -1], [stretch, turn, 0]))
    ase.io.write("run.xyz", frames)
    assert symmforce.analyze("run.xyz")["vibrational_spectrum"]["peaks"] == pytest.approx([1667.8], abs=10)


def test_the_command_on_a_run_of_md(trained, monkeypatch, capsys, tmp_path):
    options = {
        "timestep": 4,
        "temperature": 600,
        "pressure": 0,
        "interval": 5,
        "log_interval": 2,
        "heat_interval": 2,
        "ensemble": "langevin",
    }
    symmforce.md(trained, alloy(), "<i>.xyz", steps=1503, **options)
    with (tmp_path / "<i>.xyz").open("a") as file:
        file.write("8\nLattice")
    found = json.loads(command_line(["analyze", "<i>.xyz", "--json"], monkeypatch, capsys).out)
    log = np.genfromtxt("<i>.energies.csv", delimiter=",", names=True)
    expected = log["density_g_cm3"][log["time_fs"] >= 1000 * found["settled_from"]].mean()
    assert found["density"]["value"] == pytest.approx(expected) and found["density"]["error"] > 0
    assert found["thermal_conductivity"]["value"] > 0 and found["viscosity"]["note"]
    printed = command_line(["analyze", "<i>.xyz"], monkeypatch, capsys)
    assert "Langevin" in printed.err and "cut off" in printed.err and "diffusion of Au" in printed.out
    page = (tmp_path / "<i>.analysis.html").read_text(encoding="utf-8")
    assert "<i>" not in page and page.count("data:image/png") == 6


@pytest.mark.parametrize("steps", [0, 1, 3, 40])
def test_a_short_run_gives_no_false_figures(steps):
    options = {"timestep": 0.1, "temperature": 300, "ensemble": "nve", "interval": 1, "dipole_interval": 1}
    symmforce.md(random_model(CHARGED_SIZES), alloy(), "run.xyz", steps=steps, **options)
    found = symmforce.analyze("run.xyz", "page.html")
    json.dumps(found, allow_nan=False)
    for figure in (found["diffusion"]["Cu"], found["viscosity"], found["infrared_spectrum"]):
        assert figure.get("value") is None and "too short" in figure["note"]


def test_what_is_no_trajectory_is_refused(tmp_path):
    timed = [Atoms(alloy(), info={"time_fs": time}) for time in (0.0, 1.0, 1.0)]
    for frames, message in (
        ([alloy(), alloy()], "frame 1: has no time_fs"),
        (timed, "frame 3: its time_fs is not later"),
        ([timed[0], timed[1][1:]], "frame 2: has no atoms, or not those"),
    ):
        ase.io.write("run.xyz", frames)
        with pytest.raises(InputError, match=message):
            symmforce.analyze("run.xyz")
    ase.io.write("run.xyz", timed[:2])
    with pytest.raises(InputError, match="skip leaves nothing"):
        symmforce.analyze("run.xyz", skip=1)
    (tmp_path / "run.energies.csv").write_text("step,time_fs,potential_eV\n0,0,1\n1,x,2\n")
    with pytest.raises(InputError, match=r"run\.energies\.csv, line 3: time_fs is"):
        symmforce.analyze("run.xyz")


def test_a_log_that_a_spreadsheet_has_saved_gives_the_same(tmp_path):
    ase.io.write("run.xyz", [Atoms(alloy(), info={"time_fs": time}) for time in (0.0, 2.0)])
    text = "\ufeffnote, potential_eV, time_fs, volume_A3,\r\nfirst,−1,0,,\r\n,,,,\r\n \r\n,-2,1,,\r\n,-6,2,,"
    (tmp_path / "run.energies.csv").write_bytes(text.encode())
    assert symmforce.analyze("run.xyz", skip=0)["potential_energy"]["value"] == -3


def test_diffusion_is_fitted_after_the_jumps_back_have_died_out():
    """A walk of 0.1 Å²/ps, and beside it a bounded motion of 2 ps that doubles the early slope."""
    rng, start = np.random.default_rng(0), bulk("Li", a=3.5, cubic=True).repeat(4)
    walk = rng.normal(0, np.sqrt(2 * 0.1 * 0.4), (500, 128, 3)).cumsum(0)
    bounded = np.sqrt(0.5) * decaying(500, 128 * 3, 5).reshape(walk.shape)
    ase.io.write("run.xyz", [Atoms(start, positions=start.positions + moves) for moves in walk + bounded])
    found = symmforce.analyze("run.xyz", frame_time=400, skip=0)["diffusion"]["Li"]
    assert found["window"][0] > 8 and found["value"] == pytest.approx(0.1, rel=0.12)


def test_the_error_of_diffusion_is_its_scatter_between_runs():
    start, scores = bulk("Li", a=3.5, cubic=True).repeat(2), []
    for seed in range(30):
        displacements = Displacements(
            start, [Species("Li", np.arange(16)[:, None])], 120, 1.0, may_be_wrapped=False
        )
        for index, moves in enumerate(np.random.default_rng(seed).normal(0, 1, (120, 16, 3)).cumsum(0)):
            displacements.add(index, Atoms(start, positions=start.positions + moves))
        found = motions_of(displacements, start, None).diffusion["Li"]
        scores.append((found.value - 0.5 * 15 / 16) / found.error)
    assert 0.6 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_the_correction_for_the_cells_size_is_yeh_and_hummers():
    """Their TIP3P water at 298 K, with 0.308 mPa·s, gains 1.01·10⁻⁵ cm²/s in a cube of 20 Å."""
    corrected = in_infinite_cell(Estimate(0.5, 0.01), Estimate(0.308, 0.01), 298, 20 * np.eye(3))
    assert corrected.value - 0.5 == pytest.approx(0.1005, rel=0.005)


@pytest.mark.parametrize(
    ("cell", "factor"),
    [
        (np.diag([1, 1, 3]), 1.094),
        (np.diag([1, 1, 4]), -0.458),
        ([[1, 0, 0], [3, 1, 0], [1, 2, 1]], 2.837297),
        (
            1 - np.eye(3),
            2 * 0.895874 * (4 * np.pi / 3) ** (1 / 3),
        ),  # Madelung's constant of Wigner's fcc lattice
    ],
)
def test_that_correction_follows_the_cells_shape(cell, factor):
    assert shape_factor(7.0 * np.array(cell)) == pytest.approx(factor, abs=5e-4)


@pytest.mark.parametrize("width", [0.2, 0.3, 0.4])
def test_a_split_peak_is_one_shell_at_any_temperature(width):
    r = BIN * np.arange(320)
    peaks = sum(np.exp(-((r - center) ** 2) / (2 * width**2)) for center in (4.3, 4.95, 8)) / width
    assert 5.8 < BIN * _end_of_first_shell(peaks) < 7


def test_the_densitys_model_error_is_the_committees_pressure_over_the_bulk_modulus(trained, tmp_path):
    start, path = alloy(repeat=(2, 2, 2), rattle=0.01), tmp_path / "run.xyz"
    symmforce.md(trained, start, path, steps=12_000, temperature=300, pressure=0, barostat_time=2000)
    found, frames = symmforce.analyze(path), symmforce.read(path)
    slopes = np.mean([atoms.info["symmforce_committee_slopes"] for atoms in frames[40:]], 0)
    expected = np.sqrt(np.mean(slopes**2)) / (140 * units.GPa)  # EMT's alloy has about this modulus.
    assert found.density.model_error / found.density.value == pytest.approx(expected, rel=0.5)
