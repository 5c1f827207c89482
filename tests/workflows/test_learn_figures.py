"""`learn` pays for what its figures rest on, and tests them against the teacher."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.cluster import Octahedron
from ase.optimize import BFGS
from ase.vibrations import Vibrations
from helpers import TINY, alloy, command_line
from phonopy import Phonopy
from phonopy.structure.atoms import PhonopyAtoms

import symmforce
from symmforce import DataWarning, InputError
from symmforce.data.bonds import Bonds
from symmforce.data.formats.smiles import from_smiles
from symmforce.data.neighbors import find_neighbors
from symmforce.inference.selection import Representatives, farthest_first
from symmforce.results import Check, Result
from symmforce.teachers.cost import Cost
from symmforce.teachers.query import Query
from symmforce.workflows.learn import checking, student
from symmforce.workflows.learn.crystal.interpolation import Constants, interpolated
from symmforce.workflows.learn.crystal.vibrations import cells_of_other_points
from symmforce.workflows.learn.cutouts import Cutter
from symmforce.workflows.learn.resolution import with_coarser_labels
from symmforce.workflows.learn.task import Task
from symmforce.workflows.learn.widened_errors import with_misses
from symmforce.workflows.properties.phonons import for_phonopy, from_phonopy, in_supercell


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_crystals_figures_are_the_teachers_in_the_conventional_axes(monkeypatch, capsys):
    turned = bulk("Cu", a=3.7)
    turned.rotate(25, [1, 2, 3], rotate_cell=True)
    turned.write("Cu.xyz")
    words = ["learn", "Cu.xyz", "--calculator", "emt", "--task", "properties", "--threads", "1"]
    printed = command_line(words, monkeypatch, capsys).out
    record = symmforce.load("model.safetensors").metadata["learning"]
    found = record["answer"]
    # These are EMT's own, by ASE.
    assert found["conventional_cell"]["a"] == pytest.approx(3.5898, rel=1e-3)
    assert np.array(found["standard_elastic"])[[0, 0, 3], [0, 1, 3]] == pytest.approx(
        (172.6, 115.4, 89.9), rel=0.02
    )
    assert found["phonons"]["highest"] == pytest.approx(8.13, rel=0.02)
    assert found["vacancy_energy"] == pytest.approx(1.224, rel=0.02)
    assert found["surfaces"]["111"]["energy"] == pytest.approx(1.044, rel=0.02)
    assert record["stopped"] == "converged"
    errors = found["model_error"]
    assert abs(found["standard_elastic"][0][0] - 172.6) < 3 * errors["standard_elastic"][0][0] < 5
    assert errors["surfaces"]["111"]["energy"] >= found["checks"]["surfaces.111"]["miss"]
    assert errors["vacancy_energy"] >= found["checks"]["vacancy_energy"]["miss"] / 1000
    assert all("checked to" in row[-1] for row in record["table"][2:]) and "checked to" in printed
    # Relaxing the vacancy directly takes ten calls on 215 atoms.
    assert sum(len(label) ** 2 for label in ase.io.read("model.labels.xyz", ":")) < 215**2


def test_a_teacher_without_stress_gives_elastic_constants():
    class Energies(EMT):
        implemented_properties = ("energy", "forces")

        def calculate(self, *arguments):
            super().calculate(*arguments)
            del self.results["stress"]

    model = symmforce.learn(bulk("Cu"), Energies, task="properties", figures=["elastic"], threads=1)
    assert model.metadata["learning"]["answer"]["bulk_modulus"] == pytest.approx(134.5, rel=0.02)


@pytest.mark.parametrize(
    "task", [{"task": "properties", "figures": "elastic"}, {"task": "relax", "cell": "full"}]
)
def test_cells_whose_symmetry_leaves_no_force_do_not_shrink_the_uncertainty(monkeypatch, task):
    monkeypatch.setattr(student, "ROUND_STEPS", 100)
    model = symmforce.learn(bulk("Cu", a=3.7, cubic=True), EMT, **task, **TINY)
    shaken = bulk("Cu", a=3.59, cubic=True).repeat(2)
    shaken.rattle(0.05, seed=0)
    (found,) = model.predict(shaken)
    errors = np.linalg.norm(found["forces"] - EMT().get_forces(shaken), axis=1)
    assert 0.1 < found["uncertainty"].mean() / errors.mean() < 10


@pytest.mark.long
def test_a_figure_that_no_model_can_meet_is_said_to_miss(monkeypatch):
    class Tethered(EMT):
        """Each atom of a large cell also feels a spring, which no potential of distances can show."""

        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            if len(atoms) == 64:
                self.results["forces"] *= 1 + 8 * (abs(self.results["forces"]) < 0.01)

    monkeypatch.setattr(student, "ROUND_STEPS", 100)
    with pytest.warns(DataWarning, match="agree with the teacher"):
        model = symmforce.learn(
            bulk("Cu"), Tethered, task="properties", figures="phonons", **TINY | {"cutoff": 3.3}
        )
    record = model.metadata["learning"]
    assert record["stopped"] == "missed" and not record["answer"]["checks"]["phonons"]["passed"]
    assert any(row[0] == "highest phonon" and "MISSES" in row[-1] for row in record["table"])


@pytest.mark.long
def test_phonons_that_lie_beyond_the_models_reach_are_the_teachers_all_the_same(monkeypatch):
    """A model of the first shell cannot hold EMT's forces from the second and the third."""
    monkeypatch.setattr(student, "ROUND_STEPS", 100)
    monkeypatch.setattr(Task, "retries", 0)
    monkeypatch.setattr(checking, "TIGHTENINGS", 0)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        model = symmforce.learn(
            bulk("Cu"), EMT, task="properties", figures="phonons", preset="g1", cutoff=3.0
        )
    answer = model.metadata["learning"]["answer"]
    crystal = bulk("Cu", a=answer["conventional_cell"]["a"])
    cell = PhonopyAtoms(["Cu"], cell=crystal.cell.array, scaled_positions=[[0, 0, 0]])
    direct = Phonopy(cell, [4, 4, 4], primitive_matrix="P")
    direct.generate_displacements()
    moved = [
        Atoms(each.numbers, each.positions, cell=each.cell, pbc=True)
        for each in direct.supercells_with_displacements
    ]
    direct.forces = [EMT().get_forces(atoms) for atoms in moved]
    direct.produce_force_constants()
    expected = direct.run_qpoints([[0.5, 0, 0.5], [0.5, 0.5, 0.5]]).frequencies
    corrected, own = (
        np.array([each["phonons"]["special_points"][name] for name in "XL"])
        for each in (answer, symmforce.properties(model, crystal, figures="phonons"))
    )
    # What is left is of second order: the model's own anharmonicity, and the labels' slightly other lattice.
    assert abs(corrected / expected - 1).max() < 0.01 < 0.02 < abs(own / expected - 1).max()


@pytest.mark.long
def test_a_molecules_frequencies_are_the_teachers():
    atoms = Octahedron("Cu", 2)
    atoms.pbc = False
    atoms.symbols[:2] = "Au"
    model = symmforce.learn(atoms, EMT, "m.safetensors", task="properties", threads=1)
    found, lowest = model.metadata["learning"]["answer"], ase.io.read("m.conformers.xyz", 0)
    lowest.calc = EMT()
    BFGS(lowest, logfile=None).run(1e-4)
    vibrations = Vibrations(lowest, delta=0.003)
    vibrations.run()
    assert found["frequencies"] == pytest.approx(vibrations.get_frequencies().real[6:], abs=5)
    assert found["checks"]["frequencies"]["passed"]


def test_a_smiles_stands_for_a_file():
    assert from_smiles("CC(=O)Nc1ccc(O)cc1").get_chemical_formula() == "C8H9NO2"
    assert from_smiles("[OH-]").info == {"charge": -1} and from_smiles("[CH3]").info == {"multiplicity": 2}
    assert from_smiles("[2H]O").get_masses() == pytest.approx([2.014, 15.999, 1.008], abs=1e-3)
    with pytest.warns(DataWarning, match="max_labels"):
        symmforce.learn("CO", EMT, "m", task="relax", max_labels=2, **TINY)
    assert ase.io.read("m.labels.xyz").get_chemical_formula() == "CH4O"
    for name in "POSCAR", "CO.xyz", "C O":
        with pytest.raises(InputError, match="No such file"):
            symmforce.learn(name, EMT)


def test_a_label_of_another_magnetic_state_is_set_aside():
    class Collapsing(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            calls.append(atoms)
            self.results["magmoms"] = (
                np.abs(atoms.get_initial_magnetic_moments())
                if len(calls) == 3
                else atoms.get_initial_magnetic_moments()
            )

    calls, start = [], Atoms(bulk("Ni", cubic=True), magmoms=[1, -1, -1, 1])
    with pytest.warns(DataWarning) as warned:
        symmforce.learn(start, Collapsing, "m", steps=10, max_labels=6, **TINY)
    assert any(
        "0003" in str(each.message) and "another magnetic state" in str(each.message) for each in warned
    )
    assert 3 not in [label.info["learn_call"] for label in ase.io.read("m.labels.xyz", ":")]
    assert Path("m.calls/0003/set-aside.xyz").exists()


def test_the_calls_that_correct_a_metals_melting_point_cost_twice_its_labels():
    resolution = with_coarser_labels({"kspacing": 0.11})
    label = Query.of(bulk("Al", a=4.15, cubic=True).repeat(2))
    label.seconds = 14.0  # Its mesh of 3³ has 14 points with time reversal, and the shifted one has 27.
    closing = Query.of(label.copy())
    closing.kspacing = resolution["closing_kspacing"]
    closing.is_averaged = True
    assert Cost.of([label]).seconds([closing], resolution["kspacing"]) == pytest.approx(27)


def test_the_cost_is_learned_and_a_cheap_frame_goes_before_one_that_is_a_little_newer():
    labels = [
        Query.of(Atoms("H" * size, info={"learn_seconds": 0.01 * size**2.6})) for size in (2, 2, 8, 8, 30, 60)
    ]
    cost = Cost.of(labels)
    assert cost.seconds([Query.of(Atoms("H100"))]) == pytest.approx(0.01 * 100**2.6, rel=0.15)
    frames = [
        Representatives(np.full((size, 1), novelty), np.zeros(size, int), np.full(size, 1 / size))
        for size, novelty in ((40, 1.5), (10, 1.0))
    ]
    assert farthest_first(frames, 1) == [0]
    assert farthest_first(frames, 1, cost.atoms_per_second([Atoms("H40"), Atoms("H10")])) == [1]


@pytest.mark.parametrize(
    "crystal", [bulk("Cu"), bulk("Mg"), bulk("NaCl", "rocksalt", 5.6), bulk("ZnO", "wurtzite", 3.25, c=5.2)]
)
def test_a_cut_out_of_a_warm_crystal_is_that_crystal(crystal):
    whole = crystal.repeat(8)
    whole.rattle(0.05, seed=0)
    cut = Cutter(whole, np.random.default_rng(0)).around(77)
    assert 35 < len(cut) < 62
    assert cut.get_chemical_formula(empirical=True) == crystal.get_chemical_formula(empirical=True)
    shell = 1.2 * np.linalg.norm(find_neighbors(crystal, 4)[2], axis=1).min()
    assert set(np.bincount(find_neighbors(cut, shell)[0])) == set(
        np.bincount(find_neighbors(crystal, shell)[0])
    )


def test_a_cut_out_of_a_solution_has_whole_molecules_and_both_ions():
    rng, whole = np.random.default_rng(0), Atoms(cell=[21.7] * 3, pbc=True)
    for index, place in enumerate(np.ndindex(7, 7, 7)):
        part = Atoms({0: "Na", 171: "Cl"}[index]) if index in (0, 171) else molecule("H2O")
        part.euler_rotate(*rng.uniform(0, 180, 3))
        part.translate(3.1 * np.array(place) + rng.normal(0, 0.15, 3))
        whole += part
    whole.wrap()
    cutter = Cutter(whole, rng)
    near_ion = cutter.around(0)
    counts = near_ion.symbols.formula.count()
    assert (counts["Na"], counts["Cl"], counts["H"]) == (1, 1, 2 * counts["O"]) and len(near_ion) < 70
    assert (
        np.bincount(Bonds.of(near_ion).center, minlength=len(near_ion))[near_ion.numbers == 8].tolist()
        == [2] * counts["O"]
    )


def test_a_cut_out_of_a_slab_keeps_its_thickness_and_its_vacuum():
    slab = fcc111("Cu", (12, 12, 4), vacuum=7, periodic=True)
    cut = Cutter(slab, np.random.default_rng(0)).around(len(slab) - 1)
    assert len(cut) < 80 and cut.cell[2] == pytest.approx(slab.cell[2])
    assert EMT().get_potential_energy(cut) / len(cut) == pytest.approx(
        EMT().get_potential_energy(slab) / len(slab)
    )


def test_a_large_start_is_learned_from_small_cells():
    start, shown = alloy(repeat=(5, 5, 5), rattle=0.02), []
    options = {"temperature": 700, "timestep": 4, "steps": 300, "tolerance": 0.06}
    model = symmforce.learn(start, EMT, "m", progress=shown.append, **options, **TINY)
    labels, last = ase.io.read("m.labels.xyz", ":"), ase.io.read("m.md.xyz")
    assert model.metadata["learning"]["stopped"] == "converged"
    assert max(map(len, labels)) < 70 and len(last) == 500
    (ours,) = model.predict([last])
    assert np.sqrt(np.mean((ours["forces"] - EMT().get_forces(last)) ** 2)) < 0.06
    assert shown[-1].teacher_seconds >= sum(label.info["learn_seconds"] for label in labels) > 0
    assert shown[-1].teacher_seconds_left == 0 < max(each.teacher_seconds_left or 0 for each in shown)


def test_a_wide_supercell_gets_the_frequencies_of_two_small_ones_that_disagree():
    crystal, wide = bulk("CuAu", "cesiumchloride", 3.0), np.array([5, 5, 5])

    def direct(counts):
        found = Phonopy(for_phonopy(crystal), np.diag(counts), primitive_matrix="P")
        found.generate_displacements()
        found.forces = [EMT().get_forces(from_phonopy(each)) for each in found.supercells_with_displacements]
        found.produce_force_constants(calculate_full_force_constants=False)
        return found

    odd, even, joined = direct([3, 3, 3]), direct([2, 2, 2]), in_supercell(crystal, wide)
    known = [Constants(each.supercell_matrix.diagonal(), each.force_constants) for each in (odd, even)]
    joined.force_constants = interpolated(crystal, known, wide)
    third, corner = [[1 / 3, 1 / 3, 0]], [[0.5, 0.5, 0.5]]
    for small, point, other in (odd, third, even), (even, corner, odd):
        expected = small.run_qpoints(point).frequencies
        assert joined.run_qpoints(point).frequencies == pytest.approx(expected, abs=1e-3)
        assert other.run_qpoints(point).frequencies != pytest.approx(expected, abs=1e-3)


def test_a_checks_miss_widens_the_errors_of_its_figure_whatever_their_shape():
    @dataclass(frozen=True, eq=False)
    class Answer(Result):
        thermal_expansion: dict
        surfaces: dict
        model_error: dict

    curves = {"linear_coefficient": [100.0]}, {"linear_coefficient": [3.0, 3.0]}
    surfaces = {"111": {"energy": 0.003}, "100": {"energy": 0.003}}
    checks = {
        "thermal_expansion": Check.of(4, 1.5, "%", ""),
        "surfaces.111": Check.of(0.004, 0.01, "J/m²", ""),
    }
    answer = Answer(
        curves[0], {}, {"thermal_expansion": curves[1], "surfaces": surfaces}, notes=[], checks=checks
    )
    assert with_misses(answer) == {
        "thermal_expansion": {"linear_coefficient": [5.0]},
        "surfaces": {"111": {"energy": pytest.approx(0.005)}, "100": {"energy": 0.003}},
    }


@pytest.mark.parametrize(("crystal", "name"), [(bulk("MgO", "rocksalt", 4.2), "W"), (bulk("W"), "P")])
def test_a_special_point_that_no_supercell_holds_gets_a_cell_of_four(crystal, name):
    cells = cells_of_other_points(crystal, [np.array([3, 3, 3]), np.array([2, 2, 2])])
    assert list(cells) == [name] and np.linalg.det(cells[name]) == pytest.approx(4)
    turns = crystal.cell.bandpath().special_points[name] @ cells[name]
    assert turns == pytest.approx(turns.round())
    assert not cells_of_other_points(crystal, [np.array([4, 4, 4])])
