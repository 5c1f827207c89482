"""What the workflows share that correct a free energy with a few of the teacher's energies."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from ase import Atoms

from symmforce.errors import SimulationError
from symmforce.inference.evaluator import Evaluator

Energies = Callable[[Sequence[Atoms]], list[float]]  # It gives NaN where a call has failed.


def energy_gaps(teacher: Energies, evaluator: Evaluator, frames: Sequence[Atoms]) -> np.ndarray:
    """Return the eV by which the teacher lies above the model in each frame."""
    return np.subtract(teacher(frames), [evaluator.of(atoms).energy for atoms in frames])


def known_gaps(groups: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Return each group without its failed calls. It must keep two, which give its mean an error."""
    known = [gaps[np.isfinite(gaps)] for gaps in groups]
    if min(map(len, known)) < 2:
        raise SimulationError("too few of the teacher's calls have worked. Mend it, and go on with --resume.")
    return known
