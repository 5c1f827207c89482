"""Making up structures that a model knows, from the outlines of its training structures.

Each starts at random, with its outline's composition and its bonds or density. Its atoms are moved until
their features are like those of the training data, which the model's uncertainty describes. Short dynamics
then gives it forces as strong as the data's.
"""

import math
from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np
import torch
from ase import Atoms, units
from ase.data import covalent_radii
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path
from torch import Tensor

from symmforce.backends.integrator import Bath, Motion
from symmforce.backends.interface import Engine
from symmforce.backends.select import make_engine
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.data.outline import Outline
from symmforce.errors import InputError
from symmforce.inference.guard import force_scale, largest_uncertainty, limit_of_data
from symmforce.potential import Potential

ATOMS = 2000  # in all structures together
CELL_ATOMS = 16, 60  # the fewest and the most in a periodic cell
ZIGZAG = 0.85  # A chain of bonds spans this share of their summed lengths.
APART = 3.5  # Å between molecules
LAYOUT_STEPS = 100
DESCENT_STEPS, LONGEST_MOVE = 40, 0.12  # for each of the two objectives; and in Å
CLOSE_PAIR_WEIGHT = 20.0  # in 1/Å², of a distance below the data's shortest
# The dynamics only has to spread the atoms, so all get one mass in amu, and one timestep in fs.
MASS, TIMESTEP, DAMPING = 12.0, 2.0, 0.95
LEGS, LEG_STEPS = 20, 10


def made_up_structures(model: Potential, outlines: Sequence[Outline], compute: Compute) -> list[Atoms]:
    if not outlines:
        return []
    rng = np.random.default_rng(0)
    compute = compute.on_cpu()
    model = model.frozen(compute)
    structures: list[Atoms] = []
    for outline in cycle(outlines):
        if sum(map(len, structures)) >= ATOMS:
            break
        structures.append(_molecule(outline, rng) if "bonds" in outline else _bulk(outline, rng))
    # The novelty is too rugged to start on, so the features are first brought near their mean.
    _descend(model, structures, compute, lambda features, _: features)
    if model.uncertainty is None:
        return structures
    _descend(model, structures, compute, model.uncertainty)
    engine = make_engine(model, compute)
    limit = limit_of_data(model) or math.inf
    warmed = [
        _warmed(engine, atoms, force_scale(model), limit, seed) for seed, atoms in enumerate(structures)
    ]
    return [atoms for atoms in warmed if atoms] or structures


def _bulk(outline: Outline, rng: np.random.Generator) -> Atoms:
    """A cubic cell, in which each atom takes the emptiest of a few random places."""
    elements, counts = np.unique(outline["numbers"], return_counts=True)
    counts //= np.gcd.reduce(counts)
    fewest, most = CELL_ATOMS
    if counts.sum() > most:
        counts = np.maximum(1, np.rint(counts * most / counts.sum())).astype(int)
    numbers = rng.permutation(elements.repeat(counts * math.ceil(fewest / counts.sum())))
    places = rng.random((1, 3))
    for candidates in rng.random((len(numbers) - 1, 20, 3)):
        gaps = (candidates[:, None] - places + 0.5) % 1 - 0.5
        places = np.vstack([places, candidates[np.square(gaps).sum(2).min(1).argmax()]])
    length = (outline["volume"] * len(numbers)) ** (1 / 3)
    return Atoms(numbers, scaled_positions=places, cell=[length] * 3, pbc=True)


def _molecule(outline: Outline, rng: np.random.Generator) -> Atoms:
    """Its distances follow those along its bonds, by stress majorisation (Gansner, Koren and North, 2004)."""
    numbers = np.array(outline["numbers"])
    first, second = np.reshape(outline["bonds"], (-1, 2)).astype(int).T
    lengths = covalent_radii[numbers[first]] + covalent_radii[numbers[second]]
    bonds = coo_array((lengths, (first, second)), (len(numbers),) * 2).toarray()
    paths = shortest_path(bonds, directed=False)
    targets = np.where(bonds + bonds.T > 0, paths, ZIGZAG * paths)
    targets[np.isinf(targets)] = APART + targets[np.isfinite(targets)].max()
    weights = np.divide(1, targets**4, out=np.zeros_like(targets), where=targets > 0)
    inverse = np.linalg.pinv(np.diag(weights.sum(1)) - weights)
    positions = rng.normal(size=(len(numbers), 3))
    for _ in range(LAYOUT_STEPS):
        vectors = positions[:, None] - positions
        pulls = weights * targets / (np.linalg.norm(vectors, axis=2) + 1e-9)
        positions = inverse @ np.einsum("ij,ijx->ix", pulls, vectors)
    return Atoms(numbers, positions, info=dict(outline["info"]))


def _descend(
    model: Potential, structures: list[Atoms], compute: Compute, measure: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Move the atoms, by Adam, to shorten the vector that `measure` gives for each atom's features."""
    positions = torch.from_numpy(np.concatenate([atoms.positions for atoms in structures]))
    ends = np.cumsum([len(atoms) for atoms in structures])
    optimizer = torch.optim.Adam([positions], betas=(0.7, 0.95))
    for length in np.linspace(LONGEST_MOVE, LONGEST_MOVE / 10, DESCENT_STEPS):
        parts = [model.neighborhoods(atoms, compute, "a made-up structure") for atoms in structures]
        batch = Batch.join(parts, compute.device)
        with torch.enable_grad():
            batch.vectors.requires_grad_()
            squares = measure(model.standard_features(batch), batch.element).square().sum(1)
            objective = (squares + 1e-12).log().sum()
            if model.uncertainty is not None:
                shortest = model.uncertainty.shortest.ravel()[batch.pair]
                objective += CLOSE_PAIR_WEIGHT * (shortest - batch.distances).relu().square().sum()
            (by_edge,) = torch.autograd.grad(objective, batch.vectors)
        positions.grad = (-batch.sum_by_center(by_edge)).index_add(0, batch.neighbor, by_edge).double()
        optimizer.param_groups[0]["lr"] = length
        optimizer.step()
        for atoms, moved in zip(structures, np.split(positions.numpy(), ends), strict=False):
            atoms.positions = moved


def _warmed(engine: Engine, start: Atoms, rms_force: float, limit: float, seed: int) -> Atoms | None:
    """The last frame within the data of a run whose thermostat aims at this RMS force, if there is one."""
    atoms, last_known = start.copy(), None
    atoms.set_masses(np.full(len(atoms), MASS))
    bath = Bath(damping=DAMPING, thermal_energy=300 * units.kB, seed=seed)
    at_rest = np.zeros((len(atoms), 3))
    inverse_mass = np.full((len(atoms), 3), 1 / MASS)
    motion = Motion(atoms, at_rest, engine(atoms), 0, TIMESTEP * units.fs, inverse_mass, bath)
    for leg in range(1, LEGS + 1):
        try:
            engine.advance(motion, LEG_STEPS)
        except InputError:
            break
        if motion.step < leg * LEG_STEPS:
            break
        if largest_uncertainty(motion.outputs) <= limit:
            last_known = Atoms(start, positions=atoms.positions)
        elif last_known:
            break
        ratio = rms_force**2 / np.mean(motion.outputs.forces**2)
        motion.bath = motion.bath._replace(
            thermal_energy=motion.thermal_energy * np.clip(ratio, 0.1, 4) ** 0.25
        )
    return last_known
