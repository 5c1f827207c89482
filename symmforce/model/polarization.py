"""Dipoles and Born charges, which follow from the charges as forces follow from the energies."""

import torch
from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.model.charges import LOG_SOFTNESS, RAW
from symmforce.model.coulomb import open_projectors
from symmforce.model.stage import Charges


def dipoles(batch: Batch, charges: Charges) -> Tensor:
    """(atoms, 3) e·Å, each atom's q·r, with the positions as they were given."""
    assert batch.positions is not None
    return (charges.screening * charges.values)[:, None] * batch.positions


def born_charges(batch: Batch, charges: Charges, create_graph: bool) -> Tensor:
    """(atoms, 3, 3) e, Z_i[a, b] = ∂(dipole)[a] / ∂r_i[b]. `batch.vectors` must require a gradient.

    Moving atom i changes each neighbour's charge by ∂p_j, where p = raw + shift with the excess held fixed.
    The whole structure gives up the sum of these, from the centre c of its softness:

        Z_i = q_i + Σ_j (r_j - r_i) ⊗ ∂p_j/∂r_i + (r_i - c) ⊗ Σ_j ∂p_j/∂r_i

    A periodic direction has no centre. There the last term is left out, and the mean that this leaves in
    the sum of all Z is taken off every atom.
    """
    assert batch.positions is not None and batch.states is not None
    moving = charges.readouts[:, [RAW, LOG_SOFTNESS]]
    slopes = torch.stack([torch.ones_like(charges.shift), charges.shift], 1)
    (gradient,) = torch.autograd.grad(moving, batch.vectors, slopes, create_graph=create_graph)
    gradient = gradient.double()
    identity = torch.eye(3).to(gradient)
    born = charges.values[:, None, None] * identity
    born = born.index_add(0, batch.neighbor, -batch.vectors[:, :, None] * gradient[:, None])

    gained = (-batch.sum_by_center(gradient)).index_add(0, batch.neighbor, gradient)
    centers = batch.sum_by_frame(charges.share[:, None] * batch.positions)
    arms = open_projectors(batch)[batch.frame] @ (batch.positions - centers[batch.frame])[:, :, None]
    born = charges.screening[:, None, None] * (born + arms * gained[:, None])
    return born + batch.mean_share(batch.states[:, 0, None, None] * identity - batch.sum_by_frame(born))


def periodic_fields(batch: Batch) -> Tensor | None:
    """(atoms, 3) V/Å, the applied field's part along the periodic directions, unless there is none."""
    if batch.fields is None or batch.pbc is None or not batch.pbc.any():
        return None
    return (batch.fields - (batch.fields[:, None] @ open_projectors(batch))[:, 0])[batch.frame]
