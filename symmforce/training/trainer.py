"""The steps of a fit: drawing a batch, computing its gradient, and moving the weights."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from symmforce.backends.select import get_backend
from symmforce.data.batch import Batch
from symmforce.potential import Potential
from symmforce.training.dataset import Dataset
from symmforce.training.examples import Example
from symmforce.training.loss import Loss, Term, loss_and_gradient
from symmforce.training.optimizer import Optimizer
from symmforce.training.plan import Plan
from symmforce.training.priors import choose_priors
from symmforce.training.priors.demand import Demand, add_penalties
from symmforce.training.rehearsal import Rehearsal

BATCH_ATOMS = 256  # for each process, unless `batch_size` is given
MIN_STEPS_PER_EPOCH = 8  # A small set gets smaller batches, so that its epochs still have this many steps.


class Drawn(NamedTuple):
    """What this process works on in one step."""

    step: int
    examples: list[Example]
    terms: list[Term]
    frames: int  # the labelled ones of all processes
    demands: Sequence[Demand]


class Trainer:
    """A step's frames follow from the seed and the step's number alone, so a run can go on from any step."""

    def __init__(
        self, model: Potential, dataset: Dataset, plan: Plan, parameters: Tensor | None = None
    ) -> None:
        """`parameters` are the model's, if they lie end to end on a GPU."""
        compute = plan.compute
        self.model = model
        self.examples = dataset.training
        self.loss = Loss(plan.fit, dataset.statistics)
        self.priors = choose_priors(plan, model, dataset)
        self._rehearsal = None
        if dataset.rehearsed:
            self._rehearsal = Rehearsal(dataset.rehearsed, model, compute, dataset.statistics.mean_weight)
        self._gradient_scale = 0.0
        self._next: tuple[Drawn, Batch | None] | None = None
        self._plan = plan
        self._mean_size = dataset.statistics.mean_size
        self._bound = get_backend(compute.backend, compute.device).bind(model, compute.threads)
        self._optimizer = Optimizer(model, compute, plan.is_fine_tuning, parameters)
        self.steps_per_epoch = steps_per_epoch(dataset, plan)

    @property
    def gradient(self) -> Tensor:
        """That of the last `compute_gradient`, in all parameters end to end."""
        return self._gradient_scale * self._optimizer.gradient

    def compute_gradient(self, step: int, fraction_done: float) -> float | None:
        """Find the gradient for `update`, and return the loss, or NaN if that gradient is not finite.

        A trainer that would have to wait for the loss returns None.
        """
        gradient = self._optimizer.gradient
        sums = self._gradient_of_shard(step, fraction_done)
        if self._plan.processes.count > 1:
            total, summed = self._plan.processes.sum([gradient, gradient.new_tensor(sums)])
            gradient.copy_(total)
            sums = summed.tolist()
        squared_loss, penalties = sums
        self._gradient_scale = 0.5 / math.sqrt(squared_loss + penalties + 1e-12)  # the square root's slope
        is_finite = math.isfinite(gradient.dot(gradient).item() + squared_loss)
        return math.sqrt(squared_loss) if is_finite else math.nan

    def deferred_losses(self) -> tuple[float, float] | None:
        """The mean and the highest of the losses that were not returned since the last call, if any."""
        return None

    def update(self, steps_taken: int, learning_rate: float, penalty: float) -> None:
        """Move the weights.

        Only one process does, since eigenvectors could differ between unlike machines.
        """
        if self._plan.processes.is_main:
            self._optimizer.step(self._gradient_scale, penalty, steps_taken, learning_rate)
        self._plan.processes.copy_from_main(self._optimizer.parameters)

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the model, the optimiser and the rehearsal."""
        parts = {"model": self.model.state_dict(), "optimizer": self._optimizer.state()}
        if self._rehearsal:
            parts["rehearsal"] = self._rehearsal.state()
        return {
            f"{part}/{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()
        }

    def _gradient_of_shard(self, step: int, fraction_done: float) -> list[float]:
        """Give the optimiser the gradient of the squared loss plus the priors, and return those two."""
        drawn, batch = self._next if self._next and self._next[0].step == step else self._draw_batch(step)
        if batch is None:
            self._optimizer.gradient.zero_()
            return [0.0, 0.0]

        def draw_next() -> None:
            self._next = self._draw_batch(step + 1)

        outputs, pullback = self._bound.with_pullback(batch, meanwhile=draw_next)
        unlabelled = slice(sum(example.size for example in drawn.examples), None)
        with np.errstate(all="ignore"):  # A diverged model overflows.
            squared_loss, slopes = loss_and_gradient(drawn.terms, outputs, drawn.frames, fraction_done)
            penalties = add_penalties(drawn.demands, outputs.forces[unlabelled], slopes.forces[unlabelled])
            self._optimizer.gradient.copy_(pullback(slopes))
        return [squared_loss, penalties]

    def _draw(self, step: int) -> Drawn:
        seed, processes = self._plan.fit.seed, self._plan.processes
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rounds = _batches_of_epoch(self.examples.rounds, self.steps_per_epoch, seed, epoch)[step_in_epoch]
        examples, frames = self.examples.batch(rounds)
        rng, atoms = np.random.default_rng([seed, step]), frames * self._mean_size
        demands = processes.shard([demand for prior in self.priors for demand in prior.draw(rng, atoms)])
        if self._rehearsal:
            examples += processes.shard(self._rehearsal.draw(rng, atoms))
        return Drawn(step, examples, self.loss.terms(examples), frames, demands)

    def _draw_batch(self, step: int) -> tuple[Drawn, Batch | None]:
        """The batch has the examples and then the demands, if there are any."""
        drawn = self._draw(step)
        structures = [each.neighborhoods for each in drawn.examples] + [
            each.structure for each in drawn.demands
        ]
        return drawn, Batch.join(structures, self._plan.compute.device) if structures else None


def steps_per_epoch(dataset: Dataset, plan: Plan) -> int:
    examples = dataset.training
    usual_size = round(plan.processes.count * BATCH_ATOMS / dataset.statistics.mean_size)
    batch_size = plan.fit.batch_size or max(1, min(usual_size, examples.size // MIN_STEPS_PER_EPOCH))
    return min(examples.rounds, math.ceil(examples.size / batch_size))


@lru_cache(1)
def _batches_of_epoch(rounds: int, steps: int, seed: int, epoch: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng([seed, epoch, 1]).permutation(rounds), steps)
