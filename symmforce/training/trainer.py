"""The steps of a fit: drawing a batch, computing its gradient, and moving the weights."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from symmforce.data.batch import Batch
from symmforce.potential import Potential
from symmforce.training.dataset import Dataset
from symmforce.training.loss import Loss
from symmforce.training.optimizer import Optimizer
from symmforce.training.plan import Plan
from symmforce.training.priors import choose_priors
from symmforce.training.priors.demand import add_penalties
from symmforce.training.rehearsal import Rehearsal

BATCH_ATOMS = 256  # for each process, unless `batch_size` is given
MIN_STEPS_PER_EPOCH = 8  # A small set gets smaller batches, so that its epochs still have this many steps.


class Trainer:
    """A step's frames follow from the seed and the step's number alone, so a run can go on from any step."""

    def __init__(self, model: Potential, dataset: Dataset, plan: Plan) -> None:
        compute = plan.compute
        self.model = model
        self.examples = dataset.training
        self.loss = Loss(plan.fit, dataset.statistics)
        self.priors = choose_priors(plan, model, dataset)
        self._rehearsal = None
        if dataset.rehearsed:
            self._rehearsal = Rehearsal(dataset.rehearsed, model, compute, dataset.statistics.mean_weight)
        self.gradients: Sequence[Tensor] = ()
        self._plan = plan
        self._mean_size = dataset.statistics.mean_size
        self._forward = model.bound(compute.backend, compute.threads)
        threads = compute.threads if compute.backend == "numba" else 1
        self._optimizer = Optimizer(model, threads, anchored=plan.is_fine_tuning)
        usual_size = round(plan.processes.count * BATCH_ATOMS / self._mean_size)
        batch_size = plan.fit.batch_size or max(1, min(usual_size, self.examples.size // MIN_STEPS_PER_EPOCH))
        self.steps_per_epoch = min(self.examples.rounds, math.ceil(self.examples.size / batch_size))

    def compute_gradient(self, step: int, fraction_done: float) -> float:
        """Set the `gradients` for `update`, and return the loss, or NaN if they are not finite."""
        gradients, sums = self._gradient_of_shard(step, fraction_done)
        *gradients, totals = self._plan.processes.sum([*gradients, gradients[0].new_tensor(sums)])
        squared_loss, penalties = totals.tolist()
        slope = 0.5 / math.sqrt(squared_loss + penalties + 1e-12)  # of the square root
        self.gradients = torch._foreach_mul(gradients, slope)
        norm = torch.nn.utils.get_total_norm(self.gradients, foreach=True).item()
        return math.sqrt(squared_loss) if math.isfinite(norm + squared_loss) else math.nan

    def update(self, steps_taken: int, learning_rate: float, penalty: float) -> None:
        """Move the weights.

        Only one process does, since eigenvectors could differ between unlike machines.
        """
        if self._plan.processes.is_main:
            self._optimizer.step(self.gradients, steps_taken, learning_rate, penalty)
        self._plan.processes.copy_from_main(self._optimizer.parameters)

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the model, the optimiser and the rehearsal."""
        parts = {"model": self.model.state_dict(), "optimizer": self._optimizer.state()}
        if self._rehearsal:
            parts["rehearsal"] = self._rehearsal.state()
        return {
            f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()
        }

    def _gradient_of_shard(self, step: int, fraction_done: float) -> tuple[Sequence[Tensor], list[float]]:
        """The gradient of the squared loss plus the priors, and their two values."""
        seed, device, parameters = self._plan.fit.seed, self._plan.compute.device, self._optimizer.parameters
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rounds = _batches_of_epoch(self.examples.rounds, self.steps_per_epoch, seed, epoch)[step_in_epoch]
        examples, frames = self.examples.batch(rounds)
        rng = np.random.default_rng([seed, step])
        drawn = [demand for prior in self.priors for demand in prior.draw(rng, frames * self._mean_size)]
        demands = self._plan.processes.shard(drawn)
        if self._rehearsal:
            examples += self._plan.processes.shard(self._rehearsal.draw(rng, frames * self._mean_size))
        structures = [example.neighborhoods for example in examples] + [
            demand.structure for demand in demands
        ]
        if not structures:
            return [torch.zeros_like(parameter) for parameter in parameters], [0.0, 0.0]

        outputs = self._forward(Batch.join(structures, device))
        values = outputs.map(lambda tensor: tensor.numpy(force=True))
        labelled_atoms = sum(example.size for example in examples)
        with np.errstate(all="ignore"):  # A diverged model overflows.
            squared_loss, slopes = self.loss.of_batch(examples, values, frames, fraction_done)
            penalties = add_penalties(demands, values.forces[labelled_atoms:], slopes.forces[labelled_atoms:])
        names = list(vars(outputs))
        cotangents = [torch.from_numpy(getattr(slopes, name)).to(device) for name in names]
        tensors = [getattr(outputs, name) for name in names]
        gradients = torch.autograd.grad(tensors, parameters, cotangents, materialize_grads=True)
        return gradients, [squared_loss, penalties]


@lru_cache(1)
def _batches_of_epoch(rounds: int, steps: int, seed: int, epoch: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng([seed, epoch, 1]).permutation(rounds), steps)
