"""The density in plain PyTorch: the definition that the fused kernels are tested against.

A back end is a module with the four functions `density`, `density_dual`, `pullback` and `pullback_dual`.
With x = (vectors, radial), J = ∂B/∂x, a direction v in x and a cotangent C of B, they give
B, J·v, Jᵀ·C and ∂(C·J·v)/∂x. `Edges` has the formula and the shapes.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.func import vjp

from symmforce.ops.edges import CUTOFF_EPS, EXPONENT_FLOOR, Edges
from symmforce.ops.harmonics import harmonics


def smooth_cutoff(distance: Tensor, cutoff: float | Tensor) -> Tensor:
    """fc(r) = exp(1 - 1 / (1 - (r / cutoff)²)), and 0 from the cutoff on.

    Every derivative vanishes at the cutoff, so forces stay smooth as neighbours come and go.
    """
    return floored_exp(1 - 1 / (1 - (distance / cutoff) ** 2).clamp(min=CUTOFF_EPS))


def fade_in(distance: Tensor, fade: Tensor) -> Tensor:
    """A step with two continuous derivatives, from 0 at fade / 2 to 1 at fade. It is 1 where fade is 0."""
    steepness = torch.where(fade > 0, 2 / fade, 0)
    t = (1 + (distance - fade) * steepness).clamp(0, 1)
    return t**3 * (10 + t * (6 * t - 15))


def floored_exp(exponent: Tensor) -> Tensor:
    floor = EXPONENT_FLOOR[exponent.dtype]
    return exponent.clamp(min=floor).exp() * (exponent > floor)


def density(vectors: Tensor, radial: Tensor, edges: Edges) -> Tensor:
    """B: (atoms, (l_max + 1)², K)."""
    if vectors.shape[1] == 1:
        distance = vectors.clamp(-edges.cutoff, edges.cutoff)
    else:
        distance = vectors.square().sum(1, keepdim=True).sqrt()
    pair = edges.pair.long()
    weight, eta, centers = radial.index_select(1, pair)
    envelope = smooth_cutoff(distance, edges.cutoff) * fade_in(distance, edges.fade[pair, None])
    terms = (weight * envelope * floored_exp(-eta * (distance - centers) ** 2))[:, None, :]
    if edges.l_max:
        terms = terms * harmonics(vectors / distance, edges.l_max)[:, :, None]
    center = torch.repeat_interleave(edges.first.diff(), output_size=len(pair))
    return terms.new_zeros(edges.atoms, *terms.shape[1:]).index_add(0, center, terms)


def pullback(vectors: Tensor, radial: Tensor, cotangent: Tensor, edges: Edges) -> tuple[Tensor, Tensor]:
    """Jᵀ·C, shaped like (vectors, radial)."""
    return _transposed(partial(density, edges=edges), vectors, radial)(cotangent)


def density_dual(vectors: Tensor, radial: Tensor, direction: tuple[Tensor, Tensor], edges: Edges) -> Tensor:
    """J·v, shaped like B. The pullback is linear in C, so this is the pullback's own pullback."""
    zero = radial.new_zeros(edges.atoms, (edges.l_max + 1) ** 2, radial.shape[2])
    return _transposed(partial(pullback, vectors, radial, edges=edges), zero)(direction)[0]


def pullback_dual(
    vectors: Tensor, radial: Tensor, cotangent: Tensor, direction: tuple[Tensor, Tensor], edges: Edges
) -> tuple[Tensor, Tensor]:
    """∂(C·J·v)/∂x, shaped like (vectors, radial)."""
    return _transposed(partial(pullback, cotangent=cotangent, edges=edges), vectors, radial)(direction)


def _transposed(function: Callable, *point: Tensor) -> Callable:
    return vjp(function, *point)[1]
