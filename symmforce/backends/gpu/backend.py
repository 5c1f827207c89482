"""The GPU's implementation of `Backend`."""

from torch import Tensor

from symmforce.backends.autograd import fused_density
from symmforce.backends.gpu.engine import GpuEngine
from symmforce.backends.interface import Engine
from symmforce.backends.reference import ReferenceBackend
from symmforce.backends.weights import is_local
from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.model.density import Edges
from symmforce.triton_kernels import launchers


class GpuBackend(ReferenceBackend):
    """The engine is fused as a whole. For batches only the density is, and autograd does the rest."""

    def density(self, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
        return fused_density(launchers, vectors, radial, edges)

    def engine(self, model: Model, compute: Compute) -> Engine:
        return GpuEngine(model, compute) if is_local(model) else super().engine(model, compute)
