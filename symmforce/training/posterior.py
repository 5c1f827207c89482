"""Drawing a model's committee: changes w to the last layer, δE = Σ_i φ_i·w, that its data leave open.

The forces hold w in as far as the features change when atoms move. So the draws have the covariance G⁻¹,
with G the mean of ∇φ·∇φᵀ, at the size that makes their forces as large as the model's errors. They are then
conditioned on each frame's energy, which they may change by no more than the model's error in it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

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
from symmforce.training.pins import Rows

MAX_ATOMS, MAX_FRAMES = 15_000, 500  # A larger set is thinned evenly.
MOVED_ATOMS, MAX_MOVES, MOVE = 5000, 4, 0.003  # G is from this many atoms, or moves of each; and a move in Å
RIDGE = 1e-3  # of G's median diagonal
SPREAD = 1.5  # The last layer stands for the others too, whose errors make the tails heavy.
INDEPENDENT = 10  # Like frames have like errors, so all energies together tell no more than this many.
USUAL_LENGTH = 0.02  # Å, an atom's energy error over its force error, where one of them is unknown
FARTHEST = 1.0  # Pins change the last layer by at most this many times its spread.
FREE_OFFSET = 1.0  # Pins may change an element's energy by about this many eV.


class Spread(NamedTuple):
    """What a model's data leave open: each element's w is its `root` times standard normal numbers."""

    used: np.ndarray  # the indices of the features that change
    root: np.ndarray  # (elements, used, used)
    offsets: np.ndarray  # (elements, numbers) how each number changes the mean energy of each element's atoms
    energies: np.ndarray  # (frames, numbers) how it then changes each frame's, in units of the model's error

    def of_rows(self, rows: Rows) -> np.ndarray:
        """Return (rows, numbers): how each number changes what the rows measure."""
        features = np.einsum("nef,efk->nek", rows.slopes[:, :, self.used], self.root, optimize=True)
        return features.reshape(len(features), -1) - rows.slopes[:, :, -1] @ self.offsets

    def changes(self, normals: np.ndarray, width: int) -> np.ndarray:
        """Return (elements, `width`, draws) for normals (numbers, draws). The last row is the constant."""
        changes = np.zeros((len(self.root), width, normals.shape[1]))
        changes[:, self.used] = self.root @ normals.reshape(len(self.root), len(self.used), -1)
        changes[:, -1] = -self.offsets @ normals
        return changes

    def likeliest_change(self, rows: Rows) -> np.ndarray:
        """Return the (elements, features + 1) that best meet the rows, and that the data do not rule out.

        Rows that no model can meet would drive the change far beyond its spread, and so dig holes nearby.
        """
        matrix = np.hstack([self.of_rows(rows), FREE_OFFSET * rows.slopes[:, :, -1]])
        values, vectors = np.linalg.eigh(matrix.T @ matrix)
        pulls, ridge = vectors.T @ (matrix.T @ rows.misses), 1.0
        while np.mean((pulls / (values.clip(0) + ridge)) ** 2) > FARTHEST**2:
            ridge *= 1.5
        numbers = vectors @ (pulls / (values.clip(0) + ridge))[:, None]
        elements = len(self.root)
        change = self.changes(numbers[:-elements], rows.slopes.shape[2])[..., 0]
        change[:, -1] += FREE_OFFSET * numbers[-elements:, 0]
        return change


@torch.no_grad()
def draw_committee(
    model: Potential, frames: Sequence[Frame], compute: Compute, pins: Rows | None = None
) -> None:
    """The model's uncertainty and errors must be known. `frames` are its data, or an even sample."""
    rng = np.random.default_rng(0)
    if not (spread := spread_of(model, frames, compute, rng)):
        return
    normals = rng.normal(size=(spread.offsets.shape[1], DRAWS))
    rows = spread.energies if pins is None else np.vstack([spread.energies, spread.of_rows(pins)])
    # The draws are those of the same numbers, once the rows have been measured as 0 with an error of 1.
    normals -= _ridge_solution(rows, rows @ normals + rng.normal(size=(len(rows), DRAWS)))
    committee = model.required_uncertainty().committee
    committee.copy_(torch.from_numpy(spread.changes(normals, committee.shape[1])))


@torch.no_grad()
def spread_of(
    model: Potential, frames: Sequence[Frame], compute: Compute, rng: np.random.Generator
) -> Spread | None:
    """Return None if no atom has a neighbour that moves."""
    evaluator = Evaluator(model, compute)
    elements = len(model.numbers)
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
    if not gram.any():
        return None
    uncertainties = [
        np.asarray(each.uncertainty) for each in evaluator(structures[index] for index in set(chosen))
    ]

    values, vectors = np.linalg.eigh(gram)
    ridge = RIDGE * max(float(np.median(gram.mean(0).diagonal())), 1e-9)
    force_error = SPREAD * np.sqrt(np.mean(np.concatenate(uncertainties) ** 2))
    deviations = force_error / np.sqrt((values.clip(0) + ridge) * (values / (values + ridge)).sum())
    root = vectors * deviations[:, None]
    if not means:
        return Spread(
            used, root, np.zeros((elements, elements * len(used))), np.zeros((0, elements * len(used)))
        )
    rows = np.einsum("nef,efk->nek", means, root, optimize=True).reshape(len(means), -1)
    # The fit's offsets take up whatever goes with the composition.
    offsets = np.linalg.pinv(shares) @ rows
    noise = force_error * _length(model.metadata["errors"]) * max(1, len(rows) / INDEPENDENT) ** 0.5
    return Spread(used, root, offsets, (rows - shares @ offsets) / noise)


def _moved(structure: Neighborhoods, rng: np.random.Generator) -> Neighborhoods:
    moves = rng.normal(0, MOVE, structure.positions.shape).astype(structure.vectors.dtype)
    return replace(structure, vectors=structure.vectors + moves[structure.neighbor] - moves[structure.center])


def _length(errors: dict[str, ErrorTable]) -> float:
    table = errors.get("valid") or errors.get("train", {})
    if not all(table.get(label.name, {}).get("rmse") for label in (ENERGY, FORCES)):
        return USUAL_LENGTH
    energy, force = (table[label.name]["rmse"] / label.error_scale for label in (ENERGY, FORCES))
    return max(energy / (3**0.5 * force), USUAL_LENGTH / 10)


def _ridge_solution(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the x that makes |rows·x − values|² + |x|² least, from the smaller of its two systems."""
    if len(rows) < rows.shape[1]:
        return rows.T @ np.linalg.solve(rows @ rows.T + np.eye(len(rows)), values)
    return np.linalg.solve(rows.T @ rows + np.eye(rows.shape[1]), rows.T @ values)
