"""The three back ends that evaluate a model: plain PyTorch, numba on a CPU, and Triton on a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase import Atoms

from symmforce.backends.choice import Work, settle
from symmforce.backends.integrator import Motion
from symmforce.backends.interface import Backend, Engine
from symmforce.backends.reference import PlainEngine, ReferenceBackend
from symmforce.compute import Compute, find_backend
from symmforce.errors import InputError
from symmforce.model.definition import Model
from symmforce.model.outputs import Outputs
from symmforce.options.declaring import choose
from symmforce.options.dynamics import FieldOptions


def get_backend(name: str, device: torch.device) -> Backend:
    """The back end that `name` means on a device. numba and Triton are imported only when they are needed."""
    name = find_backend(name, device)
    if name == "numba":
        from symmforce.backends.cpu.backend import CpuBackend

        return CpuBackend()
    if name == "triton":
        from symmforce.backends.gpu.backend import GpuBackend

        return GpuBackend()
    return ReferenceBackend()


def electric_field_for(model: Model, given: Any) -> np.ndarray | None:
    """A user's field in V/Å, checked, as `Engine.electric_field` takes it."""
    field = choose(FieldOptions, {"electric_field": given}).electric_field
    if field is None or not any(field):
        return None
    if not model.charges:
        raise InputError("an electric field needs a model with charges; train one with --charges")
    return np.array(field)


def make_engine(model: Model, compute: Compute) -> Engine:
    """The back end's own engine, unless ASE's neighbour list is asked for."""
    if compute.is_auto and not model.charges:
        return AutoEngine(model, compute)
    compute = settle(compute, model.sizes, model.numbers, Work())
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
            compute = settle(self._compute, self._model.sizes, self._model.numbers, Work(atoms))
            if compute not in self._engines:
                self._engines[compute] = make_engine(self._model, compute)
            self._by_size[atoms] = self._engines[compute]
        return self._by_size[atoms]
