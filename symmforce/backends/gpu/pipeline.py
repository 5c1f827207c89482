"""A force call on the device: four kernels for each chunk of atoms, in a workspace of fixed size.

    edges -> density -> network -> forces

The launches only queue work, and nothing here waits for the device.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from symmforce.backends.gpu.verlet_list import SLOTS, GpuVerletList
from symmforce.backends.totals import Totals
from symmforce.backends.weights import Constants, Weights, pack_constants, pack_weights
from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.model.envelopes import EXPONENT_FLOOR
from symmforce.triton_kernels.density import density_kernel
from symmforce.triton_kernels.forces import forces_kernel
from symmforce.triton_kernels.launchers import FUSION, INTERPRETED, choose_tile, shared_arguments
from symmforce.triton_kernels.layout import BLOCK, WARPS, Layout
from symmforce.triton_kernels.neighbors import edges_kernel
from symmforce.triton_kernels.network import network_kernel
from symmforce.triton_kernels.novelty import novelty_kernel

# Enough for chunks that fill a large GPU several times over, and take longer to run than to launch. Most of
# it is the network's scratch, of which only the running programs' part has to be in the cache.
WORKSPACE_BYTES = 2**28
# Rows in a program of the kernels that give each row a warp. The interpreter is slow for each program.
ROWS = BLOCK if INTERPRETED else WARPS
LAUNCH = {"num_warps": WARPS, **FUSION}
# Left to itself, ptxas spills a few of this kernel's registers to reach a rounder number.
NETWORK_REGISTERS = {torch.float32: 168, torch.float64: 255}


class ChunkEdges(NamedTuple):
    """The edges of the rows that are being worked on. Every row has the same room, so there are gaps."""

    first: Tensor  # (rows,) A row owns the edges from `first` up to `last`.
    last: Tensor
    vectors: Tensor  # (room, 3) Å
    neighbor: Tensor  # (room,) the atom at the far end
    pair: Tensor  # (room,)


class Pipeline:
    """It holds the weights and the workspace."""

    @torch.no_grad()
    def __init__(self, model: Model, compute: Compute) -> None:
        def on_device(tensor: Tensor) -> Tensor:
            return tensor.to(compute.device, compute.dtype, copy=True).contiguous()

        # The shared and own parts of the weights are summed in float64, and rounded once.
        exact = model.frozen(replace(compute, device=torch.device("cpu"), dtype=torch.float64))
        weights, offsets = pack_weights(exact)
        self.weights = Weights(*map(on_device, weights))
        self.constants = Constants(*map(on_device, pack_constants(exact)))
        self.offsets = offsets.to(compute.device)
        self.exact_cutoff = self.offsets.new_tensor([model.cutoff])
        self.cutoff = on_device(self.exact_cutoff)
        self.sizes = model.sizes
        self.species = len(model.numbers)
        self.has_lone_atoms = bool(model.lone_range.any())
        self.layout = Layout.of(model.sizes, heads=self.constants.probe.shape[2])
        self.reserved_for: tuple[int, int] | None = None  # the rows and the capacity that the workspace suits

    def reserve(self, verlet: GpuVerletList) -> None:
        """Divide the workspace for a new list, with as many rows in a chunk as it holds."""
        radial, l_max = self.weights.radial, self.sizes.l_max
        rows = len(verlet.order)
        capacity = SLOTS * max(math.ceil(verlet.most_neighbors / SLOTS), 1)  # edges of each row
        if self.reserved_for == (rows, capacity):
            return
        self.reserved_for = None
        self.capacity = capacity
        self.tile = choose_tile(radial, rows, l_max)
        density = BLOCK * (l_max + 1) ** 2 * self.sizes.radial
        numbers = density + self.layout.at.size + BLOCK * capacity * 3
        block_bytes = numbers * radial.element_size() + BLOCK * (capacity + 1) * 8
        blocks = min(max(WORKSPACE_BYTES // block_bytes, 1), rows // BLOCK)
        self.chunk_rows = blocks * BLOCK
        room = self.chunk_rows * capacity
        first, last, neighbor, pair = map(
            verlet.order.new_empty, (self.chunk_rows, self.chunk_rows, room, room)
        )
        self.edges = ChunkEdges(first, last, radial.new_empty(room, 3), neighbor, pair)
        self.density = radial.new_empty(blocks, density)
        self.scratch = radial.new_empty(blocks, self.layout.at.size)
        self.novelty = self.offsets.new_zeros(rows)  # by atom, of which there are at most as many as rows
        self.reserved_for = rows, capacity

    def __call__(
        self, verlet: GpuVerletList, totals: Totals, status: Tensor, stresses: bool, novelty: bool = True
    ) -> None:
        """Without `stresses`, only the sum of the strain gradients over the atoms has a meaning.

        `novelty` asks for the novelty sums, if the model has an uncertainty.
        """
        novelty = novelty and self.layout.heads > 0
        if novelty:
            totals.novelty_sums.zero_()
        totals.forces.zero_()
        totals.strain_gradients.zero_()
        for start in range(0, len(verlet.order), self.chunk_rows):
            order = verlet.order[start : start + self.chunk_rows]
            self._find_edges(verlet, start, order, status)
            self._sum_density(len(order))
            self._run_network(totals, order, verlet.elements)
            self._add_forces(totals, order, verlet.elements, stresses)
            if novelty:
                inputs = self.novelty, self.edges, order, self.cutoff, len(order)
                novelty_kernel[(len(order) // ROWS,)](totals.novelty_sums, *inputs, ROWS, SLOTS, **LAUNCH)

    def _find_edges(self, verlet: GpuVerletList, start: int, order: Tensor, status: Tensor) -> None:
        listed = (
            verlet.own_point[start:],
            verlet.first[start:],
            verlet.neighbors,
            verlet.points,
            verlet.owners,
        )
        sizes = self.exact_cutoff, len(verlet.elements), self.species, self.capacity
        launch = edges_kernel[(len(order) // ROWS,)]
        launch(self.edges, status, order, *listed, verlet.elements, *sizes, ROWS, SLOTS, **LAUNCH)

    def _sum_density(self, rows: int) -> None:
        edges, radial, l_max = self.edges, self.weights.radial, self.sizes.l_max
        shared = shared_arguments(edges.vectors, radial, None, self.sizes.cutoff, l_max, self.tile)
        layout = {"first": edges.first, "last": edges.last, "pair": edges.pair, "fade": self.constants.fade}
        launch = density_kernel[self.tile.grid(radial, rows, l_max)]
        launch(self.density, atoms=rows, GROUP=BLOCK, **layout, **shared)

    def _run_network(self, totals: Totals, order: Tensor, elements: Tensor) -> None:
        """This overwrites the density with its cotangent."""
        arrays = totals.energies, self.novelty, self.density, self.scratch, order, elements
        model = self.weights, self.constants, self.offsets, self.layout
        launch = network_kernel[(len(order) // BLOCK,)]
        launch(*arrays, *model, maxnreg=NETWORK_REGISTERS[self.density.dtype], **LAUNCH)

    def _add_forces(self, totals: Totals, order: Tensor, elements: Tensor, stresses: bool) -> None:
        sums = totals.energies, totals.forces, totals.strain_gradients
        inputs = self.density, self.edges, order, elements, self.weights, self.constants, self.cutoff
        counts = len(order), self.species**2, int(stresses)
        switches = self.layout, self.sizes.zbl, self.has_lone_atoms, EXPONENT_FLOOR[self.density.dtype]
        forces_kernel[(len(order) // ROWS,)](*sums, *inputs, *counts, *switches, ROWS, SLOTS, **LAUNCH)
