import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.constraints import FixCartesian
from ase.units import GPa
from data.reading_helpers import alloy_frames, assert_refused, assert_same_frames, dimer, saved
from hypothesis import example, given, settings
from hypothesis import strategies as st

import symmforce
from symmforce import InputError
from symmforce.data.formats import read_structures
from symmforce.data.formats.writing import write_structures
from symmforce.data.geometry import check_structure
from symmforce.data.reading import load_frames


@pytest.mark.parametrize("name", ["run@300K.traj", "run@300K.db", "mysql.traj", "data.json"])
def test_ases_own_formats_work_as_data(tmp_path, monkeypatch, name):
    ase.io.write(tmp_path / name, alloy_frames(), format=name.split(".")[1])
    monkeypatch.chdir(tmp_path)
    assert_same_frames(symmforce.read(name), alloy_frames())
    write_structures("out.xyz.gz", read_structures(name))
    assert_same_frames(ase.io.read("out.xyz.gz", ":"), alloy_frames())


def test_a_database_row_gives_its_own_keys_and_data(tmp_path):
    database = ase.db.connect(tmp_path / "data.db")
    database.write(Atoms("H"), dft_energy=-13.6, weight=2, data={"dft_forces": [[1.0, 2, 3]]})
    (frame,) = load_frames(tmp_path / "data.db")
    assert (frame.energy, frame.weight, frame.forces.tolist()) == (-13.6, 2, [[1, 2, 3]])


def varray(name, *rows):
    return f'<varray name="{name}">' + "".join(f"<v>{row}</v>" for row in rows) + "</varray>"


def test_vasprun_with_fixed_atoms_and_smearing(tmp_path):
    crystal = f"<crystal>{varray('basis', '3 0 0', '0 3 0', '0 0 3')}</crystal>"
    crystal += varray("positions", "0 0 0", ".5 .5 .5")
    energy = '<energy><i name="e_fr_energy">-7.1</i><i name="e_0_energy">-7.0</i></energy>'
    text = f"""<?xml version="1.0"?><modeling>
        <kpoints>{varray("kpointlist", "0 0 0")}{varray("weights", "1")}</kpoints>
        <atominfo><array name="atoms"><set>{"<rc><c>Cu</c></rc>" * 2}</set></array></atominfo>
        <structure name="initialpos">{crystal}{varray("selective", "F F F", "T T T")}</structure>
        <calculation><scstep>{energy}</scstep><structure>{crystal}</structure>
        {varray("forces", "1 0 0", "-1 0 0")}{varray("stress", "10 0 0", "0 10 0", "0 0 10")}{energy}
        </calculation></modeling>"""
    (frame,) = load_frames(saved(tmp_path, text, "vasprun.xml"))
    assert frame.energy == pytest.approx(-7.1)
    assert frame.forces[:, 0].tolist() == [1, -1]
    np.testing.assert_allclose(frame.labels["stress"], [-GPa] * 3 + [0] * 3)
    assert frame.atoms.arrays["move_mask"].tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("OUTCAR", "not an OUTCAR\n", "holds no energy"),
        ("vasprun.xml", "<modeling>", "the file is cut off"),
        ("run.traj", b"- of UlmASE-Trajectory\0\1", "ASE cannot read it as traj"),
        ("data.db", "not a database", "ASE cannot read it as db"),
        ("noise.bin", bytes(range(256)), "any format that ASE recognises"),
        ("empty.traj", "", "holds no frames"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, name, content, pattern):
    assert_refused(saved(tmp_path, content, name), pattern)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    assert_refused(tmp_path / "missing.db", "No such file")
    assert_refused(tmp_path, "is a directory")
    assert list(tmp_path.iterdir()) == []


def test_conflicting_labels_are_just_fields(tmp_path):
    (atoms,) = read_structures(saved(tmp_path, dimer("energy=1 dft_energy=2", ":forces:R:3", "1 2 3")))
    assert atoms.info == {"energy": 1, "dft_energy": 2}
    assert atoms.arrays["forces"].tolist() == [[1, 2, 3]] * 2
    assert atoms.calc is None


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text("aT1.e \t\n,;=\\\"'[]{}é“", max_size=6))
@example("")
@example("007")
@example("_JSON 1")
def test_any_string_is_read_back_by_us_and_by_ase(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "strings.xyz"
    info = {"note": text, "nested": {"note": text}, "step": 1}
    write_structures(path, [Atoms("H", info=info)])
    assert read_structures(path)[0].info == info
    assert ase.io.read(path).info == info


def test_every_kind_of_field_is_read_back(tmp_path):
    matrix = np.arange(9.0).reshape(3, 3)
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 1]])
    atoms.info = {"virial": matrix, "other": matrix, "six": np.arange(6.0), "one": np.ones(1), "none": None}
    atoms.arrays.update(move_mask=np.array([True, True]), site=np.array(["a", "b"]), id=np.array([2**40, 1]))
    write_structures(tmp_path / "out.xyz", [atoms])
    (again,) = read_structures(tmp_path / "out.xyz")
    np.testing.assert_equal(again.info, atoms.info)
    np.testing.assert_equal(again.arrays, atoms.arrays)


def test_constraints_and_awkward_columns_are_written(tmp_path):
    atoms = Atoms("H2", constraint=FixCartesian(1, [False, False, True]))
    atoms.arrays.update(residue=np.array(["A 1", ""]), tensor=np.ones((2, 3, 3)))
    write_structures(tmp_path / "out.xyz", [atoms, Atoms()])
    again, empty = read_structures(tmp_path / "out.xyz")
    assert again.arrays["move_mask"].tolist() == [[True, True, True], [True, True, False]]
    assert again.arrays["residue"].tolist() == ["A_1", "_"]
    assert again.arrays["tensor"].shape == (2, 9)
    assert len(empty) == 0


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = saved(tmp_path, "old")
    with pytest.raises(AttributeError):
        write_structures(path, [Atoms("H"), None])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"positions": [[0, 0, 0], [0, np.nan, 0]]}, "position of atom 2"),
        ({"positions": [[1e30, 0, 0], [0, 0, 0]]}, "position of atom 1"),
        ({"cell": [1, np.nan, 1]}, "the cell is"),
        ({"pbc": [True, False, False], "cell": [0, 1, 1]}, "no independent vector"),
        ({"pbc": [True, True, False], "cell": [[1, 1, 0], [2, 2, 0], [0, 0, 1]]}, "no independent vector"),
        ({"pbc": True, "cell": [[1, 0, 0], [0, 1, 0], [1, 1, 0]]}, "no independent vector"),
    ],
)
def test_an_impossible_structure_is_refused(fields, pattern):
    with pytest.raises(InputError, match=f"^here: .*{pattern}"):
        check_structure(Atoms("H2", **fields), "here")


def test_open_directions_need_no_cell_vector(tmp_path):
    (slab,) = read_structures(saved(tmp_path, dimer('Lattice="3 0 0 0 3 0 0 0 0" pbc="t t f"')))
    assert slab.pbc.tolist() == [True, True, False]


def test_too_many_atoms_are_refused(monkeypatch):
    monkeypatch.setattr("symmforce.data.geometry.MAX_ATOMS", 2)
    with pytest.raises(InputError, match="3 atoms are above the limit of 2"):
        check_structure(Atoms("H3"), "here")
