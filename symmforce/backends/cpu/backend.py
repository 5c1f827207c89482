"""The CPU's implementation of `Backend`."""

from collections.abc import Callable

from torch import Tensor

from symmforce.backends.autograd import fused_density
from symmforce.backends.cpu import density as density_kernels
from symmforce.backends.cpu.batches import FusedModel
from symmforce.backends.cpu.compiler.kernel import Form, compiled
from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.cpu.kernels.density import DensityForm, density_sums
from symmforce.backends.cpu.kernels.sites import passes, sites
from symmforce.backends.interface import BoundModel, Engine
from symmforce.backends.reference import ReferenceBackend
from symmforce.backends.weights import is_fused
from symmforce.compute import Compute
from symmforce.model.architecture import Architecture
from symmforce.model.definition import Model
from symmforce.model.density import Edges
from symmforce.threads import in_background


class CpuBackend(ReferenceBackend):
    """The whole model is fused, in training too."""

    def prepare(self, sizes: Architecture, compute: Compute) -> None:
        kernels: list[tuple[Callable, Form]] = [
            (density_sums, DensityForm(sizes.l_max, sizes.radial, axes=3, parts=1))
        ]
        kernels += [(sites, form) for parts in (1, 2) for form in passes(sizes, parts)]
        in_background(lambda: [compiled(function, form, compute.numpy_dtype) for function, form in kernels])

    def density(self, vectors: Tensor, radial: Tensor, edges: Edges[Tensor]) -> Tensor:
        return fused_density(density_kernels, vectors, radial, edges)

    def bind(self, model: Model, threads: int | None = None) -> BoundModel:
        return FusedModel(model, threads) if is_fused(model) else super().bind(model, threads)

    def engine(self, model: Model, compute: Compute) -> Engine:
        return CpuEngine(model, compute) if is_fused(model) else super().engine(model, compute)
