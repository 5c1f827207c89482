"""The engine's speed beside NEP, MACE and TorchANI, and how it scales.

    python scripts/benchmark_speed.py DATA FOLDER [--only silicon molecule threads size startup stages]

DATA is as for benchmark_accuracy.py. FOLDER keeps the trained models for the next run. `silicon` and
`molecule` need torchnep, calorine, mace-torch and torchani in the same environment. Set OMP_NUM_THREADS=1.
"""

import argparse
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import numpy as np
import peers
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator

import symmforce
from symmforce.backends.cpu.kernels.profile import Phase
from symmforce.data.neighbors import find_neighbors

FILES = {
    "Si": ("mlearn/Si_train.xyz", "mlearn/Si_test.xyz"),
    "acac": ("acac/train_300K.xyz", "acac/test_MD_300K.xyz"),
}
HOT = {"temperature": 1000, "timestep": 2.0}  # hot enough that lists are rebuilt
NEP_EPOCHS, MACE_SECONDS, OUR_EPOCHS = {"Si": 32, "acac": 12}, 90, 60
Timer = Callable[[], float]  # does a round of work, and returns the seconds for one unit of it


def model_file(options: argparse.Namespace, name: str, preset: str = "balanced") -> Path:
    file = options.folder / f"{name}-{preset}.safetensors"
    if not file.exists():
        symmforce.train(options.data / FILES[name][0], preset=preset, epochs=OUR_EPOCHS).save(file)
    return file


def ours(options: argparse.Namespace, name: str, preset: str = "balanced") -> Calculator:
    return symmforce.SymmForceCalculator(model_file(options, name, preset), device="cpu", threads=1)


def nep(options: argparse.Namespace, name: str) -> Callable[[], Calculator]:
    from calorine.calculators import CPUNEP

    folder = options.folder / f"{name}-nep"
    if not (folder / "nep_best.txt").exists():
        peers.fit_nep(options.data / FILES[name][0], folder, NEP_EPOCHS[name])
    return partial(CPUNEP, str(folder / "nep_best.txt"))


def mace(options: argparse.Namespace) -> Callable[[], Calculator]:
    from mace.calculators import MACECalculator

    file = options.folder / "m.model"
    if not file.exists():
        peers.fit_mace_for((options.data / FILES["Si"][0]).resolve(), options.folder, MACE_SECONDS)
    calculator = MACECalculator(str(file), default_dtype="float32")
    return lambda: calculator


def ani() -> Calculator:
    """ANI-1x, an ensemble of eight, with random weights: the real ones would have to be downloaded."""
    from torchani.arch import Assembler

    parts = Assembler(("H", "C", "N", "O"))
    parts.set_global_cutoff_fn("cosine")
    parts.set_aev_computer(angular="ani1x", radial="ani1x")
    parts.set_atomic_networks(ctor="ani1x")
    parts.set_zeros_as_self_energies()
    return parts.assemble(8).requires_grad_(False).ase()


def crystal(repeat: int) -> Atoms:
    return bulk("Si", a=5.47, cubic=True).repeat(repeat)


def interleaved(timers: dict[str, Timer], rounds: int = 5) -> dict[str, float]:
    """Medians, after one round to warm up."""
    times = [[timer() for timer in timers.values()] for _ in range(rounds + 1)]
    return dict(zip(timers, np.median(times[1:], 0), strict=True))


def replay(calculator: Calculator, start: Atoms, path: list[np.ndarray], calls: int) -> Timer:
    """Force calls through ASE along a trajectory, forth and back."""
    atoms = Atoms(start.numbers, start.positions, cell=start.cell, pbc=start.pbc)
    positions = cycle(path + path[-2:0:-1])
    atoms.calc = calculator

    def timer() -> float:
        started = perf_counter()
        for atoms.positions in islice(positions, calls):
            atoms.get_forces()
        return (perf_counter() - started) / calls

    return timer


def trajectory(model: Path, atoms: Atoms, **options: float) -> list[np.ndarray]:
    states = [symmforce.md(model, atoms, steps=500, **options)]
    for _ in range(200):
        states.append(symmforce.md(model, states[-1], steps=1, timestep=options["timestep"]))
    return [state.positions for state in states]


def race(options: argparse.Namespace, name: str, start: Atoms, path: list, entries: dict[str, tuple]) -> None:
    """Each entry is a maker of calculators, and its calls in a round."""
    test = symmforce.read(options.data / FILES[name][1])[:100]
    times = interleaved({who: replay(make(), start, path, calls) for who, (make, calls) in entries.items()})
    print(f"\n{name}, {len(start)} atoms | µs per call | per atom | force RMSE, meV/Å | time over balanced's")
    for who, seconds in times.items():
        errors = np.concatenate(
            [entries[who][0]().get_forces(atoms.copy()) - atoms.get_forces() for atoms in test]
        )
        rmse = "untrained" if who == "TorchANI" else f"{1000 * np.sqrt(np.mean(errors**2)):.1f}"
        cells = f"{1e6 * seconds:.0f} | {1e6 * seconds / len(start):.2f} | {rmse}"
        print(f"{who} | {cells} | {seconds / times['balanced']:.2f}")


def silicon(options: argparse.Namespace) -> None:
    entries = {preset: (partial(ours, options, "Si", preset), 100) for preset in ("balanced", "fast")}
    entries |= {"NEP": (nep(options, "Si"), 4), "MACE 32x0e": (mace(options), 1)}
    race(options, "Si", crystal(8), trajectory(model_file(options, "Si"), crystal(8), **HOT), entries)


def molecule(options: argparse.Namespace) -> None:
    start = symmforce.read(options.data / FILES["acac"][0])[0]
    torchani = ani()
    entries = {"balanced": (partial(ours, options, "acac"), 2000), "NEP": (nep(options, "acac"), 400)}
    path = trajectory(model_file(options, "acac"), start, temperature=300, timestep=0.5)
    race(options, "acac", start, path, entries | {"TorchANI": (lambda: torchani, 40)})


def dynamics(model: Path, repeat: int, steps: int, **options: object) -> Timer:
    """Seconds per atom and step of `md` on hot silicon, from its first step on."""
    cell, atoms = symmforce.md(model, crystal(2), steps=1000, **HOT), 8 * repeat**3
    start = cell.repeat(repeat // 2)

    def timer() -> float:
        seen = []
        symmforce.md(model, start, steps=steps, progress=seen.append, **HOT, **options)
        return HOT["timestep"] * 0.0864 / seen[-1].ns_per_day / atoms

    return timer


def threads(options: argparse.Namespace) -> None:
    """Two separate simulations at once show what the machine's second core can give at most."""
    one, two = (dynamics(model_file(options, "Si"), 16, 20, threads=n, device="cpu") for n in (1, 2))
    with ThreadPoolExecutor(2) as pool:
        times = interleaved(
            {"one": one, "two": two, "pair": lambda: max(pool.map(lambda _: one(), "ab")) / 2}
        )
    speeds = {name: times["one"] / seconds for name, seconds in times.items()}
    print(f"\n32,768 atoms: two threads {speeds['two']:.2f}× one; two separate runs {speeds['pair']:.2f}×")


def size(options: argparse.Namespace) -> None:
    small, large = (
        dynamics(model_file(options, "Si"), repeat, steps, threads=1, device="cpu")
        for repeat, steps in ((10, 200), (50, 20))
    )
    before, million, after = small(), large(), small()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\nµs per atom: {5e5 * (before + after):.2f} at 8,000 atoms, {1e6 * million:.2f} at 1,000,000")
    print(f"Peak memory of the process: {peak:.2f} GB")


def startup(options: argparse.Namespace) -> None:
    def process(program: str) -> float:
        started = perf_counter()
        subprocess.run([sys.executable, "-c", f"{program}; import os; os._exit(0)"], check=True)
        return perf_counter() - started

    calculator = f"symmforce.SymmForceCalculator({str(model_file(options, 'Si'))!r})"
    force = f"import ase, symmforce; {calculator}.get_forces(ase.Atoms('Si', cell=[3, 3, 3], pbc=True))"
    times = interleaved({"torch": partial(process, "import torch"), "force": partial(process, force)})
    print(f"\nA new process: {times['torch']:.2f} s to import torch, {times['force']:.2f} s to a force")


def stages(options: argparse.Namespace) -> None:
    path = trajectory(model_file(options, "Si"), crystal(8), **HOT)
    matrix = np.ones((1024, 1024), np.float32)
    for preset in ("balanced", "fast"):
        calculator = ours(options, "Si", preset)
        clock = np.zeros(len(Phase) + 1, np.int64)
        calculator.engine.clock = clock
        timer = replay(calculator, crystal(8), path, 200)
        timer()
        clock[:-1] = 0
        seconds, shares = timer(), clock[:-1] / clock[:-1].sum()
        started = perf_counter()
        for _ in range(20):
            matrix @ matrix
        peak = 20 * 2 * 1024**3 / (perf_counter() - started)
        neighbors = len(find_neighbors(calculator.atoms, calculator.model.cutoff)[0]) / 4096
        rate = 4096 * calculator.model.sizes.flops(neighbors) / seconds
        print(
            f"\n{preset}, {neighbors:.0f} neighbours: {rate / 1e9:.0f} GFLOP/s; BLAS reaches {peak / 1e9:.0f}"
        )
        print(", ".join(f"{phase.name.lower()} {shares[phase]:.0%}" for phase in Phase))


def main() -> None:
    cases = {case.__name__: case for case in (size, threads, startup, stages, silicon, molecule)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    for name in options.only:
        cases[name](options)


if __name__ == "__main__":
    main()
