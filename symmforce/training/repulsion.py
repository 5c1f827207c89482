"""Setting the model's repulsion, so that it repels wherever two atoms come closer than the data has them.

Three things see to that. ZBL takes over from the learned energy, `DimerPrior` trains the hand-over, and after
training a wall removes whatever attraction is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from ase.data import covalent_radii

from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.inference.evaluator import Evaluator
from symmforce.model.definition import Model

CONTACT_GAP = 1.4  # Å beyond the sum of the covalent radii. A pair that stays farther apart has not met.
UNMET_APPROACH = 0.8  # of that sum, which is how close pairs are taken to come if none has met
MAX_ONSET = 0.9  # of the cutoff, so that the repulsion ends within the neighbour list

# In units of a pair's expected shortest distance. A ZBL that ended among the data's distances would leave a
# shoulder there, and cancelling that raises a molecule's force error by a quarter.
REACH = 0.92  # ZBL acts below this.
FADE = 0.8  # The neighbour fades out of the density below this.

MIN_PUSH = 0.1  # A dimer must repel with these eV/Å inside its shortest distance.
# That holds from the first of these shares inwards. A pair that has met only once or twice will come closer
# in other frames, and a wall that steep would spoil their forces. So its share grows towards the second.
LEEWAY = 0.02, 0.15
# A wall begins this share of the shortest distance outside the first attraction. That mostly lies where the
# neighbour fades, and a wall from the onset would spoil the forces of frames that are just outside the data.
RUN_UP = 0.1
WALL_DEPTHS = 60  # distances at which that is checked
WALL_MARGIN = 1.2  # It covers the gaps between them.


class Approach(NamedTuple):
    """How close each pair of elements comes, as (elements, elements) tables in Å."""

    seen: np.ndarray  # in the data, or an estimate for a pair that has not met
    expected: np.ndarray  # at most that. A rare element has had few chances to come close.


def closest_approach(
    shortest: np.ndarray, numbers: Sequence[int], cutoff: float, known: np.ndarray
) -> Approach:
    """From `Statistics.shortest`. `known` says, from 0 to 1, how well the data covers each element.

    The estimate for a pair is the sum of its covalent radii, scaled as those of the best known pairs are.
    """
    radii = covalent_radii[list(numbers)]
    bond = np.add.outer(radii, radii)
    pair_known = np.minimum.outer(known, known)
    has_met = shortest < bond + CONTACT_GAP
    best_known = has_met & (pair_known >= 0.5 * pair_known[has_met].max(initial=0))
    estimate = bond * (
        min(1.0, np.median((shortest / bond)[best_known])) if has_met.any() else UNMET_APPROACH
    )
    seen = np.minimum(np.where(has_met, shortest, estimate), MAX_ONSET * cutoff)
    return Approach(seen, np.minimum(seen, pair_known * seen + (1 - pair_known) * estimate))


def set_repulsion(model: Model, approach: Approach) -> None:
    model.repulsion.onset.copy_(torch.from_numpy(approach.seen).flatten())
    model.repulsion.reach.copy_(REACH * torch.from_numpy(approach.expected).flatten())
    model.repulsion.fade.copy_(FADE * torch.from_numpy(approach.expected).flatten())


def raise_walls(model: Model, atoms_by_element: np.ndarray, compute: Compute) -> None:
    """Set each pair's wall just far out and high enough that its dimer's energy rises all the way in."""
    elements = len(model.numbers)
    onset = model.repulsion.onset.cpu().numpy()
    innermost = (model.repulsion.fade / model.repulsion.onset).min().item() / 2
    meetings = np.outer(atoms_by_element, atoms_by_element).ravel() / atoms_by_element.sum()
    # A fine-tuning knows nothing of how often its parent's other pairs have met.
    leeway = np.where(meetings > 0, np.clip(LEEWAY[1] * 2 / (1 + meetings), *LEEWAY), LEEWAY[0])
    # Farther in than these depths, the learned energy is gone.
    depths = np.linspace(leeway, 1 - innermost, WALL_DEPTHS, axis=1)
    pairs = np.flatnonzero(np.triu(np.ones((elements, elements))))
    model.repulsion.wall.zero_()
    curves = (
        Neighborhoods.dimers(np.full(WALL_DEPTHS, pair), onset[pair] * (1 - depths[pair]), elements, compute)
        for pair in pairs
    )
    walls, setbacks = np.zeros((2, elements, elements))
    for pair, outputs in zip(pairs, Evaluator(model, compute)(curves), strict=True):
        lacking = MIN_PUSH - outputs.forces[1::2, 0]
        if not (attracts := lacking > 0).any():
            continue
        start = max(0.0, depths[pair][attracts].min() - RUN_UP)
        inside = onset[pair] * (depths[pair][attracts] - start)
        needed = lacking[attracts] / (3 * inside**2)  # A wall pushes with 3 · wall · inside².
        walls.flat[pair] = WALL_MARGIN * needed.max()
        setbacks.flat[pair] = start * onset[pair]
    model.repulsion.wall.copy_(torch.from_numpy(np.maximum(walls, walls.T)).flatten())
    model.repulsion.setback.copy_(torch.from_numpy(np.maximum(setbacks, setbacks.T)).flatten())
