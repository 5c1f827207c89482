"""Whether work goes to the GPU: it must be large enough, and the GPU's kernels must have passed a check."""

import hashlib
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from symmforce.compute import Compute
from symmforce.errors import InputError
from symmforce.files import cache_folder
from symmforce.model.architecture import Architecture

logger = logging.getLogger(__name__)

# A CPU thread takes about 5 µs for an atom. So many atoms keep it busy for several times as long as the GPU's
# launches and copies take.
SECONDS_PER_ATOM, LEAST_ATOMS_PER_THREAD = 5e-6, 500
# The whole work must take the CPU so many seconds to repay the GPU's start, or its first compilation.
START_SECONDS, COMPILE_SECONDS = 10.0, 120.0


class Work(NamedTuple):
    atoms: float = 0  # in one force call
    calls: float = math.inf  # if that is known

    def cpu_seconds(self, threads: int) -> float:
        return self.atoms and SECONDS_PER_ATOM * self.atoms * self.calls / threads


class Check(NamedTuple):
    """Of some kernels. `error` compares them with the reference."""

    name: str
    error: Callable[[Compute], float]


_failures: dict[Path, str] = {}  # those of this process, of which it has warned


def settle(
    compute: Compute, sizes: Architecture, numbers: Sequence[int], work: Work, *more: Check
) -> Compute:
    """The hardware for a model and its work. If the user has named the GPU, a failed check raises instead."""
    if compute.device.type != "cuda" or (compute.backend != "triton" and not compute.is_auto):
        return compute
    if compute.is_auto and not is_large(compute, sizes, work, START_SECONDS):
        return compute.on_cpu()
    for check in (Check("engine", lambda chosen: _engine_error(chosen, sizes, numbers)), *more):
        record = _record_of(check, compute, sizes, len(numbers))
        if compute.is_auto and (
            record in _failures or not (record.exists() or is_large(compute, sizes, work, COMPILE_SECONDS))
        ):
            return compute.on_cpu()
        if cause := _failure_of(check, compute, record):
            if not compute.is_auto:
                raise InputError(
                    f"the GPU's kernels cannot be used: {cause}; use --device cpu or --backend reference"
                )
            _failures[record] = cause
            message = f"the GPU's kernels fail, so the CPU goes on: {cause}; see `symmforce selftest`"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return compute.on_cpu()
    return replace(compute, is_auto=False)


def is_large(compute: Compute, sizes: Architecture, work: Work, least_seconds: float) -> bool:
    """Messages and charges are fused only in part on a GPU, so their work never counts as large."""
    if compute.backend != "triton" or sizes.messages or sizes.charges:
        return False
    return (
        work.atoms >= LEAST_ATOMS_PER_THREAD * compute.threads
        and work.cpu_seconds(compute.threads) >= least_seconds
    )


def described(error: Exception) -> str:
    """In one line. A compiler's message has its cause at the end."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def _failure_of(check: Check, compute: Compute, record: Path) -> str | None:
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


def _engine_error(compute: Compute, sizes: Architecture, numbers: Sequence[int]) -> float:
    from symmforce.backends.check import engine_error
    from symmforce.backends.gpu.backend import GpuBackend

    return engine_error(GpuBackend(), compute, sizes, numbers)


def _record_of(check: Check, compute: Compute, sizes: Architecture, elements: int) -> Path:
    """The file that stands for a pass of these kernels on this kind of GPU."""
    try:
        gpu = torch.cuda.get_device_name(compute.device)
    except Exception as failure:  # The check will fail as well, and name the cause.
        gpu = described(failure)
    what = check.name, gpu, compute.dtype, replace(sizes, cutoff=1.0), min(elements, 2), _software()
    return cache_folder() / "gpu-checks" / hashlib.sha256(repr(what).encode()).hexdigest()[:32]


@cache
def _software() -> tuple[str, ...]:
    package = Path(__file__).parents[1]
    sources = sorted(
        [*(package / "triton_kernels").glob("*.py"), *(package / "backends" / "gpu").glob("*.py")]
    )
    return (
        torch.__version__,
        version("triton"),
        hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(),
    )
