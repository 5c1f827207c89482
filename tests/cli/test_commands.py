import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import fields

import ase.io
import numpy as np
import pytest
from ase.units import Bohr
from helpers import alloy, alloy_frames, command_line

import symmforce
from symmforce.options.compute import ExportOptions
from symmforce.options.dynamics import DynamicsOptions, GuardOptions
from symmforce.options.training import TRAINING_GROUPS


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, trained):
    """Run a command line in a folder that holds data.xyz and given.safetensors."""
    monkeypatch.chdir(tmp_path)
    ase.io.write("data.xyz", alloy_frames(6, first=300))
    trained.save("given.safetensors")
    return lambda line, status=0: command_line(line.split(), monkeypatch, capsys, status)


def test_help_imports_nothing_heavy():
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import symmforce.__main__"
    printed = subprocess.run(
        [sys.executable, "-c", program, "--help"], capture_output=True, text=True, check=True
    )
    assert {"train", "test", "predict", "md", "select", "export", "inspect"} <= set(printed.stdout.split())
    assert not {"torch", "numpy", "numba", "ase"} & set(printed.stdout.split())


@pytest.mark.parametrize(
    ("command", "groups"),
    [("train", TRAINING_GROUPS), ("md", [DynamicsOptions, GuardOptions]), ("export", [ExportOptions])],
)
def test_every_option_is_a_flag(run, command, groups):
    flags = {"--" + entry.name.replace("_", "-") for group in groups for entry in fields(group)}
    assert flags <= set(re.findall(r"--[a-z-]+", run(f"{command} --help").out))


def test_train_reports_keys_progress_and_errors_and_flags_win_over_the_config(run, tmp_path):
    (tmp_path / "run.toml").write_text('preset = "g1"\nepochs = 50\nhidden = 5\nvalid = "data.xyz"')
    printed = run("train data.xyz data.xyz --config run.toml --epochs 3 --no-zbl")
    assert (
        "data.xyz: energy from energy (12), forces from forces (12), stress from stress (12)" in printed.err
    )
    assert re.search(r"100%  epoch 3 .* valid E .* meV/atom F .* meV/Å", printed.err)
    assert re.search(r"valid +forces +6 of 6 ", printed.out)
    sizes = symmforce.load("model.safetensors").sizes
    assert (sizes.l_max, sizes.hidden, sizes.zbl) == (0, 5, False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(run):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "symmforce", "train", "data.xyz", "--epochs=3", "--no-report"]
    environment, chunks = os.environ | {"TERM": "xterm", "COLUMNS": "100"}, []
    with subprocess.Popen(command, stderr=terminal, env=environment) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                chunks.append(chunk)
    os.close(screen)
    shown = b"".join(chunks).decode(errors="replace")
    assert process.returncode == 0
    assert "━" in shown
    assert "left  valid E" in shown


def test_the_errors_of_test_are_those_of_the_calculator(run, trained):
    frames, calculator = ase.io.read("data.xyz", ":"), symmforce.SymmForceCalculator(trained)
    forces = 1000 * np.array([calculator.get_forces(atoms) - atoms.get_forces() for atoms in frames])
    energy = (
        1000 * np.array([calculator.get_potential_energy(a) - a.get_potential_energy() for a in frames]) / 8
    )
    table = json.loads(run("test given.safetensors data.xyz --json").out)
    assert table["forces"]["rmse"] == pytest.approx(np.sqrt(np.mean(forces**2)))
    assert table["energy"]["mae"] == pytest.approx(np.mean(abs(energy)))
    assert f"{table['forces']['rmse']:.4g}" in run("test given.safetensors data.xyz").out


def test_predict_keeps_every_field_and_adds_its_own(run, trained):
    atoms = alloy_frames(1)[0]
    atoms.info["note"], atoms.arrays["site"] = "it's [bold]", np.arange(8)
    ase.io.write("in.xyz", atoms)
    run("predict given.safetensors in.xyz -o out.xyz")
    given, written, calculator = (
        ase.io.read("in.xyz"),
        ase.io.read("out.xyz"),
        symmforce.SymmForceCalculator(trained),
    )
    assert (written.info["note"], written.arrays["site"].tolist()) == ("it's [bold]", list(range(8)))
    for label in ("energy", "forces", "stress"):
        np.testing.assert_array_equal(written.calc.results[label], given.calc.results[label])
        found = (written.info | written.arrays)[f"symmforce_{label}"]
        np.testing.assert_allclose(found, calculator.get_property(label, given), atol=1e-7)
    np.testing.assert_allclose(
        written.arrays["symmforce_uncertainty"], calculator.results["uncertainty"], atol=1e-7
    )
    assert symmforce.read("out.xyz")[0].get_potential_energy() == given.get_potential_energy()


def test_predict_converts_lengths_for_the_model_alone(run, trained):
    atoms, in_bohr = alloy(), alloy()
    in_bohr.set_cell(atoms.cell / Bohr, scale_atoms=True)
    ase.io.write("in.xyz", in_bohr)
    run("predict given.safetensors in.xyz -o out.xyz --length-unit Bohr")
    written = ase.io.read("out.xyz")
    np.testing.assert_allclose(written.positions, in_bohr.positions, atol=1e-7)
    expected = symmforce.SymmForceCalculator(trained).get_potential_energy(atoms)
    assert written.info["symmforce_energy"] == pytest.approx(expected, abs=1e-5)


def test_md_shows_its_speed_and_a_blow_up_is_one_line(run):
    assert re.search(
        r"100% .* K .* ns/day", run("md given.safetensors data.xyz -o a.xyz --temperature 300").err
    )
    last = run("md given.safetensors data.xyz -o b.xyz --timestep 500", status=1).err.splitlines()[-1]
    assert last.startswith("Error: the simulation blew up at step")


def test_inspect_describes_data_and_models(run):
    assert json.loads(run("inspect data.xyz --json").out)["labels"] == {"energy": 6, "forces": 6, "stress": 6}
    assert json.loads(run("inspect given.safetensors --json").out)["elements"] == ["Cu", "Au"]
    assert re.search(r"shortest distances +Cu-Cu 2\.\d+", run("inspect data.xyz").out)
    assert re.search(r"valid +forces", run("inspect given.safetensors").out)


def test_names_from_files_stay_text(run):
    atoms = alloy()
    atoms.info["config_type"] = "[red]x\x1b[2J"
    ase.io.write("odd.xyz", atoms)
    assert r"[red]x\x1b[2J" in run("inspect odd.xyz").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing.xyz", "missing.xyz"),
        ("train data.xyz -o no/folder/model.safetensors", "cannot write there"),
        ("train data.xyz -o .", "cannot write there"),
        ("train data.xyz -o given.safetensors", "--overwrite"),
        ("train data.xyz --device cuda:99", "no such CUDA GPU"),
        ("train data.xyz --config data.xyz", "not a TOML file"),
        ("train data.xyz --preset best", "preset must be one of"),
        ("train data.xyz --epochs 0", "epochs must be"),
        ("test data.xyz data.xyz", "is no SymmForce model"),
        (
            "test given.safetensors data.xyz --energy-key none --forces-key none --stress-key none",
            "to test against",
        ),
        ("predict given.safetensors data.xyz -o data.xyz", "--overwrite"),
        ("predict given.safetensors data.xyz -o out.traj", "must end in .xyz"),
        ("md given.safetensors data.xyz -o data.xyz --overwrite", "is an input"),
        ("md given.safetensors data.xyz -o run.xyz --timestep 0", "timestep must be"),
        ("select given.safetensors data.xyz -o picked.xyz", "the pool has only 6"),
        ("export data.xyz", "is no SymmForce model"),
        ("inspect missing.safetensors", "no such file"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, tmp_path, line, message):
    printed = run(line, status=2)
    assert message in printed.err
    assert len(printed.err.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.xyz", "given.safetensors"]
