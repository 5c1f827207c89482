"""`properties` against the model's teacher, EMT, and against routes of ASE's that share no code with ours."""

import json
from itertools import count

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc100, fcc111
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from ase.vibrations import VibrationsData
from helpers import CHARGED_SIZES, command_line, random_model
from scipy.spatial.transform import Rotation

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.compute import Compute
from symmforce.inference.evaluator import Evaluator
from symmforce.model.coulomb import COULOMB
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.defects import slabs
from symmforce.workflows.properties.phonons import Phonons
from symmforce.workflows.properties.symmetry import Symmetry

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
SMALL = {"supercell": 10, "threads": 1}


def ordered():
    """Cu₃Au, in its cubic cell."""
    return Atoms(bulk("Cu", a=3.8, cubic=True), numbers=[79, 29, 29, 29])


@pytest.fixture(scope="module")
def found(trained):
    return symmforce.properties(trained, ordered(), **SMALL)


@pytest.fixture(scope="module")
def crystal(trained, found):
    atoms = ordered()
    atoms.set_cell(found["lattice"], scale_atoms=True)
    atoms.calc = SymmForceCalculator(trained, dtype="float64")
    return atoms


def test_the_cell_is_relaxed_and_close_to_the_teachers(found, crystal):
    assert (found["space_group"], found["formula"]) == ("Pm-3m", "AuCu3")
    np.testing.assert_allclose(crystal.get_stress(), 0, atol=1e-6)
    assert abs(EMT().get_stress(crystal)).max() < 1.5 * units.GPa


def test_the_elastic_constants_are_the_energys_curvatures(found, crystal):
    def curvature(strain):
        energies = []
        for amount in (-0.004, 0, 0.004):
            atoms = crystal.copy()
            atoms.set_cell(crystal.cell @ (np.eye(3) + amount * np.array(strain)), scale_atoms=True)
            energies.append(crystal.calc.get_potential_energy(atoms))
        return np.diff(energies, 2)[0] / 0.004**2 / crystal.get_volume() / units.GPa

    elastic = np.array(found["elastic"])
    assert elastic[0, 0] == pytest.approx(curvature(np.diag([1, 0, 0])), rel=0.01)
    assert elastic[5, 5] == pytest.approx(curvature([[0, 0.5, 0], [0.5, 0, 0], [0, 0, 0]]), rel=0.01)
    assert found["bulk_modulus"] == pytest.approx(curvature(np.eye(3)) / 9, rel=0.01)
    state = found["equation_of_state"]
    assert state["bulk_modulus"] == pytest.approx(found["bulk_modulus"], rel=0.03)
    assert state["volume"] == pytest.approx(crystal.get_volume() / 4, rel=1e-3)
    assert 2 < state["pressure_derivative"] < 7


def test_the_phonons_and_their_heat(found, crystal):
    energies = VibrationsData.from_2d(crystal, crystal.calc.get_hessian(crystal)).get_energies().real
    terahertz = energies * units._e / units._hplanck / 1e12
    np.testing.assert_allclose(found["phonons"]["special_points"]["G"], terahertz, atol=2e-3)
    states = found["phonons"]["density_of_states"]
    assert np.sum(states["states"]) * np.diff(states["frequencies"])[0] == pytest.approx(3, rel=0.02)
    assert found["heat_capacity"]["values"][-1] == pytest.approx(3 * 8.314, rel=0.01)


def test_the_expansion_is_that_of_gruneisens_rule(found, crystal):
    """A classical crystal gains a pressure of -kT · Σ ∂ln(ω)/∂V."""

    def log_frequencies(scale):
        atoms = crystal.repeat(3)
        atoms.set_cell(atoms.cell * scale, scale_atoms=True)
        return np.log(np.linalg.eigvalsh(crystal.calc.get_hessian(atoms))[3:]).mean() / 2

    gruneisen = (log_frequencies(0.999) - log_frequencies(1.001)) / 0.006
    expected = gruneisen * units.kB / (found["bulk_modulus"] * units.GPa * crystal.get_volume() / 4)
    assert found["thermal_expansion"]["linear_coefficient"][20] == pytest.approx(expected, rel=0.15)


def test_vacancies_and_surfaces_of_an_element_are_those_built_by_hand(trained, every_figure):
    found = symmforce.properties(trained, bulk("Cu", a=3.7), **SMALL)
    side = found["conventional_cell"]["a"]

    def excess(atoms):
        atoms.calc = SymmForceCalculator(trained, dtype="float64")
        BFGS(atoms, logfile=None).run(1e-3)
        return atoms.get_potential_energy() - len(atoms) * found["energy_per_atom"]

    assert found["vacancy_energy"] == pytest.approx(excess(bulk("Cu", a=side).repeat(4)[1:]), abs=2e-3)
    assert list(found["surfaces"]) == ["100", "110", "111"]
    for plane, build in (("100", fcc100), ("111", fcc111)):
        slab = build("Cu", (1, 1, 6), a=side, vacuum=8)
        expected = excess(slab) / (2 * slab.cell.area(2)) * 16.0218
        assert found["surfaces"][plane]["energy"] == pytest.approx(expected, abs=2e-3)


def test_a_surface_far_beyond_the_data_is_left_out_with_the_way_to_get_it(trained, monkeypatch):
    monkeypatch.setattr("symmforce.inference.committee.POWER", 1.0)
    found = symmforce.properties(trained, bulk("Cu", a=3.7), **SMALL)
    assert found["surfaces"]["110"]["energy"] is None and found.bulk_modulus > 100
    assert any("surface (110)" in note and "learn --task properties" in note for note in found.notes)


def test_a_model_of_bulk_alone_flags_its_surfaces_and_not_its_bulk(found):
    assert all(surface["outside_data"] for surface in found["surfaces"].values())
    assert [found["outside_data"][name] for name in ("lattice", "elastic", "surfaces")] == [
        False,
        False,
        True,
    ]
    assert sorted((each["element"], each["multiplicity"]) for each in found["vacancies"]) == [
        ("Au", 1),
        ("Cu", 3),
    ]


def test_the_command_gives_the_same_for_a_turned_and_rattled_supercell(
    trained, found, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    trained.save("m.safetensors")
    atoms, turn = ordered().repeat((1, 2, 1)), Rotation.from_rotvec([0, 0, np.pi / 4]).as_matrix()
    atoms.set_cell(atoms.cell @ turn, scale_atoms=True)
    atoms.rattle(5e-4)
    ase.io.write("<b>.xyz", atoms)
    words = ["properties", "m.safetensors", "<b>.xyz", "--supercell", "10"]
    other = json.loads(command_line([*words, "--json"], monkeypatch, capsys).out)
    np.testing.assert_allclose(other["lattice"], np.diag([1, 2, 1]) @ found["lattice"] @ turn, atol=1e-4)
    elastic = np.array(found["elastic"])
    assert other["elastic"][5][5] == pytest.approx((elastic[0, 0] - elastic[0, 1]) / 2, rel=0.01)
    np.testing.assert_allclose(other["standard_elastic"], elastic, atol=0.01 * elastic.max())
    assert other["vacancy_energy"] == pytest.approx(found["vacancy_energy"], abs=2e-3)
    assert "outside the data" in command_line(words, monkeypatch, capsys).out
    page = tmp_path / "m.<b>.html"
    assert page.read_text(encoding="utf-8").count("data:image/png") == 3
    page.write_text("mine")
    assert "exists already" in command_line(words, monkeypatch, capsys, status=2).err


@pytest.mark.parametrize(
    ("atoms", "planes"),
    [
        (bulk("CuAu", "wurtzite", a=3.3, c=5.3), 5),
        (bulk("CuAu", "rocksalt", a=5.2), 3),
        (
            Atoms(
                "CuAuH", [[0, 0, 0], [1.1, 1.7, 0.9], [2, 0.3, 2.2]], cell=[3, 3.4, 4, 80, 95, 107], pbc=True
            ),
            13,
        ),
    ],
)
def test_slabs_of_any_symmetry_keep_the_composition(atoms, planes):
    symmetry = Symmetry.of(atoms, 1e-3, "test")
    assert len(symmetry.low_index_planes()) == planes
    for plane in symmetry.low_index_planes():
        for slab in slabs(symmetry.conventional, plane, 10):
            assert slab.symbols.formula.reduce()[0] == atoms.symbols.formula.reduce()[0]
            assert len(slab) * atoms.get_volume() / len(atoms) / slab.cell.area(2) >= 10


def test_charges_split_lo_from_to_as_the_born_charges_demand():
    model, salt = random_model(CHARGED_SIZES), bulk("CuAu", "rocksalt", a=6.4)
    evaluator = Evaluator(model, Compute.choose(device="cpu", dtype="float64"))
    at_gamma = np.array(Phonons(evaluator, salt, np.array([2, 2, 2])).results().special_points["G"])
    squares = np.sort(np.sign(at_gamma) * (2e12 * np.pi * at_gamma / units.second) ** 2)
    optical = squares[abs(at_gamma) > 0.01]
    born = model.predict(salt)[0]["born_effective_charges"][0, 0, 0] / model.charges.screening().item()
    expected = 4 * np.pi * COULOMB * born**2 / salt.get_volume() * (1 / salt.get_masses()).sum()
    assert np.ptp(optical) == pytest.approx(expected, rel=1e-3)


def test_an_unstable_crystal_says_so_and_other_things_are_refused(trained, monkeypatch):
    monkeypatch.setattr(
        "symmforce.workflows.properties.crystal.elastic_constants", lambda *_: np.diag([9] * 5 + [-1])
    )
    found = symmforce.properties(trained, bulk("Cu", a=3.7), supercell=6)
    assert (found["shear_modulus"], found["thermal_expansion"]) == (None, None)
    assert "elastically unstable" in " ".join(found["notes"])
    large = ordered().repeat(3)
    large.rattle(0.1)
    for atoms, message in (
        (Atoms(ordered(), pbc=(True, True, False)), "is no crystal"),
        (Atoms(ordered(), info={"charge": 1}), "declares a charge"),
        (bulk("Fe"), "never saw"),
        (large, "past the limit of 100"),
        (ordered().repeat(8), "2,048 atoms are past the limit"),
        (Atoms(fcc111("Cu", (1, 1, 4), vacuum=6), pbc=True), "has vacuum"),
    ):
        with pytest.raises(InputError, match=message):
            symmforce.properties(trained, atoms)
    with pytest.raises(InputError, match="lower --supercell"):
        symmforce.properties(trained, ordered(), supercell=100)


def test_a_narrow_supercell_is_widened_and_an_isotope_keeps_its_mass(trained):
    natural, heavy = bulk("Cu", a=3.7), Atoms(bulk("Cu", a=3.7), masses=[4 * 63.546])
    wide, narrow = (
        symmforce.properties(trained, atoms, supercell=width) for atoms, width in ((natural, 12), (heavy, 3))
    )
    assert narrow.vacancy_energy == pytest.approx(wide.vacancy_energy, abs=0.02)
    assert (narrow.density / wide.density, narrow.phonons.highest / wide.phonons.highest) == pytest.approx(
        (4, 0.5), rel=0.01
    )


def test_a_variant_of_the_model_whose_crystal_collapses_is_noted_and_has_no_say(trained, monkeypatch):
    relax = Workbench.relax

    def collapse_one(bench, figure, *arguments, **options):
        minima = relax(bench, figure, *arguments, **options)
        if figure == "lattice" and next(lattices) == 3:  # The model's own two come first.
            minima[0].atoms.set_cell(minima[0].atoms.cell * 0.3, scale_atoms=True)
        return minima

    lattices = count(1)
    monkeypatch.setattr(Workbench, "relax", collapse_one)
    found = symmforce.properties(trained, bulk("Cu"), **SMALL)
    assert any("The crystal collapses with" in note for note in found["notes"])
    assert 0 < found["model_error"]["conventional_cell"]["a"] < 0.2
