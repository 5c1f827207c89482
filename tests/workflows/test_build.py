"""`build`."""

import json
from collections import Counter
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS
from helpers import command_line

import symmforce
from symmforce import InputError
from symmforce.data.neighbors import find_neighbors


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_solution_has_its_density_its_charge_and_whole_molecules_apart(monkeypatch, capsys):
    words = ["build", "O:30,[Na+]:2,[Cl-]:1,[2H]O[2H]:2", "--density", "1.1", "-o", "brine.xyz"]
    command_line(words, monkeypatch, capsys)
    atoms = ase.io.read("brine.xyz")
    assert atoms.get_chemical_formula() == "H64ClNa2O32" and atoms.pbc.all() and atoms.info["charge"] == 1
    assert atoms.get_masses().sum() * 1.66054 / atoms.get_volume() == pytest.approx(1.1, rel=1e-4)
    assert np.isclose(atoms.get_masses(), 2.014, atol=0.01).sum() == 4
    center, neighbor = neighbor_list("ij", atoms, 1.45)
    assert Counter(atoms.numbers[center] + atoms.numbers[neighbor]) == {9: 128}
    assert atoms.get_distances(0, [1, 2]).max() < 1


@pytest.mark.parametrize(("recipe", "measured"), [("O:40", 1.0), ("CCO:20", 0.79), ("ClC(Cl)Cl:20", 1.49)])
def test_the_guess_of_a_density_is_near_the_liquids(recipe, measured):
    atoms = symmforce.build(recipe)
    assert atoms.get_masses().sum() * 1.66054 / atoms.get_volume() == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(("recipe", "density", "size"), [("[Ar]:64", 1.35, 1), ("ClC(Cl)(Cl)Cl:20", 1.59, 5)])
def test_large_atoms_keep_their_distance(recipe, density, size):
    first, second, _ = find_neighbors(symmforce.build(recipe, density=density), 2.75)
    assert (first // size == second // size).all()


def test_a_molten_metal_is_packed():
    melt = symmforce.build("[Cu]:60", density=8.0)
    assert melt.cell.volume == pytest.approx(791.4, rel=1e-3) and "multiplicity" not in melt.info


def test_two_ends_share_one_solvent_and_keep_their_state():
    first = symmforce.build("CC[O]")
    last = first.copy()
    last.set_dihedral(3, 0, 1, 2, 0, indices=[2, 6, 7])
    one, other = symmforce.build([first, last], solvent="O:32", density=1.0)
    np.testing.assert_array_equal(one.positions[8:], other.positions[8:])
    assert other.get_dihedral(3, 0, 1, 2) % 359.9 < 0.1 and one.info["multiplicity"] == 2


@pytest.mark.parametrize(
    ("crystal", "face", "names"),
    [
        (bulk("Pt", cubic=True), "111", ["top", "bridge", "fcc", "hcp"]),
        (bulk("Cu"), (1, 0, 0), ["top", "bridge", "hollow"]),
        (bulk("Ni"), "110", ["top", "bridge 1", "bridge 2", "hollow"]),
        (bulk("Ru"), "0001", ["top", "bridge", "fcc", "hcp"]),
        (bulk("MgO", "rocksalt", a=4.21), "100", ["top Mg", "top O", "bridge MgO", "hollow Mg2O2"]),
    ],
)
def test_each_distinct_site_comes_once_with_the_molecule_upright_on_it(crystal, face, names):
    frames = symmforce.build(crystal, surface=face, adsorbate="[C-]#[O+]")
    assert sorted(atoms.info["site"] for atoms in frames) == sorted(names)
    for atoms in frames:
        assert atoms.symbols[-2:].get_chemical_formula() == "CO"
        assert atoms.positions[-1, 2] - atoms.positions[-2, 2] > 1.1
        assert 1.3 < atoms.get_distances(-2, range(len(atoms) - 2), mic=True).min() < 2.6
        fixed = atoms.constraints[0].index
        assert atoms.positions[fixed, 2].max() < np.delete(atoms.positions[:, 2], fixed).min()


def test_a_radical_binds_by_its_unpaired_electron():
    top = symmforce.build(bulk("Cu"), surface="111", adsorbate="C[O]")[0]
    assert top.symbols[top.get_tags() == 0][0] == "O" and top.get_initial_magnetic_moments().sum() == 1


@pytest.mark.parametrize(
    ("what", "options", "message"),
    [
        ("O:64", {"density": 4}, "cannot be packed"),
        ("CCCCCCCCCCCC:2", {"density": 0.75}, "touch its image"),
        ("O:64,Xx:1", {}, "must be a SMILES and a count"),
        ("O:0", {}, "count above 0"),
        ("O:99999999", {}, "past the limit"),
        ("CCO", {"density": 1}, "density is for a liquid"),
        (bulk("Cu"), {"solvent": "O:8"}, "is periodic"),
        (bulk("Cu"), {"surface": "11"}, "Miller indices"),
        (bulk("Cu"), {"surface": "111", "adsorbate": "[OH-]"}, "must be neutral"),
        ("CCO", {"surface": "111"}, "is no crystal"),
    ],
)
def test_what_cannot_be_built_is_refused(what, options, message):
    with pytest.raises(InputError, match=message):
        symmforce.build(what, "built.xyz", **options)
    assert not Path("built.xyz").exists()


def test_every_command_takes_a_smiles(monkeypatch, capsys):
    symmforce.train(Path(__file__).parents[2] / "data/ethanol.xyz", epochs=1, preset="fast").save(
        "m.safetensors"
    )
    command_line(["predict", "m.safetensors", "CCO", "-o", "found.xyz"], monkeypatch, capsys)
    assert ase.io.read("found.xyz").get_chemical_formula() == "C2H6O"
    assert len(symmforce.relax("m.safetensors", "CCO", fmax=100, max_uncertainty=1e6)[0]) == 9


def test_learning_ranks_a_slabs_sites_as_the_teacher_does(monkeypatch, capsys):
    bulk("Pt", a=3.92).write("Pt.cif")
    command_line(
        ["build", "Pt.cif", "--surface", "111", "--adsorbate", "[Au]", "-o", "sites.xyz"], monkeypatch, capsys
    )
    frames = ase.io.read("sites.xyz", ":")
    ase.io.write("sites.xyz", [frames[0], frames[2]])
    answer = symmforce.learn("sites.xyz", EMT(), "m.safetensors", task="relax").metadata["learning"]["answer"]

    def relaxed(site):
        slab = fcc111("Pt", (2, 2, 4), a=3.92, vacuum=7)
        slab.set_constraint(FixAtoms(range(8)))
        if site:
            add_adsorbate(slab, "Au", 2.3, site)
        slab.calc = EMT()
        BFGS(slab, logfile=None).run(0.002)
        return slab.get_potential_energy()

    alone = relaxed(None) + EMT().get_potential_energy(Atoms("Au"))
    assert answer["best_site"] == "fcc" and json.dumps(answer)
    assert answer["sites"]["fcc"]["value"] == pytest.approx(relaxed("fcc") - alone, abs=0.01)
    top = answer["sites"]["top"]
    assert top["value"] == pytest.approx(relaxed("fcc" if top["note"] else "ontop") - alone, abs=0.02)
