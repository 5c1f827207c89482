"""The heat current, against the rate of the energy's moment Σ r·E."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from helpers import CHARGED_SIZES, DEEP_SIZES, ODD_SIZES, alloy, random_model

from symmforce import SymmForceCalculator
from symmforce.compute import Compute
from symmforce.inference.heat import HeatCurrent

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
CPU = Compute.choose(device="cpu", dtype="float64")


def rate_of_moment(model, atoms, velocities, charge_energy=None):
    """By differences. Each site's energy may count without `charge_energy` times its charge."""
    calculator, masses = SymmForceCalculator(model, "cpu", "float64"), atoms.get_masses()[:, None]
    accelerations = calculator.get_forces(atoms) / masses
    offsets = model.offsets.numpy()[np.searchsorted(model.numbers, atoms.numbers)]

    def moment(time):
        moved = Atoms(atoms, positions=atoms.positions + time * velocities)
        energies = calculator.get_potential_energies(moved) - offsets
        energies += (masses * (velocities + time * accelerations) ** 2).sum(1) / 2
        if charge_energy is not None:
            energies -= charge_energy * calculator.get_charges(moved)
        return energies @ moved.positions

    return (moment(1e-5) - moment(-1e-5)) / 2e-5


def heat_current(model, atoms, velocities, compute=CPU):
    site_energies = SymmForceCalculator(model, "cpu", "float64").get_potential_energies(atoms)
    return HeatCurrent(model, compute)(atoms, velocities, site_energies)


@pytest.mark.parametrize("sizes", [ODD_SIZES, DEEP_SIZES], ids=["local", "messages"])
def test_the_heat_current_is_the_rate_of_the_energys_moment(sizes, backend, device):
    model, atoms = random_model(sizes), Atoms(alloy(), pbc=False)
    velocities = np.random.default_rng(0).normal(0, 0.05, (8, 3))
    found = heat_current(
        model, atoms, velocities, Compute.choose(device=device, dtype="float64", backend=backend)
    )
    np.testing.assert_allclose(found, rate_of_moment(model, atoms, velocities), rtol=1e-6)


@pytest.mark.parametrize("messages", [0, 2])
def test_with_charges_a_cluster_in_a_growing_cell_tends_to_that_rate(messages):
    """A centre of inversion keeps the excess charge constant, and leaves the cluster no dipole."""
    model = random_model(replace(DEEP_SIZES, charges=True) if messages else CHARGED_SIZES)
    half = alloy(repeat=(1, 1, 1))
    positions = half.positions + np.array([0.9, 0.8, 1.1])
    cluster = Atoms(np.tile(half.numbers, 2), np.concatenate([positions, -positions]))
    velocities = np.tile(np.random.default_rng(0).normal(0, 0.05, (4, 3)), (2, 1))
    batch = model.batch([cluster])
    batch = replace(batch, states=batch.states.double().requires_grad_())
    (slopes,) = torch.autograd.grad(model.run_stages(batch).sum(), batch.states)
    expected = rate_of_moment(
        model, cluster, velocities, float(slopes[0, 0] - model.charges.state_energies[0])
    )
    small, large = (
        heat_current(model, Atoms(cluster, cell=[side] * 3, pbc=True), velocities) for side in (30, 60)
    )
    np.testing.assert_allclose(large + (large - small) / 7, expected, rtol=3e-4)  # The images act as 1 / V.


@pytest.mark.parametrize("sizes", [DEEP_SIZES, CHARGED_SIZES], ids=["messages", "charges"])
def test_a_supercell_has_the_heat_current_of_its_copies(sizes):
    model, atoms = random_model(sizes), alloy(repeat=(1, 1, 1))
    velocities = np.random.default_rng(0).normal(0, 0.05, (4, 3))
    one = heat_current(model, atoms, velocities)
    three = heat_current(model, atoms.repeat((1, 3, 1)), np.tile(velocities, (3, 1)))
    np.testing.assert_allclose(three, 3 * one, rtol=1e-7 if sizes.charges else 1e-9)
