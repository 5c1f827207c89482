"""The one choice of what runs: the hardware for a model and its work, the back end, and the engine."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ase import Atoms

from symmforce.backends.gpu_checks import Check, engine_check, failure_of, record_of
from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Backend, Engine
from symmforce.backends.reference import PlainEngine, ReferenceBackend
from symmforce.compute import Compute, find_backend
from symmforce.errors import InputError
from symmforce.model.architecture import Architecture
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs

# A CPU thread takes about 5 µs for an atom. LEAST_ATOMS_PER_THREAD keep it busy for several times as long
# as the GPU's launches and copies take.
SECONDS_PER_ATOM, LEAST_ATOMS_PER_THREAD = 5e-6, 500
# The CPU's seconds for the whole work that repay the GPU's start, and its first compilation.
START_SECONDS, COMPILE_SECONDS = 10.0, 120.0


class Work(NamedTuple):
    atoms: float = 0  # in one force call
    calls: float = math.inf  # if that is known

    def cpu_seconds(self, threads: int) -> float:
        return self.atoms and SECONDS_PER_ATOM * self.atoms * self.calls / threads


_failures: dict[Path, str] = {}  # the failed checks of this process, of which it has warned


def choose_hardware(
    compute: Compute, sizes: Architecture, numbers: Sequence[int], work: Work, *more: Check
) -> Compute:
    """The hardware for a model and its work. If the user has named the GPU, a failed check raises instead."""
    if compute.device.type != "cuda" or (compute.backend != "triton" and not compute.is_auto):
        return compute
    if compute.is_auto and not is_large(compute, sizes, work, START_SECONDS):
        return compute.on_cpu()
    for check in (engine_check(sizes, numbers), *more):
        record = record_of(check, compute, sizes, len(numbers))
        if compute.is_auto and (
            record in _failures or not (record.exists() or is_large(compute, sizes, work, COMPILE_SECONDS))
        ):
            return compute.on_cpu()
        if cause := failure_of(check, compute, record):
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


def get_backend(name: str, device: torch.device) -> Backend:
    """The back end that `name` means on a device. Each is imported only when it is needed."""
    name = find_backend(name, device)
    if name == "numba":
        from symmforce.backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "triton":
        from symmforce.backends.gpu.backend import GpuBackend

        return GpuBackend()
    return ReferenceBackend()


def make_engine(model: Model, compute: Compute) -> Engine:
    """The back end's own engine, unless ASE's neighbour list is asked for."""
    if compute.is_auto and not model.charges:
        return AutoEngine(model, compute)
    compute = choose_hardware(compute, model.sizes, model.numbers, Work())
    backend = get_backend(compute.backend, compute.device)
    if compute.neighbor_list == "ase":
        return PlainEngine(backend, model, compute)
    return backend.engine(model, compute)


class AutoEngine(Engine):
    """It chooses the hardware for each size of structure that it is given."""

    def __init__(self, model: Model, compute: Compute) -> None:
        self._model, self._compute = model.frozen(replace(compute.on_cpu(), dtype=torch.float64)), compute
        self._engines: dict[Compute, Engine] = {}
        self._by_size: dict[int, Engine] = {}

    def __call__(
        self, atoms: Atoms, location: str = "the structure", stresses: bool = False, born: bool = False
    ) -> Outputs[np.ndarray]:
        return self._engine_for(len(atoms))(atoms, location, stresses, born)

    def advance(self, motion: Motion, steps: int) -> None:
        self._engine_for(len(motion.atoms)).advance(motion, steps)

    def _engine_for(self, atoms: int) -> Engine:
        if atoms not in self._by_size:
            compute = choose_hardware(self._compute, self._model.sizes, self._model.numbers, Work(atoms))
            if compute not in self._engines:
                self._engines[compute] = make_engine(self._model, compute)
            self._by_size[atoms] = self._engines[compute]
        return self._by_size[atoms]
