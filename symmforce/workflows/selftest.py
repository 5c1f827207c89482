"""Checking and timing every back end that the machine has."""

import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import torch

from symmforce import __version__
from symmforce.backends.check import TOLERANCES, engine_error, random_model, tiny_structure
from symmforce.backends.gpu_checks import described
from symmforce.backends.select import COMPILE_SECONDS, LEAST_ATOMS_PER_THREAD, START_SECONDS, get_backend
from symmforce.compute import Compute
from symmforce.model.architecture import Architecture, choose_architecture
from symmforce.options.training import ModelOptions
from symmforce.threads import torch_threads
from symmforce.training.hardware import training_error
from symmforce.training.plan import Plan

NUMBERS, CUTOFF = (8, 14), 5.0
MODELS = {"local": ModelOptions(), "messages and charges": ModelOptions(messages=1, charges=True)}
# Triton's interpreter takes seconds for each atom of a usual model.
INTERPRETED_SIZES: dict[str, Any] = {
    "radial": 2,
    "channels": 2,
    "l_max": 1,
    "shifts": 1,
    "products": 0,
    "hidden": 3,
    "layers": 1,
}
COPIES = 1, 6  # of four atoms along each axis, in the structures that are timed
TIMING_SECONDS = 0.2


@dataclass(frozen=True)
class Finding:
    hardware: str
    subject: str
    error: float | None = None  # relative to the reference in float64
    failure: str | None = None  # It is None if the check has passed.
    microseconds: dict[int, float] | None = None  # of a force call for each atom, by the number of atoms


def describe_machine() -> list[str]:
    def installed(package: str) -> str:
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return [
        f"SymmForce {__version__}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(map(installed, ("torch", "triton", "numba", "numpy", "ase"))),
        f"{torch.get_num_threads()} CPU threads; GPUs: {', '.join(gpus) or 'none'}",
    ]


def findings() -> Iterator[Finding]:
    """They come one at a time, since each may have to compile."""
    for compute in _back_ends():
        is_interpreted = compute.backend == "triton" and compute.device.type == "cpu"
        hardware = "triton's interpreter" if is_interpreted else f"{compute.backend} on {compute.device}"
        for name, options in MODELS.items():
            sizes = choose_architecture(
                replace(options, **INTERPRETED_SIZES) if is_interpreted else options, len(NUMBERS), CUTOFF
            )
            forces = _checked(hardware, f"forces, {name}", compute, partial(_engine_error, compute, sizes))
            if not forces.failure:
                forces = replace(
                    forces, microseconds=_timed(compute, sizes, COPIES[:1] if is_interpreted else COPIES)
                )
            yield forces
            if compute.backend != "reference" and not (sizes.messages and compute.backend == "triton"):
                yield _checked(
                    hardware, f"training, {name}", compute, partial(_training_error, compute, sizes)
                )


def describe_auto(found: list[Finding]) -> str:
    """What `device="auto"` takes on this machine."""
    compute = Compute.choose()
    if not compute.is_auto:
        return "auto takes the CPU, since torch finds no GPU."
    has_failed = any(each.failure for each in found if each.hardware.startswith("triton"))
    if compute.backend != "triton" or has_failed:
        return "auto takes the CPU, since the GPU's kernels are missing or fail."
    atoms = LEAST_ATOMS_PER_THREAD * compute.threads
    return (
        f"auto takes the GPU for a local model from {atoms:,} atoms in a force call, or a third of that "
        f"in a batch, if the CPU would need {START_SECONDS:g} s, or the first time {COMPILE_SECONDS:g} s. "
        "Otherwise it takes the CPU."
    )


def _back_ends() -> list[Compute]:
    chosen = [("cpu", "reference"), ("cpu", "numba")]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        chosen.append((device, "reference"))
    if find_spec("triton") and (device == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"):
        chosen.append((device, "triton"))
    return [Compute.choose(device=device, backend=backend) for device, backend in chosen]


def _checked(hardware: str, subject: str, compute: Compute, measure: Callable[[], float]) -> Finding:
    try:
        with torch_threads(compute.torch_threads):
            error = measure()
    except Exception as failure:  # Whatever it is, the user wants to read it here.
        return Finding(hardware, subject, failure=described(failure))
    return Finding(hardware, subject, error, None if error <= TOLERANCES[compute.dtype] else "MISMATCH")


def _engine_error(compute: Compute, sizes: Architecture) -> float:
    return engine_error(get_backend(compute.backend, compute.device), compute, sizes, NUMBERS)


def _training_error(compute: Compute, sizes: Architecture) -> float:
    plan = Plan.of(device="cpu")
    return training_error(replace(plan, compute=compute), sizes, NUMBERS)


def _timed(compute: Compute, sizes: Architecture, copies: tuple[int, ...]) -> dict[int, float]:
    engine = get_backend(compute.backend, compute.device).engine(random_model(sizes, NUMBERS), compute)
    found = {}
    for atoms in (tiny_structure(NUMBERS, CUTOFF, count) for count in copies):
        engine(atoms)
        began, calls = perf_counter(), 0
        while not calls or perf_counter() < began + TIMING_SECONDS:
            engine(atoms)
            calls += 1
        found[len(atoms)] = 1e6 * (perf_counter() - began) / (calls * len(atoms))
    return found
