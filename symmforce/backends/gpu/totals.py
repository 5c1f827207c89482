"""What the kernels add up in a force call."""

from typing import Generic, NamedTuple

import numpy as np

from symmforce.model.density import Array
from symmforce.model.outputs import Outputs
from symmforce.model.uncertainty import UncertaintyFormula


class Totals(NamedTuple, Generic[Array]):
    """`Outputs` as kernels write them, in float64 and before the last step to the uncertainty."""

    energies: Array  # (atoms,)
    forces: Array  # (atoms, 3)
    strain_gradients: Array  # (atoms, 6), or (1, 6) for their sum
    novelty_sums: Array  # (atoms, 4) as `model.uncertainty.novelty_sums`


def to_outputs(
    totals: Totals[np.ndarray], formula: UncertaintyFormula | None, element: np.ndarray
) -> Outputs[np.ndarray]:
    uncertainty = formula(totals.novelty_sums, element) if formula else None
    return Outputs(totals.energies, totals.forces, totals.strain_gradients, uncertainty)
