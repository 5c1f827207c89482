"""Moving several arrays between the host and the device in one copy."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

HEADROOM = 1.15  # times the rows that a step has needed, so that few later ones need more


def upload(values: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """Upload them in float64. Each starts at a multiple of 16 bytes, or Triton would compile again."""
    arrays = [np.asarray(value) for value in values]
    starts = np.cumsum([0, *(array.size + array.size % 2 for array in arrays)]).tolist()
    packed = torch.empty(starts[-1], dtype=torch.float64, pin_memory=device.type == "cuda")
    spans = [slice(start, start + array.size) for start, array in zip(starts, arrays, strict=False)]
    for span, array in zip(spans, arrays, strict=True):
        packed.numpy()[span] = array.ravel()
    packed = packed.to(device, non_blocking=True)
    return [packed[span].view(array.shape) for span, array in zip(spans, arrays, strict=True)]


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    joined = torch.cat([tensor.flatten() for tensor in tensors])
    packed = torch.empty(len(joined), dtype=joined.dtype, pin_memory=joined.is_cuda).copy_(joined)
    parts = packed.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


class Staging:
    """Arrays of any types that come anew for each step, in one copy to `tensors` that stay where they are.

    A tensor has more rows than its array, and the rest holds its `padding`.
    """

    def __init__(self, device: torch.device, padding: Sequence[int]) -> None:
        self._device, self._padding = device, padding
        self.tensors: list[Tensor] = []

    def send(self, arrays: Sequence[np.ndarray]) -> bool:
        """The answer is True if an array has outgrown its capacity, so that the `tensors` are new."""
        capacities = [len(tensor) for tensor in self.tensors] or [-1] * len(arrays)
        has_moved = any(len(array) > capacity for array, capacity in zip(arrays, capacities, strict=True))
        if has_moved:
            self._allocate(arrays, capacities)
        # torch keeps pinned memory until its copy is done, so the host may run ahead of the device.
        packed = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        for array, span, padding in zip(arrays, self._spans, self._padding, strict=True):
            target = packed.numpy()[span].view(array.dtype)
            target[: array.size], target[array.size :] = array.ravel(), padding
        self._buffer.copy_(packed, non_blocking=True)
        return has_moved

    def _allocate(self, arrays: Sequence[np.ndarray], capacities: Sequence[int]) -> None:
        """Rows come in sixteens, so each tensor starts at a multiple of 16 bytes."""
        shapes = [
            (max(capacity, 16 * math.ceil(max(1, HEADROOM * len(array)) / 16)), *array.shape[1:])
            for array, capacity in zip(arrays, capacities, strict=True)
        ]
        ends = np.cumsum(
            [math.prod(shape) * array.itemsize for shape, array in zip(shapes, arrays, strict=True)]
        )
        self._spans = [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
        self._buffer = torch.empty(ends[-1], dtype=torch.uint8, device=self._device)
        self.tensors = [
            self._buffer[span].view(getattr(torch, array.dtype.name)).view(shape)
            for span, array, shape in zip(self._spans, arrays, shapes, strict=True)
        ]
