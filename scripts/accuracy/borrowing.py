"""Test errors from few real frames, with and without a baseline, and a run that is hotter.

    python -m scripts.accuracy.borrowing DATA aspirin Li6PS5Cl Si useless --seeds 0 1 2
    python -m scripts.accuracy.borrowing DATA aspirin --frames 10 50 200 --plot docs/borrowing.svg

The real frames are spaced evenly through the training file. DATA holds the sets in CASES.
"""

import argparse
import itertools
import logging
import warnings
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

import symmforce


class Case(NamedTuple):
    training: str
    test: str
    frames: int
    baseline: str
    preset: str
    hot: float  # K, which is 300 above the data


CASES = {
    "aspirin": Case("aspirin/train.xyz", "aspirin/test.xyz", 50, "xtb", "deep", 800),
    "Li6PS5Cl": Case("Li6PS5Cl/train.xyz", "Li6PS5Cl/test.xyz", 2, "sevennet", "deep", 1500),
    "Si": Case("mlearn/Si_train.xyz", "mlearn/Si_test.xyz", 24, "sevennet", "balanced", 2800),
    "useless": Case("aspirin/train.xyz", "aspirin/test.xyz", 50, "emt", "deep", 800),
}
PLAIN_SECONDS = 40  # A plain fit to so few frames gains nothing from more.


def errors(model: symmforce.Potential, test: list) -> tuple[float, float, float]:
    """The force MAE and RMSE in meV/Å, and the energy MAE in meV/atom."""
    pairs = list(zip(model.predict(test), test, strict=True))
    forces = 1000 * np.concatenate([results["forces"] - atoms.get_forces() for results, atoms in pairs])
    energies = [
        1000 * (results["energy"] - atoms.get_potential_energy()) / len(atoms) for results, atoms in pairs
    ]
    return abs(forces).mean(), np.sqrt(np.mean(forces**2)), np.mean(np.abs(energies))


def stability(model: symmforce.Potential, start, temperature: float, picoseconds: float) -> str:
    """A molecule must keep its bonds, too."""
    timestep = 0.5 if 1 in start.numbers else 2.0
    try:
        steps = round(1000 * picoseconds / timestep)
        last = symmforce.md(model, start, steps=steps, timestep=timestep, temperature=temperature)
    except (symmforce.SimulationError, symmforce.UncertaintyError) as error:
        return str(error)[:70]
    if start.pbc.any():
        return "whole"
    is_bond = start.get_all_distances() < 1.7
    return "whole" if last.get_all_distances()[is_bond].max() < 2.2 else "a bond broke"


def plot(rows: list[tuple[int, str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5, 3.2), layout="constrained").subplots()
    counts = sorted({row[0] for row in rows})
    for kind in dict.fromkeys(row[1] for row in rows):
        means = [np.mean([row[2] for row in rows if row[:2] == (count, kind)]) for count in counts]
        axes.loglog(counts, means, "o-", label=kind)
    ticks = [10, 20, 50, 100, 200]
    axes.minorticks_off()
    axes.set_xticks(counts, map(str, counts))
    axes.set_yticks(ticks, map(str, ticks))
    axes.set(xlabel="DFT frames of aspirin", ylabel="Test force MAE, meV/Å")
    axes.legend(frameon=False)
    axes.figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--frames", type=int, nargs="+", help="in place of the case's own number")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--time", type=float, help="seconds of a run with a baseline")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--picoseconds", type=float, default=100, help="of the hot run")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)7d ms  %(message)s")
    warnings.simplefilter("ignore")
    rows = []
    print("Set | frames | fit | force MAE | RMSE | stated RMSE | energy MAE | seconds | hot run")
    for name in options.cases:
        case = CASES[name]
        everything, test = (symmforce.read(options.data / file) for file in (case.training, case.test))
        for count, seed in itertools.product(options.frames or [case.frames], options.seeds):
            real = [everything[index] for index in np.linspace(0, len(everything) - 1, count).astype(int)]
            fits = {
                "plain": {"time": PLAIN_SECONDS},
                f"--baseline {case.baseline}": {"baseline": case.baseline, "time": options.time},
            }
            for kind, own in fits.items():
                started = perf_counter()
                model = symmforce.train(real, preset=case.preset, seed=seed, threads=options.threads, **own)
                seconds = perf_counter() - started
                (mae, rmse, energy) = errors(model, test)
                stated = model.metadata["errors"]["valid"]["forces"]["rmse"]
                hot = stability(model, real[0], case.hot, options.picoseconds) if "baseline" in own else ""
                cells = *(f"{value:.3g}" for value in (mae, rmse, stated, energy, seconds)), hot
                print(name, count, kind, *cells, sep=" | ", flush=True)
                rows.append((count, kind, mae))
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
