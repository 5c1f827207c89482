"""Other models that fit the data about as well. Their scatter in a figure is its `model_error`.

Each head of the `Uncertainty` is a draw from the last layer's posterior, and a member adds one to the energy:

    δE_h = length · Σ_i φ_i · probe_h

The length is set so that the members' forces scatter as far as the model's errors do.
"""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.inference.evaluator import Evaluator
from symmforce.model.mlp import SKIP_SCALE

MEMBERS = 6  # that run again whatever is not linear in the energy
RATTLE, PROBE_MOVE, PROBES = (
    0.05,
    0.005,
    4,
)  # Å off any symmetric place, Å of a finite difference, and how many
SPREAD = 1.0  # of the members' forces, over the model's uncertainty


class Committee:
    """For structures like the `examples`, and a model that has an uncertainty."""

    def __init__(self, evaluator: Evaluator, examples: Sequence[Atoms]) -> None:
        self._evaluator, self._length = evaluator, 1.0
        self._probe = evaluator.model.required_uncertainty().probe.double().cpu().numpy()
        rng, stated, scattered = np.random.default_rng(0), 0.0, 0.0
        for example in examples:
            atoms = example.copy()
            atoms.positions += rng.normal(0, RATTLE, atoms.positions.shape)
            stated += float(np.square(np.asarray(evaluator.of(atoms).uncertainty)).sum())
            energies = self.energies(atoms)
            for _ in range(PROBES):  # A random move's work has the forces' square as its variance.
                moved = atoms.copy()
                moved.positions += rng.normal(0, PROBE_MOVE, atoms.positions.shape)
                scattered += np.mean((self.energies(moved) - energies) ** 2) / (PROBES * PROBE_MOVE**2)
        self._length = SPREAD * (stated / scattered) ** 0.5 if scattered else 0.0

    @classmethod
    def of(cls, evaluator: Evaluator, examples: Sequence[Atoms]) -> "Committee | None":
        """None for a model that has no uncertainty."""
        return None if evaluator.model.uncertainty is None else cls(evaluator, examples)

    def energies(self, atoms: Atoms) -> np.ndarray:
        """(HEADS,) eV, each head's δE. To first order, it is also the change of a minimum or a saddle."""
        structure = self._evaluator.prepare(atoms, "the structure")
        sums = np.zeros(self._probe.shape[:2])
        np.add.at(sums, structure.element, self._evaluator.standard_features(structure))
        return self._length * np.einsum("ef,efh->h", sums, self._probe)

    def members(self) -> list[Evaluator]:
        """The first heads, as models of their own."""
        found = []
        for head in range(MEMBERS):
            model = deepcopy(self._evaluator.model)
            mlp, hidden = model.mlp, model.sizes.hidden
            change = torch.from_numpy(self._length * self._probe[..., head]).to(mlp.scale)
            change /= SKIP_SCALE * mlp.scale
            if model.mixing.stack > 1:  # An element's own row counts times its trust.
                mlp.output[1:, hidden:-1] += change / model.mixing.trust.clamp(min=1e-3)
            else:
                mlp.output[:, hidden:-1] += change
            found.append(Evaluator(model, self._evaluator.compute))
        return found


def scatter(changes: ArrayLike) -> np.ndarray:
    """The RMS of the changes that the members make to a figure, which lie along the first axis."""
    return np.sqrt(np.mean(np.square(changes), 0))
