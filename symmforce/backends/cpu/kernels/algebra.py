"""The two products that kernels spend their time in: dense matrix products and sparse contractions."""

from typing import NamedTuple

import numpy as np

from symmforce.backends.cpu.kernels.compiling import subroutine
from symmforce.backends.cpu.kernels.grids import (
    Grid,
    highest_of,
    is_dual,
    load_wide,
    store,
    tile_multiplier,
    values_of,
    window,
)
from symmforce.backends.cpu.kernels.lanes import WIDE, WIDTH, zero_like

# Six rows of two vectors fill the 16 registers of AVX2: twelve sums, two operands and a broadcast.
_large_tile = tile_multiplier(6, 2 * WIDTH)
_short_tile = tile_multiplier(4, 2 * WIDTH)
_narrow_tile = tile_multiplier(8, WIDTH)


@subroutine
def _plain_matmul(out: Grid, a: Grid, b: Grid, rows: int, depth: int, columns: int, accumulate: bool) -> None:
    for column in range(0, columns, 2 * WIDTH):
        right, row = window(b, 0, column, 1), 0
        while row < rows:
            target, left, remaining = window(out, row, column, 1), window(a, row, 0, 1), rows - row
            if columns - column <= WIDTH:
                _narrow_tile(target, left, right, remaining - 1, depth, accumulate)
                row += 8
            elif remaining in (5, 6) or remaining > 8:
                _large_tile(target, left, right, remaining - 1, depth, accumulate)
                row += 6
            else:
                _short_tile(target, left, right, remaining - 1, depth, accumulate)
                row += 4


@subroutine
def matmul(out: Grid, a: Grid, b: Grid, shape: tuple[int, int, int], accumulate: bool) -> None:
    """out (+)= a @ b, for shape = (rows, depth, columns). Columns are rounded up to WIDTH.

    A plain `out` of dual operands gets the tangent alone.
    """
    rows, depth, columns = shape
    if is_dual(out) or not (is_dual(a) or is_dual(b)):
        _plain_matmul(values_of(out), values_of(a), values_of(b), rows, depth, columns, accumulate)
    if is_dual(a):
        _plain_matmul(highest_of(out), highest_of(a), values_of(b), rows, depth, columns, accumulate)
    if is_dual(b):
        _plain_matmul(
            highest_of(out), values_of(a), highest_of(b), rows, depth, columns, accumulate or is_dual(a)
        )


class SparseTable(NamedTuple):
    """The non-zero entries of a table T[a, b, c], grouped by a."""

    first: np.ndarray  # (outputs + 1,)
    left: np.ndarray  # (terms,) b
    right: np.ndarray  # (terms,) c
    coefficient: np.ndarray  # (terms,)


def sparse_table(table: np.ndarray, dtype: np.dtype) -> SparseTable:
    a, b, c = table.nonzero()
    starts = np.searchsorted(a, np.arange(len(table) + 1))
    first, left, right = (index.astype(np.uint32) for index in (starts, b, c))
    return SparseTable(first, left, right, table[a, b, c].astype(dtype))


@subroutine
def contract(out: Grid, x: Grid, y: Grid, terms: SparseTable, columns: int) -> None:
    """out[a] = Σ T[a, b, c]·x[b]·y[c], in each column. Columns are rounded up to WIDE.

    Rows are finished in order, so `x` may hold earlier rows of `out`.
    """
    for column in range(0, columns, WIDE):
        for a in range(len(terms.first) - 1):
            running = zero_like(load_wide(out, a, column))
            for t in range(terms.first[a], terms.first[a + 1]):
                left, right = load_wide(x, terms.left[t], column), load_wide(y, terms.right[t], column)
                running += terms.coefficient[t] * left * right
            store(out, a, column, running)


@subroutine
def contract_two(
    outs: tuple[Grid, Grid], x: Grid, ys: tuple[Grid, Grid], terms: SparseTable, columns: int
) -> None:
    """`contract` of one x with two y, which loads x only once."""
    for column in range(0, columns, WIDE):
        for a in range(len(terms.first) - 1):
            one = other = zero_like(load_wide(x, a, column))
            for t in range(terms.first[a], terms.first[a + 1]):
                left = terms.coefficient[t] * load_wide(x, terms.left[t], column)
                one += left * load_wide(ys[0], terms.right[t], column)
                other += left * load_wide(ys[1], terms.right[t], column)
            store(outs[0], a, column, one)
            store(outs[1], a, column, other)


def padded(size: int, multiple: int = WIDTH) -> int:
    return -(-size // multiple) * multiple
