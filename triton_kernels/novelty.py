"""The sums over neighbours that an atom's uncertainty is made of."""

import triton
import triton.language as tl

from symmforce.triton_kernels.forces import over_slots, scatter
from symmforce.triton_kernels.steps import edge_range, geometry


@triton.jit(do_not_specialize=["rows"])
def novelty_kernel(
    sums: tl.tensor,
    novelties: tl.tensor,
    edges: tl.tuple,
    order: tl.tensor,
    cutoffs: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Add to the four `sums` (atoms, 4) of `model.uncertainty.novelty_sums`, for a chunk of rows.

    A neighbour's novelty may belong to a later chunk, so each atom hands its own out along its edges.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    atom, cutoff = tl.load(order + row), tl.load(cutoffs)
    own = tl.load(novelties + atom, atom >= 0, 0)
    edge, end, remaining = edge_range(edges.first, edges.last, row, rows, SLOTS)
    weights = tl.full((ROWS, SLOTS, 1), 0, cutoff.dtype)
    count = weights
    while remaining > 0:
        live = edge < end
        x = geometry(edges.vectors, None, edge, live, cutoff, 3, False)[0] / cutoff
        weight, fourth = tl.where(live, (1 - x) * (1 - x) * (1 - x), 0), x * x * x * x
        tl.atomic_add(
            sums + 4 * tl.load(edges.neighbor + edge, live, 0) + 1, own * weight, live, sem="relaxed"
        )
        weights += weight
        count += tl.where(live, 1 - fourth * fourth, 0)
        edge += SLOTS
        remaining -= SLOTS
    totals = over_slots((weights, count))
    scatter(sums, atom, (own, 0 * own, totals[0], totals[1]), 1, atom >= 0)
