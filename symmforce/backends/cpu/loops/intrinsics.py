"""What the loops need and numba does not offer: atomics, yielding the core, and calling a kernel."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from symmforce.backends.cpu.compiler.machine import YIELD


def _address(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def atomic_load(typing: Any, counters: types.Array, index: types.Integer) -> tuple:
    """Read counters[index]. All that its writer wrote earlier is then visible too."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(_address(context, builder, signature, values), "acquire", 8)

    return types.int64(counters, types.intp), lower


@intrinsic
def compare_and_swap(typing: Any, counters: types.Array, index: types.Integer, old: Any, new: Any) -> tuple:
    """Set counters[index] to `new` if it is `old`, in one indivisible step, and say whether it was."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        address = _address(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(address, *values[2:], "acq_rel", "acquire"), 1)

    return types.boolean(counters, types.intp, types.int64, types.int64), lower


@intrinsic
def atomic_store(typing: Any, counters: types.Array, index: types.Integer, value: types.Integer) -> tuple:
    """Write counters[index], for another thread to read with `atomic_load`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        builder.store_atomic(values[2], _address(context, builder, signature, values), "release", 8)
        return context.get_dummy_value()

    return types.void(counters, types.intp, types.int64), lower


@intrinsic
def yield_core(typing: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, YIELD), [])

    return types.int32(), lower


@intrinsic
def call_kernel(
    typing: Any, address: Any, table: Any, start: Any, stop: Any, task: Any, thread: Any
) -> tuple:
    """Run a `compiler.kernel.Kernel`."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 5)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 6), lower
