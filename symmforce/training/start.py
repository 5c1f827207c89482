"""The untrained model: its radial functions, scales and offsets, all set from the data.

The start is also the prior, since the L2 penalty pulls the radial functions back to it, and a feature with a
small gain needs a large weight to matter. It expects what holds for all chemistry: near neighbours count
most and need the finest detail, and low body orders and low degrees count more than high ones.
scripts/accuracy/few_frames.py judges the constants.
"""

from itertools import islice

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.select import get_backend
from symmforce.compute import Compute
from symmforce.data.batch import Batch, batches_of
from symmforce.model.architecture import Architecture
from symmforce.model.stage import run
from symmforce.potential import Potential
from symmforce.training.charges import start_charges
from symmforce.training.dataset import Dataset
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.offsets import refit_offsets, set_isolated_atoms
from symmforce.training.repulsion import closest_approach, set_repulsion

# An element with this many atoms in the data relies half on its own weights. One with fewer also starts
# partly as the average element.
TRUSTED_ATOMS = 200
ENERGY_SCALE = 2.0  # The MLP's unit of energy is the RMS force times this many Å.
# These scale the random matrices. A quiet first layer starts the MLP as nearly linear, and loud random
# messages would take long to unlearn.
MATRIX_SCALES = {"embed": 1.6, "first": 0.5, "send": 0.3, "send_angular": 0.3}

# The starting Gaussians are spaced evenly in log r.
INNERMOST = 0.77  # The first is centred at this share of a pair's shortest distance.
OUTERMOST = 0.9  # They end at this share of the cutoff, where the envelope has nearly closed.
MIN_GROUP = 5  # Each group of them sees its own mixture of elements, and needs this many to cover the range.
OVERLAP = 0.6  # This share of the overall spacing is added to the spacing within a group.
WIDTH = 1.5  # They are this many times as wide as that sum.
DECAY = 2.5  # Their weights fall with this power of the distance.
RMS_WEIGHT = 0.5

# The standardisation of the features.
SAMPLE_ATOMS = 6000  # These are enough for a mean and a deviation.
MAX_SAMPLE_OF_FRAME = 1000  # One large frame must neither decide them nor fill the memory.
PRIOR_ATOMS = 10  # All elements' statistics count as this many atoms in each one's own.
PRODUCT_GAIN = 0.3  # Features of four and more bodies get this share of the others' gain.


def new_model(dataset: Dataset, compute: Compute, seed: int) -> Potential:
    model = random_start(dataset, compute, seed)
    refit_offsets(model, dataset.training, compute)
    return model


@torch.no_grad()
def random_start(dataset: Dataset, compute: Compute, seed: int) -> Potential:
    """Return all of a new model but the fit of its offsets."""
    sizes, statistics = dataset.sizes, dataset.statistics
    model = Potential(sizes, dataset.numbers)
    generator = torch.Generator().manual_seed(seed)
    counts = statistics.atoms_by_element
    known = _how_well_known(counts)
    approach = closest_approach(statistics.shortest, model.numbers, sizes.cutoff, known)

    model.mixing.trust[:, 0] = torch.from_numpy(counts / (counts + TRUSTED_ATOMS)).sqrt()
    model.mixing.proportions.copy_(_proportions(counts, sizes.element_rank - 1, generator))
    for network in model.networks:
        gaussians = _gaussians(sizes, torch.from_numpy(approach.expected), torch.from_numpy(known), generator)
        network.radial.start.copy_(gaussians)
        network.radial.scale.fill_(max(1.0, statistics.mean_neighbors) ** -0.5)
        network.mlp.scale.fill_(ENERGY_SCALE * statistics.force_scale)
    for name, stack in model.matrices.items():
        scale = MATRIX_SCALES.get(name.split()[0], 1.0)
        stack[0].normal_(0, scale * max(1, stack.shape[-2]) ** -0.5, generator=generator)
    if model.charges:
        start_charges(model, counts, generator)
    if sizes.zbl:
        set_repulsion(model, approach)
    model.to(compute.device, compute.dtype)
    for depth in range(len(model.networks)):
        standardize(model, depth, dataset, compute, seed)
    set_isolated_atoms(model, dataset.training, compute)
    return model


def standardize(model: Potential, depth: int, dataset: Dataset, compute: Compute, seed: int) -> None:
    """Set each element's mean and deviation of a network's features. A rare element leans on those of all."""
    sizes, elements = model.sizes, len(model.numbers)
    sample = _sample_atoms(dataset.training, elements, seed)

    def moments(examples: list[Example]) -> np.ndarray:
        """(elements, 3, features) the sums of 1, x and x²."""
        sums = model.offsets.new_zeros(elements, 3, sizes.features)
        parts = [e.neighborhoods.surroundings(sample[e.id], depth) for e in examples if e.id in sample]
        masks = (mask for _, mask in parts)
        for batch in batches_of((part for part, _ in parts), compute.device, size=20_000):
            is_sampled = torch.from_numpy(np.concatenate(list(islice(masks, batch.frames))))
            x = _raw_features(model, depth, batch, compute)[is_sampled].double()
            sums.index_add_(0, batch.element[is_sampled], torch.stack([torch.ones_like(x), x, x * x], 1))
        return sums.cpu().numpy()

    sums = torch.from_numpy(dataset.training.sum(moments))
    borrowed_atoms = PRIOR_ATOMS + (1 - _how_well_known(dataset.statistics.atoms_by_element)) * TRUSTED_ATOMS
    sums += torch.from_numpy(borrowed_atoms)[:, None, None] * sums.sum(0) / sums[:, 0].sum(0)
    mean = sums[:, 1] / sums[:, 0]
    square = sums[:, 2] / sums[:, 0]
    deviation = (square - mean**2).clamp(min=0).sqrt()
    degrees = [torch.arange(count).repeat_interleave(sizes.channels) for count in sizes.feature_groups]
    terms = (2 * torch.cat([torch.zeros(sizes.radial), *degrees]) + 1).sqrt().to(mean)  # √(terms in Σ_m)
    # Some features hardly vary in the data, and must not be blown up for the structures where they do.
    floor = terms * (deviation / terms).mean(1, keepdim=True) + 1e-3 * square.mean(1, keepdim=True).sqrt()
    mlp = model.networks[depth].mlp
    mlp.mean.copy_(mean)
    grades = 1 / terms
    grades[sizes.radial + sizes.channels * sum(sizes.feature_groups[: sizes.shifts]) :] *= PRODUCT_GAIN
    mlp.gain.copy_(grades * torch.where(floor > 1e-6, 1 / (deviation + floor), 1))


def _raw_features(model: Potential, depth: int, batch: Batch, compute: Compute) -> Tensor:
    local = model.local_stage(get_backend(compute.backend, compute.device).density)
    if not depth:
        return local.raw_features(batch)
    *earlier, last = model.message_stages()[:depth]
    return last.receive(batch, run([local, *earlier], batch))[1]


def _how_well_known(atoms_by_element: np.ndarray) -> np.ndarray:
    return np.minimum(1, atoms_by_element / TRUSTED_ATOMS)


def _proportions(counts: np.ndarray, parts: int, generator: torch.Generator) -> Tensor:
    """If there is a part for each element but one, the commonest is left with the shared part alone."""
    if len(counts) == parts + 1:
        return torch.eye(len(counts))[:, np.argsort(counts, kind="stable")[:parts]]
    return torch.randn(len(counts), parts, generator=generator) / max(1, parts) ** 0.5


def _gaussians(sizes: Architecture, shortest: Tensor, known: Tensor, generator: torch.Generator) -> Tensor:
    """Return overlapping Gaussians, from inside each pair's shortest distance to near the cutoff.

    They belong to a few groups in turn. With few elements, each group sums over one neighbour element. With
    more, the first sums over all, and the others weight the elements at random.
    """
    elements = len(shortest)
    k = torch.arange(sizes.radial)
    groups = max(1, min(elements, sizes.radial // MIN_GROUP))
    weights = torch.eye(elements)
    if groups < elements:
        weights = torch.randn(elements, groups, generator=generator)
        weights[:, 0] = 1
    average = known @ weights.double() / known.sum()
    weights = average.lerp(weights.double(), known[:, None])
    inner = INNERMOST * shortest[..., None]
    step = (OUTERMOST * sizes.cutoff / inner).log() / sizes.radial
    centers = inner * (step * k).exp()
    log_eta = -2 * (WIDTH * (groups + OVERLAP) * step * centers).log()
    decay = centers**-DECAY
    decay *= RMS_WEIGHT / decay.square().mean(2, keepdim=True).sqrt()
    return torch.cat([weights[:, k % groups] * decay, log_eta, centers], 2)


def _sample_atoms(examples: ExampleSet, elements: int, seed: int) -> dict[int, np.ndarray]:
    """Draw atoms at random until each element has enough. The result is a mask for each example's id."""
    frames = examples.map(lambda example: example.neighborhoods.element)
    rng = np.random.default_rng(seed)
    counts = np.zeros(elements, int)
    sample = {}
    for id in rng.permutation(len(frames)).tolist():
        element = frames[id]
        wanted = rng.permutation(np.flatnonzero(counts[element] < SAMPLE_ATOMS / elements))[
            :MAX_SAMPLE_OF_FRAME
        ]
        counts += np.bincount(element[wanted], minlength=elements)
        if len(wanted):
            sample[id] = np.isin(np.arange(len(element)), wanted)
    return sample
