"""A model on the CPU's fused kernels, for batches and for training."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.cpu.compiler.kernel import Call, compiled
from symmforce.backends.cpu.kernels.forces import ForceForm, sum_forces
from symmforce.backends.cpu.packing import PackedNetwork
from symmforce.backends.cpu.passes import Passes, SiteInputs
from symmforce.backends.interface import BoundModel, Meanwhile, Pullback
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs

# At most, in a forward pass. Small tasks even out threads that start at different times.
TASKS_PER_THREAD = 8


class FusedModel(BoundModel):
    """With gradients enabled, it follows the model's parameters, and is differentiable once in them.

    Otherwise it keeps the weights that it last saw, so that a call costs no repacking.
    """

    def __init__(self, model: Model, threads: int | None = None) -> None:
        super().__init__(model)
        self.threads = threads or torch.get_num_threads()
        self.networks = [PackedNetwork(model, depth, self.threads) for depth in range(len(model.networks))]
        self.dtype = self.networks[0].dtype
        self.offsets = model.offsets.numpy()  # (elements,) eV, which the kernels leave out
        self._plain = Passes(self.networks, model.sizes, parts=1)
        self._lone_atoms = None
        if model.lone_range.any():
            self._lone_atoms = _inputs_of(Batch.lone_atoms(len(model.numbers), model.isolated))
        self._repack()

    def __reduce__(self) -> tuple:
        """The kernels' arguments are addresses, so a copy must make its own."""
        return FusedModel, (self.model, self.threads)

    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        if not torch.is_grad_enabled():
            return self.evaluate(_inputs_of(batch))[0].map(torch.from_numpy)
        return Outputs(*_FusedFunction.apply(self, batch, *self.model.parameters()))

    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        outputs, novelty = self.evaluate(_inputs_of(batch), wants_novelty=True)
        return outputs.map(torch.from_numpy), torch.from_numpy(novelty)

    def with_pullback(
        self, batch: Batch, meanwhile: Meanwhile = None
    ) -> tuple[Outputs[np.ndarray], Pullback]:
        self._repack()
        inputs = _inputs_of(batch)
        outputs = self.evaluate(inputs, meanwhile=meanwhile)[0]
        return outputs, lambda cotangents: torch.from_numpy(self._backward(inputs, cotangents))

    def evaluate(
        self, inputs: SiteInputs, wants_novelty: bool = False, meanwhile: Meanwhile = None
    ) -> tuple[Outputs[np.ndarray], np.ndarray]:
        """The outputs on the host, and the novelties."""
        vectors_bar = np.zeros_like(inputs.vectors)
        energy, novelty = self.evaluate_sites(inputs, vectors_bar, wants_novelty, meanwhile)
        forces, strain = (np.zeros((len(inputs), columns), energy.dtype) for columns in (3, 6))
        self._sum_forces.set(first=inputs.first, neighbor=inputs.neighbor, vectors=inputs.vectors)
        self._sum_forces.set(vectors_bar=vectors_bar, forces=forces, strain=strain)
        self._sum_forces(0, len(inputs))
        return Outputs(energy + self.offsets[inputs.element], forces, strain), novelty

    def evaluate_sites(
        self,
        inputs: SiteInputs,
        vectors_bar: np.ndarray,
        wants_novelty: bool = False,
        meanwhile: Meanwhile = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The site energies without their offsets, and the novelties. It writes g to `vectors_bar`."""
        energies = np.zeros((len(self.networks), len(inputs)), self.dtype)
        novelty = np.zeros(len(inputs), self.dtype)
        gradients = [vectors_bar, *(np.zeros_like(vectors_bar) for _ in self.networks[1:])]
        shared = {"vectors": inputs.vectors, "wants_novelty": wants_novelty, "novelty": novelty}
        by_depth = [
            shared | {"energy": energy, "vectors_bar": gradient}
            for energy, gradient in zip(energies, gradients, strict=True)
        ]
        self._plain.run(inputs, TASKS_PER_THREAD * self.threads, by_depth, meanwhile)
        for gradient in gradients[1:]:
            vectors_bar += gradient
        return energies.sum(0), novelty

    @cached_property
    def _dual(self) -> tuple[Passes, np.ndarray]:
        """The dual kernels, and the array for the gradient in all parameters, end to end."""
        sizes = {name: parameter.numel() for name, parameter in self.model.named_parameters()}
        ends = np.cumsum(list(sizes.values()))
        gradient = np.zeros(ends[-1], self.dtype)
        for network in self.networks:
            network.add_gradient_arrays(dict(zip(sizes, np.split(gradient, ends[:-1]), strict=True)))
        return Passes(self.networks, self.model.sizes, parts=2), gradient

    @cached_property
    def _sum_forces(self) -> Call:
        return Call(compiled(sum_forces, ForceForm(), self.dtype))

    def _repack(self) -> None:
        for network in self.networks:
            network.refresh()
        if self._lone_atoms is not None:  # This is `Model.lone`.
            lone = self.networks[0].arrays["lone"]
            lone.fill(0)
            found, _ = self.evaluate_sites(self._lone_atoms, self._lone_atoms.vectors)
            lone[:] = self.model.isolated.numpy() - found

    def _backward(self, inputs: SiteInputs, cotangents: Outputs[np.ndarray]) -> np.ndarray:
        """The gradient in all parameters, end to end. The next call overwrites it."""
        tasks = self._add_gradient(
            inputs, cotangents.energies, cotangents.forces, cotangents.strain_gradients
        )
        if self._lone_atoms is not None:  # The lone-atom term falls by what the networks give those atoms.
            lone_bar = self.networks[0].lone_bar
            tasks = max(
                tasks, self._add_gradient(self._lone_atoms, -lone_bar.sum(0), np.zeros(0), np.zeros(0))
            )
            lone_bar.fill(0)
        _, gradient = self._dual
        gradient.fill(0)
        for network in self.networks:
            network.unpack_gradient(tasks)
        return gradient

    def _add_gradient(self, inputs: SiteInputs, *cotangents: np.ndarray) -> int:
        """Each thread gets one task with its own gradient, so that the sums are the same in every run."""
        arrays = (np.ascontiguousarray(array, self.dtype) for array in cotangents)
        given: dict[str, Any] = dict(zip(("energy_bar", "forces_bar", "strain_bar"), arrays, strict=True))
        given |= {"vectors": (inputs.vectors, np.empty_like(inputs.vectors)), "neighbor": inputs.neighbor}
        return self._dual[0].run(inputs, self.threads, [given] * len(self.networks))


def _inputs_of(batch: Batch) -> SiteInputs:
    tensors = batch.vectors, batch.first, batch.pair, batch.element, batch.neighbor
    return SiteInputs(*(tensor.contiguous().numpy() for tensor in tensors))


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
