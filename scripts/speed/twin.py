"""`md` with a twin beside `md` with plain steps: how much faster it is, and whether its figures agree.

    python -m scripts.speed.twin DATA [--only water-deep] [--steps 1.0]

The times are of one thread, with the files. A gain is given for the steps alone, and for the whole call with
the making of the twin. A figure's difference is in units of the two runs' joint error. `--steps` is a factor
on the lengths.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk

import symmforce
from symmforce.results import as_plain
from symmforce.training.twin_file import Twin


class Case(NamedTuple):
    data: str
    training: dict
    temperature: float
    steps: int
    start: Callable[[], Atoms] | None = None  # by default, the first frame of the data
    pressure: float | None = None


def molten_lithium() -> Atoms:
    atoms = bulk("Li", a=3.55, cubic=True).repeat(5)
    atoms.rattle(0.2, seed=0)
    return atoms


CASES = {
    "water-deep": Case("water/train", {"preset": "deep", "epochs": 8}, 330, 60_000),
    "salt-deep": Case("Li6PS5Cl/train.xyz", {"preset": "deep", "epochs": 20}, 800, 24_000),
    "aspirin-deep": Case("aspirin/train.xyz", {"preset": "deep", "epochs": 25}, 300, 300_000),
    "water": Case("water/train", {"epochs": 12}, 330, 120_000),
    "water-charges": Case("water/train", {"charges": True, "epochs": 8}, 330, 60_000),
    "Li": Case("mlearn/Li_train.xyz", {"epochs": 60}, 650, 100_000, molten_lithium, 0.0),
    "Si": Case(
        "mlearn/Si_train.xyz", {"epochs": 80}, 1000, 50_000, lambda: bulk("Si", a=5.48, cubic=True) * 4
    ),
}


def differences(plain: dict, inner: dict) -> dict[str, float]:
    """Curves give the root mean square of their points' differences."""

    def apart(one: dict, other: dict) -> float:
        count = min(np.size(one["value"]), np.size(other["value"]))
        a, b, *errors = (
            np.ravel(each[key])[:count].astype(float) for key in ("value", "error") for each in (one, other)
        )
        counts = np.hypot(*errors) > 1e-3 * np.nanmax(np.hypot(*errors))
        return float(np.sqrt(np.mean(((a - b)[counts] / np.hypot(*errors)[counts]) ** 2)))

    found = {}
    for name in ("temperature", "pressure", "potential_energy", "density", "viscosity", "diffusion", "rdf"):
        one, other = plain.get(name) or {}, inner.get(name) or {}
        parts = [(one, other)] if "value" in one else [(one[key], other[key]) for key in one if key in other]
        known = [pair for pair in parts if all(each.get("error") is not None for each in pair)]
        if known and np.isfinite(worst := max(apart(*pair) for pair in known)):
            found[name] = worst
    return found


def run(name: str, case: Case, options: argparse.Namespace) -> None:
    if not (path := options.models / f"{name}.safetensors").exists():
        symmforce.train(options.data / case.data, threads=1, **case.training).save(path)
    model = symmforce.load(path)
    start = case.start() if case.start else symmforce.read(options.data / case.data)[0]
    settings = {
        "temperature": case.temperature,
        "pressure": case.pressure,
        "threads": 1,
        "on_uncertain": "warn",
    }
    symmforce.md(model, start, steps=4, inner_steps=2, **settings)  # The kernels compile here.
    seconds, figures, marks = [], [], []
    settings |= {"progress": lambda _: marks.append(time.process_time())}
    with tempfile.TemporaryDirectory() as folder:
        for inner_steps in (1, None):
            output, began = Path(folder, f"{inner_steps}.xyz"), time.process_time()
            symmforce.md(
                model,
                start,
                output,
                steps=int(options.steps * case.steps),
                inner_steps=inner_steps,
                **settings,
            )
            seconds.append([marks[-1] - marks[0], time.process_time() - began])
            marks.clear()
            figures.append(as_plain(symmforce.analyze(output)))
        kept = output.with_suffix(".twin.safetensors")
        count = Twin.load(kept).trial.inner_steps if kept.exists() else 1
    peaks = [np.round(each["vibrational_spectrum"].get("peaks", [])).tolist() for each in figures]
    steady, whole = np.divide(*seconds)
    print(
        f"{name}: {count} inner steps, {steady:.2f} and {whole:.2f} times as fast as {seconds[0][1]:.0f} s |",
        ", ".join(f"{key} {value:.1f}" for key, value in differences(*figures).items()),
        f"| peaks {peaks[1]} for {peaks[0]}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", type=Path, default=Path(), help="where the models are kept")
    parser.add_argument("--steps", type=float, default=1.0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.only:
        run(name, CASES[name], options)


if __name__ == "__main__":
    main()
