"""Time our extxyz reader beside ASE's on the same files, and measure its peak memory.

python scripts/benchmark_reader.py [--atoms 1000000]
"""

import argparse
import io
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from symmforce.data.formats import read_structures
from symmforce.data.reading import read

READERS: dict[str, Callable[[Path], object]] = {
    "ase.io.read": lambda path: ase.io.read(path, ":"),
    "read_structures": read_structures,  # parsing alone
    "symmforce.read": read,  # with labels found, checked and attached
}


def write_sample(path: Path, frame_size: int, frames: int) -> None:
    """Rattled simple cubic copper with an energy, forces and a stress."""
    random = np.random.default_rng(0)
    side = int(np.ceil(frame_size ** (1 / 3)))
    sites = np.indices((side,) * 3).reshape(3, -1).T[:frame_size]
    positions = 2.5 * sites + random.normal(0, 0.05, sites.shape)
    atoms = Atoms(numbers=[29] * frame_size, positions=positions, cell=[2.5 * side] * 3, pbc=True)
    forces = random.normal(size=sites.shape)
    stress = random.normal(0, 0.01, 6)
    atoms.calc = SinglePointCalculator(atoms, energy=-3.5 * frame_size, forces=forces, stress=stress)
    text = io.StringIO()
    ase.io.write(text, atoms, "extxyz")
    path.write_text(text.getvalue() * frames)


def best_times(path: Path, repeats: int) -> dict[str, float]:
    """The readers take turns, so that a busy machine slows them alike."""
    best = dict.fromkeys(READERS, float("inf"))
    for _ in range(repeats):
        for name, reader in READERS.items():
            start = time.process_time()
            reader(path)
            best[name] = min(best[name], time.process_time() - start)
    return best


def peak_bytes(path: Path) -> int:
    tracemalloc.start()
    read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atoms", type=int, default=100_000, help="atoms in each file")
    parser.add_argument("--frame-sizes", type=int, nargs="+", default=[8, 64, 10_000])
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sample.xyz"
        for size in arguments.frame_sizes:
            frames = max(1, arguments.atoms // size)
            write_sample(path, size, frames)
            times = best_times(path, arguments.repeats)
            print(f"{frames} frames of {size} atoms; symmforce.read peaks at {peak_bytes(path) / 1e6:.0f} MB")
            for name, seconds in times.items():
                speed = times["ase.io.read"] / seconds
                print(
                    f"  {name:16}{1e6 * seconds / (frames * size):7.2f} µs per atom, {speed:.2f}× ASE's speed"
                )


if __name__ == "__main__":
    main()
