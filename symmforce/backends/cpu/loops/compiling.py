"""How numba compiles the loops, and keeps them on disk so that it happens once per machine."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import event

from symmforce.digests import source_digest

logger = logging.getLogger(__name__)

# Kernels allocate nothing, so they need no reference counts on their arrays.
_SETTINGS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def subroutine(function: Callable) -> Callable:
    """A part of a kernel, callable only from compiled code."""
    return numba.njit(no_cpython_wrapper=True, **_SETTINGS)(function)


def kernel(function: Callable) -> Callable:
    """An entry point: it releases the GIL, is cached on disk, and says so when it has to be compiled."""
    # numba notices only changes to a kernel's own file, so the cache's name depends on all that it imports.
    function.__qualname__ += f"_{source_digest(function.__module__)[:12]}"
    dispatcher = numba.njit(nogil=True, **_SETTINGS)(function)
    with suppress(RuntimeError):  # If no folder is writable, every process compiles for itself.
        dispatcher.enable_caching()
    event.register("numba:compile", _Announcer(dispatcher))
    return dispatcher


class _Announcer(event.Listener):
    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self._dispatcher:
            name = self._dispatcher.__name__
            logger.warning("Compiling the CPU loop %s; this happens once per machine.", name)

    def on_end(self, ended: Any) -> None:
        """There is nothing to say of the end."""
