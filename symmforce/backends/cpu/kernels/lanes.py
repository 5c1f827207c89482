"""A SIMD number for numba, which may also be a dual number.

`Lanes` holds 1, 8 or 32 floats in vector registers. It supports + - * / with other lanes and with plain
numbers, which take its precision; a single lane is broadcast. Dual lanes carry a tangent as well, and every
operation applies the chain rule to it. A kernel written once therefore has a plain and a dual form.

numba's own vectoriser gives up on `exp` and on short loops, so this module emits the LLVM vectors itself.
They compile for any CPU, whatever its register width.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from symmforce.model.envelopes import EXPONENT_FLOOR

WIDTH = 8  # every row that kernels read is padded to a multiple of this
WIDE = 32
FUSE = ("contract",)  # a·b + c may become one instruction; nothing is reordered

Parts = list[ir.Value]  # the value and, if dual, the tangent


class Lanes(types.Type):
    def __init__(self, dtype: types.Float, width: int, parts: int) -> None:
        self.dtype, self.width, self.parts = dtype, width, parts
        super().__init__(f"Lanes({dtype}, {width}, {parts})")

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.width)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.ArrayType(lanes.vector, lanes.parts))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, width: int) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(single, single, ir.VectorType(cgutils.int32_t, width)(None))


def unpack(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, like: Lanes) -> Parts:
    """The parts of lanes or of a plain number, as vectors of the width and precision of `like`."""
    if not isinstance(kind, Lanes):
        return [broadcast(builder, context.cast(builder, value, kind, like.dtype), like.width)]
    parts = cgutils.unpack_tuple(builder, value, kind.parts)
    if kind.width == like.width:
        return parts
    return [broadcast(builder, builder.extract_element(p, cgutils.int32_t(0)), like.width) for p in parts]


def _common(*kinds: types.Type) -> Lanes | None:
    lanes = [kind for kind in kinds if isinstance(kind, Lanes)]
    if not lanes or not all(isinstance(kind, Lanes | types.Number) for kind in kinds):
        return None
    return Lanes(lanes[0].dtype, max(kind.width for kind in lanes), max(kind.parts for kind in lanes))


def _lowering(rule: Callable[..., Parts]) -> Callable:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        like = _common(*signature.args)
        assert like is not None
        operands = [
            unpack(context, builder, *pair, like) for pair in zip(values, signature.args, strict=True)
        ]
        return cgutils.pack_array(builder, rule(builder, *operands))

    return lower


def _add(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    return [builder.fadd(x, y, flags=FUSE) for x, y in zip(a, b, strict=False)] + a[len(b) :] + b[len(a) :]


def _subtract(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    return _add(builder, a, [builder.fneg(part, flags=FUSE) for part in b])


def _multiply(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    left = [builder.fmul(part, b[0], flags=FUSE) for part in a]
    return left[:1] + _add(builder, left[1:], [builder.fmul(a[0], part, flags=FUSE) for part in b[1:]])


def _divide(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    ratio = builder.fdiv(a[0], b[0])
    slope = _subtract(builder, a[1:], [builder.fmul(ratio, part) for part in b[1:]])
    return [ratio] + [builder.fdiv(part, b[0]) for part in slope]


def _sqrt(builder: ir.IRBuilder, a: Parts) -> Parts:
    vector = a[0].type
    name = f"llvm.sqrt.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector]), name)
    root = builder.call(function, a[:1])
    return [root] + [builder.fdiv(part, builder.fadd(root, root)) for part in a[1:]]


def _clamp(builder: ir.IRBuilder, a: Parts, low: Parts, high: Parts) -> Parts:
    for comparison, (bound,) in (("<", low), (">", high)):
        outside = builder.fcmp_ordered(comparison, a[0], bound)
        a = [builder.select(outside, x, y) for x, y in zip([bound, bound.type(None)], a, strict=False)]
    return a


def _exp(builder: ir.IRBuilder, a: Parts) -> Parts:
    """exp(x) = 2ⁿ·exp(x - n·ln 2), with a Taylor series for the second factor; 0 below the floor."""
    vector = a[0].type
    single = isinstance(vector.element, ir.FloatType)
    bits, mantissa, bias, order = (32, 23, 127, 6) if single else (64, 52, 1023, 12)
    floor = EXPONENT_FLOOR[torch.float32 if single else torch.float64]
    integers = ir.VectorType(ir.IntType(bits), vector.count)

    def constant(number: float) -> ir.Value:
        return vector([number] * vector.count)

    def fma(x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        return builder.fadd(builder.fmul(x, y, flags=FUSE), z, flags=FUSE)

    ceiling = constant(bias * math.log(2))
    x = builder.select(builder.fcmp_ordered(">", a[0], ceiling), ceiling, a[0])
    magic = constant(1.5 * 2**mantissa + bias)  # adding it rounds to an integer, left in the lowest bits
    shifted = fma(x, constant(math.log2(math.e)), magic)
    rest = fma(builder.fsub(shifted, magic), constant(-math.log(2)), x)
    series = constant(1 / math.factorial(order))
    for power in reversed(range(order)):
        series = fma(series, rest, constant(1 / math.factorial(power)))
    scale = builder.shl(builder.bitcast(shifted, integers), integers([mantissa] * vector.count))
    value = builder.fmul(series, builder.bitcast(scale, vector))
    value = builder.select(builder.fcmp_ordered("<=", x, constant(floor)), vector(None), value)
    return [value] + [builder.fmul(value, part, flags=FUSE) for part in a[1:]]


def _total(builder: ir.IRBuilder, a: Parts) -> Parts:
    while (half := a[0].type.count // 2) > 0:
        halves = [ir.VectorType(cgutils.int32_t, half)(list(range(k, k + half))) for k in (0, half)]
        a = _add(builder, *([builder.shuffle_vector(part, part, mask) for part in a] for mask in halves))
    return a


for _rule, _operators in (
    (_add, (operator.add, operator.iadd)),
    (_subtract, (operator.sub, operator.isub)),
    (_multiply, (operator.mul, operator.imul)),
    (_divide, (operator.truediv,)),
):
    for _operator in _operators:
        type_callable(_operator)(lambda context: lambda a, b: _common(a, b))
        for _kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(_operator, *_kinds)(_lowering(_rule))


@intrinsic
def exp(typing: Any, x: Lanes) -> tuple:
    return x(x), _lowering(_exp)


@intrinsic
def sqrt(typing: Any, x: Lanes) -> tuple:
    return x(x), _lowering(_sqrt)


@intrinsic
def clamp(typing: Any, x: Lanes, low: types.Number, high: types.Number) -> tuple:
    return x(x, low, high), _lowering(_clamp)


@intrinsic
def zero_like(typing: Any, x: Lanes) -> tuple:
    return x(x), _lowering(lambda builder, parts: [part.type(None) for part in parts])


@intrinsic
def total(typing: Any, x: Lanes) -> tuple:
    """The sum over the lanes, as a single lane."""
    return Lanes(x.dtype, 1, x.parts)(x), _lowering(_total)


@intrinsic
def highest(typing: Any, x: Lanes) -> tuple:
    """The tangent of dual lanes, or plain lanes as they are: what a kernel's form is run for."""
    return Lanes(x.dtype, x.width, 1)(x), _lowering(lambda builder, parts: parts[-1:])


@intrinsic
def scalar(typing: Any, x: Lanes) -> tuple:
    """The value in the first lane, as an ordinary float."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.extract_element(builder.extract_value(values[0], 0), cgutils.int32_t(0))

    return x.dtype(x), lower
