"""The density as a differentiable operation, on any back end.

    Density.backward  = Pullback                          first derivatives
    Pullback.backward = density_dual and pullback_dual    second derivatives

Whatever the fused kernels cannot serve goes through the reference, so no derivative is ever wrong:
third and higher orders, and forward mode.
"""

from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from symmforce.ops import reference
from symmforce.ops.backends import launchers
from symmforce.ops.edges import Edges


def density(vectors: Tensor, radial: Tensor, edges: Edges, backend: str = "auto") -> Tensor:
    """B[atom, lm, k]; `Edges` has the formula and the shapes."""
    kernels = launchers(backend, vectors.device)
    if vectors.dtype not in (torch.float32, torch.float64):
        single = replace(edges, fade=edges.fade.float())
        return density(vectors.float(), radial.float(), single, backend).to(vectors.dtype)
    if kernels is reference or forward_ad._current_level >= 0:
        return reference.density(vectors, radial, edges)
    return Density.apply(vectors, radial, kernels, *_fields(edges))


class Density(torch.autograd.Function):
    """`Edges` travels field by field, so that torch.func can unwrap its tensors."""

    @staticmethod
    def forward(vectors: Tensor, radial: Tensor, kernels: ModuleType, *edges: Any) -> Tensor:
        return kernels.density(*_plain(vectors, radial), Edges(*edges))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.kernels, ctx.edges = inputs[2], Edges(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple:
        if _needs_reference(cotangent):
            gradients = reference.pullback(*ctx.saved_tensors, cotangent, ctx.edges)  # type: ignore[call-arg]
        else:
            gradients = Pullback.apply(*ctx.saved_tensors, cotangent, ctx.kernels, *_fields(ctx.edges))
        return *gradients, *_NO_GRADIENTS

    @staticmethod
    def vmap(info: Any, dims: tuple, vectors: Tensor, radial: Tensor, kernels: Any, *edges: Any) -> tuple:
        inputs = _fold(vectors, dims[0], 0, info), _fold(radial, dims[1], 1, info)
        out = Density.apply(*inputs, kernels, *_fields(Edges(*edges).repeated(info.batch_size)))
        return out.unflatten(0, (info.batch_size, -1)), 0


class Pullback(torch.autograd.Function):
    @staticmethod
    def forward(
        vectors: Tensor, radial: Tensor, cotangent: Tensor, kernels: ModuleType, *edges: Any
    ) -> tuple:
        return kernels.pullback(*_plain(vectors, radial, cotangent), Edges(*edges))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.kernels, ctx.edges = inputs[3], Edges(*inputs[4:])

    @staticmethod
    def backward(ctx: Any, *direction: Tensor) -> tuple:
        kernels, (vectors, radial, cotangent) = ctx.kernels, ctx.saved_tensors
        if torch.is_grad_enabled() or _needs_reference(vectors, radial, cotangent, *direction, wrapped=True):
            kernels = reference
            # A view sheds the wrapper of a torch.func transform that has ended, as in jacrev(jacrev(f)).
            vectors, radial, cotangent = (tensor.view_as(tensor) for tensor in (vectors, radial, cotangent))
        else:
            vectors, radial, cotangent = _plain(vectors, radial, cotangent)
            direction = _plain(*direction)
        gradients = kernels.pullback_dual(vectors, radial, cotangent, direction, ctx.edges)
        tangent = (
            kernels.density_dual(vectors, radial, direction, ctx.edges) if ctx.needs_input_grad[2] else None
        )
        return *gradients, tangent, *_NO_GRADIENTS

    @staticmethod
    def vmap(
        info: Any, dims: tuple, vectors: Tensor, radial: Tensor, cotangent: Tensor, kernels: Any, *edges: Any
    ) -> tuple:
        inputs = (
            _fold(vectors, dims[0], 0, info),
            _fold(radial, dims[1], 1, info),
            _fold(cotangent, dims[2], 0, info),
        )
        gradients = Pullback.apply(*inputs, kernels, *_fields(Edges(*edges).repeated(info.batch_size)))
        samples = info.batch_size, -1
        return (gradients[0].unflatten(0, samples), gradients[1].unflatten(1, samples)), (0, 1)


_NO_GRADIENTS = (None,) * (1 + len(Edges.__dataclass_fields__))


def _fields(edges: Edges) -> tuple:
    return tuple(vars(edges).values())


def _plain(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.detach().resolve_neg().contiguous() for tensor in tensors)


def _needs_reference(*tensors: Tensor, wrapped: bool = False) -> bool:
    """Whether a transform that kernels cannot follow is at work: `is_grads_batched`, forward mode or,
    with `wrapped`, any of torch.func."""
    functorch = torch._C._functorch
    return forward_ad._current_level >= 0 or any(
        functorch.is_legacy_batchedtensor(tensor)
        or (wrapped and functorch.is_functorch_wrapped_tensor(tensor))
        for tensor in tensors
    )


def _fold(tensor: Tensor, sample_axis: int | None, axis: int, info: Any) -> Tensor:
    """Merge vmap's samples into `axis`, so that one launch serves them all as further atoms and pairs."""
    if sample_axis is None:
        tensor, sample_axis = tensor.expand(info.batch_size, *tensor.shape), 0
    return tensor.movedim(sample_axis, axis).flatten(axis, axis + 1)
