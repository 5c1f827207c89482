"""The three back ends that evaluate a model: plain PyTorch, numba on a CPU, and Triton on a GPU."""

from typing import Any

import numpy as np
import torch

from symmforce.backends.interface import Backend, Engine
from symmforce.backends.reference import PlainEngine, ReferenceBackend
from symmforce.compute import Compute, find_backend
from symmforce.errors import InputError
from symmforce.model.definition import Model
from symmforce.options import FieldOptions, choose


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
    backend = get_backend(compute.backend, compute.device)
    if compute.neighbor_list == "ase":
        return PlainEngine(backend, model, compute)
    return backend.engine(model, compute)
