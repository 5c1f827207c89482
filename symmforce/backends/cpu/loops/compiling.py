"""How numba compiles the loops, and keeps them on disk so that it happens once per machine."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

logger = logging.getLogger(__name__)

# Kernels allocate nothing, so they need no reference counts on their arrays.
_SETTINGS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# numba notices only changes to a kernel's own file, so the cache's name depends on all that it inlines.
_PACKAGE = Path(__file__).parents[3]
_ELSEWHERE = (
    "backends/integrator.py",
    "backends/totals.py",
    "backends/verlet.py",
    "backends/cpu/kernels/mlp.py",
    "model/uncertainty.py",
)
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), *(_PACKAGE / name for name in _ELSEWHERE)]
_FINGERPRINT = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()[:12]


def subroutine(function: Callable) -> Callable:
    """A part of a kernel, callable only from compiled code."""
    return numba.njit(no_cpython_wrapper=True, **_SETTINGS)(function)


def kernel(function: Callable) -> Callable:
    """An entry point: it releases the GIL, is cached on disk, and says so when it has to be compiled."""
    function.__qualname__ += f"_{_FINGERPRINT}"
    dispatcher = numba.njit(nogil=True, **_SETTINGS)(function)
    with suppress(RuntimeError):  # If no folder is writable, every process compiles for itself.
        dispatcher.enable_caching()
        _skip_compiler_start(dispatcher._cache)
    compile_now = dispatcher._compiler.compile

    def announce_and_compile(*arguments: Any) -> Any:
        logger.warning("Compiling the CPU loop %s; this happens once per machine.", function.__name__)
        return compile_now(*arguments)

    dispatcher._compiler.compile = announce_and_compile
    return dispatcher


def _skip_compiler_start(cache: Any) -> None:
    """numba would start its whole compiler before it loads from its cache, which takes half a second."""

    def load(signature: Any, context: Any) -> Any:
        with suppress(OSError):
            return cache._load_overload(signature, context)

    if hasattr(cache, "_load_overload"):
        cache.load_overload = load
