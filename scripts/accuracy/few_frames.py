"""Force errors of fits to a dozen small sets, and their geometric mean, by which a recipe is judged.

    python -m scripts.accuracy.few_frames DATA [--seeds 3] [--epochs 150]

Each fit takes evenly spaced frames of a training file, and is tested on others of that file. No test file is
read, so this may be tuned to.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

import symmforce
from scripts.accuracy.public_sets import SETS

CASES = [
    ("Si", 17, "balanced"),
    ("Mo", 17, "balanced"),
    ("Li", 17, "balanced"),
    ("aspirin", 50, "balanced"),
    ("aspirin", 50, "deep"),
    ("acac", 25, "balanced"),
    ("dipeptides", 40, "balanced"),
    ("carbon-chain", 20, "fast"),
    ("water", 4, "balanced"),
    ("Li6PS5Cl", 2, "deep"),
    ("BaTiO3", 3, "balanced"),
    ("many-elements", 480, "fast"),
]
TESTED_ATOMS = 8000


def force_error(frames: list, count: int, seed: int, **options: object) -> float:
    """Return the RMSE in meV/Å."""
    chosen = range(len(frames))[seed % (len(frames) // count) :: len(frames) // count][:count]
    model = symmforce.train([frames[index] for index in chosen], seed=seed, valid_fraction=0, **options)
    others = [
        a for index, a in enumerate(frames) if index not in chosen and set(a.numbers) <= set(model.numbers)
    ]
    others = others[:: max(1, sum(map(len, others)) // TESTED_ATOMS)]
    errors = [
        each["forces"] - atoms.get_forces() for each, atoms in zip(model.predict(others), others, strict=True)
    ]
    return 1000 * float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=150)
    options, logs = parser.parse_args(), []
    warnings.simplefilter("ignore", symmforce.DataWarning)
    for name, count, preset in CASES:
        frames = symmforce.read(options.data / SETS[name][0])
        epochs = options.epochs // (3 if count > 100 else 1)
        errors = [
            force_error(frames, count, seed, preset=preset, epochs=epochs, charges=False)
            for seed in range(options.seeds)
        ]
        logs.append(np.mean(np.log(errors)))
        print(f"| {count} of {name}, `{preset}` | {np.exp(logs[-1]):.1f} |", flush=True)
    print(f"| The geometric mean | {np.exp(np.mean(logs)):.1f} |")


if __name__ == "__main__":
    main()
