"""The smooth functions that switch a term on or off with distance."""

import torch
from torch import Tensor

# 1 - (r / cutoff)² is held above this, where the cutoff function is already exactly 0.
CUTOFF_EPS = 1e-3
# exp gives exactly 0 below these. Smaller values change no result, and multiply to slow denormals.
EXPONENT_FLOOR = {torch.float32: -30.0, torch.float64: -200.0}


def smooth_cutoff(distance: Tensor, cutoff: float | Tensor) -> Tensor:
    """fc(r) = exp(1 - 1 / (1 - (r / cutoff)²)), and 0 from the cutoff on.

    Every derivative vanishes at the cutoff, so forces stay smooth as neighbours come and go.
    """
    return floored_exp(1 - 1 / (1 - (distance / cutoff) ** 2).clamp(min=CUTOFF_EPS))


def fade_in(distance: Tensor, fade: Tensor) -> Tensor:
    """A step with two continuous derivatives, from 0 at fade / 2 to 1 at fade. It is 1 where fade is 0."""
    steepness = torch.where(fade > 0, 2 / fade, 0)
    t = (1 + (distance - fade) * steepness).clamp(0, 1)
    return t**3 * (10 + t * (6 * t - 15))


def envelope(distance: Tensor, cutoff: float, fade: Tensor) -> Tensor:
    """How much a neighbour counts: nothing when it is very close, and nothing from the cutoff on."""
    return smooth_cutoff(distance, cutoff) * fade_in(distance, fade)


def floored_exp(exponent: Tensor) -> Tensor:
    floor = EXPONENT_FLOOR[exponent.dtype]
    return exponent.clamp(min=floor).exp() * (exponent > floor)
