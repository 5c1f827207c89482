"""Small periodic cells out of a large one, so that the simulation's size never sets the teacher's.

A cell's vectors lead from its central atom to like atoms, so in a crystal they are the lattice's own and the
faces fit. Molecules stay whole, and the composition stays that of the large cell. Of many such cells, the one
whose faces fit best is taken.
"""

from collections import Counter

import numpy as np
from ase import Atoms
from ase.geometry import find_mic, minkowski_reduce

from symmforce.data.bonds import Units
from symmforce.data.electrons import State, state_of
from symmforce.data.geometry import filled_directions
from symmforce.data.nearest import tree_of
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import InputError

# A cut-out has about this many atoms. With half as many, the force errors in large cells of molten Si and
# CuZr are a third higher, and with a quarter they double.
CUT_ATOMS = 48
WORTH_CUTTING = 3  # A structure is cut if it has over this many times as many.
TRIES = 150
# A cell's vectors are within this share of a cube's edges, and its volume within it of the cube's.
SLACK = 0.2
FARTHEST = 0.75  # A molecule that completes the composition lies within this many cell vectors of the centre.
CONTACT = 3.5  # No two atoms overlap beyond these Å.
PARTNER = 0.8  # A lattice's vector leads from an atom to within these Å of another.
PUSHES = 60


def is_worth_cutting(atoms: Atoms) -> bool:
    """A free molecule or cluster is never cut, and nor is a cell with a charge or a spin of its own."""
    is_large = len(atoms) > WORTH_CUTTING * CUT_ATOMS
    return is_large and bool(filled_directions(atoms).any()) and state_of(atoms).rounded() == State()


def _averaged(vectors: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Take the heat out of a lattice's vectors, by where each leads from the like atoms near the origin."""
    near = places[np.argsort(np.linalg.norm(places, axis=1))[:CUT_ATOMS]]
    ends = near + vectors[:, None]
    gaps = places[tree_of(places).query(ends)[1]] - ends
    has_partner = np.linalg.norm(gaps, axis=2, keepdims=True) < PARTNER
    return vectors + (gaps * has_partner).sum(1) / has_partner.sum(1).clip(1)


class Cutter:
    """A unit is a molecule, or else a single atom."""

    def __init__(self, atoms: Atoms, rng: np.random.Generator) -> None:
        self._atoms = atoms
        self._rng = rng
        self._is_filled = filled_directions(atoms)
        self._unit, self._first, self._arms = Units.of(atoms)
        moments = atoms.get_initial_magnetic_moments().reshape(len(atoms), -1).round(1)
        self._kind = np.unique(np.column_stack([atoms.numbers, moments]), axis=0, return_inverse=True)[1]
        marks = np.random.default_rng(0).integers(2**40, size=self._kind.max() + 1)
        self._species = np.unique(np.bincount(self._unit, marks[self._kind]), return_inverse=True)[1]
        center, neighbor, vectors = find_neighbors(atoms, CONTACT)
        is_apart = self._unit[center] != self._unit[neighbor]
        # Atoms of two units overlap if they come closer than any such pair does in the large cell.
        self._closest = np.full((atoms.numbers.max() + 1,) * 2, CONTACT)
        pairs = atoms.numbers[center[is_apart]], atoms.numbers[neighbor[is_apart]]
        np.minimum.at(self._closest, pairs, np.linalg.norm(vectors[is_apart], axis=1))

    def around(self, center: int, size: int = CUT_ATOMS) -> Atoms:
        """Return a cell of about `size` atoms, or more with vacuum, whose first unit holds the `center`."""
        atoms, filled = self._atoms, self._is_filled
        places = find_mic(atoms.positions[self._first] - atoms.positions[center], atoms.cell, atoms.pbc)[0]
        own = self._unit[center]
        edge = (size / self._density(places)) ** (1 / 3)
        lengths = np.linalg.norm(minkowski_reduce(atoms.cell, filled)[0], axis=1)
        is_cut = filled & (lengths > (1 + SLACK) * edge)
        if not is_cut.any():
            return atoms.copy()
        alike = places[self._species == self._species[own]] - places[own]
        vectors = _averaged(alike[abs(np.linalg.norm(alike, axis=1) / edge - 1) < SLACK], alike)
        if not filled.all():  # The vectors must lie in the slab's plane, or along the wire.
            along = np.linalg.qr(atoms.cell.array[filled].T)[0]
            flat = vectors @ along @ along.T
            vectors = flat[np.linalg.norm(vectors - flat, axis=1) < 0.5]
        tries = [self._cut(places, own, self._cell(vectors, is_cut, edge), is_cut) for _ in range(TRIES)]
        _, found, units = min(tries, key=lambda each: each[0])
        for _ in range(PUSHES):
            pushes, overlap = self._pushes(found, units)
            if not overlap:
                break
            found.positions += pushes
        return found

    def _density(self, places: np.ndarray) -> float:
        """Return the atoms in an Å³ of the matter, without any vacuum."""
        if self._is_filled.all():
            return len(self._atoms) / self._atoms.cell.volume
        neighbors = np.bincount(find_neighbors(self._atoms, 2 * CONTACT)[0])
        return float(np.quantile(neighbors, 0.9)) / (4 / 3 * np.pi * (2 * CONTACT) ** 3)

    def _cell(self, vectors: np.ndarray, is_cut: np.ndarray, edge: float) -> np.ndarray:
        """Draw a compact cell. Where no vector to a like atom serves, a part of the large cell's does."""
        whole = self._atoms.cell.complete().array
        plain = np.where(is_cut[:, None], edge * whole / np.linalg.norm(whole, axis=1, keepdims=True), whole)
        plain[is_cut] /= (abs(np.linalg.det(plain)) / np.linalg.norm(plain, axis=1).prod()) ** (
            1 / is_cut.sum()
        )
        if len(vectors):
            cells = np.tile(plain, (TRIES, 1, 1))
            cells[:, is_cut] = self._rng.choice(vectors, (TRIES, is_cut.sum()))
            squareness = np.linalg.det(cells) / np.linalg.norm(cells, axis=2).prod(1)
            shares = np.linalg.det(cells) / abs(np.linalg.det(plain))
            if len(fitting := cells[(squareness > 0.69) & (abs(shares - 1) < SLACK)]):  # Fcc's has 0.71.
                return fitting[0]
        return plain

    def _cut(
        self, places: np.ndarray, own: int, cell: np.ndarray, is_cut: np.ndarray
    ) -> tuple[float, Atoms, np.ndarray]:
        """Return how badly the faces fit, the atoms, and each one's unit."""
        fractions = places @ np.linalg.inv(cell) + self._rng.uniform(-0.1, 0.1, 3)
        reach = abs(fractions[:, is_cut]).max(1)
        reach[own] = 0
        units = self._with_composition(np.flatnonzero(reach < 0.5), reach)
        units = units[np.argsort(reach[units])]
        chosen = np.concatenate([np.flatnonzero(self._unit == unit) for unit in units])
        found = self._atoms[chosen]
        found.positions = places[self._unit[chosen]] + self._arms[chosen]
        found.cell = cell
        try:
            misfit = self._pushes(found, self._unit[chosen])[1] / len(found)
        except InputError:  # Two atoms coincide.
            misfit = np.inf
        if self._is_filled.all():  # A cell with too few atoms would have no overlaps.
            misfit += (len(found) / found.cell.volume / self._density(places) - 1) ** 2
        return misfit, found, self._unit[chosen]

    def _with_composition(self, inside: np.ndarray, reach: np.ndarray) -> np.ndarray:
        """Return the nearest units that have the large cell's composition, or else those `inside`.

        Solutes, of which a cell holds less than one, come all together or not at all. So ions keep their
        counter-ions, from however far.
        """
        totals, found = np.bincount(self._species), Counter(self._species[inside].tolist())
        expected = totals * len(inside) / totals.sum()
        is_solute = expected < 1
        counts = np.zeros(len(totals), int)
        if not is_solute.all():
            formula = totals / totals[~is_solute].min() * ~is_solute
            solvents = sum(found[species] for species in np.flatnonzero(~is_solute))
            multiples = np.arange(1, solvents + 2)
            errors = abs(np.outer(multiples, formula) - np.outer(multiples, formula).round()).sum(1)
            counts += (
                (multiples[np.argmin(10 * errors + abs(multiples * formula.sum() - solvents))] * formula)
                .round()
                .astype(int)
            )
        if any(found[species] for species in np.flatnonzero(is_solute)):
            counts += (totals / totals[is_solute].min() * is_solute).round().astype(int)
        ranked = np.argsort(reach)
        units = np.concatenate(
            [ranked[self._species[ranked] == each][:count] for each, count in enumerate(counts)]
        )
        is_mixed = reach[units[~is_solute[self._species[units]]]].max(initial=0) < FARTHEST
        return units if is_mixed and len(units) < 2 * len(inside) else inside

    def _pushes(self, atoms: Atoms, units: np.ndarray) -> tuple[np.ndarray, float]:
        """Return moves of whole units that ease their overlaps, and the sum of their squares in Å²."""
        center, neighbor, vectors = find_neighbors(atoms, CONTACT)
        distances = np.linalg.norm(vectors, axis=1).clip(1e-3)
        overlaps = (self._closest[atoms.numbers[center], atoms.numbers[neighbor]] - distances).clip(0)
        overlaps *= (units[center] != units[neighbor]) & (overlaps > 0.05)
        _, unit = np.unique(units, return_inverse=True)
        moves = np.zeros((unit.max() + 1, 3))
        np.add.at(moves, unit[center], -vectors * (overlaps / distances)[:, None])
        return moves[unit].clip(-1, 1) / 3, float(overlaps @ overlaps)
