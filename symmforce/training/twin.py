"""The fit of a twin: a tiny local model that follows the quick changes of another model's forces.

What a twin misses acts only at the outer steps, which is harmless as long as it changes slowly. So the twin
is fitted to pairs of frames that lie a step apart. With r the force that it misses, the loss is

    Σ (r₁ − r₀)² / m  +  LEVEL · Σ (r₀² + r₁²) / m.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from symmforce.backends.select import get_backend
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.data.frame import Frame
from symmforce.model.architecture import Architecture
from symmforce.options.training import FitOptions, ModelOptions
from symmforce.potential import Potential
from symmforce.threads import stop_if_interrupted, torch_threads
from symmforce.training.dataset import Dataset, examples_of
from symmforce.training.optimizer import Optimizer
from symmforce.training.plan import Plan
from symmforce.training.schedule import WARM_UP_STEPS
from symmforce.training.start import random_start
from symmforce.training.statistics import Statistics
from symmforce.training.trainer import BATCH_ATOMS

LEVEL = 0.01  # The missed force itself counts this much beside its change.
LEARNING_RATE = 0.02


class Pair(NamedTuple):
    """Two frames of the same atoms, with the model's forces."""

    before: Frame
    after: Frame
    weights: np.ndarray  # (atoms, 3) 1/m, or 0 for a force that does not count


def fit_twin(
    model: Potential, pairs: Sequence[Pair], sizes: Architecture, steps: int, seed: int
) -> Potential:
    """Fit on one thread, so that no bit of the twin depends on the number of threads."""
    compute = Compute.choose(device="cpu", threads=1)
    frames = [frame for pair in pairs for frame in (pair.before, pair.after)]
    numbers = sorted({number for frame in frames for number in frame.composition})
    sizes = replace(sizes, element_rank=min(sizes.element_rank, len(numbers)))
    examples = examples_of(frames, numbers, sizes, Plan(ModelOptions(), FitOptions(), compute))
    statistics = Statistics.of(examples, len(numbers))
    structures = [example.neighborhoods for example in examples.shard]
    rng = np.random.default_rng(seed)
    count = min(len(pairs), math.ceil(BATCH_ATOMS / (2 * statistics.mean_size)))
    with torch_threads(1), torch.enable_grad():
        twin = random_start(Dataset(examples, examples, statistics, numbers, sizes, "", []), compute, seed)
        _copy_repulsion(model, twin)
        bound = get_backend(compute.backend, compute.device).bind(twin, 1)
        optimizer = Optimizer(twin, compute)
        for step in range(steps):
            stop_if_interrupted()
            drawn = rng.choice(len(pairs), count, replace=False)
            order = [*(2 * drawn), *(2 * drawn + 1)]
            outputs, pullback = bound.with_pullback(
                Batch.join([structures[k] for k in order], compute.device)
            )
            missed = outputs.forces - np.concatenate([frames[k].labels["forces"] for k in order])
            weights = np.concatenate([pairs[k].weights for k in drawn])
            loss, gradient = _loss_and_gradient(missed.reshape(2, -1, 3), weights / weights.sum())
            slopes = outputs.map(np.zeros_like)
            slopes.forces[:] = gradient.reshape(-1, 3)
            optimizer.gradient.copy_(pullback(slopes))
            rate = LEARNING_RATE * min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps)
            optimizer.step(0.5 / math.sqrt(loss + 1e-12), 0.0, step, rate)
    return twin


def _copy_repulsion(model: Potential, twin: Potential) -> None:
    """The model's walls are the stiffest of its forces, and a twin's frames seldom reach them."""
    elements = torch.tensor([model.numbers.index(number) for number in twin.numbers])
    pairs = (elements[:, None] * len(model.numbers) + elements).flatten()
    for name, values in model.repulsion.named_buffers():
        twin.repulsion.get_buffer(name).copy_(values.cpu()[pairs])


def _loss_and_gradient(missed: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """`missed` is (2, atoms, 3), with the earlier frames first."""
    gradient = 2 * weights * (missed - missed[::-1] + LEVEL * missed)
    return float(np.vdot(missed, gradient)) / 2, gradient
