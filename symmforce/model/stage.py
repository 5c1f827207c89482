"""What a stage of the model is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.model.sharing import Sharing


@dataclass(frozen=True)
class Sites:
    """What the stages so far have computed for each atom."""

    energies: Tensor  # (atoms,) eV, without the offsets of the elements
    features: Tensor  # (atoms, features) standardised invariants; there are none before the local stage
    # What the latest network has found, which a round of messages sends on.
    density: Tensor | None = None  # (atoms, lm, K)
    hidden: Tensor | None = None  # (atoms, hidden) the last hidden layer
    sharing: Sharing | None = None  # the charges, in float64
    screening: Tensor | None = None  # (atoms,) √ε∞ in a crystal, and 1 elsewhere

    def plus(self, energies: Tensor) -> "Sites":
        return replace(self, energies=self.energies + energies)


# A stage reads the batch and the work of the earlier stages, and adds its own energies.
Stage = Callable[[Batch, Sites], Sites]


def run(stages: Iterable[Stage], batch: Batch) -> Sites:
    zeros = batch.vectors.new_zeros(len(batch.element))
    sites = Sites(energies=zeros, features=zeros.new_zeros(len(zeros), 0))
    for stage in stages:
        sites = stage(batch, sites)
    return sites
