"""A SIMD number, which may also be a dual number.

`Lanes` holds any number of reals, which LLVM fits into the registers that the CPU has. It supports + - * /
with other lanes and with plain numbers, and a single lane is broadcast. Dual lanes carry a tangent as well,
and every operation applies the chain rule to it. A kernel written once therefore has a plain and a dual form.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from llvmlite import ir

from symmforce.backends.cpu.compiler.tracing import Index, builder, external, trace
from symmforce.model.envelopes import EXPONENT_FLOOR

FUSE = ("contract",)  # a·b + c may become one instruction; nothing is reordered
INT32 = ir.IntType(32)

Parts = list[ir.Value]  # the value and, if dual, the tangent


def _add(a: Parts, b: Parts) -> Parts:
    return [builder().fadd(x, y, flags=FUSE) for x, y in zip(a, b, strict=False)] + a[len(b) :] + b[len(a) :]


def _subtract(a: Parts, b: Parts) -> Parts:
    return _add(a, [builder().fneg(part, flags=FUSE) for part in b])


def _multiply(a: Parts, b: Parts, addend: Sequence[ir.Value] = ()) -> Parts:
    """a·b + addend, in an order that makes each product one fused instruction."""
    value, *tangent = _add([builder().fmul(part, b[0], flags=FUSE) for part in a], list(addend))
    return [value, *_add([builder().fmul(a[0], part, flags=FUSE) for part in b[1:]], tangent)]


def _divide(a: Parts, b: Parts) -> Parts:
    ratio = builder().fdiv(a[0], b[0])
    slope = _subtract(a[1:], [builder().fmul(ratio, part, flags=FUSE) for part in b[1:]])
    return [ratio] + [builder().fdiv(part, b[0]) for part in slope]


def _operator(rule: Callable[[Parts, Parts], Parts], swap: bool = False) -> Callable[..., "Lanes"]:
    return lambda a, b: Lanes(rule(*(_alike(b, a) if swap else _alike(a, b))))


class Lanes:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    __add__ = __radd__ = _operator(_add)
    __mul__ = __rmul__ = _operator(_multiply)
    __sub__ = _operator(_subtract)
    __rsub__ = _operator(_subtract, swap=True)
    __truediv__ = _operator(_divide)
    __rtruediv__ = _operator(_divide, swap=True)

    def __neg__(self) -> "Lanes":
        return Lanes(_subtract([], self.parts))

    def __lt__(self, other: "Real") -> ir.Value:
        """A single lane as a condition for `when`."""
        a, b = _alike(self, other)
        return builder().fcmp_ordered("<", a[0], b[0])

    @property
    def width(self) -> int:
        return getattr(self.parts[0].type, "count", 1)

    @property
    def highest(self) -> "Lanes":
        """The tangent of dual lanes, or plain lanes as they are: what a kernel's form is run for."""
        return Lanes(self.parts[-1:])

    def with_parts(self, parts: Parts) -> "Lanes":
        return Lanes(parts)


Real = Lanes | float


def vector_type(width: int) -> ir.Type:
    return ir.VectorType(trace().real, width) if width > 1 else trace().real


def zeros(width: int = 1, parts: int = 1) -> Lanes:
    return Lanes([vector_type(width)(None)] * parts)


def widened(x: Real, width: int) -> Parts:
    """The parts of lanes or of a plain number, broadcast to a width."""
    if not isinstance(x, Lanes):
        return [vector_type(width)([float(x)] * width if width > 1 else float(x))]
    if x.width == width:
        return x.parts
    assert x.width == 1, "only a single lane can be broadcast"
    empty = ir.VectorType(trace().real, 1)(None)
    return [_shuffle(builder().insert_element(empty, part, INT32(0)), empty, [0] * width) for part in x.parts]


def _alike(*numbers: Real) -> list[Parts]:
    width = max((x.width for x in numbers if isinstance(x, Lanes)), default=1)
    return [widened(x, width) for x in numbers]


def _shuffle(a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
    """The picked lanes of a and b, which are numbered end to end."""
    if len(picks) == 1:
        return builder().extract_element(a, INT32(picks[0]))
    return builder().shuffle_vector(a, b, ir.VectorType(INT32, len(picks))(list(picks)))


def multiply_add(a: Real, b: Real, addend: Lanes | None) -> Lanes:
    """a·b + addend. For dual lanes it takes an instruction less than the operators do."""
    return Lanes(_multiply(*_alike(a, b) if addend is None else _alike(a, b, addend)))


def dot(pairs: Iterable[tuple[Real, Real]], start: Lanes | None = None) -> Lanes:
    """The sum of the products, of which there must be one at least."""
    for a, b in pairs:
        start = multiply_add(a, b, start)
    assert start is not None
    return start


def add_tangent_of_product(a: Lanes, b: Lanes, addend: Lanes) -> Lanes:
    """(a·b).highest + addend, for a plain addend."""
    for k, part in enumerate(a.parts if len(a.parts) + len(b.parts) > 2 else []):
        if 1 - k < len(b.parts):
            addend = multiply_add(Lanes([part]), Lanes([b.parts[1 - k]]), addend)
    return multiply_add(a, b, addend) if len(a.parts) + len(b.parts) == 2 else addend


def sqrt(x: Lanes) -> Lanes:
    (root,), tangent = plain_function("sqrt", x).parts, x.parts[1:]
    return Lanes([root] + [builder().fdiv(part, builder().fadd(root, root)) for part in tangent])


def plain_function(name: str, x: Lanes) -> Lanes:
    """One of LLVM's, such as log or fabs, without a tangent."""
    suffix = (f"v{x.width}" if x.width > 1 else "") + trace().real.intrinsic_name
    return Lanes([external(f"llvm.{name}.{suffix}", x.parts[0].type, x.parts[0])])


def as_real(number: Index) -> Lanes:
    return Lanes([builder().sitofp(number.value, trace().real)])


def clamp(x: Lanes, low: Real | None = None, high: Real | None = None) -> Lanes:
    """The bounds count as constants."""
    parts = x.parts
    for sign, bound in (("<", low), (">", high)):
        if bound is not None:
            limit = widened(bound, x.width)[0]
            outside = builder().fcmp_ordered(sign, parts[0], limit)
            parts = [
                builder().select(outside, *pair)
                for pair in zip([limit, limit.type(None)], parts, strict=False)
            ]
    return Lanes(parts)


def exp(x: Lanes) -> Lanes:
    """exp(x) = 2ⁿ·exp(x - n·ln 2), with a Taylor series for the second factor. x must be under 80.

    It is 0 below the floor, as in `floored_exp`.
    """
    is_single = isinstance(trace().real, ir.FloatType)
    bits, mantissa, bias, order = (32, 23, 127, 6) if is_single else (64, 52, 1023, 12)
    floor = EXPONENT_FLOOR[torch.float32 if is_single else torch.float64]
    exponent = Lanes(x.parts[:1])
    magic = 1.5 * 2**mantissa + bias  # Adding it rounds to an integer, which is left in the lowest bits.
    rounded = exponent * math.log2(math.e) + magic
    rest = exponent - (rounded - magic) * math.log(2)
    series = rest * (1 / math.factorial(order)) + 1 / math.factorial(order - 1)
    for power in reversed(range(order - 1)):
        series = series * rest + 1 / math.factorial(power)
    integers = ir.VectorType(ir.IntType(bits), x.width) if x.width > 1 else ir.IntType(bits)
    shift = integers([mantissa] * x.width if x.width > 1 else mantissa)
    power_of_two = builder().shl(builder().bitcast(rounded.parts[0], integers), shift)
    (value,) = (series * Lanes([builder().bitcast(power_of_two, vector_type(x.width))])).parts
    is_tiny = builder().fcmp_ordered("<=", x.parts[0], widened(floor, x.width)[0])
    value = builder().select(is_tiny, value.type(None), value)
    return Lanes([value] + [builder().fmul(value, part, flags=FUSE) for part in x.parts[1:]])


def picked(x: Lanes, lanes: Iterable[int]) -> Lanes:
    """The given lanes of x, with 0 for each that it does not have."""
    picks = [lane if 0 <= lane < x.width else x.width for lane in lanes]
    return Lanes([_shuffle(part, part.type(None), picks) for part in x.parts])


def shifted(x: Lanes, by: int) -> Lanes:
    """Lane c of the result is lane c + by of x, or 0 where there is none."""
    return picked(x, range(by, x.width + by)) if by else x


def total(x: Lanes) -> Lanes:
    """The sum over the lanes, as a single lane."""
    while x.width > 1:
        half = 1 << (x.width - 1).bit_length() - 1
        x = picked(x, range(half)) + picked(x, range(half, 2 * half))
    return x


def transposed(rows: list[Lanes]) -> list[Lanes]:
    """The columns of a square whose side is a power of two, by rounds of shuffles in registers."""
    side = len(rows)
    for gap in (1 << power for power in range(side.bit_length() - 1)):
        picks = [c if not c & gap else side + c - gap for c in range(side)]
        rows = [
            Lanes(
                [
                    _shuffle(low, high, [pick + (k & gap) for pick in picks])
                    for low, high in zip(rows[k & ~gap].parts, rows[k | gap].parts, strict=True)
                ]
            )
            for k in range(side)
        ]
    return rows
