"""Which matrices SOAP sees in a model, and how strongly the L2 penalty holds each."""

import math
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from torch import Tensor

from symmforce.compute import Compute
from symmforce.model.definition import Model
from symmforce.threads import in_parallel
from symmforce.training.soap import Soap, moves_bases

# Factors on the L2 penalty. The embeddings start large, and enter the features up to the fourth power.
PENALTY_FACTORS = {"invariants.embed": 0.3, "invariants.mix": 0.3, "mlp.output": 0.5}
MAX_SIDE = 640  # Longer matrices are cut into blocks, since a basis costs the square of its side.
# With more elements than this, only the radial parts that all centres share get a basis over the neighbours.
# Those of the pairs gain nothing from one, and it would take a third of a step.
MANY_ELEMENTS = 16
LARGE_MATRIX = 3.75e6  # rows · columns · (rows + columns)


class Optimizer:
    """SOAP with separate bases for each element and degree, under an L2 penalty.

    The penalty is added to the gradient, not applied as weight decay. SOAP's steps are equally long in every
    direction, so decay hardly restrains those that the data says little about, and long runs would overfit.
    If `anchored`, it holds the weights to what they are now, so that a fine-tuning forgets less.

    Checkpoints name the state by block, so a change to how the blocks are cut needs a migration.
    """

    def __init__(
        self, model: Model, compute: Compute, anchored: bool = False, joined: Tensor | None = None
    ) -> None:
        """With the parameters `joined` in one array on a GPU, all blocks take their steps together."""
        named = dict(model.named_parameters())
        self.parameters = [parameter for parameter in named.values() if parameter.numel()]
        sizes = [parameter.numel() for parameter in named.values()]
        self.gradient = self.parameters[0].new_zeros(sum(sizes))  # of all parameters, end to end
        self._soaps = []
        for (path, parameter), gradient in zip(named.items(), self.gradient.split(sizes), strict=True):
            name = re.sub(r"^rounds\.\d+\.", "", path)  # A round's network is treated as the local one.
            if not parameter.numel():
                continue
            rows, columns = parameter.shape[-2:]
            if name == "mlp.output" and model.sizes.element_rank > 1:
                rows = 1  # Each element's output layer gets a basis of its own.
            shape = parameter.numel() // (rows * columns), rows, columns
            for part in _parts(*shape):
                blocks = parameter.detach().view(shape)[part], gradient.view(shape)[part]
                row_bases = None
                if name == "radial.change" and len(model.numbers) > MANY_ELEMENTS:
                    row_bases = int(part[0].start == 0)
                self._soaps.append(Soap(*blocks, PENALTY_FACTORS.get(name, 1.0), anchored, row_bases))
        self._compiled: Any = None
        self._soaps_by_thread: list[list[Soap]] = [[]]
        if compute.backend == "numba":
            from symmforce.training.compiled_soap import CompiledSoap

            self._compiled = CompiledSoap(self._soaps, compute.threads)
            self._soaps_by_thread = [[] for _ in self._soaps[: compute.threads]]
        elif joined is not None:
            from symmforce.training.batched_soap import BatchedSoap

            self._compiled = BatchedSoap(self._soaps, joined, self.gradient)
        for soap in sorted(self._soaps, key=lambda soap: -_refresh_work(soap)):
            min(self._soaps_by_thread, key=lambda soaps: sum(map(_refresh_work, soaps))).append(soap)

    def step(self, gradient_scale: float, penalty: float, steps_taken: int, learning_rate: float) -> None:
        """Follow `gradient` times the scale."""
        settings = gradient_scale, penalty, steps_taken, learning_rate

        def work(soaps: list[Soap]) -> None:
            for soap in soaps:
                soap.step(*settings)

        if self._compiled and not moves_bases(steps_taken):
            self._compiled.step(*settings)
        else:
            in_parallel(work, self._soaps_by_thread)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": tensor
            for index, soap in enumerate(self._soaps)
            for name, tensor in soap.state().items()
        }


def _refresh_work(soap: Soap) -> int:
    matrices, rows, columns = soap.weights.shape
    return soap.row_bases * rows**3 + matrices * columns**3


def _parts(matrices: int, rows: int, columns: int) -> Iterator[tuple[slice, slice, slice]]:
    """Large matrices each get a block of their own, so that threads can share them out."""
    is_large = rows * columns * (rows + columns) > LARGE_MATRIX
    return product(
        _slices(matrices, 1 if is_large else matrices), _slices(rows, MAX_SIDE), _slices(columns, MAX_SIDE)
    )


def _slices(length: int, longest: int) -> list[slice]:
    pieces = math.ceil(length / longest)
    return [slice(length * k // pieces, length * (k + 1) // pieces) for k in range(pieces)]
