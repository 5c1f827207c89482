"""The reference back end, which runs the definition as it stands.

The other back ends fall back on its classes for whatever their kernels do not cover.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from symmforce.backends.interface import Backend, BoundModel, Engine
from symmforce.compute import Compute
from symmforce.data.batch import Batch
from symmforce.model.definition import Model
from symmforce.model.density import Density, Edges, plain_density
from symmforce.model.outputs import Outputs, differentiate
from symmforce.model.stage import Stage
from symmforce.threads import torch_threads


class ReferenceBackend(Backend):
    def density(self, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
        return plain_density(vectors, radial, edges)

    def bind(self, model: Model, threads: int | None = None) -> BoundModel:
        return AutogradModel(model, self.density)

    def engine(self, model: Model, compute: Compute) -> Engine:
        return PlainEngine(self, model, compute)


class AutogradModel(BoundModel):
    """The model's stages under autograd, with any back end's density."""

    def __init__(self, model: Model, density: Density) -> None:
        super().__init__(model)
        self._density = density

    def __call__(self, batch: Batch) -> Outputs[Tensor]:
        return differentiate(partial(self.model.sites, stages=self.stages()), batch)

    def stages(self) -> list[Stage]:
        return self.model.stages(self._density)

    @torch.enable_grad()
    def edge_curvature(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        vectors = batch.vectors.detach().requires_grad_()
        energies = self.model.run_stages(replace(batch, vectors=vectors), self._density)
        (gradients,) = torch.autograd.grad(energies.sum(), vectors, create_graph=True)
        return lambda change: torch.autograd.grad(gradients, vectors, change, retain_graph=True)[0]

    def with_novelty(self, batch: Batch) -> tuple[Outputs[Tensor], Tensor]:
        features = self.model.local_stage(self._density).standard_features(batch)
        heads = self.model.required_uncertainty()(features, batch.element)
        return self(batch), heads.square().sum(1)


class PlainEngine(Engine):
    """It searches for neighbours anew in every call, and evaluates a batch of one structure."""

    def __init__(self, backend: Backend, model: Model, compute: Compute) -> None:
        self._compute = compute
        self._bound = backend.bind(model.frozen(compute), compute.threads)

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        model, compute = self._bound.model, self._compute
        structure = model.neighborhoods(atoms, compute, location)
        structure = replace(structure, field=self.electric_field, wants_born_charges=born)
        with torch_threads(compute.torch_threads):
            return self._bound.predict(Batch.join([structure], compute.device))
