"""The vector registers of the CPU that we run on."""

import sys
from functools import cache
from typing import NamedTuple

from llvmlite import binding

# The function that lets another thread have the core.
YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
ARM = "aarch64", "arm64"  # A triple of that architecture starts with one of these.


class Machine(NamedTuple):
    name: str  # LLVM's name of the CPU
    features: str
    register_bytes: int
    registers: int
    triple: str  # LLVM's name of the architecture and the system


@cache
def machine() -> Machine:
    """AVX-512 has 32 registers of 64 bytes, AVX 16 of 32, SSE 16 of 16, and ARM's NEON 32 of 16."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    register_bytes = 64 if features.get("avx512vl") else 32 if features.get("avx") else 16
    triple = binding.get_process_triple()
    registers = 32 if triple.startswith(ARM) or register_bytes == 64 else 16
    return Machine(binding.get_host_cpu_name(), features.flatten(), register_bytes, registers, triple)


def machines_of_a_cluster() -> list[Machine]:
    """What an export holds code for: on x86, AVX2 and AVX-512."""
    own = machine()
    if not own.triple.startswith("x86_64"):
        return [own._replace(name="generic", features="")]
    return [Machine("x86-64-v3", "", 32, 16, own.triple), Machine("x86-64-v4", "", 64, 32, own.triple)]
