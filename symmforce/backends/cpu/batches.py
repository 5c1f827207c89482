"""A model on the CPU's fused kernels, for batches and for training."""

from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.cpu.kernels import forces, sites
from symmforce.backends.cpu.kernels.edges import BLOCK, most_edges
from symmforce.backends.cpu.kernels.sites import PackedModel, SiteResults, Workspace, workspace
from symmforce.backends.cpu.padding import packed_model, padded_constants, padded_sizes, padded_weights
from symmforce.backends.interface import BoundModel
from symmforce.backends.weights import Weights, pack_constants, pack_weights
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.density import Edges
from symmforce.model.outputs import Outputs
from symmforce.threads import in_parallel

MIN_ATOMS_PER_THREAD = 2 * BLOCK  # Fewer are done before a second thread has woken.


class FusedModel(BoundModel):
    """With gradients enabled, it follows the model's parameters, and is differentiable once in them.

    Otherwise it keeps the weights that it last saw, so that a call costs no repacking.
    """

    packed: PackedModel
    offsets: Tensor  # (elements,) eV, the constant energies that the kernels leave out

    def __init__(self, model: Model, threads: int | None = None) -> None:
        super().__init__(model)
        self.threads = threads or torch.get_num_threads()
        self._sizes = padded_sizes(model.sizes)
        self._constants = padded_constants(pack_constants(model), model.sizes)
        with torch.no_grad():
            self._repack()

    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        if not torch.is_grad_enabled():
            return self.with_novelty(batch)[0]
        return self._outputs(batch, *_FusedFunction.apply(self, batch, *self._repack()))

    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        energies, forces, strain_gradients, novelty = self.run_forward(batch)
        return self._outputs(batch, energies, forces, strain_gradients), novelty

    def edges(self, first: np.ndarray, pair: np.ndarray) -> Edges[np.ndarray]:
        return Edges(first, pair, self._constants.fade, self.model.cutoff, self._sizes.l_max)

    def evaluate_sites(
        self, out: SiteResults, vectors: np.ndarray, edges: Edges[np.ndarray], element: np.ndarray
    ) -> None:
        """Run the plain kernel on all threads."""

        def work(atoms: np.ndarray) -> None:
            space = self._workspace(vectors, edges)
            sites.evaluate_sites(out, self.packed, vectors, edges, element, atoms, space)

        in_parallel(work, self._atoms_by_thread(element))

    def run_forward(self, batch: Batch) -> tuple[Tensor, ...]:
        """The site energies without their offsets, the forces, the strain gradients and the novelties."""
        vectors = batch.vectors.numpy()
        edges = self.edges(batch.first.numpy(), batch.pair.numpy())
        energy, novelty = np.zeros((2, edges.atoms), vectors.dtype)
        results = SiteResults(energy, novelty, gradient=np.empty_like(vectors))
        self.evaluate_sites(results, vectors, edges, batch.element.numpy())
        force = np.zeros((edges.atoms, 3), vectors.dtype)
        strain = np.zeros((edges.atoms, 6), vectors.dtype)
        forces.sum_forces(force, strain, results.gradient, vectors, edges.first, batch.neighbor.numpy())
        return tuple(map(torch.from_numpy, (energy, force, strain, novelty)))

    def run_backward(self, batch: Batch, packed: PackedModel, *cotangents: Tensor) -> list[np.ndarray]:
        """The gradient in each of the packed weights, from that in the first three of `run_forward`."""
        energies_bar, forces_bar, strain_bar = (tensor.contiguous().numpy() for tensor in cotangents)
        vectors, element = batch.vectors.numpy(), batch.element.numpy()
        edges = self.edges(batch.first.numpy(), batch.pair.numpy())
        dual = np.stack([vectors, vectors])
        forces.spread_forces(dual[1], forces_bar, strain_bar, vectors, edges.first, batch.neighbor.numpy())
        seeds = np.stack([np.ones_like(energies_bar), energies_bar])[..., None]

        def work(atoms: np.ndarray) -> Weights:
            gradient = Weights(*(np.zeros(grid.shape, grid.dtype) for grid in packed.weights))
            space = self._workspace(dual, edges)
            sites.training_gradient(gradient, seeds, packed, dual, edges, element, atoms, space)
            return gradient

        by_thread = in_parallel(work, self._atoms_by_thread(element))
        return [sum(others, first) for first, *others in zip(*by_thread, strict=True)]

    def _repack(self) -> Weights[Tensor]:
        weights, self.offsets = pack_weights(self.model)
        weights = padded_weights(weights, self.model.sizes)
        self.packed = packed_model(self._sizes, weights, self._constants)
        return weights

    def _outputs(self, batch: Batch, energies: Tensor, forces: Tensor, strain: Tensor) -> Outputs[Tensor]:
        return Outputs(energies + self.offsets.index_select(0, batch.element), forces, strain)

    def _atoms_by_thread(self, element: np.ndarray) -> list[np.ndarray]:
        """The indices of each thread's atoms, sorted by element."""
        order = np.argsort(element, kind="stable")
        threads = max(1, min(self.threads, len(order) // MIN_ATOMS_PER_THREAD))
        return [order[len(order) * k // threads : len(order) * (k + 1) // threads] for k in range(threads)]

    def _workspace(self, vectors: np.ndarray, edges: Edges[np.ndarray]) -> Workspace:
        return workspace(self._sizes, vectors, most_edges(edges), owner=get_ident())


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedModel, batch: Batch, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.fused = fused
        ctx.batch = batch
        ctx.packed = fused.packed
        ctx.save_for_backward(*weights)
        energies, forces, strain_gradients, _ = fused.run_forward(batch)
        return energies, forces, strain_gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError("for higher derivatives in the weights, let batch.vectors require a gradient")
        grids = ctx.fused.run_backward(ctx.batch, ctx.packed, *cotangents)
        pairs = zip(grids, ctx.saved_tensors, strict=True)
        return None, None, *(torch.from_numpy(grid.reshape(weights.shape)) for grid, weights in pairs)
