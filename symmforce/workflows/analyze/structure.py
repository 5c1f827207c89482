"""Radial distributions, coordination numbers and the chemical short-range order."""

import math
from itertools import combinations, combinations_with_replacement
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks

from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.trajectory import COMMITTEE_KEY
from symmforce.inference.committee import scatter
from symmforce.workflows.analyze.results import TOO_SHORT, Coordination, Curve, Shell
from symmforce.workflows.analyze.series import BLOCKS, over_blocks

BIN = 0.025  # Å
LEAST_REACH, MOST_REACH = 5.0, 8.0  # Å. Between them, the distributions go out to half of the cell's width.
SAMPLE_ATOMS = 300_000  # in all frames that are counted, unless that leaves too few frames
SMOOTHING = 0.08  # Å, before a minimum is looked for
# A gap lies below these shares of the distribution's mean level and of the peak before it, and the
# distribution rises from it by the last share of that level.
GAP_OF_LEVEL, GAP_OF_PEAK, LEAST_RISE = 1.1, 0.7, 0.04
SHELLS = 3  # of the short-range order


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
        """α = 1 - P(b beside a) / P(b), for the shells between the minima of all atoms' distribution.

        A member of the committee weighs each frame by exp(-δE/kT), which gives the model's error.
        """
        total = self._counts.sum(0)
        smooth = gaussian_filter1d(total.sum((0, 1)) / np.arange(1, self._bins + 1) ** 2, SMOOTHING / BIN)
        ends = find_peaks(-smooth, prominence=LEAST_RISE * smooth[self._bins // 2 :].mean())[0][:SHELLS] + 1
        if not len(ends):
            return {}
        others = self._sizes / (self._sizes.sum() - 1)

        def order_of(counts: np.ndarray) -> np.ndarray:
            """(..., elements, elements, shells)"""
            in_shells = np.add.reduceat(counts[..., : ends[-1]], [0, *ends[:-1]], -1)
            order = 1 - in_shells / in_shells.sum(-2, keepdims=True).clip(1e-9) / others[:, None]
            return (order + order.swapaxes(-2, -3)) / 2

        values, errors = over_blocks(order_of(self._counts))
        model_errors = None
        if temperature and len(self._changes) == self._samples.sum():
            shifts = self._weighted_counts - np.multiply.outer(np.mean(self._changes, 0), total)
            model_errors = scatter(order_of(total - shifts / (units.kB * temperature)) - order_of(total))
        note = TOO_SHORT if self._blocks < BLOCKS else None
        return {
            self._name(a, b): [
                Shell(
                    values[a, b, k],
                    errors[a, b, k],
                    note,
                    end * BIN,
                    model_error=None if model_errors is None else model_errors[a, b, k],
                )
                for k, end in enumerate(ends)
            ]
            for a, b in combinations(range(len(self._sizes)), 2)
        }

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
