"""Matrix products, whose sums are held in registers.

A plain result of dual operands is the tangent alone, which is how gradients in the weights arise.
"""

import math
from collections.abc import Callable

from symmforce.backends.cpu.compiler.grids import Grid, Span, spans, subroutine
from symmforce.backends.cpu.compiler.lanes import (
    Lanes,
    add_tangent_of_product,
    multiply_add,
    total,
    transposed,
    zeros,
)
from symmforce.backends.cpu.compiler.tracing import Index, Integer, Variable, loop, trace
from symmforce.model.harmonics import degrees

ROW_TILE = 4  # A number of rows that is known only at run time is rounded up to a multiple of this.
MAX_TILE_ROWS, MAX_TILE_VECTORS = 12, 8
OPERAND_REGISTERS = 4

Factors = Callable[[int, Integer], tuple[Lanes, Grid]]


def sum_products(targets: list[Grid], depth: Integer, factors: Factors, accumulate: bool = False) -> None:
    """targets[r] (+)= Σ_step number · row, where `factors(r, step)` gives the number and the row."""
    lanes, columns = trace().lanes, targets[0].shape[0]
    sums = _sums_in_registers(targets[0])
    most_vectors = min(max(2, sums // len(targets)), MAX_TILE_VECTORS)
    vectors = _even_share(math.ceil(columns / lanes), most_vectors)
    height = _even_share(len(targets), sums // vectors)

    def columns_from(start: Integer, width: int) -> None:
        tile = [Span(start + offset, min(lanes, width - offset)) for offset in range(0, width, lanes)]
        for first in range(0, len(targets), height):
            rows = dict(list(enumerate(targets))[first : first + height])
            _tile(rows, tile, depth, factors, accumulate)

    width = vectors * lanes
    for start in loop(columns - columns % width, step=width):
        columns_from(start, width)
    if columns % width:
        columns_from(columns - columns % width, columns % width)


def _tile(
    rows: dict[int, Grid], tile: list[Span], depth: Integer, factors: Factors, accumulate: bool
) -> None:
    def start(target: Grid, span: Span) -> Variable:
        return Variable(target[span] if accumulate else zeros(span.width, len(target.parts)))

    sums = {r: [start(target, span) for span in tile] for r, target in rows.items()}
    for step in loop(depth):
        for r, target in rows.items():
            number, row = factors(r, step)
            add = multiply_add if len(target.parts) > 1 else add_tangent_of_product
            for span, running in zip(tile, sums[r], strict=True):
                running.value = add(number, row[span], running.value)
    for r, target in rows.items():
        for span, running in zip(tile, sums[r], strict=True):
            target[span] = running.value


def _sums_in_registers(target: Grid) -> int:
    return (trace().registers - OPERAND_REGISTERS) // len(target.parts)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal groups of at most `most` members."""
    return math.ceil(count / math.ceil(count / most))


@subroutine
def matmul(out: Grid, a: Grid, b: Grid, rows: Integer, depth: Integer, accumulate: bool) -> None:
    """out[:rows] (+)= a[:rows, :depth] @ b[:depth]"""

    def rows_from(first: Integer, height: int) -> None:
        left = a[first:]
        targets = [out[first + r] for r in range(height)]
        sum_products(targets, depth, lambda r, step: (left[r, step], b[step]), accumulate)

    vectors = min(2, math.ceil(out.shape[1] / trace().lanes))
    most_rows = min(MAX_TILE_ROWS, _sums_in_registers(out) // vectors)
    if isinstance(rows, Index):
        # High tiles read `b` less often, and it seldom fits into the first-level cache.
        height = _even_share(MAX_TILE_ROWS, most_rows)
        in_high_tiles = (rows + (ROW_TILE - 1)) // MAX_TILE_ROWS * MAX_TILE_ROWS if height > ROW_TILE else 0
        for first in loop(in_high_tiles, step=height):
            rows_from(first, height)
        for first in loop(rows, in_high_tiles, ROW_TILE):
            rows_from(first, ROW_TILE)
        return
    height = _even_share(rows, most_rows)
    for first in loop(rows - rows % height, step=height):
        rows_from(first, height)
    if rows % height:
        rows_from(rows - rows % height, rows % height)


@subroutine
def linear(out: Grid, x: Grid, weights: Grid, accumulate: bool) -> None:
    """out[lm] (+)= x[lm] @ weights[l], for every degree l that the weights have."""
    degree = degrees(weights.shape[0] - 1).tolist()
    targets = [out[lm] for lm in range(len(degree))]
    sum_products(targets, weights.shape[1], lambda lm, k: (x[lm, k], weights[degree[lm], k]), accumulate)


@subroutine
def add_linear_gradient(weights_bar: Grid, x: Grid, out_bar: Grid) -> None:
    """Add the gradient of `linear` in its weights."""
    for degree in loop(weights_bar.shape[0]):
        first = degree * degree
        matmul(weights_bar[degree], x[first:].T, out_bar[first:], x.shape[1], 2 * degree + 1, True)


class RunningSum:
    """The sum over a row that is taken span by span. Its lanes are added up only once, at the end."""

    def __init__(self, columns: int, parts: int) -> None:
        widths = {min(trace().lanes, columns), columns % trace().lanes} - {0}
        self._by_width = {width: Variable(zeros(width, parts)) for width in widths}

    def add(self, terms: Lanes) -> None:
        self._by_width[terms.width].value += terms

    def total(self) -> Lanes:
        first, *others = (total(running.value) for running in self._by_width.values())
        return sum(others, first)


def sum_over(columns: int, parts: int, terms: Callable[[Span], Lanes]) -> Lanes:
    """The sum over a row of what `terms` gives for each span of it."""
    running = RunningSum(columns, parts)
    for span in spans(columns):
        running.add(terms(span))
    return running.total()


def inner_product(a: Grid, b: Grid) -> Lanes:
    return sum_over(a.shape[0], len(a.parts), lambda span: a[span] * b[span])


@subroutine
def transpose(out: Grid, x: Grid) -> None:
    """out = xᵀ, by squares that are turned in registers, and one by one at the borders."""
    rows, columns = x.shape
    side = min(8, trace().lanes)
    whole_rows, whole_columns = rows - rows % side, columns - columns % side
    for row in loop(whole_rows, step=side):
        for column in loop(whole_columns, step=side):
            for offset, turned in enumerate(
                transposed([x[row + r, Span(column, side)] for r in range(side)])
            ):
                out[column + offset, Span(row, side)] = turned
    for first_row, last_row, first_column in ((0, whole_rows, whole_columns), (whole_rows, rows, 0)):
        for row in loop(last_row, first_row):
            for column in loop(columns, first_column):
                out[column, row] = x[row, column]
