"""The function that is being written, with its integers, loops and branches."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from llvmlite import ir

INT64 = ir.IntType(64)


@dataclass(frozen=True)
class Trace:
    builder: ir.IRBuilder
    real: ir.Type  # float or double
    lanes: int  # the reals in a vector register
    registers: int
    subroutines: dict[Hashable, ir.Function] = field(default_factory=dict)


_trace: ContextVar[Trace] = ContextVar("trace")
trace = _trace.get


def builder() -> ir.IRBuilder:
    return trace().builder


@contextmanager
def writing(function: ir.Function, settings: Trace) -> Iterator[None]:
    """Instructions go into this function until the block ends."""
    token = _trace.set(replace(settings, builder=ir.IRBuilder(function.append_basic_block())))
    try:
        yield
        builder().ret_void()
    finally:
        _trace.reset(token)


def _arithmetic(name: str, flags: tuple[str, ...] = ()) -> Callable[["Index", "Integer"], "Index"]:
    return lambda a, b: Index(getattr(builder(), name)(a.value, as_value(b), flags=flags))


def _comparison(sign: str) -> Callable[["Index", "Integer"], ir.Value]:
    return lambda a, b: builder().icmp_signed(sign, a.value, as_value(b))


class Index:
    """An integer that is known only at run time. `//` and `%` take it as not negative."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    __add__ = __radd__ = _arithmetic("add", ("nsw",))
    __mul__ = __rmul__ = _arithmetic("mul", ("nsw",))
    __sub__ = _arithmetic("sub", ("nsw",))
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __xor__, __and__, __rshift__, wrapping_sum, wrapping_product = map(
        _arithmetic, ("xor", "and_", "lshr", "add", "mul")
    )
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("this is known only at run time; branch with `when`")

    def at_most(self, limit: "Integer") -> "Index":
        return choose(self < limit, self, limit)

    @property
    def parts(self) -> list[ir.Value]:
        return [self.value]

    def with_parts(self, parts: list[ir.Value]) -> "Index":
        return Index(parts[0])


Integer = Index | int


def as_value(number: Integer) -> ir.Value:
    return number.value if isinstance(number, Index) else INT64(int(number))


def choose(condition: ir.Value, if_true: Integer, if_false: Integer) -> Index:
    return Index(builder().select(condition, as_value(if_true), as_value(if_false)))


def when(condition: ir.Value) -> AbstractContextManager:
    return builder().if_then(condition)


def leave_if(condition: ir.Value) -> None:
    """Return from the function that is being written."""
    with when(condition):
        builder().ret_void()


def flag(condition: ir.Value) -> Index:
    """1 if it holds, and else 0."""
    return Index(builder().zext(condition, INT64))


def constant(number: int) -> Index:
    return Index(INT64(number))


def call(address: Index, *arguments: Integer) -> None:
    """Run a kernel, with its table, start, stop, task and thread."""
    kind = ir.FunctionType(ir.VoidType(), [INT64] * len(arguments))
    builder().call(builder().inttoptr(address.value, kind.as_pointer()), list(map(as_value, arguments)))


class Variable:
    """An `Index` or `Lanes` whose `value` may be changed inside a loop or a branch."""

    def __init__(self, start: Any) -> None:
        self._like = Index(as_value(start)) if isinstance(start, int) else start
        with builder().goto_entry_block():
            self._cells = [builder().alloca(part.type) for part in self._like.parts]
        self.value = self._like

    @property
    def value(self) -> Any:
        return self._like.with_parts([builder().load(cell) for cell in self._cells])

    @value.setter
    def value(self, new: Any) -> None:
        for part, cell in zip(new.parts, self._cells, strict=True):
            builder().store(part, cell)


def while_loop(condition: Callable[[], ir.Value]) -> Iterator[None]:
    """`for _ in while_loop(...)` repeats its body for as long as the condition holds."""
    test, body, end = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition(), body, end)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(end)


def loop(stop: Integer, start: Integer = 0, step: int = 1) -> Iterator[Integer]:
    """`range` at run time. A loop that is known to run once or never is not written as one."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    counter = Variable(start)
    for _ in while_loop(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def external(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call a function of LLVM's or of the C library."""
    module = builder().module
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(module.globals.get(name) or ir.Function(module, kind, name), arguments)
