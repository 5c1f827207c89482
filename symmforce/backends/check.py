"""Holding a back end's engine against the reference, on a tiny structure and with random weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk

from symmforce.backends.integrator import Bath, Motion
from symmforce.backends.interface import Backend
from symmforce.backends.reference import ReferenceBackend
from symmforce.compute import Compute
from symmforce.model.architecture import Architecture
from symmforce.model.definition import Model
from symmforce.model.strain import strain_modes
from symmforce.model.uncertainty import Uncertainty

TOLERANCES = {torch.float32: 2e-3, torch.float64: 1e-6}  # of an error, over the largest value of its kind
STEPS = 4  # In this many, a step runs on its own, is captured in a graph and is replayed.


def tiny_structure(numbers: Sequence[int], cutoff: float, copies: int = 1) -> Atoms:
    """A rattled fcc crystal of the first elements in turn, whose atoms each have 18 or so neighbours."""
    atoms = bulk("H", "fcc", a=0.85 * cutoff, cubic=True).repeat(copies)
    atoms.numbers = np.resize(numbers[:2], len(atoms))
    atoms.rattle(0.02 * cutoff, seed=0)
    return atoms


@torch.no_grad()
def random_model(sizes: Architecture, numbers: Sequence[int]) -> Model:
    model = Model(sizes, numbers).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 0.1, generator=generator)
    for network in model.networks:
        network.radial.start.uniform_(0, 1, generator=generator)[..., 2 * sizes.radial :] *= sizes.cutoff
        network.radial.scale.fill_(0.5)
    model.uncertainty = Uncertainty(len(numbers), sizes.features).double()
    model.uncertainty.probe.normal_(0, 0.1, generator=generator)
    return model


def engine_error(backend: Backend, compute: Compute, sizes: Architecture, numbers: Sequence[int]) -> float:
    """The largest relative error in a force call, and after a few steps at constant pressure."""
    model, results = random_model(sizes, numbers), []
    exact = replace(compute.on_cpu(), dtype=torch.float64, backend="reference")
    for engine in (backend.engine(model, compute), ReferenceBackend().engine(model, exact)):
        atoms = tiny_structure(numbers, sizes.cutoff)
        modes = strain_modes(atoms.cell.array, atoms.pbc, "full")
        bath = Bath(True, 0.9, thermal_energy=0.05, cell_rate=1e-3, stiffening=1.0, modes=modes)
        inverse_mass = np.ones((len(atoms), 3)) / atoms.get_masses()[:, None]
        first = engine(atoms, stresses=True)
        engine.advance(
            motion := Motion(atoms, 0 * inverse_mass, first, 0, units.fs / 2, inverse_mass, bath), STEPS
        )
        results.append([*vars(first).values(), motion.velocities, atoms.cell.array, motion.outputs.forces])
    return largest_error(*results)


def largest_error(found: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> float:
    """Of any array, over that array's largest value. It is NaN if any number is."""
    return float(
        np.max([abs(a - b).max() / (abs(b).max() + 1e-12) for a, b in zip(found, expected, strict=True)])
    )
