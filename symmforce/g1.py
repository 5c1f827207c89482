"""The G1 symmetry function as a layer for any PyTorch model."""

import math

import torch
from torch import Tensor, nn

from symmforce.backends.select import get_backend
from symmforce.errors import InputError
from symmforce.model.density import Edges


class G1Layer(nn.Module):
    """G1_k = 0.1 · charge · Σ_j fc(r_j) · exp(-eta_k · (r_j - Fs_k)²), where
    fc(r) = exp(1 - 1 / (1 - (r / cutoff)²)).

    Maps distances (..., neighbors) to (..., n_features). Any distance at or past the cutoff is padding.
    The widths `eta` and the centres `Fs` are trained. Derivatives of every order are right; the first two
    run on the fused kernels of `backend`, by default those of the input's device.
    """

    def __init__(
        self, n_features: int, cutoff: float, charge: float, seed: int | None = None, backend: str = "auto"
    ) -> None:
        super().__init__()
        if n_features < 1 or not 0 < cutoff < math.inf:
            raise InputError(f"G1Layer needs a feature and a positive cutoff, not {n_features} and {cutoff}")
        self.n_features = n_features
        self.cutoff = float(cutoff)
        self.charge = float(charge)
        self.backend = backend
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        centers = torch.linspace(0.1, cutoff, n_features) + 0.01 * torch.rand(n_features, generator=generator)
        spacing = centers.diff().mean() if n_features > 1 else cutoff
        self.eta = nn.Parameter((0.8 + 0.4 * torch.rand(n_features, generator=generator)) / spacing**2)
        self.Fs = nn.Parameter(centers)

    def forward(self, distances: Tensor) -> Tensor:
        dtype = torch.promote_types(distances.dtype, self.eta.dtype)
        device = distances.device
        *batch, neighbors = distances.shape
        edges = Edges(
            first=torch.arange(math.prod(batch) + 1, device=device) * neighbors,
            pair=torch.zeros(distances.numel(), dtype=torch.int32, device=device),
            fade=torch.zeros(1, dtype=dtype, device=device),
            cutoff=self.cutoff,
            l_max=0,
        )
        radial = torch.stack([torch.ones_like(self.eta), self.eta, self.Fs])[:, None].to(dtype)
        sums = get_backend(self.backend, device).density(distances.reshape(-1, 1).to(dtype), radial, edges)
        return 0.1 * self.charge * sums.reshape(*batch, self.n_features)

    def extra_repr(self) -> str:
        return f"n_features={self.n_features}, cutoff={self.cutoff}, charge={self.charge}"
