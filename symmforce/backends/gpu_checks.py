"""The checks that a GPU's kernels must pass before their first use, and the record of those that have."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from symmforce.compute import Compute
from symmforce.digests import source_digest
from symmforce.files import cache_folder
from symmforce.model.architecture import Architecture

logger = logging.getLogger(__name__)


class Check(NamedTuple):
    """A comparison of the kernels that a `module` launches with the reference, which gives their `error`."""

    name: str
    module: str
    error: Callable[[Compute], float]


def described(error: Exception) -> str:
    """In one line. A compiler's message has its cause at the end."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def failure_of(check: Check, compute: Compute, record: Path) -> str | None:
    """A pass is remembered on disk. A failure is not, since the user may mend it."""
    from symmforce.backends.check import TOLERANCES

    if record.exists():
        return None
    logger.warning(
        "Compiling and checking the GPU's %s. It takes about a minute, once for each size of model.",
        check.name,
    )
    try:
        error = check.error(compute)
    except Exception as failure:  # Triton, its C compiler and the driver each fail in ways of their own.
        return described(failure)
    if not error <= TOLERANCES[compute.dtype]:
        return f"its {check.name} differs from the reference by {error:.2g}"
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return None


def engine_check(sizes: Architecture, numbers: Sequence[int]) -> Check:
    return Check("engine", "symmforce.backends.gpu.backend", lambda on: _engine_error(on, sizes, numbers))


def _engine_error(compute: Compute, sizes: Architecture, numbers: Sequence[int]) -> float:
    from symmforce.backends.check import engine_error
    from symmforce.backends.gpu.backend import GpuBackend

    return engine_error(GpuBackend(), compute, sizes, numbers)


def record_of(check: Check, compute: Compute, sizes: Architecture, elements: int) -> Path:
    """The file that stands for a pass of these kernels on this kind of GPU."""
    try:
        software = torch.__version__, version("triton"), source_digest(import_module(check.module).__name__)
        gpu = repr((torch.cuda.get_device_name(compute.device), software))
    except Exception as failure:  # The check will fail as well, and name the cause.
        gpu = described(failure)
    what = check.name, gpu, compute.dtype, replace(sizes, cutoff=1.0), min(elements, 2)
    return cache_folder() / "gpu-checks" / hashlib.sha256(repr(what).encode()).hexdigest()[:32]
