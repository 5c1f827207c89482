"""`properties` of Si and Mo beside PBE, and `relax` beside ASE's optimisers.

    python -m scripts.answers.crystals properties SILICON_MODEL MOLYBDENUM_MODEL
    python -m scripts.answers.crystals relax

OMP_NUM_THREADS sets the cores.
"""

import argparse
from pathlib import Path
from time import process_time

import numpy as np
from ase.build import bulk
from ase.filters import FrechetCellFilter, UnitCellFilter
from ase.optimize import BFGS, FIRE, LBFGS

import symmforce

# The values are derived from published PBE calculations.
# [1] Zuo et al., J. Phys. Chem. A 124, 731 (2020), in materialsvirtuallab/mlearn: the unstrained cells,
#     central differences of Si's stress at ±2% strain, and the relaxed slabs. Most are training frames.
# [2] phonopy/phono3py at 2dc8200a, example/Si-PBE (VASP, 64 atoms, 300 eV, a = 5.466 Å): frequencies computed
#     with phonopy from the first displacement in FORCES_FC3.
# [3] As tabulated by Liu et al., Modelling Simul. Mater. Sci. Eng. 32, 085018 (2024).
# The sheared Si frames of [1] are unrelaxed and give C44 = 99 GPa. Relaxing their forces against the Γ mode
# of [2] takes off 25 GPa. All four moduli agree, to the GPa, with the DFT columns of Tables 2 and 3 in
# Zongo et al., npj Comput. Mater. 10, 218 (2024).
PBE = {
    "Si": {
        "a": [5.469],  # [1]
        "C11, C12, C44, B": [153, 57, 74, 89],  # [1] and [2]
        "surfaces": [np.nan, 1.51, 1.51],  # [1], whose (100) is reconstructed
        "G": [15.09],  # [2], as are the next
        "X": [4.40, 12.05, 13.42],
        "L": [3.33, 11.13, 12.02, 14.33],
    },
    "Mo": {
        "a": [3.168],
        "C11, C12, C44, B": [472, 158, 106, 263],
        "surfaces": [3.20, 2.82, 2.97],
    },  # [1], [3], [1]
}


def properties(options: argparse.Namespace) -> None:
    for path in options.models:
        (element,) = symmforce.load(path).elements
        began = process_time()
        found = symmforce.properties(path, bulk(element))
        print(f"{element}: {process_time() - began:.1f} s of CPU; outside the data: {found['outside_data']}")
        elastic = np.array(found["elastic"])
        figures = {
            "a": [found["conventional_cell"]["a"]],
            "C11, C12, C44, B": [*elastic[[0, 0, 3], [0, 1, 3]], found["bulk_modulus"]],
            "surfaces": [surface["energy"] for surface in found["surfaces"].values()],
            "vacancy": [found["vacancy_energy"]],
            "expansion at 300 K, 10⁻⁶/K": [1e6 * found["thermal_expansion"]["linear_coefficient"][30]],
        }
        figures |= {
            name: np.unique(np.round(values, 2))
            for name, values in found["phonons"]["special_points"].items()
        }
        for name, values in figures.items():
            print(f"  {name}: {np.round(values, 3).tolist()}; PBE {PBE[element].get(name, '-')}")


def relax(options: argparse.Namespace) -> None:
    """Strained and rattled cells of 4 or 8 atoms of CuAgAu, with the cell free. ASE takes a sample."""
    model = symmforce.train(Path(__file__).parents[2] / "data" / "CuAgAu.xyz", epochs=40)
    rng, frames = np.random.default_rng(0), []
    for index in range(options.count):
        atoms = bulk("Cu", a=3.95, cubic=True).repeat((1, 1, 1 + index % 2))
        atoms.numbers = rng.choice([29, 47, 79], len(atoms))
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(0.08, rng=rng)
        frames.append(atoms)
    symmforce.relax(model, frames[:2], cell="full")
    began = process_time()
    relaxed = symmforce.relax(model, frames, cell="full", fmax=options.fmax)
    ours = (process_time() - began) / len(frames)
    steps, converged = (
        np.mean([atoms.info[key] for atoms in relaxed]) for key in ("relax_steps", "converged")
    )
    print(f"relax: {1000 * ours:.2f} ms and {steps:.1f} steps for each; {converged:.1%} converge")
    calculator = symmforce.SymmForceCalculator(model)
    calculator.get_forces(frames[0])
    for optimizer, cell_filter in (
        (BFGS, FrechetCellFilter),
        (LBFGS, UnitCellFilter),
        (BFGS, UnitCellFilter),
        (FIRE, UnitCellFilter),
    ):
        began, gaps = process_time(), []
        for start, found in zip(frames[: options.sample], relaxed, strict=False):
            atoms = start.copy()
            atoms.calc = calculator
            optimizer(cell_filter(atoms), logfile=None).run(options.fmax, 1000)
            gaps.append(1000 * (found.get_potential_energy() - atoms.get_potential_energy()) / len(atoms))
        ratio = (process_time() - began) / len(gaps) / ours
        name = f"{optimizer.__name__} on {cell_filter.__name__}"
        print(f"{name}: {ratio:.1f}× the time; ours end {min(gaps):.2f} to {max(gaps):.2f} meV/atom higher")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = {action.__name__: action for action in (properties, relax)}
    parser.add_argument("action", choices=actions)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--count", type=int, default=1000, help="crystals to relax")
    parser.add_argument("--sample", type=int, default=60, help="of them that ASE relaxes")
    parser.add_argument("--fmax", type=float, default=0.01)
    options = parser.parse_args()
    actions[options.action](options)


if __name__ == "__main__":
    main()
