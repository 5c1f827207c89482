import copy
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from data.reading_helpers import alloy_frames, as_text, assert_same_frames, dimer, saved

import symmforce
from symmforce import InputError
from symmforce.data.reading import describe_keys, load_frames
from symmforce.options.reading import DataOptions


def test_joined_files_may_change_keys_and_columns(tmp_path):
    text = dimer("energy=1 config_type=300") + dimer("REF_energy=2", ":frc:R:3", "1 2 3") + dimer("")
    path = saved(tmp_path, text)
    frames = load_frames([path, Atoms("H", info={"energy": 4, "free_energy": 5})])
    assert [frame.energy for frame in frames] == [1, 2, None, 4]
    assert [frame.config_type for frame in frames] == ["300", "", "", ""]
    assert frames[2].location == f"{path}, frame 3"
    assert describe_keys(frames) == [
        f"{path}: energy from energy (1) and REF_energy (1), forces from frc (1), no stress",
        "frames: energy from energy (1), no forces, no stress",
    ]


def test_fixed_atoms_keep_their_forces(tmp_path):
    fixed = alloy_frames()
    for atoms in fixed:
        atoms.set_constraint(FixAtoms([0]))
    assert_same_frames(symmforce.read(fixed), alloy_frames())
    assert_same_frames(symmforce.read(saved(tmp_path, as_text(fixed))), alloy_frames())


def test_atoms_in_memory_are_converted_but_not_modified():
    atoms = Atoms("Cu2", [[0, 0, 0], [0, 0, 0.25]], info={"REF_energy": 2.0})
    atoms.arrays["REF_forces"] = np.ones((2, 3))
    (frame,) = load_frames(atoms, DataOptions(length_unit="nm"))
    assert (frame.energy, frame.forces[0, 0], frame.atoms.positions[1, 2]) == pytest.approx((2, 0.1, 2.5))
    assert (atoms.info, atoms.arrays["REF_forces"][0, 0], atoms.positions[1, 2]) == (
        {"REF_energy": 2},
        1,
        0.25,
    )


def test_a_live_calculator_gives_only_what_it_has_for_these_atoms():
    atoms = alloy_frames(1)[0]
    atoms.calc = EMT()
    assert load_frames(atoms)[0].keys == {}
    assert atoms.calc.results == {}
    energy = atoms.get_potential_energy()
    assert load_frames(atoms)[0].energy == energy
    atoms.positions[0] += 0.01
    with pytest.raises(InputError, match=r"frames, frame 1: .*stale"):
        load_frames(atoms)


def test_info_that_contradicts_the_calculator_is_refused():
    atoms = alloy_frames(1)[0]
    atoms.info["energy"] = 7.0
    with pytest.raises(InputError, match="energy and calculator_energy differ"):
        load_frames(atoms)
    assert load_frames(atoms, DataOptions(energy_key="energy"))[0].energy == 7


@pytest.fixture
def settled(tmp_path):
    """Frames read from a file that needs both a key and a unit."""
    path = saved(tmp_path, dimer("energy=5 dft_energy=1000 gap_energy=9 weight=2") * 3)
    options = {"energy_key": "dft_energy", "energy_unit": "meV"}
    return path, options, symmforce.read(path, **options)


def test_frames_from_read_are_not_settled_twice(settled):
    path, options, frames = settled
    for again in ({}, options):
        frame = load_frames(copy.deepcopy(frames[1:]), DataOptions(**again))[0]
        assert (frame.energy, frame.weight, frame.keys) == (1, 2, {"energy": "dft_energy"})
        assert frame.location == f"{path}, frame 2"


def test_changes_after_read_count(settled):
    atoms = settled[2][0]
    atoms.info["weight"] = 3
    atoms.calc.results["energy"] -= 0.5
    atoms.arrays["REF_forces"] = np.ones((2, 3))
    (frame,) = load_frames(atoms)
    assert (frame.weight, frame.energy, frame.forces.sum()) == (3, 0.5, 6)


@pytest.mark.parametrize("late", [{"energy_key": "gap_energy"}, {"energy_unit": "Ry"}])
def test_an_option_that_comes_too_late_is_not_ignored(settled, late):
    with pytest.raises(InputError, match=r"to symmforce\.read"):
        load_frames(settled[2], DataOptions(**late))


def test_ase_can_write_frames_from_read(settled, tmp_path):
    ase.io.write(tmp_path / "again.xyz", settled[2])
    atoms = ase.io.read(tmp_path / "again.xyz")
    assert (atoms.get_potential_energy(), atoms.info["unused_energy"], atoms.info["gap_energy"]) == (1, 5, 9)


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ([], "no frames"),
        (None, "NoneType"),
        ([[]], "got list"),
        (Atoms(), "no atoms"),
        (Atoms("X"), "no element"),
    ],
)
def test_a_source_without_usable_atoms_is_refused(source, pattern):
    with pytest.raises(InputError, match=pattern):
        load_frames(source)


def test_an_unknown_option_is_refused():
    with pytest.raises(InputError, match=r"'force_key'.*forces_key"):
        symmforce.read(Atoms("H"), force_key="f")


def test_reading_does_not_import_torch():
    code = "import sys, symmforce.data.reading; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
