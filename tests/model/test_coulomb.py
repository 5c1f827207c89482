"""The Coulomb sum under each boundary: against closed forms, and the mesh against the plain sum."""

import math

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from helpers import CHARGED_SIZES, alloy, random_model
from scipy.special import erf, erfc

from symmforce import InputError, SymmForceCalculator
from symmforce.backends.cpu.coulomb import CoulombSum, Meshes, Structures
from symmforce.data.neighbors import find_neighbors
from symmforce.model.coulomb import COULOMB, coulomb_potentials

SMEARING = 1.2  # Å
WIDTH = math.sqrt(2) * SMEARING
MODEL = random_model(CHARGED_SIZES)


def plain_potentials(atoms, charges):
    return coulomb_potentials(
        MODEL.batch([atoms]), torch.tensor(charges, dtype=torch.float64), SMEARING
    ).numpy()


def fast_sum(atoms, charges, dtype="float64"):
    structures = Structures.of(MODEL.batch([atoms]))
    return CoulombSum(structures, np.array(charges, float), Meshes(SMEARING, np.dtype(dtype), threads=1))


@pytest.fixture(params=["plain", "mesh"])
def point_energy(request):
    """The energy of point charges in a cell, which differs from ours for each charge and for close pairs."""

    def energy(atoms, charges):
        charges = np.array(charges, float)
        is_plain = request.param == "plain"
        potentials = plain_potentials(atoms, charges) if is_plain else fast_sum(atoms, charges).potentials
        i, j, vectors = find_neighbors(atoms, 10.0)
        distances = np.linalg.norm(vectors, axis=1)
        close = COULOMB * charges[i] * charges[j] * erfc(distances / WIDTH) / distances
        own = COULOMB * 2 / (math.sqrt(math.pi) * WIDTH) * (charges @ charges)
        return (charges @ potentials - own + close.sum()) / 2

    return energy


def test_rock_salt_has_its_madelung_constant(point_energy):
    energy = point_energy(bulk("CuAu", "rocksalt", a=5.64), [1, -1])
    assert -energy * 2.82 / COULOMB == pytest.approx(1.747564594633, abs=1e-8)


def test_a_square_layer_has_its_madelung_constant(point_energy):
    layer = Atoms("CuAu", [[0, 0, 0], [3, 0, 0]], cell=[[3, 3, 0], [3, -3, 0], [0, 0, 0]], pbc=[1, 1, 0])
    assert -point_energy(layer, [1, -1]) * 3 / COULOMB == pytest.approx(1.615542626713, abs=1e-8)


def test_a_charge_in_a_neutralising_background_has_the_energy_of_a_wigner_lattice(point_energy):
    side = 12.0
    smearing_of_background = math.pi * WIDTH**2 / (2 * side**3)
    energy = point_energy(Atoms("Cu", cell=[side] * 3, pbc=True), [1]) / COULOMB - smearing_of_background
    assert -2 * side * energy == pytest.approx(2.837297479481, abs=1e-7)


def test_a_polar_slab_is_a_capacitor_that_its_images_do_not_reach(point_energy):
    def energy(gap):
        return point_energy(Atoms("CuAu", [[0, 0, 0], [0, 0, gap]], cell=[3, 3, 22], pbc=[1, 1, 0]), [1, -1])

    assert energy(21) - energy(20) == pytest.approx(2 * math.pi * COULOMB / 9, rel=1e-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 2e-4)])
@pytest.mark.parametrize("pbc", [True, (True, False, True), False])
def test_the_fast_sum_equals_the_plain_one_in_a_skewed_and_charged_cell(pbc, dtype, tolerance):
    atoms = alloy(repeat=(2, 3, 2))
    atoms.cell[2] += 2 * atoms.cell[0]
    atoms.pbc = pbc
    charges = np.random.default_rng(0).normal(0.1, 1, len(atoms))
    expected = plain_potentials(atoms, charges)
    np.testing.assert_allclose(fast_sum(atoms, charges, dtype).potentials, expected, atol=tolerance * 14.4)


def test_a_large_cluster_on_a_mesh_feels_no_images():
    atoms = alloy(repeat=(16, 16, 16))
    atoms.pbc = False
    charges = np.random.default_rng(0).normal(0.01, 1, len(atoms))
    meshes = Meshes(SMEARING, np.dtype("float32"), threads=1)
    assert meshes.mesh_for(atoms.positions, np.zeros((0, 3))) is not None
    found = fast_sum(atoms, charges, "float32").potentials
    for atom in (0, 2000, len(atoms) - 1):
        distances = np.linalg.norm(atoms.positions - atoms.positions[atom], axis=1).clip(1e-9)
        expected = COULOMB * charges @ (erf(distances / WIDTH) / distances)
        assert found[atom] == pytest.approx(expected, abs=3e-3)


def test_a_molecule_in_a_growing_box_nears_the_free_one_as_its_dipole_demands():
    molecule = Atoms("CuHAu", [[0, 0, 0], [2.1, 0.2, 0], [2.6, 2.4, 0.3]])
    calculator = SymmForceCalculator(MODEL, dtype="float64")
    free, dipole = calculator.get_potential_energy(molecule), calculator.get_dipole_moment(molecule)
    for side, tolerance in ((25, 0.1), (50, 0.025)):
        boxed = Atoms(molecule, cell=[side] * 3, pbc=True)
        expected = -2 * math.pi / 3 * COULOMB * (dipole @ dipole) / side**3
        assert calculator.get_potential_energy(boxed) - free == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_wires_and_endless_boxes_are_refused(backend):
    calculator = SymmForceCalculator(MODEL, "cpu", backend=backend)
    with pytest.raises(InputError, match="one direction only"):
        calculator.get_forces(Atoms("Cu", cell=[3, 9, 9], pbc=[1, 0, 0]))
    with pytest.raises(InputError, match="past the limit"):
        calculator.get_forces(Atoms("Cu", cell=[5000] * 3, pbc=True))
