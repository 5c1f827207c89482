"""`conductivity`, and `learn` for it."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, graphene
from ase.calculators.emt import EMT
from ase.spacegroup import crystal
from helpers import command_line
from scipy.spatial.transform import Rotation

import symmforce
from symmforce import InputError
from symmforce.compute import Compute
from symmforce.inference.evaluator import Evaluator
from symmforce.options.conductivity import ConductivityOptions
from symmforce.runs.journal import Journal
from symmforce.workflows.conductivity import boltzmann, by_dynamics, by_phonons, sample
from symmforce.workflows.conductivity.matter import Kind, Matter, mass_variances
from symmforce.workflows.properties.phonons import for_phonopy, from_phonopy

phono3py = pytest.importorskip("phono3py")


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(by_phonons, "WIDTHS", (5.0, 7.0, 9.5))
    monkeypatch.setattr(by_phonons, "COARSE", 11.0)
    monkeypatch.setattr("symmforce.workflows.learn.conductivity.COARSE", 11.0)
    monkeypatch.setattr(boltzmann, "HARMONIC_WIDTH", 10.0)
    monkeypatch.setattr("symmforce.inference.committee.MEMBERS", 2)


def by_phono3py(primitive, calculator, mesh, count=3, temperature=300):
    found = phono3py.Phono3py(for_phonopy(primitive), [count] * 3, "P", phonon_supercell_matrix=[4] * 3)
    found.generate_displacements()
    found.generate_fc2_displacements(distance=0.003)
    found.forces, found.phonon_forces = (
        [calculator.get_forces(from_phonopy(cell)) for cell in cells]
        for cells in (found.supercells_with_displacements, found.phonon_supercells_with_displacements)
    )
    found.produce_fc3()
    found.produce_fc2()
    found.symmetrize_fc3()
    found.symmetrize_fc2()
    found.mesh_numbers = mesh
    found.init_phph_interaction(average_degenerate_weights=True, exclude_gamma_acoustic=True)
    found.run_thermal_conductivity(is_LBTE=True, temperatures=[temperature], is_isotope=True)
    return found.thermal_conductivity.kappa[0, 0, :3].mean()


@pytest.mark.long
def test_a_supercell_beyond_the_models_range_changes_nothing(trained, monkeypatch):
    monkeypatch.setattr(boltzmann, "HARMONIC_WIDTH", 18.0)
    evaluator, copper = Evaluator(trained, Compute.choose(dtype="float64")), bulk("Cu", a=3.7)
    found = []
    for count in 6, 7:
        solver = boltzmann.Boltzmann(copper, np.full(3, count), np.zeros(1), threads=1)
        solver.take(evaluator, copper)
        found.append(solver.solve(11.0, [300]).tensors[0, 0, 0])
    assert found[0] == pytest.approx(found[1], rel=2e-3)


@pytest.mark.long
def test_a_learned_crystal_has_its_teachers_conductivity_and_the_command_repeats_it(monkeypatch, capsys):
    options = {"task": "conductivity", "precision": 0.3, "temperature": 300}
    model = symmforce.learn(bulk("Cu", a=3.62), EMT(), "m.safetensors", **options)
    answer = model.metadata["learning"]["answer"]
    assert answer["checks"]["thermal_conductivity"]["passed"] and "electrons" in answer["notes"][-1]
    trial = next(each for each in answer["thermal_conductivity"]["trials"] if each["mesh"][0] >= 5)
    count = round(trial["atoms"] ** (1 / 3))
    assert trial["value"] == pytest.approx(
        by_phono3py(bulk("Cu", a=3.5898), EMT(), trial["mesh"], count), rel=0.05
    )

    bulk("Cu", cubic=True).write("Cu.cif")
    words = [
        "conductivity",
        "m.safetensors",
        "Cu.cif",
        "--temperature",
        "200,400",
        "--precision",
        "0.3",
        "--json",
    ]
    cold, hot = json.loads(command_line(words, monkeypatch, capsys).out)["thermal_conductivity"]
    assert cold["method"] == "phonons" and "anharmonic" in cold["reason"] and cold["model_error"] > 0
    assert cold["value"] / hot["value"] == pytest.approx(2, rel=0.1)
    np.testing.assert_allclose(cold["tensor"], cold["value"] * np.eye(3), atol=1e-3)
    assert cold["shares"]["cumulative"][-1] == pytest.approx(1) and Path("m.Cu.conductivity.html").exists()
    monkeypatch.setattr(boltzmann.Boltzmann, "solve", None)  # A resumed run solves nothing again.
    again = json.loads(command_line([*words, "--resume"], monkeypatch, capsys).out)["thermal_conductivity"]
    assert again[0]["value"] == pytest.approx(cold["value"])


def test_the_tensor_is_in_the_given_axes(trained):
    layered = Atoms("CuAu", scaled_positions=[[0] * 3, [0.5] * 3], cell=[2.8, 2.8, 3.6], pbc=True)
    turn, turned = Rotation.from_rotvec([0.3, 0.5, 0.2]).as_matrix(), layered.repeat([1, 2, 1])
    turned.set_cell(turned.cell.array @ turn.T, scale_atoms=True)
    plain, found = (
        symmforce.conductivity(trained, atoms, method="phonons", precision=1).thermal_conductivity
        for atoms in (layered, turned)
    )
    np.testing.assert_allclose(found.tensor, turn @ plain.tensor @ turn.T, atol=0.02 * plain.value)
    assert abs(plain.tensor[2, 2] / plain.tensor[0, 0] - 1) > 0.05


def test_a_failure_under_a_force_that_is_weaker_than_one_that_was_borne_ends_the_search():
    driven, tried = object.__new__(by_dynamics.Driven), []

    def measure(_, strength, __):
        tried.append(strength)
        if len(tried) > 1:
            raise symmforce.SimulationError("the run has left the data")

    driven._measure, driven._flux = measure, lambda *_: 0.0
    with pytest.raises(symmforce.SimulationError, match="left the data"):
        driven._weak_strength(None, 0.064)
    assert tried == [0.064, 0.032]


@pytest.mark.parametrize(
    ("atoms", "flows"),
    [(bulk("Cu", a=3.7, cubic=True).repeat(2), False), (bulk("Cu", "bcc", a=12, cubic=True).repeat(2), True)],
    ids=["a solid", "a gas"],
)
def test_matter_flows_only_if_its_atoms_leave_their_places(trained, atoms, flows):
    options = ConductivityOptions(300)
    conditions = sample.Conditions(options, by_dynamics.UNGUARDED, Compute.choose(), Journal(), np.inf)
    assert conditions.flows(trained, atoms, sample.Pace(4.0, 5, None)) == flows


@pytest.mark.long
def test_driven_dynamics_agrees_with_green_and_kubo_for_an_alloy(trained, monkeypatch):
    monkeypatch.setattr(by_dynamics, "LEAST_ATOMS", dict.fromkeys(Kind, 100))
    monkeypatch.setattr(by_dynamics, "MOST_ATOMS", 100)
    monkeypatch.setattr(by_dynamics, "MEMBERS", 2)
    monkeypatch.setattr(sample, "SETTLING_STEPS", 800)
    alloy = bulk("Cu", a=3.87, cubic=True).repeat(3)
    alloy.symbols[np.random.default_rng(0).permutation(108)[:54]] = "Au"
    settings = {"temperature": 600, "max_uncertainty": 100}
    found = symmforce.conductivity(trained, alloy, "page.html", keep_cell=True, precision=0.15, **settings)
    driven = found.thermal_conductivity
    assert driven.method == "dynamics" and "disorder" in driven.reason and driven.model_error > 0
    sparse = {"interval": 5000, "sample_interval": 0, "heat_interval": 8}
    symmforce.md(trained, alloy, "run.xyz", steps=40_000, **sparse, **settings)
    expected = symmforce.analyze("run.xyz")["thermal_conductivity"]
    assert (
        abs(driven.value - expected["value"]) < 3.5 * np.hypot(driven.error, expected["error"]) < driven.value
    )


def test_a_glass_has_each_frequencys_quantum_heat():
    einstein = units.kB * 300 / (units._hplanck * units.J * 1e12)  # THz
    heats = by_dynamics._quantum_heats(np.array([0, einstein]), 300)
    np.testing.assert_allclose(heats, [1, np.e / (np.e - 1) ** 2])


def test_each_kind_of_matter_is_told_and_probed_along_the_fewest_directions():
    rattled, holed = bulk("Si", cubic=True).repeat(2), bulk("Cu", cubic=True).repeat(3)[1:]
    rattled.rattle(0.03, seed=0)
    holed.rattle(0.05, seed=0)
    monoclinic = crystal("Zr", [(0.27, 0.04, 0.21)], spacegroup=14, cellpar=[5.2, 5.2, 5.3, 90, 99, 90])
    liquid = symmforce.build("O:40")
    cases = [
        (rattled, Kind.CRYSTAL, 1),
        (bulk("ZnO", "wurtzite", a=3.25), Kind.CRYSTAL, 2),
        (monoclinic, Kind.CRYSTAL, 4),
        (holed, Kind.LATTICE, 6),
        (liquid, Kind.AMORPHOUS, 1),
    ]
    for atoms, kind, count in cases:
        matter = Matter.of(atoms, "")
        directions, parts = matter.probes()
        assert (matter.kind, len(directions)) == (kind, count)
        along = np.einsum("da,pab,db->dp", directions, parts, directions)
        np.testing.assert_allclose(along, np.eye(count), atol=1e-6)


def test_only_a_natural_mixture_scatters():
    atoms = Atoms("Si2NaTc", masses=[None, 27.977, None, None])
    np.testing.assert_allclose(mass_variances(atoms), [2.01e-4, 0, 0, 0], rtol=0.01)


def test_a_sheet_and_the_phonons_of_disorder_are_refused(trained):
    with pytest.raises(InputError, match="sheet"):
        symmforce.conductivity(trained, graphene("Cu2", a=4.2, vacuum=8))
    alloy = bulk("Cu", a=3.87, cubic=True).repeat(3)
    alloy.symbols[np.random.default_rng(0).permutation(108)[:54]] = "Au"
    with pytest.raises(InputError, match="need an ordered crystal"):
        symmforce.conductivity(trained, alloy, method="phonons")
