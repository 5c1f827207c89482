"""The engine's kernels compile for real GPUs without spills. scripts/check_spills.py covers every preset."""

import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

ENGINE = "search move edges density network forces novelty kick bath drift"
TRAINING = "pack gather loss demand tangents dual_network pullback unpack root penalize products adam descend"
STAGES = "density pullback messages messages_pullback pairs spread interpolate"


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        pytest.param("fast,1,90,float32", f"{ENGINE} {TRAINING}", marks=pytest.mark.long),
        pytest.param("g1,3,gfx942,float32", f"{ENGINE} {TRAINING}", marks=pytest.mark.long),
        ("deep,3,80,float32", STAGES),
    ],
    ids=["sm_90", "gfx942", "sm_80"],
)
def test_every_kernel_compiles_without_spilling_registers(case, kernels):
    process = subprocess.run(
        [sys.executable, ROOT / "scripts/check_spills.py", case], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    rows = [line.split() for line in process.stdout.splitlines()]
    assert {row[1] for row in rows} == {f"{kernel}_kernel" for kernel in kernels.split()}
    assert all(row[2].endswith(case.split(",")[2]) for row in rows)
