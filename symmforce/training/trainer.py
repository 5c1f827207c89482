"""The steps of a fit, and the state that they change."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from tune import TUNE

from symmforce.data.batch import Batch
from symmforce.nn.potential import Potential
from symmforce.ops.backends import Compute
from symmforce.options import FitOptions
from symmforce.threads import in_parallel
from symmforce.training.close_range import attraction_penalty, random_dimers
from symmforce.training.dataset import Example
from symmforce.training.loss import Loss
from symmforce.training.soap import Soap

BATCH_ATOMS = 256
WARM_UP = 30  # steps


class Trainer:
    """Which frames a step sees follows from the seed and its number alone, so a run can go on from any step."""

    def __init__(self, model: Potential, examples: Sequence[Example], options: FitOptions, compute: Compute) -> None:
        self.model, self.examples, self.options, self.compute = model, examples, options, compute
        self.loss = Loss(options, examples, compute)
        batch_size = options.batch_size or max(1, min(round(BATCH_ATOMS / self.loss.mean_size), len(examples) // 8))
        self.steps_per_epoch = math.ceil(len(examples) / batch_size)
        self._onset = model.repulsion.onset.cpu().numpy()
        decay = 0.01 if options.weight_decay is None else options.weight_decay
        self.optimizers = {}
        for name, parameter in model.named_parameters():
            if parameter.numel():
                matrix = (parameter.shape[-2], parameter.shape[-1])
                if name == "mlp.first" and (b := TUNE.get("blocks")):
                    matrix = (matrix[0] // b, matrix[1])
                if name == "mlp.output":
                    matrix = (1, matrix[1]) if TUNE.get("outfull") else (matrix[0], matrix[1])
                own = TUNE.get("wd_" + name.split(".")[1], 1.0 if parameter.ndim > 2 and name != "radial.change" else 0.0)
                self.optimizers[name] = Soap(parameter, matrix, decay * own)

    def gradient(self, step: int, progress: float) -> float:
        """Compute a step's gradient, and return its loss, or NaN if either is not finite."""
        epoch, place = divmod(step, self.steps_per_epoch)
        chosen = [self.examples[i] for i in _batches(len(self.examples), self.steps_per_epoch, self.options.seed, epoch)[place]]
        structures = [example.neighborhoods for example in chosen]
        if self.model.sizes.zbl:
            structures.append(random_dimers(self._onset, np.random.default_rng([self.options.seed, step]), self.compute))
        batch = Batch.join(structures, self.compute.device)
        prediction = self.model(batch, self.compute.backend, self.compute.threads)
        squared = self.loss.squared(prediction, batch, chosen, progress)
        penalty = attraction_penalty(prediction.forces) if self.model.sizes.zbl else 0
        parameters = [optimizer.parameter for optimizer in self.optimizers.values()]
        gradients = torch.autograd.grad((squared + penalty + 1e-12).sqrt(), parameters, materialize_grads=True)
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm().item()
        clip = TUNE.get("clip", 1.0)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient * (clip / norm) if norm > clip else gradient
        return math.sqrt(squared.item()) if math.isfinite(norm) else math.nan

    def update(self, count: int, progress: float, caution: float) -> float:
        """Move the weights, after `count` earlier updates, and return the learning rate."""
        rate = caution * self.options.learning_rate * min(1, (count + 1) / WARM_UP) * (1 - progress) ** TUNE.get("power", 1)
        for name, optimizer in self.optimizers.items():
            optimizer.step(count, rate * TUNE.get("lr_" + name.split(".")[1], 1))
        return rate

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the model and the optimisers."""
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, optimizer in self.optimizers.items():
            state |= {f"optimizer/{name}/{key}": tensor for key, tensor in optimizer.state().items()}
        return state


@lru_cache(1)
def _batches(frames: int, steps: int, seed: int, epoch: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng([seed, epoch, 1]).permutation(frames), steps)
