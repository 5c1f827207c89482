"""The molecules and molecular ions of a run: the groups of atoms whose bonds last throughout it."""

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from symmforce.backends.verlet import inverse_cell
from symmforce.data.bonds import NON_METALS, SLACK, Bonds

# These ions come and go between their neighbours, so they are part of no molecule however long they stay.
FREE_IONS = ("Li", "Na", "K", "Rb", "Cs", "Mg", "Ca", "Sr", "Ba", "Cu", "Ag", "Zn")
BROKEN = 2 * SLACK  # Å beyond the covalent radii, which no bond reaches as it vibrates


class Species(NamedTuple):
    """Units that move as wholes: the molecules of one formula, or the lone atoms of an element."""

    name: str
    atoms: np.ndarray  # (units, atoms of each) their indices

    @property
    def is_molecule(self) -> bool:
        return self.atoms.shape[1] > 1


class LastingBonds:
    """It is shown the frames in order, and keeps those of the first one's bonds that never break."""

    def __init__(self, first: Atoms) -> None:
        self._first = first
        center, neighbor, vectors = Bonds.of(first, with_metals=True)
        is_non_metal, is_free = np.isin(first.symbols, NON_METALS), np.isin(first.symbols, FREE_IONS)
        may_last = (center <= neighbor) & (is_non_metal[center] | is_non_metal[neighbor])
        may_last &= ~is_free[center] & ~is_free[neighbor]
        self._center, self._neighbor, self._vectors = center[may_last], neighbor[may_last], vectors[may_last]
        self._limits = covalent_radii[first.numbers[[self._center, self._neighbor]]].sum(0) + BROKEN
        self._lasts = np.ones(len(self._limits), bool)

    def add(self, atoms: Atoms) -> None:
        if not len(bonds := np.flatnonzero(self._lasts)):
            return
        vectors = atoms.positions[self._neighbor[bonds]] - atoms.positions[self._center[bonds]]
        vectors -= np.rint(vectors @ inverse_cell(atoms.cell.array, atoms.pbc)) @ atoms.cell.array
        self._lasts[bonds] = np.einsum("bx,bx->b", vectors, vectors) < self._limits[bonds] ** 2

    def species(self, is_free: np.ndarray) -> list[Species]:
        """Return those of the atoms that are free to move. The atoms of an endless network count as lone."""
        atoms, is_kept = self._first, self._of_lasting_kinds()
        center, neighbor = self._center[is_kept], self._neighbor[is_kept]
        links = coo_array((np.ones(len(center)), (center, neighbor)), (len(atoms),) * 2).tocsr()
        _, group = connected_components(links, directed=False)
        is_whole = ~np.isin(group, group[center[self._closes_round_the_cell(is_kept, group)]])
        is_whole &= ~np.isin(group, group[~is_free])
        group = np.where(is_whole, group, len(atoms) + np.arange(len(atoms)))
        order = np.flatnonzero(is_free)[np.argsort(group[is_free], kind="stable")]
        units: dict[tuple, list[np.ndarray]] = {}
        for members in np.split(order, np.flatnonzero(np.diff(group[order])) + 1) if len(order) else ():
            units.setdefault(tuple(np.sort(atoms.numbers[members])), []).append(members)
        return [Species(_formula(numbers), np.array(units[numbers])) for numbers in sorted(units)]

    def _of_lasting_kinds(self) -> np.ndarray:
        """(bonds,) which have lasted, of pairs of elements whose bonds mostly do. Others do so by chance."""
        pairs = np.sort(self._first.numbers[[self._center, self._neighbor]], axis=0)
        kind = np.unique(1000 * pairs[0] + pairs[1], return_inverse=True)[1]
        return self._lasts & (2 * np.bincount(kind, self._lasts) > np.bincount(kind))[kind]

    def _closes_round_the_cell(self, is_kept: np.ndarray, group: np.ndarray) -> np.ndarray:
        """(kept bonds,) which join an atom to an image of its group, once each group is laid out whole."""
        center, neighbor, vectors = self._center[is_kept], self._neighbor[is_kept], self._vectors[is_kept]
        count = len(group)
        roots = np.unique(group, return_index=True)[1]
        # One more node is joined to the first atom of each group, so that one search reaches them all.
        ends = np.append(center, np.full(len(roots), count)), np.append(neighbor, roots)
        links = coo_array((np.ones(len(ends[0])), ends), (count + 1,) * 2).tocsr()
        order, parents = breadth_first_order(links, count, directed=False)
        steps = dict(zip(zip(center.tolist(), neighbor.tolist(), strict=True), vectors, strict=True))
        places = np.zeros((count + 1, 3))
        for atom, parent in zip(order[1:].tolist(), parents[order[1:]].tolist(), strict=True):
            if parent < count:
                places[atom] = places[parent] + (
                    steps[parent, atom] if parent < atom else -steps[atom, parent]
                )
        return abs(places[neighbor] - places[center] - vectors).max(1, initial=0) > 0.1


def _formula(numbers: tuple) -> str:
    """Return it as chemists write it: CH4O, H2O and NH4, but TaCl6, BF4 and SO4 with the centre first."""
    atoms = Atoms(numbers)
    counts = atoms.symbols.formula.count()
    if "C" in counts or counts.keys() <= {"H", "O"}:
        return atoms.get_chemical_formula()
    order = sorted(counts, key=lambda symbol: (symbol == "H", symbol in ("O", "F"), counts[symbol]))
    return "".join(symbol + str(counts[symbol]) * (counts[symbol] > 1) for symbol in order)
