"""Forces and virials, which all follow from g = ∂E/∂(neighbour vector)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from symmforce.data.batch import Batch

VOIGT = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]  # xx yy zz yz xz xy


@dataclass(frozen=True)
class Prediction:
    energies: Tensor  # (atoms,) eV, float64
    forces: Tensor  # (atoms, 3) eV/Å
    strain_gradients: Tensor  # (atoms, 6) eV, in Voigt order; their sum is stress × volume, minus the virial


def forces_and_strain_gradients(batch: Batch, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """An edge pulls its centre by +g and its neighbour by -g, and gives each half of its r ⊗ g."""
    center, neighbor, vectors = batch.center, batch.neighbor, batch.vectors
    forces = (
        gradient.new_zeros(len(batch.element), 3)
        .index_add(0, center, gradient)
        .index_add(0, neighbor, -gradient)
    )
    a, b = VOIGT
    half = 0.25 * (vectors[:, a] * gradient[:, b] + vectors[:, b] * gradient[:, a])
    return forces, half.new_zeros(len(forces), 6).index_add(0, center, half).index_add(0, neighbor, half)


def differentiate(energies: Tensor, batch: Batch, create_graph: bool) -> Prediction:
    """Complete site energies that were computed from `batch.vectors` under autograd."""
    (gradient,) = torch.autograd.grad(energies.sum(), batch.vectors, create_graph=create_graph)
    return Prediction(energies, *forces_and_strain_gradients(batch, gradient))
