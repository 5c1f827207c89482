"""Every long command goes on with the inputs that it began with, and with no others."""

import json
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from helpers import TINY, alloy_frames, command_line

import symmforce
from symmforce import InputError
from symmforce.runs.journal import Journal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CRYSTAL = bulk("Cu", a=3.7, cubic=True)
ENDS = [CRYSTAL.repeat(2)[np.arange(32) != site] for site in (0, 1)]


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def variants_of(atoms):
    moved, strained, golden, heavy, magnetic, fixed = (atoms.copy() for _ in range(6))
    moved.positions[0] += 0.01
    strained.set_cell(1.01 * atoms.cell, scale_atoms=True)
    golden.numbers[:] = 79
    heavy.set_masses(2 * atoms.get_masses())
    magnetic.set_initial_magnetic_moments([1] * len(atoms))
    fixed.set_constraint(FixAtoms([0]))
    return moved, strained, golden, heavy, magnetic, fixed


def other_model(model):
    other = deepcopy(model)
    other.mlp.output.data *= 1.1
    return other


# Each command has a function, its last structure, and other values of its fixed inputs.
COMMANDS = {
    "md": (
        lambda model, last, **more: symmforce.md(model, last, "run.xyz", steps=2, **more),
        ENDS[1],
        {"repeat": 2},
    ),
    "barrier": (
        lambda model, last, **more: symmforce.barrier(model, ENDS[0], last, "page.html", **more),
        ENDS[1],
        {"images": 3},
    ),
    "melt": (
        lambda model, last, **more: symmforce.melt(model, last, "page.html", **more),
        CRYSTAL,
        {"pressure": 1, "seed": 1},
    ),
    "properties": (
        lambda model, last, **more: symmforce.properties(model, last, "page.html", **more),
        CRYSTAL,
        {"supercell": 10, "symprec": 0.1, "max_temperature": 500},
    ),
    "learn": (
        lambda model, last, **more: symmforce.learn(
            [ENDS[0], last], EMT, "m", init=model, **{"task": "neb", "data": alloy_frames(2)} | more
        ),
        ENDS[1],
        {"task": "relax", "data": alloy_frames(2, 5), "baseline": "emt"},
    ),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_goes_on_with_its_own_inputs_alone(command, trained, monkeypatch):
    def write_and_stop(journal):
        write(journal)
        raise KeyboardInterrupt

    write = Journal.write
    monkeypatch.setattr(Journal, "write", write_and_stop)
    run, last, others = COMMANDS[command]
    with suppress(KeyboardInterrupt):
        run(trained, last)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    changes = [(other_model(trained), last, {}), *((trained, each, {}) for each in variants_of(last))]
    for model, atoms, options in changes + [(trained, last, {name: others[name]}) for name in others]:
        with pytest.raises(InputError, match=r"with another|for these atoms"):
            run(model, atoms, resume=True, **options)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with suppress(KeyboardInterrupt):
        run(trained, last, resume=True)


def test_a_fit_goes_on_with_its_own_inputs_alone(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("symmforce.workflows.borrow.run.try_baseline", stop)
    given = {"data": alloy_frames(4), "baseline": "emt", "pool_start": ENDS[0], "output": "m", "resume": True}
    with suppress(KeyboardInterrupt):
        symmforce.train(**given, **TINY)
    for change in (
        {"data": alloy_frames(5)},
        {"baseline": "ase.calculators.lj:LennardJones"},
        {"pool_start": ENDS[1]},
    ):
        with pytest.raises(InputError, match="with another"):
            symmforce.train(**given | change, **TINY)


def test_files_of_one_name_in_two_folders_get_two_pages_and_no_call_is_lost(trained, monkeypatch, capsys):
    trained.save("m.safetensors")
    for folder, scale in ("A", 1.0), ("B", 1.01):
        Path(folder).mkdir()
        for name, atoms in zip("ab", deepcopy(ENDS), strict=True):
            atoms.set_cell(scale * atoms.cell, scale_atoms=True)
            atoms.write(f"{folder}/{name}.xyz")

    def page_of(folder, *flags):
        words = ["barrier", "m.safetensors", f"{folder}/a.xyz", f"{folder}/b.xyz", *flags]
        return command_line(words, monkeypatch, capsys).err.split()[-1]

    assert page_of("A", "--calculator", "emt") == "m.a-b.barrier.html"
    calls = Path("m.a-b.barrier.journal.json").read_text()
    assert sum(name.startswith("teacher") for name in json.loads(calls)) == 3
    assert page_of("B") == page_of("B", "--resume") == "m.a-b.barrier-2.html"
    assert page_of("A") == "m.a-b.barrier.html"
    assert Path("m.a-b.barrier.journal-2.json").read_text() == calls
