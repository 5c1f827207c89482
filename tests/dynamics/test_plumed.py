"""`md --plumed` and `learn --plumed`. They run where PLUMED is installed."""

import os
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from helpers import alloy

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.dynamics.twin import choosing, making

needs_plumed = pytest.mark.skipif("PLUMED_KERNEL" not in os.environ, reason="PLUMED_KERNEL names no library")
pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
METADYNAMICS = """# The default units are nm and kJ/mol.
d: DISTANCE ATOMS=1,2
METAD ...
  ARG=d PACE=10 HEIGHT=0.5 SIGMA=0.01 BIASFACTOR=10 LABEL=hills
... METAD
PRINT ARG=d,hills.bias STRIDE=10 FILE=COLVAR
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(choosing, "FIT_STEPS", 200)
    monkeypatch.setattr(making, "POOL_ATOMS", 2000)


def run(model, text, **options):
    Path("plumed.dat").write_text(text)
    settings = {"temperature": 300, "timestep": 2, "interval": 20, "on_uncertain": "warn"} | options
    return symmforce.md(
        model, alloy(repeat=(2, 2, 2), rattle=0.02), "run.xyz", plumed=Path("plumed.dat"), **settings
    )


@needs_plumed
def test_the_bias_is_a_force_in_the_right_units_and_the_frames_lack_it(trained):
    run(trained, "d: DISTANCE ATOMS=1,2\nRESTRAINT ARG=d AT=0.32 KAPPA=30000", steps=200, ensemble="nve")
    frames = ase.io.read("run.xyz", ":")
    stiffness = 30000 * units.kJ / units.mol / units.nm**2
    springs = np.array([stiffness / 2 * (frame.get_distance(0, 1) - 3.2) ** 2 for frame in frames])
    assert np.ptp(springs + [frame.get_total_energy() for frame in frames]) < 0.02 * np.ptp(springs)
    own = SymmForceCalculator(trained).get_forces(frames[-1].copy())
    np.testing.assert_allclose(frames[-1].get_forces(), own, atol=1e-4)


@needs_plumed
def test_a_bias_on_the_volume_acts_as_a_pressure(trained):
    slope = 4 * units.GPa * units.nm**3 * units.mol / units.kJ
    biased = run(
        trained, f"v: VOLUME\nRESTRAINT ARG=v AT=0 SLOPE={slope}", steps=300, pressure=0, barostat_time=500
    )
    # The barostat expects a cell under pressure to be stiffer, so an equal rate takes a shorter time.
    stiffer = 1 + 4 * 4 * biased.get_volume() / len(biased) / 100
    pressed = run(trained, "v: VOLUME", steps=300, pressure=4, barostat_time=500 / stiffer, overwrite=True)
    assert biased.get_volume() == pytest.approx(pressed.get_volume(), rel=1e-4)


@needs_plumed
@pytest.mark.parametrize("inner_steps", [1, 3])
def test_a_resumed_run_has_the_hills_and_the_trajectory_of_a_whole_one(trained, inner_steps):
    whole = run(trained, METADYNAMICS, steps=120, inner_steps=inner_steps)
    hills = np.loadtxt("HILLS")
    np.testing.assert_allclose(hills[:, 0], 0.02 * np.arange(1, 13))
    run(trained, METADYNAMICS, steps=60, inner_steps=inner_steps, overwrite=True)
    resumed = symmforce.md(trained, alloy(repeat=(2, 2, 2), rattle=0.02), "run.xyz", steps=120, resume=True)
    np.testing.assert_allclose(np.loadtxt("HILLS"), hills, atol=1e-3)
    np.testing.assert_allclose(resumed.positions, whole.positions, atol=1e-3)
    assert Path("bck.0.HILLS").exists() and Path("run.plumed.log").exists()


@needs_plumed
def test_learning_labels_where_the_bias_leads():
    Path("plumed.dat").write_text(
        "d: DISTANCE ATOMS=1,2\nMOVINGRESTRAINT ARG=d STEP0=0 AT0=0.27 KAPPA0=1e5 STEP1=200 AT1=0.36\n"
        "PRINT ARG=d STRIDE=100 FILE=COLVAR"
    )
    options = {"temperature": 100, "steps": 300, "tolerance": 0.1, "preset": "fast", "plumed": "plumed.dat"}
    symmforce.learn(alloy(repeat=(2, 2, 2), rattle=0.02), EMT(), "m.safetensors", **options)
    assert max(label.get_distance(0, 1, mic=True) for label in ase.io.read("m.labels.xyz", ":")) > 3.3
    assert len(np.loadtxt("COLVAR")) == 4 and ase.io.read("m.md.xyz").get_distance(0, 1) > 3.3


@needs_plumed
def test_a_mistake_in_the_input_names_the_file(trained):
    with pytest.raises(InputError, match=r"plumed\.dat: PLUMED says: .*DISTANZ"):
        run(trained, "d: DISTANZ ATOMS=1,2", steps=10)


def test_a_missing_plumed_and_several_temperatures_are_refused(trained, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("PLUMED_KERNEL", raising=False)
    with pytest.raises(InputError, match="pip install plumed"):
        run(trained, METADYNAMICS, steps=10)
    with pytest.raises(InputError, match="one temperature"):
        run(trained, METADYNAMICS, steps=10, temperature=[300, 400])
