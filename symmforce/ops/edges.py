"""What a density needs besides its differentiable inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

# 1 - (r / cutoff)² is held above this, where the cutoff function is already exactly 0.
CUTOFF_EPS = 1e-3
# exp gives exactly 0 below these. Smaller values change no result, and multiply to slow denormals.
EXPONENT_FLOOR = {torch.float32: -30.0, torch.float64: -200.0}


@dataclass(frozen=True)
class Edges:
    """Edges grouped by centre atom, and the fixed part of their radial functions.

    With `vectors` (edges, 3) and `radial` (3, pairs, K) = weight, eta and Fs, the density is

        B[i, lm, k] = Σ_e weight[p, k]·envelope(r)·exp(-eta[p, k]·(r - Fs[p, k])²)·Y_lm(vectors[e] / r)

    over the edges e of atom i, where r = |vectors[e]| and p = pair[e]. With l_max = 0, `vectors` may be
    (edges, 1) instead and holds r itself, of any sign and size.

    The envelope is the smooth cutoff times a step that rises from 0 at fade / 2 to 1 at fade.
    """

    first: Tensor  # (atoms + 1,) int64; atom i owns edges first[i] to first[i + 1]
    pair: Tensor  # (edges,) int32, the row of `radial` and `fade` for each edge
    fade: Tensor  # (pairs,) Å, in the dtype of the vectors; 0 for no fading
    cutoff: float  # Å
    l_max: int

    @property
    def atoms(self) -> int:
        return len(self.first) - 1

    def repeated(self, copies: int) -> "Edges":
        """Independent copies side by side, each with its own atoms and its own rows of `radial`."""
        copy = torch.arange(copies, device=self.first.device)[:, None]
        first = torch.cat([self.first[:1], (self.first[1:] + copy * len(self.pair)).flatten()])
        pair = (self.pair + copy * len(self.fade)).flatten().int()
        return Edges(first, pair, self.fade.repeat(copies), self.cutoff, self.l_max)
