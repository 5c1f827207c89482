"""How numba compiles a loop."""

from collections.abc import Callable
from contextlib import suppress

import numba


def kernel(function: Callable) -> Callable:
    """It releases the GIL, and is cached on disk. numba sees only changes to the loop's own file."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # If no folder is writable, every process compiles for itself.
        dispatcher.enable_caching()
    return dispatcher
