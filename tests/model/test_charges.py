"""The physics that a model with charges must obey with any weights, under each boundary."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from helpers import CHARGED_SIZES, MESH_ERROR, alloy, random_model
from scipy.spatial.transform import Rotation

import symmforce
from symmforce import InputError, SymmForceCalculator
from symmforce.backends.select import get_backend

BOUNDARIES = {"crystal": True, "slab": (True, False, True), "molecule": False}
FIELD = np.array([0.2, -0.3, 0.1])
MODEL = random_model(CHARGED_SIZES)
every_boundary = pytest.mark.parametrize("boundary", BOUNDARIES)


@pytest.fixture(params=["reference", "numba"])
def calculator(request):
    return SymmForceCalculator(MODEL, "cpu", "float64", backend=request.param)


def ion(boundary, calculator=None, charge=1):
    atoms = alloy(3, (1, 29, 79), (1, 1, 1))
    atoms.pbc, atoms.calc = BOUNDARIES[boundary], calculator
    atoms.info |= {"charge": charge, "multiplicity": 2}
    return atoms


def slopes(function, atoms, step=1e-5):
    """(atoms, ..., 3) the derivative of a function in each position."""
    columns = []
    for move in step * np.eye(3 * len(atoms)).reshape(-1, len(atoms), 3):
        ahead, behind = atoms.copy(), atoms.copy()
        ahead.positions, behind.positions = atoms.positions + move, atoms.positions - move
        columns.append((function(ahead) - function(behind)) / (2 * step))
    return np.moveaxis(np.reshape(columns, (len(atoms), 3, *np.shape(columns[0]))), 1, -1)


@every_boundary
def test_forces_and_stress_match_finite_differences(boundary, calculator):
    atoms = ion(boundary, calculator)
    assert atoms.get_charges().sum() == pytest.approx(1, abs=1e-12)
    np.testing.assert_allclose(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), atol=1e-7)


@every_boundary
def test_every_back_end_gives_the_same_in_a_field(boundary, fused_backend):
    backend, device = fused_backend
    model = random_model(replace(CHARGED_SIZES, l_max=1, l_product=1, messages=1, l_message=1))
    found, expected = (
        SymmForceCalculator(model, *where, electric_field=FIELD)
        for where in ((device, "float64", 1, backend), ("cpu", "float64", 1, "reference"))
    )
    for calculator in (found, expected):
        calculator.calculate(ion(boundary), ["stresses", "born_effective_charges"])
    for name, value in expected.results.items():
        np.testing.assert_allclose(found.results[name], value, atol=MESH_ERROR * (1 + np.max(abs(value))))


def test_the_fused_gradient_of_a_loss_on_every_output_matches_the_reference():
    model = random_model(replace(CHARGED_SIZES, messages=1, l_message=1))
    batch = replace(model.batch([*map(ion, BOUNDARIES), Atoms("H")]), wants_born_charges=True)
    gradients = []
    for name in ("reference", "numba"):
        outputs = get_backend(name, batch.vectors.device).bind(model)(batch)
        assert outputs.born_charges is not None
        loss = sum(part.sin().sum() for part in vars(outputs).values())
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert all(gradient.abs().max() > 0 for gradient in gradients[0])
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-7)


@every_boundary
def test_rotation_translation_and_permutation_change_nothing(boundary, calculator):
    atoms, order = ion(boundary, calculator), [2, 0, 3, 1]
    matrix = -Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix()
    moved = atoms[order]
    moved.positions, moved.cell = moved.positions @ matrix + [0.3, -17, 40], atoms.cell @ matrix
    forces, born = atoms.get_forces(), calculator.get_born_effective_charges(atoms)
    np.testing.assert_allclose(calculator.get_forces(moved), (forces @ matrix)[order], atol=1e-7)
    turned = (matrix.T @ born @ matrix)[order]
    np.testing.assert_allclose(calculator.get_born_effective_charges(moved), turned, atol=1e-10)


@pytest.mark.parametrize("boundary", ["crystal", "slab"])
def test_a_supercell_gives_what_its_cell_gives(boundary, calculator):
    cell = ion(boundary)
    supercell = cell.repeat((2, 1, 3))
    supercell.info = {"charge": 6, "multiplicity": 7}
    for name in ("energies", "forces", "charges", "born_effective_charges"):
        expected = np.concatenate([calculator.get_property(name, cell)] * 6)
        np.testing.assert_allclose(calculator.get_property(name, supercell), expected, atol=1e-7)
    np.testing.assert_allclose(calculator.get_stress(supercell), calculator.get_stress(cell), atol=1e-8)


def test_the_born_charges_of_a_molecule_are_the_slopes_of_its_dipole(calculator):
    atoms = ion("molecule")
    expected = slopes(calculator.get_dipole_moment, atoms)
    np.testing.assert_allclose(calculator.get_born_effective_charges(atoms), expected, atol=1e-8)


def test_the_born_charges_of_a_crystal_are_the_slopes_of_its_polarisation(calculator):
    """For a long wave k, Σ q·sin(k·(r - r_i)) changes by k·Z_i as atom i moves. The error goes as k²."""
    cell = ion("crystal", charge=0)
    atoms = cell.repeat((40, 1, 1))
    wave = 2 * np.pi * atoms.cell.reciprocal()[0]

    def slope(atom):
        moments = []
        for step in (1e-5, -1e-5):
            moved = atoms.copy()
            moved.positions[atom, 2] += step
            phases = (moved.positions - atoms.positions[atom]) @ wave
            moments.append(calculator.get_charges(moved) @ np.sin(phases))
        return MODEL.charges.screening().item() * (moments[0] - moments[1]) / 2e-5

    born = calculator.get_born_effective_charges(cell)
    # The sum rule shifts all Born charges alike, so two of them are compared.
    assert wave @ (born[1] - born[2])[:, 2] == pytest.approx(slope(1) - slope(2), rel=5e-3)


@every_boundary
@pytest.mark.parametrize("charge", [0, -2])
def test_the_born_charges_sum_to_the_total_charge(boundary, charge, calculator):
    born = calculator.get_born_effective_charges(ion(boundary, charge=charge))
    assert abs(born).max() > 0.1
    np.testing.assert_allclose(born.sum(0), charge * np.eye(3), atol=1e-12)


@every_boundary
def test_a_field_adds_the_force_of_the_born_charges(boundary, calculator):
    atoms = ion(boundary, calculator)
    expected = atoms.get_forces() + FIELD @ calculator.get_born_effective_charges(atoms)
    calculator.set(electric_field=FIELD)
    np.testing.assert_allclose(atoms.get_forces(), expected, atol=1e-10)


def test_a_field_gives_a_molecule_the_energy_of_its_dipole_and_enters_its_hessian(calculator):
    atoms = ion("molecule", calculator)
    expected = atoms.get_potential_energy() - FIELD @ atoms.get_dipole_moment()
    calculator.electric_field = FIELD
    assert atoms.get_potential_energy() == pytest.approx(expected, abs=1e-10)
    by_differences = -slopes(calculator.get_forces, atoms).transpose(0, 3, 1, 2).reshape(12, 12)
    np.testing.assert_allclose(calculator.get_hessian(atoms), by_differences, atol=1e-6)


@pytest.mark.parametrize("key", ["charge", "total_charge", "Multiplicity"])
def test_a_change_of_charge_or_spin_is_a_new_calculation(key, calculator):
    atoms = Atoms(ion("molecule"), calculator=calculator, info={})
    before = atoms.get_forces()
    atoms.info[key] = 3
    assert abs(atoms.get_forces() - before).max() > 1e-3
    del atoms.info[key]
    np.testing.assert_allclose(atoms.get_forces(), before, atol=1e-12)


@pytest.mark.parametrize("info", [{"charge": "plus"}, {"charge": 1, "total_charge": 2}, {"spin": [1, 2]}])
def test_a_garbled_charge_or_spin_is_refused(info, calculator):
    with pytest.raises(InputError, match="must be one finite number"):
        calculator.get_forces(Atoms(ion("molecule"), info=info))


@pytest.mark.parametrize("field", [(1, 2), "xyz", (0, 0, np.nan), 0.1, (0, 0, 1e9)])
def test_a_field_must_be_three_numbers(field):
    with pytest.raises(InputError, match="three numbers"):
        SymmForceCalculator(MODEL, electric_field=field)


def test_a_model_without_charges_refuses_a_field():
    with pytest.raises(InputError, match="needs a model with charges"):
        symmforce.md(random_model(), alloy(), electric_field=FIELD)


@every_boundary
def test_the_compiled_dynamics_follow_the_definition_in_a_field(boundary):
    options = {"steps": 30, "timestep": 0.2, "temperature": 300, "dtype": "float64", "electric_field": FIELD}
    found, expected = (
        symmforce.md(MODEL, ion(boundary), backend=name, device="cpu", **options)
        for name in ("numba", "reference")
    )
    assert abs(expected.positions - ion(boundary).positions).max() > 0.01
    np.testing.assert_allclose(found.positions, expected.positions, atol=1e-7)


@every_boundary
def test_nve_conserves_energy_to_the_square_of_the_timestep(boundary, tmp_path):
    spreads = []
    for steps in (200, 400):
        path = tmp_path / f"{steps}.xyz"
        options = {"steps": steps, "timestep": 20 / steps, "interval": steps // 20, "dtype": "float64"}
        symmforce.md(MODEL, ion(boundary), path, ensemble="nve", temperature=300, **options)
        log = np.genfromtxt(path.with_suffix(".energies.csv"), delimiter=",", names=True)
        spreads.append(np.ptp(log["total_eV"]) / np.ptp(log["potential_eV"]))
    assert spreads[0] < 0.01
    assert spreads[0] / spreads[1] == pytest.approx(4, rel=0.05)
