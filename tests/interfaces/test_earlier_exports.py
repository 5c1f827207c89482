"""The exports of earlier releases, which are pickles for LAMMPS's `mliap unified`."""

import json
import pickle
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from helpers import ROOT
from lammps_helpers import lmp, needs_lammps

from symmforce import InputError
from symmforce.workflows import export as exporting

FOLDERS = sorted((ROOT / "tests" / "stored").glob("v[1-4]"))
pytestmark = pytest.mark.filterwarnings("ignore:.*the model is unfinished")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_each_is_converted_with_its_own_weights_and_without_running_it(folder, monkeypatch):
    written = []
    monkeypatch.setattr(exporting, "write_library", lambda *arguments: written.append(arguments))
    assert "pair_style symmforce model.so" in exporting.export(folder / "model.lammps", "model.so")
    ((model, _, dtype),) = written
    (results,) = model.predict([ase.io.read(folder / "frames.xyz", 0)])
    expected = json.loads((folder / "expected.json").read_text())
    assert dtype == "float32"
    assert results["energy"] == pytest.approx(expected["model"], abs=1e-5)
    np.testing.assert_allclose(results["forces"].ravel(), expected["forces"], atol=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="export refuses Windows")
def test_the_oldest_becomes_a_library_and_a_damaged_one_is_refused():
    exporting.export(FOLDERS[0] / "model.lammps", "model.so")
    assert Path("model.so").stat().st_size > 10_000
    Path("cut.lammps").write_bytes((FOLDERS[0] / "model.lammps").read_bytes()[:900])
    with pytest.raises(InputError, match="is a damaged export"):
        exporting.export("cut.lammps", "other.so")


def test_loading_one_names_the_command():
    with pytest.raises(SystemExit, match="symmforce export"):
        pickle.loads((FOLDERS[0] / "model.lammps").read_bytes())


@needs_lammps
def test_lammps_shows_that_command():
    done = lmp(1, f"units metal\npair_style mliap unified {FOLDERS[0] / 'model.lammps'} 0\n")
    if "requires ML-IAP with python support" in done.stdout:
        pytest.skip("this lmp was built without Python, so it loads no export of that kind")
    assert done.returncode and "symmforce export OLD.lammps" in done.stdout + done.stderr
