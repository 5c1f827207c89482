"""A Verlet list that is built on the device, and stays there."""

import math
from itertools import product
from typing import Generic, NamedTuple

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.verlet import SKIN, allowed_motion, inverse_cell, periodic_points
from symmforce.model.density import Array
from symmforce.triton_kernels.launchers import FUSION, LAUNCH, ROWS, SLOTS
from symmforce.triton_kernels.layout import BLOCK
from symmforce.triton_kernels.neighbors import edges_kernel, move_kernel, search_kernel

POINTS = 256  # in a program of the kernel that moves them
# A bin's key is linear in its three indices, so no grid is stored and empty space costs nothing. Bins that
# share a key lie far apart, and merely add candidates.
KEY_STRIDES = 2**32, 2**16, 1


class Box(NamedTuple, Generic[Array]):
    """The present cell, with the results and then the arguments of `verlet.allowed_motion` for it."""

    cell: Array
    deformation: Array
    allowed: Array
    built: Array
    inverse: Array
    ranges: Array  # the cutoff and the skin


def atom_order(element: np.ndarray) -> np.ndarray:
    """(rows,) the atoms as the kernels take them: by element, each padded with -1 to whole blocks."""
    groups = [np.flatnonzero(element == index) for index in np.unique(element)]
    return np.concatenate(
        [element[:0], *(part for group in groups for part in (group, np.full(-len(group) % BLOCK, -1)))]
    )


class GpuVerletList:
    """For each row of `order`, the points within cutoff + SKIN: `neighbors[first[row] : first[row + 1]]`.

    Only sizes come back to the host.
    """

    def __init__(
        self, positions: Tensor, atoms: Atoms, order: Tensor, elements: Tensor, cutoff: float
    ) -> None:
        """`atoms` gives the cell and its periodicity. Its own positions are not read."""
        self.order = order
        self.elements = elements
        self.cutoff = cutoff
        self._exact_cutoff = positions.new_tensor([cutoff])
        self.anchors = positions.clone()
        self.cell = atoms.cell.array.copy()
        self.pbc = atoms.pbc.copy()
        self.positions, self.present_cell = positions, positions.new_tensor(self.cell)  # of the points
        self._inverse = inverse_cell(self.cell, self.pbc)
        owners, shifts = periodic_points(positions, self.cell, self.pbc, cutoff + SKIN)
        points = positions[owners] + shifts @ positions.new_tensor(self.cell)
        bins = (points / (cutoff + SKIN)).floor().long()
        keys, by_bin = (bins * bins.new_tensor(KEY_STRIDES)).sum(1).sort(stable=True)
        self.points = points[by_bin]
        self.owners = owners[by_bin].int()
        self.shifts = shifts[by_bin]
        sorted_index = torch.empty_like(by_bin).scatter_(
            0, by_bin, torch.arange(len(keys), device=keys.device)
        )
        self.own_point = torch.where(order >= 0, sorted_index[order], -1).int()  # (rows,)
        self.first, self.neighbors, self.most_neighbors = self._search(keys)

    def _search(self, keys: Tensor) -> tuple[Tensor, Tensor, int]:
        """Count each row's neighbours, make room for them, and then list them."""
        columns = [x * KEY_STRIDES[0] + y * KEY_STRIDES[1] for x, y in product((-1, 0, 1), repeat=2)]
        middles = keys[self.own_point, None] + keys.new_tensor(columns)
        starts, ends = (torch.searchsorted(keys, middles + side, out_int32=True) for side in (-1, 2))
        candidates = self.points, self.own_point, starts, ends, self.points.new_tensor([self.cutoff + SKIN])
        launch = search_kernel[(len(self.order) // BLOCK,)]
        counts = torch.zeros_like(self.own_point)
        launch(counts, None, None, *candidates, False, BLOCK, SLOTS, num_warps=8, **FUSION)
        first = torch.cat([keys.new_zeros(1), counts.cumsum(0)])
        total, most = torch.stack([first[-1], counts.max()]).tolist()
        neighbors = counts.new_empty(max(total, 1))
        launch(None, neighbors, first, *candidates, True, BLOCK, SLOTS, num_warps=8, **FUSION)
        return first, neighbors, most

    def box(self, atoms: Atoms) -> Box[np.ndarray] | None:
        """For the present cell, or None if that alone outdates the list."""
        if not np.array_equal(atoms.pbc, self.pbc):
            return None
        cell, deformation = atoms.cell.array, np.empty((3, 3))
        allowed = allowed_motion(deformation, self.cell, self._inverse, cell, self.cutoff, SKIN)
        ranges = np.array([self.cutoff, SKIN])
        return (
            Box(cell, deformation, np.array(allowed), self.cell, self._inverse, ranges)
            if allowed > 0
            else None
        )

    def find_edges(
        self, edges: tuple, capacity: int, species: int, status: Tensor, start: int, order: Tensor
    ) -> None:
        """Write the `ChunkEdges` of the rows `order`, which begin at `start`."""
        listed = self.own_point[start:], self.first[start:], self.neighbors, self.points, self.owners
        sizes = self._exact_cutoff, len(self.elements), species, capacity
        launch = edges_kernel[(len(order) // ROWS,)]
        launch(edges, status, order, *listed, self.elements, *sizes, ROWS, SLOTS, **LAUNCH)

    def move_points(self, positions: Tensor, box: Box[Tensor], status: Tensor) -> None:
        """Move the points with their atoms, and note in `status` if the list no longer holds."""
        self.positions, self.present_cell, count = positions, box.cell, len(self.points)
        images = self.anchors, self.owners, self.shifts
        launch = move_kernel[(math.ceil(count / POINTS),)]
        launch(self.points, status, positions, *images, box, count, POINTS, **FUSION)
