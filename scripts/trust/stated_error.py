"""Whether the error that a fit states, and its uncertainty, are those of the frames that it has not seen.

    python -m scripts.trust.stated_error DATA [--sets Si Mo] [--subsets 8]

Each fit takes every n-th frame of a training file, with a seed of its own, and is tested on the others.
DATA is as for scripts/accuracy/public_sets.py.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

import symmforce
from scripts.accuracy.public_sets import SETS

FEWEST_FRAMES, MOST_FRAMES = 6, 60
MOST_ATOMS = 4000  # in a subset, which keeps each fit to a few seconds
TESTED_ATOMS = 15_000


def ratios_of(frames: list, count: int, seed: int) -> tuple[float, float]:
    """Return the stated force error and the uncertainty, each over the true error."""
    stride = len(frames) // count
    is_fitted = np.arange(len(frames)) % stride == seed % stride
    fitted, others = ([frames[k] for k in np.flatnonzero(mask)] for mask in (is_fitted, ~is_fitted))
    others = others[:: max(1, sum(map(len, others)) // TESTED_ATOMS)]
    model = symmforce.train(fitted, epochs=100, seed=seed)
    results = model.predict(others)
    errors = np.concatenate(
        [each["forces"] - a.get_forces() for each, a in zip(results, others, strict=True)]
    )
    uncertainties = np.concatenate([each["uncertainty"] for each in results])
    stated = model.metadata["errors"]["valid"]["forces"]["rmse"] / 1000
    return stated / np.sqrt(np.mean(errors**2)), np.mean((errors**2).sum(1) / uncertainties**2) ** -0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    default = ["Si", "Mo", "Li", "acac", "aspirin", "dipeptides", "water", "BaTiO3"]
    parser.add_argument("--sets", nargs="+", choices=SETS, default=default)
    parser.add_argument("--subsets", type=int, default=8)
    options = parser.parse_args()
    warnings.simplefilter("ignore", symmforce.DataWarning)
    found = []
    for name in options.sets:
        frames = symmforce.read(options.data / SETS[name][0])
        most = min(MOST_FRAMES, MOST_ATOMS // len(frames[0]), len(frames) // 3)
        counts = np.geomspace(FEWEST_FRAMES, most, options.subsets).round().astype(int)
        own = [ratios_of(frames, count, seed) for seed, count in enumerate(counts.tolist())]
        print(name, *(f"{n}: {a:.2f}, {b:.2f};" for n, (a, b) in zip(counts, own, strict=True)), flush=True)
        found += own
    for title, ratios in zip(("stated error", "uncertainty"), np.transpose(found), strict=True):
        low, median, high = np.quantile(ratios, [0, 0.5, 1])
        within = np.mean(abs(np.log(ratios)) < np.log(1.5))
        print(f"{title} / true error: {median:.2f}, from {low:.2f} to {high:.2f}; {within:.0%} within 1.5×")


if __name__ == "__main__":
    main()
