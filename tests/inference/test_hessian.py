import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.optimize import BFGS
from ase.vibrations import Vibrations, VibrationsData
from helpers import CHARGED_SIZES, DEEP_SIZES, ODD_SIZES, alloy, random_model

from symmforce import InputError, SymmForceCalculator
from symmforce.compute import Compute
from symmforce.inference.hessian import hessian


def by_differences(calculator, atoms, step=1e-5):
    rows = []
    for move in step * np.eye(3 * len(atoms)).reshape(-1, len(atoms), 3):
        ahead, behind = atoms.copy(), atoms.copy()
        ahead.positions, behind.positions = atoms.positions + move, atoms.positions - move
        rows.append((calculator.get_forces(behind) - calculator.get_forces(ahead)).ravel() / (2 * step))
    return np.array(rows)


@pytest.mark.parametrize(
    "sizes", [ODD_SIZES, DEEP_SIZES, CHARGED_SIZES], ids=["local", "messages", "charges"]
)
@pytest.mark.parametrize("pbc", [True, False, (True, False, True)])
def test_it_matches_finite_differences_and_obeys_the_acoustic_sum_rule(pbc, sizes):
    atoms, calculator = alloy(1, (1, 29, 79))[1:], SymmForceCalculator(random_model(sizes), dtype="float64")
    atoms.pbc = pbc
    matrix = calculator.get_hessian(atoms)
    np.testing.assert_allclose(matrix, by_differences(calculator, atoms), atol=1e-6 * abs(matrix).max())
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-10)
    np.testing.assert_allclose(matrix.reshape(21, 7, 3).sum(1), 0, atol=1e-10)


def test_some_rows_of_a_cell_that_takes_several_batches_match_finite_differences():
    atoms, calculator = alloy(1, repeat=(5, 5, 5)), SymmForceCalculator(random_model(), dtype="float64")
    rows = np.random.default_rng(0).permutation(len(atoms))[:400]
    found = hessian(calculator.model, atoms, Compute.choose(device="cpu"), of_atoms=rows)
    for place in 0, 399:
        ahead, behind = atoms.copy(), atoms.copy()
        ahead.positions[rows[place], 1] += 1e-5
        behind.positions[rows[place], 1] -= 1e-5
        expected = (calculator.get_forces(behind) - calculator.get_forces(ahead)).ravel() / 2e-5
        np.testing.assert_allclose(found[3 * place + 1], expected, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("edges", [1, 500, 100_000])
def test_some_rows_of_a_model_with_charges_do_not_depend_on_how_many_a_pass_takes(edges, monkeypatch):
    monkeypatch.setattr("symmforce.inference.hessian.EDGES_OF_COPIES", edges)
    atoms = alloy(1, (1, 29, 79))[1:]
    calculator = SymmForceCalculator(random_model(CHARGED_SIZES), dtype="float64")
    rows = np.array([5, 0, 3, 6, 2])
    found = hessian(calculator.model, atoms, Compute.choose(device="cpu"), of_atoms=rows)
    expected = by_differences(calculator, atoms).reshape(7, 3, 21)[rows].reshape(15, 21)
    np.testing.assert_allclose(found, expected, atol=1e-6 * abs(expected).max())


def test_every_back_end_gives_the_same(backend, device):
    atoms, model = Atoms("HCuAu", [[0, 0, 0], [2, 0.3, 0], [0.4, 2.4, 0.2]]), random_model()
    expected = by_differences(SymmForceCalculator(model, dtype="float64"), atoms)
    found = SymmForceCalculator(model, device, backend=backend).get_hessian(atoms)
    np.testing.assert_allclose(found, expected, atol=1e-6 * abs(expected).max())


def test_it_gives_the_frequencies_of_ases_vibrations(trained, tmp_path):
    atoms = alloy(repeat=(1, 1, 1))
    atoms.calc = SymmForceCalculator(trained, dtype="float64")
    BFGS(atoms, logfile=None).run(fmax=1e-4)
    analytic = VibrationsData.from_2d(atoms, atoms.calc.get_hessian()).get_frequencies()
    vibrations = Vibrations(atoms, name=tmp_path / "cache", delta=1e-4)
    vibrations.run()
    np.testing.assert_allclose(analytic[3:], vibrations.get_frequencies()[3:], rtol=1e-5)
    np.testing.assert_allclose(analytic[:3], 0, atol=1e-3)


@pytest.mark.parametrize("sizes", [ODD_SIZES, CHARGED_SIZES], ids=["local", "charges"])
def test_atoms_with_no_other_neighbours_and_too_many_atoms(sizes):
    calculator = SymmForceCalculator(random_model(sizes))
    for atoms in (Atoms(), Atoms("Cu"), bulk("Cu")):
        np.testing.assert_allclose(calculator.get_hessian(atoms), np.zeros((3 * len(atoms),) * 2), atol=1e-10)
    with pytest.raises(InputError, match="past the limit"):
        calculator.get_hessian(bulk("Cu").repeat(18))
