"""Mean squared displacements, and the diffusion constants in their slopes."""

from collections import deque
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from symmforce.backends.verlet import inverse_cell
from symmforce.workflows.analysis.series import BLOCKS, TOO_SHORT, Estimate, over_blocks

KEPT = 8  # frames on each level. Level n takes every 2ⁿ-th frame, so memory grows as the length's logarithm.
WINDOW = 3  # The slope is fitted from some lag up to about this many times as much,
SHORTEST_LAG = 0.5  # which is at least so many ps, after the atoms' free flight and first rattling,
LINEAR = 0.85, 1.15  # and the first at which log(displacement²) rises with log(lag) at a slope between these.
# Rattling adds a constant, which lowers that slope. So a slope above the first of these serves too, if the
# displacements rise at one rate in both halves of the window, to within the second.
RISING, STRAIGHT = 0.5, 0.1
BALLISTIC = 1.5  # At a steeper slope the atoms still fly freely.


class Displacements:
    """It is given `frames` frames in order, `spacing` ps apart.

    Moves are taken in fractions of the cell, so a barostat's scaling adds nothing, and relative to the
    centre of mass unless atoms are fixed. Positions that `md` did not write may be wrapped.
    """

    def __init__(self, example: Atoms, frames: int, spacing: float) -> None:
        self._numbers, element, sizes = np.unique(example.numbers, return_inverse=True, return_counts=True)
        self._shares = (element == np.arange(len(sizes))[:, None]) / sizes[:, None]
        has_center = len(example) > 1 and np.all(example.arrays.get("move_mask", True))
        self._center_shares = has_center * example.get_masses() / example.get_masses().sum()
        self._may_be_wrapped = "symmforce_energy" not in example.info
        self._frames, self._spacing = frames, spacing
        self._previous: Atoms | None = None
        self._position = np.zeros((len(example), 3))
        longest = frames // BLOCKS
        self._levels = [
            deque[np.ndarray](maxlen=KEPT) for _ in range(max(longest // (KEPT // 2), 1).bit_length())
        ]
        lags = {back << level for level in range(len(self._levels)) for back in _lags_on(level)}
        self._column = {lag: k for k, lag in enumerate(sorted(lag for lag in lags if lag <= longest))}
        self._sums = np.zeros((BLOCKS, len(self._column), len(sizes)))
        self._counts = np.zeros((BLOCKS, len(self._column), 1))

    def add(self, index: int, atoms: Atoms) -> None:
        if (previous := self._previous) is not None:
            self._position = self._position + self._move(previous, atoms)
        self._previous = atoms
        for level, kept in enumerate(self._levels):
            if index % (1 << level):
                break
            for back in _lags_on(level):
                if back <= len(kept) and (lag := back << level) in self._column:
                    place = (2 * index - lag) * BLOCKS // (2 * self._frames), self._column[lag]
                    self._sums[place] += self._shares @ np.square(self._position - kept[-back]).sum(1)
                    self._counts[place] += 1
            kept.append(self._position)

    def _move(self, before: Atoms, after: Atoms) -> np.ndarray:
        move = after.positions - before.positions
        if self._may_be_wrapped or not np.array_equal(before.cell, after.cell):
            old, new = (each.positions @ inverse_cell(each.cell.array, each.pbc) for each in (before, after))
            if self._may_be_wrapped:
                move -= np.rint(new - old) @ after.cell.array
            move -= old @ (after.cell.array - before.cell.array)
        return move - self._center_shares @ move

    def results(self) -> dict[str, Any]:
        lags = self._spacing * np.array(list(self._column))
        curves, diffusion = {}, {}
        for number, blocks in zip(self._numbers, (self._sums / self._counts).transpose(2, 0, 1), strict=True):
            value, error = over_blocks(blocks)
            curves[chemical_symbols[number]] = {"time": lags, "value": value, "error": error}
            diffusion[chemical_symbols[number]] = _diffusion(lags, blocks)
        return {"msd": curves, "diffusion": diffusion}


def _lags_on(level: int) -> range:
    """In that level's frames. The level below has the shorter ones."""
    return range(KEPT // 2 + 1 if level else 1, KEPT + 1)


def _diffusion(lags: np.ndarray, blocks: np.ndarray) -> dict[str, Any]:
    """Å²/ps, from the first window in which the displacements (blocks, lags) are linear, or else the last."""
    found = vars(Estimate(note=TOO_SHORT)) | {"window": None}
    mean = blocks.mean(0)
    starts = np.flatnonzero(lags * WINDOW <= lags.max(initial=0) * 1.001)
    for start in starts[lags[starts] >= min(SHORTEST_LAG, lags[starts].max(initial=0))]:
        window = slice(start, lags.searchsorted(WINDOW * lags[start] * 1.001))
        value, error = over_blocks(np.polyfit(lags[window], blocks[:, window].T, 1)[0] / 6)
        exponent = np.polyfit(np.log(lags[window]), np.log(mean[window] + 1e-30), 1)[0]
        points = [start, (start + window.stop - 1) // 2, window.stop - 1]
        early, late = np.diff(mean[points]) / np.diff(lags[points])
        is_straight = exponent > RISING and abs(early - late) < STRAIGHT * abs(late)
        is_linear = LINEAR[0] < exponent < LINEAR[1] or (is_straight and exponent < 1)
        estimate = Estimate(value, error, None if is_linear and lags[start] >= SHORTEST_LAG else TOO_SHORT)
        if exponent <= LINEAR[0] and not is_linear:
            estimate = Estimate(
                value, error, f"the atoms are bound, or {TOO_SHORT}; the value is an upper limit"
            )
        if exponent > BALLISTIC:
            estimate = Estimate(note=f"{TOO_SHORT}: the atoms still fly freely")
        found = vars(estimate) | {"window": lags[window][[0, -1]]}
        if is_linear:
            break
    return found
