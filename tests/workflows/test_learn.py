"""`learn`, with EMT as the teacher and with models that are small and briefly trained."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from helpers import TINY, alloy, alloy_frames, command_line, labelled

import symmforce
from symmforce import DataWarning, InputError, SimulationError
from symmforce.dynamics.swaps import mixed
from symmforce.teachers.query import Query
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.store import LabelStore
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.learn import student
from symmforce.workflows.learn.sampling import SamplingTask
from symmforce.workflows.structures import Plausibility

MD = TINY | {"temperature": 900, "timestep": 4, "steps": 600, "interval": 20}
TEACHER = """
import os, time
import numpy as np
from ase.calculators.emt import EMT

class Moody(EMT):
    def calculate(self, atoms, *arguments):
        mood = atoms.info.get("mood")
        with open("note.txt", "w") as note:
            note.write(str(os.getpid()))
        if mood == "raises":
            raise RuntimeError("no SCF")
        if mood == "crashes":
            os._exit(3)
        time.sleep(1000 * (mood == "hangs"))
        super().calculate(atoms, *arguments)
        self.converged = mood != "unconverged"
        self.results["forces"] = self.results["forces"] * (np.nan if mood == "nan" else 1)
"""


@pytest.fixture(autouse=True)
def briefly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(student, "ROUND_STEPS", 120)
    monkeypatch.setattr(student, "ROUND_EPOCHS", 15)
    Path("teacher.py").write_text(TEACHER)


def force_error(model, frames):
    found = [results["forces"] for results in model.predict(frames)]
    return np.sqrt(np.mean((found - np.array([labelled(atoms).get_forces() for atoms in frames])) ** 2))


def test_dynamics_end_on_evidence_with_a_model_that_is_as_good_as_it_says():
    shown = []
    options = MD | {"temperature": [500, 1200], "pressure": 0, "tolerance": 0.06}
    model = symmforce.learn(alloy(), EMT(), "m.safetensors", progress=shown.append, **options)
    record, labels = model.metadata["learning"], symmforce.read("m.labels.xyz")
    assert (record["stopped"], record["files"]) == ("converged", ["m.md-1.xyz", "m.md-2.xyz"])
    assert record["labels"] == len(labels) < 60
    assert all(test["reason"] == "test" and test["error"] < 0.06 for test in record["tests"][-4:])
    np.testing.assert_allclose(labels[-1].get_forces(), labelled(labels[-1]).get_forces(), atol=1e-5)
    frames = ase.io.read("m.md-2.xyz", ":")
    assert [frame.info["step"] for frame in frames] == list(range(0, 601, 20))
    saved = symmforce.load("m.safetensors")
    np.testing.assert_allclose(saved.predict(frames[-1])[0]["forces"], frames[-1].get_forces(), atol=1e-4)
    assert force_error(saved, labels[-1:]) == pytest.approx(labels[-1].info["learn_rmse"], abs=1e-5)
    assert saved.metadata["errors"]["valid"]["frames"] == 4
    assert (error := force_error(symmforce.load("m.safetensors"), frames)) < 0.06
    uncertainty = np.sqrt(np.mean([results["uncertainty"] ** 2 for results in model.predict(frames)]) / 3)
    assert 0.25 < uncertainty / error < 4
    assert all(each.fraction < 1 and each.remaining != "nothing" for each in shown[:-1])
    assert (shown[-1].fraction, shown[-1].labels, shown[-1].simulated_fs) == (1, len(labels), 4800)
    assert "Errors on new labels" in Path("m.report.html").read_text(encoding="utf-8")
    again = symmforce.learn(alloy(), EMT(), "m.safetensors", resume=True)
    assert again.metadata["learning"] == record


def test_a_hop_gets_the_teachers_barrier_from_few_labels(monkeypatch):
    monkeypatch.setattr(student, "ROUND_STEPS", 300)
    slab = fcc100("Al", (2, 2, 2))
    add_adsorbate(slab, "Au", 1.7, "hollow")
    slab.center(axis=2, vacuum=4.0)
    slab.set_constraint(FixAtoms(range(8)))
    points = [slab.copy() for _ in range(3)]
    for k, atoms in enumerate(points):  # By symmetry, the one on the bridge relaxes to the saddle.
        atoms.positions[-1, 0] += k * slab.cell[0, 0] / 4
        atoms.calc = EMT()
        BFGS(atoms, logfile=None).run(1e-3)
    model = symmforce.learn(points[::2], EMT, "m.safetensors", task="neb", images=3, **TINY)
    record, path = model.metadata["learning"], ase.io.read("m.neb.xyz", ":")
    assert record["stopped"] == "converged" and record["labels"] < 50  # Half are for the curvatures.
    barrier = points[1].get_potential_energy() - points[0].get_potential_energy()
    assert record["barrier"] == pytest.approx(barrier, abs=0.015)
    energies = [results["energy"] for results in model.predict(path)]
    assert record["barrier"] == pytest.approx(max(energies) - energies[0], abs=1e-4)
    np.testing.assert_allclose(path[2].positions, points[1].positions, atol=0.1)


def test_the_command_relaxes_to_a_minimum_that_the_teacher_confirms(monkeypatch, capsys):
    ase.io.write("start.xyz", start := alloy(repeat=(1, 1, 1), rattle=0.15))
    words = "learn start.xyz --calculator ase.calculators.emt:EMT --task relax --cell full --preset fast"
    printed = command_line(words.split(), monkeypatch, capsys)
    assert "Converged" in printed.out and "model.relaxed.xyz" in printed.out and "labels" in printed.err
    found = ase.io.read("model.relaxed.xyz")
    start.calc = EMT()
    BFGS(FrechetCellFilter(start), logfile=None).run(1e-3)
    assert found.info["converged"] and np.linalg.norm(EMT().get_forces(found), axis=1).max() < 0.06
    assert found.get_potential_energy() == pytest.approx(start.get_potential_energy(), abs=0.005)
    assert "--resume" in command_line(words.split(), monkeypatch, capsys, status=2).err


def test_the_users_own_function_is_a_task_and_a_model_and_frames_spare_the_seeds(trained):
    def quench(atoms):
        atoms.set_momenta(np.random.default_rng(0).normal(0, 2, (8, 3)))
        VelocityVerlet(atoms, 4 * units.fs).run(60)
        return atoms

    options = {"init": trained, "data": alloy_frames(5), "tolerance": 0.1, "threads": 1}
    model = symmforce.learn(alloy(), lambda: EMT(), "m.safetensors", task=quench, **options)
    assert model.metadata["learning"]["stopped"] == "converged"
    assert "seed" not in {atoms.info["learn_reason"] for atoms in ase.io.read("m.labels.xyz", ":")}
    assert force_error(model, [ase.io.read("m.task.xyz")]) < 0.1
    with pytest.raises(InputError, match="was begun with another data"):
        symmforce.learn(alloy(), EMT, "m.safetensors", task=quench, init=trained, resume=True)


def test_it_says_when_it_stops_at_the_limit_and_keeps_the_labels_of_a_run_that_it_replaces():
    options = MD | {"tolerance": 1e-6, "charges": True}
    with pytest.warns(DataWarning, match="stopped at max_labels = 8"):
        assert symmforce.learn(alloy(), EMT, "m", max_labels=8, **options).metadata["learning"]["labels"] == 8
    before = Path("m.labels.xyz").read_bytes()
    with pytest.warns(DataWarning, match="max_labels = 2"):
        symmforce.learn(alloy(), EMT, "m", overwrite=True, max_labels=2, **options)
    assert Path("m.labels-1.xyz").read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_after_a_kill_no_finished_call_is_repeated():
    ase.io.write("start.xyz", alloy())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in MD.items()]
    command = [
        sys.executable,
        "-m",
        "symmforce",
        "learn",
        "start.xyz",
        "--calculator=teacher.py:Moody",
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not Path("model.calls/0007/label.xyz").exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    # As if it had died while it filed its last result.
    last = max(Path("model.calls").glob("*/label.xyz"))
    last.rename(last.with_name("result.xyz"))
    text = Path("model.labels.xyz").read_bytes()
    Path("model.labels.xyz").write_bytes(text[: text.rindex(b"\n8\n") + 700])
    finished = [int(file.parent.name) for file in sorted(Path("model.calls").glob("*/[lr]*.xyz"))]
    model = symmforce.learn("start.xyz", "teacher.py:Moody", "model.safetensors", resume=True, tolerance=0.2)
    labels = ase.io.read("model.labels.xyz", ":")
    assert [atoms.info["learn_call"] for atoms in labels][: len(finished)] == finished
    assert len({atoms.positions.tobytes() for atoms in labels}) == len(labels) > len(finished)
    assert (model.metadata["learning"]["stopped"], ase.io.read("model.md.xyz").info["step"]) == (
        "converged",
        600,
    )
    assert Path("model.calls/0001/note.txt").read_text() != str(os.getpid())


@pytest.mark.parametrize("is_last_run", [False, True])
def test_dynamics_go_on_from_where_they_were_stopped(is_last_run):
    def stop(progress):
        is_recording = Path("m.md.xyz").exists()
        if is_recording == is_last_run and 1200 <= (progress.simulated_fs or 0) < 2400:
            stopped.append(progress.simulated_fs)
            raise KeyboardInterrupt

    stopped, shown = [], []
    with pytest.raises(KeyboardInterrupt):
        symmforce.learn(alloy(), EMT, "m.safetensors", tolerance=0.1, progress=stop, **MD)
    with pytest.warns(DataWarning, match="learn has not yet tested it"):
        assert symmforce.load("m.safetensors").uncertainty.committee.any()
    symmforce.learn(alloy(), EMT, "m.safetensors", resume=True, progress=shown.append)
    assert next(each.simulated_fs for each in shown if each.simulated_fs is not None) > stopped[0] - 100
    assert [atoms.info["step"] for atoms in ase.io.read("m.md.xyz", ":")] == list(range(0, 601, 20))


@pytest.mark.parametrize("task", ["properties", "melt"])
def test_every_call_on_an_antiferromagnet_has_its_moments(task):
    class Stopping(EMT):
        def calculate(self, atoms, *arguments):
            moments.append(atoms.get_initial_magnetic_moments())
            if len(moments) == 9:
                raise KeyboardInterrupt
            super().calculate(atoms, *arguments)

    moments, start = [], bulk("Ni", cubic=True)
    start.set_initial_magnetic_moments([0.6, -0.6, -0.6, 0.6])
    with pytest.raises(KeyboardInterrupt):
        symmforce.learn(start, Stopping, task=task, **TINY)
    assert all(set(each) == {0.6, -0.6} and abs(each.sum()) < 0.7 for each in moments)


@pytest.mark.filterwarnings("ignore::symmforce.DataWarning")
@pytest.mark.parametrize("task", ["md", "relax", "neb", "properties", "with a baseline"])
def test_no_learned_model_holds_a_coordinate_a_smiles_or_a_folder(task, tmp_path):
    cluster = Atoms("Cu3", [[0, 0, 0], [2.3, 0, 0], [1.1, 2, 0]])
    starts = (
        [cluster, Atoms(cluster, positions=cluster.positions * [1, 0.2, 1] * [2, 1, 1])]
        if task == "neb"
        else cluster
    )
    options = {"baseline": f"{tmp_path}/teacher.py:Moody"} if " " in task else {"task": task}
    options |= {"temperature": 300, "steps": 100, "max_labels": 8}
    with suppress(SimulationError):
        symmforce.learn(starts, f"{tmp_path}/teacher.py:Moody", tmp_path / "m.safetensors", **options, **TINY)
    contents = Path("m.safetensors").read_bytes()
    assert not any(word in contents for word in (b"positions", b"smiles", tmp_path.name.encode()))


def ask(moods, calculator="teacher.py:Moody", **calling):
    queries = [Query.of(Atoms(alloy(seed), info={"mood": mood})) for seed, mood in enumerate(moods)]
    with Teacher(CalculatorSource(calculator), **calling) as teacher:
        return LabelStore(Path("labels.xyz"), Path("calls"), teacher).ask(queries, lambda label: None)


def test_a_run_that_leaps_out_of_its_data_has_that_frame_labelled_and_no_known_one(monkeypatch):
    """Within ten steps, the hot crystal has left the seeds far behind."""
    monkeypatch.setattr(SamplingTask, "wild", 1.0)
    conditions = {"temperature": 6000, "timestep": 5, "steps": 10, "max_uncertainty": 0.3, "tolerance": 0.2}
    symmforce.learn(bulk("Cu", cubic=True).repeat(2), "emt", "m.safetensors", **TINY, **conditions)
    labels = ase.io.read("m.labels.xyz", ":")
    picked = next(label for label in labels if label.info["learn_reason"] == "uncertain")
    assert abs(picked.positions - labels[0].positions).max() > 0.4


def test_a_call_that_fails_costs_its_frame_alone():
    with pytest.warns(DataWarning) as caught:
        labels = ask(["raises", "nan", "unconverged", "fine"])
        labels += ask(["hangs", "crashes", "fine"], workers=3, timeout=15)
    assert [label.info["learn_call"] for label in labels] == [4, 7]
    messages = " ".join(str(warning.message) for warning in caught)
    for cause in ("RuntimeError: no SCF", "NaN", "did not converge", "took over 15 s", "status 3"):
        assert cause in messages
    assert len(list(Path("calls").glob("*/note.txt"))) == 7 and Path.cwd().joinpath("calls").exists()


def test_threads_share_no_calculator():
    with ThreadPoolExecutor(4) as pool:
        labels = ask(["fine"] * 12, EMT(), executor=pool)
    assert len(labels) == 12
    for label in labels:
        np.testing.assert_allclose(label.arrays["forces"], EMT().get_forces(label), atol=1e-7)


def test_executorlib_runs_the_calls():
    executorlib = pytest.importorskip("executorlib")
    with executorlib.SingleNodeExecutor(max_workers=2) as executor:
        assert len(ask(["fine", "fine"], executor=executor, timeout=100)) == 2
    assert Path("calls/0001/note.txt").read_text() != str(os.getpid())


def test_a_teacher_that_never_answers_ends_the_run():
    class Broken(EMT):
        def calculate(self, *arguments):
            raise RuntimeError("no licence")

    with pytest.warns(DataWarning), pytest.raises(SimulationError, match=r"calls failed.* no licence"):
        symmforce.learn(alloy(), Broken, **MD)


def test_unphysical_structures_are_known():
    crystal = bulk("Cu", cubic=True)
    crushed, blown = crystal.copy(), Atoms(crystal, cell=2 * crystal.cell)
    crushed.positions[0] = crystal.positions[1] + 0.7
    lost = Atoms(crystal, positions=np.nan * crystal.positions)
    assert list(map(Plausibility([crystal]), (alloy(), crushed, blown, lost))) == [False, True, True, True]


def test_bad_arguments_are_refused_before_any_call():
    for message, options in {
        "FILE.py:NAME": {"calculator": "Morse"},
        "defines no Nothing": {"calculator": "teacher.py:Nothing"},
        "cannot be made": {"calculator": "missing.py:make"},
        "one of ASE's": {"calculator": lambda: 3},
        "task must be one of": {"task": "dance"},
        "needs the path's two ends": {"task": "neb"},
        "needs a thermostat": {"pressure": 0},
        "did you mean max_labels": {"max_label": 5},
        "cannot be changed": {"init": symmforce.train(alloy_frames(2), preset="g1", epochs=1), "hidden": 3},
    }.items():
        with pytest.raises(InputError, match=message):
            symmforce.learn(alloy(), output="m.safetensors", **{"calculator": EMT} | options)
    assert not list(Path().glob("m.*"))


class Counting(EMT):
    """It spoils the calls whose numbers are in `wrong` or `failing`, and adds `shift` eV/atom to all."""

    def __init__(self, wrong=(), failing=(), shift=0.0):
        super().__init__()
        self.wrong, self.failing, self.shift, self.calls = wrong, failing, shift, []

    def calculate(self, atoms, *arguments):
        self.calls.append(atoms.info["learn_reason"])
        if len(self.calls) in self.failing:
            raise RuntimeError("no SCF")
        super().calculate(atoms, *arguments)
        shift = self.shift + 3 * (len(self.calls) in self.wrong)
        self.results["free_energy"] = self.results["energy"] = self.results["energy"] + shift * len(atoms)


@pytest.mark.parametrize("wrong", [2, 8], ids=["a seed", "a later label"])
def test_a_label_that_does_not_hold_up_is_set_aside(wrong):
    with pytest.warns(DataWarning, match=f"{wrong:04}/set-aside.xyz: this label is set aside"):
        model = symmforce.learn(alloy(), Counting([wrong]), "m.safetensors", tolerance=0.08, **MD)
    assert (model.metadata["learning"]["stopped"], model.metadata["learning"]["set_aside"]) == (
        "converged",
        1,
    )
    frames = ase.io.read("m.md.xyz", ":")
    assert (
        max(abs(atoms.get_potential_energy() - EMT().get_potential_energy(atoms)) for atoms in frames)
        < 8 * 0.03
    )


def test_a_failed_call_of_the_final_test_is_replaced_without_another_fit():
    plain = Counting()
    expected = symmforce.learn(alloy(), plain, tolerance=0.08, **MD).metadata["learning"]
    with pytest.warns(DataWarning, match="no SCF"):
        found = symmforce.learn(alloy(), Counting(failing=[len(plain.calls)]), tolerance=0.08, **MD).metadata[
            "learning"
        ]
    assert (found["trained_on"], found["labels"], found["failures"]) == (
        expected["trained_on"],
        expected["labels"],
        1,
    )


def test_a_run_goes_on_only_with_its_own_calculator_and_sizes():
    options = MD | {"tolerance": 1e-5}
    with pytest.warns(DataWarning, match="max_labels"):
        symmforce.learn(alloy(), Counting(), "m.safetensors", max_labels=3, **options)
    kept = {
        name: Path(name).read_bytes() for name in ("m.labels.xyz", "m.calls/options.json", "m.safetensors")
    }
    with pytest.raises(InputError, match="was begun with another calculator"):
        symmforce.learn(alloy(), Counting(shift=0.9), "m.safetensors", resume=True, max_labels=5)
    with pytest.raises(InputError, match="it has hidden = 8"):
        symmforce.learn(alloy(), teacher := Counting(), "m.safetensors", resume=True, max_labels=5, hidden=5)
    assert not teacher.calls and kept == {name: Path(name).read_bytes() for name in kept}
    with pytest.warns(DataWarning, match="max_labels = 4"):
        symmforce.learn(alloy(), teacher, "m.safetensors", resume=True, max_labels=4)
    assert len(teacher.calls) == 1


def test_a_wrong_energy_fails_a_test_whose_forces_are_right(trained):
    model = symmforce.learn(
        alloy(rattle=0.03), Counting(shift=0.5), init=trained, tolerance=0.15, temperature=300, steps=200
    )
    assert model.predict(alloy())[0]["energy"] == pytest.approx(
        labelled(alloy()).get_potential_energy() + 4, abs=0.2
    )


def test_a_cold_alloy_that_accepts_no_swap_is_still_learned_in_other_orders():
    ordered = bulk("Cu", a=3.71, cubic=True)
    ordered.symbols[0] = "Au"
    ordered *= 2
    model = symmforce.learn(ordered, EMT, **MD | {"swap": "Cu,Au", "temperature": 100, "steps": 100})
    pair = [ordered, mixed(ordered, "Cu,Au", 1.0, np.random.default_rng(5))]
    cost = np.diff([labelled(atoms).get_potential_energy() for atoms in pair])
    assert np.diff([found["energy"] for found in model.predict(pair)]) == pytest.approx(cost, rel=0.15)
