"""Which frames are most worth labelling: those that are uncertain, and unlike each other."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.data.batch import Neighborhoods
from symmforce.inference.evaluator import Evaluator
from symmforce.model.uncertainty import Uncertainty

REPRESENTATIVES = 256  # atoms of each of two kinds, that stand for a large frame


class Representatives(NamedTuple):
    """The atoms that stand for a frame."""

    heads: np.ndarray  # (atoms, heads) what the uncertainty's heads give, with the uncertainty as its length
    elements: np.ndarray
    shares: np.ndarray  # of the frame, that each atom stands for


def most_valuable(
    evaluator: Evaluator, structures: Sequence[tuple[str, Atoms]], count: int, worth: ArrayLike = 1.0
) -> tuple[list[int], list[np.ndarray]]:
    """Return the indices of `count` structures, the best first, and the uncertainties of all their atoms.

    Each structure follows its location, and its score counts times its `worth`.
    """
    heads = deepcopy(evaluator.model.required_uncertainty()).cpu()
    frames, uncertainties = [], []
    for location, atoms in structures:
        structure = evaluator.prepare(atoms, location)
        (outputs,) = evaluator([structure])
        assert outputs.uncertainty is not None
        uncertainties.append(outputs.uncertainty)
        frames.append(_representatives(evaluator, heads, structure, outputs.uncertainty))
    return farthest_first(frames, count, worth), uncertainties


def farthest_first(frames: Sequence[Representatives], count: int, worth: ArrayLike = 1.0) -> list[int]:
    """Pick `count` frames, one after the other.

    The training data lies about the origin, and a picked frame's atoms become known points too. The next pick
    is the frame whose atoms are, in the mean square, farthest from any known point of their element.
    """
    heads, elements, shares = zip(*frames, strict=True)
    frame = np.arange(len(frames)).repeat([len(rows) for rows in heads])
    points, element, weights = map(np.concatenate, (heads, elements, shares))
    groups = {index: np.flatnonzero(element == index) for index in np.unique(element)}
    squares = np.einsum("ah,ah->a", points, points)
    remaining = squares.copy()  # how far each atom still is from all that is known
    picked: list[int] = []
    for _ in range(count):
        scores = np.bincount(frame, weights * remaining, len(heads)) * np.asarray(worth)
        scores[picked] = -np.inf
        picked.append(int(scores.argmax()))
        for index in np.unique(elements[picked[-1]]):
            known = heads[picked[-1]][elements[picked[-1]] == index]
            for rows in np.array_split(groups[index], len(groups[index]) * len(known) // 10**7 + 1):
                nearest = ((known**2).sum(1) - 2 * points[rows] @ known.T).min(1) + squares[rows]
                # The ratio is squared, so that the near copies of a wild frame do not stay ahead of all
                # others.
                kept = (nearest / np.maximum(squares[rows], 1e-30)).clip(0, 1) ** 2
                remaining[rows] = np.minimum(remaining[rows], kept * squares[rows])
    return picked


def _representatives(
    evaluator: Evaluator, heads: Uncertainty, structure: Neighborhoods, uncertainty: np.ndarray
) -> Representatives:
    shares = _shares(uncertainty)
    is_taken = shares > 0
    taken = structure.of_atoms(is_taken)
    features = torch.from_numpy(evaluator.standard_features(taken))
    rows = heads(features, torch.from_numpy(taken.element)).numpy()
    rows *= (uncertainty[is_taken] / np.linalg.norm(rows, axis=1).clip(min=1e-30))[:, None]
    return Representatives(rows, taken.element, shares[is_taken])


def _shares(uncertainty: np.ndarray) -> np.ndarray:
    """Return the share of a frame that each of its atoms stands for.

    Comparing all atoms of large frames would take quadratic time. So those are represented by their most
    uncertain atoms, and by others at fixed indices, which near copies of the frame have in common.
    """
    atoms = len(uncertainty)
    if atoms <= 2 * REPRESENTATIVES:
        return np.full(atoms, 1 / max(atoms, 1))
    most_uncertain = np.argpartition(-uncertainty, REPRESENTATIVES)[:REPRESENTATIVES]
    fixed = np.random.default_rng(0).choice(atoms, REPRESENTATIVES, replace=False)
    others = np.setdiff1d(fixed, most_uncertain)
    counts = np.zeros(atoms)
    counts[most_uncertain] = 1
    counts[others] = (atoms - REPRESENTATIVES) / max(len(others), 1)
    return counts / atoms
