"""Second derivatives of the energy in the positions."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.select import get_backend
from symmforce.backends.weights import is_fused, is_local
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
    model = model.frozen(compute)
    backend = get_backend(compute.backend, compute.device)
    rows = list(range(len(atoms))) if of_atoms is None else of_atoms.tolist()
    with torch_threads(compute.torch_threads):
        if not is_fused(model) or model.charges:
            matrix = _by_autograd(model, batch, backend.density, rows)
        else:
            curvature = backend.bind(model, compute.threads).edge_curvature(batch)
            if is_local(model) and len(rows) > structure.counts.max(initial=0):
                matrix = _edge_by_edge(curvature, batch)[rows]
            else:
                matrix = _atom_by_atom(curvature, batch, rows)
    return matrix.reshape(3 * len(rows), 3 * len(atoms)).cpu().numpy()


def _edge_by_edge(curvature: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """For a model in which a site's energy depends on its own edges alone.

    One pass through the dual kernels, with every atom's n-th edge moving along one axis, gives a column of
    every site's Hessian at once. So the number of passes does not grow with the structure.
    """
    center, neighbor = batch.center, batch.neighbor.long()
    vectors = batch.vectors
    matrix = vectors.new_zeros(len(batch.element), 3, len(batch.element), 3)
    for n, axis in product(range(max(batch.first.diff().tolist(), default=0)), range(3)):
        moved = batch.first[center] + n  # for each edge, the edge of the same centre that moves
        kept = moved < batch.first[center + 1]
        direction = torch.zeros_like(vectors)
        direction[moved[kept], axis] = 1
        column = curvature(direction)[kept]
        # An edge is its neighbour's position minus its centre's, on both sides of the matrix.
        i, j, k = center[kept], neighbor[kept], neighbor[moved[kept]]
        for rows, columns, sign in ((k, j, 1), (k, i, -1), (i, j, -1), (i, i, 1)):
            matrix[:, axis].index_put_((rows, columns), sign * column, accumulate=True)
    return matrix


def _atom_by_atom(curvature: Callable[[Tensor], Tensor], batch: Batch, rows: list[int]) -> Tensor:
    """With one pass for each coordinate of the atoms in `rows`."""
    center, neighbor = batch.center, batch.neighbor.long()
    matrix = batch.vectors.new_zeros(len(rows), 3, len(batch.element), 3)
    for (row, atom), axis in product(enumerate(rows), range(3)):
        direction = torch.zeros_like(batch.vectors)
        direction[:, axis] = (neighbor == atom).double() - (center == atom).double()
        column = curvature(direction)
        matrix[row, axis].index_add_(0, neighbor, column).index_add_(0, center, -column)
    return matrix


@torch.enable_grad()
def _by_autograd(model: Model, batch: Batch, density: Density, rows: list[int]) -> Tensor:
    """Likewise, for a model whose energy depends on the positions themselves too."""
    moves = torch.zeros_like(batch.positions, requires_grad=True)
    vectors = batch.vectors + moves[batch.neighbor] - moves[batch.center]
    moved = replace(batch, vectors=vectors, positions=batch.positions + moves)
    energy = model.run_stages(moved, density).sum()
    (gradient,) = torch.autograd.grad(energy, moves, create_graph=True)
    matrix = moves.new_zeros(len(rows), 3, *moves.shape)
    for (row, atom), axis in product(enumerate(rows), range(3)):
        (matrix[row, axis],) = torch.autograd.grad(gradient[atom, axis], moves, retain_graph=True)
    return matrix
