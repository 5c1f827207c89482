"""Train DPA4C or DeepPot-SE with deepmd-kit, or serve their forces to another process.

scripts/accuracy/frontier.py runs this with a Python of its own, since deepmd-kit's wheel needs another torch:

    pip install deepmd-kit==3.2.0 torch==2.11.0 e3nn "vesin[torch]==0.6.0" mpich ase

With vesin 0.7, deepmd-kit finds no `vesin.torch`, and silently searches all pairs of atoms instead.

DPA4C is compiled by AOTInductor, which needs a C++ compiler. It is not compressed, because deepmd-kit 3.2.0
has the kernels for that in CUDA only. Its later, unreleased sources add CPU kernels, so the time measured
here holds for this release alone. DeepPot-SE is compressed, and runs on deepmd-kit's C++ kernels.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator

MODELS = {"dpa4c": "model.pt2", "se": "compressed.pth"}
THREADS = "OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS"
ENVIRONMENT = dict.fromkeys((*THREADS, "TORCHINDUCTOR_COMPILE_THREADS"), "1") | {"DEVICE": "cpu"}
CUTOFF, TRIAL_STEPS = 5.0, 30  # NEP and MACE have the same cutoff.


def fit_in(python: Path, model: str, train: Path, folder: Path, seconds: float) -> float:
    """Train with `python` for about `seconds`, and return the time taken, without that of the export."""
    command = [python.absolute(), Path(__file__).resolve(), "fit", model, train, str(seconds)]
    subprocess.run(command, cwd=folder, env=os.environ | ENVIRONMENT, stdout=sys.stderr, check=True)
    return json.loads((folder / "run.json").read_text())["seconds"]


class Remote(Calculator):
    """deepmd-kit's own ASE calculator, at the other end of a pipe."""

    implemented_properties = ("forces",)

    def __init__(self, process: subprocess.Popen) -> None:
        super().__init__()
        self.process = process

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        pickle.dump((atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


@contextmanager
def served(python: Path, model: str, folder: Path) -> Iterator[Calculator]:
    command = [python.absolute(), Path(__file__).resolve(), "serve", model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=os.environ | ENVIRONMENT, **pipes) as process:
        yield Remote(process)


def serve(model: str) -> None:
    # Whatever the libraries print must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import_module("vesin.torch")  # Without it, the neighbour search would take most of the time.
    from deepmd.calculator import DP

    calculator = DP(MODELS[model])
    while sys.stdin.buffer.peek(1):
        numbers, positions, cell, pbc = pickle.load(sys.stdin.buffer)
        pickle.dump(calculator.get_forces(Atoms(numbers, positions, cell=cell, pbc=pbc)), answers)
        answers.flush()


def write_systems(frames: list[Atoms], elements: list[str]) -> list[str]:
    """One of DeePMD's folders for each sequence of elements."""
    groups = defaultdict(list)
    for atoms in frames:
        groups[tuple(atoms.symbols)].append(atoms)
    for index, (symbols, group) in enumerate(groups.items()):
        folder = Path(f"data/{index}/set.000")
        folder.mkdir(parents=True)
        np.savetxt(folder.parent / "type.raw", [elements.index(symbol) for symbol in symbols], "%d")
        (folder.parent / "type_map.raw").write_text("\n".join(elements))
        arrays = {
            "coord": [atoms.positions for atoms in group],
            "box": [atoms.cell.array for atoms in group],
            "energy": [atoms.get_potential_energy() for atoms in group],
            "force": [atoms.get_forces() for atoms in group],
        }
        for name, values in arrays.items():
            np.save(folder / name, np.reshape(values, (len(group), -1)))
    return [f"data/{index}" for index in range(len(groups))]


def dpa4c_settings() -> dict[str, Any]:
    """Nano, the smallest released grade, with the loss and optimizer of deepmd-kit's example."""
    shared = {"precision": "float32", "seed": 1}
    weights = {f"{when}_pref_{label}": 20 for when in ("start", "limit") for label in "ef"}
    return {
        "model": {
            "descriptor": {"type": "dpa4c", "rcut": CUTOFF, "channels": 8, "lmax": 2} | shared,
            "fitting_net": {"neuron": [96] * 3, "resnet_dt": False, "activation_function": "silu"} | shared,
        },
        "learning_rate": {"type": "cosine", "start_lr": 5e-3, "stop_lr": 1e-5, "warmup_ratio": 0.03},
        "loss": {"type": "ener", "loss_func": "mae", "f_use_norm": True} | weights,
        "optimizer": {"type": "HybridMuon", "weight_decay": 0.001},
    }


def se_settings(frames: list[Atoms], elements: list[str]) -> dict[str, Any]:
    """The networks of deepmd-kit's water example, with room for the most neighbours in the data."""
    from vesin import ase_neighbor_list

    most = np.zeros(len(elements), int)
    for atoms in frames:
        centres, neighbors = ase_neighbor_list("ij", atoms, CUTOFF)
        counts = [
            np.bincount(centres, (atoms.symbols == element)[neighbors], 1).max() for element in elements
        ]
        most = np.maximum(most, counts)
    shared = {"precision": "float32", "seed": 1}
    descriptor = {"type": "se_e2_a", "rcut": CUTOFF, "rcut_smth": 0.5, "sel": most.astype(int).tolist()}
    descriptor |= {"neuron": [25, 50, 100], "axis_neuron": 16, "type_one_side": True}
    return {
        "model": {"descriptor": descriptor | shared, "fitting_net": {"neuron": [240] * 3} | shared},
        "learning_rate": {"type": "cosine", "start_lr": 3e-3, "stop_lr": 1e-5, "warmup_ratio": 0.03},
        "loss": {"start_pref_e": 0.02, "limit_pref_e": 1, "start_pref_f": 1000, "limit_pref_f": 100},
        "optimizer": {"type": "Adam"},
    }


def export(model: str) -> None:
    from deepmd.main import main as dp
    from torch._inductor.codegen.cpp import CppVecKernel

    store_line = CppVecKernel._get_store_line

    # Inductor lets a gather reuse an index array that a scatter declares further down, and DPA4C's C++ then
    # does not compile. Forgetting what each store declares mends that, and keeps the code vectorized.
    def forgetful_store_line(kernel: CppVecKernel, *args: Any, **options: Any) -> Any:
        with patch.dict(kernel.cse._cache):
            return store_line(kernel, *args, **options)

    if model == "dpa4c":
        with patch.object(CppVecKernel, "_get_store_line", forgetful_store_line):
            dp(["--pt-expt", "freeze", "-c", "model.ckpt.pt", "-o", MODELS[model]])
    else:
        dp(["--pt", "freeze", "-c", "model.ckpt.pt", "-o", "model.pth"])
        dp(["--pt", "compress", "-i", "model.pth", "-o", MODELS[model], "-t", "input.json"])


def fit(model: str, train: Path, seconds: float) -> None:
    """Train and export in the current folder. Short trials choose the number of steps."""
    from deepmd.utils.argcheck import normalize

    frames = ase.io.read(train, ":")
    elements = sorted({symbol for atoms in frames for symbol in atoms.symbols})
    settings = dpa4c_settings() if model == "dpa4c" else se_settings(frames, elements)
    settings["model"]["type_map"] = elements
    data = {"systems": write_systems(frames, elements), "batch_size": 1}
    backend = import_module(f"deepmd.{'pt_expt' if model == 'dpa4c' else 'pt'}.entrypoints.main")

    def run(steps: int) -> tuple[float, float]:
        """The seconds of the preparation, and those of the steps."""
        settings["training"] = {"training_data": data, "numb_steps": steps, "gradient_max_norm": 5.0}
        settings["training"] |= {"save_freq": steps, "disp_freq": 200, "seed": 1}
        Path("input.json").write_text(json.dumps(settings, indent=1))
        started = perf_counter()
        trainer = backend.get_trainer(normalize(json.loads(Path("input.json").read_text())))
        prepared = perf_counter()
        trainer.run()
        return prepared - started, perf_counter() - prepared

    _, (_, short), (preparation, long) = run(2), run(2), run(2 + TRIAL_STEPS)  # The first one warms up.
    steps = max(TRIAL_STEPS, round((seconds - preparation) * TRIAL_STEPS / (long - short)))
    Path("run.json").write_text(json.dumps({"steps": steps, "seconds": sum(run(steps))}))
    export(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for action in (fit, serve):
        command = commands.add_parser(action.__name__)
        command.set_defaults(action=action)
        command.add_argument("model", choices=MODELS)
        if action is fit:
            command.add_argument("train", type=Path)
            command.add_argument("seconds", type=float)
    options = vars(parser.parse_args())
    options.pop("action")(**options)


if __name__ == "__main__":
    main()
