"""The exports of earlier releases, which are pickles. The Python of `lmp` must be of this version."""

import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase.neighborlist import neighbor_list
from helpers import DEEP_SIZES, ODD_SIZES, ROOT, alloy, random_model
from lammps_helpers import RECORD, assert_agrees, lmp, needs_lammps, system, upright

from symmforce import SymmForceCalculator, storage
from symmforce.simulation.lammps import pair_style
from symmforce.storage.models import describe


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Pickled:
    def __init__(self, model):
        self.contents = storage.serialize("model", model.state_dict(), describe(model))

    def __reduce__(self):
        return pair_style, (self.contents, {"dtype": "float64", "threads": 1})


@needs_lammps
@pytest.mark.parametrize(("ranks", "messages"), [(1, 0), (2, 2)])
def test_everything_agrees_with_the_calculator(ranks, messages):
    model = random_model(DEEP_SIZES if messages else ODD_SIZES)
    Path("model.lammps").write_bytes(pickle.dumps(Pickled(model)))
    crystal, slab = upright(alloy(0, model.numbers, (2, 2, 3))), upright(alloy(1, (29, 79), (2, 2, 1)))
    slab.cell[2, 2] = 40
    slab.positions[:, 2] += 8  # The second rank has neither atoms nor ghosts.
    cases, types, text = {"crystal": crystal, "slab": slab}, ["Au", "Fe", "H", "Cu"], ""
    for name, atoms in cases.items():
        text += f"{system(name, atoms, types, ranks)}pair_style mliap unified model.lammps 0\n"
        text += f"pair_coeff * * {' '.join(types)}\n{RECORD.format(name=name)}"
    done = lmp(ranks, text)
    assert done.returncode == 0, done.stdout + done.stderr
    for name, atoms in cases.items():
        assert_agrees(name, atoms, SymmForceCalculator(model, dtype="float64"))


@pytest.mark.parametrize(
    "folder", sorted((ROOT / "tests" / "stored").glob("v[1-4]")), ids=lambda path: path.name
)
def test_the_stored_export_of_every_format_version_still_computes(folder):
    style, atoms = pickle.loads((folder / "model.lammps").read_bytes()), ase.io.read(folder / "frames.xyz", 0)
    element = np.array([style.element_types.index(symbol) for symbol in atoms.symbols], np.int32)
    i, j, vectors = neighbor_list("ijD", atoms, 2 * style.rcutfac)
    data = SimpleNamespace(
        nlistatoms=len(atoms), vflag=0, npairs=len(i), ielems=element, jelems=element[j], rij=vectors
    )
    gradients = []
    data.numneighs, data.update_pair_forces = np.bincount(i).astype(np.int32), gradients.append
    style.compute_forces(data)
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, i, gradients[0])
    np.subtract.at(forces, j, gradients[0])
    expected = json.loads((folder / "expected.json").read_text())
    assert data.energy == pytest.approx(expected["model"], abs=1e-5)
    np.testing.assert_allclose(forces.ravel(), expected["forces"], atol=1e-5)
