"""The Uhlenbeck–Ford fluid, whose free energy is known:  U = -strength · Σ_pairs ln(1 - exp(-r² / σ²))."""

from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Span
from symmforce.backends.cpu.compiler.kernel import Array, Call, Declarations, Work, compiled
from symmforce.backends.cpu.compiler.lanes import dot, exp, plain_function, total, zeros
from symmforce.backends.cpu.compiler.tracing import Variable, loop

REACH = 3.7  # At this many times σ, a pair has a millionth of `strength`.
LANES = 8  # partners that an atom takes at a time


class FluidForm(NamedTuple):
    def arguments(self) -> Declarations:
        """The atoms are sorted along one axis, and then come again as their own images along it."""
        indices = Array((0,), integer=np.int64)
        return {
            "columns": int,  # the atoms and their images, in a row of the arrays below
            "fractions": Array((0,)),  # with a row for each axis
            "forces": Array((0,)),  # likewise
            "inverse_squares": Array((0,)),  # 1/σ², with a row for each element
            "cell": Array((3, 3)),
            "element": indices,
            "stop": indices,  # An atom's partners are those after it and before this one.
            "energy": Array((1,)),
        }


def fluid(form: FluidForm, given: Any, work: Work) -> None:
    """Add each pair's energy and forces, for a strength of 1. An atom's logarithms are one of a product."""
    rows = [axis * given.columns for axis in range(3)]
    for i in loop(work.stop):
        product, force = Variable(zeros(LANES) + 1), [Variable(zeros(LANES)) for _ in rows]
        for j in loop(given.stop[i], i + 1, LANES):
            shifts = [given.fractions[Span(row + j, LANES)] - given.fractions[row + i] for row in rows]
            shifts = [shift - plain_function("rint", shift) for shift in shifts]
            vector = [dot((shifts[k], given.cell[k, axis]) for k in range(3)) for axis in range(3)]
            inverse_square = given.inverse_squares[Span(given.element[i] * given.columns + j, LANES)]
            bell = exp(-dot(zip(vector, vector, strict=True)) * inverse_square)
            product.value *= 1 - bell
            push = 2 * bell * inverse_square / (1 - bell)
            for row, part, own in zip(rows, vector, force, strict=True):
                given.forces[Span(row + j, LANES)] += push * part
                own.value -= push * part
        given.energy[0] -= total(plain_function("log", product.value))
        for row, own in zip(rows, force, strict=True):
            given.forces[row + i] += total(own.value)


def fluid_energy(
    fractions: np.ndarray, cell: np.ndarray, element: np.ndarray, widths: np.ndarray, strength: float
) -> tuple[float, np.ndarray]:
    """Return the energy and the forces. `widths` has σ for each pair of elements.

    The cell must be over 2·REACH·σ wide.
    """
    count, inverse_heights = len(fractions), np.linalg.norm(np.linalg.inv(cell), axis=0)
    axis = int(inverse_heights.argmin())
    order = np.argsort(heights := fractions[:, axis] % 1)
    heights, twice = heights[order], np.tile(order, 2)
    window = min(0.5, REACH * widths.max() * inverse_heights[axis])
    energy, forces = np.zeros(1), np.zeros((3, 2, count))
    Call(
        compiled(fluid, FluidForm(), float),
        columns=2 * count,
        fractions=np.ascontiguousarray(fractions[twice].T),
        forces=forces,
        inverse_squares=np.ascontiguousarray((widths**-2.0)[:, element[twice]]),
        cell=cell,
        element=element[order],
        stop=np.searchsorted(np.append(heights, heights + 1), heights + window),
        energy=energy,
    )(0, count)
    return strength * energy[0], strength * forces.sum(1).T[order.argsort()]
