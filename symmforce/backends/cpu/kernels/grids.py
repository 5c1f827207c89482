"""Moving `Lanes` to and from memory.

A grid is a C-contiguous array, either (rows, columns) or, if dual, (2, rows, columns), or a `window` onto
one. Nothing is bounds-checked: reading past a row's end continues in the next row, and kernels use that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from symmforce.backends.cpu.kernels.lanes import FUSE, WIDE, WIDTH, Lanes, broadcast, unpack

Grid = Any  # for annotations: an array or a window, inside a kernel


class Window(types.Type):
    def __init__(self, dtype: types.Float, parts: int) -> None:
        self.dtype, self.parts = dtype, parts
        super().__init__(f"Window({dtype}, {parts})")


@register_model(Window)
class _WindowModel(models.StructModel):
    def __init__(self, manager: Any, kind: Window) -> None:
        strides = [(name, types.intp) for name in _Layout._fields[1:]]
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), *strides])


class _Layout(NamedTuple):
    """A pointer, and the number of floats between rows, between columns, and from value to tangent."""

    data: ir.Value
    row: ir.Value
    column: ir.Value
    tangent: ir.Value

    def address(self, builder: ir.IRBuilder, row: ir.Value, column: ir.Value, part: int = 0) -> ir.Value:
        offset = builder.add(builder.mul(row, self.row), builder.mul(column, self.column))
        return builder.gep(self.data, [builder.add(offset, self.tangent) if part else offset], inbounds=True)

    def load(
        self, builder: ir.IRBuilder, row: ir.Value, column: ir.Value, vector: ir.Type, part: int = 0
    ) -> Any:
        adjacent = self._replace(column=_index(1)) if vector.count > 1 else self
        pointer = builder.bitcast(adjacent.address(builder, row, column, part), vector.as_pointer())
        return builder.load(pointer, align=4)

    def store(
        self, builder: ir.IRBuilder, row: ir.Value, column: ir.Value, value: ir.Value, part: int = 0
    ) -> None:
        pointer = self._replace(column=_index(1)).address(builder, row, column, part)
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


_index = cgutils.intp_t


def _parts(grid: types.Type) -> int:
    return grid.parts if isinstance(grid, Window) else grid.ndim - 1


def _lowering(emit: Callable) -> Callable:
    """Code generation for `emit(builder, *arguments)`, which gets each grid as a `_Layout`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        arguments = []
        for kind, value in zip(signature.args, values, strict=True):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                *_, rows, columns = cgutils.unpack_tuple(builder, array.shape)
                value = _Layout(array.data, columns, _index(1), builder.mul(rows, columns))
            elif isinstance(kind, Window):
                value = _Layout(*cgutils.unpack_tuple(builder, value, len(_Layout._fields)))
            arguments.append(value)
        result = emit(builder, *arguments)
        if isinstance(result, _Layout):
            return cgutils.make_anonymous_struct(builder, result)
        return context.get_dummy_value() if result is None else result

    return lower


@intrinsic
def window(typing: Any, grid: Grid, row: types.Integer, column: types.Integer, step: types.Integer) -> tuple:
    """grid[row::step, column:]"""

    def emit(
        builder: ir.IRBuilder, layout: _Layout, row: ir.Value, column: ir.Value, step: ir.Value
    ) -> _Layout:
        return layout._replace(data=layout.address(builder, row, column), row=builder.mul(layout.row, step))

    return Window(grid.dtype, _parts(grid))(grid, *[types.intp] * 3), _lowering(emit)


@intrinsic
def transposed(typing: Any, grid: Grid) -> tuple:
    """gridᵀ. Its rows are not contiguous, so it can be read only one item at a time."""

    def emit(builder: ir.IRBuilder, layout: _Layout) -> _Layout:
        return layout._replace(row=layout.column, column=layout.row)

    return Window(grid.dtype, _parts(grid))(grid), _lowering(emit)


def _part_taker(highest: bool) -> Callable:
    @intrinsic
    def take(typing: Any, grid: Grid) -> tuple:
        def emit(builder: ir.IRBuilder, layout: _Layout) -> _Layout:
            part = _parts(grid) - 1 if highest else 0
            return layout._replace(data=layout.address(builder, _index(0), _index(0), part))

        return Window(grid.dtype, 1)(grid), _lowering(emit)

    return take


values_of = _part_taker(highest=False)
highest_of = _part_taker(highest=True)  # the tangents, or the values of a plain grid


@intrinsic
def is_dual(typing: Any, grid: Grid) -> tuple:
    return types.boolean(grid), _lowering(lambda builder, layout: cgutils.bool_t(_parts(grid) == 2))


def _loader(width: int) -> Callable:
    @intrinsic
    def load(typing: Any, grid: Grid, row: types.Integer, column: types.Integer) -> tuple:
        lanes = Lanes(grid.dtype, width, _parts(grid))

        def emit(builder: ir.IRBuilder, layout: _Layout, row: ir.Value, column: ir.Value) -> ir.Value:
            parts = [layout.load(builder, row, column, lanes.vector, part) for part in range(lanes.parts)]
            return cgutils.pack_array(builder, parts)

        return lanes(grid, types.intp, types.intp), _lowering(emit)

    return load


item, load, load_wide = _loader(1), _loader(WIDTH), _loader(WIDE)


def _storer(accumulate: bool) -> Callable:
    @intrinsic
    def store(
        typing: Any, grid: Grid, row: types.Integer, column: types.Integer, x: types.Type
    ) -> tuple | None:
        lanes = x if isinstance(x, Lanes) else Lanes(grid.dtype, 1, 1)
        if lanes.parts > _parts(grid):
            return None  # a tangent is never dropped in silence

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            def emit(
                builder: ir.IRBuilder, layout: _Layout, row: ir.Value, column: ir.Value, new: Any
            ) -> None:
                parts = [*unpack(context, builder, new, signature.args[3], lanes), lanes.vector(None)]
                for part, value in enumerate(parts[: lanes.parts if accumulate else _parts(grid)]):
                    if accumulate:
                        value = builder.fadd(
                            value, layout.load(builder, row, column, value.type, part), flags=FUSE
                        )
                    layout.store(builder, row, column, value, part)

            return _lowering(emit)(context, builder, signature, values)

        return types.void(grid, types.intp, types.intp, types.unliteral(x)), lower

    return store


store, add_to = _storer(accumulate=False), _storer(accumulate=True)


@intrinsic
def transpose_tile(typing: Any, out: Grid, x: Grid) -> tuple:
    """out[:8, :8] = x[:8, :8]ᵀ, by three rounds of shuffles in registers."""
    lanes = Lanes(x.dtype, WIDTH, _parts(x))
    rounds = {  # the distance between two rows that are shuffled together, and the first one's new lanes
        1: [0, 8, 2, 10, 4, 12, 6, 14],
        2: [0, 1, 8, 9, 4, 5, 12, 13],
        4: [0, 1, 2, 3, 8, 9, 10, 11],
    }

    def emit(builder: ir.IRBuilder, out: _Layout, x: _Layout) -> None:
        indices = ir.VectorType(cgutils.int32_t, WIDTH)
        for part in range(lanes.parts):
            rows = [x.load(builder, _index(row), _index(0), lanes.vector, part) for row in range(WIDTH)]
            for gap, mask in rounds.items():
                rows = [
                    builder.shuffle_vector(
                        rows[k & ~gap], rows[k | gap], indices([lane + (k & gap) for lane in mask])
                    )
                    for k in range(WIDTH)
                ]
            for row, value in enumerate(rows):
                out.store(builder, _index(row), _index(0), value, part)

    return types.void(out, x), _lowering(emit)


def tile_multiplier(height: int, width: int) -> Callable:
    """out[:height, :width] (+)= a[:height, :depth] @ b[:depth, :width], with the sums held in registers.

    Rows past `last` repeat that row, so a tile may hang over the end of a matrix.
    """

    @intrinsic
    def tile(typing: Any, out: Grid, a: Grid, b: Grid, last: Any, depth: Any, accumulate: Any) -> tuple:
        vector, single, zero = Lanes(out.dtype, width, 1).vector, Lanes(out.dtype, 1, 1).vector, _index(0)

        def emit(builder: ir.IRBuilder, out: _Layout, a: _Layout, b: _Layout, *sizes: ir.Value) -> None:
            last, depth, accumulate = sizes
            rows = [
                builder.select(builder.icmp_signed("<", k, last), k, last) for k in map(_index, range(height))
            ]
            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
            with builder.if_then(accumulate):
                for row, running in zip(rows, sums, strict=True):
                    builder.store(out.load(builder, row, zero, vector), running)
            with cgutils.for_range(builder, depth) as loop:
                right = b.load(builder, loop.index, zero, vector)
                for row, running in zip(rows, sums, strict=True):
                    left = builder.extract_element(
                        a.load(builder, row, loop.index, single), cgutils.int32_t(0)
                    )
                    product = builder.fmul(broadcast(builder, left, width), right, flags=FUSE)
                    builder.store(builder.fadd(builder.load(running), product, flags=FUSE), running)
            for row, running in zip(rows, sums, strict=True):
                out.store(builder, row, zero, builder.load(running))

        return types.void(out, a, b, types.intp, types.intp, types.boolean), _lowering(emit)

    return tile
