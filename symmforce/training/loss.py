"""The loss, which is the square root of a weighted sum of each label's mean squared error.

The root keeps the gradient's size steady as the errors fall. A label of the whole frame counts by its error
per atom, and a label of each atom counts every atom of the set alike.
"""

from collections.abc import Sequence

import numpy as np

from symmforce.labels import ENERGY, LABELS, Label
from symmforce.model.outputs import Outputs
from symmforce.options import FitOptions
from symmforce.training.examples import Example
from symmforce.training.statistics import Statistics

# The energy's weight starts at this share of the option, and rises by the whole option through the run.
# Forces shape the model quickest, so this lowers the force error of a short fit by up to a sixth.
FIRST_ENERGY_WEIGHT = 0.1


class Loss:
    def __init__(self, options: FitOptions, statistics: Statistics) -> None:
        self._weights = {name: options.weight_of(name) / statistics.mean_weight for name in LABELS}
        self._mean_size = statistics.mean_size

    def of_batch(
        self, examples: Sequence[Example], outputs: Outputs[np.ndarray], frames: int, fraction_done: float
    ) -> tuple[float, Outputs[np.ndarray]]:
        """The squared loss of the labelled frames, which come first in the batch, and its gradient.

        `frames` counts the batch's labelled frames on all processes. The gradient is written out by hand,
        because autograd would take longer over it than the kernels take over the model.
        """
        gradient = outputs.map(np.zeros_like)
        total = 0.0
        sizes = np.array([example.size for example in examples], int)
        for label in LABELS.values():
            if not any(label.name in example.targets for example in examples):
                continue
            errors, weights = self._errors(label, examples, sizes, outputs)
            ramp = FIRST_ENERGY_WEIGHT + fraction_done if label is ENERGY else 1.0
            slopes = errors * weights * (ramp / frames)
            total += np.vdot(errors, slopes)
            by_atom = slopes if label.per_atom else slopes.repeat(sizes, 0)
            getattr(gradient, label.output)[: len(by_atom)] += 2 * by_atom.reshape(-1, *label.shape)
        return float(total), gradient

    def of_frame(self, example: Example, outputs: Outputs[np.ndarray]) -> float:
        """One frame's squared loss, with the energy at its full weight."""
        total = 0.0
        for name in example.targets:
            errors, weights = self._errors(LABELS[name], [example], np.array([example.size]), outputs)
            total += np.vdot(errors, errors * weights)
        return float(total)

    def _errors(
        self, label: Label, examples: Sequence[Example], sizes: np.ndarray, outputs: Outputs[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A row of errors for each atom or each frame, and a column of the weights on their squares."""
        predicted = getattr(outputs, label.output)[: sizes.sum()].reshape(-1, label.components)
        targets = np.concatenate([_target_rows(label, example) for example in examples])
        weights = np.array([example.frame.weight_of(label.name) for example in examples])
        weights *= self._weights[label.name] / label.components
        if label.per_atom:
            return predicted - targets, weights.repeat(sizes)[:, None] / self._mean_size
        sums = np.add.reduceat(predicted, sizes.cumsum() - sizes)
        return sums - targets, (weights / sizes**2)[:, None]


def _target_rows(label: Label, example: Example) -> np.ndarray:
    """A missing label is zeros, which its weight of 0 keeps out of the loss."""
    if label.name not in example.targets:
        return np.zeros((example.size if label.per_atom else 1, label.components))
    return example.targets[label.name].reshape(-1, label.components)
