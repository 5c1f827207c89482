"""How elements share weights, so that a rare one borrows from the others and many cost little."""

import torch
from torch import Tensor, nn


class ElementMixing(nn.Module):
    """Turns stacks of trained weights into one weight per element.

    Small weights are stacks of 1 + elements: a part that all share, plus the element's own times its `trust`,
    which is near 0 for an element with few atoms in the data. Matrices are stacks of `rank`: a shared one,
    plus the others in trained proportions. A single element has only the shared parts.
    """

    trust: Tensor

    def __init__(self, elements: int, rank: int) -> None:
        super().__init__()
        self.stack = 1 + elements if elements > 1 else 1
        self.register_buffer("trust", torch.ones(elements, 1))
        self.proportions = nn.Parameter(torch.zeros(elements, rank - 1))

    def own(self) -> Tensor:
        """(elements, stack) coefficients for small weights."""
        return torch.cat([torch.ones_like(self.trust), self.trust[:, 0].diag()], 1)[:, : self.stack]

    def low_rank(self) -> Tensor:
        """(elements, rank) coefficients for matrices."""
        return torch.cat([torch.ones_like(self.trust), self.trust * self.proportions], 1)


def per_element(coefficients: Tensor, stack: Tensor) -> Tensor:
    """(elements, parts), (parts, ...) -> (elements, ...)."""
    if coefficients.numel() == 1:
        return stack
    return (coefficients @ stack.flatten(1)).view(len(coefficients), *stack.shape[1:])


def own_product(x: Tensor, stack: Tensor, coefficients: Tensor) -> Tensor:
    """x times each atom's own mixture of a stack of matrices, as one product with the whole stack.

    (..., rows), (rank, rows, columns), (..., rank) -> (..., columns)
    """
    return (coefficients[..., None] * x[..., None, :]).flatten(-2) @ stack.flatten(0, 1)
