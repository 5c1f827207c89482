"""The physics that any weights must obey, on every back end."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from helpers import DEEP_SIZES, ODD_SIZES, alloy, random_model
from scipy.spatial.transform import Rotation

from symmforce import SymmForceCalculator
from symmforce.model.architecture import PRESETS, choose_architecture
from symmforce.options.training import ModelOptions


@pytest.fixture(params=["local", "messages"])
def evaluate(backend, device, request):
    # Triton's interpreter is slow, and the GPU engine's own tests hold larger models to the definition.
    sizes = replace(ODD_SIZES, l_max=1, l_product=1, products=1) if backend == "triton" else ODD_SIZES
    if request.param == "messages":
        sizes = replace(sizes, messages=1, l_message=1) if backend == "triton" else DEEP_SIZES
    calculator = SymmForceCalculator(random_model(sizes), device, "float64", backend=backend)

    def results(atoms):
        calculator.get_potential_energy(atoms)
        return dict(calculator.results)

    return results


def small_cell():
    return alloy(3, (1, 29, 79), (1, 1, 1))


def test_forces_match_finite_differences(evaluate):
    atoms, direction = small_cell(), np.random.default_rng(0).normal(size=(4, 3))
    energies = []
    for step in (1e-5, -1e-5):
        moved = atoms.copy()
        moved.positions += step * direction
        energies.append(evaluate(moved)["energy"])
    assert np.vdot(evaluate(atoms)["forces"], direction) == pytest.approx(
        np.diff(energies)[0] / 2e-5, rel=1e-7
    )


def test_stress_matches_finite_differences(evaluate):
    atoms, (xx, yy, zz, yz, xz, xy) = small_cell(), (voigt := np.random.default_rng(0).normal(size=6))
    strain = np.array([[xx, xy / 2, xz / 2], [xy / 2, yy, yz / 2], [xz / 2, yz / 2, zz]])
    energies = []
    for step in (-1e-6, 1e-6):
        strained = atoms.copy()
        strained.set_cell(atoms.cell @ (np.eye(3) + step * strain), scale_atoms=True)
        energies.append(evaluate(strained)["energy"])
    expected = np.diff(energies)[0] / 2e-6 / atoms.get_volume()
    assert evaluate(atoms)["stress"] @ voigt == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("handedness", [1, -1])
def test_rotation_reflection_translation_and_permutation_change_nothing(evaluate, handedness):
    atoms, matrix, order = (
        small_cell(),
        handedness * Rotation.from_rotvec([0.3, -1.1, 0.7]).as_matrix(),
        [2, 0, 3, 1],
    )
    moved = Atoms(
        atoms.numbers, atoms.positions @ matrix + [0.3, -17, 40], cell=atoms.cell @ matrix, pbc=True
    )[order]
    before, after = evaluate(atoms), evaluate(moved)
    np.testing.assert_allclose(after["energies"], before["energies"][order], atol=1e-11)
    np.testing.assert_allclose(after["forces"], (before["forces"] @ matrix)[order], atol=1e-11)


def test_energy_is_extensive_over_supercells(evaluate):
    cell, supercell = evaluate(small_cell()), evaluate(small_cell().repeat((2, 1, 3)))
    assert supercell["energy"] == pytest.approx(6 * cell["energy"], abs=1e-10)
    np.testing.assert_allclose(supercell["stress"], cell["stress"], atol=1e-12)


def test_a_neighbour_leaves_smoothly_at_the_cutoff(evaluate):
    def trimer(distance):
        return evaluate(Atoms("CuAuH", [[0, 0, 0], [-2.5, 0, 0], [distance, 0, 0]]))

    outside, forces = trimer(4.6), [abs(trimer(r)["forces"][2, 0]) for r in (4.2, 4.4, 4.45)]
    assert trimer(4.5 - 1e-3)["energy"] == pytest.approx(outside["energy"], abs=1e-13)
    # The CPU's engine rounds forces to 10⁻¹² eV/Å, so the last may be 0.
    assert forces[0] > 1e3 * forces[1] > 1e9 * forces[2] >= 0 == outside["forces"][2, 0]


def test_a_batch_gives_each_structure_its_own_result(backend, device):
    model, structures = random_model().to(device), [small_cell(), Atoms("H"), alloy(1)]
    together = vars(model(model.batch(structures), backend))
    apart = [vars(model(model.batch([atoms]), backend)) for atoms in structures]
    torch.testing.assert_close(together, {name: torch.cat([one[name] for one in apart]) for name in together})


def test_float32_keeps_large_total_energies_exact():
    model = random_model()
    model.offsets += 12345.678901
    single, double = (SymmForceCalculator(model, dtype=dtype) for dtype in ("float32", "float64"))
    assert single.get_potential_energy(alloy()) == pytest.approx(
        double.get_potential_energy(alloy()), abs=1e-4
    )
    assert model.float().offsets.dtype == torch.float64


@pytest.mark.parametrize("elements", [1, 2, 3, 7, 89])
def test_presets_keep_to_their_budgets_by_a_count_that_covers_their_matrix_products(elements):
    budgets = {"g1": 0.1e6, "fast": 0.1e6, "balanced": 0.3e6, "accurate": 3e6, "deep": 3e6}
    for preset in PRESETS:
        sizes = choose_architecture(ModelOptions(preset), elements, 5.0)
        model, harmonics = random_model(replace(sizes, element_rank=1)), (sizes.l_max + 1) ** 2
        # Forth and back, each weight takes two multiply-adds for every harmonic that it acts on.
        uses = {"embed": sizes.l_max + 1, "mix": sizes.l_product + 1, "first": 1, "deeper": 1}
        uses |= {"send": 1, "send_angular": 3}
        products = 4 * sum(uses[name.split()[0]] * stack.numel() for name, stack in model.matrices.items())
        density = 30 * 6 * harmonics * sizes.radial
        assert products + density < sizes.flops(30) <= budgets[preset]
