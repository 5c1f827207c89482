"""The stage of pair repulsion, which takes over below the data's distances."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from symmforce.data.batch import Batch
from symmforce.data.zbl import zbl_terms
from symmforce.model.envelopes import smooth_cutoff
from symmforce.model.stage import Sites


class Repulsion(nn.Module):
    """V(r) = Z1·Z2·e² / r · φ(r / a) · fc((r / reach)²) + wall · max(0, onset - setback - r)³

    The learned energy lets go of a neighbour between `fade` and half of it. That can cost less energy than
    ZBL gains, so the wall makes up the difference. All five are (pairs,), and 0 without `zbl`.
    """

    reach: Tensor  # Å, at most `onset`
    onset: Tensor  # Å, the shortest distance in the data
    wall: Tensor  # eV/Å³
    setback: Tensor  # Å, by which the wall begins inside the onset
    fade: Tensor  # Å

    def __init__(self, numbers: Sequence[int]) -> None:
        super().__init__()
        for name in ("reach", "onset", "wall", "setback", "fade"):
            self.register_buffer(name, torch.zeros(len(numbers) ** 2))
        z = np.array(numbers, float)
        self._terms = torch.from_numpy(zbl_terms(z.repeat(len(z)), np.tile(z, len(z))))

    def terms(self) -> Tensor:
        """(2, pairs, 4): amplitudes in eV·Å and decays in 1/Å."""
        return self._terms.to(self.reach)

    def forward(self, batch: Batch, sites: Sites) -> Sites:
        """Each atom gets half of the energy of each pair that it is in."""
        return sites.plus(batch.sum_by_center(0.5 * self.pair_energy(batch.distances, batch.pair.long())))

    def pair_energy(self, distance: Tensor, pair: Tensor) -> Tensor:
        """V of each edge, in eV."""
        amplitudes, decays = self.terms()[:, pair]
        screened = (amplitudes * torch.exp(-(decays * distance[:, None]).clamp(max=80))).sum(1) / distance
        inside = (self.onset[pair] - self.setback[pair] - distance).clamp(min=0)
        switch = smooth_cutoff(distance**2, self.reach[pair].clamp(min=1e-3) ** 2)
        return screened * switch + self.wall[pair] * inside**3
