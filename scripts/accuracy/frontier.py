"""Force error against the time of a force call, for every preset and peer, on silicon and on water.

    OMP_NUM_THREADS=1 python -m scripts.accuracy.frontier DATA FOLDER --deepmd DEEPMD/bin/python

DATA holds mlearn/Si_{train,test}.xyz, DeePMD's example folders water/{train,test} and, for `--sets acac`, the
folder acac. Each contestant trains once, on one core, for about `--time` seconds. FOLDER keeps the models,
so that a second run only times them.
This environment needs torchnep, calorine, mace-torch and symmetrix-xl. DEEPMD is described in
peers_deepmd.py, and without it DPA4C and DeepPot-SE are left out.
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.calculators.singlepoint import SinglePointCalculator

import symmforce
from scripts import peers, peers_deepmd
from scripts.speed.timing import HOT, crystal, interleaved, replay, trajectory
from symmforce.model.architecture import PRESETS

SETS = {
    "Si": ("mlearn/Si_train.xyz", "mlearn/Si_test.xyz"),
    "water": ("water/train", "water/test"),
    "acac": ("acac/train_300K.xyz", "acac/test_MD_300K.xyz"),
}
PEERS = {
    "nep": "NEP",
    "mace": "MACE 32x0e",
    "symmetrix": "MACE in Symmetrix",
    "dpa4c": "DPA4C",
    "se": "DeepPot-SE, compressed",
}
TRAINED_AS = {"symmetrix": "mace"}  # It runs that contestant's model.
TEST_FRAMES, ROUND_SECONDS = 40, 0.4


class Result(NamedTuple):
    training: float  # seconds
    rmse: float  # meV/Å
    cost: float  # µs per atom and call


def converted(source: Path, file: Path) -> Path:
    """The frames as extended XYZ, which every contestant reads."""
    if not file.exists():
        frames = symmforce.read(source)
        for atoms in frames:
            atoms.calc = SinglePointCalculator(atoms, **atoms.calc.results)
        file.parent.mkdir(parents=True, exist_ok=True)
        ase.io.write(file, frames)
    return file


def fit(who: str, train: Path, folder: Path, options: argparse.Namespace) -> float:
    """Leave a model in `folder`, and return the seconds of the run that made it."""
    if who in PRESETS:
        # The first fit compiles the kernels, which a user waits for only once.
        run = partial(symmforce.train, train, preset=who, device="cpu", threads=1)
        run(epochs=1)
        started = perf_counter()
        run(time=options.time).save(folder / "model.safetensors")
        return perf_counter() - started
    if who == "nep":
        return peers.fit_nep_for(train, folder, options.time)
    if who == "mace":
        return peers.fit_mace_for(train, folder, options.time)
    return peers_deepmd.fit_in(options.deepmd, who, train, folder, options.time)


def trained(who: str, train: Path, options: argparse.Namespace) -> float:
    """The seconds that the model took. Their record is written last, so it marks a finished run."""
    who = TRAINED_AS.get(who, who)
    folder = train.parent / who
    record = folder / "seconds.txt"
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with redirect_stdout(sys.stderr):
            record.write_text(f"{fit(who, train, folder, options):.1f}\n")
    return float(record.read_text())


def load(who: str, folder: Path, options: argparse.Namespace, stack: ExitStack) -> Callable[[], Calculator]:
    """A maker of calculators, since one of NEP's cannot go from one structure to another."""
    if who in PRESETS:
        return partial(symmforce.SymmForceCalculator, folder / "model.safetensors", device="cpu", threads=1)
    if who == "nep":
        from calorine.calculators import CPUNEP

        return partial(CPUNEP, str(folder / "nep_best.txt"))
    if who == "symmetrix":
        from symmetrix import Symmetrix

        return partial(Symmetrix, folder / "m.model", execution_profile="speed")
    if who == "mace":
        from mace.calculators import MACECalculator

        calculator = MACECalculator(str(folder / "m.model"), default_dtype="float32")
    else:
        calculator = stack.enter_context(peers_deepmd.served(options.deepmd, who, folder))
    return lambda: calculator


def force_rmse(make: Callable[[], Calculator], frames: list[Atoms]) -> float:
    errors = np.concatenate([make().get_forces(atoms.copy()) - atoms.get_forces() for atoms in frames])
    return 1000 * float(np.sqrt(np.mean(errors**2)))


def race(name: str, options: argparse.Namespace) -> dict[str, Result]:
    folder = options.folder.resolve() / name
    train, test = (
        converted(options.data / source, folder / file)
        for source, file in zip(SETS[name], ("train.xyz", "test.xyz"), strict=True)
    )
    seconds = {who: trained(who, train, options) for who in options.only}
    frames = ase.io.read(test, ":")
    frames = frames[:: -(-len(frames) // TEST_FRAMES)]

    # All follow one trajectory of the default preset, so that those who keep neighbour lists must renew them.
    trained("balanced", train, options)
    start, conditions = crystal(5), HOT
    if name != "Si":
        start = frames[0].repeat((2, 1, 1)) if name == "water" else frames[0]
        conditions = {"temperature": 300, "timestep": 0.5}
    path = trajectory(folder / "balanced" / "model.safetensors", start, **conditions)

    with ExitStack() as stack:
        timers, errors = {}, {}
        for who in options.only:
            make = load(who, folder / TRAINED_AS.get(who, who), options, stack)
            errors[who], calculator = force_rmse(make, frames), make()
            probe = replay(calculator, start, path, 1)
            calls = max(1, round(ROUND_SECONDS / min(probe() for _ in range(3))))
            timers[who] = replay(calculator, start, path[3:], calls)
        times = interleaved(timers)

    results = {who: Result(seconds[who], errors[who], 1e6 * times[who] / len(start)) for who in options.only}
    print(f"\n{name}: errors on {len(frames)} test frames, times on {len(start):,} atoms\n")
    print("| Model | Training, s | Force RMSE, meV/Å | µs per atom |\n| --- | --- | --- | --- |")
    for who, (training, rmse, cost) in results.items():
        print(f"| {PEERS.get(who, who)} | {training:.0f} | {rmse:.1f} | {cost:.2f} |", flush=True)
    return results


def plot(results: dict[str, dict[str, Result]], output: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(4.5 * len(results), 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        axes.set(title=name, xscale="log", yscale="log")
        axes.set(xlabel="µs per atom and force call, one thread", ylabel="test force RMSE (meV/Å)")
        for label, group, style in (("SymmForce", PRESETS, "o-"), ("peers", PEERS, "s")):
            points = [(rows[who].cost, rows[who].rmse) for who in group if who in rows]
            axes.plot(*np.reshape(points, (-1, 2)).T, style, markersize=5, label=label)
        for who, row in rows.items():
            height = -13 if who in ("balanced", "nep", "mace") else 6  # Neighbouring labels take turns.
            place = {"xytext": (0, height), "textcoords": "offset points", "ha": "center", "fontsize": 8}
            axes.annotate(PEERS.get(who, who), (row.cost, row.rmse), **place)
        axes.margins(0.15)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    panels[0].legend(fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "frontier"}):
        figure.savefig(output, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--time", type=float, default=150, help="seconds of training for each contestant")
    parser.add_argument("--deepmd", type=Path, metavar="PYTHON", help="a Python that has deepmd-kit")
    parser.add_argument("--plot", type=Path, default=Path("docs/frontier.svg"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["Si", "water"])
    parser.add_argument("--only", nargs="+", choices=[*PRESETS, *PEERS])
    options = parser.parse_args()
    available = [who for who in (*PRESETS, *PEERS) if options.deepmd or who not in peers_deepmd.MODELS]
    options.only = options.only or available
    if set(options.only) - set(available):
        parser.error("DPA4C and DeepPot-SE need --deepmd")
    torch.set_num_threads(1)
    plot({name: race(name, options) for name in options.sets}, options.plot)


if __name__ == "__main__":
    main()
