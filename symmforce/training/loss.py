"""The loss: the square root of a weighted sum of mean squared errors.

The root keeps the gradient's size steady as the errors fall. The energy's weight rises through the run,
since forces shape the model quickest and energies are what is left to fit at the end.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from tune import TUNE

from symmforce.data.batch import Batch
from symmforce.nn.evaluator import Result
from symmforce.nn.forces import Prediction
from symmforce.ops.backends import Compute
from symmforce.options import FitOptions
from symmforce.training.dataset import Example


class Loss:
    def __init__(self, options: FitOptions, examples: Sequence[Example], compute: Compute) -> None:
        self.compute = compute
        self.label_weights = np.array([options.energy_weight, options.forces_weight, options.stress_weight])
        self.label_weights /= np.mean([example.frame.weight for example in examples])
        self.mean_size = np.mean([example.size for example in examples])

    def squared(self, prediction: Prediction, batch: Batch, examples: Sequence[Example], progress: float) -> Tensor:
        """The loss before its root, on the leading frames of a batch. `progress` runs from 0 to 1."""
        frames, sizes = len(examples), np.array([example.size for example in examples])
        weights = np.array([example.weights for example in examples]) * self.label_weights / frames
        weights[:, 0] *= 0.1 + progress

        def tensor(values: np.ndarray | list, dtype: str = self.compute.numpy_dtype) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype)).to(self.compute.device)

        energy = batch.sum_by_frame(prediction.energies)[:frames] - tensor([e.energy for e in examples], "float64")
        forces = prediction.forces[: sizes.sum()] - tensor(np.concatenate([e.forces for e in examples]))
        per_atom = forces.square().sum(1)
        if d := TUNE.get("huber"):
            per_atom = 2 * d * ((per_atom + d * d).sqrt() - d) if d > 0 else (per_atom + 1e-6).sqrt()
            if d < 0:
                per_atom = per_atom * 2 * per_atom.detach().mean()
        total = per_atom @ tensor(np.repeat(weights[:, 1], sizes) / (3 * self.mean_size))
        total = total + energy.square() @ tensor(weights[:, 0] / sizes**2, "float64")
        if weights[:, 2].any():
            strain = batch.sum_by_frame(prediction.strain_gradients)[:frames]
            strain = strain - tensor([example.strain_gradient for example in examples])
            total = total + strain.square().sum(1) @ tensor(weights[:, 2] / (6 * sizes**2))
        return total

    def by_frame(self, examples: Sequence[Example], results: Sequence[Result]) -> np.ndarray:
        """Each frame's squared loss, with the energy at its full weight."""
        errors = np.array([example.squared_errors(result) for example, result in zip(examples, results, strict=True)])
        errors[:, 1] *= [example.size / self.mean_size for example in examples]
        return (errors * [example.weights for example in examples]) @ self.label_weights
