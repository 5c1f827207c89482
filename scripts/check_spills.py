"""Compile the GPU engine's kernels for the presets, and print their registers and spills. It needs no GPU.

    python scripts/check_spills.py                          # every preset, architecture and precision
    python scripts/check_spills.py balanced,1,90,float32    # preset, elements, architecture, dtype

Models have an uncertainty and the lone-atom term, unless the case ends in `,bare`. The exit status is 1 if
any kernel spills.
"""

import io
import os
import re
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)  # read when Triton is imported

import numpy as np
import torch
import triton
from ase import Atoms
from triton.backends.compiler import GPUTarget

from symmforce.backends.gpu.engine import GpuEngine
from symmforce.backends.integrator import Bath, Motion
from symmforce.compute import Compute
from symmforce.model.architecture import PRESETS, choose_architecture
from symmforce.model.uncertainty import Uncertainty
from symmforce.options import ModelOptions
from symmforce.potential import Potential

LOCAL_PRESETS = [preset for preset in PRESETS if preset != "deep"]  # The engine has no messages.
EVERY_CASE = [",".join(case) for case in product(LOCAL_PRESETS, "13", ("80", "90"), ("float32", "float64"))]


def run_engine(preset: str, elements: int, dtype: str, bare: bool) -> None:
    """A force call and a step."""
    sizes = choose_architecture(ModelOptions(preset), elements, 5.0)
    model = Potential(sizes, range(1, elements + 1))
    model.lone_range.fill_(not bare)
    model.uncertainty = None if bare else Uncertainty(elements, sizes.features)
    compute = Compute(torch.device("cpu"), getattr(torch, dtype), "triton", 1, "vesin")
    engine, atoms, zeros = GpuEngine(model, compute), Atoms("H"), np.zeros((1, 3))
    engine.advance(Motion(atoms, zeros, engine(atoms), 0, 1.0, zeros, Bath()), 1)


def compile_case(case: str, logs: dict[str, str]) -> dict[str, str]:
    """Compile all that the engine would launch, under a driver that only names a target.

    Returns each kernel's name by its hash. `logs` gains what `ptxas -v` said of the new ones.
    """
    preset, elements, architecture, dtype, *bare = case.split(",")
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: int(architecture),
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", int(architecture), 32),
        )
    )
    run, names = triton.JITFunction.run, {}

    def compile_only(function, *args, warmup, **kwargs):
        with redirect_stdout(io.StringIO()) as log:
            kernel = run(function, *args, warmup=True, **kwargs)
        logs.setdefault(kernel.hash, log.getvalue())
        names[kernel.hash] = kernel.name

    with patch.object(triton.JITFunction, "run", compile_only):
        run_engine(preset, int(elements), dtype, bare == ["bare"])
    return names


def main(cases: list[str]) -> int:
    logs, total = {}, 0
    triton.knobs.nvidia.dump_ptxas_log = True
    with tempfile.TemporaryDirectory() as empty_cache:  # a cached kernel would leave no log
        triton.knobs.cache.dir = empty_cache
        for case in cases:
            for key, name in compile_case(case, logs).items():
                target, registers = re.search(r"(?s)for '(sm_\d+).*Used (\d+) registers", logs[key]).groups()
                spilled = sum(map(int, re.findall(r"(\d+) bytes spill", logs[key])))
                print(f"{case:30} {name:16} {target} {registers:>3} registers {spilled:4} bytes spilled")
                total += spilled
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or EVERY_CASE))
