"""DFT codes as teachers: what their inputs hold, and what those that are installed give."""

import os
import shutil
import warnings
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.geometry import minkowski_reduce
from ase.io.espresso import read_fortran_namelist
from helpers import alloy
from hypothesis import given
from hypothesis import strategies as st

import symmforce
from symmforce import InputError
from symmforce.teachers.codes.kpoints import mean_value_mesh, mesh_for
from symmforce.teachers.query import Query
from symmforce.teachers.source import CalculatorSource
from symmforce.teachers.store import LabelStore
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.learn.resolution import smearing_for

PSEUDOPOTENTIALS = Path(os.environ.get("ESPRESSO_PSEUDO", "/usr/share/espresso/pseudo"))
NICKEL_OXIDE = """\
&CONTROL calculation='vc-relax', pseudo_dir = 'pseudo' ! relative, as people write it
/
&system
   ibrav=2, celldm(1)=7.9, nat=4, ntyp=3, nbnd = 40
   ecutwfc = 4.0d1, ecutrho=320, input_dft='pbesol', nspin=2
   starting_magnetization(2)=0.5, starting_magnetization(3)=-0.5
   lda_plus_u=.true., Hubbard_U(2)=6.2, Hubbard_U(3)=6.1
/
&ions /
ATOMIC_SPECIES
 O   16.0 O.upf
 Ni1 58.7 Ni.upf
 Ni2 58.7 Ni.upf
ATOMIC_POSITIONS crystal
 O 0 0 0
K_POINTS automatic
 2 2 2 1 1 1
"""
SILICON = f"""\
&control pseudo_dir = '{PSEUDOPOTENTIALS}' /
&system ibrav = 2, celldm(1) = 10.2, nat = 2, ntyp = 1, ecutwfc = 16 /
ATOMIC_SPECIES
 Si 28.086 Si.pz-vbc.UPF
"""
CP2K = """\
@SET BASIS SZV-MOLOPT-SR-GTH
&GLOBAL
  RUN_TYPE MD
&END GLOBAL
&FORCE_EVAL
  &DFT
    BASIS_SET_FILE_NAME BASIS_MOLOPT
    POTENTIAL_FILE_NAME GTH_POTENTIALS
    &MGRID
      CUTOFF 150
    &END
    &XC
      &XC_FUNCTIONAL PADE
      &END
    &END XC
    &SCF
      EPS_SCF 1e-7
      &OT
      &END
    &END
  &END DFT
  &SUBSYS
    &COORD
      Si 0 0 0
    &END
    &KIND Si
      BASIS_SET ${BASIS}
      POTENTIAL GTH-PADE-q4
    &END
  &END SUBSYS
&END FORCE_EVAL
"""
POTCAR = "".join(
    f" PAW_PBE {symbol}\n TITEL = PAW_PBE {symbol} 2000\n"
    f" POMASS = 1.0; ZVAL = {valence}.000\n ENMAX = {most}\n End of Dataset\n"
    for symbol, valence, most in (("Fe", 8, 268), ("Ni", 10, 270), ("O", 6, 400))
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs(name, text, atoms, **settings):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    code = CalculatorSource(name, settings=settings).examine().code
    return code.inputs(code.job_for(atoms, Path()))


def antiferromagnet():
    atoms = bulk("NiO", "rocksalt", 4.17).repeat((2, 1, 1))
    atoms.set_initial_magnetic_moments([-2, 0, 2, 0])
    return atoms


def ask(calculator, structures, **settings):
    with Teacher(CalculatorSource(calculator, settings=settings)) as teacher, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        store = LabelStore(Path("labels.xyz"), Path("calls"), teacher)
        return store.ask([Query.of(atoms.copy()) for atoms in structures], lambda label: None)


@given(st.integers(0, 999), st.floats(0.1, 0.5))
def test_every_cell_gets_a_mesh_whose_supercell_keeps_its_images_as_far_apart(seed, spacing):
    rng = np.random.default_rng(seed)
    atoms = alloy(seed, repeat=rng.integers(1, 4, 3))
    atoms.cell = (np.eye(3) + np.triu(rng.integers(-2, 3, (3, 3)), 1)) @ atoms.cell
    reduced, _ = minkowski_reduce(atoms.cell.array * mesh_for(atoms, spacing, atoms)[:, None])
    assert np.linalg.norm(reduced, axis=1).min() > 0.99 * 2 * np.pi / spacing


@pytest.mark.parametrize("edge", [6.0, 8.0, 12.0])
def test_a_shifted_mesh_has_fewer_points_and_sees_no_shell_of_images_within_its_reach(edge):
    cube, reach = bulk("Al", a=edge / 3, cubic=True).repeat(3), 23.0
    mesh = mean_value_mesh(cube, 2 * np.pi / reach)
    assert 2 * len(mesh.points()) <= mesh_for(cube, 2 * np.pi / reach, cube).prod()
    images = np.array(list(np.ndindex(9, 9, 9))) - 4
    squares = (images**2).sum(1)
    for shell in {each for each in squares if 0 < each < (reach / edge) ** 2}:
        assert np.cos(2 * np.pi * mesh.points() @ images[squares == shell].T).mean() == pytest.approx(
            0, abs=0.1
        )


@pytest.mark.parametrize("periodic", [True, False])
def test_a_slab_gets_one_k_point_across_its_vacuum(periodic):
    slab = fcc111("Si", (1, 1, 3), a=3.9, vacuum=6, periodic=periodic)
    assert inputs("pw.in", SILICON, slab, kspacing=0.25)["pw.in"].endswith("10 10 1 0 0 0\n")


@pytest.mark.parametrize("saved", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_template_of_pw_keeps_its_settings_with_their_species(saved, tmp_path):
    atoms = antiferromagnet()
    text = inputs("nio.scf", saved(NICKEL_OXIDE), atoms)["pw.in"]
    lists, _ = read_fortran_namelist(StringIO(text))
    control, system = lists["control"], lists["system"]
    assert (control["calculation"], control["tprnfor"], control["tstress"]) == ("scf", True, True)
    assert control["pseudo_dir"] == str(tmp_path / "pseudo")
    assert (system["ecutwfc"], system["ecutrho"], system["input_dft"]) == (40, 320, "pbesol")
    assert "nbnd" not in system and "celldm(1)" not in system
    # The first atom's moment is negative, so its species is the template's third.
    assert [system.get(f"hubbard_u({k})") for k in (1, 2, 3)] == [6.1, None, 6.2]
    found = ase.io.read(StringIO(text), format="espresso-in")
    assert found.positions == pytest.approx(atoms.positions)
    assert [np.sign(system[f"starting_magnetization({k})"]) for k in (1, 2, 3)] == [-1, 0, 1]


def test_an_incar_follows_the_order_of_its_potcar_and_the_charge():
    Path("POTCAR").write_text(POTCAR)
    atoms = antiferromagnet()[::-1]
    atoms.info["charge"] = 1
    incar = "SYSTEM = NiO; IBRION = 2 ! relax\nISMEAR=-5\n"
    incar += "LDAUU = 4 6.2 0 for Fe, Ni and O\nGGA = PS\nKSPACING=0.5"
    files = inputs("INCAR", incar, atoms)
    tags = dict(line.split(" = ") for line in files["INCAR"].splitlines())
    expected = {
        "IBRION": "-1",
        "ISMEAR": "0",
        "LDAUU": "6.2 0",
        "GGA": "PS",
        "MAGMOM": "2 -2 0 0",
        "NELECT": "31",
    }
    assert expected.items() <= tags.items() and tags["ENCUT"] == "520" and "KSPACING" not in tags
    assert list(ase.io.read(StringIO(files["POSCAR"]), format="vasp").symbols) == ["Ni", "Ni", "O", "O"]
    assert "Fe" not in files["POTCAR"] and files["KPOINTS"].split()[-3:] == ["6", "11", "11"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Dear colleague,", {}, "no input of pw.x, VASP or CP2K"),
        ("ENCUT = 400", {}, "POTCAR"),
        (NICKEL_OXIDE, {}, "no species of Si"),
        (SILICON, {"set": {"xc": "PBE"}}, "put xc in the file"),
        (SILICON, {"set": ["cutoff=high"]}, "positive number"),
        (SILICON, {"set": ["cutoff"]}, "NAME=VALUE"),
        (SILICON, {"command": "pw.x -in pw.in"}, "without its files"),
        (CP2K.replace("&END FORCE_EVAL", ""), {}, "an &END for each section"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_before_anything_is_written(text, options, message):
    Path("input").write_text(text)
    with pytest.raises(InputError, match=message):
        symmforce.learn(bulk("Si"), "input", "m", submit="later", **options)
    assert [path.name for path in Path().iterdir()] == ["input"]


def assert_slopes_agree(calculator, atoms, **settings):
    """Return a label, whose forces and stress must be the slopes of the labels' energies."""
    move, strain = np.random.default_rng(0).normal(0, 0.005, (len(atoms), 3)), np.diag([0.004, 0.002, 0.003])
    strain[0, 1] = strain[1, 0] = 0.004
    atoms = atoms.copy()
    if atoms.pbc.all():  # Under pressure, the stress does much of the work.
        atoms.set_cell(0.96 * atoms.cell, scale_atoms=True)
    ends = [atoms.copy(), atoms.copy()]
    for sign, end in zip((-1, 1), ends, strict=True):
        end.positions += sign * move
        if atoms.pbc.all():
            end.set_cell(atoms.cell @ (np.eye(3) + sign * strain), scale_atoms=True)
    first, last = ask(calculator, ends, **settings)
    work = -np.vdot(first.forces + last.forces, move)
    if atoms.pbc.all():
        virial = atoms.cell.volume * np.vdot(first.info["stress"] + last.info["stress"], strain)
        assert abs(virial) > 0.01
        work += virial
    assert last.energy - first.energy == pytest.approx(work, rel=0.1)
    return first


def sheared(symbol):
    atoms = bulk(symbol)
    atoms.set_cell(atoms.cell @ [[0.98, 0.03, 0], [0.03, 1, 0], [0, 0, 1.02]], scale_atoms=True)
    atoms.rattle(0.05, seed=1)
    return atoms


@pytest.mark.parametrize(("program", "text"), [("pw.x", SILICON), ("cp2k.psmp", CP2K)], ids=["pw.x", "cp2k"])
def test_an_installed_program_gives_the_slopes_of_its_energy(program, text, monkeypatch):
    if not shutil.which(program) or not os.environ.get("SYMMFORCE_TEST_DFT"):
        pytest.skip(f"needs {program} and SYMMFORCE_TEST_DFT")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("input").write_text(text)
    converged = {"cutoff": 500} if program == "pw.x" else {}  # With few plane waves, the stress is too low.
    label = assert_slopes_agree("input", sheared("Si"), kspacing=0.6, **converged)
    assert label.energy / units.Ry == pytest.approx(-15.7, abs=0.2)


@pytest.mark.parametrize(("program", "cutoff"), [("pw.x", 200), ("cp2k.psmp", 1500), ("gpaw", 200)])
def test_one_shifted_k_point_has_a_tenth_of_the_error_of_the_centred_one(program, cutoff, monkeypatch):
    if not os.environ.get("SYMMFORCE_TEST_DFT"):
        pytest.skip(f"needs {program} and SYMMFORCE_TEST_DFT")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("input").write_text(SILICON if program == "pw.x" else CP2K)
    cube = bulk("Si", cubic=True)
    queries = [Query.of(cube.copy()) for _ in range(3)]
    for query, kspacing in zip(queries, (0.6, 2.0, 0.39), strict=True):
        query.kspacing = kspacing
    queries[0].is_averaged = True
    assert mean_value_mesh(cube, 0.6).size == (1, 1, 1)
    source = CalculatorSource("gpaw" if program == "gpaw" else "input", settings={"cutoff": cutoff})
    with Teacher(source) as teacher, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        shifted, centred, finer = LabelStore(Path("labels.xyz"), Path("calls"), teacher).checks(queries)
    assert abs(shifted.energy - finer.energy) < 0.1 * abs(centred.energy - finer.energy)


@pytest.mark.skipif(not find_spec("gpaw"), reason="needs gpaw")
def test_gpaw_gives_the_slopes_of_its_energy_and_irons_moment():
    assert_slopes_agree("gpaw", sheared("Si"), kspacing=0.6, cutoff=250, xc="PBEsol")
    (iron,) = ask("gpaw", [bulk("Fe")], kspacing=0.6, cutoff=400)
    assert iron.magnetism == pytest.approx([2.2, 2.2], abs=0.4)


@pytest.mark.skipif(not find_spec("gpaw"), reason="needs gpaw")
def test_gpaw_gives_cold_smearing_to_a_metal_alone():
    with Teacher(CalculatorSource("gpaw")) as teacher, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        store = LabelStore(Path("labels.xyz"), Path("calls"), teacher)
        metal, semiconductor = bulk("Al"), bulk("CsAu", "cesiumchloride", 4.26)
        assert smearing_for(teacher.traits.code, [metal], store) == {"cold_smearing": 0.2}
        assert smearing_for(teacher.traits.code, [semiconductor], store) == {}


@pytest.mark.skipif(not find_spec("gpaw"), reason="needs gpaw")
def test_gpaw_gives_an_insulator_the_stress_of_whole_occupations():
    hydride = bulk("LiH", "rocksalt", 4.03)
    hydride.set_cell(hydride.cell @ np.diag([1.01, 1, 1]), scale_atoms=True)
    narrow = {"name": "fermi-dirac", "width": 0.01}
    (usual,) = ask("gpaw", [hydride], kspacing=0.4, cutoff=300)
    (whole,) = ask("gpaw", [hydride], kspacing=0.4, cutoff=300, occupations=narrow)
    assert usual.info["stress"] == pytest.approx(whole.info["stress"], abs=0.002 * units.GPa)


@pytest.mark.skipif(not find_spec("pyscf"), reason="needs pyscf")
def test_pyscf_takes_the_charge_and_the_spin():
    radical = Atoms(molecule("OH"), magmoms=[1, 0])
    radical.positions *= 1.2
    label = assert_slopes_agree("pyscf", radical, basis="6-31+g*", grid=2)
    anion = Atoms("OH", label.positions, info={"charge": -1})
    assert label.energy - ask("pyscf", [anion], basis="6-31+g*", grid=2)[0].energy == pytest.approx(
        1.83, abs=0.25
    )
    with pytest.raises(InputError, match="no periodic cell"):
        symmforce.learn(bulk("Si"), "pyscf")
