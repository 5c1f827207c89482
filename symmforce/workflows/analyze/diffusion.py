"""Mean squared displacements, and the diffusion constants in their slopes."""

import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols

from symmforce.backends.verlet import inverse_cell
from symmforce.data.geometry import filled_directions
from symmforce.dynamics.start import free_directions
from symmforce.results import Estimate
from symmforce.workflows.analyze.results import TOO_SHORT, Curve, Diffusion
from symmforce.workflows.analyze.series import BLOCKS

KEPT = 8  # frames on each level. Level n takes every 2ⁿ-th frame, so memory grows as the length's logarithm.
LONGEST_LAG = 0.4  # of the run
GROUPS = 16  # of an element's atoms, whose scatter gives an error bar
WINDOW = 3  # The slope is fitted from some lag up to about this many times as much,
SHORTEST_LAG = 0.5  # which is at least SHORTEST_LAG ps, after the atoms' free flight.
# Slopes of log(displacement²) against log(lag): the least of atoms that are not bound, the range of a random
# walk, and the least of free flight.
RISING, LINEAR, BALLISTIC = 0.85, (0.95, 1.15), 1.5
# Mean squared displacements in Å². Below the first an atom only rattles. An atom of a liquid has left its
# neighbours at the second. In a solid atoms often jump back, and so need the several jumps of the third.
BOUND, LEFT_ITS_CAGE, SEVERAL_JUMPS = 1.0, 1.5, 9.0
TOO_FAR = 0.2  # of the cell: an RMS move between frames at which wrapped positions are ambiguous
COLLECTIVE_PRECISION = 0.15  # as a share of the charges' collective diffusion
# The error of a jump's barrier is about the work of an atom's uncertainty over this many Å.
JUMP_LENGTH = 0.25
YEH_HUMMER = 2.837297  # for a cube; J. Phys. Chem. B 108, 15873 (2004)


class Displacements:
    """It is given `frames` frames in order, `spacing` ps apart.

    Moves are taken in fractions of the cell, so a barostat's scaling adds nothing. They count from the fixed
    atoms if there are any, or from the elements that stay bound, or else from the centre of mass.
    """

    def __init__(self, example: Atoms, frames: int, spacing: float, may_be_wrapped: bool) -> None:
        is_free = free_directions(example).any(1)
        self._dimensions = int(filled_directions(example).sum())
        self._has_anchor = len(example) == 1 or not free_directions(example).all()
        self._free = np.flatnonzero(is_free)
        numbers, self._element, self._sizes = np.unique(
            example.numbers[is_free], return_inverse=True, return_counts=True
        )
        self.symbols = [chemical_symbols[number] for number in numbers]
        self._variances = np.zeros(len(numbers))  # squared uncertainties, summed over atoms and frames
        self._masses = example.get_masses()[is_free]
        self._members = (self._element == np.arange(len(self._sizes))[:, None]).astype(float)
        rank = (self._members.cumsum(1) * self._members).sum(0).astype(int) - 1
        self._group = GROUPS * self._element + GROUPS * rank // self._sizes[self._element]
        self._frames, self._spacing, self._may_be_wrapped = frames, spacing, may_be_wrapped
        self._previous: Atoms | None = None
        self._position = np.zeros((len(self._free), 3))
        self._square_moves = 0.0  # in fractions of the cell, summed over the frames
        longest = int(LONGEST_LAG * frames)
        self._levels = [
            deque[np.ndarray](maxlen=KEPT) for _ in range(max(longest // (KEPT // 2), 1).bit_length())
        ]
        lags = {back << level for level in range(len(self._levels)) for back in _lags_on(level)}
        self._column = {lag: k for k, lag in enumerate(sorted(lag for lag in lags if lag <= longest))}
        shape = (BLOCKS, len(self._column))
        elements = len(self._sizes)
        self._counts = np.zeros(shape)
        self._squares = np.zeros((*shape, elements * GROUPS))  # summed over each group's atoms
        self._drifts = np.zeros((*shape, elements, elements))  # products of the elements' mean displacements

    def add(self, index: int, atoms: Atoms) -> None:
        uncertainty = atoms.arrays.get("symmforce_uncertainty", np.full(len(atoms), np.nan))
        self._variances += self._members @ uncertainty[self._free] ** 2
        if self._previous is not None:
            atoms = _in_basis_of(self._previous, atoms)
            self._position = self._position + self._move(self._previous, atoms)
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
        move = move[self._free]
        return move if self._has_anchor else move - self._masses @ move / self._masses.sum()

    def results(self, temperature: float | None) -> tuple[dict[str, Curve], dict[str, Diffusion], bool]:
        """The curves and the diffusion of each element, and whether all of them flow as a liquid does."""
        symbols = self.symbols
        if not self._dimensions:
            return {}, dict.fromkeys(symbols, Diffusion(note="a lone molecule or cluster has none")), False
        if self._square_moves > TOO_FAR**2 * self._frames:
            note = "the frames are too far apart to unwrap; write them more often, or unwrapped"
            return {}, dict.fromkeys(symbols, Diffusion(note=note)), False
        lags, (squares, group_sizes, is_bound) = self._lags, self._squares_by_group()
        barrier_errors = JUMP_LENGTH * np.sqrt(self._variances / (self._frames * self._sizes))
        curves, diffusion = {}, {}
        for element, symbol in enumerate(symbols):
            curve = _Curves(lags, squares[:, :, element], self._counts, group_sizes[element])
            curves[symbol] = Curve(curve.mean, curve.error(np.eye(len(lags))), time=lags)
            least = SEVERAL_JUMPS if is_bound.any() else LEFT_ITS_CAGE
            found = _diffusion(curve, least, self._dimensions, self._frames * self._spacing)
            if temperature and found.note is None and found.value and np.isfinite(barrier_errors[element]):
                found = replace(
                    found, model_error=found.value * barrier_errors[element] / (units.kB * temperature)
                )
            diffusion[symbol] = found
        flows = not is_bound.any() and all(each.note is None for each in diffusion.values())
        return curves, diffusion, flows

    @property
    def _lags(self) -> np.ndarray:
        return self._spacing * np.array(list(self._column))

    def _squares_by_group(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(blocks, lags, elements, groups) sums, (elements, groups) atoms, and which elements are bound."""
        group_sizes = np.bincount(self._group, minlength=self._squares.shape[2]).reshape(-1, GROUPS)
        squares = self._squares.reshape(BLOCKS, len(self._column), len(self._sizes), GROUPS)
        is_bound = self._bound_elements(squares)
        return squares + self._shift_to_framework(is_bound)[..., None] * group_sizes, group_sizes, is_bound

    def collective_share(self, charges: np.ndarray, latest: float) -> Estimate:
        """How far the sum of these charges moves, over how far it would if each ion went its own way.

        That sum is a single random walker. So the window is the last up to the lag `latest` that is precise.
        """
        (squares, _, is_bound) = self._squares_by_group()
        lags = self._lags
        duration = self._frames * self._spacing
        weights = charges * self._sizes
        weights = weights - weights.sum() * self._framework_shares(is_bound)
        own, joint = squares.sum(3) @ charges**2, self._drifts @ weights @ weights
        curves = [_Curves(lags, each[..., None], self._counts, np.ones(1, int)) for each in (own, joint)]
        starts = np.flatnonzero((lags >= SHORTEST_LAG) & (lags <= latest)).tolist()
        fits = [[_fit(curve, start, self._dimensions, duration) for curve in curves] for start in starts]
        precise = [pair for pair in fits if pair[1].error < COLLECTIVE_PRECISION * pair[1].value]
        alone, together = precise[-1] if precise else fits[0]
        return Estimate(together.value / alone.value, together.error / alone.value)

    def _bound_elements(self, squares: np.ndarray) -> np.ndarray:
        """(elements,) whether each one's atoms stay in place among themselves, up to the longest lag."""
        if not self._column:
            return np.zeros(len(self._sizes), bool)
        spread = squares[:, -1].sum((0, 2)) / self._sizes - self._drifts[:, -1].sum(0).diagonal()
        return (spread < BOUND * self._counts[:, -1].sum()) & (self._sizes > 1)

    def _shift_to_framework(self, is_bound: np.ndarray) -> np.ndarray:
        """(blocks, lags, elements) ⟨(d - f)²⟩ - ⟨d²⟩, with f the bound atoms' mean displacement."""
        shares = self._framework_shares(is_bound)
        overlaps = self._drifts @ shares
        return (overlaps @ shares)[..., None] - 2 * overlaps

    def _framework_shares(self, is_bound: np.ndarray) -> np.ndarray:
        """(elements,) the shares in the centre of mass that moves count from, or zeros for none."""
        masses = is_bound * (self._members @ self._masses)
        return masses / masses.sum() if masses.any() and not self._has_anchor else 0 * masses


def _lags_on(level: int) -> range:
    """In that level's frames. The level below has the shorter ones."""
    return range(KEPT // 2 + 1 if level else 1, KEPT + 1)


def _in_basis_of(before: Atoms, atoms: Atoms) -> Atoms:
    """The frame with the cell vectors that continue those before. LAMMPS flips b to b - a as a cell tilts."""
    if not atoms.pbc.all() or np.array_equal(before.cell, atoms.cell):
        return atoms
    change = np.rint(before.cell.array @ np.linalg.inv(atoms.cell.array))
    if round(abs(np.linalg.det(change))) != 1:
        return atoms
    return Atoms(atoms.numbers, atoms.positions, cell=change @ atoms.cell.array, pbc=True)


class _Curves:
    """One element's mean squared displacement: in all, in each stretch of the run, and in each group."""

    def __init__(
        self, lags: np.ndarray, squares: np.ndarray, counts: np.ndarray, group_sizes: np.ndarray
    ) -> None:
        self.lags, self.atoms = lags, int(group_sizes.sum())
        self.mean = squares.sum((0, 2)) / counts.sum(0) / self.atoms
        is_filled = group_sizes > 0
        by_group = squares.sum(0).T[is_filled] / counts.sum(0) / group_sizes[is_filled, None]
        by_block = squares.sum(2) / np.where(counts > 0, counts, np.nan) / self.atoms
        self._parts = [parts for parts in (by_group, by_block) if len(parts) > 1]

    def error(self, weights: np.ndarray) -> np.ndarray:
        """Of sums over the lags with weights (sums, lags), from whichever parts scatter more."""
        errors = np.zeros(len(weights))
        for parts in self._parts:
            is_known = np.isfinite(parts).all(0)
            scatter = (np.nan_to_num(parts) @ weights.T).std(0, ddof=1) / math.sqrt(len(parts))
            errors = np.maximum(errors, scatter * ~weights[:, ~is_known].any(1))
        return errors


class _Fit(NamedTuple):
    """A straight line through one window of lags."""

    value: float  # Å²/ps
    error: float
    window: tuple[float, float]
    reached: float  # Å², at the first lag
    exponent: float  # the slope of log(displacement²) against log(lag)


def _fit(curve: _Curves, start: int, dimensions: int, duration: float) -> _Fit:
    lags, mean = curve.lags, curve.mean
    window = slice(start, lags.searchsorted(1.001 * WINDOW * lags[start]))
    first, last = lags[window][[0, -1]].tolist()
    weights = np.zeros(len(lags))
    weights[window] = np.linalg.pinv(np.vander(lags[window], 2))[0] / (2 * dimensions)
    value = float(weights @ mean)
    # Independent random walkers scatter this much, which few atoms or stretches may fail to show.
    of_walkers = abs(value) * math.sqrt(2 * (first + last) / (dimensions * curve.atoms * duration))
    error = max(float(curve.error(weights[None])[0]), of_walkers)
    exponent = np.polyfit(np.log(lags[window]), np.log(mean[window].clip(1e-30)), 1)[0]
    return _Fit(value, error, (first, last), mean[start], exponent)


def _diffusion(curve: _Curves, least: float, dimensions: int, duration: float) -> Diffusion:
    """From the first window after several jumps or else the last, if that begins past `least` Å²."""
    lags = curve.lags
    starts = np.flatnonzero((lags >= SHORTEST_LAG) & (WINDOW * lags <= 1.001 * lags.max(initial=0)))
    if not (fits := [_fit(curve, start, dimensions, duration) for start in starts.tolist()]):
        return Diffusion(note=TOO_SHORT)
    late = next((fit for fit in fits if fit.reached >= SEVERAL_JUMPS and fit.exponent < LINEAR[1]), fits[-1])
    if curve.mean[-1] < 2 * BOUND and late.exponent < RISING:
        note = f"the atoms are bound, or {TOO_SHORT}; the value is an upper limit"
        return Diffusion(max(late.value, 0) + 2 * late.error, late.error, note, late.window)
    if late.exponent > BALLISTIC:
        return Diffusion(note=f"{TOO_SHORT}: the atoms still fly freely")
    if late.reached < least:
        needed = late.window[0] * least / late.reached * WINDOW / LONGEST_LAG
        return Diffusion(note=f"{TOO_SHORT}: the atoms need at least {needed:.2g} ps to move far enough")
    # Atoms that never jump back give the same slope sooner, where it is more precise.
    for fit in fits[: fits.index(late)]:
        is_linear = fit.reached >= LEFT_ITS_CAGE and LINEAR[0] < fit.exponent < LINEAR[1]
        if is_linear and abs(fit.value - late.value) < 2 * late.error:
            return Diffusion(fit.value, fit.error, None, fit.window)
    return Diffusion(late.value, late.error, None, late.window)


def in_infinite_cell(diffusion: Estimate, viscosity: Estimate, temperature: float, volume: float) -> Estimate:
    """A liquid flows back through the images of a periodic cell, which slows diffusion by kT·ξ / (6π·η·L)."""
    if not (viscosity.value and viscosity.error and diffusion.value and diffusion.error):
        return Estimate(note=f"it needs the viscosity, and {viscosity.note}")
    square_metres_per_second = (
        units._k * temperature * YEH_HUMMER / (6e-13 * math.pi * viscosity.value * volume ** (1 / 3))
    )
    correction = 1e8 * square_metres_per_second
    error = math.hypot(diffusion.error, correction * viscosity.error / viscosity.value)
    return Estimate(diffusion.value + correction, error)
