"""Machine code must run wherever the system happens to place it."""

import subprocess
import sys

import pytest
from helpers import ROOT

SCATTERED_MEMORY = """
import ctypes, mmap
import numpy as np
from symmforce.backends.cpu.compiler.kernel import Array, Call, Kernel
from symmforce.backends.cpu.compiler.lanes import exp

__file__ = np.__file__  # A kernel is cached under a digest of its module.

class Form:
    def __repr__(self):
        return "one number"

    def arguments(self):
        return {"x": Array((1,))}

def exponential(form, given, work):
    given.x[0] = exp(given.x[0])

def load():
    return Kernel(exponential, Form(), np.dtype(float))

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_ssize_t

def reserve(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    return libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_size_t(0))

kernels = [load()]
gap = 3 << 30
start = reserve(8 * gap)
for size in (1 << 24, 1 << 18, mmap.PAGESIZE):  # This fills the holes that would be used first.
    while reserve(size) > start > 0:
        pass
for hole in range(1, 8 if start > 0 else 0):
    libc.munmap(ctypes.c_void_p(start + hole * gap), ctypes.c_size_t(mmap.PAGESIZE))
kernels += [load() for _ in range(4)]
for kernel in kernels:
    x = np.ones(1)
    Call(kernel, x=x)(0, 1)
    assert abs(x[0] - np.e) < 1e-12
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lays out the address space with Linux's calls")
def test_a_kernel_finds_its_constants_when_the_free_pages_lie_gigabytes_apart():
    subprocess.run([sys.executable, "-c", SCATTERED_MEMORY], check=True, timeout=300)


OTHER_SYSTEM = """
import sys
import torch
from helpers import CHARGED_SIZES, DEEP_SIZES, alloy, random_model
from llvmlite import binding
import symmforce
from symmforce.backends.cpu import team
from symmforce.backends.cpu.compiler import kernel
from symmforce.backends.cpu.compiler.machine import Machine

frames = [alloy(seed) for seed in range(2)]
for sizes in (DEEP_SIZES, CHARGED_SIZES):
    model = random_model(sizes)
    symmforce.md(model, frames[0], steps=2, timestep=0.01, temperature=10, pressure=0, threads=2)
for atoms, results in zip(frames, model.predict(frames)):
    atoms.info["energy"], atoms.arrays["forces"] = results["energy"], results["forces"]
symmforce.train(frames, epochs=1, preset="fast", charges=True)
kernel.compiled(team.serve, team.TeamForm(), "float32")
distances = torch.ones(2, 3, requires_grad=True)
(slopes,) = torch.autograd.grad(symmforce.G1Layer(4, 5.0, 1.0)(distances).sum(), distances, create_graph=True)
slopes.square().sum().backward()

# Only what that system's C library has can be linked, and all of it lies far from the code.
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
cpu, functions = Machine(*eval(sys.argv[1])), sys.argv[2].split()
for function in functions:
    for prefix in ("", "_"):
        binding.add_symbol(prefix + function, 1 << 16)
kernels = {function: (form, dtype) for function, form, dtype in kernel._kernels}
for function, (form, dtype) in kernels.items():
    assert kernel._load(kernel.object_code(function, form, dtype, cpu), cpu)
    print(function.__name__)
"""
EVERYWHERE = "log logf sin sinf cos cosf exp expf memcpy memset memmove"


@pytest.mark.parametrize(
    ("cpu", "functions"),
    [
        (
            ("apple-m1", "", 16, 32, "arm64-apple-darwin23.0.0"),
            "__sincos_stret __sincosf_stret bzero __chkstk_darwin sched_yield",
        ),
        (("x86-64-v3", "", 32, 16, "x86_64-pc-windows-msvc"), "__chkstk _fltused sched_yield"),
    ],
    ids=["macOS", "Windows"],
)
@pytest.mark.long
def test_every_kernel_loads_on_other_systems_far_from_the_c_library(cpu, functions):
    command = [sys.executable, "-W", "ignore", "-c", OTHER_SYSTEM, repr(cpu), f"{EVERYWHERE} {functions}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT / "tests")
    assert done.returncode == 0, done.stderr
    assert {"sites", "conduct", "do_job", "serve", "search", "soap_step"} <= set(done.stdout.split())
