"""The processor's seconds for each command, on a small and on a large input.

    python -m scripts.speed.commands DATA FOLDER [--only md analyze] [--profile]

Set PYTHONPATH to another checkout to time that one. `--profile` leaves each command's profile in FOLDER.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import ase.io
from ase.build import bulk

PREPARATION = "train {data}/mlearn/Mo_train.xyz -o Mo.safetensors --epochs 60"
COMMANDS = {
    "inspect": ("{data}/mlearn/Mo_test.xyz", "{data}/many-elements/train.xyz"),
    "train": (
        "{data}/mlearn/Mo_test.xyz -o small.safetensors --epochs 5",
        "{data}/BaTiO3/train.xyz -o large.safetensors --epochs 5",
    ),
    "test": ("Mo.safetensors {data}/mlearn/Mo_test.xyz", "large.safetensors {data}/BaTiO3/train.xyz"),
    "predict": ("Mo.safetensors small.xyz -o found.xyz", "Mo.safetensors large.xyz -o found.xyz"),
    "md": (
        "Mo.safetensors small.xyz -o small-run.xyz --temperature 1500 --steps 20000",
        "Mo.safetensors large.xyz -o large-run.xyz --temperature 1500 --steps 200 --interval 10",
    ),
    "analyze": ("small-run.xyz", "large-run.xyz"),
    "select": (
        "Mo.safetensors small-run.xyz -n 5 -o picked.xyz",
        "Mo.safetensors large-run.xyz -n 5 -o picked.xyz",
    ),
    "relax": ("Mo.safetensors small.xyz -o relaxed.xyz", "Mo.safetensors large.xyz -o relaxed.xyz"),
    "properties": ("Mo.safetensors unit.xyz",),
    "barrier": ("Mo.safetensors 3-a.xyz 3-b.xyz", "Mo.safetensors 7-a.xyz 7-b.xyz"),
    "export": ("Mo.safetensors -o Mo.so",),
}


def write_structures(folder: Path) -> None:
    unit = bulk("Mo", a=3.17, cubic=True)
    unit.write(folder / "unit.xyz")
    for name, copies in ("small", 3), ("large", 22):
        atoms = unit.repeat(copies)
        atoms.rattle(0.05, seed=0)
        atoms.write(folder / f"{name}.xyz")
    for copies in 3, 7:
        for end, vacancy in ("a", 0), ("b", 1):
            atoms = unit.repeat(copies)
            del atoms[vacancy]
            ase.io.write(folder / f"{copies}-{end}.xyz", atoms)


def seconds_of(command: str, options: argparse.Namespace, profile: str | None = None) -> str:
    words = command.format(data=options.data.resolve()).split()
    words += ["--overwrite"] * (words[0] not in ("inspect", "test"))
    profiler = ["-m", "cProfile", "-o", profile] if profile else []
    before = os.times()
    done = subprocess.run(
        [sys.executable, *profiler, "-m", "symmforce", *words],
        cwd=options.folder,
        capture_output=True,
        text=True,
    )
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return done.stderr.splitlines()[-1] if done.returncode else f"{seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    write_structures(options.folder)
    if not (options.folder / "Mo.safetensors").exists():
        seconds_of(PREPARATION, options)
    for name in options.only:
        times = [
            seconds_of(f"{name} {arguments}", options, f"{name}-{size}.prof" if options.profile else None)
            for size, arguments in zip(("small", "large"), COMMANDS[name], strict=False)
        ]
        print(name, *times, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
