"""The native pair style in the real `lmp`. SYMMFORCE_LAMMPS_SOURCE is the folder of its headers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.lj import LennardJones
from ase.io.lammpsrun import construct_cell
from helpers import CHARGED_SIZES, DEEP_SIZES, ODD_SIZES, ROOT, alloy, command_line, random_model
from lammps_helpers import PATH, RECORD, assert_agrees, lmp, system, upright

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.compute import Compute
from symmforce.inference.heat import HeatCurrent
from symmforce.interfaces.library.compiler import link_shared
from symmforce.workflows.export import export, export_plugin

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="export refuses Windows")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


NPT = """
velocity all create 300 1
fix npt all npt temp 300 300 0.1 tri 0 0 10
timestep 0.0002
run 10
unfix npt
"""
HEAT = """
compute kinetic all ke/atom
compute centroid all centroid/stress/atom NULL virial
compute heat all heat/flux kinetic energy centroid
thermo_style custom c_heat[*]
dump velocities all custom 1 velocities.dump id vx vy vz
dump_modify velocities sort id format float %.15g
run 0
print "$(c_heat[1]) $(c_heat[2]) $(c_heat[3])" file heat.txt
"""


@pytest.fixture(scope="module")
def load_plugin(tmp_path_factory):
    if not (source := os.environ.get("SYMMFORCE_LAMMPS_SOURCE")):
        pytest.skip("needs LAMMPS's headers; see .ci/run")
    path = tmp_path_factory.mktemp("plugin") / "symmforceplugin.so"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", PATH)
        export_plugin(path, source)
    return f"plugin load {path}\n"


def exported(model, **options):
    """The printed lines from the pair style on."""
    model.save("model.safetensors")
    lines = export("model.safetensors", "my $model #1.so", **options)
    return lines[lines.index("pair_style") :] + "\n"


def run(ranks, text):
    done = lmp(ranks, text)
    assert done.returncode == 0, done.stdout + done.stderr


def last_state(name, atoms):
    """The atoms in the cell that the run ended with."""
    atoms = atoms.copy()
    bounds = np.loadtxt(f"{name}.dump", skiprows=5, max_rows=3)
    atoms.cell = construct_cell(bounds[:, :2].ravel(), bounds[:, 2])[0]
    return atoms


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "sizes", [ODD_SIZES, DEEP_SIZES, CHARGED_SIZES], ids=["local", "messages", "charges"]
)
def test_a_triclinic_cell_under_npt_agrees_with_the_calculator(load_plugin, sizes, ranks, monkeypatch):
    monkeypatch.setenv("SYMMFORCE_AVX512", str(ranks - 1))
    model = random_model(sizes)
    style = exported(model, dtype="float64").replace("1e-5", "1e-9\nkspace_modify order 7")
    crystal, slab = upright(alloy(0, model.numbers, (2, 2, 3))), upright(alloy(1, (29, 79), (2, 2, 1)))
    slab.cell[2, 2] = 40
    slab.positions[:, 2] += 8  # The second rank has neither atoms nor ghosts.
    text = load_plugin
    for name, atoms in {"slab": slab, "crystal": crystal}.items():
        text += system(name, atoms, model.elements, ranks, "charge" if model.charges else "atomic") + style
        text += (
            NPT * (name == "crystal")
            + "reset_timestep 0\n"
            + RECORD.format(name=name).replace("NULL pair", "NULL virial")
        )
    run(ranks, text + HEAT * (not model.charges))
    calculator, crystal = SymmForceCalculator(model, dtype="float64"), last_state("crystal", crystal)
    for name, atoms in {"slab": slab, "crystal": crystal}.items():
        assert_agrees(
            name, atoms, calculator, error=2e-6 if model.charges else 1e-8, by_atom=not model.charges
        )
    if not model.charges:
        velocities = np.loadtxt("velocities.dump", skiprows=9)[:, 1:] / (1000 * units.fs)
        energies = (
            calculator.get_potential_energies(crystal)
            + model.offsets.numpy()[np.searchsorted(model.numbers, crystal.numbers)]
        )
        current = HeatCurrent(model, Compute.choose(device="cpu", dtype="float64"))(
            crystal, velocities, energies
        )
        np.testing.assert_allclose(np.loadtxt("heat.txt"), 1000 * units.fs * current, rtol=1e-5)


def test_replies_replace_only_messages_that_have_been_read(load_plugin):
    """In a long cell, the rows that replies wait in are used many times over."""
    model = random_model(DEEP_SIZES)
    text = load_plugin
    style = exported(model, dtype="float64")
    crystal = upright(alloy(0, model.numbers, (3, 3, 40)))
    crystal = crystal[np.random.default_rng(0).permutation(len(crystal))]
    for name, order in {"sorted": "1 2.0", "shuffled": "0 0"}.items():
        text += system(name, crystal, model.elements, 1) + f"atom_modify sort {order}\n" + style
        text += RECORD.format(name=name)
    run(1, text)
    for name in ("sorted", "shuffled"):
        assert_agrees(name, crystal, SymmForceCalculator(model, dtype="float64"), error=1e-8)


def test_it_shares_the_atoms_with_another_pair_style(load_plugin):
    model = random_model()
    style, crystal = (
        exported(model, dtype="float64").splitlines()[0],
        upright(alloy(0, model.numbers, (2, 2, 3))),
    )
    text = (
        load_plugin
        + system("both", crystal, ["Au", "Fe", "H", "Cu"], 2)
        + style.replace("symmforce", "hybrid/overlay lj/cut 4.0 symmforce")
    )
    text += "\npair_coeff * * symmforce Au NULL H Cu\npair_coeff * * lj/cut 0.1 2.3\npair_modify shift yes\n"
    run(2, text + RECORD.format(name="both"))
    assert_agrees(
        "both",
        crystal,
        SymmForceCalculator(model, dtype="float64"),
        LennardJones(epsilon=0.1, sigma=2.3, rc=4.0),
    )


def test_the_manuals_lines_dump_the_uncertainty_and_halt_on_it(load_plugin, trained):
    manual = (ROOT / "docs" / "parallel.md").read_text(encoding="utf-8")
    watch = manual[manual.index("fix uncertainty") :].partition("```")[0].replace("> 0.5", "> 0.001")
    atoms = upright(alloy(0, repeat=(2, 2, 4)))
    text = load_plugin + system("start", atoms, trained.elements, 2) + exported(trained) + watch
    run(2, text + "velocity all create 300 1\nfix move all nve\nrun 1000\n")
    frames = ase.io.read("run.lammpstrj", ":", specorder=trained.elements)
    assert len(frames) == 2
    for frame in frames:
        (results,) = trained.predict([Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=True)])
        np.testing.assert_allclose(frame.arrays["f_uncertainty"].ravel(), results["uncertainty"], rtol=5e-3)
    assert symmforce.analyze("run.lammpstrj", elements=trained.elements, frame_time=100)["frames"] == 2


def test_the_printed_lines_find_a_plugin_beside_the_input(load_plugin, trained):
    shutil.copy(load_plugin.split(maxsplit=2)[2].strip(), ".")
    trained.save("model.safetensors")
    lines = export("model.safetensors", "model.so").splitlines()
    start = system("start", upright(alloy()), trained.elements, 1).removeprefix("clear\n")
    run(1, "\n".join([lines[0], start, *lines[2:], "run 0\n"]))


def test_each_mistake_ends_the_job_with_its_cause(load_plugin, trained):
    good = (
        load_plugin + system("start", upright(alloy()), trained.elements, 2) + exported(trained) + "run 1\n"
    )
    Path("other.c").write_text("int symmforce_version(void) { return 99; }")
    subprocess.run(["cc", "-shared", "other.c", "-o", "other.so"], check=True)
    for old, new, message in (
        ("units metal", "units real", "needs `units metal`"),
        ("units metal", "units metal\nnewton off", "needs `newton on`"),
        ("* * Cu Au", "* * Cu", "an element for each of the 2 atom types"),
        ("* * Cu Au", "* * Cu Fe", "never saw Fe; it knows Cu, Au"),
        ('"my $model #1.so"', "other.so", "is of version 99"),
    ):
        done = lmp(2, good.replace(old, new))
        assert done.returncode and message in done.stdout + done.stderr


def test_the_two_files_compile_alone_as_in_the_source_of_lammps(load_plugin, monkeypatch, capsys):
    assert "src/" in command_line(["export", "--plugin"], monkeypatch, capsys).out
    headers = Path(os.environ["SYMMFORCE_LAMMPS_SOURCE"], "include", "lammps")
    command = [
        "mpicxx",
        "-fsyntax-only",
        "-std=c++17",
        "-DOMPI_SKIP_MPICXX",
        "-I",
        headers,
        "pair_symmforce.cpp",
    ]
    subprocess.run(command, env=os.environ | {"PATH": PATH}, check=True)


def test_the_example_in_c_gives_the_calculators_results(trained):
    trained.save("model.safetensors")
    export("model.safetensors", "model.so")
    cluster = alloy(repeat=(2, 2, 1))
    cluster.pbc = False
    cluster.write("cluster.xyz")
    subprocess.run(["cc", ROOT / "docs" / "example.c", "-I.", "./model.so", "-o", "example"], check=True)
    done = subprocess.run(
        ["./example"], input=Path("cluster.xyz").read_text(), capture_output=True, text=True, check=True
    )
    (results,), (first, *rows) = trained.predict([cluster]), done.stdout.splitlines()
    assert float(first.split()[0]) == pytest.approx(results["energy"], abs=1e-3)
    np.testing.assert_allclose(
        np.loadtxt(rows), np.column_stack([results["forces"], results["uncertainty"]]), rtol=1e-3, atol=1e-3
    )


def test_what_cannot_be_exported_is_refused(trained, monkeypatch):
    trained.save("model.safetensors")
    Path("taken.so").touch()
    for name, message in {
        "a\nshell x": "misread",
        "model.safetensors": "is an input",
        "taken.so": "exists already",
    }.items():
        with pytest.raises(InputError, match=message):
            export("model.safetensors", name)
    with pytest.raises(InputError, match=r"holds no pair\.h"):
        export_plugin("plugin.so", ".")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(InputError, match="cannot be run"):
        export("model.safetensors", "model.so")
    assert not Path("model.so").exists()


def printed(name):
    return np.loadtxt(f"{name}.txt")


@pytest.mark.parametrize("sizes", [DEEP_SIZES, CHARGED_SIZES], ids=["messages", "charges"])
def test_a_trial_deletion_of_gcmc_costs_what_the_calculator_says(load_plugin, sizes):
    """The one atom that may go does so only if the chemical potential is below its free energy."""
    model, atoms = random_model(sizes), upright(alloy(0, (29,), (2, 2, 3)))
    atoms.symbols[5] = "Au"
    calculator = SymmForceCalculator(model, dtype="float64")
    cost = calculator.get_potential_energy(atoms) - calculator.get_potential_energy(
        atoms[atoms.numbers == 29]
    )
    thermal_energy, planck = 300 * units.kB, units._hplanck * units.J * units.second
    wavelength = planck / np.sqrt(2 * np.pi * atoms[5].mass * thermal_energy)
    cost -= thermal_energy * np.log(atoms.get_volume() / wavelength**3)
    style, gold = exported(model, dtype="float64"), model.elements.index("Au") + 1
    text = load_plugin
    for name, shift in {"below": -0.2, "above": 0.2}.items():
        text += system(name, atoms, model.elements, 2, "charge" if model.charges else "atomic") + style
        text += f"""
group gas type {gold}
fix exchange gas gcmc 1 8 0 {gold} 3 300 {cost + shift} 0.1 full_energy max 1
run 1
print "$(f_exchange[5]) $(f_exchange[6])" file {name}.txt
"""
    run(2, text)
    (_, deleted), (tried, deleted_above) = printed("below"), printed("above")
    assert deleted > 0 and tried > 0 and deleted_above == 0


def test_bonds_in_a_data_file_change_nothing(load_plugin):
    model, atoms = random_model(), upright(alloy(0, (29, 79), (2, 2, 3)))
    text = load_plugin + system("bonded", atoms, model.elements, 2, "full").replace(
        "bonded.data", "bonded.data extra/bond/types 1 extra/bond/per/atom 12 extra/special/per/atom 200"
    )
    text += "bond_style zero\nbond_coeff *\npair_style zero 4\npair_coeff * *\n"
    text += "create_bonds many all all 1 0 2.7\n" + 'print "$(bonds)" file bonds.txt\n'
    run(2, text + exported(model, dtype="float64") + RECORD.format(name="bonded"))
    assert printed("bonds") > len(atoms)
    assert_agrees("bonded", atoms, SymmForceCalculator(model, dtype="float64"), error=1e-8)


@pytest.fixture
def charged(load_plugin):
    """A model with charges, its crystal, and the input up to the first run."""
    model, atoms = random_model(CHARGED_SIZES), upright(alloy(0, (29, 79), (2, 2, 3)))
    style = exported(model, dtype="float64").replace("1e-5", "1e-8\nkspace_modify order 7")
    return model, atoms, load_plugin + system("start", atoms, model.elements, 2, "charge") + style


def test_a_rerun_with_charges_follows_the_box(charged):
    model, atoms, text = charged
    text += """
dump frames all custom 1 frames.dump id x y z
dump_modify frames format float %.15g
fix stretch all deform 1 x scale 1.1 z scale 0.95
run 2
unfix stretch
undump frames
reset_timestep 0
dump forces all custom 1 forces.dump id type x y z fx fy fz
dump_modify forces format float %.15g
rerun frames.dump dump x y z box yes
"""
    run(2, text)
    frames = ase.io.read("forces.dump", ":", "lammps-dump-text", specorder=model.elements)
    assert frames[-1].cell[0, 0] == pytest.approx(1.1 * atoms.cell[0, 0])
    for frame in frames:
        expected = SymmForceCalculator(model, dtype="float64").get_forces(frame.copy())
        np.testing.assert_allclose(frame.get_forces(), expected, atol=1e-4)


def test_data_files_get_the_models_charges_and_atoms_may_swap(charged):
    model, atoms, text = charged
    kinds = " ".join(str(model.elements.index(symbol) + 1) for symbol in ("Cu", "Au"))
    text += f"""
write_data before.data nocoeff
run 0
write_data after.data nocoeff
fix swap all atom/swap 1 5 1 100000 types {kinds}
run 1
run 1
print "$(f_swap[2]) $(pe:%.15g)" file swaps.txt
write_data swapped.data nocoeff
"""
    run(2, text)
    before, after, swapped = (
        ase.io.read(f"{name}.data", format="lammps-data") for name in ("before", "after", "swapped")
    )
    calculator = SymmForceCalculator(model, dtype="float64")
    assert not before.get_initial_charges().any()
    np.testing.assert_allclose(after.get_initial_charges(), calculator.get_charges(atoms), atol=1e-8)
    assert printed("swaps")[0] > 0
    assert printed("swaps")[1] == pytest.approx(calculator.get_potential_energy(swapped), abs=1e-4)


def test_windows_is_told_where_to_export(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(InputError, match="under WSL"):
        link_shared("CC", "cc", [], Path("model.dll"))


def test_respa_with_an_exported_twin_follows_md(load_plugin, trained):
    start = upright(alloy().repeat(2))
    options = {"timestep": 4, "temperature": 600, "ensemble": "nve", "inner_steps": 3}
    last = symmforce.md(trained, start, "run.xyz", steps=30, **options)
    first = ase.io.read("run.xyz", 0)
    text = system("respa", first, trained.elements, 2)
    for number, velocity in enumerate(first.get_velocities() * 1000 * units.fs, 1):
        text += f"set atom {number} vx {velocity[0]} vy {velocity[1]} vz {velocity[2]}\n"
    text += load_plugin + exported(trained, twin="run.twin.safetensors") + "fix nve all nve\nrun 10\n"
    run(2, text + 'write_dump all custom last.dump id xu yu zu modify sort id\nprint "$(pe:%.12g)" file pe\n')
    np.testing.assert_allclose(np.loadtxt("last.dump", skiprows=9)[:, 1:], last.positions, atol=3e-4)
    assert np.loadtxt("pe") == pytest.approx(ase.io.read("run.xyz").get_potential_energy(), abs=2e-3)
    with pytest.raises(InputError, match="is the twin of another model"):
        exported(random_model(ODD_SIZES), twin="run.twin.safetensors", overwrite=True)
