"""A force call on the device: four kernels for each chunk of atoms, in a workspace of fixed size.

    edges -> density -> network -> forces

The launches only queue work, and nothing here waits for the device.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from symmforce.backends.gpu.totals import Totals
from symmforce.backends.weights import Constants, Weights, pack_constants, pack_weights
from symmforce.model.definition import Model
from symmforce.model.envelopes import EXPONENT_FLOOR
from symmforce.triton_kernels.batches import gather_kernel
from symmforce.triton_kernels.density import density_kernel
from symmforce.triton_kernels.forces import forces_kernel
from symmforce.triton_kernels.launchers import (
    LAUNCH,
    ROWS,
    SLOTS,
    choose_tile,
    register_limit,
    shared_arguments,
)
from symmforce.triton_kernels.layout import BLOCK, Layout
from symmforce.triton_kernels.network import network_kernel
from symmforce.triton_kernels.novelty import novelty_kernel

# Enough for chunks that fill a large GPU several times over, and take longer to run than to launch. Most of
# it is the network's scratch, of which only the running programs' part has to be in the cache.
WORKSPACE_BYTES = 2**28
NETWORK_REGISTERS = {torch.float32: 168, torch.float64: 255}


class ChunkEdges(NamedTuple):
    """The edges of the rows that are being worked on. Every row has as many slots, so there are gaps."""

    first: Tensor  # (rows,) A row owns the edges from `first` up to `last`.
    last: Tensor
    vectors: Tensor  # (slots, 3) Å
    neighbor: Tensor  # (slots,) the atom at the far end
    pair: Tensor  # (slots,)


class EdgeList(NamedTuple):
    """Edges end to end, as a `Batch` has them."""

    vectors: Tensor
    neighbor: Tensor
    pair: Tensor


class Pipeline:
    """It holds the weights and the workspace. If `is_dual`, it keeps all that the dual kernels need."""

    @torch.no_grad()
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, is_dual: bool = False) -> None:
        def on_device(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, copy=True).contiguous()

        # The shared and own parts of the weights are summed in float64, and rounded once.
        exact = deepcopy(model).to("cpu", torch.float64)
        self.weights = Weights(*map(on_device, pack_weights(exact)))
        self.constants = Constants(*map(on_device, pack_constants(exact)))
        self.offsets = exact.offsets.to(device)
        self.cutoff = on_device(self.offsets.new_tensor([model.cutoff]))
        self.sizes = model.sizes
        self.species = len(model.numbers)
        self.has_lone_atoms = bool(model.lone_range.any())
        self.layout = Layout.of(model.sizes, 0 if is_dual else self.constants.probe.shape[2], is_dual)
        self.reserved_for: tuple[int, int] | None = None  # the rows and the capacity that the workspace suits

    def reserve(self, rows: int, most_neighbors: int, workspace_bytes: float | None = None) -> None:
        """Divide the workspace for `rows` rows, with as many in a chunk as it holds."""
        radial, l_max = self.weights.radial, self.sizes.l_max
        capacity = SLOTS * max(math.ceil(most_neighbors / SLOTS), 1)  # edges of each row
        if self.reserved_for == (rows, capacity):
            return
        self.reserved_for = None
        self.capacity = capacity
        self.tile = choose_tile(radial, rows, l_max)
        density = BLOCK * (l_max + 1) ** 2 * self.sizes.radial
        scratch = self.layout.parts * self.layout.at.size
        reals, integers = density + scratch + BLOCK * capacity * 3, BLOCK * (capacity + 1)
        block_bytes = reals * radial.element_size() + integers * 8
        blocks = max(int(min((workspace_bytes or WORKSPACE_BYTES) / block_bytes, rows // BLOCK)), 1)
        self.chunk_rows = blocks * BLOCK
        edges = self.chunk_rows * capacity
        sizes = self.chunk_rows, self.chunk_rows, edges, edges
        first, last, neighbor, pair = (radial.new_empty(size, dtype=torch.int32) for size in sizes)
        self.edges = ChunkEdges(first, last, radial.new_empty(edges, 3), neighbor, pair)
        self.density = radial.new_empty(blocks, density)
        self.density_bar = torch.zeros_like(self.density) if self.layout.parts > 1 else self.density
        self.scratch = radial.new_empty(blocks, scratch)
        self.novelty = self.offsets.new_zeros(rows)  # by atom, of which there are at most as many as rows
        self.reserved_for = rows, capacity

    def __call__(
        self,
        rows: Tensor,
        elements: Tensor,
        find_edges: Callable[[int, Tensor], None],
        totals: Totals,
        stresses: bool,
        novelty: bool = True,
    ) -> None:
        """`rows` is an `atom_order`. `find_edges` writes `edges` for a chunk of it, given with its start.

        Without `stresses`, only the sum of the strain gradients over the atoms has a meaning. `novelty` asks
        for the novelty sums, if the model has an uncertainty.
        """
        novelty = novelty and self.layout.heads > 0
        if novelty:
            totals.novelty_sums.zero_()
        totals.forces.zero_()
        totals.strain_gradients.zero_()
        for start in range(0, len(rows), self.chunk_rows):
            order = rows[start : start + self.chunk_rows]
            find_edges(start, order)
            self.sum_density(self.density, len(order))
            self.run_network(totals, order, elements)
            self.add_forces(totals, order, elements, stresses)
            if novelty:
                inputs = self.novelty, self.edges, order, self.cutoff, len(order)
                novelty_kernel[(len(order) // ROWS,)](totals.novelty_sums, *inputs, ROWS, SLOTS, **LAUNCH)

    def gather(
        self, order: Tensor, first: Tensor, last: Tensor, base: Tensor, resident: EdgeList, visiting: EdgeList
    ) -> None:
        """Write `edges` from lists of them, as `gather_kernel` says."""
        inputs = order, first, last, base, resident, visiting, len(resident.pair), self.capacity
        gather_kernel[(len(order) // ROWS,)](self.edges, *inputs, ROWS, SLOTS, **LAUNCH)

    def sum_density(self, density: Tensor, rows: int, direction: tuple[Tensor, Tensor] | None = None) -> None:
        edges, radial, l_max = self.edges, self.weights.radial, self.sizes.l_max
        shared = shared_arguments(edges.vectors, radial, direction, self.sizes.cutoff, l_max, self.tile)
        layout = {"first": edges.first, "last": edges.last, "pair": edges.pair, "fade": self.constants.fade}
        launch = density_kernel[self.tile.grid(radial, rows, l_max)]
        launch(density, atoms=rows, GROUP=BLOCK, **layout, **shared)

    def run_network(self, totals: Totals, order: Tensor, elements: Tensor) -> None:
        arrays = totals.energies, self.novelty, self.density_bar, self.density, self.scratch, order, elements
        model = self.weights, self.constants, self.offsets, self.layout
        launch = network_kernel[(len(order) // BLOCK,)]
        launch(*arrays, *model, **register_limit(NETWORK_REGISTERS[self.density.dtype]), **LAUNCH)

    def add_forces(self, totals: Totals, order: Tensor, elements: Tensor, stresses: bool) -> None:
        sums = totals.energies, totals.forces, totals.strain_gradients
        inputs = self.density_bar, self.edges, order, elements, self.weights, self.constants, self.cutoff
        counts = len(order), self.species**2, int(stresses)
        switches = self.layout, self.sizes.zbl, self.has_lone_atoms, EXPONENT_FLOOR[self.density.dtype]
        forces_kernel[(len(order) // ROWS,)](*sums, *inputs, *counts, *switches, ROWS, SLOTS, **LAUNCH)
