"""A model on the CPU's fused kernels, for batches and for training."""

from collections.abc import Callable
from functools import cached_property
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
from symmforce.backends.interface import BoundModel, Pullback
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs

ATOM_COST = 40  # An atom's invariants and MLP take about as long as this many edges.
TASKS_PER_THREAD = (
    8  # at most, in a forward pass. Small tasks even out threads that start at different times.
)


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

    def run(
        self, first: np.ndarray, element: np.ndarray, most_tasks: int, meanwhile: Any = None, **arguments: Any
    ) -> int:
        """Share all atoms out in tasks of equal cost, and return the number of those."""
        threads = self._packed.threads
        counts = first[1:] - first[:-1]
        atoms = element.argsort(kind="stable")
        self.make_room(int(counts.max(initial=0)), threads)
        self.call.set(first=first, element=element, atoms=atoms, **arguments)
        tasks = max(1, min(most_tasks, len(atoms) // BLOCK)) if threads > 1 else 1
        bounds = [0, len(atoms)]
        if tasks > 1:
            cost = (counts[atoms] + ATOM_COST).cumsum()
            bounds[1:1] = cost.searchsorted(np.arange(1, tasks) * (cost[-1] / tasks)).tolist()
        team(threads).run([(self.call, *work) for work in zip(bounds, bounds[1:], strict=False)], meanwhile)
        return tasks


class FusedModel(BoundModel):
    """With gradients enabled, it follows the model's parameters, and is differentiable once in them.

    Otherwise it keeps the weights that it last saw, so that a call costs no repacking.
    """

    def __init__(self, model: Model, threads: int | None = None) -> None:
        super().__init__(model)
        self.threads = threads or torch.get_num_threads()
        self.packed = PackedModel(model, self.threads)
        self.offsets = (
            model.offsets.numpy()
        )  # (elements,) eV, the constant energies that the kernels leave out
        self._isolated = model.isolated.numpy() if model.lone_range.any() else None
        self._plain = SiteKernel(self.packed, SiteForm.of(model.sizes, parts=1))
        self._repack()

    def __reduce__(self) -> tuple:
        """The kernels' arguments are addresses, so a copy must make its own."""
        return FusedModel, (self.model, self.threads)

    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        if not torch.is_grad_enabled():
            return self._forward(batch)[0].map(torch.from_numpy)
        return Outputs(*_FusedFunction.apply(self, batch, *self.model.parameters()))

    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        outputs, novelty = self._forward(batch, wants_novelty=True)
        return outputs.map(torch.from_numpy), torch.from_numpy(novelty)

    def with_pullback(
        self, batch: Batch, meanwhile: Callable[[], Any] | None = None
    ) -> tuple[Outputs[np.ndarray], Pullback]:
        self._repack()
        outputs = self._forward(batch, meanwhile=meanwhile)[0]
        return outputs, lambda cotangents: torch.from_numpy(self._backward(batch, cotangents))

    def evaluate_sites(
        self,
        vectors: np.ndarray,
        first: np.ndarray,
        pair: np.ndarray,
        element: np.ndarray,
        vectors_bar: np.ndarray,
        wants_novelty: bool = False,
        meanwhile: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The site energies without their offsets, and the novelties. It writes g to `vectors_bar`."""
        energy, novelty = np.zeros((2, len(element)), self.packed.dtype)
        self._plain.run(
            first,
            element,
            TASKS_PER_THREAD * self.threads,
            meanwhile,
            vectors=vectors,
            pair=pair,
            energy=energy,
            novelty=novelty,
            vectors_bar=vectors_bar,
            wants_novelty=wants_novelty,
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
        if self._isolated is not None:  # This is `Model.lone`.
            lone = self.packed.arrays["lone"]
            lone.fill(0)
            vectors, first, pair, element = self._lone_atoms
            lone[:] = self._isolated - self.evaluate_sites(vectors, first, pair, element, vectors)[0]

    @cached_property
    def _lone_atoms(self) -> tuple[np.ndarray, ...]:
        """The vectors, `first`, the pairs and the elements of one atom of each element, with no edges."""
        elements = self.packed.elements
        no_vectors = np.zeros((0, 3), self.packed.dtype)
        return (
            no_vectors,
            np.zeros(elements + 1, np.int64),
            np.zeros(0, np.int32),
            np.arange(elements, dtype=np.int64),
        )

    def _forward(
        self, batch: Batch, wants_novelty: bool = False, meanwhile: Any = None
    ) -> tuple[Outputs[np.ndarray], np.ndarray]:
        vectors, first, pair, element, neighbor = _arrays_of(batch)
        vectors_bar = np.empty_like(vectors)
        energy, novelty = self.evaluate_sites(
            vectors, first, pair, element, vectors_bar, wants_novelty, meanwhile
        )
        forces = np.zeros((len(element), 3), vectors.dtype)
        strain = np.zeros((len(element), 6), vectors.dtype)
        self._sum_forces.set(
            first=first,
            neighbor=neighbor,
            vectors=vectors,
            vectors_bar=vectors_bar,
            forces=forces,
            strain=strain,
        )
        self._sum_forces(0, len(element))
        return Outputs(energy + self.offsets[element], forces, strain), novelty

    def _backward(self, batch: Batch, cotangents: Outputs[np.ndarray]) -> np.ndarray:
        tasks = self._add_gradient(*_arrays_of(batch), cotangents)
        if self._isolated is not None:  # The lone-atom term falls by what the network gives those atoms.
            energies_bar = -self.packed.lone_bar.sum(0)
            unused = np.zeros((len(energies_bar), 6))
            lone_cotangents = Outputs(energies_bar, unused[:, :3], unused)
            tasks = max(tasks, self._add_gradient(*self._lone_atoms, self._lone_atoms[2], lone_cotangents))
            self.packed.lone_bar.fill(0)
        return self.packed.take_gradient(tasks)

    def _add_gradient(
        self,
        vectors: np.ndarray,
        first: np.ndarray,
        pair: np.ndarray,
        element: np.ndarray,
        neighbor: np.ndarray,
        cotangents: Outputs[np.ndarray],
    ) -> int:
        """Each thread gets one task with a gradient of its own, so that the sums are the same in every run."""
        energy_bar, forces_bar, strain_bar = (
            np.ascontiguousarray(array, vectors.dtype)
            for array in (cotangents.energies, cotangents.forces, cotangents.strain_gradients)
        )
        return self._dual.run(
            first,
            element,
            self.threads,
            vectors=(vectors, np.empty_like(vectors)),
            pair=pair,
            neighbor=neighbor,
            energy_bar=energy_bar,
            forces_bar=forces_bar,
            strain_bar=strain_bar,
        )


def _arrays_of(batch: Batch) -> list[np.ndarray]:
    tensors = batch.vectors, batch.first, batch.pair, batch.element, batch.neighbor
    return [tensor.contiguous().numpy() for tensor in tensors]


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
