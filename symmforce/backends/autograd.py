"""A fused density as a differentiable operation.

With x = (vectors, radial), J = ∂B/∂x, a direction v in x and a cotangent C of the density B, a back end
launches four kernels:

    density         B              pullback         Jᵀ·C
    density_dual    J·v            pullback_dual    ∂(C·J·v)/∂x

The backward pass of `FusedDensity` is `Pullback`, whose own is the two dual kernels. Third and higher
orders, and forward mode, go through plain PyTorch instead, so no derivative is ever wrong.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import vjp

from symmforce.model.density import Edges, plain_density

Direction = tuple[Tensor, Tensor]  # v, shaped like (vectors, radial)
_NO_GRADIENTS = (None,) * (1 + len(Edges._fields))  # for the kernels and the edges


def fused_density(kernels: ModuleType, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
    """`plain_density`, by a module that has the four functions above."""
    if vectors.dtype not in (torch.float32, torch.float64):
        single = edges._replace(fade=edges.fade.float())
        return fused_density(kernels, vectors.float(), radial.float(), single).to(vectors.dtype)
    if _needs_plain_pytorch():
        return plain_density(vectors, radial, edges)
    return FusedDensity.apply(vectors, radial, kernels, *edges)


class FusedDensity(torch.autograd.Function):
    """The edges are passed field by field, so that torch.func can unwrap their tensors."""

    @staticmethod
    def forward(vectors: Tensor, radial: Tensor, kernels: ModuleType, *edges: Any) -> Tensor:
        return kernels.density(*_for_kernel(vectors, radial), Edges(*edges))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        vectors, radial, ctx.kernels, *edges = inputs
        ctx.edges = Edges(*edges)
        ctx.save_for_backward(vectors, radial)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple:
        vectors, radial = ctx.saved_tensors
        if _needs_plain_pytorch(cotangent):
            gradients = plain_pullback(vectors, radial, cotangent, ctx.edges)
        else:
            gradients = Pullback.apply(vectors, radial, cotangent, ctx.kernels, *ctx.edges)
        return *gradients, *_NO_GRADIENTS

    @staticmethod
    def vmap(info: Any, dims: tuple, vectors: Tensor, radial: Tensor, kernels: Any, *edges: Any) -> tuple:
        samples = info.batch_size
        vectors = _merge_samples(vectors, dims[0], 0, samples)
        radial = _merge_samples(radial, dims[1], 1, samples)
        density = FusedDensity.apply(vectors, radial, kernels, *_repeated(Edges(*edges), samples))
        return density.unflatten(0, (samples, -1)), 0


class Pullback(torch.autograd.Function):
    @staticmethod
    def forward(
        vectors: Tensor, radial: Tensor, cotangent: Tensor, kernels: ModuleType, *edges: Any
    ) -> tuple:
        return kernels.pullback(*_for_kernel(vectors, radial, cotangent), Edges(*edges))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        vectors, radial, cotangent, ctx.kernels, *edges = inputs
        ctx.edges = Edges(*edges)
        ctx.save_for_backward(vectors, radial, cotangent)

    @staticmethod
    def backward(ctx: Any, *direction: Tensor) -> tuple:
        is_transformed = _needs_plain_pytorch(*ctx.saved_tensors, *direction, any_transform=True)
        if torch.is_grad_enabled() or is_transformed:
            density_dual: Callable = plain_density_dual
            pullback_dual: Callable = plain_pullback_dual
            # A view sheds the wrapper of a torch.func transform that has ended, as in jacrev(jacrev(f)).
            vectors, radial, cotangent = (tensor.view_as(tensor) for tensor in ctx.saved_tensors)
        else:
            density_dual = ctx.kernels.density_dual
            pullback_dual = ctx.kernels.pullback_dual
            vectors, radial, cotangent = _for_kernel(*ctx.saved_tensors)
            direction = _for_kernel(*direction)
        gradients = pullback_dual(vectors, radial, cotangent, direction, ctx.edges)
        tangent = density_dual(vectors, radial, direction, ctx.edges) if ctx.needs_input_grad[2] else None
        return *gradients, tangent, *_NO_GRADIENTS

    @staticmethod
    def vmap(
        info: Any, dims: tuple, vectors: Tensor, radial: Tensor, cotangent: Tensor, kernels: Any, *edges: Any
    ) -> tuple:
        samples = info.batch_size
        vectors = _merge_samples(vectors, dims[0], 0, samples)
        radial = _merge_samples(radial, dims[1], 1, samples)
        cotangent = _merge_samples(cotangent, dims[2], 0, samples)
        all_edges = _repeated(Edges(*edges), samples)
        vectors_bar, radial_bar = Pullback.apply(vectors, radial, cotangent, kernels, *all_edges)
        return (vectors_bar.unflatten(0, (samples, -1)), radial_bar.unflatten(1, (samples, -1))), (0, 1)


def plain_pullback(vectors: Tensor, radial: Tensor, cotangent: Tensor, edges: Edges) -> tuple[Tensor, Tensor]:
    """Jᵀ·C, shaped like (vectors, radial)."""
    return vjp(partial(plain_density, edges=edges), vectors, radial)[1](cotangent)


def plain_density_dual(vectors: Tensor, radial: Tensor, direction: Direction, edges: Edges) -> Tensor:
    """J·v, shaped like B. The pullback is linear in C, so this is the pullback's own pullback."""
    zero = radial.new_zeros(edges.atoms, (edges.l_max + 1) ** 2, radial.shape[2])
    return vjp(partial(plain_pullback, vectors, radial, edges=edges), zero)[1](direction)[0]


def plain_pullback_dual(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, direction: Direction, edges: Edges
) -> tuple[Tensor, Tensor]:
    """∂(C·J·v)/∂x, shaped like (vectors, radial)."""
    return vjp(partial(plain_pullback, cotangent=cotangent, edges=edges), vectors, radial)[1](direction)


def _for_kernel(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.detach().resolve_neg().contiguous() for tensor in tensors)


def _needs_plain_pytorch(*tensors: Tensor, any_transform: bool = False) -> bool:
    """Whether a transform is at work that kernels cannot follow.

    Those are forward mode and `is_grads_batched` and, with `any_transform`, all of torch.func. Only private
    parts of torch can tell. If a release lacks them, plain PyTorch is slower but always right.
    """
    try:
        functorch = torch._C._functorch
        if forward_ad._current_level >= 0 or any(map(functorch.is_legacy_batchedtensor, tensors)):
            return True
        return any_transform and any(map(functorch.is_functorch_wrapped_tensor, tensors))
    except AttributeError:
        return True


def _merge_samples(tensor: Tensor, sample_axis: int | None, axis: int, samples: int) -> Tensor:
    """Merge vmap's samples into `axis`, so that one launch serves them all as further atoms and pairs."""
    if sample_axis is None:
        tensor = tensor.expand(samples, *tensor.shape)
        sample_axis = 0
    return tensor.movedim(sample_axis, axis).flatten(axis, axis + 1)


def _repeated(edges: Edges[Tensor], copies: int) -> Edges[Tensor]:
    """Independent copies side by side, each with its own atoms and its own rows of the radial parameters."""
    copy = torch.arange(copies, device=edges.first.device)[:, None]
    first = torch.cat([edges.first[:1], (edges.first[1:] + copy * len(edges.pair)).flatten()])
    pair = (edges.pair + copy * len(edges.fade)).flatten().int()
    return edges._replace(first=first, pair=pair, fade=edges.fade.repeat(copies))
