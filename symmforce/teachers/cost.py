"""What a teacher's call costs, as its own calls so far tell."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.teachers.codes.kpoints import points_computed
from symmforce.teachers.query import Query

# DFT's time grows as the cube of the atoms, and the k-points that it needs fall as their inverse.
USUAL_POWER = 2.0


class Cost(NamedTuple):
    """seconds = factor · atoms^power"""

    factor: float
    power: float

    @classmethod
    def of(cls, labels: Sequence[Query]) -> "Cost":
        """Fit the logarithms. The usual power counts as one more call, so calls of one size leave it."""
        timed = [(len(label), label.seconds) for label in labels if 0 < label.seconds < np.inf]
        if not timed:
            return cls(0.0, USUAL_POWER)
        sizes, seconds = np.log(timed).T
        spread = sizes - sizes.mean()
        power = max(0.0, (spread @ seconds + USUAL_POWER) / (spread @ spread + 1))
        return cls(float(np.exp(seconds).sum() / np.exp(power * sizes).sum()), float(power))

    def seconds(self, queries: Iterable[Query], kspacing: float | None = None) -> float:
        """Return the calls' duration. Those on a finer mesh than the labels' `kspacing` take longer."""
        seconds = 0.0
        for query in queries:
            density = 1.0
            if kspacing and query.kspacing and query.pbc.all():
                own = points_computed(query, query.kspacing, query.is_averaged)
                density = own / points_computed(query, kspacing, is_averaged=False)
            seconds += self.factor * len(query) ** self.power * density
        return seconds

    def atoms_per_second(self, structures: Iterable[Atoms]) -> np.ndarray:
        """Return how quickly each structure's atoms are labelled, up to a common factor."""
        return np.array([len(atoms) ** (1 - self.power) for atoms in structures])
