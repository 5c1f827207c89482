"""What every property needs: relaxations, and a record of which ones the model can vouch for."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.dynamics.relaxation import Minimum, minimize
from symmforce.inference.committee import Committee, left_open
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty, limit_of_data
from symmforce.options.declaring import CellFreedom
from symmforce.options.relaxation import RelaxOptions
from symmforce.potential import Potential
from symmforce.runs.journal import Journal
from symmforce.teachers.query import digest_of
from symmforce.workflows.structures import moved_to

TIGHT = 1e-5  # A relaxation leaves forces of these eV/Å where derivatives follow.
LOOSE = 2e-3  # It leaves these where only energies follow.
MAX_STEPS = 1000


class Workbench:
    """`uncertainties` holds the largest of each figure's structures in eV/Å, and `notes` what went wrong."""

    def __init__(self, evaluator: Evaluator, journal: Journal | None = None) -> None:
        self.evaluator = evaluator
        self.committee = Committee(evaluator)
        self._journal = journal
        self.uncertainties: dict[str, float] = {}
        self.notes: list[str] = []
        self.limit = limit_of_data(cast(Potential, evaluator.model))

    def relax(
        self,
        figure: str,
        structures: Sequence[Atoms],
        cell: CellFreedom | None = None,
        pressures: ArrayLike = 0.0,
        fmax: float = TIGHT,
    ) -> list[Minimum]:
        name = figure.replace("_", " ")
        part = f"{name} from {' '.join(map(digest_of, structures))} at {np.ravel(pressures).tolist()}"
        if self._journal and (ends := self._journal.finished(part)):
            structures = [moved_to(atoms, *end) for atoms, end in zip(structures, ends, strict=True)]
        located = [(f"a structure for the {name}", atoms) for atoms in structures]
        minima = minimize(self.evaluator, located, RelaxOptions(fmax, cell, steps=MAX_STEPS), pressures)
        if self._journal and self._journal.path:
            self._journal.keep(part, [(each.atoms.positions, each.atoms.cell.array) for each in minima])
        if failures := sum(not minimum.converged for minimum in minima):
            self.notes.append(f"For the {name}, {failures} of {len(minima)} relaxations did not converge.")
        self.record(figure, minima)
        return minima

    def record(self, figure: str, minima: Sequence[Minimum]) -> None:
        found = (largest_uncertainty(minimum.outputs) for minimum in minima)
        self.uncertainties[figure] = max([self.uncertainties.get(figure, 0.0), *found])

    def unless_open(
        self, name: str, value: float, error: float | None, structures: Sequence[Atoms]
    ) -> float | None:
        """Return a figure's value, or None with a note if the model cannot tell it."""
        if error is None or not self.committee.leaves_open(value, error, structures):
            return value
        self.notes.append(f"There is no {name}, since {left_open('properties')}.")
        return None

    def is_outside(self, uncertainty: float) -> bool | None:
        """Return None for a model that has no uncertainty."""
        return None if self.limit is None else not uncertainty <= self.limit

    def verdict(self, minimum: Minimum) -> tuple[bool, bool | None]:
        """Say whether it has converged, and whether it lies outside the data."""
        return minimum.converged, self.is_outside(largest_uncertainty(minimum.outputs))
