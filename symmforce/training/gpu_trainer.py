"""The steps of a local model's fit on a GPU, in which the host never waits for the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from symmforce.backends.gpu.gradient import GpuGradient, Table
from symmforce.backends.gpu.packing import join_parameters
from symmforce.backends.gpu.pipeline import EdgeList
from symmforce.backends.gpu.verlet_list import atom_order
from symmforce.data.batch import Neighborhoods, in_chunks
from symmforce.labels import ENERGY, FORCES, STRESS
from symmforce.potential import Potential
from symmforce.training.dataset import Dataset
from symmforce.training.examples import EDGE_BYTES, Example
from symmforce.training.plan import Plan
from symmforce.training.priors.demand import Demand
from symmforce.training.trainer import Drawn, Trainer
from symmforce.triton_kernels.launchers import ELEMENTS, FUSION
from symmforce.triton_kernels.parameters import root_kernel

# The share of the device's memory for the examples' edges. Any others are sent with their batch.
RESIDENT_SHARE = 0.25
FRAME_COLUMNS = {ENERGY.name: slice(0, 1), STRESS.name: slice(1, 7)}  # of `Table.frame_targets`
FUSED_LABELS = {FORCES.name, *FRAME_COLUMNS}


class _Placed(NamedTuple):
    """A structure whose edges have their place in the lists."""

    element: np.ndarray  # (atoms,)
    counts: np.ndarray  # (atoms,)
    last: np.ndarray  # (atoms,) where each atom's edges end

    @classmethod
    def at(cls, start: int, structure: Neighborhoods) -> "_Placed":
        return cls(structure.element, structure.counts, start + structure.counts.cumsum())


class GpuTrainer(Trainer):
    def __init__(self, model: Potential, dataset: Dataset, plan: Plan) -> None:
        parameters = join_parameters(model)
        super().__init__(model, dataset, plan, parameters)
        self._gradient_scale = 1.0  # `root_kernel` applies it.
        self._residents: dict[int, _Placed] = {}  # by the identity of their examples
        resident = self._upload(dataset.training.shard)
        self._resident_edges = len(resident.pair)
        self._device = GpuGradient(model, plan.compute, parameters, self._optimizer.gradient, resident)
        self._record = parameters.new_zeros(3, dtype=torch.float64)
        species = len(model.numbers) * self._device.has_lone_atoms
        self._lone_atoms = _Placed(np.arange(species), *np.zeros((2, species), int))

    def compute_gradient(self, step: int, fraction_done: float) -> None:
        """The loss stays on the device, for `deferred_losses`."""
        table = self._table(self._draw(step), fraction_done)
        self._device.run(table, int((table.last - table.first).max(initial=0)))
        gradient, losses = self._optimizer.gradient, self._device.losses
        if self._plan.processes.count > 1:
            for own, total in zip(
                (gradient, losses), self._plan.processes.sum([gradient, losses.to(gradient)]), strict=True
            ):
                own.copy_(total)
        with torch.cuda.device_of(gradient):
            launch = root_kernel[(math.ceil(len(gradient) / ELEMENTS),)]
            launch(gradient, self._record, losses, len(gradient), ELEMENTS, **FUSION)

    def deferred_losses(self) -> tuple[float, float] | None:
        steps, total, highest = self._record.tolist()
        self._record.zero_()
        return (total / steps, highest) if steps else None

    def _upload(self, examples: Sequence[Example]) -> EdgeList:
        device = self._plan.compute.device
        capacity, edges = _edge_capacity(device), 0
        for example in examples:
            structure = example.neighborhoods
            if edges + len(structure.pair) > capacity:
                break
            self._residents[id(example)] = _Placed.at(edges, structure)
            edges += len(structure.pair)
        # It is never empty.
        vectors = torch.zeros(edges + 1, 3, dtype=self._plan.compute.dtype, device=device)
        resident = EdgeList(vectors, *(vectors.new_zeros(edges + 1, dtype=torch.int32) for _ in range(2)))
        start = 0
        for chunk in in_chunks(
            (example.neighborhoods for example in examples[: len(self._residents)]), size=10**7
        ):
            for name, array in resident._asdict().items():
                joined = torch.from_numpy(np.concatenate([getattr(structure, name) for structure in chunk]))
                array[start : start + len(joined)] = joined
            start += len(joined)
        return resident

    def _table(self, drawn: Drawn, fraction_done: float) -> Table[np.ndarray]:
        placed, visitors, edges = [self._lone_atoms], [], self._resident_edges
        members: list[Example | Demand] = [*drawn.examples, *drawn.demands]
        for item in members:
            if id(item) in self._residents:
                placed.append(self._residents[id(item)])
            else:
                visitors.append(item.structure if isinstance(item, Demand) else item.neighborhoods)
                placed.append(_Placed.at(edges, visitors[-1]))
                edges += len(visitors[-1].pair)
        element, counts, last = map(np.concatenate, zip(*placed, strict=True))
        ends = np.cumsum([len(each.element) for each in placed], dtype=np.int32)
        starts = np.concatenate([[0], ends[:-1]], dtype=np.int32)
        frames = np.stack([starts, ends], 1)[1 : 1 + len(drawn.examples)]
        empty = np.zeros((0, 3), self._plan.compute.numpy_dtype), *np.zeros((2, 0), np.int32)
        visiting = (
            np.concatenate([nothing, *(getattr(each, name) for each in visitors)], dtype=nothing.dtype)
            for name, nothing in zip(EdgeList._fields, empty, strict=True)
        )
        atoms = (
            atom_order(element).astype(np.int32),
            element.astype(np.int32),
            last - counts,
            last,
            starts.repeat(ends - starts),
        )

        force_targets = np.zeros((len(element), 3))
        force_weights = np.zeros(len(element))
        frame_targets, frame_weights = np.zeros((2, len(frames), 8))
        for term in drawn.terms:
            weights = term.weights * term.share(drawn.frames, fraction_done)
            if term.label is FORCES:
                rows = slice(ends[0], ends[0] + len(weights))
                force_targets[rows], force_weights[rows] = term.targets, weights[:, 0]
            else:
                columns = FRAME_COLUMNS[term.label.name]
                frame_targets[:, columns], frame_weights[:, columns] = term.targets, weights
        labels = force_targets, force_weights, frames, frame_targets, frame_weights
        return Table._make(
            [*atoms, *visiting, *labels, *_demand_rows(drawn.demands, starts[1 + len(frames) :])]
        )


def _edge_capacity(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    return RESIDENT_SHARE * torch.cuda.get_device_properties(device).total_memory / EDGE_BYTES


def _demand_rows(demands: Sequence[Demand], starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The last three fields of a `Table`, given each demand's first atom."""
    rows, limits, stored = [], [], 0
    for demand, start in zip(demands, starts.tolist(), strict=True):
        for direction in demand.directions:
            rows.append((3 * start, direction.size, stored))
            limits.append((demand.minimum, demand.weight))
            stored += direction.size
    directions = np.concatenate([np.zeros(0), *(demand.directions.ravel() for demand in demands)])
    return np.array(rows, np.int32).reshape(-1, 3), np.array(limits, float).reshape(-1, 2), directions
