"""A training step and a force call, here and in another checkout such as that of the last release.

    OMP_NUM_THREADS=1 python scripts/benchmark_release.py DATA OTHER_CHECKOUT

Each checkout runs in a process of its own, and they take turns. DATA is as for benchmark_accuracy.py.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np

SETS = {"Si": "mlearn/Si_train.xyz", "acac": "acac/train_300K.xyz"}


def step_timer(file: Path, threads: int) -> Callable[[], float]:
    """The mean time of a step, once the optimiser has left its early schedule."""
    import symmforce

    frames = symmforce.read(file)

    def timer() -> float:
        times = []
        symmforce.train(frames, epochs=12, threads=threads, progress=lambda now: times.append(now.seconds))
        return float(np.diff(np.unique(times))[-120:].mean())

    return timer


def call_timer(file: Path) -> Callable[[], float]:
    """The time of a force call through ASE: on 4,096 atoms of a crystal, or on one molecule."""
    from ase.build import bulk

    import symmforce

    frames = symmforce.read(file)[::10]
    atoms = bulk("Si", a=5.47, cubic=True).repeat(8) if frames[0].pbc.all() else frames[0].copy()
    atoms.rattle(0.05)
    atoms.calc = symmforce.SymmForceCalculator(symmforce.train(frames, epochs=1, cutoff=5.4), threads=1)
    calls = max(10, 20_000 // len(atoms))

    def timer() -> float:
        started = perf_counter()
        for call in range(calls):
            atoms.positions[0, 0] += 0.01 * (-1) ** call
            atoms.get_forces()
        return (perf_counter() - started) / calls

    return timer


def serve(data: Path) -> None:
    """For each line `KIND SET` on standard input, print one time."""
    timers = {}
    for line in sys.stdin:
        kind, name = line.split()
        if line not in timers:
            file = data / SETS[name]
            timers[line] = call_timer(file) if kind == "call" else step_timer(file, threads=1)
        print(timers[line](), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path, nargs="?", help="without it, the script serves times")
    options = parser.parse_args()
    if not options.other:
        serve(options.data)
        return
    servers = [
        subprocess.Popen(
            [sys.executable, __file__, options.data],
            env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in (Path(__file__).parents[1], options.other)
    ]

    def ask(server: subprocess.Popen, case: str) -> float:
        print(case, file=server.stdin, flush=True)
        return float(server.stdout.readline())

    print("case | here, ms | other, ms | median ratio")
    for kind, rounds in ("step", 7), ("call", 31):
        for name in SETS:
            times = np.array(
                [[ask(server, f"{kind} {name}") for server in servers] for _ in range(rounds + 1)]
            )[1:]
            here, other = 1000 * np.median(times, 0)
            print(
                f"{kind}, {name} | {here:.3f} | {other:.3f} | {np.median(times[:, 0] / times[:, 1]):.3f}",
                flush=True,
            )
    for server in servers:
        server.communicate()


if __name__ == "__main__":
    main()
