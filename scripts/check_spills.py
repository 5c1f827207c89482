"""Compile the GPU's kernels for the presets, and print their registers and spills. It needs no GPU.

    python scripts/check_spills.py                          # every preset, architecture and precision
    python scripts/check_spills.py balanced,1,90,float32    # preset, elements, architecture, dtype

An architecture is 80, 90 or gfx942. A local preset compiles its engine, its batches and its training, and
`deep` the kernels of messages and charges. The exit status is 1 if any kernel spills.
"""

import io
import os
import re
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

os.environ.pop("TRITON_INTERPRET", None)  # read when Triton is imported

import numpy as np
import triton
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from triton.backends.compiler import GPUTarget

from symmforce.backends.integrator import Bath, Motion
from symmforce.backends.select import make_engine
from symmforce.inference.evaluator import Evaluator
from symmforce.model.architecture import PRESETS
from symmforce.model.uncertainty import Uncertainty
from symmforce.options.reading import DataOptions
from symmforce.potential import Potential
from symmforce.training.dataset import load_dataset
from symmforce.training.gpu_trainer import GpuTrainer
from symmforce.training.plan import Plan

EVERY_CASE = [
    ",".join(case) for case in product(PRESETS, "13", ("80", "90", "gfx942"), ("float32", "float64"))
]


def launch_all(preset: str, elements: int, dtype: str) -> None:
    """No kernel runs, so whatever they would write stays as it is."""
    atoms = Atoms(
        range(6, 6 + elements), np.arange(elements)[:, None] * [1.0, 0, 0], cell=[3.5] * 3, pbc=True
    )
    atoms.calc = SinglePointCalculator(atoms, energy=1.0)
    options = {
        "preset": preset,
        "charges": preset == "deep",
        "dtype": dtype,
        "device": "cpu",
        "epochs": 1,
        "cutoff": 5,
    }
    plan = replace(Plan.of(**options, backend="reference"), reading=DataOptions(length_unit="Angstrom"))
    dataset = load_dataset([atoms], [], plan)
    plan = replace(plan, compute=replace(plan.compute, backend="triton"))
    model = Potential(dataset.sizes, dataset.numbers).to(plan.compute.dtype)
    model.lone_range.fill_(preset != "deep")
    model.uncertainty = Uncertainty(elements, model.sizes.features).to(plan.compute.dtype)
    if preset == "deep":
        evaluator = Evaluator(model, plan.compute)
        list(evaluator([evaluator.prepare(atoms, "the structure")]))
        return
    engine = make_engine(model, plan.compute)
    zeros = np.zeros((elements, 3))
    engine.advance(Motion(atoms, zeros, engine(atoms), 0, 1.0, zeros, Bath()), 1)
    trainer = GpuTrainer(model, dataset, plan)
    trainer.compute_gradient(0, 0)
    trainer.update(1, 0.01, 0)


def compile_case(case: str, logs: dict[str, str]) -> dict[str, str]:
    """Compile all that would be launched, under a driver that only names a target.

    Returns each kernel's name by its hash. `logs` gains what `ptxas -v` said of it, or AMD's assembly.
    """
    preset, elements, architecture, dtype = case.split(",")
    target = (
        GPUTarget("cuda", int(architecture), 32)
        if architecture.isdigit()
        else GPUTarget("hip", architecture, 64)
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    run, names = triton.JITFunction.run, {}

    def compile_only(function, *args, warmup, **kwargs):
        with redirect_stdout(io.StringIO()) as log:
            kernel = run(function, *args, warmup=True, **kwargs)
        logs.setdefault(kernel.hash, kernel.asm.get("amdgcn") or log.getvalue())
        names[kernel.hash] = kernel.name

    with (
        patch.object(triton.JITFunction, "run", compile_only),
        np.errstate(all="ignore"),
        patch("symmforce.backends.select.find_backend", lambda name, _: name),
    ):
        launch_all(preset, int(elements), dtype)
    return names


def main(cases: list[str]) -> int:
    logs, total = {}, 0
    triton.knobs.nvidia.dump_ptxas_log = True
    with tempfile.TemporaryDirectory() as empty_cache:  # a cached kernel would leave no log
        triton.knobs.cache.dir = empty_cache
        for case in cases:
            for key, name in compile_case(case, logs).items():
                if found := re.search(r"(?s)for '(sm_\d+).*Used (\d+) registers", logs[key]):
                    spilled = sum(map(int, re.findall(r"(\d+) bytes spill", logs[key])))
                else:
                    found = re.search(r"(?s)-(gfx\w+).*\.vgpr_count: +(\d+)", logs[key])
                    spilled = 4 * int(re.search(r"\.vgpr_spill_count: +(\d+)", logs[key])[1])
                total += spilled
                print(
                    f"{case:28} {name:26} {found[1]} {found[2]:>3} registers {spilled:4} bytes spilled",
                    flush=True,
                )
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or EVERY_CASE))
