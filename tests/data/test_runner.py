import numpy as np
import pytest
from ase.units import Bohr, Hartree
from data.reading_helpers import assert_refused, saved

import symmforce

TEXT = """\
# made for a test
begin set=test
comment a dimer in a box
lattice 9 0 0
lattice 0 9 0
lattice 1 0 9
atom 0 0 0.0 Cu 0.1 0 0.01 0.02 0.03
atom 0 0 4.5 Cu -.1 0 -1D-2 -.02 -.03
energy -2.5
charge 0
end

begin position(3) element forces(3) hirshfeld
atom 0 0 0 H 0.01 0 0 7
end
"""


@pytest.mark.parametrize("name", ["input.data", "input.data.old", "train.txt"])
def test_atomic_units_are_the_default(tmp_path, name):
    crystal, atom = symmforce.read(saved(tmp_path, TEXT.replace("\n", "\r\n"), name))
    np.testing.assert_allclose(crystal.cell[2], [Bohr, 0, 9 * Bohr])
    np.testing.assert_allclose(crystal.positions[1], [0, 0, 4.5 * Bohr])
    np.testing.assert_allclose(crystal.get_forces()[1], np.array([-0.01, -0.02, -0.03]) * Hartree / Bohr)
    assert crystal.get_potential_energy() == pytest.approx(-2.5 * Hartree)
    assert crystal.info == {"set": "test", "comment": "a dimer in a box", "total_charge": 0}
    assert crystal.pbc.all()
    assert not atom.pbc.any()
    assert atom.get_forces()[0, 0] == pytest.approx(0.01 * Hartree / Bohr)
    assert atom.arrays["hirshfeld"].tolist() == [7]


@pytest.mark.parametrize(
    ("options", "energy", "length"),
    [
        ({"energy_unit": "Hartree", "length_unit": "Bohr"}, Hartree, Bohr),
        ({"energy_unit": "eV", "length_unit": "Angstrom"}, 1, 1),
        ({"length_unit": "Angstrom"}, Hartree, 1),
    ],
)
def test_a_named_unit_replaces_the_default(tmp_path, options, energy, length):
    crystal = symmforce.read(saved(tmp_path, TEXT, "input.data"), **options)[0]
    assert crystal.get_potential_energy() == pytest.approx(-2.5 * energy)
    assert crystal.positions[1, 2] == pytest.approx(4.5 * length)
    assert crystal.get_forces()[0, 0] == pytest.approx(0.01 * energy / length)


@pytest.mark.parametrize(
    ("old", "new", "pattern"),
    [
        ("7\nend", "7", "frame 2: the file is cut off"),
        ("0\nend", "0", "line 12: 'begin' before the 'end'"),
        ("lattice 0 9 0\n", "", "2 'lattice' lines"),
        ("0.02 0.03", "0.02", "line 7: 8 values after 'atom', where 9"),
        ("4.5 Cu", "4.5 Qq", "line 8: 'Qq'"),
        ("-2.5", "NaN", "line 9: not every number is finite"),
        ("charge 0", "energy 0", "line 10: a second 'energy'"),
        ("charge 0", "stress 0", "line 10: 'stress' is none of"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, old, new, pattern):
    assert_refused(saved(tmp_path, TEXT.replace(old, new), "input.data"), pattern)
