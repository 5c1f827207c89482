"""What kernels need of the machine and numba does not offer: atomics, yielding the core, and a clock."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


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


def _c_function(name: str, result: types.Integer) -> Any:
    @intrinsic
    def call(typing: Any) -> tuple:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            kind = ir.FunctionType(context.get_value_type(result), [])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])

        return result(), lower

    return call


yield_core = _c_function("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32)
ticks = _c_function("llvm.readcyclecounter", types.int64)
