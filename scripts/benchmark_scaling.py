"""Time and memory of `symmforce train` for one epoch, as the data grows tenfold. Needs Linux.

python scripts/benchmark_scaling.py [--atoms 100000 1000000]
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
    sizes = parser.parse_args().atoms
    sample_atoms = sum(map(len, symmforce.read(SAMPLE)))
    symmforce.train(SAMPLE, epochs=1)  # compiles the kernels
    for size in sizes:
        copies = -(-size // sample_atoms)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "data.xyz").write_bytes(SAMPLE.read_bytes() * copies)
            command, started = (
                [sys.executable, "-m", "symmforce", "train", "data.xyz", "--epochs=1"],
                perf_counter(),
            )
            process = subprocess.Popen(
                command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"training on {size} atoms failed")
        seconds, gigabytes = perf_counter() - started, usage.ru_maxrss * 1024 / 1e9
        print(f"{copies * sample_atoms:>9} atoms: {seconds:.0f} s, {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
