"""A model on the CPU's fused kernels, for batches and for training."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.cpu.charged_batch import BatchCharges, ChargeKernels
from symmforce.backends.cpu.compiler.kernel import Call, compiled
from symmforce.backends.cpu.kernels.forces import ForceForm, sum_forces
from symmforce.backends.cpu.kernels.sites import curvature_passes, passes
from symmforce.backends.cpu.packing import PackedNetwork
from symmforce.backends.cpu.passes import TASKS_PER_THREAD, Passes, SiteInputs
from symmforce.backends.interface import BoundModel, Meanwhile, Pullback
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs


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
        self._plain = Passes(self.networks, passes(model.sizes, parts=1))
        self._charge_kernels = ChargeKernels(model, self.networks[0]) if model.charges else None
        self._lone_atoms = None
        if model.lone_range.any():
            self._lone_atoms = self.prepare(Batch.lone_atoms(len(model.numbers), model.isolated))
        self._repack()

    def __reduce__(self) -> tuple:
        """The kernels' arguments are addresses, so a copy must make its own."""
        return FusedModel, (self.model, self.threads)

    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        if not torch.is_grad_enabled():
            return self.evaluate(*self.prepare(batch))[0].map(torch.from_numpy)
        outputs, pullback = self.with_pullback(batch)
        tensors = _FusedFunction.apply(outputs, pullback, *self.model.parameters())
        return Outputs(**dict(zip(vars(outputs), tensors, strict=True)))

    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        outputs, novelty = self.evaluate(*self.prepare(batch), wants_novelty=True)
        return outputs.map(torch.from_numpy), torch.from_numpy(novelty)

    def edge_curvature(self, batch: Batch, lever: Sequence[float] = (0, 0, 0)) -> Callable[[Tensor], Tensor]:
        """With a `lever`, each part of a gradient is added too, times its messages' way along that vector.

        The curvature of the charges' energy is left out.
        """
        inputs, charges = self.prepare(batch)
        shared = {"lever": np.array(lever, self.dtype)} | (charges.arguments(parts=2) if charges else {})

        def product(change: Tensor) -> Tensor:
            results = np.zeros((len(self.networks), *inputs.vectors.shape), self.dtype)
            vectors = inputs.vectors, change.contiguous().numpy()
            by_depth = [shared | {"vectors": vectors, "vectors_bar": result} for result in results]
            self._curvature.run(inputs, TASKS_PER_THREAD * self.threads, by_depth)
            return torch.from_numpy(results.sum(0))

        return product

    def with_pullback(
        self, batch: Batch, meanwhile: Meanwhile = None
    ) -> tuple[Outputs[np.ndarray], Pullback]:
        self._repack()
        inputs, charges = self.prepare(batch)
        outputs = self.evaluate(inputs, charges, meanwhile=meanwhile)[0]
        return outputs, lambda cotangents: torch.from_numpy(self._backward(inputs, charges, cotangents))

    def evaluate(
        self,
        inputs: SiteInputs,
        charges: BatchCharges | None = None,
        wants_novelty: bool = False,
        meanwhile: Meanwhile = None,
    ) -> tuple[Outputs[np.ndarray], np.ndarray]:
        """The outputs on the host, and the novelties."""
        vectors_bar = np.zeros_like(inputs.vectors)
        energy, novelty = self.evaluate_sites(inputs, vectors_bar, charges, wants_novelty, meanwhile)
        forces, strain = (np.zeros((len(inputs), columns), energy.dtype) for columns in (3, 6))
        self._sum_forces.set(first=inputs.first, neighbor=inputs.neighbor, vectors=inputs.vectors)
        self._sum_forces.set(vectors_bar=vectors_bar, forces=forces, strain=strain)
        self._sum_forces(0, len(inputs))
        outputs = Outputs(energy + self.offsets[inputs.element], forces, strain)
        return charges.complete(outputs) if charges else outputs, novelty

    def evaluate_sites(
        self,
        inputs: SiteInputs,
        vectors_bar: np.ndarray,
        charges: BatchCharges | None = None,
        wants_novelty: bool = False,
        meanwhile: Meanwhile = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The kernels' site energies, which lack the offsets, and the novelties. g goes to `vectors_bar`."""
        energies = np.zeros((len(self.networks), len(inputs)), self.dtype)
        novelty = np.zeros(len(inputs), self.dtype)
        gradients = [vectors_bar, *(np.zeros_like(vectors_bar) for _ in self.networks[1:])]
        shared = {"vectors": inputs.vectors, "wants_novelty": wants_novelty, "novelty": novelty}
        shared |= charges.arguments(parts=1) if charges else {}
        by_depth = [
            shared | {"energy": energy, "vectors_bar": gradient}
            for energy, gradient in zip(energies, gradients, strict=True)
        ]
        after_sending = charges.solve if charges else None
        self._plain.run(inputs, TASKS_PER_THREAD * self.threads, by_depth, meanwhile, after_sending)
        for gradient in gradients[1:]:
            vectors_bar += gradient
        return energies.sum(0), novelty

    def prepare(self, batch: Batch) -> tuple[SiteInputs, BatchCharges | None]:
        tensors = batch.vectors, batch.first, batch.pair, batch.element, batch.neighbor
        inputs = SiteInputs(*(tensor.contiguous().numpy() for tensor in tensors))
        return inputs, BatchCharges(self._charge_kernels, batch, inputs) if self._charge_kernels else None

    @cached_property
    def _dual(self) -> tuple[Passes, np.ndarray, dict[str, np.ndarray]]:
        """The dual kernels, the array for the gradient in all parameters end to end, and its parts."""
        sizes = {name: parameter.numel() for name, parameter in self.model.named_parameters()}
        ends = np.cumsum(list(sizes.values()))
        gradient = np.zeros(ends[-1], self.dtype)
        by_name = dict(zip(sizes, np.split(gradient, ends[:-1]), strict=True))
        for network in self.networks:
            network.add_gradient_arrays(by_name)
        return Passes(self.networks, passes(self.model.sizes, parts=2)), gradient, by_name

    @cached_property
    def _curvature(self) -> Passes:
        return Passes(self.networks, curvature_passes(self.model.sizes))

    @cached_property
    def _sum_forces(self) -> Call:
        return Call(compiled(sum_forces, ForceForm(), self.dtype))

    def _repack(self) -> None:
        for network in self.networks:
            network.refresh()
        if self._lone_atoms is not None:  # This is `Model.lone`.
            lone = self.networks[0].arrays["lone"]
            lone.fill(0)
            self._lone_outputs = self.evaluate(*self._lone_atoms)[0]
            lone[:] = self.model.isolated.numpy() - (self._lone_outputs.energies - self.offsets)

    def _backward(
        self, inputs: SiteInputs, charges: BatchCharges | None, cotangents: Outputs[np.ndarray]
    ) -> np.ndarray:
        """The gradient in all parameters, end to end. The next call overwrites it."""
        _, gradient, by_name = self._dual
        gradient.fill(0)
        tasks = self._add_gradient(inputs, charges, cotangents)
        if charges:
            tasks = max(tasks, charges.add_born_gradient(cotangents))
            by_name["charges.log_screening"] += charges.log_screening_bar(cotangents)
        if self._lone_atoms is not None:  # The lone-atom term falls by what the networks give those atoms.
            lone_bar = self.networks[0].lone_bar
            lone_cotangents = replace(self._lone_outputs.map(np.zeros_like), energies=-lone_bar.sum(0))
            tasks = max(tasks, self._add_gradient(*self._lone_atoms, lone_cotangents))
            lone_bar.fill(0)
        for network in self.networks:
            network.unpack_gradient(tasks)
        return gradient

    def _add_gradient(
        self, inputs: SiteInputs, charges: BatchCharges | None, cotangents: Outputs[np.ndarray]
    ) -> int:
        """Each thread gets one task with its own gradient, so that the sums are the same in every run."""
        given: dict[str, Any] = {
            "energy_bar": np.ascontiguousarray(cotangents.energies, self.dtype),
            "forces_bar": np.ascontiguousarray(cotangents.forces, self.dtype),
            "strain_bar": np.ascontiguousarray(cotangents.strain_gradients, self.dtype),
            "vectors": (inputs.vectors, np.empty_like(inputs.vectors)),
            "neighbor": inputs.neighbor,
        }
        given |= charges.arguments(parts=2) if charges else {}
        after_sending = (lambda: charges.solve_dual(cotangents)) if charges else None
        return self._dual[0].run(inputs, self.threads, [given] * len(self.networks), None, after_sending)


class _FusedFunction(torch.autograd.Function):
    """It ties outputs that the kernels have computed to the parameters."""

    @staticmethod
    def forward(ctx: Any, outputs: Outputs, pullback: Pullback, *parameters: Tensor) -> tuple[Tensor, ...]:
        # With this, torch refuses a backward pass after the parameters have changed.
        ctx.save_for_backward(*parameters)
        ctx.names, ctx.pullback = list(vars(outputs)), pullback
        return tuple(map(torch.from_numpy, vars(outputs).values()))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError("for higher derivatives in the weights, let batch.vectors require a gradient")
        parameters = ctx.saved_tensors
        by_name = dict(zip(ctx.names, cotangents, strict=True))
        gradient = ctx.pullback(Outputs(**by_name).map(Tensor.numpy)).clone()
        parts = gradient.split([parameter.numel() for parameter in parameters])
        shaped = (part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True))
        return None, None, *shaped
