"""`weights.pack_weights` in one launch and its pullback in another, for weights that change in every step."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from symmforce.backends.weights import Weights, pack_weights
from symmforce.model.definition import Model
from symmforce.model.mlp import SKIP_SCALE
from symmforce.triton_kernels.launchers import ELEMENTS, FUSION
from symmforce.triton_kernels.parameters import pack_kernel, unpack_kernel

ONE = -1  # in place of a parameter's index
ALIGNMENT = 4  # numbers, which are 16 bytes or more

Term = tuple[ArrayLike, ArrayLike, ArrayLike]  # a factor, and the indices of two parameters


class Recipe(NamedTuple):
    """(terms, packed numbers) each of which is a sum of products."""

    factor: Tensor
    left: Tensor
    right: Tensor


def join_parameters(model: Model) -> Tensor:
    """Make the model's parameters views of one array, end to end, and return that."""
    parameters = list(model.parameters())
    joined = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, part in zip(parameters, joined.split([each.numel() for each in parameters]), strict=True):
        parameter.data = part.view_as(parameter)
    return joined


class Packing:
    """`weights` and `gradients` are views of one array each. `Weights.lone` is left to the caller."""

    @torch.no_grad()
    def __init__(self, model: Model, parameters: Tensor) -> None:
        """`parameters` is the result of `join_parameters`."""
        shapes = [tensor.shape for tensor in pack_weights(model)]
        starts = np.cumsum(
            [0, *(ALIGNMENT * math.ceil(max(1, shape.numel()) / ALIGNMENT) for shape in shapes)]
        ).tolist()
        spans = [slice(start, start + shape.numel()) for start, shape in zip(starts, shapes, strict=False)]
        self._parameters = parameters
        self._packed, self._packed_bar = (parameters.new_zeros(starts[-1]) for _ in range(2))
        self.weights, self.gradients = (
            Weights(*(array[span].view(shape) for span, shape in zip(spans, shapes, strict=True)))
            for array in (self._packed, self._packed_bar)
        )
        sums = _terms(model)
        most = max(map(len, sums))
        table = np.zeros((most, starts[-1])), *np.full((2, most, starts[-1]), ONE, np.int32)
        for span, shape, terms in zip(spans, shapes, sums, strict=True):
            for row, term in enumerate(terms):
                for column, values in zip(table, term, strict=True):
                    column[row, span] = np.broadcast_to(values, shape).ravel()
        factor, *indices = (torch.from_numpy(column).to(parameters.device) for column in table)
        radial = starts[Weights._fields.index("radial")]
        plane = self.weights.radial[0].numel()
        sizes = starts[-1], radial + plane, radial + 2 * plane, most, ELEMENTS
        self._arguments = parameters, Recipe(factor.to(parameters.dtype), *indices), *sizes
        self._grid = (math.ceil(starts[-1] / ELEMENTS),)

    def pack(self) -> None:
        """It also clears the `gradients`."""
        self._packed_bar.zero_()
        pack_kernel[self._grid](self._packed, *self._arguments, **FUSION)

    def unpack(self, gradient: Tensor) -> None:
        """Write the gradient in the parameters."""
        unpack_kernel[self._grid](
            gradient.zero_(), self._packed_bar, self._packed, *self._arguments, **FUSION
        )


def _terms(model: Model) -> list[list[Term]]:
    """For each field of `Weights`, the terms whose sum it is. They broadcast to its shape."""
    index, start = {}, 0
    for name, parameter in model.named_parameters():
        index[name] = np.arange(start, start := start + parameter.numel()).reshape(parameter.shape)
    trust, sizes = model.mixing.trust.double().cpu().numpy()[:, 0], model.sizes

    def by_element(values: np.ndarray, dimensions: int) -> np.ndarray:
        return values.reshape(-1, *[1] * (dimensions - 1))

    def small(stack: np.ndarray, factor: float = 1.0) -> list[Term]:
        """As `per_element` with `ElementMixing.own`."""
        own = [(factor * by_element(trust, stack.ndim), stack[1:], ONE)] if len(stack) > 1 else []
        return [(factor, stack[:1], ONE), *own]

    def matrices(stack: np.ndarray) -> list[Term]:
        """As `per_element` with `ElementMixing.low_rank`."""
        proportions = (by_element(column, stack.ndim) for column in index["mixing.proportions"].T)
        own = [
            (by_element(trust, stack.ndim), part, each)
            for part, each in zip(stack[1:], proportions, strict=True)
        ]
        return [(1.0, stack[:1], ONE), *own]

    def as_radial(values: ArrayLike) -> np.ndarray:
        table = np.broadcast_to(values, model.radial.start.shape)
        return table.reshape(-1, 3, sizes.radial).transpose(1, 0, 2)

    scale = np.repeat([model.radial.scale.item(), 1, 1], sizes.radial)
    parts: list[tuple[np.ndarray, np.ndarray]] = [
        (np.ones(1), np.zeros(len(trust), int)),
        *([(trust, 1 + np.arange(len(trust)))] if len(trust) > 1 else []),
    ]
    radial: list[Term] = [(as_radial(scale * model.radial.start.double().cpu().numpy()), ONE, ONE)]
    for (of_center, centers), (of_neighbor, neighbors) in product(parts, repeat=2):
        factor = np.outer(of_center, of_neighbor)[..., None] * scale
        radial.append((as_radial(factor), as_radial(index["radial.change"][np.ix_(centers, neighbors)]), ONE))
    head, skip, constant = np.split(index["mlp.output"], [sizes.hidden, sizes.hidden + sizes.features], 1)
    unit = model.mlp.scale.item()
    return [
        *(
            matrices(index[name])
            for name in ("invariants.embed", "invariants.mix", "mlp.first", "mlp.deeper")
        ),
        radial,
        small(index["mlp.bias"].reshape(-1, sizes.layers, sizes.hidden)),
        small(head, unit),
        small(skip, SKIP_SCALE * unit),
        small(constant, unit),
        [],
    ]
