"""The definition of a reaction coordinate ξ, and of a spring on it. The CPU engine compiles the same.

ξ is a weighted sum of terms. Each is a function of up to three vectors between atoms:

    DISTANCE     |b₁|
    PROJECTION   b₁ · direction
    ANGLE        between b₁ and b₂, in radians
    TORSION      of b₁ and b₃ about b₂, in radians
"""

import math
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.model.outputs import Outputs


class Term(IntEnum):
    DISTANCE = 0
    PROJECTION = auto()
    ANGLE = auto()
    TORSION = auto()


class Coordinate(NamedTuple):
    """Positions are never wrapped, so each vector keeps its periodic image. The cell must stay as it is."""

    kinds: np.ndarray  # (terms,) of `Term`
    ends: np.ndarray  # (terms, 3, 2) the atoms that each vector goes from and to
    offsets: np.ndarray  # (terms, 3, 3) Å, which are added to the vectors
    directions: np.ndarray  # (terms, 3)
    weights: np.ndarray  # (terms,)
    references: np.ndarray  # (terms,) An angle is taken within half a turn of this.

    def terms(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return their values (terms,), and their gradients (terms, 3, 3) in the vectors."""
        vectors = positions[self.ends[..., 1]] - positions[self.ends[..., 0]] + self.offsets
        found = [_term(*each) for each in zip(self.kinds, vectors, self.directions, strict=True)]
        values, gradients = (np.array(column) for column in zip(*found, strict=True))
        turns = np.round((values - self.references) / math.tau) * (self.kinds == Term.TORSION)
        return values - math.tau * turns, gradients

    def __call__(self, positions: np.ndarray) -> tuple[float, np.ndarray]:
        """Return ξ and its gradient (atoms, 3)."""
        values, by_vector = self.terms(positions)
        by_vector *= self.weights[:, None, None]
        gradient = np.zeros_like(positions)
        np.add.at(gradient, self.ends[..., 1], by_vector)
        np.subtract.at(gradient, self.ends[..., 0], by_vector)
        return float(self.weights @ values), gradient

    def near(self, value: float) -> "Coordinate":
        """Return the same with its angles' references moved alike, to where ξ has this value."""
        shift = (value - self.weights @ self.references) / (self.weights @ self.weights)
        return self._replace(references=self.references + shift * self.weights)


def _term(kind: int, vectors: np.ndarray, direction: np.ndarray) -> tuple[float, list[np.ndarray]]:
    (b1, b2, b3), none = vectors, np.zeros(3)
    if kind == Term.PROJECTION:
        return b1 @ direction, [direction, none, none]
    if kind == Term.DISTANCE:
        return math.sqrt(b1 @ b1), [b1 / math.sqrt(b1 @ b1), none, none]
    normal = np.cross(b1, b2)
    if kind == Term.ANGLE:
        sine = math.sqrt(normal @ normal)
        slopes = np.cross(b1, normal) / (sine * b1 @ b1), np.cross(normal, b2) / (sine * b2 @ b2)
        return math.atan2(sine, b1 @ b2), [*slopes, none]
    other, length = np.cross(b2, b3), math.sqrt(b2 @ b2)
    first, last = length * normal / (normal @ normal), length * other / (other @ other)
    middle = -((b1 @ b2) * first + (b3 @ b2) * last) / length**2
    return math.atan2(length * b1 @ other, normal @ other), [first, middle, last]


class Restraint(NamedTuple):
    """The energy ½·stiffness·(ξ − center)². `trace` gets ξ at each multiple of `interval` steps."""

    coordinate: Coordinate
    center: float
    stiffness: float  # eV over the square of ξ's unit
    interval: int
    trace: np.ndarray  # (steps // interval + 1,)

    def add(self, step: int, atoms: Atoms, outputs: Outputs[np.ndarray]) -> None:
        value, gradient = self.coordinate(atoms.positions)
        outputs.forces[:] -= self.stiffness * (value - self.center) * gradient
        if step % self.interval == 0:
            self.trace[step // self.interval] = value
