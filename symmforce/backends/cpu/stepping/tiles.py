"""One pass of a force call, shared among threads so that its bits do not depend on their number.

A thread takes a tile of atoms, picks their neighbours from the Verlet list, runs the kernel `sites`, and adds
g = ∂E/∂(edge vector) to sums of its own. Each term is first rounded to a multiple of one power of two. The
sums are then exact, so it does not matter which thread has added which.
"""

from typing import Any

import numpy as np

from symmforce.backends.cpu.compiler.grids import Span
from symmforce.backends.cpu.compiler.kernel import Work
from symmforce.backends.cpu.compiler.lanes import Lanes, clamp, dot, picked, sqrt, total, zeros
from symmforce.backends.cpu.compiler.tracing import Index, Integer, Variable, call, constant, flag, loop, when
from symmforce.backends.cpu.kernels.forces import VOIGT, half_strain
from symmforce.backends.cpu.kernels.mlp import BLOCK
from symmforce.backends.cpu.stepping.arguments import (
    AXES,
    BORN_PASS,
    FIRST_PULLBACK,
    KERNEL,
    KIND,
    LATER_PULLBACK,
    ROWS,
    TABLE,
    TILE,
    EngineForm,
    Progress,
    is_multiple,
)
from symmforce.backends.cpu.stepping.verlet import PLACE
from symmforce.limits import MIN_DISTANCE

# The multiple, for each dtype of a model. A sum is exact while it stays below 2⁵³ of them.
QUANTA = {"float32": 2.0**-32, "float64": 2.0**-40}
FORCE = Span(0, 4)  # A row of `force_sums` has the force, and then the neighbours' weighted novelty.


def run_tiles(form: EngineForm, given: Any, work: Work) -> None:
    """The work counts in blocks of centres."""
    index, first_row = given.progress[Progress.NEXT_PASS], work.thread * ROWS
    wants_novelty, stop = given.progress[Progress.WANTS_NOVELTY], (work.stop * BLOCK).at_most(given.atoms)
    kernel, sums = given.calls[index + wants_novelty], _Sums(form, given, work.thread)
    wants_moments = is_multiple(given.progress[Progress.STEP], given.moment_interval)
    for start in loop(stop, work.start * BLOCK, TILE):
        assert isinstance(start, Index)
        end = first_row + (stop - start).at_most(TILE)
        given.first[first_row] = work.thread * given.edge_room
        for row in loop(end, first_row):
            _pick_edges(given, row, start + row - first_row)
        call(kernel[KERNEL], kernel[TABLE], first_row, end, 0, work.thread)
        for row in loop(end, first_row):
            with when(flag(kernel[KIND].equals(BORN_PASS)) + wants_moments > 0):
                sums.add_moments(row)
            with when(kernel[KIND] + 1 > FIRST_PULLBACK):
                sums.add_forces(row, kernel[KIND])
                with when(given.wants_stresses > 0):
                    sums.add_stresses(row)
            with when(wants_novelty > 0):
                sums.add_novelty(row)


def _pick_edges(given: Any, row: Any, center: Integer) -> None:
    """Keep the candidates within the cutoff.

    To spare a branch, each is written, and overwritten if it is not.
    """
    i, candidates = given.center[center], given.candidates[given.capacity * center :]
    place, first, element = given.place[i, PLACE], given.first[row], given.point_element[i]
    edge, closest = Variable(first), Variable(zeros() + np.inf)
    for candidate in loop(given.counts[center]):
        j = candidates[candidate]
        vector = given.place[j, PLACE] - place
        square = total(vector * vector)
        given.vectors[edge.value, PLACE] = vector  # The next edge overwrites the padding.
        given.far_site[edge.value] = j
        closest.value = clamp(square, high=closest.value)
        edge.value += flag(square < given.cutoff * given.cutoff)
    for kept in loop(edge.value, first):
        j = given.far_site[kept]
        given.pair[kept] = element * given.elements + given.point_element[j]
        given.far_site[kept] = given.owner[j]
    given.first[row + 1], given.element[row], given.site[row] = edge.value, element, given.owner[i]
    with when(closest.value < MIN_DISTANCE**2):
        given.progress[Progress.COINCIDE] = constant(1)


class _Sums:
    """What a thread adds a row of its tile to."""

    def __init__(self, form: EngineForm, given: Any, thread: Index) -> None:
        self._given, self._rounding = given, 1.5 * 2**52 * QUANTA[form.real]
        start = thread * given.atoms
        self._forces, self._stresses, self._moments = (
            each[start:] for each in (given.force_sums, given.stress_sums, given.moment_sums)
        )

    def add_forces(self, row: Integer, kind: Index) -> None:
        """An edge gives its centre +g and its neighbour -g."""
        given, atom = self._given, self._given.site[row]
        force = Variable(zeros(4))
        virial = [Variable(zeros(4)) for _ in range(3)]
        for edge in self._edges(row):
            g = self._rounded(picked(given.vectors_bar[edge, FORCE], [0, 1, 2, 4]))
            self._forces[given.far_site[edge], FORCE] -= g
            force.value += g
            for axis, running in enumerate(virial):
                running.value += given.vectors[edge, axis] * g
        self._forces[atom, FORCE] += force.value
        with when(kind < LATER_PULLBACK):
            given.energies[atom] = given.offsets[given.element[row]]
            given.virials.reshape(0, 9)[atom, Span(0, 9)] = 0.0
        given.energies[atom] += given.energy[row]
        for axis, running in enumerate(virial):
            given.virials[atom, axis, AXES] += picked(running.value, range(3))

    def add_stresses(self, row: Integer) -> None:
        given = self._given
        for edge in self._edges(row):
            half = self._rounded(half_strain(given.vectors[edge, AXES], given.vectors_bar[edge, AXES]))
            for end in (given.site[row], given.far_site[edge]):
                self._stresses[end, VOIGT] += half

    def add_moments(self, row: Integer) -> None:
        """Add those that `cpu.born` describes. Those of the energy give a local model's heat current."""
        given = self._given
        for edge in self._edges(row):
            j, g = given.far_site[edge], given.vectors_bar[edge, AXES]
            for axis in range(3):
                self._moments[j, axis, AXES] -= self._rounded(given.vectors[edge, axis] * g)
            self._moments[j, 3, AXES] += self._rounded(g)
            self._moments[given.site[row], 3, AXES] -= self._rounded(g)

    def add_novelty(self, row: Integer) -> None:
        """`model.uncertainty.novelty_sums`.

        A neighbour's novelty may not be known yet, so each atom hands out its own.
        """
        given, own = self._given, self._given.novelty[row]
        weights = Variable(zeros())
        count = Variable(zeros())
        inverse_cutoff = 1 / given.cutoff
        for edge in self._edges(row):
            x = sqrt(dot((given.vectors[edge, axis],) * 2 for axis in range(3))) * inverse_cutoff
            weight, fourth_power = (1 - x) * (1 - x) * (1 - x), (x * x) * (x * x)
            self._forces[given.far_site[edge], 3] += self._rounded(weight * own)
            weights.value += weight
            count.value += 1 - fourth_power * fourth_power
        for column, value in ((0, own), (2, weights.value), (3, count.value)):
            given.novelty_sums[given.site[row], column] = value

    def _edges(self, row: Integer) -> Any:
        return loop(self._given.first[row + 1], self._given.first[row])

    def _rounded(self, x: Lanes) -> Lanes:
        return x + self._rounding - self._rounding
