"""A local model's loss and its gradient on the device, in a fixed list of launches on memory of fixed size.

    pack -> gather -> density -> network -> forces -> loss -> tangents
         -> dual density -> dual network -> the radial functions' two pullbacks -> unpack

The host sends one `Table` for each step, which says what the batch is. Nothing comes back.
"""

import math
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.gpu.packing import Packing
from symmforce.backends.gpu.pipeline import EdgeList, Pipeline
from symmforce.backends.gpu.replay import Replay
from symmforce.backends.gpu.totals import Totals
from symmforce.backends.gpu.transfer import Staging
from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.model.density import Array
from symmforce.model.envelopes import EXPONENT_FLOOR
from symmforce.triton_kernels import batches
from symmforce.triton_kernels.launchers import (
    LAUNCH,
    MAX_WRITERS,
    ROWS,
    SHARED_SLABS,
    SLOTS,
    register_limit,
    shared_arguments,
)
from symmforce.triton_kernels.layout import BLOCK
from symmforce.triton_kernels.network import dual_network_kernel
from symmforce.triton_kernels.pullback import pullback_kernel

LOSS_ATOMS = 64  # that a program of the loss takes at a time


class Table(NamedTuple, Generic[Array]):
    """One batch. Its first atoms are one isolated atom of each element, if the model has that term."""

    order: Array  # (rows,) int32, as `atom_order` gives it
    elements: Array  # (atoms,) int32
    first: Array  # (atoms,) int64. This and the next two are as `gather_kernel` takes them.
    last: Array
    base: Array  # (atoms,) int32
    vectors: Array  # This and the next two are the `EdgeList` of the structures that are not resident.
    neighbor: Array
    pair: Array
    force_targets: Array  # (atoms, 3) float64, as are all targets and weights
    force_weights: Array  # (atoms,) on the squared errors
    frames: Array  # (frames, 2) int32, the first atom of each labelled frame and its end
    frame_targets: Array  # (frames, 8)
    frame_weights: Array
    demands: Array  # (directions, 3) int32
    demand_limits: Array  # (directions, 2) the minimum and the weight
    directions: Array  # their components, end to end


class GpuGradient(Pipeline):
    """It writes `gradient`, and `losses`: the squared loss, and the priors' penalties."""

    def __init__(
        self, model: Model, compute: Compute, parameters: Tensor, gradient: Tensor, resident: EdgeList
    ) -> None:
        super().__init__(model, compute.device, compute.dtype, is_dual=True)
        self._packing, self._gradient, self._resident = Packing(model, parameters), gradient, resident
        self.weights = self._packing.weights
        self._isolated = model.offsets + model.isolated
        self._is_known = (model.lone_range > 0).to(self._isolated)
        self._staging = Staging(compute.device, padding=[-1] + [0] * (len(Table._fields) - 1))
        self.capacity = 0

    def run(self, table: Table[np.ndarray], most_neighbors: int) -> None:
        """A batch that is larger than all before it, in any way, makes new room and a new graph."""
        has_moved = self._staging.send(table)
        if has_moved or most_neighbors > self.capacity:
            self._allocate(max(most_neighbors, self.capacity))
        self._replay()

    def _allocate(self, most_neighbors: int) -> None:
        self._table = table = Table(*self._staging.tensors)
        self.reserve(len(table.order), most_neighbors, workspace_bytes=math.inf)
        atoms = len(table.elements) + len(table.elements) % 2
        self._sums = self.offsets.new_zeros(2 + 20 * atoms)
        self.losses, *parts = self._sums.split([2, *[atoms, 3 * atoms, 6 * atoms] * 2])
        self._totals, self._cotangents = (Totals._make([*parts[k : k + 3], self.losses]) for k in (0, 3))
        self._d_vectors = torch.zeros_like(self.edges.vectors)
        self._d_density, self._d_density_bar = (torch.zeros_like(self.density) for _ in range(2))
        self._slabs = self.density.new_zeros(SHARED_SLABS, *self.weights.radial.shape)
        self._still = torch.zeros_like(self.weights.radial)  # The radial parameters have no tangent.
        self._lone = torch.zeros_like(self._isolated)
        self._replay = Replay(self._launch, self._sums.device)

    def _launch(self) -> None:
        self._sums.zero_()
        self._packing.pack()
        self._forward()
        self._loss()
        self._backward()
        self._packing.unpack(self._gradient)

    def _forward(self) -> None:
        table, totals = self._table, self._totals
        visiting = EdgeList(table.vectors, table.neighbor, table.pair)
        self.gather(table.order, table.first, table.last, table.base, self._resident, visiting)
        self.sum_density(self.density, len(table.order))
        self.run_network(totals, table.order, table.elements)
        if self.has_lone_atoms:  # This is `Model.lone`.
            torch.sub(self._isolated, totals.energies[: self.species], out=self._lone)
            torch.mul(self._lone, self._is_known, out=self.weights.lone[:, 0])
        self.add_forces(totals, table.order, table.elements, stresses=False)

    def _loss(self) -> None:
        table, cotangents, rows = self._table, self._cotangents, len(self._table.order)
        batches.loss_kernel[(len(table.frames),)](
            cotangents, self.losses, self._totals, table, LOSS_ATOMS, **LAUNCH
        )
        launch = batches.demand_kernel[(len(table.demands),)]
        launch(cotangents.forces, self.losses, self._totals.forces, table, 4 * LOSS_ATOMS, **LAUNCH)
        inputs = self.edges, table.order, table.elements, self.constants, self.cutoff, rows, self.species
        switches = self.has_lone_atoms, EXPONENT_FLOOR[self.density.dtype], ROWS, SLOTS
        batches.tangents_kernel[(rows // ROWS,)](self._d_vectors, cotangents, *inputs, *switches, **LAUNCH)

    def _backward(self) -> None:
        table, gradients, rows = self._table, self._packing.gradients, len(self._table.order)
        direction = self._d_vectors, self._still
        self.sum_density(self._d_density, rows, direction)
        densities = self._d_density_bar, self.density, self._d_density
        inputs = (
            self._cotangents.energies,
            self.scratch,
            table.order,
            table.elements,
            self.weights,
            self.constants,
        )
        launch = dual_network_kernel[(rows // BLOCK,)]
        launch(
            gradients,
            *densities,
            *inputs,
            self.layout,
            **register_limit(),
            **LAUNCH,
        )
        self._slabs.zero_()
        self._add_radial_gradient(self._d_density_bar, None)
        self._add_radial_gradient(self.density_bar, direction)
        torch.sum(self._slabs, 0, out=gradients.radial)

    def _add_radial_gradient(self, cotangent: Tensor, direction: tuple[Tensor, Tensor] | None) -> None:
        edges, radial, rows = self.edges, self.weights.radial, len(self._table.order)
        shared = shared_arguments(
            edges.vectors, radial, direction, self.sizes.cutoff, self.sizes.l_max, self.tile
        )
        layout = {"first": edges.first, "last": edges.last, "pair": edges.pair, "fade": self.constants.fade}
        tiles, *blocks = self.tile.grid(radial, rows, self.sizes.l_max)
        launch = pullback_kernel[min(tiles, MAX_WRITERS), *blocks]
        launch(None, self._slabs, cotangent, 0, SHARED_SLABS, atoms=rows, GROUP=BLOCK, **layout, **shared)
