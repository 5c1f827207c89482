"""Which matrices SOAP sees in a model, and how strongly the L2 penalty holds each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from symmforce.model.definition import Model
from symmforce.threads import in_parallel
from symmforce.training.soap import Soap

# Factors on the L2 penalty. The embeddings start large, and enter the features up to the fourth power.
PENALTY_FACTORS = {"invariants.embed": 0.1, "invariants.mix": 0.1}
MAX_SIDE = 640  # Longer matrices are cut into blocks, since a basis costs the square of its side.
WORK_PER_THREAD = 3e7  # multiply-adds in a step that make another thread worth waking


@dataclass(frozen=True)
class _Block:
    """The part of a parameter that one `Soap` moves."""

    parameter: int
    shape: tuple[int, int, int]  # of the whole parameter, as a stack of matrices
    part: tuple[slice, slice, slice]
    penalty_factor: float
    anchor: Tensor | None  # what the penalty pulls towards, if not 0
    soap: Soap

    @property
    def work(self) -> int:
        """Its multiply-adds in a step."""
        return 2 * self.soap.weights.numel() * sum(self.soap.weights.shape[1:])


class Optimizer:
    """SOAP with separate bases for each element and degree, under an L2 penalty.

    The penalty is added to the gradient, not applied as weight decay. SOAP's steps are equally long in every
    direction, so decay hardly restrains those that the data says little about, and long runs would overfit.
    If `anchored`, it holds the weights to what they are now, so that a fine-tuning forgets less.

    Checkpoints name the state by block, so a change to how the blocks are cut needs a migration.
    """

    def __init__(self, model: Model, threads: int, anchored: bool = False) -> None:
        named = {name: parameter for name, parameter in model.named_parameters() if parameter.numel()}
        self.parameters = list(named.values())
        self._blocks = []
        for index, (name, parameter) in enumerate(named.items()):
            rows, columns = parameter.shape[-2:]
            if name == "mlp.output" and model.sizes.element_rank > 1:
                rows = 1  # Each element's output layer gets a basis of its own.
            shape = parameter.numel() // (rows * columns), rows, columns
            for part in _parts(*shape):
                soap = Soap(parameter.detach().view(shape)[part])
                anchor = soap.weights.clone() if anchored else None
                self._blocks.append(_Block(index, shape, part, PENALTY_FACTORS.get(name, 1.0), anchor, soap))
        threads = min(threads, math.ceil(sum(block.work for block in self._blocks) / WORK_PER_THREAD))
        self._blocks_by_thread: list[list[_Block]] = [[] for _ in range(threads)]
        for block in sorted(self._blocks, key=lambda block: -block.work):
            least_busy = min(self._blocks_by_thread, key=lambda blocks: sum(block.work for block in blocks))
            least_busy.append(block)

    def step(
        self, gradients: Sequence[Tensor], steps_taken: int, learning_rate: float, penalty: float
    ) -> None:
        def work(blocks: list[_Block]) -> None:
            for block in blocks:
                gradient = gradients[block.parameter].reshape(block.shape)[block.part]
                offset = block.soap.weights if block.anchor is None else block.soap.weights - block.anchor
                block.soap.step(
                    gradient.add(offset, alpha=penalty * block.penalty_factor), steps_taken, learning_rate
                )

        in_parallel(work, self._blocks_by_thread)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}/{name}": tensor
            for index, block in enumerate(self._blocks)
            for name, tensor in {**block.soap.state(), "anchor": block.anchor}.items()
            if tensor is not None
        }


def _parts(matrices: int, rows: int, columns: int) -> Iterator[tuple[slice, slice, slice]]:
    """Large matrices each get a block of their own, so that threads can share them out."""
    is_large = rows * columns * (rows + columns) > WORK_PER_THREAD / 8
    return product(
        _slices(matrices, 1 if is_large else matrices), _slices(rows, MAX_SIDE), _slices(columns, MAX_SIDE)
    )


def _slices(length: int, longest: int) -> list[slice]:
    pieces = math.ceil(length / longest)
    return [slice(length * k // pieces, length * (k + 1) // pieces) for k in range(pieces)]
