"""Choosing the device, the precision and the back end."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch

from symmforce.errors import InputError
from symmforce.options.compute import ComputeOptions
from symmforce.options.declaring import choose

BACKENDS = "reference", "numba", "triton"


@dataclass(frozen=True)
class Compute:
    """`ComputeOptions` with every choice made, and known to work on this machine."""

    device: torch.device
    dtype: torch.dtype
    backend: str
    threads: int
    neighbor_list: str
    is_auto: bool = False  # The user has not named this GPU, so `choose_hardware` may take the CPU instead.

    @classmethod
    def choose(cls, **values: Any) -> "Compute":
        """From the options by name, among which torch's own devices and dtypes may stand for theirs."""
        for name in ("device", "dtype"):
            if isinstance(values.get(name), torch.device | torch.dtype):
                values[name] = str(values[name]).removeprefix("torch.")
        options = choose(ComputeOptions, values)
        device = _find_device(options)
        threads = options.threads or torch.get_num_threads()
        backend = find_backend(options.backend, device)
        is_auto = device.type == "cuda" and options.device == options.backend == "auto"
        return cls(device, getattr(torch, options.dtype), backend, threads, options.neighbor_list, is_auto)

    def options(self) -> dict[str, Any]:
        """The arguments from which `choose` gives the same again."""
        named = {} if self.is_auto else {"device": self.device, "backend": self.backend}
        return named | {"dtype": self.dtype, "threads": self.threads, "neighbor_list": self.neighbor_list}

    def precise(self, given_dtype: Any = None) -> "Compute":
        """Return a copy in float64, which derivatives of forces need, unless the user has given a dtype."""
        return self if given_dtype else replace(self, dtype=torch.float64)

    def on_cpu(self) -> "Compute":
        return replace(self, device=torch.device("cpu"), backend="numba", is_auto=False)

    @property
    def threads_for_runs(self) -> int:
        """The threads on which several runs go side by side. On a GPU they take turns."""
        return self.threads if self.device.type == "cpu" else 1

    @property
    def numpy_dtype(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def torch_threads(self) -> int:
        """Beside the CPU's kernels torch gets one, since its idle threads spin on the cores they need."""
        return 1 if self.backend == "numba" else self.threads


def _find_device(options: ComputeOptions) -> torch.device:
    if options.device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and options.backend != "numba" else "cpu")
    kind, colon, number = options.device.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not (number.isascii() and number.isdigit())):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {options.device!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"device {options.device}: torch finds no such CUDA GPU here; use --device cpu")
    return torch.device(kind, int(number)) if number else torch.device(kind)


def find_backend(name: str, device: torch.device) -> str:
    """The back end that `name` means on a device; "auto" means the device's fused kernels."""
    if name == "auto":
        if device.type == "cuda" and find_spec("triton"):
            return "triton"
        return "numba" if device.type == "cpu" else "reference"
    if name not in BACKENDS:
        raise InputError(f"backend must be one of auto, {', '.join(BACKENDS)}, not {name!r}")
    if name == "numba" and device.type != "cpu":
        raise InputError(f"backend numba runs on the CPU, not on {device}")
    if name == "triton" and not find_spec("triton"):
        raise InputError("backend triton needs the triton package, which exists for Linux only")
    if name == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("backend triton needs a CUDA GPU, or TRITON_INTERPRET=1 for its slow interpreter")
    return name
