"""The real `lmp`, from PATH or from the folder SYMMFORCE_LAMMPS_BIN. Its Python must be of this version."""

import json
import os
import pickle
import pickletools
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.lammps import Prism
from ase.calculators.lj import LennardJones
from ase.neighborlist import neighbor_list
from helpers import DEEP_SIZES, ODD_SIZES, ROOT, alloy, random_model

from symmforce import InputError, SymmForceCalculator
from symmforce.interfaces.lammps_export import export

PATH = os.pathsep.join(filter(None, [os.environ.get("SYMMFORCE_LAMMPS_BIN"), os.environ["PATH"]]))
needs_lammps = pytest.mark.skipif(
    "SYMMFORCE_LAMMPS_BIN" not in os.environ and not shutil.which("lmp"),
    reason="needs lmp from conda-forge; see docs/parallel.md",
)
BAR = 1.6021765e6  # LAMMPS's factor from eV/Å³
VOIGT = [0, 1, 2, 5, 4, 3]  # ASE's order, in LAMMPS's xx yy zz xy xz yz

RECORD = """
compute energy all pe/atom
compute stress all stress/atom NULL pair
compute pressure all pressure NULL pair
thermo_style custom step pe c_pressure[*]
dump all all custom 1000 {name}.dump id x y z fx fy fz c_energy c_stress[*]
dump_modify all sort id format float %.15g
run 0
print "$(pe:%.15g) $(c_pressure[1]) $(c_pressure[2]) $(c_pressure[3]) &
  $(c_pressure[4]) $(c_pressure[5]) $(c_pressure[6])" file {name}.totals
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lmp(ranks, text):
    environment = os.environ | {
        "PATH": PATH,
        "PYTHONPATH": os.pathsep.join([str(ROOT), sysconfig.get_path("platlib")]),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMP_NUM_THREADS": "1",
    }
    Path("in.lammps").write_text(text)
    command = ["mpirun", "--oversubscribe", "-np", str(ranks), "lmp", "-in", "in.lammps"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def system(name, atoms, types, ranks):
    """Input that reads the atoms, split along z."""
    ase.io.write(f"{name}.data", atoms, "lammps-data", specorder=types, masses=True, force_skew=True)
    return f"clear\nunits metal\nnewton on\nprocessors 1 1 {ranks}\nread_data {name}.data\n"


def upright(atoms):
    atoms.set_cell(Prism(atoms.cell).cell, scale_atoms=True)
    atoms.wrap()
    return atoms


def exported(model, **options):
    model.save("model.safetensors")
    return export("model.safetensors", "my $model #1.lammps", **options)


def assert_agrees(name, atoms, *calculators):
    def expected(getter):
        return sum(getattr(calculator, getter)(atoms) for calculator in calculators)

    columns, totals = np.loadtxt(f"{name}.dump", skiprows=9, ndmin=2), np.loadtxt(f"{name}.totals")
    atoms.positions = columns[:, 1:4]
    for found, getter in (
        (totals[0], "get_potential_energy"),
        (-totals[1:][VOIGT] / BAR, "get_stress"),
        (columns[:, 4:7], "get_forces"),
        (columns[:, 7], "get_potential_energies"),
        (columns[:, 8:][:, VOIGT] / BAR / atoms.get_volume(), "get_stresses"),
    ):
        np.testing.assert_allclose(found, expected(getter), rtol=1e-9, atol=1e-9, err_msg=f"{name}: {getter}")


@needs_lammps
@pytest.mark.parametrize(("ranks", "messages"), [(1, 0), (2, 0), (1, 1), (2, 2)])
def test_everything_agrees_with_the_calculator(ranks, messages):
    model = random_model(
        replace(DEEP_SIZES, messages=messages) if messages else ODD_SIZES, numbers=(1, 13, 29, 47, 79)
    )
    style = exported(model, dtype="float64").splitlines()[-2]
    crystal, slab = upright(alloy(0, model.numbers, (2, 2, 3))), upright(alloy(1, (29, 79), (2, 2, 1)))
    slab.cell[2, 2] = 40
    slab.positions[:, 2] += 8  # the second rank has neither atoms nor ghosts
    lone = Atoms("Cu", [[1, 1, 1]], cell=[20, 20, 20], pbc=True)
    cases, types, text = (
        {"crystal": crystal, "slab": slab, "lone": lone},
        ["Au", "Fe", "H", "Ag", "Cu", "Al"],
        "",
    )
    for name, atoms in cases.items():
        text += f"{system(name, atoms, types, ranks)}{style}\npair_coeff * * {' '.join(types)}\n"
        text += RECORD.format(name=name)
    text += system("overlay", crystal, types, ranks) + style.replace(
        "mliap", "hybrid/overlay lj/cut 4.0 mliap"
    )
    text += (
        f"\npair_coeff * * mliap {' '.join(types)}\npair_coeff * * lj/cut 0.1 2.3\npair_modify shift yes\n"
    )
    done = lmp(ranks, text + RECORD.format(name="overlay"))
    assert done.returncode == 0, done.stdout + done.stderr
    calculator = SymmForceCalculator(model, dtype="float64")
    for name, atoms in cases.items():
        assert_agrees(name, atoms, calculator)
    assert_agrees("overlay", crystal, calculator, LennardJones(epsilon=0.1, sigma=2.3, rc=4.0))


@needs_lammps
def test_npt_reaches_its_pressure_with_the_printed_lines(trained):
    atoms, lines = upright(alloy(0, repeat=(3, 3, 3))), exported(trained).splitlines()
    lines.insert(2, system("start", atoms, trained.elements, 2).splitlines()[-1])
    text = """
    velocity all create 300 1
    timestep 0.004
    fix npt all npt temp 300 300 0.1 iso 20000 20000 0.5
    run 500
    variable volume equal vol
    fix mean all ave/time 1 500 1000 c_thermo_press v_volume file mean.txt
    run 500
    """
    done = lmp(2, "\n".join(lines) + text)
    assert done.returncode == 0, done.stdout + done.stderr
    _, pressure, volume = np.loadtxt("mean.txt")
    assert pressure == pytest.approx(20000, abs=1500)
    assert abs(volume / atoms.get_volume() - 1) > 0.005


@needs_lammps
def test_an_unknown_element_on_one_rank_ends_the_job_with_its_cause():
    atoms = Atoms("CuCuFe", [[1, 1, 8], [1, 1, 10], [1, 1, 30]], cell=[20, 20, 40], pbc=True)
    style = exported(random_model()).splitlines()[-2]
    done = lmp(2, f"{system('start', atoms, ['Cu', 'Fe'], 2)}{style}\npair_coeff * * Cu Fe\nrun 10\n")
    assert done.returncode != 0
    assert "the simulation holds Fe, which the model never saw; it knows H, Cu, Au" in done.stderr


def test_the_file_is_one_call_around_the_models_own_bytes(tmp_path):
    assert exported(random_model()).endswith('unified "my $model #1.lammps" 0\npair_coeff * * H Cu Au')
    stub = (tmp_path / "my $model #1.lammps").read_bytes()
    values = [value for _, value, _ in pickletools.genops(stub) if isinstance(value, str | bytes)]
    model = (tmp_path / "model.safetensors").read_bytes()
    assert values == ["symmforce.simulation.lammps", "pair_style", model, "dtype", "float32", "threads"]
    for name, message in {
        "a.pt": "misread",
        "a\nshell x": "misread",
        "model.safetensors": "is an input",
    }.items():
        with pytest.raises(InputError, match=message):
            export("model.safetensors", name, overwrite=True)
    with pytest.raises(InputError, match="exists already"):
        export("model.safetensors", "my $model #1.lammps")


@pytest.mark.parametrize("folder", sorted((ROOT / "tests" / "stored").glob("v*")), ids=lambda path: path.name)
def test_the_stored_export_of_every_format_version_still_computes(folder):
    style, atoms = pickle.loads((folder / "model.lammps").read_bytes()), ase.io.read(folder / "frames.xyz", 0)
    element = np.array([style.element_types.index(symbol) for symbol in atoms.symbols], np.int32)
    i, j, vectors = neighbor_list("ijD", atoms, 2 * style.rcutfac)
    data = SimpleNamespace(
        nlistatoms=len(atoms), vflag=0, npairs=len(i), ielems=element, jelems=element[j], rij=vectors
    )
    gradients = []
    data.numneighs, data.update_pair_forces = np.bincount(i).astype(np.int32), gradients.append
    style.compute_forces(data)
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, i, gradients[0])
    np.subtract.at(forces, j, gradients[0])
    expected = json.loads((folder / "expected.json").read_text())
    assert data.energy == pytest.approx(expected["model"], abs=1e-5)
    np.testing.assert_allclose(forces.ravel(), expected["forces"], atol=1e-5)
