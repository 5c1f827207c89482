"""The squared displacements of atoms and of molecules, summed in one pass over the frames."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
from ase import Atoms
from scipy.sparse import csr_array

from symmforce.backends.verlet import inverse_cell
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.start import free_directions
from symmforce.workflows.analyze.molecules import Species
from symmforce.workflows.analyze.series import BLOCKS

KEPT = 8  # frames on each level. Level n takes every 2ⁿ-th frame, so memory grows as the length's logarithm.
LONGEST_LAG = 0.4  # of the run
GROUPS = 16  # of a species' units, whose scatter gives an error bar
BOUND = 1.0  # Å². A unit whose mean squared displacement stays below this only rattles.
TOO_FAR = 0.2  # of the cell: an RMS move between frames at which wrapped positions are ambiguous


class Curves:
    """A mean squared displacement: in all, in each stretch of the run, and in each group of walkers."""

    def __init__(
        self, lags: np.ndarray, squares: np.ndarray, counts: np.ndarray, group_sizes: np.ndarray, walkers: int
    ) -> None:
        self.lags, self.walkers = lags, walkers
        self.mean = squares.sum((0, 2)) / counts.sum(0) / group_sizes.sum()
        is_filled = group_sizes > 0
        by_group = squares.sum(0).T[is_filled] / counts.sum(0) / group_sizes[is_filled, None]
        by_block = squares.sum(2) / np.where(counts > 0, counts, np.nan) / group_sizes.sum()
        self._parts = [parts for parts in (by_group, by_block) if len(parts) > 1]

    def error(self, weights: np.ndarray) -> np.ndarray:
        """Of sums over the lags with weights (sums, lags), from whichever parts scatter more."""
        errors = np.zeros(len(weights))
        for parts in self._parts:
            is_known = np.isfinite(parts).all(0)
            scatter = (np.nan_to_num(parts) @ weights.T).std(0, ddof=1) / math.sqrt(len(parts))
            errors = np.maximum(errors, scatter * ~weights[:, ~is_known].any(1))
        return errors


class Displacements:
    """It is given `frames` frames in order, `spacing` ps apart, and follows the centre of mass of each unit.

    Moves are taken in fractions of the cell, so a barostat's scaling adds nothing. They count from the fixed
    atoms if there are any, or from the species that stay bound, or else from the centre of mass.
    """

    def __init__(
        self, example: Atoms, species: Sequence[Species], frames: int, spacing: float, may_be_wrapped: bool
    ) -> None:
        self.species = list(species)
        self.dimensions = int(filled_directions(example).sum())
        self.duration = frames * spacing  # ps
        self._has_anchor = len(example) == 1 or not free_directions(example).all()
        self._masses = example.get_masses()
        self._sizes = np.array([len(each.atoms) for each in species], int)
        self._kind = np.repeat(np.arange(len(species)), self._sizes)
        self._members = (self._kind == np.arange(len(species))[:, None]).astype(float)
        rank = (self._members.cumsum(1) * self._members).sum(0).astype(int) - 1
        self._group = GROUPS * self._kind + GROUPS * rank // self._sizes[self._kind]
        self._centers, self._unit_masses = _centers_of_mass(species, self._masses)
        self._variances = np.zeros(len(example))  # squared uncertainties, summed over the frames
        self._frames, self._spacing, self._may_be_wrapped = frames, spacing, may_be_wrapped
        self._previous: Atoms | None = None
        self._position = np.zeros((len(self._kind), 3))
        self._square_moves = 0.0  # in fractions of the cell, summed over the frames
        longest = int(LONGEST_LAG * frames)
        self._levels = [
            deque[np.ndarray](maxlen=KEPT) for _ in range(max(longest // (KEPT // 2), 1).bit_length())
        ]
        lags = {back << level for level in range(len(self._levels)) for back in _lags_on(level)}
        self._column = {lag: k for k, lag in enumerate(sorted(lag for lag in lags if lag <= longest))}
        shape = (BLOCKS, len(self._column))
        self._counts = np.zeros(shape)
        self._squares = np.zeros((*shape, len(species) * GROUPS))  # summed over each group's units
        self._drifts = np.zeros((*shape, len(species), len(species)))  # products of the mean displacements

    def add(self, index: int, atoms: Atoms) -> None:
        self._variances += atoms.arrays.get("symmforce_uncertainty", np.nan) ** 2
        if self._previous is not None:
            atoms = in_basis_of(self._previous, atoms)
            self._position = self._position + self._centers @ self._move(self._previous, atoms)
        self._previous = atoms
        for level, kept in enumerate(self._levels):
            if index % (1 << level):
                break
            for back in _lags_on(level):
                if back <= len(kept) and (lag := back << level) in self._column:
                    place = (2 * index - lag) * BLOCKS // (2 * self._frames), self._column[lag]
                    displacements = self._position - kept[-back]
                    squares = np.einsum("ax,ax->a", displacements, displacements)
                    means = self._members @ displacements / self._sizes[:, None]
                    self._squares[place] += np.bincount(self._group, squares, self._squares.shape[2])
                    self._drifts[place] += means @ means.T
                    self._counts[place] += 1
            kept.append(self._position)

    def _move(self, before: Atoms, after: Atoms) -> np.ndarray:
        old, new = (each.positions @ inverse_cell(each.cell.array, each.pbc) for each in (before, after))
        move = after.positions - before.positions - old @ (after.cell.array - before.cell.array)
        if self._may_be_wrapped:
            images = np.rint(new - old)
            move -= images @ after.cell.array
            self._square_moves += np.var(new - old - images, 0).max()
        return move if self._has_anchor else move - self._masses @ move / self._masses.sum()

    @property
    def is_ambiguous(self) -> bool:
        """Whether the frames are wrapped, and too far apart to tell which way an atom went."""
        return self._square_moves > TOO_FAR**2 * self._frames

    def uncertainty(self, atoms: np.ndarray) -> float:
        """Return the RMS uncertainty of these atoms in eV/Å, or NaN if the frames have none."""
        return math.sqrt(self._variances[atoms].mean() / self._frames)

    def curves(self, weights: Mapping[int, int]) -> Curves:
        """Return the mean over some species, whose units each count as often as its index's weight says."""
        factors = np.array([weights.get(index, 0) for index in range(len(self._sizes))])
        squares = np.einsum("blsg,s->blg", self._squares_by_group(), factors)
        walkers = int(self._sizes[factors > 0].sum())
        return Curves(self._lags, squares, self._counts, factors @ self._group_sizes, walkers)

    def charge_curves(self, charges: np.ndarray) -> tuple[Curves, Curves]:
        """Return those of the sum of the species' charges: if each unit went its own way, and as it is."""
        weights = charges * self._sizes
        weights = weights - weights.sum() * self._framework_shares()
        own, joint = self._squares_by_group().sum(3) @ charges**2, self._drifts @ weights @ weights
        first, second = (
            Curves(self._lags, each[..., None], self._counts, np.ones(1), 1) for each in (own, joint)
        )
        return first, second

    def bound_species(self) -> np.ndarray:
        """(species,) whether each one's units stay in place among themselves, up to the longest lag."""
        if not self._column:
            return np.zeros(len(self._sizes), bool)
        squares = self._squares[:, -1].sum(0).reshape(-1, GROUPS).sum(1)
        spread = squares / self._sizes - self._drifts[:, -1].sum(0).diagonal()
        return (spread < BOUND * self._counts[:, -1].sum()) & (self._sizes > 1)

    @property
    def _lags(self) -> np.ndarray:
        return self._spacing * np.array(list(self._column))

    @property
    def _group_sizes(self) -> np.ndarray:
        return np.bincount(self._group, minlength=self._squares.shape[2]).reshape(-1, GROUPS)

    def _squares_by_group(self) -> np.ndarray:
        """(blocks, lags, species, groups) the sums of (d - f)², with f the bound units' mean displacement."""
        shares = self._framework_shares()
        overlaps = self._drifts @ shares
        shifts = (overlaps @ shares)[..., None] - 2 * overlaps
        squares = self._squares.reshape(BLOCKS, len(self._column), len(self._sizes), GROUPS)
        return squares + shifts[..., None] * self._group_sizes

    def _framework_shares(self) -> np.ndarray:
        """(species,) the shares in the centre of mass that moves count from, or zeros for none."""
        masses = self.bound_species() * (self._members @ self._unit_masses)
        return masses / masses.sum() if masses.any() and not self._has_anchor else 0 * masses


def _centers_of_mass(species: Sequence[Species], masses: np.ndarray) -> tuple[csr_array, np.ndarray]:
    """Return the matrix (units, atoms) from the atoms' moves to the units', and each unit's mass."""
    atoms = np.concatenate([np.zeros(0, int), *(each.atoms.ravel() for each in species)])
    sizes = np.array([each.atoms.shape[1] for each in species for _ in each.atoms], int)
    unit = np.repeat(np.arange(len(sizes)), sizes)
    totals = np.bincount(unit, masses[atoms], len(sizes))
    return csr_array((masses[atoms] / totals[unit], (unit, atoms)), (len(sizes), len(masses))), totals


def _lags_on(level: int) -> range:
    """Return the lags in that level's frames. The level below has the shorter ones."""
    return range(KEPT // 2 + 1 if level else 1, KEPT + 1)


def in_basis_of(before: Atoms, atoms: Atoms) -> Atoms:
    """The frame with the cell vectors that continue those before. LAMMPS flips b to b - a as a cell tilts."""
    if not atoms.pbc.all() or np.array_equal(before.cell, atoms.cell):
        return atoms
    change = np.rint(before.cell.array @ np.linalg.inv(atoms.cell.array))
    if round(abs(np.linalg.det(change))) != 1:
        return atoms
    return Atoms(atoms.numbers, atoms.positions, cell=change @ atoms.cell.array, pbc=True)
