"""What a stage of the model is."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from symmforce.data.batch import Batch


@dataclass(frozen=True)
class Sites:
    """What the stages so far have computed for each atom."""

    energies: Tensor  # (atoms,) eV, without the offsets of the elements
    features: Tensor  # (atoms, features) standardised invariants; there are none before the local stage

    def plus(self, energies: Tensor) -> "Sites":
        return replace(self, energies=self.energies + energies)


# A stage reads the batch and the work of the earlier stages, and adds its own energies.
Stage = Callable[[Batch, Sites], Sites]
