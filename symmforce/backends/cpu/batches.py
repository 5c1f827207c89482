"""A model on the CPU's fused kernels, for batches and for training."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.cpu.compiler.kernel import Call, aligned_zeros, compiled
from symmforce.backends.cpu.kernels.forces import ForceForm, sum_forces
from symmforce.backends.cpu.kernels.mlp import BLOCK
from symmforce.backends.cpu.kernels.sites import SiteForm, sites
from symmforce.backends.cpu.packing import PackedModel
from symmforce.backends.cpu.team import team
from symmforce.backends.interface import BoundModel, Meanwhile, Pullback
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs

ATOM_COST = 40  # An atom's invariants and MLP take about as long as this many edges.
TASKS_PER_THREAD = (
    8  # at most, in a forward pass. Small tasks even out threads that start at different times.
)
_NO_EDGES = np.zeros(0, np.int32)


class SiteInputs:
    """Atoms with their edges as in a `Batch`, and the order in which the kernel takes them."""

    def __init__(self, vectors: np.ndarray, first: np.ndarray, pair: np.ndarray, element: np.ndarray) -> None:
        self.vectors = vectors
        counts = first[1:] - first[:-1]
        atoms = element.argsort(kind="stable")
        self.indices = {"first": first, "pair": pair, "element": element, "atoms": atoms}
        self.most_edges = int(counts.max(initial=0))
        self._cost = (counts[atoms] + ATOM_COST).cumsum()

    def __len__(self) -> int:
        return len(self._cost)

    @classmethod
    def of(cls, batch: Batch) -> "SiteInputs":
        return cls(*map(_array, (batch.vectors, batch.first, batch.pair, batch.element)))

    def shares(self, most: int) -> list[tuple[int, int]]:
        """The starts and stops of up to so many tasks of equal cost."""
        count = min(most, len(self) // BLOCK)
        inner = self._cost.searchsorted(np.arange(1, count) * (self._cost[-1] / count)) if count > 1 else ()
        return list(pairwise([0, *map(int, inner), len(self)]))


class SiteKernel:
    """One form of the kernel `sites`, with a workspace for each thread."""

    def __init__(self, packed: PackedModel, form: SiteForm) -> None:
        self.call = packed.call(sites, form)
        self._form = form
        self._packed = packed
        self._most_edges = -1

    def make_room(self, most_edges: int, threads: int) -> None:
        """For atoms of up to so many edges."""
        if most_edges > self._most_edges or threads > len(self.call.arguments["workspace"]):
            self._most_edges = most_edges + most_edges // 8
            workspace = aligned_zeros(
                (threads, self._form.workspace_size(self._most_edges)), self._packed.dtype
            )
            member_size = self._form.member_size(self._most_edges)
            self.call.set(workspace=workspace, workspace_row=workspace.shape[1], member_size=member_size)

    def run(self, inputs: SiteInputs, most_tasks: int, meanwhile: Meanwhile = None, **arguments: Any) -> int:
        """Share all atoms out in tasks, and return the number of those."""
        threads = self._packed.threads
        self.make_room(inputs.most_edges, threads)
        self.call.set(**inputs.indices, **arguments)
        tasks = [(self.call, *share) for share in inputs.shares(most_tasks if threads > 1 else 1)]
        team(threads).run(tasks, meanwhile)
        return len(tasks)


class FusedModel(BoundModel):
    """With gradients enabled, it follows the model's parameters, and is differentiable once in them.

    Otherwise it keeps the weights that it last saw, so that a call costs no repacking.
    """

    def __init__(self, model: Model, threads: int | None = None) -> None:
        super().__init__(model)
        self.threads = threads or torch.get_num_threads()
        self.packed = PackedModel(model, self.threads)
        self.offsets = model.offsets.numpy()  # (elements,) eV, which the kernels leave out
        self._plain = SiteKernel(self.packed, SiteForm.of(model.sizes, parts=1))
        self._lone_atoms = None  # one atom of each element, with no edges
        if model.lone_range.any():
            element = np.arange(len(model.numbers), dtype=np.int64)
            first = np.zeros(len(element) + 1, np.int64)
            self._lone_atoms = SiteInputs(np.zeros((0, 3), self.packed.dtype), first, _NO_EDGES, element)
        self._repack()

    def __reduce__(self) -> tuple:
        """The kernels' arguments are addresses, so a copy must make its own."""
        return FusedModel, (self.model, self.threads)

    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        if not torch.is_grad_enabled():
            return self._forward(SiteInputs.of(batch), batch)[0].map(torch.from_numpy)
        return Outputs(*_FusedFunction.apply(self, batch, *self.model.parameters()))

    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        outputs, novelty = self._forward(SiteInputs.of(batch), batch, wants_novelty=True)
        return outputs.map(torch.from_numpy), torch.from_numpy(novelty)

    def with_pullback(
        self, batch: Batch, meanwhile: Meanwhile = None
    ) -> tuple[Outputs[np.ndarray], Pullback]:
        self._repack()
        inputs = SiteInputs.of(batch)
        outputs = self._forward(inputs, batch, meanwhile=meanwhile)[0]
        return outputs, lambda cotangents: torch.from_numpy(self._backward(inputs, batch, cotangents))

    def evaluate_sites(
        self,
        inputs: SiteInputs,
        vectors_bar: np.ndarray,
        wants_novelty: bool = False,
        meanwhile: Meanwhile = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The site energies without their offsets, and the novelties. It writes g to `vectors_bar`."""
        energy, novelty = np.zeros((2, len(inputs)), self.packed.dtype)
        results = {"energy": energy, "novelty": novelty, "vectors_bar": vectors_bar}
        tasks = TASKS_PER_THREAD * self.threads
        self._plain.run(
            inputs, tasks, meanwhile, vectors=inputs.vectors, wants_novelty=wants_novelty, **results
        )
        return energy, novelty

    @cached_property
    def _dual(self) -> SiteKernel:
        self.packed.add_gradient_arrays()
        return SiteKernel(self.packed, SiteForm.of(self.model.sizes, parts=2))

    @cached_property
    def _sum_forces(self) -> Call:
        return Call(compiled(sum_forces, ForceForm(), self.packed.dtype))

    def _repack(self) -> None:
        self.packed.refresh()
        if self._lone_atoms is not None:  # This is `Model.lone`.
            lone = self.packed.arrays["lone"]
            lone.fill(0)
            lone[:] = (
                self.model.isolated.numpy()
                - self.evaluate_sites(self._lone_atoms, self._lone_atoms.vectors)[0]
            )

    def _forward(
        self, inputs: SiteInputs, batch: Batch, wants_novelty: bool = False, meanwhile: Meanwhile = None
    ) -> tuple[Outputs[np.ndarray], np.ndarray]:
        vectors_bar = np.empty_like(inputs.vectors)
        energy, novelty = self.evaluate_sites(inputs, vectors_bar, wants_novelty, meanwhile)
        forces, strain = (np.zeros((len(inputs), columns), energy.dtype) for columns in (3, 6))
        self._sum_forces.set(
            first=inputs.indices["first"], neighbor=_array(batch.neighbor), vectors=inputs.vectors
        )
        self._sum_forces.set(vectors_bar=vectors_bar, forces=forces, strain=strain)
        self._sum_forces(0, len(inputs))
        return Outputs(energy + self.offsets[inputs.indices["element"]], forces, strain), novelty

    def _backward(self, inputs: SiteInputs, batch: Batch, cotangents: Outputs[np.ndarray]) -> np.ndarray:
        by_output = cotangents.energies, cotangents.forces, cotangents.strain_gradients
        tasks = self._add_gradient(inputs, _array(batch.neighbor), by_output)
        if self._lone_atoms is not None:  # The lone-atom term falls by what the network gives those atoms.
            by_output = -self.packed.lone_bar.sum(0), np.zeros(0), np.zeros(0)
            tasks = max(tasks, self._add_gradient(self._lone_atoms, _NO_EDGES, by_output))
            self.packed.lone_bar.fill(0)
        return self.packed.take_gradient(tasks)

    def _add_gradient(
        self, inputs: SiteInputs, neighbor: np.ndarray, cotangents: tuple[np.ndarray, ...]
    ) -> int:
        """Each thread gets one task with its own gradient, so that the sums are the same in every run."""
        arrays = (np.ascontiguousarray(array, self.packed.dtype) for array in cotangents)
        bars: dict[str, Any] = dict(zip(("energy_bar", "forces_bar", "strain_bar"), arrays, strict=True))
        vectors = inputs.vectors, np.empty_like(inputs.vectors)
        return self._dual.run(inputs, self.threads, vectors=vectors, neighbor=neighbor, **bars)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy()


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedModel, batch: Batch, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(
            *parameters
        )  # With this, torch refuses a backward pass after they have changed.
        outputs, ctx.pullback = fused.with_pullback(batch)
        return tuple(map(torch.from_numpy, vars(outputs).values()))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError("for higher derivatives in the weights, let batch.vectors require a gradient")
        parameters = ctx.saved_tensors
        gradient = ctx.pullback(Outputs(*(tensor.numpy() for tensor in cotangents))).clone()
        parts = gradient.split([parameter.numel() for parameter in parameters])
        return (
            None,
            None,
            *(part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)),
        )
