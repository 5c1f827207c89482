"""Test errors on public DFT data, and the force error against training time beside NEP and MACE.

    python scripts/benchmark_accuracy.py table DATA --preset accurate --time 1800
    python scripts/benchmark_accuracy.py curves DATA --peers PEERS/bin/python -o docs/accuracy.svg

DATA holds the files that `SETS` names.
PEERS is an environment with torchnep and mace-torch. `--jobs` runs go on at once, each on `--threads` cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import symmforce
from symmforce.model.architecture import PRESETS

SETS = {name: (f"mlearn/{name}_train.xyz", f"mlearn/{name}_test.xyz") for name in ("Si", "Mo", "Li")}
SETS["acac"] = "acac/train_300K.xyz", "acac/test_MD_300K.xyz", "acac/test_MD_600K.xyz"
SETS["water"] = "water/train", "water/test"
SETS |= {
    name: (f"{name}/train.xyz", f"{name}/test.xyz")
    for name in ("aspirin", "dipeptides", "Li6PS5Cl", "many-elements", "BaTiO3")
}
SETS["carbon-chain"] = "carbon-chain/train.data", "carbon-chain/test.data"
Curve = list[tuple[float, float]]  # seconds, and force RMSE in meV/Å


def run(options: argparse.Namespace, *command: object) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(options.threads)}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def fit_and_test(options: argparse.Namespace, name: str, preset: str, seconds: float) -> dict[str, dict]:
    train, *tests = SETS[name]
    with tempfile.TemporaryDirectory() as folder:
        model, program = Path(folder, "model.safetensors"), (sys.executable, "-m", "symmforce")
        run(
            options,
            *program,
            "train",
            options.data / train,
            "-o",
            model,
            "--preset",
            preset,
            "--time",
            seconds,
            "--device",
            "cpu",
            "--charges" if options.charges else "--no-charges",
        )
        return {
            test: json.loads(run(options, *program, "test", model, options.data / test, "--json"))
            for test in tests
        }


def table(options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    print(f"{options.preset}, {options.time:g} s; RMSE / MAE of energy (meV/atom) and of forces (meV/Å)")
    if options.charges:
        print("With charges; then come dipoles (e·Å) and Born charges (e), where a set has them.")
    for tests in pool.map(
        lambda name: fit_and_test(options, name, options.preset, options.time), options.sets
    ):
        for test, errors in tests.items():
            labels = [label for label in errors if label not in ("frames", "stress")]
            cells = (f"{errors[label]['rmse']:.3g} / {errors[label]['mae']:.3g}" for label in labels)
            print(f"| {test} | {' | '.join(cells)} |", flush=True)


def curves(options: argparse.Namespace, pool: ThreadPoolExecutor) -> None:
    train, test = (options.data / file for file in SETS[options.set])
    labels = np.concatenate([atoms.get_forces() for atoms in symmforce.read(test)])

    def peer(name: str) -> Curve:
        with tempfile.TemporaryDirectory() as folder:
            run(
                options,
                options.peers,
                Path(__file__).with_name("peers.py"),
                name,
                train,
                test,
                folder,
                options.time,
            )
            points = json.loads(Path(folder, "forces.json").read_text())
        return [
            (point["seconds"], 1000 * np.sqrt(np.mean((point["forces"] - labels) ** 2))) for point in points
        ]

    def ours(preset: str) -> Curve:
        return [
            (t, fit_and_test(options, options.set, preset, t)[SETS[options.set][1]]["forces"]["rmse"])
            for t in options.times
        ]

    jobs = {"NEP": pool.submit(peer, "nep"), "MACE 32x0e": pool.submit(peer, "mace")} if options.peers else {}
    jobs |= {preset: pool.submit(ours, preset) for preset in PRESETS}
    results = {}
    for name, job in jobs.items():
        results[name] = job.result()
        print(
            name,
            *(f"{error:.1f} at {seconds:.0f} s" for seconds, error in results[name]),
            sep="; ",
            flush=True,
        )
    plot(results, options.set, options.output)


def plot(results: dict[str, Curve], name: str, output: Path) -> None:
    from matplotlib.figure import Figure  # comes with ASE

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(
        xscale="log", xlabel="training time (s)", ylabel=f"{name} test force RMSE (meV/Å)"
    )
    for label, curve in results.items():
        axes.plot(*zip(*curve, strict=True), "o-" if label in PRESETS else "s--", markersize=4, label=label)
    axes.set_ylim(
        0, min(axes.get_ylim()[1], 4 * min(error for curve in results.values() for _, error in curve))
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(output)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for action, seconds in ((table, 120), (curves, 600)):
        command = commands.add_parser(action.__name__)
        command.set_defaults(action=action)
        command.add_argument("data", type=Path)
        command.add_argument(
            "--time", type=float, default=seconds, help="seconds for each fit, or for each peer"
        )
        command.add_argument("--threads", type=int, default=2)
        command.add_argument("--charges", action="store_true")
        command.add_argument("--jobs", type=int, default=1)
        if action is table:
            command.add_argument("--preset", default="balanced", choices=PRESETS)
            command.add_argument("--sets", nargs="+", default=list(SETS), choices=SETS)
        else:
            command.add_argument("--set", default="Si", choices=["Si", "Mo", "Li"])
            command.add_argument("--times", type=float, nargs="+", default=[4, 10, 30, 120])
            command.add_argument("--peers", type=Path)
            command.add_argument("-o", "--output", type=Path, default=Path("accuracy.svg"))
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        options.action(options, pool)


if __name__ == "__main__":
    main()
