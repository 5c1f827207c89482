"""Machine code must run wherever the system happens to place it."""

import subprocess
import sys

import pytest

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
