"""Dynamics of water on one thread and on two, and the share of a step that no second thread can help with.

    python -m scripts.speed.threads DATA

Set PYTHONPATH to another checkout to time that one. DATA holds water/train.
"""

import argparse
import warnings
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np

import symmforce
from symmforce.backends.cpu.team import Team

KINDS = {"balanced": {}, "deep": {"preset": "deep"}, "charges": {"charges": True}}


def step_time(model: symmforce.Potential, atoms, threads: int, seconds: float = 1.5) -> float:
    """Seconds for a step, from the reports of progress. The first half is left out."""
    steps, reports = int(seconds / (12e-6 * len(atoms) * (1 + 3 * model.sizes.messages))), []

    def note(now) -> None:
        reports.append((now.latest.step, perf_counter()))

    options = {"temperature": 330, "timestep": 0.5, "on_uncertain": "warn", "interval": steps // 4}
    symmforce.md(model, atoms, steps=steps, threads=threads, progress=note, **options)
    done, times = np.transpose([report for report in reports if report[0] >= steps // 4])
    return (times[-1] - times[0]) / (done[-1] - done[0])


def serial_share(model: symmforce.Potential, atoms, steps: int) -> float:
    """Of the time on one thread: all but the compiled loop's jobs and the search, which are timed on two."""
    shared, marks = [0.0], []

    def timed(method):
        def run(*arguments):
            began = perf_counter()
            method(*arguments)
            shared[0] += perf_counter() - began

        return run

    with patch.multiple(Team, run=timed(Team.run), run_posting=timed(Team.run_posting)):
        options = {"temperature": 330, "timestep": 0.5, "on_uncertain": "warn", "threads": 2}
        symmforce.md(
            model, atoms, steps=steps, progress=lambda _: marks.append((perf_counter(), shared[0])), **options
        )
    whole, in_jobs = np.subtract(marks[-1], marks[0])
    return (whole - in_jobs) / (whole + in_jobs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--models", type=Path, default=Path(), help="where the models are kept")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    frames = symmforce.read(options.data / "water/train")
    print("Model | atoms | µs for an atom on one thread | gain of two | serial share at 41,472 atoms")
    for kind in options.kinds:
        if not (path := options.models / f"water-{kind}.safetensors").exists():
            symmforce.train(frames[::8], time=12, **KINDS[kind]).save(path)
        model = symmforce.load(path)
        for atoms in (frames[0], frames[0].repeat(2)):
            times = np.array(
                [[step_time(model, atoms, threads) for threads in (1, 2)] for _ in range(options.rounds)]
            )
            one, two = times.min(0)
            print(
                kind, len(atoms), f"{1e6 * one / len(atoms):.2f}", f"{one / two:.2f}", sep=" | ", flush=True
            )
        if hasattr(Team, "run_posting"):
            print(
                kind,
                f"{serial_share(model, frames[0].repeat(6), 12 if kind == 'deep' else 40):.1%}",
                sep=" | ",
            )


if __name__ == "__main__":
    main()
