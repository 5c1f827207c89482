"""The chemical short-range order, as Warren and Cowley's α = 1 - P(b beside a) / P(b) in each shell.

Heat blurs the shells of a crystal into each other, so they are those of its sites. Elements that keep to
sublattices of their own do not dilute each other: each share counts within the pair's sublattices.
"""

from array import array
from itertools import combinations
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks
from scipy.sparse.csgraph import connected_components

from symmforce.data.neighbors import find_neighbors
from symmforce.data.sites import SiteFinder
from symmforce.inference.committee import scatter
from symmforce.workflows.analyze.displacements import in_basis_of
from symmforce.workflows.analyze.results import TOO_SHORT, Shell
from symmforce.workflows.analyze.series import BLOCKS, over_blocks

BIN = 0.025  # Å
SMOOTHING = 0.08  # Å, before a minimum is looked for
LEAST_RISE = 0.04  # A distribution rises from a gap by this share of its mean level.
SHELLS = 3  # These many are given for each pair.
REACH = 8.0  # Å, of the shells of a crystal
SITE_RADIUS = 0.45  # An atom is on a site within this share of the usual distance between neighbours.
ON_SITES = 0.9  # An element has sites if this share of its atoms is on one.
SCARCE = 0.05  # Pairs that are under this share of those expected are absent from a shell.


class Shells(NamedTuple):
    """The pairs in each shell, as (..., elements, elements, shells)."""

    radii: np.ndarray  # (shells,) Å, at which each ends
    sizes: np.ndarray  # (elements,) the atoms that are counted
    by_block: np.ndarray  # summed over each stretch of the run
    shifts: np.ndarray | None  # eV, for each draw of the committee: Σ (δE - its mean) · pairs


def shell_ends(counts: np.ndarray) -> np.ndarray:
    """Return the bins at which the shells of a histogram of distances end."""
    smooth = gaussian_filter1d(counts / np.arange(1, len(counts) + 1) ** 2, SMOOTHING / BIN)
    return find_peaks(-smooth, prominence=LEAST_RISE * smooth[len(counts) // 2 :].mean())[0] + 1


class Occupancies:
    """It is shown frames in order. The sites start as the first one's atoms, and go to their means."""

    def __init__(self, element: np.ndarray) -> None:
        self._element = element
        self._sites: Atoms | None = None
        self._occupants = array("b")  # each frame's element on each site, or -1
        self._frames = 0
        self._summed_cells = np.zeros((3, 3))

    def add(self, atoms: Atoms) -> None:
        if self._sites is None:
            self._sites = self._first_sites(atoms)
        atoms = in_basis_of(self._sites, atoms)
        positions = atoms.cell.complete().scaled_positions(atoms.positions) @ self._sites.cell.complete()
        for _ in range(2):  # The crystal may have drifted.
            site, offsets = self._finder(positions - self._drift, atoms.numbers)
            drift = offsets.sum(0) / max(1, np.sum(site >= 0))
            self._drift += drift
        nearest_first = np.argsort(np.linalg.norm(offsets, axis=1))
        taken, first = np.unique(site[nearest_first], return_index=True)
        taken, placed = taken[taken >= 0], nearest_first[first[taken >= 0]]
        self._offsets[taken] += offsets[placed] - drift
        self._visits[taken] += 1
        occupants = np.full(len(site), -1, np.int8)
        occupants[taken] = self._element[placed]
        self._occupants.frombytes(occupants.tobytes())
        self._frames += 1
        self._summed_cells += atoms.cell.complete().array
        if self._frames.bit_count() == 1:
            self._move_sites()

    def _first_sites(self, atoms: Atoms) -> Atoms:
        sites = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
        center, _, vectors = find_neighbors(sites, REACH / 2)
        distances = np.linalg.norm(vectors, axis=1)
        nearest = np.full(len(sites), REACH / 2)
        np.minimum.at(nearest, center, distances)
        # In a hot crystal the nearest neighbour is well inside the first shell, so its mean radius is taken.
        first_shell = distances[distances < 1.3 * nearest[center]]
        self._radius = SITE_RADIUS * (float(np.median(first_shell)) if len(first_shell) else REACH / 2)
        self._drift, self._offsets, self._visits = (
            np.zeros(3),
            np.zeros((len(sites), 3)),
            np.zeros(len(sites)),
        )
        self._finder = SiteFinder(sites, self._radius, by_element=False)
        return sites

    def _move_sites(self) -> None:
        assert self._sites is not None
        self._sites.positions += self._offsets / np.maximum(self._visits, 1)[:, None]
        self._offsets[:] = 0
        self._finder = SiteFinder(self._sites, self._radius, by_element=False)

    def shells(self, changes: np.ndarray | None) -> Shells | None:
        """Return None unless two elements have sites. `changes` (frames, draws) are the committee's δE."""
        assert self._sites is not None
        self._move_sites()
        occupants, atoms = np.reshape(self._occupants, (self._frames, -1)), np.bincount(self._element)
        placed = np.array([np.count_nonzero(occupants == each) for each in range(len(atoms))]) / len(
            occupants
        )
        has_sites = placed > ON_SITES * atoms
        if has_sites.sum() < 2:
            return None
        occupants = np.where(np.append(has_sites, False)[occupants], occupants, np.int8(len(atoms)))
        is_kept = (occupants < len(atoms)).mean(0) > 0.5
        sites, occupants = self._sites[is_kept], occupants[:, is_kept]
        sites.set_cell(self._summed_cells / len(occupants), scale_atoms=True)
        center, neighbor, vectors = find_neighbors(sites, REACH)
        bins = (np.linalg.norm(vectors, axis=1) / BIN).astype(int)
        histogram = np.bincount(bins, minlength=round(REACH / BIN))
        ends = shell_ends(np.append(histogram, histogram.max()))  # The gap before the reach ends a shell too.
        shell = ends.searchsorted(bins, "right")
        is_counted = (shell < len(ends)) & (center != neighbor)
        center, neighbor, shell = center[is_counted], neighbor[is_counted], shell[is_counted]
        shape = len(atoms) + 1, len(atoms) + 1, len(ends)
        blocks, draws = min(BLOCKS, len(occupants)), 0 if changes is None else changes.shape[1]
        by_block, shifts = np.zeros((blocks, *shape)), np.zeros((draws, *shape))
        for frame, own in enumerate(occupants):
            pairs = (own[center].astype(int) * shape[1] + own[neighbor]) * shape[2] + shell
            counts = np.bincount(pairs, minlength=np.prod(shape)).reshape(shape)
            by_block[frame * blocks // len(occupants)] += counts
            if changes is not None:
                shifts += np.multiply.outer(changes[frame] - changes.mean(0), counts)
        return Shells(
            BIN * ends, atoms * has_sites, by_block[:, :-1, :-1], shifts[:, :-1, :-1] if draws else None
        )


def short_range_order(
    shells: Shells, numbers: np.ndarray, temperature: float | None
) -> dict[str, list[Shell]]:
    """A member of the committee weighs each frame by exp(-δE/kT), which gives the model's error."""
    total, sizes = shells.by_block.sum(0), shells.sizes
    sublattice = _sublattices(total, sizes)
    note = TOO_SHORT if len(shells.by_block) < BLOCKS else None
    found = {}
    for a, b in combinations(np.flatnonzero(sizes).tolist(), 2):
        is_among = np.isin(sublattice, sublattice[[a, b]]) & (sizes > 0)
        own = total[np.ix_([a, b], [a, b])].sum((0, 1)) / total.sum((0, 1)).clip(1e-9)
        held = np.flatnonzero(own > SCARCE * (sizes[[a, b]].sum() / sizes.sum()) ** 2)[:SHELLS]
        values, errors = over_blocks(_order(shells.by_block, sizes, is_among, a, b))
        model_errors = [None] * len(values)
        if temperature and shells.shifts is not None:
            others = _order(total - shells.shifts / (units.kB * temperature), sizes, is_among, a, b)
            model_errors = scatter(others - _order(total, sizes, is_among, a, b)).tolist()
        if len(held):
            found["-".join(chemical_symbols[numbers[each]] for each in (a, b))] = [
                Shell(values[k], errors[k], note, shells.radii[k], model_error=model_errors[k]) for k in held
            ]
    return found


def _order(counts: np.ndarray, sizes: np.ndarray, is_among: np.ndarray, a: int, b: int) -> np.ndarray:
    """(..., shells) α of two elements, as the mean of the views from both. Only some elements are counted."""
    views = [
        counts[..., center, other, :]
        / counts[..., center, is_among, :].sum(-2).clip(1e-9)
        * ((sizes[is_among].sum() - 1) / sizes[other])
        for center, other in ((a, b), (b, a))
    ]
    return 1 - np.mean(views, 0)


def _sublattices(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a number for each element. Two are apart if a shell has their like pairs and no mixed ones."""
    per_pair = counts / np.outer(sizes, sizes).clip(1)[..., None]
    like = np.einsum("aas->as", per_pair)
    # The more common element of the two shows its shells more surely.
    surer = np.where((sizes[:, None] >= sizes)[..., None], like[:, None], like)
    is_shell = surer > SCARCE * surer.max(2, keepdims=True, initial=0)
    is_apart = (is_shell & (per_pair < SCARCE * surer)).any(2)
    return connected_components(~is_apart & (np.outer(sizes, sizes) > 0), directed=False)[1]
