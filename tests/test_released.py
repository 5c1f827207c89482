"""What was written for a release, or stored by one, keeps working."""

import json
import re
import runpy
import shutil

import ase.io
import numpy as np
import pytest
from helpers import ROOT, command_line

import symmforce
from symmforce import SymmForceCalculator
from symmforce.storage import FORMAT_VERSION
from symmforce.training.checkpoint import read_checkpoint

STORED = ROOT / "tests" / "stored"


def test_a_program_for_the_release_gives_the_results_that_it_gave_then(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(STORED / "program.py"))
    found, expected = (
        json.loads((folder / "program.json").read_text()) for folder in (tmp_path, STORED / "v2")
    )
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        tolerance = 1e-6 if name == "g1" else 1e-8  # The layer draws its start in float32.
        np.testing.assert_allclose(found[name], value, rtol=tolerance, atol=tolerance, err_msg=name)


def test_every_released_flag_remains(monkeypatch, capsys):
    for command, flags in json.loads((STORED / "v2" / "flags.json").read_text()).items():
        shown = command_line([command, "--help"], monkeypatch, capsys).out
        assert set(flags.split()) <= set(re.findall(r"--?[a-z][a-z-]*", shown))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_stored_files_of_every_format_version_open_and_resume(version, tmp_path):
    folder = STORED / f"v{version}"
    expected = json.loads((folder / "expected.json").read_text())
    atoms, checkpoint = symmforce.read(folder / "frames.xyz")[0], read_checkpoint(folder / "model.checkpoint")
    for name, model in (("checkpoint", checkpoint.model), ("model", folder / "model.safetensors")):
        atoms.calc = SymmForceCalculator(model, dtype="float64")
        assert atoms.get_potential_energy() == pytest.approx(expected[name], abs=1e-9)
    np.testing.assert_allclose(atoms.get_forces().ravel(), expected["forces"], atol=1e-9)
    shutil.copy(folder / "model.checkpoint", tmp_path)
    resumed = symmforce.train(folder / "frames.xyz", output=tmp_path / "model.safetensors", resume=True)
    stopped = checkpoint.snapshot.history[-1]
    assert resumed.metadata["training"]["epochs"] == expected["epochs"] > stopped.epoch
    assert resumed.metadata["history"]["valid_loss"][-1] < stopped.valid_loss


def test_a_stored_trajectory_goes_on(tmp_path):
    for name in ("run.xyz", "run.energies.csv"):
        shutil.copy(STORED / "v2" / name, tmp_path)
    symmforce.md(
        STORED / "v2/model.safetensors", STORED / "v2/run.xyz", tmp_path / "run.xyz", steps=20, resume=True
    )
    assert (tmp_path / "run.xyz").read_bytes().startswith((STORED / "v2/run.xyz").read_bytes())
    log = np.genfromtxt(tmp_path / "run.energies.csv", delimiter=",", names=True)
    frames = ase.io.read(tmp_path / "run.xyz", ":")
    assert [frame.info["time_fs"] for frame in frames] == list(log["time_fs"]) == [0, 10, 20, 30, 40]
    assert frames[-1].info["md_temperature"] == 300
