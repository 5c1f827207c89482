"""Test errors on public DFT data.

    python -m scripts.accuracy.public_sets DATA --preset deep --time 600 --sets aspirin acac

DATA holds the files that `SETS` names.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from symmforce.model.architecture import PRESETS

SETS = {name: (f"mlearn/{name}_train.xyz", f"mlearn/{name}_test.xyz") for name in ("Si", "Mo", "Li")}
SETS["acac"] = "acac/train_300K.xyz", "acac/test_MD_300K.xyz", "acac/test_MD_600K.xyz"
SETS["water"] = "water/train", "water/test"
SETS |= {
    name: (f"{name}/train.xyz", f"{name}/test.xyz")
    for name in ("aspirin", "dipeptides", "Li6PS5Cl", "many-elements", "BaTiO3")
}
SETS["carbon-chain"] = "carbon-chain/train.data", "carbon-chain/test.data"


def symmforce(*words: object) -> str:
    """What the command prints."""
    command = [sys.executable, "-m", "symmforce", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def fit_and_test(name: str, options: argparse.Namespace) -> None:
    train, *tests = SETS[name]
    flags = ["--preset", options.preset, "--time", options.time, "--threads", options.threads]
    flags += ["--device", "cpu", "--charges" if options.charges else "--no-charges"]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.safetensors")
        symmforce("train", options.data / train, "-o", model, *flags)
        for test in tests:
            errors = json.loads(symmforce("test", model, options.data / test, "--json"))
            labels = [label for label in errors if label not in ("frames", "stress")]
            cells = (f"{errors[label]['rmse']:.3g} / {errors[label]['mae']:.3g}" for label in labels)
            print(f"| {test} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=SETS)
    parser.add_argument("--preset", default="balanced", choices=PRESETS)
    parser.add_argument("--time", type=float, default=120, help="seconds for each fit")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--charges", action="store_true")
    options = parser.parse_args()
    print(f"{options.preset}, {options.time:g} s; RMSE / MAE of energy (meV/atom) and of forces (meV/Å)")
    if options.charges:
        print("With charges; then come dipoles (e·Å) and Born charges (e), where a set has them.")
    for name in options.sets:
        fit_and_test(name, options)


if __name__ == "__main__":
    main()
