"""From a Python function to machine code, which is kept on disk, and the calls into that code."""

import ctypes
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import llvmlite
import numpy as np
from llvmlite import binding, ir

from symmforce.backends.cpu.compiler.grids import Grid, Shape
from symmforce.backends.cpu.compiler.lanes import Lanes
from symmforce.backends.cpu.compiler.machine import ARM, Machine, machine
from symmforce.backends.cpu.compiler.tracing import INT64, Index, Trace, builder, writing
from symmforce.digests import source_digest
from symmforce.errors import InputError
from symmforce.files import cache_folder, replacing

logger = logging.getLogger(__name__)

# Every kernel is void kernel(table, start, stop, task, thread). The table holds its other arguments.
ENTRY_POINT = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)

_locks: defaultdict[tuple, Lock] = defaultdict(Lock)
_kernels: dict[tuple, "Kernel"] = {}


class Array(NamedTuple):
    """An argument that is a C-contiguous array, or a pair of them if it has two `parts`."""

    shape: Shape  # A first axis of length 0 may have any length.
    parts: int = 1
    integer: type | None = None  # NumPy's type, if it does not hold reals
    real: str | None = None  # the name of its reals' type, if that may be narrower than the kernel's


class Work(NamedTuple):
    """What one call of a kernel is to do."""

    start: Index
    stop: Index
    task: Index  # the number of this call among those of one job
    thread: Index  # No two calls with the same number run at once.


Declarations = Mapping[str, Array | type[int] | type[float]]


class Form(Protocol):
    """What a kernel is compiled for. It is hashable, and its `repr` says all about it."""

    def arguments(self) -> Declarations: ...


def compiled(function: Callable, form: Form, dtype: Any) -> "Kernel":
    """`function(form, arguments, work)` as machine code. It is made once, even if several threads ask."""
    key = function, form, np.dtype(dtype)
    if key not in _kernels:
        with _locks[key]:
            if key not in _kernels:
                _kernels[key] = Kernel(*key)
    return _kernels[key]


class Kernel:
    def __init__(self, function: Callable, form: Form, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.declared = form.arguments()
        self.entries = {name: places.start for name, places in table_entries(self.declared).items()}
        self.table_size = sum(map(len, table_entries(self.declared).values()))
        self._engine = _load(object_code(function, form, dtype, machine()), machine())  # It owns the code.
        self.address = self._engine.get_function_address("kernel")
        self.run = ENTRY_POINT(self.address)


def table_entries(declared: Declarations) -> dict[str, range]:
    """The places that each argument has in a kernel's table."""
    widths = [kind.parts if isinstance(kind, Array) else 1 for kind in declared.values()]
    return dict(zip(declared, starmap(range, pairwise(accumulate(widths, initial=0))), strict=True))


def object_code(function: Callable, form: Form, dtype: np.dtype, cpu: Machine, name: str = "kernel") -> bytes:
    """An object file in which the kernel has this name."""
    code_digest = source_digest(function.__module__, type(form).__module__, __name__), llvmlite.__version__
    digest = hashlib.sha256(repr((form, dtype.name, cpu, name, code_digest)).encode()).hexdigest()[:32]
    file = cache_folder() / f"{function.__name__}-{digest}.kernel"
    return _read(file) or _write(file, _compile(_trace(function, form, dtype, cpu, name), cpu))


def object_with_data(name: str, data: bytes, cpu: Machine) -> bytes:
    """An object file with one constant array, which starts on a cache line."""
    module, kind = ir.Module(), ir.ArrayType(ir.IntType(8), len(data))
    array = ir.GlobalVariable(module, kind, name)
    array.initializer, array.global_constant, array.align = kind(bytearray(data)), True, 64
    return _compile(module, cpu)


def _trace(function: Callable, form: Form, dtype: np.dtype, cpu: Machine, name: str) -> ir.Module:
    logger.debug("Compiling the CPU kernel %s for %s.", function.__name__, form)
    module, declared = ir.Module(), form.arguments()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64] * 5), name)
    real = ir.FloatType() if dtype == np.float32 else ir.DoubleType()
    with writing(entry, Trace(ir.IRBuilder(), real, cpu.register_bytes // dtype.itemsize, cpu.registers)):
        table = Grid.contiguous([builder().inttoptr(entry.args[0], INT64.as_pointer())], (0,))
        arguments = {
            key: _argument(table[places.start :], declared[key], real)
            for key, places in table_entries(declared).items()
        }
        function(form, SimpleNamespace(**arguments), Work(*map(Index, entry.args[1:])))
    return module


class Call:
    """A kernel with its arguments, which stay set from one run to the next."""

    def __init__(self, kernel: Kernel, **arguments: Any) -> None:
        self.kernel = kernel
        self.table = np.zeros(kernel.table_size, np.int64)
        self.table_address, self._reals = self.table.ctypes.data, self.table.view(float)
        self.arguments: dict[str, Any] = {}  # This keeps the arrays alive.
        self.set(**arguments)

    def set(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            kind, entry = self.kernel.declared[name], self.kernel.entries[name]
            if not isinstance(kind, Array):
                (self.table if kind is int else self._reals)[entry] = value
                continue
            for part, array in enumerate(value if kind.parts > 1 else [value]):
                if (
                    array.dtype != (kind.integer or kind.real or self.kernel.dtype)
                    or not array.flags.c_contiguous
                ):
                    raise TypeError(f"the kernel's {name} has the wrong dtype, or is not contiguous")
                self.table[entry + part] = array.ctypes.data
        self.arguments.update(arguments)

    def __call__(self, start: int, stop: int) -> None:
        """Run it on this thread alone. The GIL is released."""
        self.kernel.run(self.table_address, start, stop, 0, 0)


def aligned_zeros(shape: Shape, dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape))
    memory = np.zeros(size + 16, dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + size].reshape(shape)


def _argument(entries: Grid, kind: Array | type[int] | type[float], real: ir.Type) -> Grid | Index | Lanes:
    """A lone `float` is for a kernel in float64."""
    if not isinstance(kind, Array):
        return entries[0] if kind is int else Lanes([builder().bitcast(entries[0].value, real)])
    item = ir.IntType(8 * np.dtype(kind.integer).itemsize) if kind.integer else real
    item = ir.FloatType() if kind.real == "float32" else item
    pointers = [builder().inttoptr(entries[part].value, item.as_pointer()) for part in range(kind.parts)]
    return Grid.contiguous(pointers, kind.shape)


def _target(cpu: Machine) -> Any:
    # LLVM's loader aborts on the vector constants of Windows's own format, COFF.
    target = binding.Target.from_triple(cpu.triple + "-elf" * ("windows" in cpu.triple))
    # On Apple silicon the loader makes no stubs, and a plain call reaches only 128 MB. The C library is
    # farther.
    model = "large" if cpu.triple.startswith(ARM) and "apple" in cpu.triple else "small"
    return target.create_target_machine(cpu.name, cpu.features, opt=2, reloc="pic", codemodel=model, jit=True)


def _compile(module: ir.Module, cpu: Machine) -> bytes:
    target = _target(cpu)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    # The loader puts the addresses of the C library's functions among the writable data, but reserves no
    # room for them. This one number makes it reserve a page.
    writable = ir.GlobalVariable(module, INT64, "writable")
    writable.initializer, writable.linkage = INT64(1), "weak"  # An export links several such modules.
    parsed = binding.parse_assembly(str(module), binding.create_context())
    # The kernels choose their own vectors and unrolling.
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return target.emit_object(parsed)


def _load(code: bytes, cpu: Machine) -> Any:
    # The code reaches its constants by 32-bit offsets, which saves a twentieth of its time. Only llvmlite's
    # memory manager keeps the two together. LLVM's own may map them gigabytes apart.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target(cpu), use_lmm=True)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _read(file: Path) -> bytes | None:
    """The code in a file of the cache, unless that is missing or damaged. Its digest stands before it."""
    with suppress(OSError):
        content = file.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None


def _write(file: Path, code: bytes) -> bytes:
    with suppress(OSError, InputError):  # If the folder is not writable, every process compiles for itself.
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)
    return code
