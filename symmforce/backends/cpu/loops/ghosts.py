"""The edges of a rank's own atoms and of the ghosts that send them messages, from one long-range list.

The list has the own atoms' pairs out to one cutoff more than the messages travel. So all neighbours of such a
ghost are in the list of the own atom that is nearest to it, its anchor.
"""

from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.loops.compiling import kernel


class LongPairs(NamedTuple):
    """Sites are numbered with the own atoms first."""

    first: np.ndarray  # (own + 1,) Own atom i has the pairs from first[i] up to first[i + 1].
    other: np.ndarray  # (pairs,) int32, the site at the far end
    vectors: np.ndarray  # (pairs, 3) float64


class Anchors(NamedTuple):
    """An own atom is its own anchor."""

    atom: np.ndarray  # (sites,)
    vector: np.ndarray  # (sites, 3) from the anchor to the site
    square: np.ndarray  # (sites,) of that distance; infinite for a ghost that is in no pair


@kernel
def find_anchors(anchors: Anchors, pairs: LongPairs) -> None:
    own = len(pairs.first) - 1
    for site in range(len(anchors.atom)):
        anchors.atom[site] = site
        anchors.square[site] = 0.0 if site < own else np.inf
        anchors.vector[site, 0] = anchors.vector[site, 1] = anchors.vector[site, 2] = 0.0
    for atom in range(own):
        for pair in range(pairs.first[atom], pairs.first[atom + 1]):
            site = pairs.other[pair]
            x, y, z = pairs.vectors[pair, 0], pairs.vectors[pair, 1], pairs.vectors[pair, 2]
            square = x * x + y * y + z * z
            if square < anchors.square[site]:
                anchors.atom[site], anchors.square[site] = atom, square
                anchors.vector[site, 0], anchors.vector[site, 1], anchors.vector[site, 2] = x, y, z


@kernel
def list_edges(
    first: np.ndarray,
    neighbor: np.ndarray,
    vectors: np.ndarray,
    anchors: Anchors,
    pairs: LongPairs,
    cutoff: float,
    reach: float,
) -> int:
    """Give edges to the sites within `reach` of their anchors, and count them, even if they do not fit."""
    found, last = 0, len(neighbor) - 1
    first[0] = 0
    for site in range(len(anchors.atom)):
        if anchors.square[site] <= reach * reach:
            atom = anchors.atom[site]
            x0, y0, z0 = anchors.vector[site, 0], anchors.vector[site, 1], anchors.vector[site, 2]
            # Every candidate is written and only some are counted. The anchor is the first.
            edge = min(found, last)
            neighbor[edge], vectors[edge, 0], vectors[edge, 1], vectors[edge, 2] = atom, -x0, -y0, -z0
            found += (anchors.square[site] < cutoff * cutoff) & (atom != site)
            for pair in range(pairs.first[atom], pairs.first[atom + 1]):
                x = pairs.vectors[pair, 0] - x0
                y = pairs.vectors[pair, 1] - y0
                z = pairs.vectors[pair, 2] - z0
                edge = min(found, last)
                neighbor[edge], vectors[edge, 0], vectors[edge, 1], vectors[edge, 2] = (
                    pairs.other[pair],
                    x,
                    y,
                    z,
                )
                found += (x * x + y * y + z * z < cutoff * cutoff) & (pairs.other[pair] != site)
        first[site + 1] = found
    return found
