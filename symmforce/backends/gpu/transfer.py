"""Moving several float64 arrays between the host and the device in one copy."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: Sequence[ArrayLike], device: torch.device) -> list[Tensor]:
    """Each starts at a multiple of 16 bytes, or Triton would compile again."""
    arrays = [np.asarray(value) for value in values]
    starts = np.cumsum([0, *(array.size + array.size % 2 for array in arrays)]).tolist()
    packed = torch.empty(starts[-1], dtype=torch.float64, pin_memory=device.type == "cuda")
    spans = [slice(start, start + array.size) for start, array in zip(starts, arrays, strict=False)]
    for span, array in zip(spans, arrays, strict=True):
        packed.numpy()[span] = array.ravel()
    packed = packed.to(device, non_blocking=True)
    return [packed[span].view(array.shape) for span, array in zip(spans, arrays, strict=True)]


def download(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    packed = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = packed.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]
