"""Hot silicon in LAMMPS, beside `symmforce md`, SNAP and Tersoff, and the memory that a rank takes.

    OMP_NUM_THREADS=1 python -m scripts.speed.pair_style LAMMPS_SOURCE POTENTIALS MODEL...

Each MODEL is of silicon. POTENTIALS is LAMMPS's folder with Si.tersoff and Si_Zuo_JPCA2020.snap*.
`lmp`, `mpirun` and `mpicxx` must be on PATH.
"""

import argparse
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from scripts.speed.timing import HOT, dynamics, interleaved
from symmforce.workflows.export import export, export_plugin

CELLS, STEPS = 10, 80  # 8,000 atoms
NO_FORCES = "pair_style zero 1.0\npair_coeff * *"
INPUT = """
plugin load ./symmforceplugin.so
units metal
lattice diamond 5.47
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 28.085
{style}
neighbor 0.8 bin
velocity all create {start} 1
timestep {picoseconds}
fix move all nve
fix heat all langevin {kelvin} {kelvin} 0.1 1
run {warm_up}
run {steps}
info memory
"""


def run(folder: Path, style: str, ranks: int, steps: int, cells: int = CELLS) -> str:
    """The log of the timed steps."""
    kelvin, picoseconds = HOT["temperature"], HOT["timestep"] / 1000
    conditions = {"start": 2 * kelvin, "kelvin": kelvin, "picoseconds": picoseconds, "warm_up": steps // 4}
    (folder / "in").write_text(INPUT.format(style=style, steps=steps, cells=cells, **conditions))
    command = ["mpirun", "-np", str(ranks), "lmp", "-in", "in"]
    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    return log[log.rindex("Loop time of") :]


def seconds_per_atom(folder: Path, style: str, ranks: int, steps: int, details: list[str]) -> float:
    log = run(folder, style, ranks, steps)
    details[:] = [f"{name} {share}%" for name, share in re.findall(r"^(\w+) +\|.*\| *([\d.]+)$", log, re.M)]
    details += [f"{float(re.findall(r'Nghost: +([0-9.]+)', log)[0]):.0f} ghosts"]
    return float(log.split()[3]) / steps / (8 * CELLS**3)


def megabytes(folder: Path, style: str, cells: int) -> float:
    return float(re.findall(r"Maximum resident set size: ([\d.]+)", run(folder, style, 1, 1, cells))[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("potentials", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    snap, tersoff = (options.potentials.resolve() / name for name in ("Si_Zuo_JPCA2020", "Si.tersoff"))
    peers = {
        "SNAP": (f'pair_style snap\npair_coeff * * "{snap}.snapcoeff" "{snap}.snapparam" Si', 1, 2),
        "Tersoff": (f'pair_style tersoff\npair_coeff * * "{tersoff}" Si', 1, STEPS),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        export_plugin(folder / "symmforceplugin.so", options.source)
        for model in options.models:
            export(model, folder / "model.so", overwrite=True)
            ours = "pair_style symmforce model.so\npair_coeff * * Si"
            cases = {"one rank": (ours, 1, STEPS), "two ranks": (ours, 2, STEPS), **peers}
            details: dict[str, list[str]] = {name: [] for name in cases}
            timers = {name: partial(seconds_per_atom, folder, *cases[name], details[name]) for name in cases}
            own = dynamics(model, CELLS, STEPS, threads=1, device="cpu")
            times = interleaved({"symmforce md": own} | timers, options.rounds)
            print(model.name)
            for name, seconds in times.items():
                figures = f"{1e6 * seconds:.2f} µs per atom and step, {seconds / times['one rank']:.2f}×"
                print(f"  {name}: {figures} one rank's;", *details.get(name, []))
            beyond = megabytes(folder, ours, 5) - megabytes(folder, NO_FORCES, 5)
            print(f"  1,000 atoms: {beyond:.0f} MB beyond LAMMPS's own")
            print(f"  10⁶ atoms: {megabytes(folder, ours, 50):.0f} MB in all", flush=True)


if __name__ == "__main__":
    main()
