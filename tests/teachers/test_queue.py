"""`--submit later`, and the search for k-points and a cutoff that comes before it."""

import os
import shutil
import subprocess
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import TINY, alloy, command_line
from teachers.stand_in import FixedMesh, StandIn

import symmforce
from symmforce import DataWarning, InputError, Queued, SimulationError
from symmforce.teachers.calls import Call, answer, query_in
from symmforce.teachers.source import CalculatorSource
from symmforce.workflows.learn import student

STAND_IN = f"{Path(__file__).with_name('stand_in.py')}:StandIn"
COPPER = "&system ecutwfc = 30 /\nATOMIC_SPECIES\n Cu 63.5 Cu.upf\n Au 197 Au.upf\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def waiting():
    return sorted(mark.parent.absolute() for mark in Path("m.calls").glob("*/queued"))


def in_rounds(start, calculator, **options):
    """Return the model and each round's calls. The jobs run in this process, which is quicker."""
    rounds = []
    while True:
        try:
            return symmforce.learn(
                start, calculator, "m.safetensors", submit="later", resume=True, **options
            ), rounds
        except Queued as queued:
            rounds.append(queued.calls)
        for folder in waiting():
            answer(CalculatorSource(calculator), Call(query_in(folder), folder))


def test_a_crystals_figures_come_from_a_few_rounds_with_one_converged_setting():
    model, rounds = in_rounds(bulk("Cu"), STAND_IN, task="properties", figures="elastic,vacancies", threads=1)
    record = model.metadata["learning"]
    assert record["stopped"] == "converged" and len(rounds) <= 5
    # The stand-in's pressure is off by over 0.3% of the modulus below 400 eV.
    # Its energy is off by over 4 meV below 24 Å.
    assert record["resolution"]["cutoff"] == 400
    assert 24 < 2 * np.pi / record["resolution"]["kspacing"] < 32
    labels = ase.io.read("m.labels.xyz", ":")
    assert {label.info["learn_cutoff"] for label in labels} == {400}
    assert max(label.info["learn_kspacing"] for label in labels) == record["resolution"]["kspacing"]
    found = record["answer"]
    assert np.array(found["standard_elastic"])[[0, 0, 3], [0, 1, 3]] == pytest.approx(
        (172.6, 115.4, 89.9), rel=0.03
    )
    assert found["vacancy_energy"] == pytest.approx(1.224, rel=0.03)
    assert found["phonons"] is None and not found["surfaces"]


def test_dynamics_are_learned_in_few_wide_rounds():
    options = {"temperature": 600, "timestep": 4, "steps": 400, "tolerance": 0.08}
    model, rounds = in_rounds(alloy(), "ase.calculators.emt:EMT", **options, **TINY)
    assert model.metadata["learning"]["stopped"] == "converged"
    assert len(rounds) <= 5 and sum(rounds) == len(ase.io.read("m.labels.xyz", ":"))
    assert ase.io.read("m.md.xyz").info["step"] == 400


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")
def test_the_script_runs_under_slurm_and_without_and_the_run_waits_for_most_of_it(monkeypatch, capsys):
    folder = Path("it's $HOME")
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(student, "ROUND_STEPS", 10)
    alloy().write("start.xyz")
    words = ["learn", "start.xyz", "--calculator", "emt", "-o", "m.safetensors", "--submit", "later"]
    words += ["--temperature", "300", "--steps", "20", "--preset", "fast", "--set", "asap_cutoff=true"]
    assert "sbatch m.calls/round-1.sh" in command_line(words, monkeypatch, capsys).out
    assert "go on with --resume" in command_line(words, monkeypatch, capsys, 2).err
    script = Path("m.calls/round-1.sh").absolute()
    assert "#SBATCH --array=0-5\n" in script.read_text()
    spooled = shutil.copy(script, "../slurm_script")
    subprocess.run(["bash", spooled], env=os.environ | {"SLURM_ARRAY_TASK_ID": "2"}, check=True)
    assert "5 calls wait" in command_line([*words, "--resume"], monkeypatch, capsys).out
    subprocess.run(["bash", script], env=os.environ | {"JOBS": "2"}, check=True)
    assert "round-2.sh" in command_line([*words, "--resume"], monkeypatch, capsys).out
    labels = ase.io.read("m.labels.xyz", ":")
    assert len(labels) == 6
    assert labels[0].get_forces() == pytest.approx(EMT(asap_cutoff=True).get_forces(labels[0]), abs=1e-6)


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="needs bash")
def test_a_program_that_fails_in_the_queue_is_quoted_and_asked_again():
    Path("pw.in").write_text(COPPER)
    options = {"submit": "later", "resume": True, "command": "echo ' Error in routine readpp'; false"}
    with pytest.raises(Queued) as first:
        symmforce.learn(alloy(), "pw.in", "m.safetensors", **options)
    assert all("K_POINTS" in (folder / "pw.in").read_text() for folder in waiting())
    subprocess.run(["bash", first.value.script], check=True)
    with pytest.warns(DataWarning), pytest.raises(SimulationError, match="Error in routine readpp"):
        symmforce.learn(alloy(), "pw.in", "m.safetensors", **options)
    with pytest.raises(Queued) as second:
        symmforce.learn(alloy(), "pw.in", "m.safetensors", **options)
    assert second.value.calls == first.value.calls


def test_a_calculator_with_a_fixed_mesh_or_a_wrong_stress_stops_the_run():
    class Flipped(EMT):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["stress"] = -self.results["stress"]

    with pytest.raises(InputError, match="fixed mesh"):
        symmforce.learn(bulk("Cu"), FixedMesh, "m.safetensors", task="properties")
    assert not Path("m.labels.xyz").exists()
    with pytest.raises(InputError, match="slope of its energy"):
        symmforce.learn(bulk("Cu", a=3.7), Flipped, task="melt")


def test_what_the_user_sets_is_not_searched_for(monkeypatch):
    monkeypatch.setattr(student, "ROUND_STEPS", 10)
    with pytest.warns(DataWarning, match="max_labels"):
        symmforce.learn(
            alloy(), StandIn, "m", set=["cutoff=250", "kspacing=0.5"], max_labels=3, steps=10, **TINY
        )
    assert not list(Path("m.calls").glob("*/check.xyz"))
