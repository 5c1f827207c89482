"""From the gradients g = ∂E/∂(edge vector) to forces and strain gradients, and back."""

from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Span
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.lanes import Lanes, dot, picked, zeros
from symmforce.backends.cpu.compiler.tracing import Integer, Variable, loop
from symmforce.model.outputs import VOIGT_COLUMNS, VOIGT_ROWS
from symmforce.model.strain import VOIGT_INDEX

AXES, VOIGT = Span(0, 3), Span(0, 6)


class ForceForm(NamedTuple):
    def arguments(self) -> Declarations:
        return {
            "first": Array((0,), integer=np.int64),
            "neighbor": Array((0,), integer=np.int32),
            "vectors": Array((0, 3)),
            "vectors_bar": Array((0, 3)),
            "forces": Array((0, 3)),
            "strain": Array((0, 6)),
        }


def sum_forces(form: ForceForm, given: Any, work: Work) -> None:
    """An edge gives its centre +g and its neighbour -g, and each half of the symmetric part of r ⊗ g."""
    for i in loop(work.stop, work.start):
        force, strain = Variable(zeros(3)), Variable(zeros(6))
        for edge in loop(given.first[i + 1], given.first[i]):
            j, g = given.neighbor[edge], given.vectors_bar[edge, AXES]
            half = half_strain(given.vectors[edge, AXES], g)
            force.value += g
            strain.value += half
            given.forces[j, AXES] -= g
            given.strain[j, VOIGT] += half
        given.forces[i, AXES] += force.value
        given.strain[i, VOIGT] += strain.value


def half_strain(vector: Lanes, g: Lanes) -> Lanes:
    """Half of the symmetric part of vector ⊗ g, in Voigt order."""
    orders = (VOIGT_ROWS, VOIGT_COLUMNS), (VOIGT_COLUMNS, VOIGT_ROWS)
    return dot((picked(0.25 * vector, rows), picked(g, columns)) for rows, columns in orders)


def spread_forces(given: Any, i: Integer) -> None:
    """The transpose of `sum_forces` for one atom. The derivative of a loss in each g becomes its tangent."""
    vectors, tangents = (given.vectors.with_parts([part]) for part in given.vectors.parts)
    for edge in loop(given.first[i + 1], given.first[i]):
        j = given.neighbor[edge]
        strain_bar = given.strain_bar[i, VOIGT] + given.strain_bar[j, VOIGT]
        # Each entry on the diagonal counts twice.
        diagonal = picked(strain_bar, range(3)), vectors[edge, AXES]
        product = dot(
            [
                diagonal,
                *((picked(strain_bar, VOIGT_INDEX[axis].tolist()), vectors[edge, axis]) for axis in range(3)),
            ]
        )
        tangents[edge, AXES] = given.forces_bar[i, AXES] - given.forces_bar[j, AXES] + 0.25 * product
