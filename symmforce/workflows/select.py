"""Picking the frames that are most worth labelling."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from ase import Atoms

from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.data.formats.ase_io import check_results_are_current, detached
from symmforce.data.formats.writing import check_extxyz_name, write_structures
from symmforce.data.frame import is_from_md
from symmforce.data.reading import Source, listed, structures_of
from symmforce.errors import InputError
from symmforce.files import FilePath, claimed, refuse_inputs
from symmforce.inference.evaluator import Evaluator
from symmforce.interfaces.calculator import SymmForceCalculator
from symmforce.model.uncertainty import Uncertainty
from symmforce.options import ComputeOptions, ReadOptions, SelectOptions, choose, refuse_unknown
from symmforce.potential import Potential, as_potential

logger = logging.getLogger(__name__)

REPRESENTATIVES = 256  # atoms of each of two kinds, that stand for a large frame


def select(
    model: Potential | FilePath,
    pool: Source,
    count: int = 50,
    output: FilePath | None = None,
    overwrite: bool = False,
    **options: Any,
) -> list[int]:
    """The indices of `count` frames that are uncertain and unlike each other, the most valuable first.

    With `output`, they are written there too. The options are the calculator's and the reader's.
    """
    refuse_unknown(options, [ReadOptions, ComputeOptions])
    count = choose(SelectOptions, {"count": count}).count
    pool = listed(pool)
    if output is not None:
        check_extxyz_name(output)
        refuse_inputs([output], [model, *pool])
    with claimed(output, overwrite):
        potential = as_potential(model)
        evaluator = Evaluator(potential, Compute.choose(**options))
        structures = structures_of(pool, choose(ReadOptions, options))
        potential.check_states(structures)
        uncertainty = deepcopy(evaluator.model.required_uncertainty()).cpu()
        if count > len(structures):
            raise InputError(f"{count} frames are asked for, but the pool has only {len(structures)}")
        heads, elements = [], []
        for location, atoms in structures:
            structure = evaluator.prepare(atoms, location)
            heads.append(_heads(evaluator, uncertainty, structure))
            elements.append(structure.element)
        picked = farthest_first(heads, elements, count)
        if output is not None:
            frames = [_for_labelling(*structures[index], heads[index]) for index in picked]
            if any("energy" in atoms.info or "forces" in atoms.arrays for atoms in frames):
                logger.info(
                    "The picks keep the pool's energies and forces. Unless those are labels, replace them."
                )
            write_structures(output, frames)
    return picked


def _heads(evaluator: Evaluator, uncertainty: Uncertainty, structure: Neighborhoods) -> np.ndarray:
    """(atoms, heads) what the uncertainty's heads give, scaled to the length of each atom's uncertainty."""
    features = torch.from_numpy(evaluator.standard_features(structure))
    (outputs,) = evaluator([structure])
    heads = uncertainty(features, torch.from_numpy(structure.element)).numpy()
    heads *= (outputs.uncertainty / np.linalg.norm(heads, axis=1).clip(min=1e-30))[:, None]
    return heads


def farthest_first(heads: Sequence[np.ndarray], elements: Sequence[np.ndarray], count: int) -> list[int]:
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
        scores = np.bincount(frame, weights * remaining, len(heads))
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


def _for_labelling(location: str, source: Atoms, heads: np.ndarray) -> Atoms:
    """A copy that says where it is from, without results that would pass for its labels and are not."""
    current = source.calc is not None and not isinstance(source.calc, SymmForceCalculator)
    try:
        check_results_are_current(source, location)
    except InputError:
        current = False
    atoms = detached(source if current else source.copy())
    if is_from_md(atoms, atoms.info.get("energy")):
        for key in ("symmforce_energy", "energy", "stress"):
            atoms.info.pop(key, None)
        atoms.arrays.pop("forces", None)
    atoms.info["symmforce_origin"] = location
    atoms.arrays["symmforce_uncertainty"] = np.linalg.norm(heads, axis=1).astype(float)
    return atoms
