"""Second derivatives of the energy in the positions."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.interface import BoundModel
from symmforce.backends.select import get_backend
from symmforce.backends.weights import is_fused, is_local
from symmforce.compute import Compute
from symmforce.data.batch import Batch, Neighborhoods
from symmforce.errors import InputError
from symmforce.limits import MAX_HESSIAN_ATOMS
from symmforce.model.definition import Model
from symmforce.model.density import Density
from symmforce.threads import torch_threads

EDGES_OF_COPIES = 3000  # in a pass. Fewer leave the time to Python, and more overflow the cache.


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
    model = model.frozen(compute)
    backend = get_backend(compute.backend, compute.device)
    rows = np.arange(len(atoms)) if of_atoms is None else of_atoms
    with torch_threads(compute.torch_threads):
        if is_local(model):
            matrix = _site_by_site(backend.bind(model, compute.threads), structure, rows, compute.device)
        elif is_fused(model) and not model.charges:
            batch = Batch.join([structure], compute.device)
            curvature = backend.bind(model, compute.threads).edge_curvature(batch)
            matrix = _atom_by_atom(curvature, batch, rows.tolist()).cpu().numpy()
        else:
            matrix = _by_autograd(model, structure, backend.density, rows, compute.device).cpu().numpy()
    return matrix.reshape(3 * len(rows), 3 * len(atoms))


def _site_by_site(
    model: BoundModel, structure: Neighborhoods, rows: np.ndarray, device: torch.device
) -> np.ndarray:
    """Find the rows for a model in which a site's energy depends on its own edges alone.

    Only an atom's neighbours feel its move, so a row's cost does not grow with the structure.
    """
    count = len(structure.element)
    matrix = np.zeros((len(rows), 3, count, 3))
    for copies, site, row, signs in structure.sites_that_feel(rows):
        curvature = model.edge_curvature(Batch.join([copies], device))
        # An edge is its neighbour's position minus its centre's.
        starts, size = count * (row - row[0]).repeat(copies.counts), count * (row[-1] + 1 - row[0])
        far, near = starts + copies.neighbor, starts + site.repeat(copies.counts)
        for axis, unit in enumerate(np.eye(3)):
            changes = curvature(torch.from_numpy(np.outer(signs, unit)).to(device)).cpu().numpy()
            sums = [np.bincount(far, each, size) - np.bincount(near, each, size) for each in changes.T]
            matrix[row[0] : row[-1] + 1, axis] = np.stack(sums, 1).reshape(-1, count, 3)
    return matrix


def _atom_by_atom(curvature: Callable[[Tensor], Tensor], batch: Batch, rows: list[int]) -> Tensor:
    """Take one pass for each coordinate of the atoms in `rows`."""
    center, neighbor = batch.center, batch.neighbor.long()
    matrix = batch.vectors.new_zeros(len(rows), 3, len(batch.element), 3)
    for (row, atom), axis in product(enumerate(rows), range(3)):
        direction = torch.zeros_like(batch.vectors)
        direction[:, axis] = (neighbor == atom).double() - (center == atom).double()
        column = curvature(direction)
        matrix[row, axis].index_add_(0, neighbor, column).index_add_(0, center, -column)
    return matrix


@torch.enable_grad()
def _by_autograd(
    model: Model, structure: Neighborhoods, density: Density, rows: np.ndarray, device: torch.device
) -> Tensor:
    """Find the rows for a model whose energy depends on the positions themselves too.

    A pass gives one row for each copy of the structure, so a small one is copied to fill the pass.
    """
    size = 3 * len(structure.element)
    coordinates = torch.as_tensor(3 * rows[:, None] + np.arange(3), device=device).ravel()
    copies = max(1, min(len(coordinates), EDGES_OF_COPIES // max(size, len(structure.neighbor), 1)))
    batch = Batch.join([structure] * copies, device)
    moves = torch.zeros_like(batch.positions, requires_grad=True)
    vectors = batch.vectors + moves[batch.neighbor] - moves[batch.center]
    moved = replace(batch, vectors=vectors, positions=batch.positions + moves)
    energy = model.run_stages(moved, density).sum()
    (gradient,) = torch.autograd.grad(energy, moves, create_graph=True)
    matrix = moves.new_zeros(len(coordinates), size)
    for start in range(0, len(coordinates), copies):
        chosen = coordinates[start : start + copies]
        slopes = gradient.reshape(copies, size)[torch.arange(len(chosen), device=device), chosen]
        (found,) = torch.autograd.grad(slopes.sum(), moves, retain_graph=True)
        matrix[start : start + copies] = found.reshape(copies, size)[: len(chosen)]
    return matrix
