"""The packed weights in the layout of the CPU's kernels, whose rows are whole vectors long."""

import math
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from symmforce.backends.cpu.kernels.algebra import padded
from symmforce.backends.cpu.kernels.lanes import WIDTH
from symmforce.backends.cpu.kernels.network import PaddedSizes, Transposes
from symmforce.backends.cpu.kernels.sites import PackedModel
from symmforce.backends.weights import Constants, Weights
from symmforce.model.architecture import Architecture


def padded_sizes(sizes: Architecture) -> PaddedSizes:
    values = asdict(sizes)
    values["radial"] = padded(sizes.radial)
    values["channels"] = padded(sizes.channels) if sizes.l_max else 0
    values["hidden"] = padded(sizes.hidden)
    values["features"] = values["radial"] + values["channels"] * sum(sizes.feature_groups)
    return PaddedSizes(**{name: values[name] for name in PaddedSizes._fields})


def padded_weights(weights: Weights[Tensor], sizes: Architecture) -> Weights[Tensor]:
    """These stay tensors, so that autograd takes their gradient back to the model's parameters."""
    return Weights(
        embed=_pad(weights.embed, axes=2),
        mix=_pad(weights.mix, axes=2),
        first=_pad(_pad_features(weights.first, sizes), axes=1),
        deeper=_pad(weights.deeper, axes=2),
        radial=_pad(weights.radial, axes=1),
        bias=_pad(weights.bias, axes=1),
        head=_pad(weights.head, axes=1),
        skip=_pad_features(weights.skip, sizes),
        lone=weights.lone,
    )


def padded_constants(constants: Constants[Tensor], sizes: Architecture) -> Constants[np.ndarray]:
    by_feature = {name: _pad_features(getattr(constants, name), sizes) for name in ("mean", "gain", "probe")}
    return Constants(*map(as_grid, constants._replace(**by_feature)))


def packed_model(
    sizes: PaddedSizes, weights: Weights[Tensor], constants: Constants[np.ndarray]
) -> PackedModel:
    """From the three functions above."""
    transposes = Transposes(*(as_grid(getattr(weights, name).detach().mT) for name in Transposes._fields))
    return PackedModel(sizes, Weights(*map(as_grid, weights)), transposes, constants, len(weights.first) > 1)


def as_grid(tensor: Tensor) -> np.ndarray:
    """A C-contiguous array in which all axes but the last have become rows."""
    array = np.ascontiguousarray(tensor.numpy(force=True))
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) if array.ndim > 2 else array


def _pad(tensor: Tensor, axes: int) -> Tensor:
    """Append zeros that make the last `axes` axes whole vectors long."""
    missing = [amount for size in reversed(tensor.shape[-axes:]) for amount in (0, -size % WIDTH)]
    return pad(tensor, missing) if any(missing) else tensor


def _pad_features(tensor: Tensor, sizes: Architecture) -> Tensor:
    """Axis 1 runs over the features. Pad G1, and the channels of each degree, to whole vectors."""
    lengths = [sizes.radial] + [sizes.channels] * sum(sizes.feature_groups)
    if not any(length % WIDTH for length in lengths):
        return tensor
    pieces = tensor.movedim(1, -1).split(lengths, -1)
    return torch.cat([_pad(piece, axes=1) for piece in pieces], -1).movedim(-1, 1)
