"""The stage that gives isolated atoms their known energies."""

from dataclasses import dataclass

from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.model.envelopes import envelope, smooth_cutoff
from symmforce.model.stage import Sites


@dataclass(frozen=True)
class LoneAtomStage:
    """E_i = energy · fc(coordination_i / range), which dies away as the atom gains neighbours.

    With this term the network need not span the whole binding energy.
    """

    energy: Tensor  # (elements,) eV, what the other stages miss of the isolated atom's energy
    range: Tensor  # (elements,) the coordination at which the term is gone; 0 for an element without it
    cutoff: float
    fade: Tensor  # (pairs,) Å

    def __call__(self, batch: Batch, sites: Sites) -> Sites:
        limit = self.range[batch.element].clamp(min=1e-6)
        alone = smooth_cutoff(coordination(batch, self.cutoff, self.fade), limit)
        return sites.plus(self.energy[batch.element] * alone)


def coordination(batch: Batch, cutoff: float, fade: Tensor) -> Tensor:
    """(atoms,) the sum of the envelopes of each atom's edges."""
    return batch.sum_by_center(envelope(batch.distances, cutoff, fade[batch.pair]))
