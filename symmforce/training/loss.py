"""The loss, which is the square root of a weighted sum of each label's mean squared error.

The root keeps the gradient's size steady as the errors fall. A label of the whole frame counts by its error
per atom, and a label of each atom counts every atom of the set alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symmforce.labels import ENERGY, LABELS, Label
from symmforce.model.outputs import Outputs
from symmforce.options.training import FitOptions
from symmforce.training.examples import Example
from symmforce.training.statistics import Statistics

# The energy's weight starts at this share of the option, and rises by the whole option through the run.
# Forces shape the model quickest, so this lowers the force error of a short fit by up to a sixth.
FIRST_ENERGY_WEIGHT = 0.1


class Term(NamedTuple):
    """What one label asks of a batch, with a row for each atom or for each frame."""

    label: Label
    targets: np.ndarray  # (rows, components)
    weights: np.ndarray  # (rows, 1) on the squared errors
    sizes: np.ndarray  # (frames,) their atoms
    starts: np.ndarray  # (frames,) their first atoms

    def share(self, frames: int, fraction_done: float) -> float:
        """The further factor on its weights, given the labelled frames of a batch on all processes."""
        return (FIRST_ENERGY_WEIGHT + fraction_done if self.label is ENERGY else 1.0) / frames

    def errors(self, outputs: Outputs[np.ndarray]) -> np.ndarray:
        atoms = self.starts[-1] + self.sizes[-1]
        predicted = getattr(outputs, self.label.output)[:atoms].reshape(atoms, -1)
        return (predicted if self.label.per_atom else np.add.reduceat(predicted, self.starts)) - self.targets


class Loss:
    def __init__(self, options: FitOptions, statistics: Statistics) -> None:
        # Small frames lower a default weight in favour of the forces, which is pointless if there are none.
        size = statistics.mean_size if statistics.has_forces else np.inf
        self._weights = {name: options.weight_of(name, size) / statistics.mean_weight for name in LABELS}
        self._mean_size = statistics.mean_size

    def terms(self, examples: Sequence[Example]) -> list[Term]:
        """One for each label that any of the examples has."""
        sizes = np.array([example.size for example in examples], int)
        starts = sizes.cumsum() - sizes
        terms = []
        for name, label in LABELS.items():
            weights = np.array([example.frame.weight_of(name) for example in examples])
            if weights.any():
                weights *= self._weights[name] / label.components
                weights = weights.repeat(sizes) / self._mean_size if label.per_atom else weights / sizes**2
                targets = np.concatenate([_target_rows(label, example) for example in examples])
                terms.append(Term(label, targets, weights[:, None], sizes, starts))
        return terms

    def of_frame(self, example: Example, outputs: Outputs[np.ndarray]) -> float:
        """Return one frame's squared loss, with the energy at its full weight."""
        return sum(self.by_label(example, outputs).values())

    def by_label(self, example: Example, outputs: Outputs[np.ndarray]) -> dict[Label, float]:
        """Return the parts of one frame's squared loss."""
        terms = self.terms([example])
        return {term.label: float((term.weights * term.errors(outputs) ** 2).sum()) for term in terms}


def loss_and_gradient(
    terms: Sequence[Term], outputs: Outputs[np.ndarray], frames: int, fraction_done: float
) -> tuple[float, Outputs[np.ndarray]]:
    """The squared loss of the labelled frames, which come first in the batch, and its gradient.

    `frames` counts the batch's labelled frames on all processes. The gradient is written out by hand,
    because autograd would take longer over it than the kernels take over the model.
    """
    gradient = outputs.map(lambda values: np.zeros(values.shape, values.dtype))
    total = 0.0
    for term in terms:
        label, errors = term.label, term.errors(outputs)
        slopes = errors * term.weights * (2 * term.share(frames, fraction_done))
        total += np.vdot(errors, slopes) / 2
        by_atom = slopes if label.per_atom else slopes.repeat(term.sizes, 0)
        getattr(gradient, label.output)[: len(by_atom)] += by_atom.reshape(-1, *label.shape)
    return float(total), gradient


def _target_rows(label: Label, example: Example) -> np.ndarray:
    """A missing label is zeros, which its weight of 0 keeps out of the loss."""
    if label.name not in example.targets:
        return np.zeros((example.size if label.per_atom else 1, label.components))
    return example.targets[label.name].reshape(-1, label.components)
