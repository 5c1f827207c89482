"""The CPU engine's Verlet list."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.loops.verlet import Built, Candidates, Points, search
from symmforce.backends.verlet import SKIN, inverse_cell, periodic_points
from symmforce.data.batch import element_indices
from symmforce.data.geometry import check_structure
from symmforce.data.neighbors import compact_cell, refuse_crowding, too_crowded
from symmforce.limits import MAX_COORDINATE, MAX_NEIGHBORS

SMALL_MOLECULE = 64  # A molecule of up to this many atoms lists every pair,
SMALL_MOLECULE_SKIN = 2e3  # and its list then holds as one with a skin of this many Å would.
SORTED_RUN = (
    2048  # This many atoms near each other are sorted by element, so that the kernels' blocks are full.
)
FIRST_CAPACITY = 96  # candidates for each atom, at the first try. Pages that are not written cost nothing.


class CpuVerletList:
    """Each atom's `candidates` within cutoff + SKIN, as indices of `points`."""

    def __init__(self, atoms: Atoms, numbers: Sequence[int], cutoff: float, location: str) -> None:
        self.element = element_indices(atoms, numbers, location).astype(np.int32)
        check_structure(atoms, location)
        refuse_crowding(*compact_cell(atoms), atoms.pbc, cutoff, location)
        self._signature = _signature(atoms)
        cell = atoms.cell.array.copy()
        has_every_pair = len(atoms) <= SMALL_MOLECULE and not atoms.pbc.any()
        reach = 4 * MAX_COORDINATE if has_every_pair else cutoff + SKIN
        skin = SMALL_MOLECULE_SKIN if has_every_pair else SKIN
        built = Built(atoms.positions.copy(), cell, inverse_cell(cell, atoms.pbc), skin, np.empty((3, 3)))

        owner, shift = periodic_points(atoms.positions, cell, atoms.pbc, reach)
        position = atoms.positions[owner] + shift @ cell
        bins, shape = _bins(position, reach)
        order = np.argsort(bins, kind="stable")
        owner, shift, position, bins = owner[order], shift[order], position[order], bins[order]
        self.points = Points(
            owner.astype(np.uint32), shift, self.element[owner], position, np.empty_like(position)
        )

        center = np.flatnonzero(order < len(atoms)).astype(np.uint32)  # The atoms came before their images.
        groups = np.arange(len(atoms)) // SORTED_RUN * len(numbers) + self.points.element[center]
        center = center[np.argsort(groups, kind="stable")]
        first = np.zeros(len(atoms) + 1, np.int64)
        bin_starts = np.concatenate([[0], np.bincount(bins, minlength=shape.prod()).cumsum()])
        capacity = FIRST_CAPACITY * len(atoms)
        while True:
            self.candidates = Candidates(center, first, np.empty(capacity + 1, np.uint32), built)
            found = search(self.candidates, position, bins, bin_starts, tuple(shape), reach)
            self.most_candidates = int(np.diff(first).max(initial=0))
            if self.most_candidates > MAX_NEIGHBORS * (1 + SKIN / cutoff) ** 3:
                raise too_crowded(location, cutoff)
            if found <= capacity:
                break
            capacity = found

    def is_for(self, atoms: Atoms) -> bool:
        """Whether the elements and the periodicity are the same. The kernel checks the rest."""
        return _signature(atoms) == self._signature

    def closest_atoms(self) -> tuple[int, int]:
        """The two atoms that were closest in the last force call."""
        points, candidates = self.points, self.candidates
        center = candidates.center.repeat(np.diff(candidates.first))
        other = candidates.point[: candidates.first[-1]]
        closest = np.linalg.norm(points.position[center] - points.position[other], axis=1).argmin()
        return points.owner[center[closest]], points.owner[other[closest]]


def _signature(atoms: Atoms) -> tuple[bytes, bytes]:
    return atoms.numbers.tobytes(), atoms.pbc.tobytes()


def _bins(position: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Each point's bin, and the number of bins along each axis. Points that lie very far apart share bins."""
    index = ((position - position.min(0, initial=np.inf)) / width).astype(np.int64)
    shape = index.max(0, initial=0) + 1
    while shape.prod(dtype=float) > 4 * len(position) + 64:
        axis = shape.argmax()
        shape[axis] = (shape[axis] + 1) // 2
        if axis == 2:  # The search does not wrap along z, so neighbouring bins merge there.
            index[:, 2] //= 2
    return np.ravel_multi_index(tuple(index.T), shape, "wrap"), shape
