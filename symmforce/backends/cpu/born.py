"""`model.polarization.born_charges` around a pass of the kernels, and its pullback.

That pass pulls `readouts_bar` back to a gradient g on each edge. An atom's `moments` (4, 3) are
-Σ vector ⊗ g over the edges that end at it, and then the derivative that all g give in its position.
"""

import numpy as np

from symmforce.backends.cpu.charges import Sharing, screening_of
from symmforce.backends.cpu.passes import SiteInputs
from symmforce.model.charges import LOG_SOFTNESS, RAW, ChargeHead


class BornCharges:
    def __init__(self, head: ChargeHead, sharing: Sharing) -> None:
        self._sharing = sharing
        self._structures = structures = sharing.structures
        self._screening = screening_of(head, structures)[:, None, None]
        self.readouts_bar = np.zeros_like(sharing.readouts)
        self.readouts_bar[:, RAW], self.readouts_bar[:, LOG_SOFTNESS] = 1, sharing.shift
        self._is_open = structures.by_atom(structures.open_projectors)
        from_center = structures.positions - structures.total(sharing.share[:, None] * structures.positions)
        self._arms = np.einsum("iab,ib->ia", self._is_open, from_center)

    def from_moments(self, moments: np.ndarray) -> np.ndarray:
        """(atoms, 3, 3) e"""
        structures, self._gained = self._structures, moments[:, 3]
        born = self._sharing.charges[:, None, None] * np.eye(3) + moments[:, :3]
        born = self._screening * (born + self._arms[:, :, None] * self._gained[:, None])
        self.screened = born - structures.mean(born)  # the part that is in proportion to the screening
        return self.screened + structures.mean_share(structures.states[:, 0, None, None] * np.eye(3))

    def field_forces(self, born: np.ndarray) -> np.ndarray:
        """(atoms, 3) eV/Å, from the field's part along the periodic directions."""
        assert self._structures.fields is not None
        fields = self._structures.by_atom(self._structures.fields)
        return np.einsum("ia,iab->ib", fields - np.einsum("iab,ib->ia", self._is_open, fields), born)

    def vector_tangents(self, born_bar: np.ndarray, inputs: SiteInputs) -> np.ndarray:
        """(edges, 3) the cotangents of g, along which the dual passes move the vectors."""
        self._bar = bar = self._screening * (born_bar - self._structures.mean(born_bar))
        gained_bar = np.einsum("ia,iab->ib", self._arms, bar)
        tangents = gained_bar[inputs.neighbor] - gained_bar.repeat(np.diff(inputs.first), 0)
        return tangents - np.einsum("ea,eab->eb", inputs.vectors, bar[inputs.neighbor])

    def readouts_bar_tangents(self, tangents: np.ndarray) -> np.ndarray:
        """After `vector_tangents`, given how the readouts move with those."""
        sharing = self._sharing
        charges_bar = np.einsum("iaa->i", self._bar)
        result = sharing.pull_back(charges_bar, tangents[:, LOG_SOFTNESS], np.zeros_like(charges_bar))
        center_bar = -self._structures.total(np.einsum("iab,ib->ia", self._bar, self._gained))
        result[:, LOG_SOFTNESS] += sharing.share * np.einsum("ia,ia->i", self._arms, center_bar)
        return result


def moments_of(gradients: np.ndarray, inputs: SiteInputs) -> np.ndarray:
    """(atoms, 4, 3) from g."""
    atoms = len(inputs)
    center = np.arange(atoms).repeat(np.diff(inputs.first))
    moments = np.empty((atoms, 4, 3))
    for b, g in enumerate(gradients.T):
        for a in range(3):
            moments[:, a, b] = -np.bincount(inputs.neighbor, inputs.vectors[:, a] * g, atoms)
        moments[:, 3, b] = np.bincount(inputs.neighbor, g, atoms) - np.bincount(center, g, atoms)
    return moments
