"""Training, force calls and the first start, here and in another checkout such as that of the last release.

    OMP_NUM_THREADS=1 python -m scripts.speed.release DATA CHECKOUT [--only steps calls dynamics ...]

Each checkout runs in a process of its own, and they take turns. DATA holds the sets in SETS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parents[2]
SETS = {
    "Si": "mlearn/Si_train.xyz",
    "acac": "acac/train_300K.xyz",
    "aspirin": "aspirin/train.xyz",
    "water": "water/train",
    "Li6PS5Cl": "Li6PS5Cl/train.xyz",
}
SHORTER = 2.5, 5.0  # Our runs are so many times shorter than the other's, to bracket its error.

# A server runs these in its checkout. They use only what every release has.


@cache
def frames_of(file: str) -> list:
    import symmforce

    return symmforce.read(file)


def step_time(file: str, threads: int) -> float:
    """The mean time of a step, with its share of the validations, from the 200th on."""
    import symmforce

    times: list[float] = []
    symmforce.train(frames_of(file), time=5, threads=threads, progress=lambda now: times.append(now.seconds))
    return float(np.diff(np.unique(times))[200:].mean())


def validation_error(file: str, seconds: float) -> float:
    """The force MAE after a run of this length on two threads."""
    import symmforce

    model = symmforce.train(frames_of(file), time=seconds, threads=2, valid_fraction=0.1)
    return model.metadata["errors"]["valid"]["forces"]["mae"]


@cache
def structure_with_calculator(file: str, charges: bool) -> Any:
    from ase.build import bulk

    import symmforce

    frames = frames_of(file)[::5]
    atoms = bulk("Si", a=5.47, cubic=True).repeat(8) if frames[0].pbc.all() else frames[0].copy()
    atoms.rattle(0.05)
    model = symmforce.train(frames, epochs=20, cutoff=5.4, charges=charges)
    atoms.calc = symmforce.SymmForceCalculator(model, threads=1)
    return atoms


def call_time(file: str, charges: bool) -> float:
    """The time of a force call through ASE: on 4,096 atoms of a crystal, or on one molecule."""
    atoms = structure_with_calculator(file, charges)
    calls = max(10, 20_000 // len(atoms))
    started = perf_counter()
    for call in range(calls):
        atoms.positions[0, 0] += 0.01 * (-1) ** call
        atoms.get_forces()
    return (perf_counter() - started) / calls


def dynamics_time(file: str, charges: bool) -> float:
    """The time of a step of `md` with its default files and guard: on 216 atoms, or on one molecule."""
    from ase.build import bulk

    import symmforce

    frames = frames_of(file)
    model = structure_with_calculator(file, charges).calc.model
    atoms = bulk("Si", a=5.47, cubic=True).repeat(3) if frames[0].pbc.all() else frames[0]
    steps = 200_000 // len(atoms) // (1 + 2 * charges)
    with tempfile.TemporaryDirectory() as folder:
        started = perf_counter()
        options = {
            "steps": steps,
            "timestep": 0.5,
            "temperature": 100,
            "ensemble": "csvr",
            "threads": 1,
            "on_uncertain": "warn",
        }
        symmforce.md(model, atoms, Path(folder, "run.xyz"), **options)
        return (perf_counter() - started) / steps


def serve() -> None:
    """For each line of JSON on standard input, with a function's name and arguments, print its result."""
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(globals()[name](*arguments), flush=True)


class Checkout:
    def __init__(self, folder: Path) -> None:
        self.environment = os.environ | {"PYTHONPATH": str(folder.resolve())}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.server = subprocess.Popen([sys.executable, __file__], env=self.environment, text=True, **pipes)

    def ask(self, *request: Any) -> float:
        print(json.dumps(request), file=self.server.stdin, flush=True)
        return float(self.server.stdout.readline())

    def first_start(self) -> float:
        """The seconds from empty caches to the end of a fit of one epoch and of one step of dynamics."""
        sample = HERE / "data" / "ethanol.xyz"
        dynamics = ["md", "model.safetensors", sample, "-o", "run.xyz", "--steps=1", "--temperature=300"]
        started = perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            settings = {"cwd": folder, "env": self.environment | {"NUMBA_CACHE_DIR": folder}}
            for command in (["train", sample, "--epochs=1"], [*dynamics, "--timestep=0.5"]):
                subprocess.run(
                    [sys.executable, "-m", "symmforce", *command], capture_output=True, check=True, **settings
                )
        return perf_counter() - started


def steps(here: Checkout, other: Checkout, files: dict[str, str], options: argparse.Namespace) -> None:
    print("\nA step, ms | here: one thread | two | gain | other: one thread | two | gain")
    for name in ("Si", "aspirin"):
        cases = [(checkout, threads) for checkout in (here, other) for threads in (1, 2)]
        rounds = [[who.ask("step_time", files[name], threads) for who, threads in cases] for _ in range(2)]
        cells = [
            f"{one:.2f} | {two:.2f} | {one / two:.2f}" for one, two in 1000 * np.min(rounds, 0).reshape(2, 2)
        ]
        print(name, *cells, sep=" | ", flush=True)


def calls(here: Checkout, other: Checkout, files: dict[str, str], options: argparse.Namespace) -> None:
    compare("A force call", "call_time", here, other, files, rounds=15)


def dynamics(here: Checkout, other: Checkout, files: dict[str, str], options: argparse.Namespace) -> None:
    compare("A step of md", "dynamics_time", here, other, files, rounds=5)


def compare(
    title: str, timer: str, here: Checkout, other: Checkout, files: dict[str, str], rounds: int
) -> None:
    print(f"\n{title}, ms | here | other | median gain")
    for name, charges in ("Si", False), ("acac", False), ("acac", True):
        times = np.array(
            [[who.ask(timer, files[name], charges) for who in (here, other)] for _ in range(1 + rounds)]
        )
        times = times[1:]  # The first round compiles.
        medians = (f"{1000 * seconds:.3f}" for seconds in np.median(times, 0))
        gain = np.median(times[:, 1] / times[:, 0])
        print(name + " with charges" * charges, *medians, f"{gain:.2f}", sep=" | ", flush=True)


def errors(here: Checkout, other: Checkout, files: dict[str, str], options: argparse.Namespace) -> None:
    """The time to the other's error follows from a power law through our two runs."""
    ours = [options.time / factor for factor in SHORTER]
    print(f"\nValidation force MAE | other, {options.time:g} s | here, {ours[0]:g} s | {ours[1]:g} s | gain")
    for name in ("aspirin", "water", "Li6PS5Cl", "Si"):
        target = other.ask("validation_error", files[name], options.time)
        reached = [here.ask("validation_error", files[name], seconds) for seconds in ours]
        gain = np.exp(np.polyval(np.polyfit(np.log(reached), np.log(SHORTER), 1), np.log(target)))
        print(name, *(f"{error:.2f}" for error in (target, *reached)), f"{gain:.1f}", sep=" | ", flush=True)


def start(here: Checkout, other: Checkout, files: dict[str, str], options: argparse.Namespace) -> None:
    print(f"\nFrom empty caches: {here.first_start():.1f} s here, {other.first_start():.1f} s in the other")


def main() -> None:
    import ase.io

    import symmforce

    cases = {case.__name__: case for case in (steps, calls, dynamics, errors, start)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--time", type=float, default=30, help="seconds of the other checkout's fits")
    options = parser.parse_args()
    here, other = Checkout(HERE), Checkout(options.other)
    with tempfile.TemporaryDirectory() as folder:
        files = {name: str(Path(folder, f"{name}.xyz")) for name in SETS}
        for name, source in SETS.items():  # An older release may not read every format.
            ase.io.write(files[name], symmforce.read(options.data / source))
        for name in options.only:
            cases[name](here, other, files, options)
    for checkout in (here, other):
        checkout.server.communicate()


if __name__ == "__main__":
    main() if sys.argv[1:] else serve()
