"""A step of all of a model's `Soap`s in eight launches on a GPU, for the steps that move no basis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from symmforce.backends.gpu.replay import Replay
from symmforce.backends.gpu.transfer import Staging
from symmforce.training.soap import FLOOR, MEMORY, MOMENTUM, Soap, covariance_memory, step_size
from symmforce.triton_kernels import parameters as kernels
from symmforce.triton_kernels.launchers import ELEMENTS, FUSION

TILE = 32


class _Arrays(NamedTuple):
    """By weight, block after block."""

    place: Tensor  # among the parameters
    penalty_factor: Tensor
    anchor: Tensor
    gradient: Tensor  # It is rotated in place, and ends as the step's direction.
    mean: Tensor
    square: Tensor


class BatchedSoap:
    """The `Soap`s' state becomes views of one arena, so their own steps and the checkpoints still work."""

    def __init__(self, soaps: Sequence[Soap], parameters: Tensor, gradient: Tensor) -> None:
        """The blocks are views of the `parameters` and of their `gradient`, at the same places."""
        self._parameters, self._gradient = parameters, gradient
        self._count = count = sum(soap.weights.numel() for soap in soaps)
        stride = count + -count % 4  # Each array starts at a multiple of 16 bytes.
        self._arena = parameters.new_zeros(
            5 * stride + sum(2 * (soap.left.numel() + soap.right.numel()) for soap in soaps)
        )
        *arrays, rest = self._arena.split([stride] * 5 + [len(self._arena) - 5 * stride])
        anchor, work, mean, square, between = arrays
        indices = torch.arange(len(parameters), dtype=torch.int32, device=parameters.device)
        places = [
            indices.as_strided(w.shape, w.stride(), w.storage_offset()).flatten()
            for w in (soap.weights for soap in soaps)
        ]
        factors = [soap.weights.new_full((soap.weights.numel(),), soap.penalty_factor) for soap in soaps]
        self._arrays = _Arrays(torch.cat(places), torch.cat(factors), anchor, work, mean, square)

        products: list[list] = [[] for _ in range(5)]
        start = 0
        for soap in soaps:
            span = slice(start, start := start + soap.weights.numel())
            for name, array in (("anchor", anchor), ("mean", mean), ("square", square)):
                _move(soap, name, array[span])
            for name in ("left", "right", "u", "v"):
                size = getattr(soap, name).numel()
                _move(soap, name, rest[:size])
                rest = rest[size:]
            for k, (g, t) in enumerate(
                zip(work[span].view_as(soap.mean), between[span].view_as(soap.mean), strict=True)
            ):
                u, v = (soap.u[k] if k < soap.row_bases else None), soap.v[k]
                products[0] += [(soap.right[k], g.T, g)] + [(soap.left[k], g, g.T)] * (u is not None)
                turns = (t, None if u is None else u.T, g), (g, t, v), (t, g, v.T), (g, u, t)
                for launch, turn in zip(products[1:], turns, strict=True):
                    launch.append(turn)
        self._tiles = [_tiles(launch, parameters.device) for launch in products]
        self._settings = Staging(parameters.device, padding=[0])
        self._replay = Replay(self._launch, parameters.device)

    def step(self, gradient_scale: float, penalty: float, steps_taken: int, learning_rate: float) -> None:
        """As `Soap.step`, for a gradient that is scaled already."""
        assert gradient_scale == 1
        settings = (
            penalty,
            covariance_memory(steps_taken),
            step_size(steps_taken, learning_rate),
            MOMENTUM,
            MEMORY,
            FLOOR,
        )
        self._settings.send([np.array(settings, str(self._arena.dtype).removeprefix("torch."))])
        self._replay()

    def _launch(self) -> None:
        (settings,), grid = self._settings.tensors, (math.ceil(self._count / ELEMENTS),)
        shared = settings, self._count, ELEMENTS

        def multiply(launch: int) -> None:
            tiles = self._tiles[launch]
            kernels.products_kernel[(len(tiles),)](self._arena, tiles, settings, launch == 0, TILE, **FUSION)

        kernels.penalize_kernel[grid](self._arrays, self._gradient, self._parameters, *shared, **FUSION)
        for launch in (0, 1, 2):  # the covariances, and into the eigenbases
            multiply(launch)
        kernels.adam_kernel[grid](self._arrays, *shared, **FUSION)
        for launch in (3, 4):  # and back
            multiply(launch)
        kernels.descend_kernel[grid](self._parameters, self._arrays, *shared, **FUSION)


def _move(soap: Soap, name: str, storage: Tensor) -> None:
    if (tensor := getattr(soap, name)) is not None:
        setattr(soap, name, storage.view(tensor.shape).copy_(tensor))


def _tiles(products: Sequence[tuple[Tensor, Tensor | None, Tensor]], device: torch.device) -> Tensor:
    """The rows that `products_kernel` takes for each target = left·right. A left of None is the identity."""
    rows = []
    for target, left, right in products:
        height, width = target.shape
        start, depth, strides = (
            (0, 0, (0, 0)) if left is None else (left.storage_offset(), left.shape[1], left.stride())
        )
        shared = (
            target.storage_offset(),
            start,
            right.storage_offset(),
            height,
            width,
            depth,
            *strides,
            *right.stride(),
        )
        rows += [(*shared, top, side) for top in range(0, height, TILE) for side in range(0, width, TILE)]
    return torch.tensor(rows, dtype=torch.int32, device=device)
