"""SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbases of each matrix's gradient covariances.

Features are strongly correlated, which slows plain Adam down many times. Here a parameter's leading axes
(element, degree) each get bases of their own.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from tune import TUNE

MOMENTUM, MEMORY = 0.95, 0.99  # how slowly the first moment forgets, and the second moments
REFRESH = 25  # steps between updates of the bases


class Soap:
    """The optimiser of one parameter, seen as a stack of matrices of shape `matrix`."""

    def __init__(self, parameter: Tensor, matrix: tuple[int, int], decay: float) -> None:
        self.parameter, self.decay = parameter, decay
        self.weights = parameter.detach().view(-1, *matrix)
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)  # in the bases
        self.left, self.right = (self.weights.new_zeros(len(self.weights), size, size) for size in matrix)
        self.u, self.v = torch.zeros_like(self.left), torch.zeros_like(self.right)

    def state(self) -> Mapping[str, Tensor]:
        return {name: getattr(self, name) for name in ("mean", "square", "left", "right", "u", "v")}

    def step(self, count: int, learning_rate: float) -> None:
        """`count` is the number of steps before this one."""
        assert self.parameter.grad is not None
        MOMENTUM, MEMORY, REFRESH = TUNE.get("b1", 0.95), TUNE.get("b2", 0.99), TUNE.get("refresh", 25)
        gradient = self.parameter.grad.reshape(self.weights.shape)
        every = TUNE.get("cov", 1)
        if count % every == 0 or count < 50:
            keep = TUNE.get("b3", MEMORY) ** every
            self.left.baddbmm_(gradient, gradient.mT, beta=keep, alpha=1 - keep)
            self.right.baddbmm_(gradient.mT, gradient, beta=keep, alpha=1 - keep)
        if count == 0:
            self.u.copy_(_eigenvectors(self.left))
            self.v.copy_(_eigenvectors(self.right))
        elif count % (REFRESH if count > 300 else 20) == 0:
            self._refresh()
        rotated = self.u.mT.bmm(gradient).bmm(self.v)
        self.mean.lerp_(rotated, 1 - MOMENTUM)
        self.square.mul_(MEMORY).addcmul_(rotated, rotated, value=1 - MEMORY)
        direction = (self.mean / self.square.sqrt().add_(1e-8)).bmm(self.v.mT)
        unbias = (1 - MEMORY ** (count + 1)) ** 0.5 / (1 - MOMENTUM ** (count + 1))
        keep = max(0.0, 1 - learning_rate * self.decay)
        self.weights.baddbmm_(self.u, direction, beta=keep, alpha=-learning_rate * unbias)

    def _refresh(self) -> None:
        """One power iteration. The second moments follow the eigenvectors into their new order."""
        mean = self.u @ self.mean @ self.v.mT
        for covariance, basis, axis in ((self.left, self.u, 1), (self.right, self.v, 2)):
            moved = _conditioned(covariance) @ basis
            order = (basis * moved).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
            self.square.copy_(self.square.take_along_dim(order if axis == 2 else order.mT, axis))
            basis.copy_(torch.linalg.qr(moved.take_along_dim(order, 2))[0])
        self.mean.copy_(self.u.mT @ mean @ self.v)


def _conditioned(covariance: Tensor) -> Tensor:
    """Scaled to trace one, plus a little of the identity: directions with no gradient then stay as they are."""
    trace = covariance.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    identity = torch.eye(covariance.shape[1], dtype=covariance.dtype, device=covariance.device)
    return covariance / (trace + 1e-30) + 1e-10 * identity


def _eigenvectors(covariance: Tensor) -> Tensor:
    return torch.linalg.eigh(_conditioned(covariance.double()))[1].flip(2)
