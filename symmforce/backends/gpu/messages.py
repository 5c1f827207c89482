"""`model.messages.message_density` on its kernels, for force calls. The weights get no gradient."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from symmforce.model.density import Edges
from symmforce.model.envelopes import EXPONENT_FLOOR
from symmforce.triton_kernels.launchers import FUSION, choose_tile, constants_of, register_limit
from symmforce.triton_kernels.messages import messages_kernel, messages_pullback_kernel


class _Inputs(NamedTuple):
    vectors: Tensor
    radial: Tensor
    u: Tensor
    v: Tensor
    neighbor: Tensor
    first: Tensor
    pair: Tensor
    fade: Tensor
    cutoff: Tensor
    factors: Tensor


@dataclass(frozen=True)
class _Sizes:
    radial: int
    lm: int
    degree: int  # of the harmonics' factors, which is at least 1
    sent: int
    floor: float


def fused_message_density(
    vectors: Tensor, radial: Tensor, u: Tensor, v: Tensor, neighbor: Tensor, edges: Edges
) -> Tensor:
    return _MessageDensity.apply(vectors, u, v, radial.detach(), neighbor, edges)


class _MessageDensity(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, vectors: Tensor, u: Tensor, v: Tensor, radial: Tensor, neighbor: Tensor, edges: Edges
    ) -> Tensor:
        degree = max(edges.l_max, 1)
        tensors = vectors, radial, u, v if v.numel() else u, neighbor, edges.first, edges.pair, edges.fade
        inputs = _Inputs._make(
            [*(each.contiguous() for each in tensors), *constants_of(edges.cutoff, degree, u.dtype, u.device)]
        )
        sizes = _Sizes(radial.shape[2], (edges.l_max + 1) ** 2, degree, u.shape[1], EXPONENT_FLOOR[u.dtype])
        tile = choose_tile(radial, max(1, edges.atoms), degree)
        ctx.grid = tile.grid(radial, edges.atoms, degree)
        ctx.arguments = (inputs, edges.atoms, radial.shape[1], sizes, tile)
        ctx.options, ctx.v_shape = {"num_warps": 8, **register_limit(), **FUSION}, v.shape
        density = u.new_zeros(edges.atoms, sizes.lm, sizes.radial)
        if len(vectors):
            with torch.cuda.device_of(u):
                messages_kernel[ctx.grid](density, *ctx.arguments, **ctx.options)
        return density

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple:
        inputs = ctx.arguments[0]
        vectors_bar = torch.zeros_like(inputs.vectors, dtype=torch.float64)
        u_bar = torch.zeros_like(inputs.u)
        v_bar = inputs.u.new_zeros(ctx.v_shape)
        if len(vectors_bar):
            bars = vectors_bar, u_bar, v_bar if v_bar.numel() else u_bar
            with torch.cuda.device_of(u_bar):
                messages_pullback_kernel[ctx.grid](
                    *bars, cotangent.contiguous(), *ctx.arguments, **ctx.options
                )
        return vectors_bar.to(u_bar), u_bar, v_bar, None, None, None
