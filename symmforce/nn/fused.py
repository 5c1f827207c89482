"""A `Potential` on the CPU's fused kernel: its weights in the kernel's layout, and the rule that trains them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from symmforce.data.batch import Batch
from symmforce.nn.elements import per_element
from symmforce.nn.forces import Prediction
from symmforce.numba_kernels import sites
from symmforce.numba_kernels.algebra import padded
from symmforce.numba_kernels.edges import BLOCK, Neighbors, edge_space
from symmforce.numba_kernels.lanes import WIDTH
from symmforce.numba_kernels.network import Matrices, Sizes, Weights, network_space
from symmforce.threads import in_parallel

if TYPE_CHECKING:
    from symmforce.nn.potential import Potential

MIN_ATOMS_PER_THREAD = 3 * BLOCK  # fewer are done before a second thread has woken


class FusedPotential:
    """The same function as `Potential.forward`, for the weights as they are now.

    Made with gradients enabled, its results are differentiable once, in the weights.
    """

    def __init__(self, model: "Potential", threads: int | None = None) -> None:
        self.threads, self.cutoff = threads or torch.get_num_threads(), model.cutoff
        self.fade, sizes, mlp = model.repulsion.fade.numpy(), model.sizes, model.mlp
        own, low_rank = model.mixing.own(), model.mixing.low_rank()
        bias, head, skip, constant = mlp.small_weights(own)
        self.offsets = model.offsets + constant

        def spaced(features: Tensor) -> Tensor:
            """Pad G1 and each degree's channels to whole vectors, along axis 1."""
            if sizes.radial % WIDTH == 0 and (sizes.channels % WIDTH == 0 or not sizes.l_max):
                return features
            pieces = features.movedim(1, -1).split([sizes.radial] + [sizes.channels] * sum(sizes.feature_groups), -1)
            return torch.cat([_padded(piece, 1) for piece in pieces], -1).movedim(-1, 1)

        stacks = model.invariants.embed, model.invariants.mix, spaced(mlp.first), mlp.deeper
        matrices = [_padded(per_element(low_rank, stack), 2) for stack in stacks]
        vectors = model.radial(own), bias, head, spaced(skip)
        self.weights = [*matrices, *(_padded(tensor, 1) for tensor in vectors), model.lone()[:, None]]
        # Where a shifted channel does not exist the kernel reads another atom's, so that feature is muted.
        mean, gain = spaced(mlp.mean), spaced(mlp.gain * mlp.live)
        widths = {"radial": padded(sizes.radial), "channels": matrices[0].shape[-1], "hidden": padded(sizes.hidden)}
        chosen = vars(sizes) | widths | {"features": mean.shape[1]}
        rest = model.repulsion.reach, model.repulsion.onset, model.repulsion.wall
        repulsion = torch.cat([*_padded(model.repulsion.terms(), 1), torch.stack(rest, 1)], 1)
        self.kernel_model = sites.Model(
            Sizes(*(chosen[name] for name in Sizes._fields)),
            _weights([_grid(tensor) for tensor in self.weights]),
            Matrices(*(_grid(matrix.mT) for matrix in matrices)),
            *map(_grid, (mean, gain, repulsion)),  # type: ignore[call-arg]
            model.lone_range.numpy(),
        )

    def __call__(self, batch: Batch) -> Prediction:
        if torch.is_grad_enabled():
            energies, forces, strain_gradients = _Sites.apply(self, batch, *self.weights)
        else:
            energies, forces, strain_gradients = self.predict(batch)
        return Prediction(energies + self.offsets[batch.element], forces, strain_gradients)

    def predict(self, batch: Batch) -> tuple[Tensor, ...]:
        neighbors, atoms = self._neighbors(batch, batch.vectors.numpy()), len(batch.element)
        energies, forces, strain = (np.zeros((atoms, width), neighbors.vectors.dtype) for width in (1, 3, 6))
        gradient = np.empty_like(neighbors.vectors)

        def work(chosen: np.ndarray) -> None:
            share = self._share(chosen, batch, neighbors)
            sites.energies_and_gradients(energies, gradient, self.kernel_model, neighbors, share)

        in_parallel(work, self._split(batch))
        sites.sum_forces(forces, strain, gradient, neighbors, batch.neighbor.numpy())
        return tuple(map(torch.from_numpy, (energies[:, 0], forces, strain)))

    def pull_back(self, batch: Batch, *cotangents: Tensor) -> list[Tensor]:
        """The gradient in each of `self.weights`, from the cotangents of what `predict` gives."""
        energies_bar, forces_bar, strain_bar = (tensor.contiguous().numpy() for tensor in cotangents)
        plain = self._neighbors(batch, batch.vectors.numpy())
        neighbors = plain._replace(vectors=np.stack([plain.vectors] * 2))
        sites.spread_forces(neighbors.vectors[1], forces_bar, strain_bar, plain, batch.neighbor.numpy())
        seeds = np.stack([np.ones_like(energies_bar), energies_bar])[..., None]
        shapes = [(tensor.shape[:-1].numel(), tensor.shape[-1]) for tensor in self.weights]

        def work(chosen: np.ndarray) -> list[np.ndarray]:
            gradient, share = [np.zeros(shape, seeds.dtype) for shape in shapes], self._share(chosen, batch, neighbors)
            sites.training_gradient(_weights(gradient), seeds, self.kernel_model, neighbors, share)
            return gradient

        sums = (sum(others, first) for first, *others in zip(*in_parallel(work, self._split(batch)), strict=True))
        return [torch.from_numpy(total).view_as(tensor) for total, tensor in zip(sums, self.weights, strict=True)]

    def _neighbors(self, batch: Batch, vectors: np.ndarray) -> Neighbors:
        return Neighbors(vectors, batch.first.numpy(), batch.pair.numpy(), self.fade, self.cutoff)

    def _split(self, batch: Batch) -> list[np.ndarray]:
        order = np.argsort(batch.element.numpy(), kind="stable")
        return np.array_split(order, max(1, min(self.threads, len(order) // MIN_ATOMS_PER_THREAD)))

    def _share(self, atoms: np.ndarray, batch: Batch, neighbors: Neighbors) -> sites.Share:
        sizes = self.kernel_model.sizes
        spaces = edge_space(neighbors, sizes.l_max, sizes.radial), network_space(sizes, neighbors.vectors)
        return sites.Share(atoms, batch.element.numpy(), *spaces)


class _Sites(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedPotential, batch: Batch, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.fused, ctx.batch = fused, batch
        ctx.save_for_backward(*weights)
        return fused.predict(batch)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError("for higher derivatives in the weights, let batch.vectors require a gradient")
        ctx.saved_tensors  # noqa: B018 (raises if a weight has changed since the forward pass)
        return None, None, *ctx.fused.pull_back(ctx.batch, *cotangents)


def _padded(tensor: Tensor, axes: int) -> Tensor:
    """With zeros that make the last `axes` axes whole vectors long."""
    missing = [amount for size in tensor.shape[: -axes - 1 : -1] for amount in (0, -size % WIDTH)]
    return pad(tensor, missing) if any(missing) else tensor


def _grid(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy().reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _weights(grids: list[np.ndarray]) -> Weights:
    return Weights(Matrices(*grids[:4]), *grids[4:])
