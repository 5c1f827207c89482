"""The density alone on the CPU: the four functions that `backends.autograd` asks for, on two kernels.

A kernel is dual when its vectors are.
"""

from threading import get_ident

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.autograd import Direction
from symmforce.backends.cpu.kernels.algebra import padded
from symmforce.backends.cpu.kernels.density import density_pullback, density_sums
from symmforce.backends.cpu.kernels.edges import EdgeSpace, edge_space, most_edges
from symmforce.model.density import Edges
from symmforce.threads import in_parallel

MIN_EDGES_PER_THREAD = 4096  # Fewer are done before a second thread has woken.


def density(vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
    return density_dual(vectors, radial, None, edges)


def pullback(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, edges: Edges[Tensor]
) -> tuple[Tensor, Tensor]:
    return pullback_dual(vectors, radial, cotangent, None, edges)


def density_dual(
    vectors: Tensor, radial: Tensor, direction: Direction | None, edges: Edges[Tensor]
) -> Tensor:
    inputs = _inputs(vectors, radial, direction, edges)
    out = vectors.new_empty(edges.atoms, (edges.l_max + 1) ** 2, padded(radial.shape[2]))

    def work(atoms: np.ndarray) -> None:
        density_sums(out.flatten(0, 1).numpy(), *inputs, atoms, _workspace(*inputs))

    in_parallel(work, _atoms_by_thread(edges))
    return out[..., : radial.shape[2]].contiguous()


def pullback_dual(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, direction: Direction | None, edges: Edges[Tensor]
) -> tuple[Tensor, Tensor]:
    inputs = _inputs(vectors, radial, direction, edges)
    cotangent_rows = _padded_rows(cotangent)
    vectors_bar = torch.empty_like(vectors)

    def work(atoms: np.ndarray) -> np.ndarray:
        radial_bar = np.zeros((3 * radial.shape[1], padded(radial.shape[2])), cotangent_rows.dtype)
        density_pullback(vectors_bar.numpy(), radial_bar, cotangent_rows, *inputs, atoms, _workspace(*inputs))
        return radial_bar

    radial_bar = torch.from_numpy(np.sum(in_parallel(work, _atoms_by_thread(edges)), 0))
    return vectors_bar, radial_bar[:, : radial.shape[2]].reshape(radial.shape).clone()


def _inputs(
    vectors: Tensor, radial: Tensor, direction: Direction | None, edges: Edges[Tensor]
) -> tuple[np.ndarray, np.ndarray, Edges[np.ndarray]]:
    """The same as arrays, of which the first two are dual if there is a direction."""
    arrays = Edges(edges.first.numpy(), edges.pair.numpy(), edges.fade.numpy(), edges.cutoff, edges.l_max)
    if direction is None:
        return vectors.numpy(), _padded_rows(radial), arrays
    dual_vectors = np.stack([vectors.numpy(), direction[0].numpy()])
    return dual_vectors, np.stack([_padded_rows(radial), _padded_rows(direction[1])]), arrays


def _workspace(vectors: np.ndarray, radial: np.ndarray, edges: Edges[np.ndarray]) -> EdgeSpace:
    return edge_space(vectors, most_edges(edges), edges.l_max, radial.shape[-1], owner=get_ident())


def _padded_rows(tensor: Tensor) -> np.ndarray:
    """(a, b, K) as a grid of a·b rows, padded with zeros to whole vectors."""
    rows = tensor.flatten(0, 1).numpy()
    missing = padded(tensor.shape[2]) - tensor.shape[2]
    return np.pad(rows, ((0, 0), (0, missing))) if missing else rows


def _atoms_by_thread(edges: Edges[Tensor]) -> list[np.ndarray]:
    threads = max(1, min(torch.get_num_threads(), len(edges.pair) // MIN_EDGES_PER_THREAD))
    return np.array_split(np.arange(edges.atoms), threads)
