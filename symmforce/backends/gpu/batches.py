"""A model on the GPU's kernels, for batches."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.gpu.coulomb import fused_coulomb_potentials
from symmforce.backends.gpu.messages import fused_message_density
from symmforce.backends.gpu.pipeline import EdgeList, Pipeline
from symmforce.backends.gpu.totals import Totals, to_outputs
from symmforce.backends.gpu.transfer import download
from symmforce.backends.gpu.verlet_list import atom_order
from symmforce.backends.reference import AutogradModel
from symmforce.backends.weights import is_local
from symmforce.data.batch import Batch
from symmforce.model.charges import ChargeStage
from symmforce.model.messages import MessageStage
from symmforce.model.outputs import Outputs
from symmforce.model.stage import Stage


class GpuModel(AutogradModel):
    """With gradients enabled, only the first density is fused. Without, so is all work on edges and charges.

    `predict` runs a local model wholly on the engine's kernels, with the weights as it first saw them.
    """

    def stages(self) -> list[Stage]:
        stages = super().stages()
        return stages if torch.is_grad_enabled() else list(map(_fused, stages))

    def predict(self, batch: Batch) -> Outputs[np.ndarray]:
        if not is_local(self.model) or not len(batch.pair):
            return super().predict(batch)
        pipeline, element = self._pipeline, batch.element.cpu().numpy()
        rows, elements = (batch.pair.new_tensor(array) for array in (atom_order(element), element))
        edges = EdgeList(batch.vectors.contiguous(), batch.neighbor, batch.pair)
        ranges = batch.first, batch.first[1:].clone(), torch.zeros_like(elements)
        totals = Totals(*(pipeline.offsets.new_zeros(len(element), *row) for row in ((), (3,), (6,), (4,))))

        def find_edges(start: int, order: Tensor) -> None:
            pipeline.gather(order, *ranges, edges, edges)

        with torch.cuda.device_of(rows):
            pipeline.reserve(len(rows), int(batch.first.diff().max()))
            pipeline(rows, elements, find_edges, totals, stresses=True)
        uncertainty = self.model.uncertainty
        return to_outputs(Totals(*download(totals)), uncertainty.formula() if uncertainty else None, element)

    @cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(self.model, self.model.isolated.device, self.model.isolated.dtype)


def _fused(stage: Stage) -> Stage:
    if isinstance(stage, MessageStage):
        return replace(stage, density=fused_message_density)
    return replace(stage, potentials=fused_coulomb_potentials) if isinstance(stage, ChargeStage) else stage
