"""Arrays inside a kernel. They are indexed like NumPy's, and nothing is bounds-checked."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from symmforce.backends.cpu.compiler.lanes import Lanes, Real, vector_type, widened, zeros
from symmforce.backends.cpu.compiler.tracing import (
    INT64,
    Index,
    Integer,
    as_value,
    builder,
    loop,
    trace,
    writing,
)

ALIGNMENT = 16  # reals. Each array of a workspace starts on a cache line.

Shape = tuple[int, ...]
Record = TypeVar("Record", bound=tuple)


class Span(NamedTuple):
    """Neighbouring columns, which are loaded and stored as one `Lanes`."""

    start: Integer
    width: int


def spans(columns: int) -> Iterator[Span]:
    """A loop over a row, one register at a time."""
    width = trace().lanes
    whole = columns - columns % width
    yield from (Span(start, width) for start in loop(whole, step=width))
    if whole < columns:
        yield Span(whole, columns - whole)


@dataclass(frozen=True)
class Grid:
    """An index on every axis reads an `Index` or a single lane, and a `Span` on the last reads `Lanes`.

    Numbers that are stored narrower are widened as they are read. Fewer indices, or slices, give a view.
    A first axis whose length is known only at run time has length 0.
    """

    parts: list[ir.Value]  # pointers to the values and, if dual, to the tangents
    shape: Shape
    strides: Shape

    @classmethod
    def contiguous(cls, parts: list[ir.Value], shape: Shape) -> "Grid":
        return cls(parts, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def with_parts(self, parts: list[ir.Value]) -> "Grid":
        return replace(self, parts=parts)

    def reshape(self, *shape: int) -> "Grid":
        return Grid.contiguous(self.parts, shape)

    def moved(self, offset: Integer) -> "Grid":
        """An array of the same shape that lies `offset` numbers further on."""
        return self.with_parts(
            [builder().gep(part, [as_value(offset)], inbounds=True) for part in self.parts]
        )

    @property
    def T(self) -> "Grid":
        return Grid(self.parts, self.shape[::-1], self.strides[::-1])

    @property
    def row(self) -> Span:
        """All columns."""
        return Span(0, self.shape[-1])

    def __getitem__(self, key: Any) -> Any:
        view, width = self._locate(key)
        if view.shape:
            return view
        kind = view.parts[0].type.pointee
        if isinstance(kind, ir.IntType):
            value = builder().load(view.parts[0])
            return Index(value if kind == INT64 else builder().zext(value, INT64))
        parts = [builder().load(_to_vector(part, width), align=4) for part in view.parts]
        return Lanes([builder().fpext(part, vector_type(width)) for part in parts])

    def __setitem__(self, key: Any, value: Real | Index) -> None:
        view, width = self._locate(key)
        if isinstance(value, Index):
            builder().store(builder().trunc(value.value, view.parts[0].type.pointee), view.parts[0])
            return
        parts = widened(value, width)
        assert not view.shape and len(parts) <= len(view.parts), "a tangent is never dropped in silence"
        for pointer, part in zip(view.parts, parts + zeros(width).parts, strict=False):
            target = _to_vector(pointer, width)
            builder().store(builder().fptrunc(part, target.type.pointee), target, align=4)

    def _locate(self, key: Any) -> tuple["Grid", int]:
        """The view that a key selects, and the lanes that it asks for."""
        indices = key if type(key) is tuple else (key,)
        indices += (slice(None),) * (len(self.shape) - len(indices))
        offset: Integer = 0
        shape, strides, width = [], [], 1
        for index, length, stride in zip(indices, self.shape, self.strides, strict=True):
            if isinstance(index, Span):
                assert stride == 1 or index.width == 1
                index, width = index
            elif isinstance(index, slice):
                start = 0 if index.start is None else index.start
                stop = length if index.stop is None else index.stop
                shape.append(max(0, stop - start) if isinstance(start, int) else 0)
                strides.append(stride)
                index = start
            offset += index * stride
        return Grid(self.moved(offset).parts, tuple(shape), tuple(strides)), width


def _to_vector(pointer: ir.Value, width: int) -> ir.Value:
    item = pointer.type.pointee
    return builder().bitcast(pointer, (ir.VectorType(item, width) if width > 1 else item).as_pointer())


def size_of(shapes: tuple[Shape, ...], parts: int) -> int:
    """The reals that `carve` takes."""
    return parts * sum(-(-math.prod(shape) // ALIGNMENT) * ALIGNMENT for shape in shapes)


def carve(memory: Grid, shapes: Record, parts: int) -> Record:
    """From a named tuple of shapes to one of grids, which lie end to end in a workspace."""
    grids, start = [], 0
    for shape in shapes:
        size = size_of((shape,), 1)
        pointers = [memory[start + part * size :].parts[0] for part in range(parts)]
        grids.append(Grid.contiguous(pointers, shape))
        start += parts * size
    return shapes._make(grids)  # type: ignore[attr-defined]


def subroutine(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function once for all its calls with like grids and equal constants, instead of at each."""

    @wraps(function)
    def call(*arguments: Any) -> None:
        values = [part for argument in arguments for part in getattr(argument, "parts", ())]
        key = function, *map(_signature, arguments)
        if key not in trace().subroutines:
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            name = f"{function.__name__}{len(trace().subroutines)}"
            body = trace().subroutines[key] = ir.Function(builder().module, kind, name)
            body.linkage = "internal"
            body.attributes.add("noinline")
            inputs = iter(body.args)
            with writing(body, trace()):
                function(*(_rebuilt(argument, inputs) for argument in arguments))
        builder().call(trace().subroutines[key], values)

    return call


def _signature(argument: Any) -> Any:
    if isinstance(argument, Grid):
        return len(argument.parts), argument.shape, argument.strides
    return Index if isinstance(argument, Index) else argument


def _rebuilt(argument: Any, inputs: Iterator[ir.Value]) -> Any:
    if isinstance(argument, Grid | Index):
        return argument.with_parts([next(inputs) for _ in argument.parts])
    return argument
