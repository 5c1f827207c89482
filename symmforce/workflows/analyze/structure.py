"""Radial distributions and coordination numbers, and the shells that the short-range order is counted in."""

import math
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from symmforce.data.geometry import filled_directions
from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.trajectory import COMMITTEE_KEY
from symmforce.workflows.analyze.order import (
    BIN,
    LEAST_RISE,
    SMOOTHING,
    Occupancies,
    Shells,
    shell_ends,
    short_range_order,
)
from symmforce.workflows.analyze.results import TOO_SHORT, Coordination, Curve, Shell
from symmforce.workflows.analyze.series import BLOCKS, over_blocks

LEAST_REACH, MOST_REACH = 5.0, 8.0  # Å. Between them, the distributions go out to half of the cell's width.
SAMPLE_ATOMS = 300_000  # in all frames that are counted, unless that leaves too few frames
GAP_OF_LEVEL = 1.1  # A gap lies below this many times the distribution's mean level,
GAP_OF_PEAK = 0.7  # and below this share of the peak before it.


class RadialDistributions:
    """It is given `frames` frames in order, and counts the pairs in an even sample of them."""

    def __init__(self, example: Atoms, frames: int) -> None:
        self._numbers, self._element, self._sizes = np.unique(
            example.numbers, return_inverse=True, return_counts=True
        )
        widths = 1 / np.linalg.norm(example.cell.reciprocal()[example.pbc], axis=1)
        self._bins = int(np.clip(widths.min(initial=np.inf) / 2, LEAST_REACH, MOST_REACH) / BIN)
        self._frames, self._blocks = frames, min(BLOCKS, frames)
        self._stride = max(1, min(frames * len(example) // SAMPLE_ATOMS, frames // BLOCKS))
        self._counts = np.zeros((self._blocks, len(self._sizes), len(self._sizes), self._bins))
        self._samples, self._inverse_volumes = np.zeros((2, self._blocks))
        self._changes: list[np.ndarray] = []  # of the energy by each draw of the committee, in each frame
        self._weighted_counts: Any = 0.0  # (draws, elements, elements, bins) the counts, times those
        has_order = len(self._sizes) > 1 and filled_directions(example).any()
        self._occupancies = Occupancies(self._element) if has_order else None

    def add(self, index: int, atoms: Atoms) -> None:
        if index % self._stride:
            return
        block, reach = index * self._blocks // self._frames, self._bins * BIN
        center, neighbor, vectors = find_neighbors(atoms, reach)
        bins = np.minimum(np.sqrt(np.einsum("ex,ex->e", vectors, vectors)) / BIN, self._bins - 1).astype(int)
        pair = self._element[center] * len(self._sizes) + self._element[neighbor]
        counts = np.bincount(pair * self._bins + bins, minlength=self._counts[block].size)
        self._counts[block].flat += counts
        if COMMITTEE_KEY in atoms.info:
            self._changes.append(atoms.info[COMMITTEE_KEY])
            self._weighted_counts += np.multiply.outer(
                self._changes[-1], counts.reshape(self._counts.shape[1:])
            )
        if self._occupancies:
            self._occupancies.add(atoms)
        self._samples[block] += 1
        # Without a volume, the ball that the distributions reach stands in.
        self._inverse_volumes[block] += 1 / (
            atoms.cell.volume if atoms.pbc.all() else 4 / 3 * math.pi * reach**3
        )

    def results(self) -> tuple[dict[str, Curve], dict[str, Coordination]]:
        edges = BIN * np.arange(self._bins + 1)
        shells = 4 / 3 * math.pi * np.diff(edges**3)
        distributions, coordination = {}, {}
        for a, b in combinations_with_replacement(range(len(self._sizes)), 2):
            pairs = self._sizes[a] * (self._sizes[b] - (a == b))
            if not pairs:
                continue
            value, error = over_blocks(
                self._counts[:, a, b] / (pairs * self._inverse_volumes[:, None] * shells)
            )
            distributions[self._name(a, b)] = Curve(value, error, r=edges[1:] - BIN / 2)
            end = _end_of_first_shell(value)
            for center, other in dict.fromkeys([(a, b), (b, a)]):
                within = self._counts[:, a, b, :end].sum(1) / (self._samples * self._sizes[center])
                shell = Coordination(note="the distribution has no first minimum")
                if end is not None:
                    note = TOO_SHORT if self._blocks < BLOCKS else None
                    shell = Coordination(*over_blocks(within), note, end * BIN)
                coordination[self._name(center, other)] = shell
        return distributions, coordination

    def short_range_order(self, temperature: float | None) -> dict[str, list[Shell]]:
        if not self._occupancies:
            return {}
        changes = np.array(self._changes) if len(self._changes) == self._samples.sum() else None
        shells = self._occupancies.shells(changes) or self._shells_of_a_liquid(changes)
        return short_range_order(shells, self._numbers, temperature) if shells and len(shells.radii) else {}

    def _shells_of_a_liquid(self, changes: np.ndarray | None) -> Shells | None:
        """Without sites, the shells lie between the minima of all atoms' distribution."""
        total = self._counts.sum(0)
        if not len(ends := shell_ends(total.sum((0, 1)))):
            return None

        def in_shells(counts: np.ndarray) -> np.ndarray:
            return np.add.reduceat(counts[..., : ends[-1]], [0, *ends[:-1]], -1)

        shifts = None
        if changes is not None:
            shifts = in_shells(self._weighted_counts - np.multiply.outer(changes.mean(0), total))
        return Shells(BIN * ends, self._sizes, in_shells(self._counts), shifts)

    def _name(self, *elements: int) -> str:
        return "-".join(chemical_symbols[self._numbers[element]] for element in elements)


def _end_of_first_shell(distribution: np.ndarray) -> int | None:
    """The bin of the first minimum that is a gap between shells, and not a dip that heat would fill."""
    smooth = gaussian_filter1d(distribution, SMOOTHING / BIN, mode="nearest")
    if not smooth.any():
        return None
    first = int(np.argmax(smooth > 0))
    level = np.average(smooth[first:], weights=np.arange(first, len(smooth)) ** 2 + 1)
    peak = np.maximum.accumulate(smooth)
    minima, _ = find_peaks(-smooth, prominence=LEAST_RISE * level)
    for index in minima:
        if peak[index] > level / 2 and smooth[index] < min(GAP_OF_LEVEL * level, GAP_OF_PEAK * peak[index]):
            return int(index) + 1
    is_empty = (smooth == 0) & (peak > 0)  # In a small molecule, no other shell may follow.
    return int(is_empty.argmax()) + 1 if is_empty.any() else None
