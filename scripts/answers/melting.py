"""Melting points against coexistence: that of an EAM teacher in LAMMPS, or that of the same model.

python -m scripts.answers.melting eam Cu01.eam.alloy Cu.cif     # learn from it, and run it in `lmp`
python -m scripts.answers.melting model Si.safetensors Si.cif   # melt, and coexistence of the model
"""

import argparse
import logging
import re
import subprocess
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from ase import Atoms
from ase.calculators.eam import EAM

import symmforce
from symmforce.data.geometry import counts_for

COEXISTENCE = """
units metal
lattice fcc {a}
region box block 0 6 0 6 0 16
create_box 1 box
create_atoms 1 box
pair_style eam/alloy
pair_coeff * * {file} {symbol}
timestep 0.005
thermo 100000
velocity all create {kelvin} 1
fix all all npt temp {kelvin} {kelvin} 0.1 iso 0 0 1
run 1000
unfix all
region half block INF INF INF INF 8 INF
group half region half
fix half half npt temp {hot} {hot} 0.1 z 0 0 1 dilate half
run 800
fix half half npt temp {kelvin} {kelvin} 0.1 z 0 0 1 dilate half
run 400
unfix half
fix all all npt temp {kelvin} {kelvin} 0.1 aniso 0 0 1
run 400
unfix all
fix all all nph aniso 0 0 1
run 6000
variable kelvin equal temp
fix mean all ave/time 10 1200 20600 v_kelvin
run 12000
print "coexistence $(f_mean)"
"""


def by_lammps(file: Path, crystal: Atoms, kelvin: float) -> float:
    """The temperature that an fcc metal and its liquid settle at, at constant enthalpy."""
    a = (4 * crystal.cell.volume / len(crystal)) ** (1 / 3)
    script = COEXISTENCE.format(a=a, file=file, symbol=crystal[0].symbol, kelvin=kelvin, hot=2 * kelvin)
    printed = subprocess.run(
        ["lmp", "-log", "none"], input=script, capture_output=True, text=True, check=True
    )
    return float(re.findall(r"^coexistence (\S+)", printed.stdout, re.M)[-1])


def by_coexistence(
    model: symmforce.Potential, crystal: Atoms, found: dict, options: argparse.Namespace
) -> None:
    """Half of a long cell is melted. Below the melting point the crystal grows, and the energy falls."""
    kelvin, md = found["melting_point"]["value"], partial(symmforce.md, model, timestep=options.timestep)
    block = crystal.repeat(counts_for(crystal, 200))
    volumes = []
    md(
        block,
        steps=2000,
        temperature=kelvin,
        pressure=0,
        progress=lambda now: volumes.append(now.latest.volume_A3),
    )
    block.set_cell(block.cell * (np.mean(volumes[-len(volumes) // 2 :]) / block.cell.volume) ** (1 / 3), True)
    atoms = block.repeat((1, 1, 3))
    is_liquid = atoms.get_scaled_positions()[:, 2] > 0.499
    atoms.positions[is_liquid, 2] += (
        found["volume_change"]["value"] / 100 * (atoms.positions[is_liquid, 2] - atoms.cell[2, 2] / 2)
    )
    atoms.cell[2, 2] *= 1 + found["volume_change"]["value"] / 200
    atoms.arrays["move_mask"] = is_liquid
    atoms = md(atoms, steps=1500, temperature=1.8 * kelvin, on_uncertain="warn")
    atoms.arrays["move_mask"], atoms.constraints = is_liquid, []
    atoms = md(atoms, steps=500, temperature=kelvin)
    atoms.constraints = []
    for share in (1 - options.bracket, 1 + options.bracket):
        rows = []
        conditions = {"temperature": share * kelvin, "pressure": 0, "cell": "axes", "steps": options.steps}
        md(
            atoms,
            progress=lambda now, rows=rows: rows.append((now.latest.time_fs, now.latest.potential_eV)),
            **conditions,
        )
        times, energies = np.transpose(rows[len(rows) // 10 :])
        melted = np.polyfit(times, energies, 1)[0] * np.ptp(times) / found["latent_heat"]["value"]
        print(
            f"  at {share * kelvin:.0f} K, {melted:+.0f} of {len(atoms)} atoms melt "
            f"in {np.ptp(times) / 1000:.0f} ps",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["eam", "model"])
    parser.add_argument("file", type=Path)
    parser.add_argument("crystal", type=Path, help="with a rectangular cell")
    parser.add_argument("--precision", type=float)
    parser.add_argument(
        "--bracket", type=float, default=0.02, help="of coexistence, around the melting point"
    )
    parser.add_argument("--steps", type=int, default=20_000, help="of coexistence")
    parser.add_argument("--timestep", type=float, default=4, help="of coexistence, in fs")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)7d ms  %(message)s")
    crystal = symmforce.read(options.crystal)[-1]
    began = perf_counter()
    if options.case == "eam":
        teacher = partial(EAM, potential=str(options.file.absolute()))
        record = symmforce.learn(crystal, teacher, task="melt", precision=options.precision).metadata[
            "learning"
        ]
        found = record["answer"]
        print(f"{record['stopped']} at {record['labels']} labels")
    else:
        model = symmforce.load(options.file)
        found = symmforce.melt(model, crystal, precision=options.precision)
    print(found["melting_point"], found["latent_heat"], f"{perf_counter() - began:.0f} s", flush=True)
    if options.case == "eam":
        print(f"  LAMMPS: {by_lammps(options.file, crystal, found['melting_point']['value']):.0f} K")
    else:
        by_coexistence(model, crystal, found, options)


if __name__ == "__main__":
    main()
