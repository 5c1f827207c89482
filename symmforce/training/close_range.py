"""Making the model repulsive wherever two atoms come closer than the data ever has them.

Three things see to it. ZBL takes over from the learned energy. A few dimers join every batch, with a
penalty if they attract. After training, a wall removes whatever attraction is left.
"""

from collections.abc import Sequence

import numpy as np
import torch
from ase.data import covalent_radii

from symmforce.data.batch import Neighborhoods
from symmforce.nn.evaluator import Evaluator
from symmforce.nn.potential import Potential
from symmforce.ops.backends import Compute
from symmforce.training.dataset import Example

CONTACT_GAP = 1.4  # Å beyond the sum of covalent radii; a pair that stays farther apart has not met
# In units of the pair's shortest distance. A ZBL that ended among the data's distances would leave a shoulder
# there, and cancelling it costs a molecule a third of its accuracy.
REACH, FADE = 0.92, 0.8
DIMERS, DIMER_WEIGHT = 4, 1e-3  # in each batch
MIN_PUSH = 0.1  # eV/Å


def closest_approach(examples: Sequence[Example], numbers: Sequence[int], cutoff: float) -> np.ndarray:
    """(elements, elements) Å: the shortest distance in the data, estimated for a pair that never met."""
    shortest = np.full(len(numbers) ** 2, np.inf)
    for example in examples:
        around = example.neighborhoods
        np.minimum.at(shortest, around.pair, np.linalg.norm(around.vectors, axis=1).astype(float))
    bond = np.add.outer(*[covalent_radii[list(numbers)]] * 2).ravel()
    met = shortest < bond + CONTACT_GAP
    ratio = min(1.0, np.median((shortest / bond)[met])) if met.any() else 0.8
    return np.minimum(np.where(met, shortest, ratio * bond), 0.9 * cutoff).reshape(len(numbers), -1)


def set_repulsion(model: Potential, shortest: np.ndarray) -> None:
    onset = torch.from_numpy(shortest).flatten()
    model.repulsion.onset.copy_(onset)
    model.repulsion.reach.copy_(REACH * onset)
    model.repulsion.fade.copy_(FADE * onset)


def random_dimers(onset: np.ndarray, rng: np.random.Generator, compute: Compute) -> Neighborhoods:
    """Dimers between the shortest distance and the start of the fading, most of them near the first."""
    pair = rng.integers(len(onset), size=DIMERS)
    distance = onset[pair] * (1 - (1 - FADE) * rng.random(DIMERS) ** 2)
    return Neighborhoods.dimers(pair, distance, round(len(onset) ** 0.5), compute)


def attraction_penalty(forces: np.ndarray, gradient: np.ndarray) -> float:
    """The penalty for a batch that ends with `random_dimers`. Its gradient in the forces is written too."""
    pushes = np.s_[1 - 2 * DIMERS :: 2, 0]
    lacking, weight = (5 * MIN_PUSH - forces[pushes]).clip(min=0), DIMER_WEIGHT / DIMERS
    gradient[pushes] = -2 * weight * lacking
    return weight * float(lacking @ lacking)


def raise_walls(model: Potential, compute: Compute) -> None:
    """Set each pair's wall just high enough that its dimer's energy rises all the way in."""
    elements, onset = len(model.numbers), model.repulsion.onset.cpu().numpy()
    depths = np.linspace(0.02, 1 - FADE / 2, 60)  # farther in, only ZBL and the wall are left
    pairs = np.flatnonzero(np.triu(np.ones((elements, elements))))
    model.repulsion.wall.zero_()
    curves = (
        Neighborhoods.dimers(np.full(len(depths), pair), onset[pair] * (1 - depths), elements, compute)
        for pair in pairs
    )
    walls = np.zeros((elements, elements))
    for pair, result in zip(pairs, Evaluator(model, compute)(curves), strict=True):
        # The wall pushes with 3 · wall · depth². The margin covers the gaps between the distances tried.
        needed = (MIN_PUSH - result.forces[1::2, 0]) / (3 * (onset[pair] * depths) ** 2)
        walls.flat[pair] = 1.2 * max(0.0, needed.max())
    model.repulsion.wall.copy_(torch.from_numpy(np.maximum(walls, walls.T)).flatten())
