"""What was written for a release, or stored by one, keeps working."""

import json
import re
import shutil
from dataclasses import replace

import ase.io
import numpy as np
import pytest
from helpers import CHARGED_SIZES, ROOT, alloy, command_line, random_model

import symmforce
from symmforce import SymmForceCalculator
from symmforce.model.architecture import CONSTANTS
from symmforce.storage import FORMAT_VERSION
from symmforce.training.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*the model is unfinished")
STORED = ROOT / "tests" / "stored"


def test_every_released_flag_remains_or_has_its_upgrade_step(monkeypatch, capsys):
    for command, flags in json.loads((STORED / "v2" / "flags.json").read_text()).items():
        shown = command_line([command, "--help"], monkeypatch, capsys).out
        gone = set(flags.split()) - set(re.findall(r"--?[a-z][a-z-]*", shown))
        assert all(f"`{command} {flag}`" in (ROOT / "CHANGELOG.md").read_text("utf-8") for flag in gone)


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


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("name", ["deep", "charges"])
def test_stored_models_with_messages_and_with_charges_give_what_they_gave(name, backend):
    folder = STORED / "v3"
    atoms = symmforce.read(folder / "frames.xyz")[0]
    calculator = SymmForceCalculator(folder / f"{name}.safetensors", "cpu", "float64", backend=backend)
    calculator.calculate(atoms)
    for key, value in json.loads((folder / "stages.json").read_text())[name].items():
        np.testing.assert_allclose(np.ravel(calculator.results[key]), value, atol=1e-7, err_msg=key)


@pytest.mark.parametrize("constant", CONSTANTS)
def test_a_file_keeps_its_own_constants_on_every_back_end(constant, tmp_path):
    sizes = replace(CHARGED_SIZES, messages=1, l_message=1)
    model = random_model(replace(sizes, **{constant: 0.5 * getattr(sizes, constant)}))
    model.save(tmp_path / "model.safetensors")
    atoms = alloy(repeat=(1, 1, 1))
    expected, found, usual = (
        SymmForceCalculator(each, "cpu", "float64", backend=backend).get_forces(atoms)
        for each, backend in (
            (model, "reference"),
            (tmp_path / "model.safetensors", "numba"),
            (random_model(sizes), "reference"),
        )
    )
    assert abs(found - expected).max() < 1e-5 < 3e-4 < abs(usual - expected).max()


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
