"""Born charges, which follow from the charges as forces follow from the energies."""

import torch
from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.model.coulomb import open_projectors
from symmforce.model.sharing import LOG_SOFTNESS, RAW, Sharing


def born_charges(batch: Batch, sharing: Sharing, screening: Tensor, create_graph: bool) -> Tensor:
    """`Sharing.born_charges`, with its sums from autograd. `batch.vectors` must require a gradient."""
    moving = sharing.readouts[:, [RAW, LOG_SOFTNESS]]
    slopes = torch.stack([torch.ones_like(sharing.shift), sharing.shift], 1)
    (gradient,) = torch.autograd.grad(moving, batch.vectors, slopes, create_graph=create_graph)
    gradient = gradient.double()
    moments = gradient.new_zeros(len(batch.element), 3, 3)
    moments = moments.index_add(0, batch.neighbor, -batch.vectors[:, :, None] * gradient[:, None])
    gained = (-batch.sum_by_center(gradient)).index_add(0, batch.neighbor, gradient)
    return sharing.born_charges(moments, gained, sharing.arms(open_projectors(batch)), screening)


def periodic_fields(batch: Batch) -> Tensor | None:
    """(atoms, 3) V/Å, the applied field's part along the periodic directions, unless there is none."""
    if batch.fields is None or not batch.pbc.any():
        return None
    return (batch.fields - (batch.fields[:, None] @ open_projectors(batch))[:, 0])[batch.frame]
