"""Second derivatives of the energy in the positions."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.select import get_backend
from symmforce.backends.weights import is_local
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.errors import InputError
from symmforce.limits import MAX_HESSIAN_ATOMS
from symmforce.model.definition import Model
from symmforce.model.density import Density
from symmforce.threads import torch_threads


def hessian(
    model: Model,
    atoms: Atoms,
    compute: Compute,
    field: np.ndarray | None = None,
    of_atoms: np.ndarray | None = None,
) -> np.ndarray:
    """(3·atoms, 3·atoms) eV/Å², in float64. In a periodic cell, an atom moves with all its images.

    `of_atoms` may give the indices of the atoms whose rows are wanted.
    """
    if len(atoms) > MAX_HESSIAN_ATOMS:
        raise InputError(f"a Hessian of {len(atoms):,} atoms is past the limit of {MAX_HESSIAN_ATOMS:,}")
    compute = replace(compute.on_cpu() if compute.is_auto else compute, dtype=torch.float64)
    structure = replace(model.neighborhoods(atoms, compute, "the structure"), field=field)
    batch = Batch.join([structure], compute.device)
    density = get_backend(compute.backend, compute.device).density
    rows = list(range(len(atoms))) if of_atoms is None else of_atoms.tolist()
    with torch.enable_grad(), torch_threads(compute.torch_threads):
        if is_local(model) and (of_atoms is None or len(rows) > structure.counts.max()):
            matrix = _edge_by_edge(model.frozen(compute), batch, density)[rows]
        else:
            matrix = _atom_by_atom(model.frozen(compute), batch, density, rows)
    return matrix.reshape(3 * len(rows), 3 * len(atoms)).cpu().numpy()


def _edge_by_edge(model: Model, batch: Batch, density: Density) -> Tensor:
    """For a model in which a site's energy depends on its own edges alone.

    One pass through the dual kernels, with every atom's n-th edge moving along one axis, gives a column of
    every site's Hessian at once. So the number of passes does not grow with the structure.
    """
    center, neighbor = batch.center, batch.neighbor.long()
    vectors = batch.vectors.requires_grad_()
    matrix = vectors.new_zeros(len(batch.element), 3, len(batch.element), 3)
    (gradient,) = torch.autograd.grad(model.run_stages(batch, density).sum(), vectors, create_graph=True)
    for n, axis in product(range(max(batch.first.diff().tolist(), default=0)), range(3)):
        moved = batch.first[center] + n  # for each edge, the edge of the same centre that moves
        kept = moved < batch.first[center + 1]
        direction = torch.zeros_like(vectors)
        direction[moved[kept], axis] = 1
        column = torch.autograd.grad(gradient, vectors, direction, retain_graph=True)[0][kept]
        # An edge is its neighbour's position minus its centre's, on both sides of the matrix.
        i, j, k = center[kept], neighbor[kept], neighbor[moved[kept]]
        for rows, columns, sign in ((k, j, 1), (k, i, -1), (i, j, -1), (i, i, 1)):
            matrix[:, axis].index_put_((rows, columns), sign * column, accumulate=True)
    return matrix


def _atom_by_atom(model: Model, batch: Batch, density: Density, rows: list[int]) -> Tensor:
    """For any model, with one pass for each coordinate of the atoms in `rows`."""
    moves = torch.zeros_like(batch.positions, requires_grad=True)
    vectors = batch.vectors + moves[batch.neighbor] - moves[batch.center]
    energy = model.run_stages(
        replace(batch, vectors=vectors, positions=batch.positions + moves), density
    ).sum()
    (gradient,) = torch.autograd.grad(energy, moves, create_graph=True)
    matrix = moves.new_zeros(len(rows), 3, *moves.shape)
    for (row, atom), axis in product(enumerate(rows), range(3)):
        (matrix[row, axis],) = torch.autograd.grad(gradient[atom, axis], moves, retain_graph=True)
    return matrix
