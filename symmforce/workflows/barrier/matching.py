"""Which atom of a path's first end becomes which of its last.

The order of the atoms is the user's statement of the mechanism. It is given up only where it describes none.
Where several matchings are plausible, all are returned, and the model decides between their paths.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from symmforce.data.bonds import Bonds
from symmforce.data.geometry import superposed
from symmforce.data.sites import SiteFinder
from symmforce.dynamics.start import is_free_molecule
from symmforce.workflows.barrier.lattice import SAME_SITE
from symmforce.workflows.barrier.pairing import INVERSION, Graph, best_pairings, inversions
from symmforce.workflows.structures import moved_to

SAME_PLACE = 0.05  # Å
CLEARLY_SHORTER = 0.1  # Å. Only then does an atom go round the cell.
SEARCHED_ATOMS = 300  # The bonds guide the matching of up to this many atoms.
MOST_MATCHINGS = 5  # The model tries no more than this.
PLAUSIBLE = 4.0  # A matching is plausible while its squared moves are under this many times the best one's.
HEADWAY = 0.85  # Atoms that move together gain if none goes over this share of the way that one would alone.
SHOWN_ATOMS = 6  # A description names no more,
SHOWN_TURN = 25.0  # and no twist of fewer degrees.


@dataclass(frozen=True, eq=False)
class Matching:
    first: Atoms
    last: Atoms  # in the order of the first, and as near to it as can be
    order: np.ndarray  # (atoms,) the index that each atom has in the last end as it was given

    @classmethod
    def of(cls, first: Atoms, last: Atoms, order: np.ndarray) -> "Matching":
        return cls(first, moved_to(first, placed_near(first, last.positions[order])), order)

    @property
    def is_given(self) -> bool:
        return bool((self.order == np.arange(len(self.order))).all())

    @cached_property
    def moves(self) -> np.ndarray:
        """(atoms,) Å"""
        return np.linalg.norm(self.last.positions - self.first.positions, axis=1)

    @property
    def motion(self) -> float:
        """Å², the sum of the squared moves."""
        return float(self.moves @ self.moves)

    @cached_property
    def changed_bonds(self) -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
        """The pairs of atoms whose bond breaks, and those whose bond forms."""
        before, after = Bonds.of(self.first).pairs(), Bonds.of(self.last).pairs()
        return before - after, after - before

    @property
    def changes(self) -> int:
        return sum(map(len, self.changed_bonds))

    @cached_property
    def inversions(self) -> int:
        """The number of tetrahedral atoms that keep their neighbours, and yet turn inside out."""
        before, after = Bonds.of(self.first).hands(), Bonds.of(self.last).hands()
        return sum(hand * after.get(atoms, 0) < 0 for atoms, hand in before.items())

    @property
    def harm(self) -> int:
        return self.changes + INVERSION * self.inversions

    @property
    def is_elementary(self) -> bool:
        """Whether no atom loses or gains more than one bond, as in one step of a reaction."""
        counts = (Counter(atom for pair in pairs for atom in pair) for pairs in self.changed_bonds)
        return all(max(each.values(), default=0) <= 1 for each in counts)

    def description(self) -> str:
        """Say what happens, with the atoms' indices in the first end."""

        def name(*atoms: int) -> str:
            return "–".join(f"{self.first.symbols[atom]}{atom}" for atom in atoms)

        if 0 < self.changes <= 2 * SHOWN_ATOMS:
            verbs = zip(("breaks", "forms"), self.changed_bonds, strict=True)
            return ", ".join(f"{name(*pair)} {verb}" for verb, pairs in verbs for pair in sorted(pairs))
        if not self.changes and (turns := self._turns()):
            return ", ".join(f"{name(*bond)} turns by {angle:.0f}°" for bond, angle in turns[:SHOWN_ATOMS])
        movers = np.flatnonzero(self.moves > self.moves.max() / 2)
        shown = ", ".join(map(name, movers[:SHOWN_ATOMS]))
        shown += f" and {len(movers) - SHOWN_ATOMS} more" * (len(movers) > SHOWN_ATOMS)
        verb = "moves" if len(movers) == 1 else "move up to"
        return f"{shown} {verb} {self.moves.max():.1f} Å"

    def _turns(self) -> list[tuple[tuple[int, int], float]]:
        """Return the bonds of a free molecule about which it twists, each with the angle in degrees."""
        center, neighbor, _ = Bonds.of(self.first)
        found = []
        for a, b in sorted(Bonds.of(self.first).pairs()) if is_free_molecule(self.first) else ():
            arms = product(set(neighbor[center == a]) - {b}, set(neighbor[center == b]) - {a})
            dihedrals = [(i, a, b, j) for i, j in arms]
            if dihedrals and all(
                _is_bent(end, each) for end in (self.first, self.last) for each in dihedrals
            ):
                angles = np.radians(self.last.get_dihedrals(dihedrals) - self.first.get_dihedrals(dihedrals))
                found.append(((a, b), abs(float(np.angle(np.exp(1j * angles).mean(), deg=True)))))
        return [(bond, angle) for bond, angle in found if angle > SHOWN_TURN]


def _is_bent(atoms: Atoms, chain: tuple[int, int, int, int]) -> bool:
    return bool(atoms.get_angles([chain[:3], chain[1:]]).max() < 170)


def placed_near(before: Atoms, positions: np.ndarray) -> np.ndarray:
    """Return the same atoms turned onto a free molecule, or taken round the cell where that is shorter."""
    if is_free_molecule(before):
        return superposed(positions, before.positions)
    moves = positions - before.positions
    shortest, lengths = find_mic(moves, before.cell, before.pbc)
    is_wrapped = lengths < np.linalg.norm(moves, axis=1) - CLEARLY_SHORTER
    return before.positions + np.where(is_wrapped[:, None], shortest, moves)


def plausible_matchings(first: Atoms, last: Atoms) -> list[Matching]:
    """Return them with the likeliest first. The ends must have the same atoms, in the same cell and axes."""
    kinds = _kinds(first, last)
    given = Matching.of(first, last, np.arange(len(first))) if np.array_equal(*kinds) else None
    if is_free_molecule(first) and len(first) <= SEARCHED_ATOMS:
        return _Molecule(first, last, kinds).matchings(given)
    if given and is_free_molecule(first):
        last = given.last
    return _on_sites(first, last, kinds, given)


def _kinds(first: Atoms, last: Atoms) -> np.ndarray:
    """(2, atoms) a number for each element. Isotopes differ only if both ends mark them."""
    masses = np.round([first.get_masses(), last.get_masses()], 1)
    marks = 1000 * np.array([first.numbers, last.numbers]) + masses * np.array_equal(*np.sort(masses))
    return np.unique(marks, return_inverse=True)[1].reshape(2, -1)


class _Molecule:
    """A free molecule has no sites, so its atoms are told apart by their bonds and their distances."""

    def __init__(self, first: Atoms, last: Atoms, kinds: np.ndarray) -> None:
        self._first, self._last, self._kinds = first, last, kinds
        self._graphs = Graph.of(first, kinds[0]), Graph.of(last, kinds[1])
        self._distances = first.get_all_distances(), last.get_all_distances()
        self._is_alike = kinds[0][:, None] == kinds[1]
        ends = zip((first, last), kinds, strict=True)
        self._classes = [Bonds.of(atoms).classes(own) for atoms, own in ends]

    def matchings(self, given: Matching | None) -> list[Matching]:
        found = self._search(self._is_alike)
        fewest = found[0].changes
        is_same_shape = self._is_at_rest(found[0])
        if given and given.changes > fewest and not given.is_elementary:
            given = None
        if given and is_same_shape and not given.changes and given.inversions:
            given = None
        if is_same_shape and not given:  # Only the places in the files can tell which atoms have moved.
            placed = self._as_placed()
            given = placed if placed.is_elementary and not placed.inversions else None
        if not given:
            return found[:1] if is_same_shape else found
        if is_same_shape and not given.changes:
            return [given]
        if given.changes == fewest or (not fewest and self._is_meant(given, found[0])):
            return self._equivalent_to(given)
        return [*found[: MOST_MATCHINGS - 1], given] if fewest else found

    def _is_meant(self, given: Matching, plain: Matching) -> bool:
        """Whether a reaction between two shapes of one compound is meant, and no slip in the atoms' order.

        A slip swaps two atoms, which changes four bonds and makes the way longer.
        """
        if given.changes < 4 or given.motion < plain.motion or self._is_at_rest(plain):
            return True
        mirrored = _Molecule(self._first, moved_to(self._last, -self._last.positions), self._kinds)
        return mirrored._is_at_rest(mirrored._search(self._is_alike)[0])

    def _is_at_rest(self, matching: Matching) -> bool:
        return not matching.changes and matching.moves.max() < SAME_SITE

    def _as_placed(self) -> Matching:
        squares = cdist(self._first.positions, self._last.positions, "sqeuclidean")
        return Matching.of(self._first, self._last, _assignment(squares, self._is_alike))

    def _equivalent_to(self, given: Matching) -> list[Matching]:
        """Return the given matching and those in which equivalent atoms take each other's parts."""
        before, after = self._classes
        is_stated = np.zeros((before.max() + 1, after.max() + 1), bool)
        is_stated[before, after[given.order]] = True
        found = self._search(is_stated[before][:, after], given.changes)
        if found and given.inversions > found[0].inversions:
            return found
        return _distinct([given, *found])

    def _search(self, is_allowed: np.ndarray, changes: int | None = None) -> list[Matching]:
        """Return the best matchings, of those that change this many bonds if that is given."""
        before, after = self._distances

        def misfit(orders: np.ndarray, done: np.ndarray, atom: int) -> np.ndarray:
            return abs(after[orders[:, done]] - before[atom, done, None]).sum(1) / len(before)

        orders = best_pairings(*self._graphs, is_allowed, misfit)
        orders = _least_changing(*self._graphs, orders, changes)
        moves = superposed(self._last.positions[orders], self._first.positions) - self._first.positions
        motions = np.square(moves).sum((1, 2))
        orders, motions = orders[np.argsort(motions, kind="stable")], np.sort(motions)
        # The best way of each mechanism comes before any second way of one.
        mechanisms = np.sort(len(before) * self._classes[0] + self._classes[1][orders], axis=1)
        leading = np.sort(np.unique(mechanisms, axis=0, return_index=True)[1])
        others = np.flatnonzero(motions <= PLAUSIBLE * motions[:1])[: 8 * MOST_MATCHINGS]
        return _distinct(Matching.of(self._first, self._last, orders[row]) for row in (*leading, *others))


def _least_changing(first: Graph, last: Graph, orders: np.ndarray, changes: int | None = None) -> np.ndarray:
    """Return those of the pairings that do the least harm, of all or of those with this many `changes`."""
    a, b = np.nonzero(np.triu(first.is_bonded))
    kept = last.is_bonded[orders[:, a], orders[:, b]].sum(1)
    changed = len(a) + last.is_bonded.sum() // 2 - 2 * kept
    harm = changed + INVERSION * inversions(first, last, orders, first.tetrahedra())
    if changes is not None:
        orders, harm = orders[changed == changes], harm[changed == changes]
    return orders[harm == harm.min(initial=np.iinfo(int).max)]


def _on_sites(first: Atoms, last: Atoms, kinds: np.ndarray, given: Matching | None) -> list[Matching]:
    """Most atoms of a solid stay on their sites. The others go straight to theirs, or push more along."""
    order = np.full(len(first), -1)
    sites, _ = SiteFinder(first, SAME_SITE, by_element=True)(last.positions, last.numbers)
    stays = np.flatnonzero((sites >= 0) & (kinds[0][sites] == kinds[1]))
    order[sites[stays]] = stays
    direct = _distinct(Matching.of(first, last, each) for each in _completed(first, last, kinds, order))
    best = direct[0]
    if given and (given.order == order)[order >= 0].all():
        shorter = [each for each in direct if each.motion < given.motion]
        return shorter if shorter and best.harm < given.harm else _distinct([given, *shorter])
    # Ends that differ only in which atom is where mean an exchange.
    if given and best.moves.max() < SAME_SITE:
        return [given] if 2 * np.sum(given.moves > SAME_SITE) <= max(len(first), 8) else [best]
    if given and given.motion < PLAUSIBLE * best.motion:
        return [given] if given.moves.max() < HEADWAY * best.moves.max() else _distinct([*direct, given])
    together = _together(best, last, kinds)
    return _distinct([*direct, together]) if together.moves.max() < HEADWAY * best.moves.max() else direct


def _completed(first: Atoms, last: Atoms, kinds: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
    """Return the best ways to fill the gaps of an order, which are marked with -1."""
    movers, targets = np.flatnonzero(order < 0), np.setdiff1d(np.arange(len(order)), order)
    order = order.copy()
    distances = _distances(first, first.positions[movers], last.positions[targets])
    order[movers] = targets[_assignment(distances, kinds[0][movers, None] == kinds[1][targets])]
    # The atoms that are bonded to those which move show which of these belong together.
    before, after = Bonds.of(first), Bonds.of(last)
    held = np.union1d(
        before.neighbor[np.isin(before.center, movers)],
        np.argsort(order)[after.neighbor[np.isin(after.center, targets)]],
    )
    own = np.union1d(movers, held)
    if not len(held) or len(own) > SEARCHED_ATOMS:
        return [order]
    others, is_moving = order[own], np.isin(own, movers)
    graphs = Graph.of(first[own], kinds[0][own]), Graph.of(last[others], kinds[1][others])
    is_allowed = np.outer(is_moving, is_moving) & (kinds[0][own, None] == kinds[1][others])
    squares = _distances(first, first.positions[own], last.positions[others]) ** 2
    pairings = best_pairings(*graphs, is_allowed | np.eye(len(own), dtype=bool), lambda *at: squares[at[2]])
    pairings = _least_changing(*graphs, pairings)
    motions = squares[np.arange(len(own)), pairings].sum(1)
    pairings = pairings[np.argsort(motions, kind="stable")][: np.sum(motions <= PLAUSIBLE * motions.min())]
    orders = np.tile(order, (len(pairings[:MOST_MATCHINGS]), 1))
    orders[:, own] = others[pairings[:MOST_MATCHINGS]]
    return list(orders)


def _together(direct: Matching, last: Atoms, kinds: np.ndarray) -> Matching:
    """Return the matching with the least squared moves, among the atoms near the longest direct one."""
    first, farthest = direct.first, direct.moves.argmax()
    middle = (first.positions[farthest] + direct.last.positions[farthest]) / 2
    near = np.argsort(_distances(first, middle[None], first.positions)[0])[:SEARCHED_ATOMS]
    squares = _distances(first, first.positions[near], direct.last.positions[near]) ** 2
    order = direct.order.copy()
    order[near] = order[near][_assignment(squares, kinds[0][near, None] == kinds[0][near])]
    return Matching.of(first, last, order)


def _distances(atoms: Atoms, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(starts, ends) Å to the nearest image. One row at a time keeps the images' memory small."""
    rows = [find_mic(ends - start, atoms.cell, atoms.pbc)[1] for start in starts]
    return np.reshape(rows, (len(starts), len(ends)))


def _assignment(costs: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    return linear_sum_assignment(np.where(is_allowed, costs, np.inf))[1]


def _distinct(matchings: Iterable[Matching]) -> list[Matching]:
    """Return the first few. Matchings whose atoms make the same moves are images under a symmetry."""
    kept: list[Matching] = []
    for matching in matchings:
        if not _is_among(matching, kept):
            kept.append(matching)
        if len(kept) == MOST_MATCHINGS:
            break
    return kept


def _is_among(matching: Matching, others: Sequence[Matching]) -> bool:
    moves = np.sort(matching.moves)
    return any(abs(moves - np.sort(other.moves)).max() < SAME_PLACE / 2 for other in others)
