"""What every property needs: relaxations, and a record of which ones the model can vouch for."""

import math
from collections.abc import Sequence

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.compute import Compute
from symmforce.dynamics.relaxation import Minimum, minimize
from symmforce.inference.evaluator import Evaluator
from symmforce.labels import FORCES
from symmforce.options import CellFreedom, RelaxOptions
from symmforce.potential import Potential

TIGHT, LOOSE = 1e-5, 2e-3  # eV/Å, the forces that are left where derivatives follow, and where energies do
MAX_STEPS = 1000
# An atom is outside the data at so many times the largest uncertainty in the model's sample of its training
# structures or, if it keeps none, at so many times its force RMSE.
OVER_SAMPLE, OVER_ERROR = 3.0, 12.0


class Workbench:
    """`uncertainties` holds the largest of each figure's structures in eV/Å, and `notes` what went wrong."""

    def __init__(self, model: Potential, compute: Compute) -> None:
        self.evaluator = Evaluator(model, compute)
        self.uncertainties: dict[str, float] = {}
        self.notes: list[str] = []
        self.limit = _usual_uncertainty(model, self.evaluator)

    def relax(
        self,
        figure: str,
        structures: Sequence[Atoms],
        cell: CellFreedom | None = None,
        pressures: ArrayLike = 0.0,
        fmax: float = TIGHT,
    ) -> list[Minimum]:
        name = figure.replace("_", " ")
        located = [(f"a structure for the {name}", atoms) for atoms in structures]
        minima = minimize(self.evaluator, located, RelaxOptions(fmax, cell, steps=MAX_STEPS), pressures)
        if failures := sum(not minimum.converged for minimum in minima):
            self.notes.append(f"For the {name}, {failures} of {len(minima)} relaxations did not converge.")
        self.record(figure, minima)
        return minima

    def record(self, figure: str, minima: Sequence[Minimum]) -> None:
        self.uncertainties[figure] = max([self.uncertainties.get(figure, 0.0), *map(_uncertainty, minima)])

    def is_outside(self, uncertainty: float) -> bool | None:
        """None for a model that has no uncertainty."""
        return None if self.limit is None else not uncertainty <= self.limit

    def verdict(self, minimum: Minimum) -> dict[str, bool | None]:
        return {"converged": minimum.converged, "outside_data": self.is_outside(_uncertainty(minimum))}


def _usual_uncertainty(model: Potential, evaluator: Evaluator) -> float | None:
    """eV/Å, above which an atom lies outside the data. None for a model that has no uncertainty."""
    if model.uncertainty is None:
        return None
    if sample := model.metadata.get("sample"):
        found = evaluator(evaluator.prepare(Atoms(**stored), "the model's sample") for stored in sample)
        return OVER_SAMPLE * max(
            float(np.max(outputs.uncertainty)) for outputs in found if outputs.uncertainty is not None
        )
    tables = model.metadata.get("errors", {}).values()
    errors = [table["forces"]["rmse"] / FORCES.error_scale for table in tables if "forces" in table]
    return OVER_ERROR * max(errors) if errors else None


def _uncertainty(minimum: Minimum) -> float:
    found = minimum.outputs.uncertainty
    return 0.0 if found is None else float(np.nan_to_num(found, nan=math.inf).max())
