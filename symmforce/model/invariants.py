"""From the density to features that no rotation or reflection changes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from symmforce.model.architecture import Architecture
from symmforce.model.harmonics import degrees, harmonics, sphere_grid


class Invariants(nn.Module):
    """With weights for each centre element and degree l, and X_0 = A:

    A = B·W                               radial functions -> channels
    X_n = (X_{n-1}·W1) ⊗ (A·W2)           the product of two functions on the sphere, up to l_product

    features = B[l = 0]                   G1, 2-body
               Σ_m A_c·A_{c+s}            3-body, for each shift s; 0 where c + s is no channel
               Σ_m X_n·(A·W3), Σ_m X_n²   4- and 5-body for n = 1, and higher for each further product
    """

    def __init__(self, sizes: Architecture) -> None:
        super().__init__()
        self.sizes = sizes
        rank = sizes.element_rank
        channels = sizes.channels if sizes.l_max else 0
        self.embed = nn.Parameter(torch.zeros(rank, sizes.l_max + 1, sizes.radial, channels))
        self.mix = nn.Parameter(
            torch.zeros(rank, 3 * sizes.products, sizes.l_product + 1, channels, channels)
        )
        # Constants stay out of the state and in float64, so that a change of dtype cannot round them.
        with torch.device("cpu"):
            points, weights = sphere_grid(3 * sizes.l_product)
            self._to_grid = harmonics(points, sizes.l_product)
            self._from_grid = self._to_grid.T * weights
            self._degree = torch.from_numpy(degrees(sizes.l_max))

    def forward(self, density: Tensor, coefficients: Tensor) -> Tensor:
        """(atoms, lm, K), and each atom's `ElementMixing.low_rank` -> (atoms, features)."""
        if not self.sizes.l_max:
            return density[:, 0]
        degree = self._degree.to(density.device)
        to_grid = self._to_grid.to(density)
        from_grid = self._from_grid.to(density)
        by_degree = one_hot(degree, self.sizes.l_max + 1).T.to(density)

        def linear(x: Tensor, weights: Tensor) -> Tensor:
            """x·W for each degree, with each atom's own mixture of the stack of weights."""
            mixed = (coefficients[:, None, :, None] * x[:, :, None]).flatten(2)
            by_harmonic = weights.transpose(0, 1).flatten(1, 2)[degree[: x.shape[1]]]
            return torch.einsum("nmk,mkc->nmc", mixed, by_harmonic)

        def sum_over_m(x: Tensor, l_max: int) -> Tensor:
            return (by_degree[: l_max + 1, : x.shape[1]] @ x).flatten(1)

        a = linear(density, self.embed)
        features = [density[:, 0]]
        for shift in range(self.sizes.shifts):
            features.append(sum_over_m(a * pad(a[..., shift:], (0, shift)), self.sizes.l_max))
        a = a[:, : to_grid.shape[1]]
        x = a
        for product in range(self.sizes.products):
            first, second, third = self.mix[:, 3 * product : 3 * product + 3].unbind(1)
            # Two functions on the sphere are multiplied point by point on a grid.
            x = from_grid @ ((to_grid @ linear(x, first)) * (to_grid @ linear(a, second)))
            features += [sum_over_m(x * y, self.sizes.l_product) for y in (linear(a, third), x)]
        return torch.cat(features, 1)
