"""The density of an atom's neighbours, expanded in radial functions and spherical harmonics."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from symmforce.model.envelopes import envelope, floored_exp
from symmforce.model.harmonics import harmonics

Array = TypeVar("Array", Tensor, np.ndarray)


class Edges(NamedTuple, Generic[Array]):
    """What a density needs besides its differentiable inputs. Every back end's kernels take this."""

    first: Array  # (atoms + 1,) int64. Atom i owns the edges from first[i] up to first[i + 1].
    pair: Array  # (edges,) int32, each edge's row of the radial parameters and of `fade`
    fade: Array  # (pairs,) Å, in the dtype of the vectors; 0 for no fading
    cutoff: float  # Å
    l_max: int

    @property
    def atoms(self) -> int:
        return len(self.first) - 1


# `plain_density`, or a back end's fused form of it.
Density = Callable[[Tensor, Tensor, Edges[Tensor]], Tensor]


def plain_density(vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
    """B[i, lm, k] = Σ_e weight[p, k] · envelope(r) · exp(-eta[p, k] · (r - Fs[p, k])²) · Y_lm(vectors[e] / r)

    The sum runs over the edges e of atom i, with r = |vectors[e]| and p = pair[e]. `vectors` is (edges, 3),
    and `radial` (3, pairs, K) holds weight, eta and Fs. With l_max = 0, `vectors` may be (edges, 1) instead
    and hold r itself, of any sign and size.
    """
    functions, angles = edge_factors(vectors, radial, edges)
    terms = functions[:, None, :] * angles[:, :, None] if edges.l_max else functions[:, None, :]
    center = torch.repeat_interleave(edges.first.diff(), output_size=len(edges.pair))
    return terms.new_zeros(edges.atoms, *terms.shape[1:]).index_add(0, center, terms)


def edge_factors(vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> tuple[Tensor, Tensor]:
    """The radial functions (edges, K) and the harmonics (edges, lm) of `plain_density`."""
    if vectors.shape[1] == 1:
        distance = vectors.clamp(-edges.cutoff, edges.cutoff)
    else:
        distance = vectors.square().sum(1, keepdim=True).sqrt()
    pair = edges.pair.long()
    weight, eta, centers = radial.index_select(1, pair)
    gaussians = floored_exp(-eta * (distance - centers) ** 2)
    functions = weight * envelope(distance, edges.cutoff, edges.fade[pair, None]) * gaussians
    return functions, harmonics(vectors / distance, edges.l_max) if edges.l_max else torch.ones_like(distance)
