"""A model's melting point, beside the temperatures at which its crystal grows into its liquid and melts.

python -m scripts.answers.melting Si.safetensors Si.cif
"""

import argparse
import logging
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
from ase import Atoms

import symmforce
from symmforce.data.geometry import counts_for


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
    parser.add_argument("model", type=Path)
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
    model = symmforce.load(options.model)
    found = symmforce.melt(model, crystal, precision=options.precision)
    print(found["melting_point"], found["latent_heat"], f"{perf_counter() - began:.0f} s", flush=True)
    by_coexistence(model, crystal, found, options)


if __name__ == "__main__":
    main()
