"""Drawing a model's committee: changes w to the last layer, δE = Σ_i φ_i·w, that its data leave open.

The forces hold w in as far as the features change when atoms move. So the draws have the covariance G⁻¹,
with G the mean of ∇φ·∇φᵀ, at the size that makes their forces as large as the model's errors. They are then
conditioned on each frame's energy, which they may change by no more than the model's error in it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.data.frame import Frame
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.metrics import ErrorTable
from symmforce.labels import ENERGY, FORCES
from symmforce.model.uncertainty import DRAWS
from symmforce.potential import Potential
from symmforce.training.calibration import used_features

MAX_ATOMS, MAX_FRAMES = 15_000, 500  # A larger set is thinned evenly.
MOVED_ATOMS, MAX_MOVES, MOVE = 5000, 4, 0.003  # G is from this many atoms, or moves of each; and a move in Å
RIDGE = 1e-3  # of G's median diagonal
SPREAD = 1.5  # The last layer stands for the others too, whose errors make the tails heavy.
INDEPENDENT = 10  # Like frames have like errors, so all energies together tell no more than this many.
USUAL_LENGTH = 0.02  # Å, an atom's energy error over its force error, where one of them is unknown


@torch.no_grad()
def draw_committee(model: Potential, frames: Sequence[Frame], compute: Compute) -> None:
    """For a model whose uncertainty and errors are known. `frames` are its data, or an even sample."""
    evaluator = Evaluator(model, compute)
    elements = len(model.numbers)
    rng = np.random.default_rng(0)
    used = used_features(model, torch.Generator().manual_seed(0)).numpy()
    frames = frames[
        :: max(len(frames) // MAX_FRAMES, sum(frame.size for frame in frames) // (2 * MAX_ATOMS)) + 1
    ]
    structures = [evaluator.prepare(frame.atoms, frame.location) for frame in frames]
    ends = np.cumsum([frame.size for frame in frames])
    features = np.split(evaluator.standard_features(*structures)[:, used].astype(float), ends[:-1])
    members = [each.element == np.arange(elements)[:, None] for each in structures]
    labelled = [index for index, frame in enumerate(frames) if frame.weight_of(ENERGY.name)]
    means = [members[index] @ features[index] / frames[index].size for index in labelled]
    shares = np.array([members[index].mean(1) for index in labelled])

    count = math.ceil(len(frames) * min(MAX_MOVES, MOVED_ATOMS / ends[-1]))
    chosen = np.arange(count) * len(frames) // count
    moved = evaluator.standard_features(*(_moved(structures[index], rng) for index in chosen))
    slopes = (moved[:, used] - np.concatenate([features[index] for index in chosen])) / MOVE
    is_member = np.concatenate([members[index] for index in chosen], 1)
    gram = np.array([slopes[each].T @ slopes[each] for each in is_member]) / len(slopes)
    if not gram.any():  # No atom has a neighbour that moves.
        return
    uncertainties = [
        np.asarray(each.uncertainty) for each in evaluator(structures[index] for index in set(chosen))
    ]

    values, vectors = np.linalg.eigh(gram)
    ridge = RIDGE * max(float(np.median(gram.mean(0).diagonal())), 1e-9)
    force_error = SPREAD * np.sqrt(np.mean(np.concatenate(uncertainties) ** 2))
    deviations = force_error / np.sqrt((values.clip(0) + ridge) * (values / (values + ridge)).sum())
    root = vectors * deviations[:, None]  # The draws are this times standard normal numbers.
    normals = rng.normal(size=(elements, len(used), DRAWS))
    constants = np.zeros((elements, DRAWS))
    if means:
        rows = np.einsum("nef,efk->nek", means, root, optimize=True).reshape(len(means), -1)
        # The fit's offsets take up whatever goes with the composition.
        offsets = np.linalg.pinv(shares) @ rows
        noise = force_error * _length(model.metadata["errors"]) * max(1, len(rows) / INDEPENDENT) ** 0.5
        normals = _conditioned(normals.reshape(-1, DRAWS), (rows - shares @ offsets) / noise, rng)
        constants, normals = -offsets @ normals, normals.reshape(elements, -1, DRAWS)
    committee = model.required_uncertainty().committee.zero_()
    committee[:, used] = torch.from_numpy(root @ normals).to(committee)
    committee[:, -1] = torch.from_numpy(constants).to(committee)


def _moved(structure: Neighborhoods, rng: np.random.Generator) -> Neighborhoods:
    moves = rng.normal(0, MOVE, structure.positions.shape).astype(structure.vectors.dtype)
    return replace(structure, vectors=structure.vectors + moves[structure.neighbor] - moves[structure.center])


def _length(errors: dict[str, ErrorTable]) -> float:
    table = errors.get("valid") or errors.get("train", {})
    if not all(table.get(label.name, {}).get("rmse") for label in (ENERGY, FORCES)):
        return USUAL_LENGTH
    energy, force = (table[label.name]["rmse"] / label.error_scale for label in (ENERGY, FORCES))
    return max(energy / (3**0.5 * force), USUAL_LENGTH / 10)


def _conditioned(normals: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws of the same numbers, once `rows` times them has been measured as 0 with an error of 1."""
    misfits = rows @ normals + rng.normal(size=(len(rows), normals.shape[1]))
    return normals - rows.T @ np.linalg.solve(rows @ rows.T + np.eye(len(rows)), misfits)
