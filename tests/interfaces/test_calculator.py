import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.filters import FrechetCellFilter
from ase.io import Trajectory, read
from ase.md.verlet import VelocityVerlet
from ase.mep import NEB
from ase.optimize import BFGS, FIRE
from helpers import CHARGED_SIZES, alloy, random_model

from symmforce import InputError, SymmForceCalculator

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")


def attached(atoms, model, **options):
    atoms.calc = SymmForceCalculator(model, **options)
    return atoms


def test_per_atom_results_add_up_and_follow_the_labels_conventions(trained):
    atoms = attached(alloy(1000), trained)
    assert atoms.get_potential_energy(force_consistent=True) == atoms.get_potential_energy()
    assert atoms.get_potential_energies().sum() == pytest.approx(atoms.get_potential_energy())
    np.testing.assert_allclose(atoms.get_stresses().sum(0), atoms.get_stress())
    np.testing.assert_allclose(atoms.get_stress(), EMT().get_stress(atoms), atol=3e-3)
    np.testing.assert_allclose(atoms.get_forces(), EMT().get_forces(atoms), atol=0.1)


def test_energy_drift_falls_as_the_square_of_the_time_step(trained):
    def drift(femtoseconds):
        atoms = attached(alloy(5), trained, dtype="float64")
        dynamics, totals = VelocityVerlet(atoms, femtoseconds * units.fs), []
        dynamics.attach(lambda: totals.append(atoms.get_total_energy()))
        dynamics.run(round(200 / femtoseconds))
        return np.ptp(totals)

    coarse, medium, fine = map(drift, (4, 2, 1))
    assert (coarse / medium, medium / fine) == pytest.approx((4, 4), rel=0.03)


def test_a_cell_filter_relaxes_to_the_references_volume(trained, tmp_path):
    volumes = []
    for calculator in (EMT(), SymmForceCalculator(trained)):
        atoms = alloy(7)
        atoms.calc = calculator
        assert BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=0.005, steps=200)
        volumes.append(atoms.get_volume())
    assert volumes[1] == pytest.approx(volumes[0], rel=0.01)
    with Trajectory(tmp_path / "relaxed.traj", "w") as trajectory:
        trajectory.write(atoms)
    assert read(tmp_path / "relaxed.traj").get_potential_energy() == atoms.get_potential_energy()


def test_neb_finds_a_symmetric_barrier_for_a_vacancy_hop(trained):
    crystal = bulk("Cu", a=3.7, cubic=True).repeat(2)
    images = [crystal[1:] for _ in range(5)]
    images[-1].positions[0] = crystal.positions[0]
    band, calculator = (
        NEB(images, method="improvedtangent", allow_shared_calculator=True),
        SymmForceCalculator(trained),
    )
    band.interpolate()
    for image in images:
        image.calc = calculator
    assert FIRE(band, logfile=None).run(fmax=0.05, steps=200)
    energies = np.array([image.get_potential_energy() for image in images])
    assert energies.argmax() == 2
    np.testing.assert_allclose(energies, energies[::-1], atol=1e-3)


@pytest.mark.parametrize("neighbor_list", ["vesin", "ase"])
def test_a_cell_smaller_than_the_cutoff_and_unwrapped_positions(neighbor_list):
    primitive, cubic = (
        attached(bulk("Cu", cubic=cubic), random_model(), dtype="float64", neighbor_list=neighbor_list)
        for cubic in (False, True)
    )
    cubic.positions += np.random.default_rng(0).integers(-50, 50, (4, 3)) @ cubic.cell
    np.testing.assert_allclose(cubic.get_potential_energies(), primitive.get_potential_energy(), atol=1e-10)


def test_an_open_direction_is_the_same_as_a_wide_vacuum():
    slab, padded = (attached(alloy(), random_model(), dtype="float64") for _ in range(2))
    slab.cell[2], slab.pbc = 0, [True, True, False]
    padded.cell[2] = [0, 0, 30]
    np.testing.assert_allclose(slab.get_forces(), padded.get_forces(), atol=1e-10)
    with pytest.raises(PropertyNotImplementedError, match="volume"):
        slab.get_stress()


def test_a_lone_atom_and_no_atoms(backend, device):
    model = random_model()
    lone, nothing = (
        attached(Atoms(text), model, dtype="float64", backend=backend, device=device) for text in ("Cu", "")
    )
    assert lone.get_potential_energy() == pytest.approx((model.offsets + model.isolated)[1].item())
    assert lone.get_forces().tolist() == [[0, 0, 0]]
    assert (nothing.get_potential_energy(), nothing.get_forces().shape) == (0, (0, 3))


CHANGES = {
    "position": lambda atoms: atoms.positions.__setitem__((0, 0), atoms.positions[0, 0] + 1e-6),
    "cell": lambda atoms: atoms.cell.array.__imul__(1.01),
    "periodicity": lambda atoms: atoms.pbc.__setitem__(0, False),
    "element": lambda atoms: atoms.numbers.__setitem__(0, 1),
    "count": lambda atoms: atoms.pop(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_place_never_gives_a_stale_result(change):
    atoms = attached(alloy(), random_model(), dtype="float64")
    before = atoms.get_potential_energy()
    CHANGES[change](atoms)
    fresh = attached(atoms.copy(), random_model(), dtype="float64").get_potential_energy()
    assert atoms.get_potential_energy() == pytest.approx(fresh, abs=1e-12)
    assert abs(fresh - before) > 1e-10


@pytest.mark.parametrize(
    ("array", "value", "message"),
    [
        ("numbers", 26, "holds Fe, which the model never saw"),
        ("positions", np.nan, "NaN"),
        ("positions", 0, "coincide"),
    ],
)
def test_bad_atoms_are_refused_every_time(array, value, message):
    atoms = attached(alloy(), random_model())
    atoms.get_forces()
    atoms.arrays[array][:2] = value
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            atoms.get_forces()


def test_the_calculator_leaves_the_model_and_torch_as_they_were(tmp_path):
    model, threads = random_model(), torch.get_num_threads()
    model.save(tmp_path / "model.safetensors")
    sources = model, tmp_path / "model.safetensors"
    energies = [attached(alloy(), source, threads=threads + 1).get_potential_energy() for source in sources]
    assert energies[0] == pytest.approx(energies[1], abs=1e-5)
    assert (model.mlp.first.dtype, model.mlp.first.requires_grad, torch.get_num_threads()) == (
        torch.float64,
        True,
        threads,
    )


@pytest.mark.parametrize("duplicate", [deepcopy, lambda atoms: pickle.loads(pickle.dumps(atoms))])
@pytest.mark.parametrize("has_charges", [False, True])
def test_a_used_calculator_can_be_copied_and_pickled(trained, duplicate, has_charges):
    atoms = attached(
        alloy(), random_model(CHARGED_SIZES) if has_charges else trained, dtype="float64", device="cpu"
    )
    atoms.get_forces()
    other = duplicate(atoms)
    for each in (atoms, other):
        each.rattle(0.01)
    np.testing.assert_allclose(other.get_forces(), atoms.get_forces(), atol=1e-12)


def test_ase_takes_the_results_though_they_hold_an_uncertainty(trained):
    atoms = attached(alloy(), trained)
    assert atoms.get_properties(["energy"])["energy"] == atoms.get_potential_energy()
    stored = SinglePointCalculator(atoms, **atoms.calc.results)
    np.testing.assert_array_equal(stored.get_forces(), atoms.get_forces())
    assert atoms.calc.results["uncertainty"].shape == (8,)
    assert atoms.calc.get_property("uncertainty", atoms).min() > 0
    for copy in (deepcopy(atoms.calc.results), pickle.loads(pickle.dumps(atoms.calc.results))):
        np.testing.assert_array_equal(copy["uncertainty"], atoms.calc.results["uncertainty"])


def test_calculate_needs_no_list_of_properties(trained):
    calculator = SymmForceCalculator(trained)
    calculator.calculate(alloy(), None)
    assert calculator.results["energy"] == attached(alloy(), trained).get_potential_energy()
