"""`model.coulomb` in vector code: the sum over a molecule's pairs, and the way to and from a mesh."""

import math
from typing import Any, NamedTuple

import numpy as np

from symmforce.backends.cpu.compiler.grids import Grid, Span
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.lanes import (
    Lanes,
    clamp,
    dot,
    exp,
    multiply_add,
    picked,
    sqrt,
    total,
    zeros,
)
from symmforce.backends.cpu.compiler.tracing import Index, Variable, choose, loop, trace
from symmforce.model.coulomb import own_potential

PADDING = 64  # `PairForm`'s rows go on for PADDING zeros, which the last register may read.


class PairForm(NamedTuple):
    parts: int
    smearing: float  # Å
    bare_from: float  # the x = r² / (2·smearing²) from which the smearing is lost in the rounding

    def arguments(self) -> Declarations:
        return {
            "rows": Array((0,), self.parts),  # all x, all y, all z and all charges, each of `row_length`
            "row_length": int,
            "first_partner": Array((0,), integer=np.int64),
            "partners": Array((0,), integer=np.int64),
            "remaining": Array((2 * PADDING,)),  # PADDING ones, and then as many zeros
            "results": Array((0, 4)),
        }


def sum_pairs(form: PairForm, given: Any, work: Work) -> None:
    """Write the potential at each atom, its own included, and then its gradient. Vectors run over partners.

    The dual form writes only the tangent of the potential.
    """
    lanes = trace().lanes
    *axes, charges = (given.rows[row * given.row_length :] for row in range(4))
    for i in loop(work.stop, work.start):
        sums = [Variable(zeros(lanes)) for _ in range(4 if form.parts == 1 else 1)]
        for done in loop(given.partners[i], step=lanes):
            j = Span(given.first_partner[i] + done, lanes)
            left = (given.partners[i] - done).at_most(lanes)
            charge = charges[j] * given.remaining[Span(left * -1 + PADDING, lanes)]
            apart = [axis[i] - axis[j] for axis in axes]
            f0, f1 = _boys(dot(zip(apart, apart, strict=True)) * (0.5 / form.smearing**2), form.bare_from)
            sums[0].value += (charge * f0).highest
            for running, difference in zip(sums[1:], apart, strict=False):
                running.value += charge * f1 * (-1 / form.smearing**2) * difference
        for column, running in enumerate(sums):
            given.results[i, column] = own_potential(form.smearing) * total(running.value)


def _boys(x: Lanes, bare_from: float) -> tuple[Lanes, Lanes]:
    """F0 = √π · erf(√x) / (2√x) and F1 = -F0', which have no pole at 0.

    F1 = exp(-x) · Σ_n (2x)ⁿ / (3·5···(2n + 3)), and F0 = 2x·F1 + exp(-x). Far out, both are pure powers.
    """
    near = clamp(x, high=bare_from)
    terms = round(2 * bare_from + 14)
    coefficients = [(2 * bare_from) ** n / math.prod(range(3, 2 * n + 4, 2)) for n in range(terms)]
    scaled = near * (1 / bare_from)
    square = scaled * scaled
    even, odd = (_polynomial(coefficients[start::2], square) for start in (0, 1))  # Two chains overlap.
    decay = exp(-near)
    f1 = decay * multiply_add(odd, scaled, even)
    ratio = bare_from / clamp(x, low=bare_from)
    root = sqrt(ratio)
    return root * multiply_add(2 * near, f1, decay), root * ratio * f1


def _polynomial(coefficients: list, x: Lanes) -> Lanes:
    """The polynomial with these coefficients, the constant first, by Horner's rule."""
    value = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        value = value * x + coefficient
    return value


class MeshForm(NamedTuple):
    """An atom touches `order` points along each axis, from its `corner` on.

    Rows run along the last axis and are one vector long. So the mesh wraps around along the first two axes,
    and has `order - 1` more points along the last.
    """

    order: int
    parts: int

    def arguments(self) -> Declarations:
        return {
            "atoms": Array((0,), integer=np.int64),  # in an order that keeps the mesh's rows in the cache
            "corner": Array((0, 3), integer=np.int32),
            "fraction": Array((0, 3), self.parts),  # how far past its corner an atom is, in spacings
            "charges": Array((0,), self.parts),
            "splines": Array((self.order, self.order)),
            "shape": Array((3,), integer=np.int64),
            "mesh": Array((0,)),
            "results": Array((0, 4)),
        }


def spread(form: MeshForm, given: Any, work: Work) -> None:
    """Add the charges to the mesh, or in the dual form their tangents."""
    for index in loop(work.stop, work.start):
        atom = given.atoms[index]
        along_x, along_y, along_z = (_weights(form, given, given.fraction[atom, axis]) for axis in range(3))
        rows = [given.charges[atom] * picked(along_y, [b]) * along_z for b in range(form.order)]
        for a, plane in enumerate(_rows_of(form, given, atom)):
            for row, weights in zip(plane, rows, strict=True):
                row[row.row] += (picked(along_x, [a]) * weights).highest


def gather(form: MeshForm, given: Any, work: Work) -> None:
    """Write the mesh's value at each atom, and then its gradient in the fractions."""
    for index in loop(work.stop, work.start):
        atom = given.atoms[index]
        # The tangent of a dual number, along 1, is the derivative.
        moving = (given.fraction[atom, axis].parts + (zeros() + 1).parts for axis in range(3))
        (x, dx), (y, dy), (z, dz) = (
            [Lanes([part]) for part in _weights(form, given, Lanes(parts)).parts] for parts in moving
        )
        planes = [[row[row.row] for row in plane] for plane in _rows_of(form, given, atom)]
        by_y, by_dy = ([_mixed(plane, weights) for plane in planes] for weights in (y, dy))
        column = _mixed(by_y, x)
        for k, terms in enumerate((column * z, _mixed(by_y, dx) * z, _mixed(by_dy, x) * z, column * dz)):
            given.results[atom, k] = total(terms)


def _weights(form: MeshForm, given: Any, fraction: Lanes) -> Lanes:
    return _polynomial([given.splines[power, given.splines.row] for power in range(form.order)], fraction)


def _mixed(rows: list[Lanes], weights: Lanes) -> Lanes:
    return dot((row, picked(weights, [k])) for k, row in enumerate(rows))


def _rows_of(form: MeshForm, given: Any, atom: Index) -> list[list[Grid]]:
    """The rows of the mesh that an atom touches, by their first two indices."""

    def wrapped(axis: int) -> list[Index]:
        size, points = given.shape[axis], [given.corner[atom, axis] + k for k in range(form.order)]
        return [choose(point < size, point, point - size) for point in points]

    row_length = given.shape[2] + (form.order - 1)
    planes = [x * given.shape[1] * row_length + given.corner[atom, 2] for x in wrapped(0)]
    offsets = [y * row_length for y in wrapped(1)]
    return [[given.mesh.moved(plane + offset).reshape(form.order) for offset in offsets] for plane in planes]
