"""`training.soap.Soap.step` as a kernel, for the steps that leave the bases as they are."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from symmforce.backends.cpu.compiler.grids import Grid, Span, carve, size_of, spans
from symmforce.backends.cpu.compiler.kernel import Array, Declarations, Work
from symmforce.backends.cpu.compiler.lanes import Lanes, sqrt
from symmforce.backends.cpu.compiler.tracing import Integer, builder, loop, when
from symmforce.backends.cpu.kernels.algebra import inner_product, matmul, transpose


class StepSettings(NamedTuple):
    gradient_scale: Any
    penalty: Any
    covariance_memory: Any  # 1 in a step that leaves the covariances alone
    momentum: Any
    memory: Any
    floor: Any  # It is added to the root of the second moment.
    step_size: Any


class _Scratch(NamedTuple):
    gradient: Any
    product: Any
    transposed: Any  # of the gradient, or of the basis v


class SoapForm(NamedTuple):
    """A stack of matrices, which may be cut from a larger one."""

    rows: int
    columns: int
    strides: tuple[int, ...]  # of the weights and the gradient, from matrix to matrix and from row to row

    @property
    def scratch_shapes(self) -> _Scratch:
        shape = self.rows, self.columns
        return _Scratch(shape, shape, (self.columns, max(shape) if self.rows > 1 else 1))

    @property
    def workspace_row(self) -> int:
        return size_of(self.scratch_shapes, 1)

    def arguments(self) -> Declarations:
        rows, columns = self.rows, self.columns
        return {
            **dict.fromkeys(("weights", "gradient"), Array((0,))),
            "penalty_factor": Array((1,)),
            "is_anchored": int,
            "row_bases": int,
            **dict.fromkeys(("anchor", "mean", "square"), Array((0, rows, columns))),
            **dict.fromkeys(("left", "u"), Array((0, rows, rows))),
            **dict.fromkeys(("right", "v"), Array((0, columns, columns))),
            "settings": Array((len(StepSettings._fields),)),
            "workspace": Array((0, self.workspace_row)),
        }


def soap_step(form: SoapForm, given: Any, work: Work) -> None:
    settings = StepSettings(*(given.settings[index] for index in range(len(StepSettings._fields))))
    g, product, transposed = carve(given.workspace[work.thread], form.scratch_shapes, 1)
    rows, columns = g.shape
    penalty = given.penalty_factor[0] * settings.penalty
    for matrix in loop(work.stop, work.start):
        weights, gradient = (
            Grid(grid.parts, (0, rows, columns), (*form.strides, 1))[matrix]
            for grid in (given.weights, given.gradient)
        )
        u, v = given.u[matrix], given.v[matrix]
        has_row_basis = given.row_bases > matrix
        for entry in _entries(g):
            g[entry] = settings.gradient_scale * gradient[entry] + penalty * weights[entry]
        with when(given.is_anchored > 0):
            for entry in _entries(g):
                g[entry] -= penalty * given.anchor[matrix][entry]
        with when(settings.covariance_memory < 1.0):
            _update_covariance(given.right[matrix], g.T, g, product.T, settings.covariance_memory)
            with when(has_row_basis):
                transpose(transposed, g)
                _update_covariance(given.left[matrix], g, transposed, product, settings.covariance_memory)

        _turn_rows(product, u.T, g, has_row_basis, accumulate=False)
        matmul(g, product, v, rows, columns, False)
        _adam(g, given.mean[matrix], given.square[matrix], settings)
        if rows > 1:
            transpose(transposed, v)
            matmul(product, g, transposed, rows, columns, False)
        else:  # A single row does not repay the transposing.
            for column in loop(columns):
                product[0, column] = inner_product(g[0], v[column])
        _turn_rows(weights, u, product, has_row_basis, accumulate=True)


def _update_covariance(covariance: Grid, a: Grid, b: Grid, scaled: Grid, memory: Lanes) -> None:
    """covariance = memory · covariance + (1 - memory) · a @ b. `scaled` is scratch, laid out like `a`."""
    source, target = (grid.reshape(math.prod(grid.shape)) for grid in (a, scaled))
    for span in spans(source.shape[0]):
        target[span] = (1 - memory) * source[span]
    for entry in _entries(covariance):
        covariance[entry] *= memory
    matmul(covariance, scaled, b, *a.shape, True)


def _turn_rows(out: Grid, basis: Grid, x: Grid, has_basis: Any, accumulate: bool) -> None:
    with builder().if_else(has_basis) as (then, otherwise):
        with then:
            matmul(out, basis, x, x.shape[0], x.shape[0], accumulate)
        with otherwise:
            for entry in _entries(x):
                out[entry] = out[entry] + x[entry] if accumulate else x[entry]


def _adam(g: Grid, mean: Grid, square: Grid, settings: StepSettings) -> None:
    """Update the moments, and replace the gradient by the step."""
    for entry in _entries(g):
        gradient = g[entry]
        first = gradient + settings.momentum * (mean[entry] - gradient)
        second = settings.memory * square[entry] + (1 - settings.memory) * gradient * gradient
        mean[entry], square[entry] = first, second
        g[entry] = -settings.step_size * first / (sqrt(second) + settings.floor)


def _entries(grid: Grid) -> Iterator[tuple[Integer, Span]]:
    """A loop over a matrix, one register at a time."""
    for row in loop(grid.shape[0]):
        for span in spans(grid.shape[1]):
            yield row, span
