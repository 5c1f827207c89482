"""8,000 Si atoms in LAMMPS, beside `symmforce md`, SNAP and Tersoff.

    OMP_NUM_THREADS=1 python scripts/benchmark_lammps.py MODEL POTENTIALS

MODEL is of silicon. POTENTIALS is LAMMPS's folder of that name, for Si.tersoff and Si_Zuo_JPCA2020.snap*.
`lmp` and `mpirun` must be on PATH, and `lmp` able to import symmforce.
"""

import argparse
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmark_speed import HOT, dynamics, interleaved

from symmforce.interfaces.lammps_export import export

ATOMS = 8000
INPUT = """
units metal
newton on
lattice diamond 5.47
region box block 0 10 0 10 0 10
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
"""


def lammps(folder: Path, style: str, ranks: int, steps: int, details: list[str]) -> float:
    """Seconds per atom and step."""
    settings = {"start": 2 * HOT["temperature"], "kelvin": HOT["temperature"], "warm_up": steps // 4}
    text = INPUT.format(style=style, steps=steps, picoseconds=HOT["timestep"] / 1000, **settings)
    (folder / "in").write_text(text)
    command = ["mpirun", "-np", str(ranks), "lmp", "-in", "in"]
    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    last = log[log.rindex("Loop time of") :]
    details[:] = [f"{name} {share}%" for name, share in re.findall(r"^(\w+) +\|.*\| *([\d.]+)$", last, re.M)]
    details += [f"{float(re.findall(r'Nghost: +([0-9.]+)', last)[0]):.0f} ghosts"]
    return float(last.split()[3]) / steps / ATOMS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("potentials", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    snap, tersoff = (options.potentials.resolve() / name for name in ("Si_Zuo_JPCA2020", "Si.tersoff"))
    with tempfile.TemporaryDirectory() as folder:
        ours = "\n".join(export(options.model, Path(folder, "model.lammps")).splitlines()[-2:])
        cases = {
            "LAMMPS, one rank": (ours, 1, 80),
            "LAMMPS, two ranks": (ours, 2, 80),
            "SNAP": (f'pair_style snap\npair_coeff * * "{snap}.snapcoeff" "{snap}.snapparam" Si', 1, 2),
            "Tersoff": (f'pair_style tersoff\npair_coeff * * "{tersoff}" Si', 1, 80),
        }
        details: dict[str, list[str]] = {name: [] for name in cases}
        timers = {name: partial(lammps, Path(folder), *case, details[name]) for name, case in cases.items()}
        own = dynamics(options.model, 10, 80, threads=1, device="cpu")
        times = interleaved({"symmforce md": own} | timers, options.rounds)
    for name, seconds in times.items():
        ratio = seconds / times["LAMMPS, one rank"]
        print(
            f"{name}: {1e6 * seconds:.2f} µs per atom and step, {ratio:.2f}× one rank's;",
            *details.get(name, []),
        )


if __name__ == "__main__":
    main()
