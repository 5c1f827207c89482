"""Whether the uncertainty finds the errors, what it costs, and how many labels `select` saves.

    python -m scripts.trust.uncertainty DATA [--only ranking surfaces cost selection] [--set Si]

DATA is as for scripts/accuracy/public_sets.py.
"""

import argparse
from pathlib import Path

import numpy as np
from ase import Atoms
from scipy.stats import mannwhitneyu, spearmanr

import symmforce
from scripts.accuracy.public_sets import SETS
from scripts.speed.timing import crystal, interleaved, replay

START, ROUND, ROUNDS, STEPS = 10, 10, 5, 800  # frames, frames, picks, and training steps of each fit


def errors_and_uncertainties(model: symmforce.Potential, frames: list[Atoms]) -> tuple[list, list]:
    pairs = list(zip(model.predict(frames), frames, strict=True))
    errors = [np.linalg.norm(result["forces"] - atoms.get_forces(), axis=1) for result, atoms in pairs]
    return errors, [result["uncertainty"] for result, _ in pairs]


def ranking(options: argparse.Namespace) -> None:
    train, *tests = (options.data / file for file in SETS["acac"])
    model = symmforce.train(train, epochs=150)
    for test in tests:
        errors, uncertainties = map(np.array, errors_and_uncertainties(model, symmforce.read(test)))
        rank = spearmanr(errors.max(1), uncertainties.max(1)).statistic
        ratio = np.sqrt(np.mean((errors / uncertainties) ** 2))
        covered = np.mean(errors < 2 * uncertainties)
        print(f"{test.stem}: Spearman {rank:.3f}; error / uncertainty: RMS {ratio:.2f}, {covered:.1%} < 2")


def surfaces(options: argparse.Namespace) -> None:
    train, test = (symmforce.read(options.data / file) for file in SETS["Si"])

    def split(frames: list[Atoms]) -> list[list[Atoms]]:
        return [
            [a for a in frames if (a.info["config_type"] == "Surface") == wanted] for wanted in (True, False)
        ]

    model = symmforce.train(split(train)[1], epochs=60)
    groups = split(train + test)[0], split(test)[1]
    unseen, usual = ([frame.max() for frame in errors_and_uncertainties(model, group)[1]] for group in groups)
    area = mannwhitneyu(unseen, usual).statistic / len(unseen) / len(usual)
    print(f"AUROC {area:.3f}, for {len(unseen)} surfaces against {len(usual)} other test frames")


def cost(options: argparse.Namespace) -> None:
    atoms = crystal(8)
    path = [atoms.positions + np.random.default_rng(k).normal(0, 0.05, (len(atoms), 3)) for k in range(3)]
    for preset in ("g1", "fast", "balanced", "accurate", "deep"):
        model = symmforce.train(options.data / SETS["Si"][0], preset=preset, epochs=1)
        timers = {"with": replay(symmforce.SymmForceCalculator(model, threads=1), atoms, path, 5)}
        model.uncertainty = None
        timers["without"] = replay(symmforce.SymmForceCalculator(model, threads=1), atoms, path, 5)
        times = interleaved(timers, 21)
        print(f"{preset}: the uncertainty adds {times['with'] / times['without'] - 1:.1%} to a force call")


def selection(options: argparse.Namespace) -> None:
    """The pool is the training file, with its labels hidden until a frame is picked."""
    pool, test = (symmforce.read(options.data / file) for file in SETS[options.set][:2])
    if options.validate:
        pool, test = [atoms for k, atoms in enumerate(pool) if k % 5 != 2], pool[2::5]

    def fit(chosen: list[int], seed: int) -> tuple[symmforce.Potential, float]:
        frames = [pool[k] for k in chosen]
        model = symmforce.train(
            frames, epochs=round(4 * STEPS / len(frames)), batch_size=4, seed=seed, valid_fraction=0.1
        )
        return model, 1000 * np.sqrt(
            np.mean(np.concatenate(errors_and_uncertainties(model, test)[0]) ** 2) / 3
        )

    picked_sizes, random_sizes, curves = START + ROUND * np.arange(ROUNDS + 1), [30, 50, 75, 100], []
    for seed in range(options.seeds):
        order = np.random.default_rng(seed).permutation(len(pool)).tolist()
        chosen, errors = order[:START], []
        for _ in picked_sizes:
            model, error = fit(chosen, seed)
            rest = [k for k in order if k not in chosen]
            chosen = chosen + [rest[k] for k in symmforce.select(model, [pool[k] for k in rest], ROUND)]
            errors.append(error)
        curves.append(errors + [fit(order[:size], seed)[1] for size in random_sizes])
        print(f"seed {seed}:", *(f"{error:.1f}" for error in curves[-1]), flush=True)
    mean = iter(np.mean(curves, 0))
    for name, sizes in (("select", picked_sizes), ("random", random_sizes)):
        print(
            f"{name}, force RMSE in meV/Å:", ", ".join(f"{next(mean):.1f} at {size} frames" for size in sizes)
        )


def main() -> None:
    cases = {case.__name__: case for case in (ranking, surfaces, cost, selection)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--set", choices=SETS, default="Si")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="score on a fifth of the training file")
    options = parser.parse_args()
    for name in options.only:
        cases[name](options)


if __name__ == "__main__":
    main()
