"""The Uhlenbeck–Ford fluid, whose free energy is known:  U = -strength · Σ_pairs ln(1 - exp(-r² / σ²))."""

from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.kernel import Array, Call, Declarations, Work, compiled
from symmforce.backends.cpu.compiler.lanes import dot, exp, picked, plain_function, total
from symmforce.backends.cpu.compiler.tracing import loop, when
from symmforce.backends.cpu.kernels.forces import AXES

REACH = 3.7  # At this many times σ, a pair has a millionth of `strength`.


class FluidForm(NamedTuple):
    elements: int

    def arguments(self) -> Declarations:
        return {
            "fractions": Array((0, 3)),
            "cell": Array((3, 3)),
            "element": Array((0,), integer=np.int64),
            "square_widths": Array((self.elements, self.elements)),
            "energy": Array((1,)),
            "forces": Array((0, 3)),
        }


def fluid(form: FluidForm, given: Any, work: Work) -> None:
    """Add each pair's energy and forces, for a strength of 1."""
    for i in loop(work.stop):
        for j in loop(i):
            shift = given.fractions[j, AXES] - given.fractions[i, AXES]
            shift -= plain_function("rint", shift)
            vector = dot((picked(shift, [axis]), given.cell[axis, AXES]) for axis in range(3))
            square, square_width = (
                total(vector * vector),
                given.square_widths[given.element[i], given.element[j]],
            )
            with when(square < REACH**2 * square_width):
                bell = exp(-square / square_width)
                given.energy[0] -= plain_function("log", 1 - bell)
                push = 2 * bell / ((1 - bell) * square_width) * vector
                given.forces[j, AXES] += push
                given.forces[i, AXES] -= push


def fluid_energy(
    fractions: np.ndarray, cell: np.ndarray, element: np.ndarray, widths: np.ndarray, strength: float
) -> tuple[float, np.ndarray]:
    """Return the energy and the forces. `widths` has σ for each pair of elements.

    The cell must be over 2·REACH·σ wide.
    """
    energy, forces = np.zeros(1), np.zeros_like(fractions)
    kernel = compiled(fluid, FluidForm(len(widths)), float)
    inputs = {"fractions": fractions, "cell": cell, "element": element, "square_widths": widths**2}
    Call(kernel, **inputs, energy=energy, forces=forces)(0, len(fractions))
    return strength * energy[0], strength * forces
