"""The files that people start from, each with its right atoms or its refusal."""

import numpy as np
import pytest
from data.reading_helpers import assert_refused, saved

import symmforce


def cif(group, sites, a=5.431, more=""):
    cell = "".join(f"_cell_length_{axis} {a}(2)\n" for axis in "abc")
    cell += "".join(f"_cell_angle_{name} 90\n" for name in ("alpha", "beta", "gamma"))
    columns = "".join(
        f"_atom_site_{name}\n" for name in ("label", "fract_x", "fract_y", "fract_z", "occupancy")
    )
    return f"data_x\n{cell}{more}_symmetry_space_group_name_H-M '{group}'\nloop_\n{columns}{sites}\n"


def molfile(atoms, bonds, extra="", dimensions="3D"):
    rows = [f"{x:10.4f}{y:10.4f}{z:10.4f} {symbol:3} 0  0" for symbol, x, y, z in atoms]
    rows += [f"{a:3}{b:3}  1  0" for a, b in bonds]
    counts = f"{len(atoms):3}{len(bonds):3}  0  0  0  0  0  0  0  0999 V2000"
    return "\n".join(["name", " " * 20 + dimensions, "", counts, *rows]) + f"\n{extra}M  END\n$$$$\n"


def pdb(names, residue="SER", header=""):
    rows = [
        f"ATOM  {k + 1:5} {name:4} {residue} A   1    {1.3 * k:8.3f}{0:8.3f}{0:8.3f}  1.00  0.00"
        for k, name in enumerate(names)
    ]
    return header + "\n".join(rows) + "\nEND\n"


def lammps(masses="", title="x", style="", rows="1 2 0 0 0\n2 1 1.8 1.8 0"):
    box = "".join(f"0 3.6 {axis}lo {axis}hi\n" for axis in "xyz")
    return f"{title}\n\n2 atoms\n2 atom types\n{box}\n{masses}Atoms{style}\n\n{rows}\n"


def poscar(elements="Cu Au\n", flags=("T T T", "T T T"), title="a title"):
    head = f"{title}\n1.0\n3 0 0\n0 3 0\n0 0 3\n{elements}1 1\nSelective dynamics\nDirect\n"
    return head + f"0 0 0 {flags[0]}\n0.5 0.5 0.5 {flags[1]}\n"


HYDROXYL = [("O", 0, 0, 0), ("H", 0, 0, 0.97)]
MASSES = "Masses\n\n1 63.546\n2 196.97\n\n"
LABELS = "Atom Type Labels\n\n1 Cu\n2 Au\n\n"
HYDRATE = "NA1 0 0 0 1\nCL1 0.5 0 0 1\nWat 0 0.5 0 1\nO2 0 0 0.5 1\nHO2 0 0.18 0.5 1"
PLACEHOLDER = "CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1           1\n"
RIGHT = {
    "first.cif": (cif("F d -3 m :1", "Si1 0 0 0 1"), "Si8", {}),
    "second.cif": (cif("F d -3 m :2", "Si1 0.125 0.125 0.125 1"), "Si8", {}),
    "icsd.cif": (cif("F d -3 m Z", "Si1 0.125 0.125 0.125 ?"), "Si8", {}),
    "hydrate.cif": (cif("P 1", HYDRATE, more="_chemical_formula_sum 'Cl H Na O2'\n"), "NaClO2H", {}),
    "hydroxide.cif": (
        cif("P 1", "Ho1 0 0 0 1\nO1 0 0 0.5 1\nHO1 0 0.18 0.5 1", more="_chemical_formula_sum 'H Ho O'\n"),
        "HoOH",
        {},
    ),
    "labels.data": (
        lammps(f"{LABELS}Masses\n\nAu 196.97\nCu 63.546\n\n", rows="2 Cu 0 0 0\n1 Au 1.8 1.8 0"),
        "AuCu",
        {"comment": "x"},
    ),
    "ion.sdf": (molfile(HYDROXYL, [(1, 2)], "M  CHG  1   1  -1\n"), "OH", {"charge": -1}),
    "radical.mol": (molfile(HYDROXYL, [(1, 2)], "M  RAD  1   1   2\n"), "OH", {"multiplicity": 2}),
    "serine.pdb": (pdb([" CA", " OG", " HG", "HB2", "1HB"], header=PLACEHOLDER), "COH3", {}),
    "numbers.xyz": ("2\nwater\n8 0 0 0\n1 0 0 1\n", "OH", {"comment": "water"}),
    "data.alloy": (lammps(MASSES), "AuCu", {"comment": "x"}),
    "ion.data": (
        lammps(MASSES, rows="1 2 1.0 0 0 0\n2 1 0.0 1.8 1.8 0"),
        "AuCu",
        {"comment": "x", "charge": 1},
    ),
    "remarks.lmp": (
        lammps("Masses\n\n1 12.011 # CA\n2 1.008 # HO\n\n", rows="1 2 0 0 0\n2 1 1 0 0"),
        "HC",
        {"comment": "x"},
    ),
    "start.txt": (poscar("Cu_pv Au/5f1\n"), "CuAu", {}),
    "POSCAR": (poscar("", title="Cu Au"), "CuAu", {}),
    "ion.gjf": (
        "%mem=1GB\n# HF\n\nt\n\n1,2\nO 0 0 0\n1 0 0 1 ! note\n\n",
        "OH",
        {"charge": 1, "multiplicity": 2},
    ),
    "z.com": (
        "# HF\n\nt\n\n0 1\nO1\nH2 O1 r\nH3 1 r 2 a\n\nr=1.0\na 104.5\n",
        "OH2",
        {"charge": 0, "multiplicity": 1},
    ),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("saving", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_structure_has_its_elements_and_its_state(tmp_path, name, saving):
    text, symbols, info = RIGHT[name]
    (atoms,) = symmforce.read(saved(tmp_path, saving(text), name))
    assert (str(atoms.symbols), atoms.info, atoms.has("masses")) == (symbols, info, False)
    assert atoms.pbc.all() == (name.rpartition(".")[2] not in ("sdf", "mol", "pdb", "xyz", "gjf", "com"))
    if symbols == "Si8":
        assert np.sort(atoms.get_all_distances(mic=True))[:, 1:5] == pytest.approx(2.3517, abs=1e-3)


REFUSED = {
    "half.cif": (
        cif("F m -3 m", "Cu1 0 0 0 0.5\nAu1 0 0 0 0.5"),
        "Cu1 is partly occupied.*--draw-occupancies",
    ),
    "origin.cif": (cif("F d -3 m", "Si1 0 0 0 1"), "two origins"),
    "ice.cif": (cif("P 1", "O1 0 0 0 1", more="_chemical_formula_sum 'H2 O'\n"), "its formula has H"),
    "holmium.cif": (cif("P 1", HYDRATE), "HO2, its label may mean Ho or H"),
    "stray.cif": (cif("P 1", "Fe1 0 0 0 1", more="_chemical_formula_sum Ni\n"), "which the formula lacks"),
    "cut.cif": (cif("P 1", "O1 0 0"), "no valid CIF"),
    "bare.sdf": (molfile([("C", 0, 0, 0), ("C", 0, 0, 1.5)], [(1, 2)]), "imply 6 hydrogens"),
    "flat.sdf": (molfile([("H", 0, 0, 0), ("H", 1, 0, 0)], [(1, 2)], dimensions="2D"), "flat drawing"),
    "xray.pdb": (pdb([" N", " CA", " C", " O"]), "lack their hydrogens"),
    "types.xyz": ("2\nAtoms. Timestep: 0\n1 0 0 0\n2 0 0 2\n", "--elements"),
    "types.data": (lammps(), "--elements"),
    "beads.data": (lammps("Masses\n\n1 72\n2 15.035\n\n"), "the mass 15.035"),
    "lj.data": (lammps(MASSES, title="via write_data, units = lj"), "units lj"),
    "POSCAR": (poscar(""), "--elements"),
    "flags.vasp": (poscar(flags=("T T T", "T T")), "line 11: .*three flags"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_structure_that_lacks_something_is_refused(tmp_path, name):
    assert_refused(saved(tmp_path, REFUSED[name][0], name), REFUSED[name][1])


@pytest.mark.parametrize("name", ["types.xyz", "types.data", "POSCAR"])
def test_the_option_names_numbered_types(tmp_path, name):
    (atoms,) = symmforce.read(saved(tmp_path, REFUSED[name][0], name), elements="Cu,Au")
    assert set(atoms.symbols) == {"Cu", "Au"}


def dump(columns, *rows):
    box = "ITEM: BOX BOUNDS pp pp pp\n" + "0 9\n" * 3
    atoms = "".join(f"{2 - k} {row} {1.8 * k} 0 0\n" for k, row in enumerate(rows))
    return f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\n{box}ITEM: ATOMS id {columns} x y z\n{atoms}"


@pytest.mark.parametrize(
    ("text", "elements", "symbols"),
    [
        (dump("type element mass", "1 C 63.546", "2 C 196.97"), None, "AuCu"),
        (dump("element mass", "C 12.011", "C 13.003"), None, "C2"),
        (dump("type element", "1 C", "1 C"), None, "C2"),
        (dump("type element", "1 C", "2 C"), "Cu,Au", "AuCu"),
        (dump("element", "C", "C"), "Si", "Si2"),
        (dump("typelabel", "Cu", "Au"), None, "AuCu"),
        (dump("type", "Cu", "Au"), None, "AuCu"),
        (dump("type typelabel element", "1 Cu C", "2 Au C"), None, "AuCu"),
        (dump("typelabel mass", "CA 12.011", "SH 32.06"), None, "SC"),
        (dump("mass", "63.546", "196.97"), None, "AuCu"),
    ],
)
def test_a_dump_names_its_atoms_by_what_tells_most(tmp_path, text, elements, symbols):
    (atoms,) = symmforce.read(saved(tmp_path, text, "run.lammpstrj"), elements=elements)
    assert str(atoms.symbols) == symbols
    assert atoms.positions[:, 0].tolist() == [1.8, 0]


def test_a_dump_that_leaves_its_elements_open_is_refused(tmp_path):
    assert_refused(
        saved(tmp_path, dump("type element", "1 C", "2 C"), "a.lammpstrj"), "calls all its types C"
    )
    assert_refused(saved(tmp_path, dump("typelabel", "OW", "HW"), "b.lammpstrj"), "not all elements")


def test_masses_fixed_atoms_units_and_every_record_are_kept(tmp_path):
    (slab,) = symmforce.read(saved(tmp_path, poscar(flags=(".FALSE. f F", "f .f. .true.")), "POSCAR"))
    assert slab.arrays["move_mask"].tolist() == [[False] * 3, [False, False, True]]
    text = "# HF Units=Bohr\n\nt\n\n0 1\nF -1 0 0 0\nH(Iso=2) 0 0 0 1.75\n\n"
    (acid,) = symmforce.read(saved(tmp_path, text, "a.gjf"))
    assert (acid.get_distance(0, 1), acid.get_masses()[1]) == pytest.approx((0.92606, 2.0141), abs=1e-4)
    assert acid.arrays["move_mask"].tolist() == [False, True]
    records = molfile(HYDROXYL, [(1, 2)], "M  RAD  1   1   2\nM  ISO  1   1  18\n") * 3
    assert [
        atoms.get_masses()[0] for atoms in symmforce.read(saved(tmp_path, records, "a.sdf"))
    ] == pytest.approx([17.999] * 3, abs=1e-3)
    assert len(symmforce.read(saved(tmp_path, pdb([" O", " H1"], "HOH") * 2, "a.pdb"))) == 2


def test_partly_occupied_sites_are_drawn_with_their_composition_and_apart(tmp_path):
    path = saved(tmp_path, cif("F m -3 m", "Cu1 0 0 0 0.75\nAu1 0 0 0 0.25", a=3.75), "alloy.cif")
    first, second = (symmforce.read(path, draw_occupancies=seed)[0] for seed in (0, 1))
    assert first.get_chemical_formula(empirical=True) == "AuCu3" and (first.numbers != second.numbers).any()
    split = saved(tmp_path, cif("P -1", "S1 0 0 0 1\nLi1 0.45 0.5 0.5 0.5", a=3.2), "split.cif")
    (atoms,) = symmforce.read(split, draw_occupancies=0)
    assert atoms.get_chemical_formula(empirical=True) == "LiS"
    assert np.sort(atoms.get_all_distances(mic=True))[:, 1].min() > 2


def test_the_energy_of_cp2ks_extxyz_is_in_hartree(tmp_path):
    text = '1\nLattice="3 0 0 0 3 0 0 0 3" Step=0 Time=0.0 Energy=-2.0\nLi 0 0 0\n'
    with pytest.warns(symmforce.DataWarning, match="Hartree"):
        assert symmforce.read(saved(tmp_path, text))[0].get_potential_energy() == pytest.approx(-54.42277)
