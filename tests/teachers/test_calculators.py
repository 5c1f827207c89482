"""Calculators with the habits of real ones: each must give the right label, from one run."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import ase.io
import numpy as np
import psutil
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.espresso import Espresso, EspressoProfile
from ase.stress import voigt_6_to_full_3x3_stress
from helpers import TINY, alloy, alloy_frames, command_line

import symmforce
from symmforce import DataWarning, InputError
from symmforce.teachers.named import NAMED
from symmforce.teachers.processes import kill_with_descendants, start_apart
from symmforce.teachers.query import Query
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.store import LabelStore
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.learn import student


@pytest.fixture(autouse=True)
def briefly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(student, "ROUND_STEPS", 10)
    monkeypatch.setattr(student, "ROUND_EPOCHS", 1)


def ask(calculator, *structures):
    with Teacher(CalculatorSource(calculator)) as teacher:
        store = LabelStore(Path("labels.xyz"), Path("calls"), teacher)
        return store.ask(list(map(Query.of, structures or [alloy()])), lambda label: None)


class OnRequest(Calculator):
    """It computes only what it is asked for, and its `energy` is not the one that the forces belong to."""

    implemented_properties = ("energy", "free_energy", "forces", "stress")
    runs = 0

    def calculate(self, atoms, properties, system_changes):
        self.runs += 1
        self.results = {name: EMT().get_property(name, atoms) for name in properties}
        self.results["energy"] = 1.1 * EMT().get_potential_energy(atoms)


class StressRaises(OnRequest):
    def calculate(self, atoms, properties, system_changes):
        if "stress" in properties:
            raise NotImplementedError
        super().calculate(atoms, properties, system_changes)


def test_one_run_gives_the_stress_and_the_free_energy():
    (label,) = ask(calculator := OnRequest())
    assert calculator.runs == 1
    assert label.info["energy"] == pytest.approx(EMT().get_potential_energy(alloy()))
    assert symmforce.read("labels.xyz")[0].get_stress() == pytest.approx(EMT().get_stress(alloy()), abs=1e-7)


def test_a_teacher_without_stress_labels_but_relaxes_no_cell():
    assert "stress" not in ask(StressRaises)[0].info
    with pytest.raises(InputError, match="gives no stress"):
        symmforce.learn(alloy(), StressRaises, task="relax", cell="full", **TINY)


def test_a_calculator_is_made_in_the_folder_of_each_call():
    class Settled(EMT):
        def __init__(self):
            super().__init__()
            self.folder = Path.cwd()

        def calculate(self, *arguments):
            (self.folder / "ran").touch()
            super().calculate(*arguments)

    ask(Settled, alloy(0), alloy(1))
    assert len(list(Path("calls").glob("*/ran"))) == 2


def test_quantum_espresso_is_told_to_print_forces_and_stress():
    profile = EspressoProfile(f'"{sys.executable}" -c pass', ".")
    with pytest.warns(DataWarning, match="call failed"):
        ask(Espresso(profile=profile, pseudopotentials={"Cu": "Cu.upf", "Au": "Au.upf"}))
    written = "".join(Path("calls/0001/espresso.pwi").read_text().lower().split())
    assert "tprnfor=.true." in written and "tstress=.true." in written


def test_an_output_that_our_reader_drops_is_no_label():
    class Credulous(EMT):
        converged = True

        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            Path("orca.out").write_text(
                "* O R C A *\nFINAL SINGLE POINT ENERGY -1.0 (SCF not fully converged!)\n"
            )

    with pytest.warns(DataWarning, match="did not converge"):
        assert not ask(Credulous)


class Ionic(EMT):
    """Its energy is 5 eV higher for each unit of the charge that it reads in the given way."""

    def __init__(self, way, **arguments):
        super().__init__()
        self.way = way
        self.parameters |= arguments

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        ways = {"info": atoms.info.get("charge", 0), "atoms": atoms.get_initial_charges().sum()}
        charge = (ways | {"own": self.parameters.get("charge")}).get(self.way, 0)
        self.results["free_energy"] = self.results["energy"] = self.results["energy"] + 5 * charge


@pytest.mark.filterwarnings("ignore:learning stopped")
@pytest.mark.parametrize(
    ("way", "arguments", "given"),
    [
        ("info", {}, {"info": {"total_charge": 1}}),
        ("info", {}, {"charges": [1, 0, 0]}),
        ("atoms", {}, {"info": {"charge": 1}}),
        ("own", {"charge": 1}, {}),
    ],
)
def test_a_label_is_of_the_charge_that_it_is_filed_with(way, arguments, given):
    start = Atoms(molecule("H2O"), **given)
    symmforce.learn(start, Ionic(way, **arguments), "m", task="relax", max_labels=1, **TINY)
    label = ase.io.read("m.labels.xyz")
    assert label.info["charge"] == 1
    assert label.get_potential_energy() == pytest.approx(EMT().get_potential_energy(start) + 5)


@pytest.mark.parametrize(
    ("calculator", "message"), [(EMT(), "ignores"), (Ionic("own", charge=0), "is set to 0")]
)
def test_a_teacher_that_computes_another_charge_is_refused(calculator, message):
    with pytest.raises(InputError, match=message):
        symmforce.learn(Atoms(molecule("H2O"), info={"charge": 1}), calculator, task="relax", **TINY)


def test_a_teacher_that_corrects_a_barrier_must_compute_its_charge(trained):
    ends = [Atoms("Cu3", [[0, 0, 0], [2.3, 0, 0], [1.1, side, 0]], info={"charge": 1}) for side in (2, 1)]
    for calculator, message in (EMT(), "ignores"), (Ionic("own", charge=0), "is set to 0"):
        with pytest.raises(InputError, match=message), warnings.catch_warnings(action="ignore"):
            symmforce.barrier(trained, *ends, calculator=calculator)


def test_a_baseline_that_hangs_is_given_up():
    Path("stuck.py").write_text(SPAWNS)
    with pytest.warns(DataWarning, match="took over 1 s"):
        model = symmforce.train(alloy_frames(8), baseline="stuck.py:Slow", timeout=1, epochs=1, **TINY)
    assert model.metadata["options"]["borrowing"]["frames"] == 0


def test_a_full_disk_is_no_failure_of_the_teacher():
    class Full(EMT):
        def calculate(self, *arguments):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(InputError, match="no space is left"):
        ask(Full)
    assert not list(Path("calls").glob("*/failure.txt"))


def test_a_whole_stress_tensor_in_single_precision_becomes_six_numbers():
    class Whole(EMT):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["stress"] = voigt_6_to_full_3x3_stress(self.results["stress"]).astype("float32")

    atoms = CalculatorSource(Whole).label(alloy(), Path())
    assert atoms.info["stress"] == pytest.approx(EMT().get_stress(alloy()), rel=1e-6)


@pytest.mark.parametrize("name", [name for name in NAMED if name not in ("gpaw", "pyscf")])
def test_each_named_calculator_labels_a_crystal(name):
    if not find_spec(NAMED[name].package):
        pytest.skip(f"needs {NAMED[name].package}")
    atoms = bulk("C", cubic=True)
    atoms.rattle(0.05, seed=0)
    with warnings.catch_warnings(action="ignore"):
        (label,) = ask(name, atoms.copy())
        atoms.calc = NAMED[name].make()
        assert label.arrays["forces"] == pytest.approx(atoms.get_forces(), abs=1e-3)
        assert label.info["stress"] == pytest.approx(atoms.get_stress(voigt=False), abs=1e-4)


def test_what_a_calculator_prints_stays_out_of_the_json(trained, monkeypatch, capsys):
    Path("loud.py").write_text(
        "from ase.calculators.emt import EMT\ndef make():\n    print('Hi')\n    return EMT()"
    )
    trained.save("model.safetensors")
    crystal = bulk("Cu", a=3.7, cubic=True).repeat(2)
    ase.io.write("ends.xyz", [crystal[1:], crystal[np.arange(len(crystal)) != 1]])
    command = ["barrier", "model.safetensors", "ends.xyz", "--calculator", "loud.py:make", "--json"]
    assert json.loads(command_line(command, monkeypatch, capsys).out)["barrier"]["value"] > 0.1


SPAWNS = """
import subprocess, sys
from importlib.util import find_spec
from pathlib import Path
from ase.calculators.emt import EMT

class Slow(EMT):
    def calculate(self, *arguments):
        program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
        Path("pid.part").write_text(str(program.pid))
        Path("pid.part").rename("pid")
        program.wait()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("flags", [[], ["--timeout=100"]], ids=["in process", "apart"])
def test_a_killed_run_leaves_no_program_running(flags):
    Path("teacher.py").write_text(SPAWNS)
    ase.io.write("start.xyz", alloy())
    command = [
        sys.executable,
        "-m",
        "symmforce",
        "learn",
        "start.xyz",
        "--calculator=teacher.py:Slow",
        *flags,
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (note := Path("model.calls/0001/pid")).exists():
            assert process.poll() is None
            time.sleep(0.05)
        program = psutil.Process(int(note.read_text()))
        process.send_signal(signal.SIGKILL)
    for _ in range(600):
        with suppress(psutil.NoSuchProcess):
            if program.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
                continue
        return
    pytest.fail("the teacher's program is still running")


def test_a_timeout_ends_the_programs_where_the_system_hides_their_environment(monkeypatch):
    monkeypatch.setattr(psutil.Process, "environ", lambda _: {})
    child = "subprocess.Popen([sys.executable, '-c', 'input()'])"
    script = f"import subprocess, sys; print({child}.pid, flush=True); input()"
    with start_apart(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        program = psutil.Process(int(process.stdout.readline()))
        kill_with_descendants(process)
        assert process.stdout.read() == b""  # The pipe closes only once both have ended.
    with suppress(psutil.NoSuchProcess):
        assert program.status() != psutil.STATUS_SLEEPING
