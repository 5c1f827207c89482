"""Giving a trained model its `Uncertainty`, whose docstring has the formulas and the meaning of C."""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods, batches_of
from symmforce.inference.evaluator import Evaluator
from symmforce.model.outputs import Outputs
from symmforce.model.uncertainty import DEFICIT_SLOPE, HEADS, Uncertainty, smooth_neighbor_count
from symmforce.potential import Potential
from symmforce.training.dataset import Dataset
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.rehearsal import StoredStructure

# The matrices C.
MAX_ATOMS = 200_000  # A larger set is thinned evenly.
MAX_FEATURES = 2048  # A larger model uses a random part of its features.
MAX_ENTRIES = 3e7  # So does one whose matrices would hold more numbers than this.
RIDGE = 1e-4  # of the features' mean square. From 10⁻³ to 10⁻⁶, the ranking of atoms hardly changes.
FINE_TUNING_RIDGE = 1e-3  # It is larger, because the features of the parent's data have moved a little.

# The size of the uncertainty.
PRIOR_ATOMS = 10  # The factor of all elements counts as this many atoms in each one's own.
SYMMETRIC_FORCE = 1e-4  # eV/Å. A smaller force vanishes by symmetry, and says nothing of a model's errors.
UNLABELLED_ERROR = 0.2  # Data with no forces is taken to have errors of this share of the RMS force.


@torch.no_grad()
def calibrate(model: Potential, dataset: Dataset, compute: Compute) -> None:
    """If the model has an uncertainty already, as after a fine-tuning, what that one knew stays known."""
    elements, statistics = len(model.numbers), dataset.statistics
    generator = torch.Generator().manual_seed(0)
    used = used_features(model, generator)
    sample = dataset.training.thinned(MAX_ATOMS)

    uncertainty = Uncertainty(elements, model.sizes.features)
    _set_ranges(uncertainty, dataset, model.cutoff)
    moments = _second_moments(model, sample, dataset.rehearsed, used, compute)
    ridge = RIDGE
    if model.uncertainty is not None:
        moments = _inherit(uncertainty, moments, deepcopy(model.uncertainty).cpu(), used)
        ridge = FINE_TUNING_RIDGE
    _draw_heads(uncertainty, moments, used, ridge, generator)
    model.uncertainty = uncertainty.to(compute.device, compute.dtype)

    is_inherited = uncertainty.factor.cpu().numpy() > 0
    uncertainty.factor[uncertainty.factor == 0] = UNLABELLED_ERROR * statistics.force_scale / HEADS**0.5
    uncertainty.probe.mul_(uncertainty.factor[:, None, None])
    for _ in range(2):  # An element's factor also changes the uncertainty of its neighbours.
        correction = _corrections(model, dataset.validation, is_inherited, compute)
        if correction is None:
            correction = _corrections(model, sample, is_inherited, compute)
            if correction is not None:
                # A few frames are easily overfitted, so their errors never lower what a parent has measured.
                measured = torch.from_numpy(is_inherited)
                correction[measured] = correction[measured].clamp(min=1)
        if correction is not None:
            uncertainty.set_factor(uncertainty.factor * correction)
    uncertainty.slope.fill_(DEFICIT_SLOPE * statistics.force_scale)
    # Unlike machines round differently.
    dataset.training.processes.copy_from_main(list(uncertainty.buffers()))


def _set_ranges(uncertainty: Uncertainty, dataset: Dataset, cutoff: float) -> None:
    """Note the shortest distances and the numbers of neighbours. An element with no atoms gets zeros."""

    def lowest_counts(examples: list[Example]) -> np.ndarray:
        lowest = np.full((len(dataset.numbers), 3), np.inf)
        for batch in batches_of((example.neighborhoods for example in examples), torch.device("cpu")):
            counts = batch.first.diff()
            # The lowest of the negated counts gives the highest count.
            columns = np.stack([counts, -counts, smooth_neighbor_count(batch, cutoff)], 1)
            np.minimum.at(lowest, batch.element.numpy(), columns)
        return lowest

    counts = torch.from_numpy(abs(np.nan_to_num(dataset.training.minimum(lowest_counts), posinf=0)))
    uncertainty.neighbors.copy_(counts[:, :2])
    uncertainty.sparsest.copy_(counts[:, 2])
    uncertainty.shortest.copy_(torch.from_numpy(dataset.statistics.shortest).clamp(max=cutoff))


def used_features(model: Potential, generator: torch.Generator) -> Tensor:
    """Return the indices of those that C is of."""
    live = model.mlp.live.cpu().nonzero()[:, 0]
    most = min(MAX_FEATURES, int((MAX_ENTRIES / len(model.numbers)) ** 0.5))
    return live[torch.randperm(len(live), generator=generator)][:most]


def feature_products(
    model: Potential, structures: Iterable[Neighborhoods], used: Tensor, compute: Compute
) -> np.ndarray:
    """(elements, used, used) the sum of φ·φᵀ over each element's atoms."""
    sums = torch.zeros(len(model.numbers), len(used), len(used), dtype=torch.float64)
    parts = (part for structure in structures for part in structure.in_parts())
    for batch in batches_of(parts, compute.device, size=50_000):
        features = model.standard_features(batch, compute.backend).cpu()[:, used].double()
        for element in batch.element.unique().tolist():
            rows = features[batch.element.cpu() == element]
            sums[element] += rows.T @ rows
    return sums.numpy()


def _second_moments(
    model: Potential, examples: ExampleSet, rehearsed: list[StoredStructure], used: Tensor, compute: Compute
) -> Tensor:
    """(elements, used, used) C, of the examples and of the structures that a fine-tuning has rehearsed."""
    elements = len(model.numbers)
    others = [model.neighborhoods(Atoms(**stored), compute, "the sample") for stored in rehearsed]
    counts = np.sum(examples.map(lambda example: example.composition(elements)), 0)
    counts += sum(np.bincount(structure.element, minlength=elements) for structure in others)
    sums = examples.sum(
        lambda some: feature_products(model, (each.neighborhoods for each in some), used, compute)
    )
    sums += feature_products(model, others, used, compute)
    return torch.from_numpy(sums / np.maximum(counts, 1)[:, None, None])


def _inherit(uncertainty: Uncertainty, moments: Tensor, old: Uncertainty, used: Tensor) -> Tensor:
    """Widen the ranges by the parent's, and return C with an equal part of the parent's data."""
    span = old.span[:, used].double()
    seen_now = moments.flatten(1).any(1)
    seen_before = span.flatten(1).any(1)
    uncertainty.factor.copy_(old.factor)
    uncertainty.shortest.copy_(uncertainty.shortest.minimum(old.shortest))
    uncertainty.neighbors[:, 1] = uncertainty.neighbors[:, 1].maximum(old.neighbors[:, 1])
    for now, before in (
        (uncertainty.neighbors[:, 0], old.neighbors[:, 0]),
        (uncertainty.sparsest, old.sparsest),
    ):
        now.copy_(torch.where(seen_before & (~seen_now | (before < now)), before, now))
    return (moments + span @ span.mT) / (1 + (seen_now & seen_before))[:, None, None]


def _draw_heads(
    uncertainty: Uncertainty, moments: Tensor, used: Tensor, ridge: float, generator: torch.Generator
) -> None:
    """Set the span from C, and the probe to C^(-1/2) times random directions."""
    values, vectors = torch.linalg.eigh(moments)
    values = values.flip(1).clamp(min=0)
    vectors = vectors.flip(2)
    rank = min(len(used), uncertainty.span.shape[2])
    uncertainty.span[:, used, :rank] = (vectors * values.sqrt()[:, None])[..., :rank].float()
    ridge *= moments.mean(0).diagonal().median().clamp(min=1e-6).item()
    whitening = (vectors * (values + ridge).rsqrt()[:, None]) @ vectors.mT
    draws = torch.randn(max(len(used), HEADS), HEADS, generator=generator, dtype=torch.float64)
    directions = torch.linalg.qr(draws)[0][: len(used)]  # At right angles, they estimate a length better.
    uncertainty.probe[:, used] = (whitening @ directions).float()


def _corrections(
    model: Potential, examples: ExampleSet, is_inherited: np.ndarray, compute: Compute
) -> Tensor | None:
    """Return the likeliest ratio of each element's errors to its uncertainty, or None if no force tests it.

    An element with few atoms leans on the ratio of all elements or, if its factor is inherited, on 1.
    """
    elements = len(model.numbers)

    def sums(example: Example, outputs: Outputs) -> np.ndarray:
        if not example.frame.weight_of("forces"):
            return np.zeros((2, elements))
        assert outputs.uncertainty is not None
        squares = np.square(outputs.forces - example.targets["forces"]).sum(1)
        ratios = squares / np.maximum(outputs.uncertainty**2, 1e-12)
        is_tested = np.linalg.norm(outputs.forces, axis=1) > SYMMETRIC_FORCE
        element = example.neighborhoods.element[is_tested]
        return np.stack(
            [np.bincount(element, ratios[is_tested], elements), np.bincount(element, None, elements)]
        )

    ratios, counts = sum(examples.map_outputs(Evaluator(model, compute), sums), np.zeros((2, elements)))
    if not ratios.any():
        return None
    prior = np.where(is_inherited, 1, ratios.sum() / counts.sum())
    return torch.tensor(np.sqrt((ratios + PRIOR_ATOMS * prior) / (counts + PRIOR_ATOMS))).to(model.isolated)
