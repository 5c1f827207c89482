"""`Sharing.born_charges` around a pass of the kernels, and its pullback.

That pass pulls `readouts_bar` back to a gradient g on each edge. An atom's `moments` (4, 3) are
-Σ vector ⊗ g over the edges that end at it, and then the derivative that all g give in its position.
"""

import numpy as np

from symmforce.backends.cpu.charges import pull_back, screening_of
from symmforce.backends.cpu.coulomb import Structures
from symmforce.backends.cpu.passes import SiteInputs
from symmforce.model.charges import ChargeHead
from symmforce.model.sharing import LOG_SOFTNESS, RAW, Sharing


class BornCharges:
    def __init__(self, head: ChargeHead, structures: Structures, readouts: np.ndarray) -> None:
        self._structures = structures
        self._sharing = sharing = Sharing(structures, readouts.astype(float))
        self._screening = screening_of(head, structures)
        self._arms = sharing.arms(structures.open_projectors)
        self.readouts_bar = np.zeros_like(sharing.readouts)
        self.readouts_bar[:, RAW], self.readouts_bar[:, LOG_SOFTNESS] = 1, sharing.shift

    def from_moments(self, moments: np.ndarray) -> np.ndarray:
        """(atoms, 3, 3) the Born charges in e."""
        self._gained = moments[:, 3]
        return self._sharing.born_charges(moments[:, :3], self._gained, self._arms, self._screening)

    def field_forces(self, born: np.ndarray) -> np.ndarray:
        """(atoms, 3) eV/Å, from the field's part along the periodic directions."""
        fields, is_open = self._structures.fields, self._structures.open_projectors
        assert fields is not None
        periodic = fields - np.einsum("fab,fb->fa", is_open, fields)
        return np.einsum("ia,iab->ib", self._structures.by_atom(periodic), born)

    def vector_tangents(self, born_bar: np.ndarray, inputs: SiteInputs) -> np.ndarray:
        """(edges, 3) the cotangents of g, along which the dual passes move the vectors."""
        self._bar = bar = self._screening[:, None, None] * (born_bar - self._structures.mean(born_bar))
        gained_bar = np.einsum("ia,iab->ib", self._arms, bar)
        tangents = gained_bar[inputs.neighbor] - gained_bar.repeat(np.diff(inputs.first), 0)
        return tangents - np.einsum("ea,eab->eb", inputs.vectors, bar[inputs.neighbor])

    def readouts_bar_tangents(self, tangents: np.ndarray) -> np.ndarray:
        """After `vector_tangents`, given how the readouts move with those."""
        sharing = self._sharing
        charges_bar = np.einsum("iaa->i", self._bar)
        result = pull_back(sharing, charges_bar, tangents[:, LOG_SOFTNESS], np.zeros_like(charges_bar))
        center_bar = -sharing.total(np.einsum("iab,ib->ia", self._bar, self._gained))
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
