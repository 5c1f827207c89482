"""What many elements cost and reach, on alloys labelled with EMT.

    python scripts/benchmark_elements.py [--time 60]

Costs are those of seven elements over one, on the very same geometries, taking turns.
"""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from make_samples import EMT_LATTICE, alloy

import symmforce

CUTOFF = 5.0


def renamed(atoms: Atoms, numbers: np.ndarray | int) -> Atoms:
    """The same geometry and labels under other elements' names, which is all that a timing needs."""
    copy = atoms.copy()
    copy.numbers[:] = numbers
    copy.calc = SinglePointCalculator(copy, **atoms.calc.results)
    return copy


def force_error(model: symmforce.Potential, frames: list[Atoms], element: str | None = None) -> float:
    """The RMSE in percent of the forces' own RMS, on all atoms or on those of one element."""
    calculator = symmforce.SymmForceCalculator(model)
    chosen = np.concatenate(
        [atoms.symbols == element if element else [True] * len(atoms) for atoms in frames]
    )
    given = np.concatenate([atoms.get_forces() for atoms in frames])[chosen]
    predicted = np.concatenate([calculator.get_forces(atoms) for atoms in frames])[chosen]
    return 100 * np.linalg.norm(predicted - given) / np.linalg.norm(given)


def costs(frames: list[Atoms]) -> np.ndarray:
    """Seconds for an epoch, and for the quickest force call on 2,048 atoms."""
    model = symmforce.train(frames, epochs=6, cutoff=CUTOFF)
    atoms = frames[0].repeat(4)
    calculator = symmforce.SymmForceCalculator(model, threads=1)
    calls = []
    for seed in range(10):
        atoms.rattle(1e-3, seed=seed)
        started = perf_counter()
        calculator.get_forces(atoms)
        calls.append(perf_counter() - started)
    return np.array([model.metadata["training"]["seconds"] / 6, min(calls)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--time", type=float, default=60)
    seconds, rng = parser.parse_args().time, np.random.default_rng(7)
    frames, test = (list(alloy(rng, list(EMT_LATTICE), count)) for count in (400, 60))
    one, seven = np.min(
        [[costs([renamed(atoms, 29) for atoms in frames]), costs(frames)] for _ in range(2)], 0
    )
    print("seven elements over one: training step {:.2f}×, force call {:.2f}×".format(*seven / one))
    print(f"seven elements: force RMSE {force_error(symmforce.train(frames, time=seconds), test):.2f}%")

    common = [symbol for symbol in EMT_LATTICE if symbol != "Pd"]
    few = list(alloy(rng, list(EMT_LATTICE), 4))
    others = list(alloy(rng, common, 200))
    alone, borrowing = (
        symmforce.train(data, epochs=epochs) for data, epochs in ((few, 200), (few + others, 40))
    )
    seen = sum(atoms.symbols.count("Pd") for atoms in few)
    print(
        f"Pd from {seen} atoms: {force_error(alone, test, 'Pd'):.1f}%; "
        f"with 200 more frames that hold no Pd: {force_error(borrowing, test, 'Pd'):.1f}%"
    )

    table = symmforce.train([renamed(atoms, rng.integers(1, 90, len(atoms))) for atoms in frames], epochs=2)
    with tempfile.TemporaryDirectory() as folder:
        table.save(path := Path(folder, "model.safetensors"))
        slowdown = table.metadata["training"]["seconds"] / 2 / one[0]
        megabytes = path.stat().st_size / 1e6
        print(f"{len(table.elements)} elements: {megabytes:.1f} MB, training step {slowdown:.1f}×")


if __name__ == "__main__":
    main()
