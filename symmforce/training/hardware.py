"""Where a fit runs, and the check of the GPU's training kernels that comes before their first use."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch

from symmforce.backends.check import largest_error, tiny_structure
from symmforce.backends.gpu_checks import Check
from symmforce.backends.select import SECONDS_PER_ATOM, Work, choose_hardware
from symmforce.compute import Compute
from symmforce.data.batch import Neighborhoods
from symmforce.data.frame import Frame
from symmforce.model.architecture import Architecture
from symmforce.options.training import FitOptions
from symmforce.training.dataset import Dataset
from symmforce.training.examples import ExampleSet
from symmforce.training.loop import trainer_for
from symmforce.training.plan import Plan
from symmforce.training.processes import SINGLE_PROCESS
from symmforce.training.start import random_start
from symmforce.training.statistics import Statistics
from symmforce.training.trainer import BATCH_ATOMS, Trainer

CALLS_PER_STEP = 3  # A step of training takes about as long as CALLS_PER_STEP force calls on its atoms.


def with_hardware(plan: Plan, dataset: Dataset) -> Plan:
    """The plan with its hardware chosen. All processes take a GPU, or none does."""
    compute, fit, sizes, processes = plan.compute, plan.fit, dataset.sizes, plan.processes
    batch = fit.batch_size * dataset.statistics.mean_size / processes.count if fit.batch_size else BATCH_ATOMS
    batch = min(max(batch, dataset.statistics.mean_size), dataset.statistics.atoms)
    atoms = CALLS_PER_STEP * batch
    steps = min(
        (fit.epochs or math.inf) * dataset.statistics.atoms / (batch * processes.count),
        (fit.time or math.inf) * compute.threads / (SECONDS_PER_ATOM * atoms),
    )
    check = Check(
        "training",
        "symmforce.training.gpu_trainer",
        lambda chosen: training_error(replace(plan, compute=chosen), sizes, dataset.numbers),
    )
    compute = processes.run_on_each(
        lambda: choose_hardware(compute, sizes, dataset.numbers, Work(atoms, steps), check)
    )
    if len(set(processes.gather(compute.device.type))) > 1:
        compute = compute.on_cpu()
    return replace(plan, compute=compute)


def training_error(plan: Plan, sizes: Architecture, numbers: Sequence[int]) -> float:
    """The largest relative error of the plan's back end, in a gradient and in the optimiser's steps."""
    plan = replace(plan, fit=FitOptions(), processes=SINGLE_PROCESS, lineage=None)
    plain = replace(plan.compute.on_cpu(), backend="reference")
    dataset = _tiny_dataset(sizes, numbers, plain)
    model = random_start(dataset, plain, seed=0)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    tested = trainer_for(deepcopy(model).to(plan.compute.device), dataset, plan)
    reference = trainer_for(model, dataset, replace(plan, compute=plain))
    errors = []
    with torch.enable_grad():
        for step in range(4):  # On a GPU, the last of these replays both graphs.
            before = deepcopy(reference.state())
            for name, tensor in tested.state().items():
                tensor.copy_(before[name])
            for trainer in (tested, reference):
                trainer.compute_gradient(step, 0.0)
            errors.append(largest_error(*([each.gradient.numpy(force=True)] for each in (tested, reference))))
            for trainer in (tested, reference):
                trainer.update(step, 0.01, 1.0)  # The penalty outweighs the gradient's rounding.
            if step:  # The first step's eigenvectors may differ from one device to another.
                errors.append(largest_error(*map(_moments_and_weights, (tested, reference))))
    return float(np.max(errors))


def _moments_and_weights(trainer: Trainer) -> list[np.ndarray]:
    state = trainer.state().items()
    moments = [tensor for name, tensor in state if name.startswith("optimizer/") and name.endswith("/mean")]
    groups = moments, trainer.model.parameters()
    return [torch.cat([tensor.flatten() for tensor in group]).numpy(force=True) for group in groups]


def _tiny_dataset(sizes: Architecture, numbers: Sequence[int], compute: Compute) -> Dataset:
    """One frame with random labels."""
    atoms = tiny_structure(numbers, sizes.cutoff)
    rng = np.random.default_rng(0)
    labels = {
        "energy": np.array(1.0),
        "forces": rng.normal(size=(len(atoms), 3)),
        "stress": rng.normal(0, 0.01, 6),
    }
    numbers = list(numbers[:2])
    examples = ExampleSet.distribute(
        [Frame(atoms, labels)],
        lambda _: Neighborhoods.around(atoms, numbers, sizes.cutoff, compute, "the check"),
    )
    return Dataset(examples, ExampleSet([], 0), Statistics.of(examples, len(numbers)), numbers, sizes, "", [])
