"""The manual's recipes for other programs, run as they stand."""

import re

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from helpers import CHARGED_SIZES, ROOT, alloy, random_model

from symmforce import SymmForceCalculator


@pytest.fixture
def recipe(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained.save("model.safetensors")
    ase.io.write("crystal.xyz", bulk("Cu", a=3.7, cubic=True))
    start, *sections = (ROOT / "docs" / "programs.md").read_text(encoding="utf-8").split("\n## ")

    def follow(title, module):
        pytest.importorskip(module)
        names = {}
        for text in (start, next(section for section in sections if section.startswith(title))):
            exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
        return names

    return follow


def test_torchsim(recipe):
    names = recipe("TorchSim", "torch_sim")
    expected = names["atoms"].get_potential_energy()
    assert names["results"]["energy"].tolist() == pytest.approx([expected, 8 * expected])


def test_the_torchsim_model_passes_its_validation_and_equals_the_calculator():
    torch_sim = pytest.importorskip("torch_sim")
    from torch_sim.models.interface import validate_model_outputs

    from symmforce.interfaces.torchsim import SymmForceModel

    potential = random_model(CHARGED_SIZES, (1, 6, 8, 12, 14, 26))
    model = SymmForceModel(potential, device="cpu", dtype=torch.float64)
    validate_model_outputs(model, model.device, model.dtype)
    frames = [alloy(seed, numbers=(12, 14)) for seed in range(2)]
    results = model(torch_sim.io.atoms_to_state(frames, model.device, model.dtype))
    last = Atoms(frames[1], calculator=SymmForceCalculator(potential, "cpu", "float64"))
    np.testing.assert_allclose(results["forces"][8:], last.get_forces(), atol=1e-7)
    np.testing.assert_allclose(results["stress"][1], last.get_stress(voigt=False), atol=1e-7)


def test_openmm(recipe):
    names = recipe("OpenMM", "openmm")
    context, totals = names["context"], []
    for _ in range(10):
        context.getIntegrator().step(7)
        state = context.getState(energy=True)
        totals.append([energy._value for energy in (state.getKineticEnergy(), state.getPotentialEnergy())])
    assert np.ptp(np.sum(totals, 1)) < 0.02 * np.ptp(totals, 0)[0]
    assert totals[-1][1] * units.kJ / units.mol == pytest.approx(
        names["atoms"].get_potential_energy(), abs=0.02
    )


def test_i_pi(recipe):
    recipe("i-PI", "ipi")
    _, potential, kinetic = np.loadtxt("pimd.out").T
    assert len(kinetic) > 100 and 0 < potential[-1] - potential[0] < 0.5
    assert 1.05 < kinetic[50:].mean() / (6 * units.kB * 100) < 2  # Zero-point motion adds to the classical.


@pytest.mark.filterwarnings("ignore:primitive_matrix defaulted")  # It says so even if that is asked for.
def test_phono3py(recipe):
    cool, hot = recipe("phono3py", "phono3py")["conductivities"]
    assert 1 < cool < 100
    assert hot == pytest.approx(cool / 2, rel=0.1)
