"""SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbases of each matrix's gradient covariances.

Features are strongly correlated, which slows plain Adam down many times.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

# How much of each running mean is kept in a step.
MOMENTUM = 0.95  # of the gradient
MEMORY = 0.98  # of its square, and of its covariances
FLOOR = 1e-8  # It is added to the root of the mean square.
# From each of these steps on, the steps between updates of the covariances and between those of the bases.
# Both change quickly at first, and then settle.
INTERVALS = {0: (1, 20), 200: (4, 60), 600: (8, 200)}


def _intervals(steps_taken: int) -> tuple[int, int]:
    return INTERVALS[max(start for start in INTERVALS if start <= steps_taken)]


def covariance_memory(steps_taken: int) -> float:
    """How much of the covariances a step keeps. In most steps they stay as they are."""
    interval = _intervals(steps_taken)[0]
    return 1.0 if steps_taken % interval else MEMORY**interval


def moves_bases(steps_taken: int) -> bool:
    return steps_taken % _intervals(steps_taken)[1] == 0


def step_size(steps_taken: int, learning_rate: float) -> float:
    """The learning rate, corrected for the moments' start at 0."""
    return learning_rate * (1 - MEMORY ** (steps_taken + 1)) ** 0.5 / (1 - MOMENTUM ** (steps_taken + 1))


class Soap:
    """The optimiser of a stack of matrices, each with bases of its own.

    It changes `weights` in place, by what `gradient` holds at each step and by an L2 penalty. That pulls
    towards 0 or, if `is_anchored`, towards the weights as they are now. With `row_bases`, only that number of
    matrices have a basis for their rows, and the others only one for their columns.
    """

    def __init__(
        self,
        weights: Tensor,
        gradient: Tensor,
        penalty_factor: float,
        is_anchored: bool,
        row_bases: int | None = None,
    ) -> None:
        matrices, rows, columns = weights.shape
        self.weights = weights
        self.gradient = gradient
        self.penalty_factor = penalty_factor
        self.anchor = weights.clone(memory_format=torch.contiguous_format) if is_anchored else None
        self.row_bases = matrices if row_bases is None else row_bases
        self.work = 2 * rows * columns * (self.row_bases * rows + matrices * columns)  # multiply-adds a step
        # Adam's moments, in the eigenbases.
        self.mean = weights.new_zeros(weights.shape)
        self.square = weights.new_zeros(weights.shape)
        # The covariances of the gradient's rows and columns, and their eigenvectors u and v.
        self.left = weights.new_zeros(matrices, rows, rows)
        self.right = weights.new_zeros(matrices, columns, columns)
        self.u = torch.zeros_like(self.left)
        self.v = torch.zeros_like(self.right)

    def state(self) -> Mapping[str, Tensor]:
        names = "mean", "square", "left", "right", "u", "v", "anchor"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def step(self, gradient_scale: float, penalty: float, steps_taken: int, learning_rate: float) -> None:
        offset = self.weights if self.anchor is None else self.weights - self.anchor
        gradient = (gradient_scale * self.gradient).add_(offset, alpha=penalty * self.penalty_factor)
        if (keep := covariance_memory(steps_taken)) < 1:
            with_rows = gradient[: self.row_bases]
            self.left[: self.row_bases].baddbmm_(with_rows, with_rows.mT, beta=keep, alpha=1 - keep)
            self.right.baddbmm_(gradient.mT, gradient, beta=keep, alpha=1 - keep)
        if steps_taken == 0:
            self.u.copy_(_eigenvectors(self.left))
            self.v.copy_(_eigenvectors(self.right))
        elif moves_bases(steps_taken):
            self._refresh()
        rotated = self._turn_rows(self.u.mT, gradient).bmm(self.v)
        self.mean.lerp_(rotated, 1 - MOMENTUM)
        self.square.mul_(MEMORY).addcmul_(rotated, rotated, value=1 - MEMORY)
        direction = (self.mean / self.square.sqrt().add_(FLOOR)).bmm(self.v.mT)
        self.weights.sub_(self._turn_rows(self.u, direction), alpha=step_size(steps_taken, learning_rate))

    def _turn_rows(self, bases: Tensor, matrices: Tensor) -> Tensor:
        count = self.row_bases
        return torch.cat([bases[:count].bmm(matrices[:count]), matrices[count:]])

    def _refresh(self) -> None:
        """Improve the bases by one power iteration.

        The second moments follow the eigenvectors into their new order.
        """
        mean = self._turn_rows(self.u, self.mean) @ self.v.mT
        for covariance, basis, axis in ((self.left, self.u[: self.row_bases], 1), (self.right, self.v, 2)):
            moved = _conditioned(covariance[: len(basis)]) @ basis
            order = (basis * moved).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
            square = self.square[: len(basis)]
            square.copy_(square.take_along_dim(order if axis == 2 else order.mT, axis))
            basis.copy_(torch.linalg.qr(moved.take_along_dim(order, 2))[0])
        self.mean.copy_(self._turn_rows(self.u.mT, mean) @ self.v)


def _conditioned(covariance: Tensor) -> Tensor:
    """Scaled to trace one, plus a little of the identity, which keeps directions with no gradient still."""
    scaled = covariance / (covariance.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30)
    scaled.diagonal(dim1=1, dim2=2).add_(1e-10)
    return scaled


def _eigenvectors(covariance: Tensor) -> Tensor:
    return torch.linalg.eigh(_conditioned(covariance.double()))[1].flip(2)
