"""Steps on matrices in a program's scratch memory, in tiles whose size does not grow with the model.

Like every step of the network kernel they end with a barrier, after which all threads see what was written.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return total + a·b. Three products on tensor cores are as exact as one in float32, and faster."""
    PRECISION: tl.constexpr = "tf32x3" if total.dtype == tl.float32 and cuda_capability_geq(8) else "ieee"
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def multiply(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    kept: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """out = x·matrix or x·matrixᵀ, ROWS rows at a time. The first `kept` rows of `out` are added to."""
    COLUMNS: tl.constexpr = 8 if OUTPUTS <= 8 else 16 if OUTPUTS <= 16 or ROWS > 16 else 32
    INNER: tl.constexpr = 16  # the least that `dot` takes
    start = 0
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        for left in range(0, OUTPUTS, COLUMNS):
            column = left + tl.arange(0, COLUMNS)[None, :]
            target, inside = out + row * OUTPUTS + column, (row < rows) & (column < OUTPUTS)
            total = tl.load(target, inside & (row < kept), 0)
            for first in range(0, INPUTS, INNER):
                across = first + tl.arange(0, INNER)[None, :]
                down = first + tl.arange(0, INNER)[:, None]
                values = tl.load(x + row * INPUTS + across, (row < rows) & (across < INPUTS), 0)
                index = column * INPUTS + down if TRANSPOSED else down * OUTPUTS + column
                weights = tl.load(matrix + index, (down < INPUTS) & (column < OUTPUTS), 0)
                total = add_product(total, values, weights)
            tl.store(target, total, inside)
        start += ROWS
    tl.debug_barrier()


@triton.jit(noinline=True)
def multiply_by_degree(
    out: tl.tensor,
    x: tl.tensor,
    matrices: tl.tensor,
    kept_degrees: tl.tensor,
    L_MAX: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ATOMS: tl.constexpr,
) -> None:
    """out[lm, atom] = x[lm, atom]·matrices[l]. The degrees below `kept_degrees` are added to."""
    for degree in range(L_MAX + 1):
        row, rows = degree * degree * ATOMS, (2 * degree + 1) * ATOMS
        matrix, kept = matrices + degree * INPUTS * OUTPUTS, tl.where(degree < kept_degrees, rows, 0)
        multiply(out + row * OUTPUTS, x + row * INPUTS, matrix, rows, kept, INPUTS, OUTPUTS, TRANSPOSED, 64)


@triton.jit
def copy_columns(
    out: tl.tensor,
    x: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ATOMS: tl.constexpr,
) -> None:
    """out[:, :COLUMNS] = x[:, :COLUMNS], for matrices with a row for each atom."""
    atom = tl.arange(0, ATOMS)[:, None]
    for left in range(0, COLUMNS, 16):
        column = left + tl.arange(0, 16)[None, :]
        values = tl.load(x + atom * X_WIDTH + column, column < COLUMNS)
        tl.store(out + atom * OUT_WIDTH + column, values, column < COLUMNS)
    tl.debug_barrier()


@triton.jit(noinline=True)
def add_outer(
    target: tl.tensor,
    x: tl.tensor,
    d_x: tl.tensor,
    y: tl.tensor,
    d_y: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Add the tangent of xᵀ·y to the `target`, as other programs do too. `rows` is a multiple of 16."""
    HEIGHT: tl.constexpr = 16 if INPUTS <= 16 else 32
    WIDTH: tl.constexpr = 16 if OUTPUTS <= 16 else 32
    for top in range(0, INPUTS, HEIGHT):
        down = top + tl.arange(0, HEIGHT)[:, None]
        for left in range(0, OUTPUTS, WIDTH):
            column = left + tl.arange(0, WIDTH)[None, :]
            total = tl.zeros((HEIGHT, WIDTH), target.dtype.element_ty)
            start = 0
            while start < rows:
                of_x = (start + tl.arange(0, 16)[None, :]) * INPUTS + down
                of_y = (start + tl.arange(0, 16)[:, None]) * OUTPUTS + column
                a = tl.load(x + of_x, down < INPUTS, 0)
                b = tl.load(d_y + of_y, column < OUTPUTS, 0)
                total = add_product(total, a, b)
                a = tl.load(d_x + of_x, down < INPUTS, 0)
                b = tl.load(y + of_y, column < OUTPUTS, 0)
                total = add_product(total, a, b)
                start += 16
            inside = (down < INPUTS) & (column < OUTPUTS)
            tl.atomic_add(target + down * OUTPUTS + column, total, inside, sem="relaxed")
