"""The density alone on the CPU: the four functions that `backends.autograd` asks for, on two kernels."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.autograd import Direction
from symmforce.backends.cpu.compiler.kernel import Call, aligned_zeros, compiled
from symmforce.backends.cpu.kernels.density import DensityForm, density_pullback, density_sums
from symmforce.backends.cpu.team import team
from symmforce.model.density import Edges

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
    out = vectors.new_empty(edges.atoms, (edges.l_max + 1) ** 2, radial.shape[2])
    _launch(density_sums, vectors, radial, direction, edges, density=out.numpy())
    return out


def pullback_dual(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, direction: Direction | None, edges: Edges[Tensor]
) -> tuple[Tensor, Tensor]:
    vectors_bar = torch.empty_like(vectors)
    radial_bar = radial.new_zeros(_threads(edges), radial.shape[1] + 16, 3, radial.shape[2])
    results = {"vectors_bar": vectors_bar.numpy(), "radial_bar": radial_bar.numpy()}
    row = radial_bar.stride(0)  # The rows have some pairs to spare, so that no two share a cache line.
    _launch(
        density_pullback,
        vectors,
        radial,
        direction,
        edges,
        density=cotangent.numpy(),
        radial_bar_row=row,
        **results,
    )
    return vectors_bar, radial_bar[:, : radial.shape[1]].sum(0).transpose(0, 1).contiguous()


def _launch(
    function: Callable,
    vectors: Tensor,
    radial: Tensor,
    direction: Direction | None,
    edges: Edges[Tensor],
    **more: Any,
) -> None:
    """The kernel is dual if there is a direction."""
    inputs = [(vectors, radial)] + ([direction] if direction else [])
    all_vectors = [part.numpy() for part, _ in inputs]
    by_pair = [part.transpose(0, 1).contiguous().numpy() for _, part in inputs]
    dtype = by_pair[0].dtype
    first = edges.first.contiguous().numpy()
    threads = _threads(edges)
    form = DensityForm(edges.l_max, radial.shape[2], vectors.shape[1], len(inputs))
    workspace = aligned_zeros((threads, form.workspace_size(int(np.diff(first).max(initial=0)))), dtype)
    call = Call(
        compiled(function, form, dtype),
        first=first,
        pair=edges.pair.contiguous().numpy(),
        fade=edges.fade.contiguous().numpy(),
        cutoff=np.array([edges.cutoff], dtype),
        vectors=all_vectors if direction else all_vectors[0],
        radial=by_pair if direction else by_pair[0],
        workspace=workspace,
        workspace_row=workspace.shape[1],
        **more,
    )
    bounds = [edges.atoms * task // threads for task in range(threads + 1)]
    team(threads).run([(call, *work) for work in pairwise(bounds)])


def _threads(edges: Edges[Tensor]) -> int:
    return max(1, min(torch.get_num_threads(), len(edges.pair) // MIN_EDGES_PER_THREAD))
