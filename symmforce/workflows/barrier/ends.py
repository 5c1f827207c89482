"""The structures that a user gives for a path: read, checked, and brought into one cell and one order."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from ase import Atoms

from symmforce.data.electrons import state_of
from symmforce.data.geometry import filled_directions, unboxed
from symmforce.dynamics.start import free_directions, is_free_molecule
from symmforce.errors import InputError
from symmforce.workflows.barrier.lattice import in_cell_of
from symmforce.workflows.barrier.matching import SAME_PLACE, Matching, placed_near, plausible_matchings
from symmforce.workflows.structures import moved_to


class Ends:
    """`images` are the two ends and any between, in the order of the first, with the likeliest matching."""

    def __init__(self, given: Sequence[Atoms]) -> None:
        if len(given) < 2:
            raise InputError("a path needs its two ends, or all of its images")
        first = unboxed(given[0]) if free_directions(given[0]).all() else given[0].copy()
        self.images, self._masses = [first], first.get_masses()
        for atoms in given[1:]:
            before, self._last = self.images[-1], _beside(self.images[-1], atoms)
            if len(given) > 2 and np.array_equal(before.numbers, atoms.numbers):
                self._matching = Matching.of(before, self._last, np.arange(len(atoms)))
            else:
                self._matching = plausible_matchings(before, self._last)[0]
            self.images.append(self._matching.last)
        is_fixed = ~free_directions(first)
        for atoms in self.images[1:]:
            if abs(atoms.positions - first.positions)[is_fixed].max(initial=0) > SAME_PLACE:
                raise InputError("an atom that is fixed at the path's first end lies elsewhere at its last")
            atoms.positions[is_fixed] = first.positions[is_fixed]
        if length_of(self.images) < SAME_PLACE:
            advice = "list the atoms of both in one order, which says where each goes"
            raise InputError(f"the two ends of the path are the same; if their atoms trade places, {advice}")

    def set_masses(self, masses: np.ndarray) -> None:
        """Give the atoms other masses, which follow them along the path and so do not choose it."""
        self._masses = masses

    def matchings(self, first: Atoms, last: Atoms) -> list[Matching]:
        """Return the plausible ones for the two ends of `images`, once these have been relaxed."""
        if len(self.images) > 2:
            return [Matching(first, last, self._matching.order)]
        as_given = moved_to(self._last, last.positions[np.argsort(self._matching.order)])
        is_fixed = ~free_directions(first).all(1)
        return [
            matching
            for matching in plausible_matchings(first, as_given)
            if (matching.order == self._matching.order)[is_fixed].all()
        ] or [Matching(first, last, self._matching.order)]

    def path(self, matching: Matching) -> list[Atoms]:
        """Return the ends of a matching, with any of the user's images between them."""
        path = [matching.first.copy()]
        for atoms in (*self.images[1:-1], matching.last):
            may_turn = is_free_molecule(atoms)
            path.append(moved_to(atoms, placed_near(path[-1], atoms.positions)) if may_turn else atoms.copy())
        for atoms in path:
            atoms.set_masses(self._masses)
        return path


def length_of(path: Sequence[Atoms]) -> float:
    """Å, the way of whichever atom moves farthest from each image to the next."""
    return sum(np.linalg.norm(b.positions - a.positions, axis=1).max() for a, b in pairwise(path))


def _beside(first: Atoms, other: Atoms) -> Atoms:
    """Return the other structure in the first one's cell, or refuse it if no path can join them."""
    if sorted(first.numbers) != sorted(other.numbers):
        formulas = f"{first.get_chemical_formula()} and {other.get_chemical_formula()}"
        raise InputError(f"the ends of a path must have the same atoms, and these are {formulas}")
    if state_of(first).rounded() != state_of(other).rounded():
        raise InputError("the ends of a path must have the same charge and spin")
    if filled_directions(first).any() or (first.pbc.any() and np.allclose(first.cell, other.cell)):
        positions = in_cell_of(first, other)
    elif filled_directions(other).any():
        raise InputError("the ends of a path must have the same cell, and one of these is a molecule")
    else:
        positions = unboxed(other).positions
    return Atoms(other.numbers, positions, masses=other.get_masses(), cell=first.cell, pbc=first.pbc)
