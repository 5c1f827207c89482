"""Which frames are most worth labelling: those that are uncertain, and unlike each other."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from ase import Atoms
from numpy.typing import ArrayLike

from symmforce.data.batch import Neighborhoods
from symmforce.inference.evaluator import Evaluator
from symmforce.model.uncertainty import Uncertainty

REPRESENTATIVES = 256  # atoms of each of two kinds, that stand for a large frame


def most_valuable(
    evaluator: Evaluator, structures: Sequence[tuple[str, Atoms]], count: int, worth: ArrayLike = 1.0
) -> tuple[list[int], list[np.ndarray]]:
    """The indices of `count` structures, the best first, and every structure's heads.

    Each follows its location, and its score counts times its `worth`.
    """
    uncertainty = deepcopy(evaluator.model.required_uncertainty()).cpu()
    heads, elements = [], []
    for location, atoms in structures:
        structure = evaluator.prepare(atoms, location)
        heads.append(_heads(evaluator, uncertainty, structure))
        elements.append(structure.element)
    return farthest_first(heads, elements, count, worth), heads


def _heads(evaluator: Evaluator, uncertainty: Uncertainty, structure: Neighborhoods) -> np.ndarray:
    """(atoms, heads) what the uncertainty's heads give, scaled to the length of each atom's uncertainty."""
    features = torch.from_numpy(evaluator.standard_features(structure))
    (outputs,) = evaluator([structure])
    heads = uncertainty(features, torch.from_numpy(structure.element)).numpy()
    heads *= (outputs.uncertainty / np.linalg.norm(heads, axis=1).clip(min=1e-30))[:, None]
    return heads


def farthest_first(
    heads: Sequence[np.ndarray], elements: Sequence[np.ndarray], count: int, worth: ArrayLike = 1.0
) -> list[int]:
    """Greedy picks among frames, each given as its atoms' heads (atoms, heads) and elements.

    The training data lies about the origin, and a picked frame's atoms become known points too. The next pick
    is the frame whose atoms are, in the mean square, farthest from any known point of their element.
    """
    chosen = [_representatives(rows) for rows in heads]
    heads = [rows[atoms] for rows, (atoms, _) in zip(heads, chosen, strict=True)]
    elements = [element[atoms] for element, (atoms, _) in zip(elements, chosen, strict=True)]
    weights = np.concatenate([shares for _, shares in chosen])
    frame = np.arange(len(heads)).repeat([len(rows) for rows in heads])
    points, element = np.concatenate(heads), np.concatenate(elements)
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


def _representatives(heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The atoms that stand for a frame, and the share of the frame that each stands for.

    Comparing all atoms of large frames would take quadratic time. So those are represented by their most
    uncertain atoms, and by others at fixed indices, which near copies of the frame have in common.
    """
    atoms = len(heads)
    if atoms <= 2 * REPRESENTATIVES:
        return np.arange(atoms), np.full(atoms, 1 / max(atoms, 1))
    most_uncertain = np.argpartition(-np.einsum("ah,ah->a", heads, heads), REPRESENTATIVES)[:REPRESENTATIVES]
    fixed = np.random.default_rng(0).choice(atoms, REPRESENTATIVES, replace=False)
    others = np.setdiff1d(fixed, most_uncertain)
    shares = [1.0] * REPRESENTATIVES + [(atoms - REPRESENTATIVES) / max(len(others), 1)] * len(others)
    return np.concatenate([most_uncertain, others]), np.array(shares) / atoms
