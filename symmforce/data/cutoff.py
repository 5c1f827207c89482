"""Choosing the cutoff from the data."""

from collections.abc import Sequence

import numpy as np

from symmforce.data.frames import Frame
from symmforce.data.neighbors import find_neighbors

CUTOFF_RANGE, MOLECULAR_CUTOFF, NEIGHBORS = (4.5, 7.0), 5.0, 34


def choose_cutoff(frames: Sequence[Frame]) -> float:
    """The radius that holds NEIGHBORS atoms around the median atom, within CUTOFF_RANGE."""
    radii = []
    for frame in frames[:: max(1, sum(len(frame.atoms) for frame in frames) // 2000)]:
        found = find_neighbors(frame.atoms, CUTOFF_RANGE[1], place=frame.place)
        counts, distance = (
            np.bincount(found.center, minlength=len(frame.atoms)),
            np.linalg.norm(found.vectors, axis=1),
        )
        places = (counts.cumsum() - counts + NEIGHBORS)[counts > NEIGHBORS]
        radii += distance[np.lexsort((distance, found.center))][places].tolist()
        sparse = (
            CUTOFF_RANGE[1]
            if frame.atoms.pbc.all() and len(distance) >= 8 * len(counts)
            else MOLECULAR_CUTOFF
        )
        radii += [sparse] * (len(counts) - len(places))
    return round(float(np.clip(np.median(radii), *CUTOFF_RANGE)), 1)
