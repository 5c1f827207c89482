"""The engine's kernels compile for real GPUs without spills. scripts/check_spills.py covers every preset."""

import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

CASES = {"balanced,1,90,float32": "sm_90", "fast,3,80,float64": "sm_80"}
KERNELS = "search", "move", "edges", "density", "network", "forces", "novelty", "kick", "bath", "drift"


def test_every_kernel_compiles_without_spilling_registers():
    command = [sys.executable, ROOT / "scripts/check_spills.py", *CASES]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    rows = [line.split() for line in process.stdout.splitlines()]
    assert {(*row[:3], row[5]) for row in rows} == {
        (case, f"{kernel}_kernel", target, "0") for case, target in CASES.items() for kernel in KERNELS
    }
