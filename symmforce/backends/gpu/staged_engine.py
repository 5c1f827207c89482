"""The GPU engine for a model with messages or charges.

The list and the integrator are those of `GpuEngine`. The force call is `GpuModel`'s, whose work on each atom
runs under autograd, so the host waits for the device in every step and no graph is replayed.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.gpu.batches import GpuModel
from symmforce.backends.gpu.engine import GpuEngine
from symmforce.backends.gpu.pipeline import ChunkEdges
from symmforce.backends.gpu.transfer import download
from symmforce.backends.integrator import Motion
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.data.electrons import check_electrostatics, state_of
from symmforce.model.outputs import Outputs
from symmforce.model.uncertainty import novelty_sums
from symmforce.triton_kernels.layout import BLOCK
from symmforce.triton_kernels.status import COINCIDENT, CROWDED, STALE

OF_CHARGES = "charges", "dipoles", "born_charges"


class StagedEngine(GpuEngine):
    longest_burst = 1

    def __init__(self, bound: GpuModel, compute: Compute) -> None:
        super().__init__(bound.model, compute)
        self._bound, self._wants_born = bound, False
        self._of_charges: dict[str, Tensor] = {}

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        self._wants_born = born
        if len(atoms):
            return super().__call__(atoms, location, stresses)
        structure = self._bound.model.neighborhoods(atoms, self._compute, location)
        return self._bound.predict(Batch.join([replace(structure, wants_born_charges=born)], self.device))

    def advance(self, motion: Motion, steps: int) -> None:
        self._wants_born = False
        super().advance(motion, steps)

    def _prepare(self, atoms: Atoms, location: str) -> None:
        if self._bound.model.charges:
            check_electrostatics(atoms, location)
        super()._prepare(atoms, location)
        charge, multiplicity = state_of(atoms)
        self._states = self._status.new_tensor([[charge, multiplicity - 1]])

    def _order_of(self, element: np.ndarray) -> np.ndarray:
        """A batch has its edges in the order of the atoms."""
        return np.pad(np.arange(len(element)), (0, -len(element) % BLOCK), constant_values=-1)

    def _reserve(self, rows: int, most_neighbors: int) -> None:
        self._capacity = max(most_neighbors, 1)
        first, last, neighbor, pair = map(self._order.new_empty, [rows] * 2 + [rows * self._capacity] * 2)
        vectors = self._bound.model.isolated.new_empty(len(pair), 3)
        self._edges = ChunkEdges(first, last, vectors, neighbor, pair)

    def _replayed(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    @torch.no_grad()
    def _find_forces(self, stresses: bool, novelty: bool = True) -> None:
        verlet, totals, model = self._list, self._totals, self._bound.model
        verlet.find_edges(self._edges, self._capacity, len(model.numbers), self._status, 0, verlet.order)
        if self._has_problem():
            return
        batch = self._batch()
        if novelty and model.uncertainty:
            outputs, novelties = self._bound.with_novelty(batch)
            totals.novelty_sums.copy_(novelty_sums(novelties, batch, model.cutoff))
        else:
            outputs = self._bound(batch)
        for total, found in zip(
            totals, (outputs.energies, outputs.forces, outputs.strain_gradients), strict=False
        ):
            total.copy_(found)
        self._of_charges = {
            name: found.double() for name, found in vars(outputs).items() if name in OF_CHARGES
        }

    def _has_problem(self) -> bool:
        """Whether the list is stale or the structure is refused."""
        return bool(self._status[[STALE.value, CROWDED.value, COINCIDENT.value]].any())

    def _batch(self) -> Batch:
        verlet, edges = self._list, self._edges
        counts = (edges.last - edges.first).long()
        is_edge = (torch.arange(self._capacity, device=self.device) < counts[:, None]).flatten()
        element, field = verlet.elements.long(), self.electric_field
        return Batch(
            frames=1,
            frame=torch.zeros_like(element),
            element=element,
            first=torch.cat([counts.new_zeros(1), counts[: len(element)].cumsum(0)]),
            neighbor=edges.neighbor[is_edge],
            pair=edges.pair[is_edge],
            vectors=edges.vectors[is_edge],
            positions=verlet.positions.clone(),
            cells=verlet.present_cell[None].clone(),
            pbc=torch.tensor(verlet.pbc[None], device=self.device),
            states=self._states,
            fields=None if field is None else self._status.new_tensor(field[None]),
            wants_born_charges=self._wants_born,
        )

    def _download(self, stresses: bool, *others: Tensor) -> tuple:
        outputs, *rest = super()._download(stresses, *others)
        if self._of_charges:
            outputs = replace(
                outputs, **dict(zip(self._of_charges, download(list(self._of_charges.values())), strict=True))
            )
        return outputs, *rest
