"""The CPU engine's Verlet list."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.backends.cpu.compiler.kernel import Call, compiled
from symmforce.backends.cpu.passes import TASKS_PER_THREAD
from symmforce.backends.cpu.stepping.verlet import SearchForm, search
from symmforce.backends.cpu.team import team
from symmforce.backends.verlet import SKIN, inverse_cell, periodic_points
from symmforce.data.batch import element_indices
from symmforce.data.geometry import check_structure
from symmforce.data.neighbors import compact_cell, refuse_crowding, too_crowded
from symmforce.limits import MAX_COORDINATE, MAX_NEIGHBORS

SMALL_MOLECULE = 64  # A molecule of up to this many atoms lists every pair,
SMALL_MOLECULE_SKIN = 2e3  # and its list then holds as one with a skin of this many Å would.
# A search of few atoms costs mostly Python's time, so their dynamics gets a list that lasts longer.
FEW_ATOMS = 4000
LASTING_SKIN = 2.2
COLUMN_BINS = 3  # the width of the columns that the centres are taken in
RUN_PER_ELEMENT = 120  # atoms
FIRST_CAPACITY = 96  # candidates for each atom, at the first try


class CpuVerletList:
    """`arguments` are the engine's for it.

    Its points are the atoms and their periodic images, sorted so that those near in space are near in
    memory. Each has an `owner`, a `shift` in cell vectors and a `place`. The `center`s are the points that
    are atoms, in runs of one element. Each has a row of `candidates`: the points within cutoff + skin.
    """

    def __init__(
        self,
        atoms: Atoms,
        numbers: Sequence[int],
        cutoff: float,
        location: str,
        threads: int,
        capacity: int,
        is_moving: bool,
    ) -> None:
        """`capacity` is a guess at the longest row."""
        skin = LASTING_SKIN if is_moving and len(atoms) <= FEW_ATOMS else SKIN
        self.element = element_indices(atoms, numbers, location).astype(np.int32)
        check_structure(atoms, location)
        refuse_crowding(*compact_cell(atoms), atoms.pbc, cutoff, location)
        self._signature = _signature(atoms)
        cell = np.array(atoms.cell.array, float, order="C")
        has_every_pair = len(atoms) <= SMALL_MOLECULE and not atoms.pbc.any()
        reach = 4 * MAX_COORDINATE if has_every_pair else cutoff + skin

        owner, shift = periodic_points(atoms.positions, cell, atoms.pbc, reach)
        position = atoms.positions.take(owner, 0) + shift @ cell
        bins, shape = _bins(position, reach)
        order = _sorting(bins)
        owner = owner[order].astype(np.int32)
        bins = bins[order]
        place = np.zeros((len(order), 4))
        place[:, :3] = position.take(order, 0)
        center = np.flatnonzero(order < len(atoms)).astype(np.int32)  # The atoms came before their images.
        center = center[_working_order(bins[center], shape, self.element[owner[center]], len(numbers))]

        lists: dict[str, np.ndarray] = {
            "place": place,
            "center": center,
            "counts": np.zeros(len(atoms), np.int32),
        }
        starts = np.concatenate([[0], np.bincount(bins, minlength=shape.prod()).cumsum()])
        call = Call(
            compiled(search, SearchForm(), float), **lists, reach=reach, shape=shape, bins=bins, starts=starts
        )
        bounds = (
            np.linspace(0, len(atoms), 1 if not len(atoms) else 2 + TASKS_PER_THREAD * (threads - 1))
            .astype(int)
            .tolist()
        )
        while True:
            call.set(capacity=capacity, candidates=np.empty(len(atoms) * capacity, np.int32))
            team(threads).run([(call, *share) for share in pairwise(bounds)])
            self.most_candidates = int(lists["counts"].max(initial=0))
            if self.most_candidates > MAX_NEIGHBORS * (1 + skin / cutoff) ** 3:
                raise too_crowded(location, cutoff)
            if self.most_candidates < capacity:
                break
            capacity = self.most_candidates + 1
        self.arguments: dict[str, Any] = lists | {
            name: call.arguments[name] for name in ("capacity", "candidates")
        }
        self.arguments |= {
            "points": len(owner),
            "owner": owner,
            "shift": np.ascontiguousarray(shift.take(order, 0), float),
            "point_element": self.element[owner],
            "atom_element": self.element,
            "built_positions": np.array(atoms.positions, float, order="C"),
            "built_cell": cell,
            "inverse_cell": np.ascontiguousarray(inverse_cell(cell, atoms.pbc)),
            "skin": SMALL_MOLECULE_SKIN if has_every_pair else skin,
        }

    def is_for(self, atoms: Atoms) -> bool:
        """Whether the elements and the periodicity are the same. The kernel checks the rest."""
        return _signature(atoms) == self._signature

    def closest_atoms(self) -> tuple[int, int]:
        """The two atoms that were closest in the last force call."""
        counts, place, owner = (self.arguments[name] for name in ("counts", "place", "owner"))
        rows = self.arguments["candidates"].reshape(len(counts), -1)
        center = self.arguments["center"].repeat(counts)
        other = rows[np.arange(rows.shape[1]) < counts[:, None]]
        closest = np.linalg.norm(place[center] - place[other], axis=1).argmin()
        return owner[center[closest]], owner[other[closest]]


def _signature(atoms: Atoms) -> tuple[bytes, bytes]:
    return atoms.numbers.tobytes(), atoms.pbc.tobytes()


def _working_order(bins: np.ndarray, shape: np.ndarray, element: np.ndarray, elements: int) -> np.ndarray:
    """The order in which to take atoms.

    It goes up one thick column after another, so that the neighbours' messages are still in the cache. Each
    run of atoms is then sorted by element, so that the kernels' blocks are full.
    """
    x, y, z = np.unravel_index(bins, shape)
    order = _sorting(np.ravel_multi_index((x // COLUMN_BINS, y // COLUMN_BINS, z), shape))
    run = np.arange(len(order)) // (RUN_PER_ELEMENT * elements)
    return order[_sorting(run * elements + element[order])]


def _sorting(keys: np.ndarray) -> np.ndarray:
    """A stable argsort. NumPy takes linear time for one if the keys are short."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def _bins(position: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray]:
    """Each point's bin, and the number of bins along each axis. Points that lie very far apart share bins."""
    axes = np.ascontiguousarray(position.T)  # NumPy is quick only along rows.
    index = ((axes - axes.min(1, initial=np.inf, keepdims=True)) / width).astype(np.int64)
    shape = index.max(1, initial=0) + 1
    while shape.prod(dtype=float) > 4 * len(position) + 64:
        axis = shape.argmax()
        shape[axis] = (shape[axis] + 1) // 2
        if axis == 2:  # The search does not wrap along z, so neighbouring bins merge there.
            index[2] //= 2
    return np.ravel_multi_index(tuple(index), shape, "wrap"), shape
