"""Every kernel form compiles for real GPUs. This takes no GPU, only a process without the interpreter."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from symmforce.model.density import Edges

triton = pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

# (architecture, dtype, K, l_max, width of the vectors)
CASES = [
    (90, "float32", 16, 2, 3),
    (80, "float64", 5, 1, 3),
    (90, "float32", 2, 0, 1),
]


def compile_launches(architecture, dtype, k, l_max, width):
    """Call the four launchers under a driver that names a target, and compile what they would launch."""
    from triton.backends.compiler import GPUTarget

    from symmforce.triton_kernels import launchers

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    run, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled.append(run(kernel, *args, warmup=True, **kwargs).asm)

    dtype = getattr(torch, dtype)
    vectors, radial = torch.ones(1, width, dtype=dtype), torch.ones(3, 1, k, dtype=dtype)
    cotangent = torch.ones(1, (l_max + 1) ** 2, k, dtype=dtype)
    edges = Edges(torch.tensor([0, 1]), torch.zeros(1, dtype=torch.int32), radial.new_zeros(1), 4.7, l_max)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", compile_only)
        launchers.density(vectors, radial, edges)
        launchers.density_dual(vectors, radial, (vectors, radial), edges)
        launchers.pullback(vectors, radial, cotangent, edges)
        launchers.pullback_dual(vectors, radial, cotangent, (vectors, radial), edges)
    return [{"ttir": asm["ttir"], "ptx": asm["ptx"], "cubin_bytes": len(asm["cubin"])} for asm in compiled]


def test_all_four_forms_compile_in_full_precision():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for (architecture, dtype, *_), kernels in zip(CASES, json.loads(process.stdout), strict=True):
        assert len({kernel["ptx"] for kernel in kernels}) == 4
        for kernel in kernels:
            assert kernel["cubin_bytes"] > 0
            assert f".target sm_{architecture}" in kernel["ptx"]
            assert ".tf32" not in kernel["ptx"]
            other_type = {"float32": "f64", "float64": "f32"}[dtype]
            assert not re.search(rf"[ x<]{other_type}\b", kernel["ttir"])


if __name__ == "__main__":
    json.dump([compile_launches(*case) for case in CASES], sys.stdout)
