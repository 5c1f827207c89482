"""Choosing the cutoff from the data."""

from collections.abc import Sequence

import numpy as np

from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors

NEIGHBORS = 34  # The cutoff holds this many atoms around the median atom.
SHORTEST, LONGEST = 4.5, 7.0  # Å, the range of that cutoff
ACCURATE_NEIGHBORS = 52  # The preset `accurate` looks further,
ACCURATE_LONGEST = 6.1  # but not beyond this many Å, where forces still gain a little and energies get worse.
MOLECULAR = 5.0  # Å, for an atom of a small molecule, which never has that many neighbours
SAMPLE_ATOMS = 2000  # enough for a median

# An open crystal such as caesium's has few neighbours too. Unlike a molecule, it has no vacuum and no short
# bonds.
MAX_CRYSTAL_VOLUME = 150  # Å³ per atom
MIN_CRYSTAL_SPACING = 2.0  # Å


def choose_cutoff(frames: Sequence[Frame], preset: str = "balanced") -> float:
    usual = _radius_holding(NEIGHBORS, frames)
    if preset != "accurate":
        return usual
    return max(usual, min(ACCURATE_LONGEST, _radius_holding(ACCURATE_NEIGHBORS, frames)))


def _radius_holding(wanted: int, frames: Sequence[Frame]) -> float:
    """The radius that holds so many atoms around the median atom, kept between SHORTEST and LONGEST."""
    stride = max(1, sum(len(frame.atoms) for frame in frames) // SAMPLE_ATOMS)
    radii = np.concatenate([_radii(wanted, frame) for frame in frames[::stride]])
    return round(float(np.clip(np.median(radii), SHORTEST, LONGEST)), 1)


def _radii(wanted: int, frame: Frame) -> np.ndarray:
    """For each atom of a frame, the radius that holds so many others."""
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
