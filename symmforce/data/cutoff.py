"""Choosing the cutoff from the data."""

import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from symmforce.data.frame import Frame
from symmforce.data.geometry import span
from symmforce.data.neighbors import find_neighbors

NEIGHBORS = 34  # The cutoff holds this many atoms around the median atom.
SHORTEST, LONGEST = 4.5, 7.0  # Å, the range of that cutoff
ACCURATE_NEIGHBORS = 52  # The preset `accurate` looks further,
ACCURATE_LONGEST = 6.1  # but not beyond this many Å, where forces still gain a little and energies get worse.
MOLECULAR = 5.0  # Å, for an atom of a small molecule, which never has that many neighbours
SAMPLE_FRAMES = 64  # enough for a median
MAX_SAMPLE_ATOMS = 20_000  # Large frames make the sample smaller, so that it stays quick.

# An open crystal such as caesium's has few neighbours too. Unlike a molecule, it has no vacuum and no short
# bonds.
MAX_CRYSTAL_VOLUME = 150  # Å³ per atom
MIN_CRYSTAL_SPACING = 2.0  # Å


def choose_cutoff(frames: Sequence[Frame], preset: str = "balanced") -> float:
    sample = _sample(frames)
    usual = _radius_holding(NEIGHBORS, sample)
    if preset != "accurate":
        return usual
    return max(usual, min(ACCURATE_LONGEST, _radius_holding(ACCURATE_NEIGHBORS, sample)))


def _sample(frames: Sequence[Frame]) -> Counter[Frame]:
    """Frames that stand for equal shares of the set's atoms, with the number of shares that each stands for.

    They are taken evenly from dilute to dense, so the order of the frames does not matter.
    """

    def content(frame: Frame) -> tuple[float, int, int]:
        atoms = frame.atoms
        density = len(atoms) / span(atoms.cell.array.tolist()) if atoms.pbc.all() else 0.0
        return density, len(atoms), zlib.crc32(atoms.positions.tobytes())

    ordered = sorted(frames, key=content)
    ends = np.cumsum([frame.size for frame in ordered])
    shares = int(np.clip(MAX_SAMPLE_ATOMS * len(frames) / ends[-1], 3, SAMPLE_FRAMES))
    middles = (np.arange(shares) + 0.5) * ends[-1] / shares
    return Counter(ordered[index] for index in np.searchsorted(ends, middles))


def _radius_holding(wanted: int, sample: Counter[Frame]) -> float:
    """The radius that holds `wanted` atoms around the median atom, kept between SHORTEST and LONGEST."""
    quantiles = np.linspace(0.01, 0.99, 50)  # These give a small and a large frame the same say.
    radii = [np.quantile(_radii(wanted, frame), quantiles).repeat(shares) for frame, shares in sample.items()]
    return round(float(np.clip(np.median(np.concatenate(radii)), SHORTEST, LONGEST)), 1)


def _radii(wanted: int, frame: Frame) -> np.ndarray:
    """For each atom of a frame, the radius that holds `wanted` others."""
    atoms = frame.atoms
    center, _, vectors = find_neighbors(atoms, LONGEST, location=frame.location)
    distance = np.linalg.norm(vectors, axis=1)
    is_solid = atoms.pbc.all() and atoms.cell.volume < MAX_CRYSTAL_VOLUME * len(atoms)
    is_open_crystal = is_solid and len(distance) > 0 and distance.min() > MIN_CRYSTAL_SPACING
    radii = np.full(len(atoms), LONGEST if is_open_crystal else MOLECULAR)
    counts = np.bincount(center, minlength=len(atoms))
    first = counts.cumsum() - counts
    has_enough = counts > wanted
    radii[has_enough] = distance[np.lexsort((distance, center))][first[has_enough] + wanted]
    return radii
