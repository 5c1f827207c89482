"""Train NEP or MACE for a while. The benchmarks import this, and it needs torchnep and mace-torch."""

import os
import tempfile
from contextlib import chdir, suppress
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import ase.io
import torch

MACE_OPTIONS = (
    "--name m --energy_key energy --forces_key forces --stress_key stress --E0s average --r_max 5.0"
    " --hidden_irreps 32x0e --batch_size 2 --default_dtype float32 --valid_fraction 0.05 --ema --seed 1"
)


def fit_nep(train: Path, output: Path, epochs: int) -> Path:
    """Run a schedule that is tuned for short runs, and return the model's file."""
    from torchnep import train_nep

    os.environ["TORCHNEP_PREPROC_WORKERS"] = "1"
    elements = sorted({symbol for atoms in ase.io.read(train, ":") for symbol in atoms.symbols})
    lines = [f"type {len(elements)} {' '.join(elements)}", "cutoff 5 5", "basis_size 8 8", "l_max 4 2 0"]
    lines += ["batch 2", f"epoch {epochs}", "lr_scheduler step", f"scheduler_patience {max(1, epochs // 8)}"]
    output.mkdir(parents=True, exist_ok=True)
    (output / "nep.in").write_text("\n".join([*lines, "stage2 1", f"start_stage2 {3 * epochs // 4}", ""]))
    train_nep(str(output / "nep.in"), str(train), str(output), device="cpu", run_seed=1, restart=False)
    return output / "nep_best.txt"


def fit_nep_for(train: Path, output: Path, seconds: float) -> float:
    """One run of about `seconds`, whose time is returned. Trials on a few frames choose its epochs."""

    def run(file: Path, folder: Path, epochs: int) -> float:
        started = perf_counter()
        fit_nep(file, folder, epochs)
        return perf_counter() - started

    frames = ase.io.read(train, ":")
    few = frames[:: max(1, len(frames) // 12)]
    with tempfile.TemporaryDirectory() as folder:
        ase.io.write(file := Path(folder, "few.xyz"), few)
        _, two, six = (run(file, Path(folder), epochs) for epochs in (2, 2, 6))  # The first one warms up.
    scale = sum(map(len, frames)) / sum(map(len, few))
    return run(train, output, max(2, round(seconds / (scale * (six - two) / 4))))


def fit_mace_for(train: Path, folder: Path, seconds: float) -> float:
    """Write m.model with the averaged weights after `seconds`, and return the time taken.

    MACE itself saves only between epochs, and one epoch of large frames can outlast the whole run.
    """
    from mace.cli.run_train import run
    from mace.tools import build_default_arg_parser

    loop = import_module("mace.tools.train")
    take_step, started = loop.take_step, perf_counter()

    def step_or_stop(**state: Any) -> Any:
        if perf_counter() - started < seconds:
            return take_step(**state)
        state["ema"].copy_to()
        torch.save(state["model"], "m.model")
        raise TimeoutError

    options = build_default_arg_parser().parse_args(["--train_file", str(train), *MACE_OPTIONS.split()])
    with chdir(folder), patch.object(loop, "take_step", step_or_stop), suppress(TimeoutError):
        run(options)
    return perf_counter() - started
