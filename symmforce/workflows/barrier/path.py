"""A first path through given structures, on which no bond is stretched and no atoms meet needlessly.

A straight line would shorten every bond that turns. So a molecule takes the shortest way in the coordinates

    q = exp(-1.7·(r / r₀ - 1)) + 0.01·r₀ / r

of its distances r, with r₀ the covalent radii (Zhu, Thompson and Martínez, J. Chem. Phys. 150, 164103). That
way would break one bond before another forms, so it is led through a shape in which both are half made.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.optimize import minimize
from scipy.sparse import csr_array

from symmforce.data.bonds import STEEPNESS, Bonds, bond_order
from symmforce.data.neighbors import find_neighbors
from symmforce.dynamics.start import free_directions, is_free_molecule
from symmforce.errors import InputError
from symmforce.workflows.barrier.lattice import SAME_SITE
from symmforce.workflows.structures import Plausibility, moved_to

IMAGE_SPACING = 0.5  # Å
FEWEST_IMAGES = 5
MOST_IMAGES = 15
RATTLE = 0.1  # Å, which lets a path go round an atom that it meets head on
TRIES = 3  # The path is shortened from this many rattled lines, since it may go round either way.
REACH = 5.0  # Å. A longer distance hardly counts.
HALF_MADE = 1.35  # A bond that breaks or forms is about this many times its length at the saddle.
TAIL = 0.01
FRICTION = 1e-3  # A move of 1 Å² counts as this much, so that atoms make no detours through empty space.


def interpolated(given: Sequence[Atoms], images: int | None) -> list[Atoms]:
    """Return a path through the given structures, with at least this many images between its ends."""
    lengths = np.array([np.linalg.norm(b.positions - a.positions) for a, b in pairwise(given)])
    wanted = np.clip(math.ceil(lengths.sum() / IMAGE_SPACING), FEWEST_IMAGES, MOST_IMAGES)
    steps = np.ones(len(lengths), int)
    while steps.sum() <= (images or wanted // 2 * 2 + 1):
        steps[(lengths / steps).argmax()] += 1
    path = [given[0]]
    for (first, last), count in zip(pairwise(given), steps.tolist(), strict=True):
        path += _between(first, last, count, is_whole=len(given) == 2)[1:]
    return path


def _between(first: Atoms, last: Atoms, steps: int, is_whole: bool) -> list[Atoms]:
    line = np.linspace(first.positions, last.positions, steps + 1)
    is_moving = np.linalg.norm(line[-1] - line[0], axis=1) > SAME_SITE
    has_bonds = any(is_moving[Bonds.of(end).center].any() for end in (first, last))
    is_unphysical = Plausibility([first, last])
    overlaps = any(is_unphysical(moved_to(first, positions)) for positions in line[1:-1])
    if steps > 1 and (is_free_molecule(first) or has_bonds or overlaps):
        is_free = free_directions(first) & (is_moving[:, None] | is_free_molecule(first))
        rattles = np.random.default_rng(0).normal(0, RATTLE, (TRIES, 1, *line.shape[1:])) * is_free
        bulge = np.sin(np.linspace(0, np.pi, steps + 1))[:, None, None]
        before, after = Bonds.of(first).pairs(), Bonds.of(last).pairs()
        is_concerted = is_whole and is_free_molecule(first) and before - after and after - before
        measure = _Measure(
            first, line + bulge * rattles[0], is_free, before ^ after if is_concerted else set()
        )
        line = min((measure.shortened(line + bulge * each) for each in rattles), key=lambda x: measure(x)[0])
    return [moved_to(first, positions) for positions in line]


class _Measure:
    """The sum of a path's squared steps in the coordinates q, whose minimum is an evenly spaced geodesic."""

    def __init__(
        self, example: Atoms, line: np.ndarray, is_free: np.ndarray, changing: set[tuple[int, int]]
    ) -> None:
        self._is_free = is_free
        pairs = np.concatenate([_pairs(moved_to(example, each), is_free.sum(1) > 0) for each in line])
        center, neighbor, *shifts = np.unique(pairs, axis=0).T
        self._is_changing = np.array([pair in changing for pair in zip(center, neighbor, strict=True)], bool)
        self._offsets = np.transpose(shifts) @ example.cell.array
        self._radii = covalent_radii[example.numbers[center]] + covalent_radii[example.numbers[neighbor]]
        rows, signs = np.tile(np.arange(len(center)), 2), np.repeat([-1.0, 1.0], len(center))
        self._differences = csr_array(
            (signs, (rows, np.append(center, neighbor))), (len(center), len(example))
        )

    def __call__(self, path: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the measure and its gradient. Points halfway between the images count too."""
        halves = np.arange(2 * len(path) - 1) / 2
        weights = np.maximum(0, 1 - abs(halves[:, None] - np.arange(len(path))))
        points = np.einsum("pi,iax->apx", weights, path)
        vectors = (self._differences @ points.reshape(len(points), -1)).reshape(-1, len(halves), 3)
        vectors += self._offsets[:, None]
        distances = np.linalg.norm(vectors, axis=2)
        scaled = distances / self._radii[:, None]
        decay = bond_order(scaled)
        steps = np.diff(decay + TAIL / scaled, axis=1)
        by_coordinate = -2 * np.diff(steps, axis=1, prepend=0, append=0)
        by_distance = by_coordinate * -(STEEPNESS * decay + TAIL / scaled**2) / self._radii[:, None]
        middle = 2 * (len(path) // 2)
        excess = (scaled[:, middle] - HALF_MADE) * self._is_changing
        by_distance[:, middle] += 2 * excess / self._radii
        by_vector = (by_distance / distances)[..., None] * vectors
        by_point = (self._differences.T @ by_vector.reshape(len(vectors), -1)).reshape(points.shape)
        moves = np.diff(path, axis=0)
        by_move = -2 * FRICTION * np.diff(moves, axis=0, prepend=0, append=0)
        measure = np.vdot(steps, steps) + excess @ excess + FRICTION * np.vdot(moves, moves)
        return float(measure), np.einsum("pi,apx->iax", weights, by_point) + by_move

    def shortened(self, path: np.ndarray) -> np.ndarray:
        path = path.copy()

        def measure(free: np.ndarray) -> tuple[float, np.ndarray]:
            path[1:-1, self._is_free] = free.reshape(len(path) - 2, -1)
            value, gradient = self(path)
            return value, gradient[1:-1, self._is_free].ravel()

        if self._is_free.any():
            start = path[1:-1, self._is_free].ravel()
            measure(minimize(measure, start, jac=True, method="L-BFGS-B", options={"maxiter": 300}).x)
        return path


def _pairs(atoms: Atoms, is_moving: np.ndarray) -> np.ndarray:
    """(pairs, 5) two atoms within reach of which one moves, and the cells between them."""
    try:
        center, neighbor, vectors = find_neighbors(atoms, REACH)
    except InputError:  # Two atoms coincide here, and the other images have the same pairs.
        return np.zeros((0, 5), int)
    offsets = vectors - atoms.positions[neighbor] + atoms.positions[center]
    shifts = np.rint(atoms.cell.complete().scaled_positions(offsets)).astype(int)
    is_kept = (center < neighbor) & (is_moving[center] | is_moving[neighbor])
    return np.column_stack([center, neighbor, shifts])[is_kept]
