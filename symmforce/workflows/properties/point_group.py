"""The ways in which a molecule maps onto itself or onto another shape, with its free rotors at any angle."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.data.geometry import superposed
from symmforce.workflows.properties.topology import Torsion, kinds_of

SAME_SHAPE = 0.08  # Å, in every distance, or between an atom and the image of another under a symmetry


class PointGroup(NamedTuple):
    rotations: int  # the symmetry number, with the turns of any free rotors
    has_mirror: bool  # or any other operation that makes it its own mirror image

    @classmethod
    def of(cls, atoms: Atoms, rotors: Sequence[Torsion] = ()) -> "PointGroup":
        proper, improper = mappings(atoms, atoms, rotors)
        return cls(proper, improper > 0)


def mappings(first: Atoms, second: Atoms, rotors: Sequence[Torsion]) -> tuple[int, int]:
    """Count the permutations of like atoms that lay one shape on another, and those that do so in a mirror.

    The `rotors` of the first cut it into rigid parts, and each part must fit by itself.
    """
    sides = np.array([each.sides for each in rotors]).reshape(-1, len(first))
    is_rigid = ~(sides[:, :, None] * sides[:, None] < 0).any(0)
    orders = _keeping_distances(first, second, is_rigid)
    turns = np.array([2 * each.turns - 1 for each in rotors]).reshape(sides.shape)
    parts = np.unique(~(turns[:, :, None] * sides[:, None] < 0).any(0), axis=0)

    def fits(hand: int) -> int:
        is_fit = np.ones(len(orders), bool)
        for part in parts:
            target = first.positions[part]
            misfits = superposed(hand * second.positions[orders[:, part]], target) - target
            is_fit &= np.linalg.norm(misfits, axis=2).max(1, initial=0) < SAME_SHAPE
        return int(is_fit.sum())

    return fits(1), fits(-1)


def _keeping_distances(first: Atoms, second: Atoms, is_rigid: np.ndarray) -> np.ndarray:
    """(permutations, atoms) those that keep the distance of each rigid pair. They grow atom by atom."""
    before, after = first.get_all_distances(), second.get_all_distances()
    is_alike = kinds_of(first)[:, None] == kinds_of(second)
    orders, done = np.zeros((1, len(first)), int), np.zeros(0, int)
    for _ in range(len(first)):
        # The atom with the most rigid distances to those so far has the fewest places to go.
        known = is_rigid[:, done].sum(1) + 1 / (1 + is_alike.sum(1))
        known[done] = -1
        atom = known.argmax()
        held = done[is_rigid[atom, done]]
        is_possible = (abs(after[orders[:, held]] - before[atom, held, None]) < 2 * SAME_SHAPE).all(1)
        is_possible[np.arange(len(orders))[:, None], orders[:, done]] = False
        rows, partners = np.nonzero(is_possible & is_alike[atom])
        orders, done = orders[rows], np.append(done, atom)
        orders[:, atom] = partners
    return orders
