"""The recipes of docs/architecture.md: a new stage, a new label and a new format version."""

import json
import subprocess
import sys
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from helpers import ODD_SIZES, ROOT, alloy, random_model
from safetensors import safe_open

from symmforce import SymmForceCalculator, digests, storage
from symmforce.model.architecture import Architecture
from symmforce.model.definition import Model
from symmforce.storage import FORMAT_VERSION, migrations


def far_reaching_stage(batch, sites):
    """It reads all that a local stage does not: features, positions, cells and total charges."""
    volumes = torch.linalg.det(batch.cells)[batch.frame]
    centers = batch.sum_by_frame(batch.positions)[batch.frame] / len(batch.element)
    spread = (batch.positions - centers).square().sum(1)
    return sites.plus(batch.states[batch.frame, 0] * sites.features[:, 0] * spread / volumes)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_new_stage_gets_forces_stress_and_a_hessian_on_every_back_end(backend, monkeypatch):
    atoms, model, stages = alloy(repeat=(1, 1, 1)), random_model(), Model.stages
    atoms.info["charge"] = 2
    without = SymmForceCalculator(model, "cpu", "float64").get_potential_energy(atoms)
    monkeypatch.setattr(Model, "stages", lambda *arguments: [*stages(*arguments), far_reaching_stage])
    atoms.calc = SymmForceCalculator(model, "cpu", "float64", backend=backend)
    assert abs(atoms.get_potential_energy() - without) > 1e-3
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-7)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), atol=1e-7)
    hessian, forces = atoms.calc.get_hessian(atoms), atoms.get_forces()
    atoms.positions[1, 2] += 1e-6
    np.testing.assert_allclose(hessian[5], (forces - atoms.get_forces()).ravel() / 1e-6, atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda stages: [*stages, stages[-2]],
        lambda stages: stages[:-2] + stages[-1:],
        lambda stages: [stages[0], stages[2], stages[1], *stages[3:]],
    ],
    ids=["twice", "missing", "swapped"],
)
def test_the_kernels_obey_a_changed_list_of_stages(change, monkeypatch):
    model, stages = random_model(replace(ODD_SIZES, messages=2, l_message=1)), Model.stages
    atoms = alloy(repeat=(1, 1, 1))
    before = SymmForceCalculator(model, "cpu", "float64", backend="reference").get_potential_energy(atoms)
    monkeypatch.setattr(Model, "stages", lambda *arguments: change(stages(*arguments)))
    expected, found = (
        SymmForceCalculator(model, "cpu", "float64", backend=backend).get_potential_energy(atoms)
        for backend in ("reference", "numba")
    )
    assert abs(expected - before) > 1e-3
    assert found == pytest.approx(expected, abs=1e-9)


def test_a_digest_follows_every_import(tmp_path, monkeypatch):
    sources = {
        "a": "from symmforce.fake import (\n    b,\n)\n",
        "b": "from symmforce.fake.c import X\n",
        "c": "X = 1",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
        monkeypatch.setitem(sys.modules, f"symmforce.fake.{name}", SimpleNamespace(__file__=tmp_path / name))
    before = digests.source_digest("symmforce.fake.a")
    (tmp_path / "c").write_text("X = 2")
    digests.source_digest.cache_clear()
    digests._source_of.cache_clear()
    assert digests.source_digest("symmforce.fake.a") != before


NEW_LABEL = """
import json, sys
from symmforce.labels import LABELS, Label

LABELS["sites"] = Label("sites", "the site energies", output="energies", words=("sites",), per_atom=True,
                        energy_power=1, value_unit="eV", error_unit="meV", error_scale=1000)

import ase.io, numpy as np, symmforce
from ase.calculators.emt import EMT
from helpers import TINY, alloy

frames = [alloy(seed) for seed in range(16)]
for atoms in frames:
    atoms.arrays["dft_sites"] = 1000 * EMT().get_potential_energies(atoms)
ase.io.write("data.xyz", frames)
options = TINY | {"energy_unit": "meV", "sites_key": "dft_sites", "sites_weight": 2, "valid_fraction": 0}
model = symmforce.train("data.xyz", output="model.safetensors", epochs=30, batch_size=1, **options)
given = np.array([EMT().get_potential_energies(atoms) for atoms in frames])
errors = np.array([results["energies"] for results in model.predict(frames)]) - given
table = model.metadata["errors"]["train"]["sites"]
json.dump({"table": table, "rmse": np.sqrt(np.mean(errors**2)), "spread": given.std()}, sys.stdout)
"""


def test_one_row_makes_a_label_that_is_read_fitted_and_reported(tmp_path):
    program = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{NEW_LABEL}"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["table"]["unit"], result["table"]["frames"]) == ("meV", 16)
    assert result["table"]["rmse"] == pytest.approx(1000 * result["rmse"], rel=1e-3)
    assert result["rmse"] < 0.1 * result["spread"]
    assert "sites, meV" in (tmp_path / "model.report.html").read_text(encoding="utf-8")
    assert (tmp_path / "model.history.csv").read_text().splitlines()[0].endswith(",sites_rmse")


def test_the_newest_stored_model_has_every_field_of_the_architecture():
    """If this fails, a field was added without a migration and a new format version."""
    with safe_open(ROOT / "tests/stored" / f"v{FORMAT_VERSION}/model.safetensors", "pt") as file:
        stored = json.loads(file.metadata()["symmforce"])["architecture"]
    assert list(stored) == [entry.name for entry in fields(Architecture)]


@pytest.mark.parametrize("kind", ["model", "checkpoint"])
def test_a_file_passes_through_every_later_migration_in_order(kind, monkeypatch):
    def appending(version):
        return lambda contents: contents.model["architecture"].setdefault("passed", []).append(version)

    monkeypatch.setattr(migrations, "MIGRATIONS", [appending(version) for version in (2, 3, 4)])
    name = {"model": "model.safetensors", "checkpoint": "model.checkpoint"}[kind]
    for version, expected in ((1, [2, 3, 4]), (2, [3, 4])):
        contents = migrations.Contents(*storage.read(ROOT / "tests/stored" / f"v{version}" / name, kind))
        assert contents.model["architecture"]["passed"] == expected
