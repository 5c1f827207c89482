"""Launching the same kernels on the same memory many times, at the cost of one launch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

import torch

_capturing = Lock()  # PyTorch allows one capture at a time in a process.


class Replay:
    """Its first call runs `work`, which compiles it. The second captures a CUDA graph to replay.

    `work` must neither wait for the device nor read it, and all that varies must lie in its memory.
    """

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self._work, self._device = work, device
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._device.type != "cuda":  # Triton's interpreter has no graphs.
            self._work()
            return
        with torch.cuda.device(self._device):
            if not self._has_run:
                self._work()
                self._has_run = True
                return
            self._graph = self._graph or self._capture()
            self._graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        """By hand, since `torch.cuda.graph` would also wait for the device and empty its memory pool."""
        graph = torch.cuda.CUDAGraph()
        # The default stream cannot be captured.
        with _capturing, _without_collector(), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._work()
            finally:
                graph.capture_end()
        return graph


@contextmanager
def _without_collector() -> Iterator[None]:
    """Python's collector may free a tensor or an older graph at any time, which a capture does not allow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
