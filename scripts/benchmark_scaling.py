"""Time and memory of `symmforce train` for one epoch, as the data grows. Needs Linux.

python scripts/benchmark_scaling.py [--atoms 100000 1000000] [--processes 2]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import symmforce

SAMPLE = Path(__file__).parents[1] / "data" / "CuAgAu.xyz"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--atoms", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    command = [sys.executable, "-m", "symmforce", "train", "data.xyz", "--epochs=1"]
    if options.processes > 1:
        command[1:1] = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            f"--nproc-per-node={options.processes}",
        ]
    sample_atoms = sum(map(len, symmforce.read(SAMPLE)))
    symmforce.train(SAMPLE, epochs=1)  # compiles the kernels
    for size in options.atoms:
        copies = -(-size // sample_atoms)
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "data.xyz").open("wb") as file:
                file.writelines([SAMPLE.read_bytes()] * copies)
            started = perf_counter()
            process = subprocess.Popen(
                command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"training on {size} atoms failed")
        seconds, gigabytes = perf_counter() - started, usage.ru_maxrss * 1024 / 1e9
        print(f"{copies * sample_atoms:>9} atoms: {seconds:.0f} s, {gigabytes:.2f} GB in the largest process")


if __name__ == "__main__":
    main()
