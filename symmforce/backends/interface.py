"""What every back end provides: a density, a model for batches, and an engine for one structure."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.integrator import Motion, take_step
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.model.architecture import Architecture
from symmforce.model.definition import Model
from symmforce.model.density import Edges
from symmforce.model.outputs import Outputs
from symmforce.model.uncertainty import novelty_sums

# From the derivatives of a loss in the outputs to its gradient in all parameters, end to end.
Pullback = Callable[[Outputs[np.ndarray]], Tensor]
Meanwhile = Callable[[], Any] | None  # other work, which may overlap with a back end's own

# In a prior's demand, a force that lacks more than these eV/Å counts less and less. Far from the data, forces
# may be thousands of times too large, and the gradient of their square would throw a fit off its course.
SATURATION = 2.0


class BoundModel(ABC):
    """A model made ready for many batches on one back end."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        """With gradients enabled, a loss on the outputs can be differentiated in the model's parameters."""

    @abstractmethod
    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        """The outputs and each atom's novelty, for a model that has an uncertainty."""

    @abstractmethod
    def edge_curvature(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        """A function from a change of the edges' vectors to that of the energy's gradient in them."""

    def with_pullback(
        self, batch: Batch, meanwhile: Meanwhile = None
    ) -> tuple[Outputs[np.ndarray], Pullback]:
        """The outputs on the host, for training."""
        outputs = self(batch)
        if meanwhile:
            meanwhile()

        def pullback(cotangents: Outputs[np.ndarray]) -> Tensor:
            tensors = list(vars(outputs).values())
            weights = [
                torch.from_numpy(getattr(cotangents, name)).to(tensors[0].device) for name in vars(outputs)
            ]
            parameters = list(self.model.parameters())
            gradients = torch.autograd.grad(tensors, parameters, weights, materialize_grads=True)
            return torch.cat([gradient.reshape(-1) for gradient in gradients])

        return outputs.map(lambda tensor: tensor.numpy(force=True)), pullback

    @torch.no_grad()
    def predict(self, batch: Batch) -> Outputs[np.ndarray]:
        """The outputs on the host, with the uncertainty if the model has one."""
        if self.model.uncertainty is None:
            return self(batch).map(_on_host)
        outputs, novelty = self.with_novelty(batch)
        sums = _on_host(novelty_sums(novelty, batch, self.model.cutoff))
        uncertainty = self.model.uncertainty.formula()(sums, batch.element.cpu().numpy())
        return replace(outputs.map(_on_host), uncertainty=uncertainty)


class Engine(ABC):
    """Force calls and dynamics on one structure, with its own copy of a model's weights.

    Only one thread may use an engine at a time.
    """

    electric_field: np.ndarray | None = None  # (3,) V/Å, which acts on a model with charges
    takes_added_forces = False  # If not, its own `advance` is passed over for a `Motion` that has any.
    takes_a_twin = False  # If not, its steps are always plain.

    @abstractmethod
    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        """Without `stresses`, the strain gradients may be a single row, which is their sum over the atoms.

        With `born`, a model with charges gives its Born charges too.
        """

    def advance(self, motion: Motion, steps: int) -> None:
        """Take steps of dynamics, in place. An engine may override this with a compiled form of `take_step`.

        It stops early at a step that `take_step` declines. The uncertainty then has no meaning.
        """
        for _ in range(steps):
            if not take_step(motion, self):
                return


class Backend(ABC):
    """One way to compute what `Model` defines."""

    def prepare(self, sizes: Architecture, compute: Compute) -> None:  # noqa: B027
        """Begin, in the background, to compile what the training of such a model will need."""

    @abstractmethod
    def density(self, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
        """Compute what `plain_density` does, with derivatives of every order."""

    @abstractmethod
    def bind(self, model: Model, threads: int | None = None) -> BoundModel:
        """Make a model ready for training and for batches.

        The model stays on its device and in its precision.
        """

    @abstractmethod
    def engine(self, model: Model, compute: Compute) -> Engine:
        """An engine for the calculator and for dynamics."""


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().astype(float)
