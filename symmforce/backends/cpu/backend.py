"""The CPU's implementation of `Backend`."""

from torch import Tensor

from symmforce.backends.autograd import fused_density
from symmforce.backends.cpu import density as density_kernels
from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.interface import BoundModel, Engine
from symmforce.backends.reference import ReferenceBackend
from symmforce.backends.weights import is_fused
from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.model.density import Edges


class CpuBackend(ReferenceBackend):
    """The whole model is fused, in training too."""

    def density(self, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
        return fused_density(density_kernels, vectors, radial, edges)

    def bind(self, model: Model, threads: int | None = None) -> BoundModel:
        return FusedModel(model, threads) if is_fused(model) else super().bind(model, threads)

    def engine(self, model: Model, compute: Compute) -> Engine:
        return CpuEngine(model, compute) if is_fused(model) else super().engine(model, compute)
