"""The GPU's implementation of `Backend`."""

from torch import Tensor

from symmforce.backends.autograd import fused_density
from symmforce.backends.gpu.batches import GpuModel
from symmforce.backends.gpu.engine import GpuEngine
from symmforce.backends.gpu.staged_engine import StagedEngine
from symmforce.backends.interface import Backend, Engine
from symmforce.backends.weights import is_local
from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.model.density import Edges
from symmforce.triton_kernels import launchers


class GpuBackend(Backend):
    def density(self, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
        return fused_density(launchers, vectors, radial, edges)

    def bind(self, model: Model, threads: int | None = None) -> GpuModel:
        return GpuModel(model, self.density)

    def engine(self, model: Model, compute: Compute) -> Engine:
        if is_local(model):
            return GpuEngine(model, compute)
        return StagedEngine(self.bind(model.frozen(compute)), compute)
