"""The search for the ways to pair the atoms of two structures that change the fewest bonds.

It is a beam search. The atoms of the first structure are given their partners one at a time, from the
skeleton outwards, and after each only the best pairings so far are kept.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.bonds import Bonds, hand_of

WIDEST_BEAM = 3000
WORK = 1e6  # The beam is narrowed so that its width times the square of the atoms stays below this.
INVERSION = 2  # Turning a tetrahedral atom inside out counts as this many changed bonds.
TIE_BREAK = 1e-3  # A misfit of 1 in the shape counts as this many changed bonds.

# From the pairings so far (beam, atoms), the atoms that they cover and the next atom, to the misfit of each
# partner for it (beam, partners).
Misfit = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class Graph(NamedTuple):
    """Some atoms of a structure, with the bonds among them."""

    kinds: np.ndarray  # (atoms,)
    is_bonded: np.ndarray  # (atoms, atoms)
    directions: np.ndarray  # (atoms, atoms, 3) the unit vector of each bond

    @classmethod
    def of(cls, atoms: Atoms, kinds: np.ndarray) -> "Graph":
        center, neighbor, vectors = Bonds.of(atoms)
        directions = np.zeros((len(atoms), len(atoms), 3))
        directions[center, neighbor] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return cls(kinds, np.linalg.norm(directions, axis=2) > 0, directions)

    def tetrahedra(self) -> np.ndarray:
        """(count, 5) each atom that has four bonds, and its neighbours."""
        centers = np.flatnonzero(self.is_bonded.sum(1) == 4)
        return np.column_stack([centers, np.nonzero(self.is_bonded[centers])[1].reshape(-1, 4)])

    def handedness(self, tetrahedra: np.ndarray) -> np.ndarray:
        """Return ±1 for each of the tetrahedra (..., 5), or 0 if it is flat or lacks a bond here."""
        arms = self.directions[tetrahedra[..., :1], tetrahedra[..., 1:]]
        return hand_of(arms) * arms.any(-1).all(-1)

    def neighbor_counts(self, kinds: int) -> np.ndarray:
        """(atoms, kinds) the neighbours of each kind."""
        return self.is_bonded @ np.eye(kinds)[self.kinds]


def inversions(first: Graph, last: Graph, orders: np.ndarray, tetrahedra: np.ndarray) -> np.ndarray:
    """Count, for each pairing (..., atoms), those of the first's tetrahedra that it turns inside out."""
    return np.sum(first.handedness(tetrahedra) * last.handedness(orders[..., tetrahedra]) < 0, -1)


def best_pairings(first: Graph, last: Graph, is_allowed: np.ndarray, misfit: Misfit) -> np.ndarray:
    """(pairings, atoms) the partner in `last` of each atom of `first`, with the best pairing first.

    `is_allowed` (atoms, atoms) says which partners each may have.
    """
    count, kinds = len(first.kinds), first.kinds.max() + 1
    width = int(np.clip(WORK / count**2, 20, WIDEST_BEAM))
    # Atoms whose neighbours are of other kinds will cost bonds later, and each bond shows at up to two atoms.
    unlike = abs(first.neighbor_counts(kinds)[:, None] - last.neighbor_counts(kinds)).sum(2) / 2
    tetrahedra, sequence = first.tetrahedra(), _skeleton_first(first)
    completed_by = np.argsort(sequence)[tetrahedra].max(1, initial=0)
    orders, is_taken, costs = np.zeros((1, count), int), np.zeros((1, count), bool), np.zeros(1)
    bonds_of_last = last.is_bonded.astype(np.float32)
    for step, atom in enumerate(sequence):
        done = sequence[:step]
        neighbors = done[first.is_bonded[atom, done]]
        kept = bonds_of_last[orders[:, neighbors]].sum(1)
        changed = len(neighbors) + is_taken @ bonds_of_last - 2 * kept
        totals = costs[:, None] + changed + unlike[atom] + TIE_BREAK * misfit(orders, done, atom)
        rows, partners = np.nonzero(is_allowed[atom] & ~is_taken)
        orders, is_taken, costs = orders[rows], is_taken[rows], totals[rows, partners]
        orders[:, atom] = partners
        is_taken[np.arange(len(rows)), partners] = True
        costs += INVERSION * inversions(first, last, orders, tetrahedra[completed_by == step])
        best = np.argsort(costs, kind="stable")[:width]
        orders, is_taken, costs = orders[best], is_taken[best], costs[best]
    return orders


def _skeleton_first(graph: Graph) -> np.ndarray:
    """Return the atoms so that each has bonds to earlier ones if it can, with the hydrogens at the end."""
    degrees = graph.is_bonded.sum(1)
    rarity = 1 / np.bincount(graph.kinds)[graph.kinds]
    is_leaf = (degrees == 1) & (rarity < 0.5)
    links, sequence = np.zeros(len(degrees)), []
    for _ in degrees:
        atom = int(np.argmax(links + rarity / 2 - len(degrees) * is_leaf))
        sequence.append(atom)
        links += graph.is_bonded[atom]
        links[atom] = -np.inf
    return np.array(sequence)
