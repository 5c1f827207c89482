"""What `learn`, `md` and `analyze` give with their defaults, beside LAMMPS's own dynamics of the teacher.

    python -m scripts.answers.dynamics FOLDER [--only CuZr CdTe]

It needs `lammps[mpi]`. `md` takes a twin wherever one pays. FOLDER keeps the models.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc111, molecule
from ase.calculators.calculator import Calculator
from ase.constraints import FixAtoms
from ase.spacegroup import crystal

import symmforce
from scripts.teachers import lammps_teacher
from symmforce.data.geometry import filled_directions
from symmforce.options.dynamics import DynamicsOptions
from symmforce.training.twin_file import Twin

BLOCKS = 8  # of LAMMPS's run, which give its errors
SAMPLES = 100  # in a block
SETTLING = 0.1  # of a run


class Case(NamedTuple):
    start: Callable[[], Atoms]
    style: str
    coefficients: str  # the potential's file, and then its elements
    temperature: float
    pressure: float | None
    timestep: float  # fs, of LAMMPS
    picoseconds: float
    learning_steps: int = 10_000  # A soft fluid needs more to reach its density.
    # In fs. The default would take 100 ps to bring methane to its density.
    barostat_time: float = DynamicsOptions.barostat_time


def copper_zirconium() -> Atoms:
    return bulk("CuZr", "cesiumchloride", a=3.35).repeat(4)


def zinc_blende() -> Atoms:
    return bulk("CdTe", "zincblende", a=6.5, cubic=True).repeat((3, 3, 2))


def cristobalite() -> Atoms:
    cell = crystal("SiO", [(0, 0, 0), (0.125, 0.125, 0.125)], spacegroup=227, cellpar=[7.16] * 3 + [90] * 3)
    return cell.repeat((2, 2, 1))


def tungsten() -> Atoms:
    return bulk("W", a=3.2, cubic=True).repeat(4)


def silicon_carbide() -> Atoms:
    return bulk("SiC", "zincblende", a=4.2, cubic=True).repeat((3, 2, 2))


def methane() -> Atoms:
    sites = bulk("C", "fcc", a=6.3, cubic=True).repeat(2)
    atoms = Atoms(cell=sites.cell, pbc=True)
    for site in sites.positions:
        atoms += Atoms("CH4", molecule("CH4").positions + site)
    return atoms


def adatom() -> Atoms:
    slab = fcc111("Ni", (4, 4, 3), a=3.52, vacuum=7, orthogonal=True, periodic=True)
    add_adsorbate(slab, "Cu", 2.0, "fcc")
    return Atoms(slab.numbers, slab.positions, cell=slab.cell, pbc=True, constraint=FixAtoms(range(16)))


CASES = {
    "CuZr": Case(copper_zirconium, "eam/fs", "CuZr_mm.eam.fs Cu Zr", 2000, 0.0, 2, 200),
    "CdTe": Case(zinc_blende, "sw", "CdTe.sw Cd Te", 2500, 1.0, 2, 300),
    "silica": Case(cristobalite, "vashishta", "SiO.1997.vashishta Si O", 4500, None, 1, 100),
    "methane": Case(methane, "airebo 2.0", "CH.airebo C H", 200, None, 0.5, 60),
    "adatom": Case(adatom, "eam/alloy", "CuNi.eam.alloy Ni Cu", 500, None, 4, 3000),
    "soft-CdTe": Case(zinc_blende, "sw", "CdTe.sw Cd Te", 2500, 0.1, 2, 300),
    "W": Case(tungsten, "eam/alloy", "W_zhou.eam.alloy W", 3000, 0.0, 2, 100),
    "SiC": Case(silicon_carbide, "tersoff", "SiC_Erhart-Albe.tersoff Si C", 1000, 50.0, 1, 50),
    "soft-methane": Case(methane, "airebo 2.0", "CH.airebo C H", 200, 0.03, 0.5, 200, 100_000, 50),
}


def teacher_of(case: Case) -> Calculator:
    return lammps_teacher(case.style, *case.coefficients.split())


def by_lammps(case: Case) -> dict[str, tuple[float, float]]:
    """Return each figure and its error, under Nosé and Hoover's thermostat and barostat."""
    atoms, kelvin = case.start(), case.temperature
    atoms.rattle(0.02)
    atoms.calc = teacher_of(case)
    atoms.get_potential_energy()
    program = atoms.calc.lmp
    fixed = len(atoms.constraints[0].index) if atoms.constraints else 0
    barostat = "" if case.pressure is None else f"iso {1e4 * case.pressure} {1e4 * case.pressure} 1"
    interval = round(1000 * case.picoseconds / case.timestep / BLOCKS / SAMPLES)
    program.commands_string(f"""
        neigh_modify delay 0 every 1 check yes
        group moving id > {fixed}
        velocity moving create {2 * kelvin} 1 mom yes
        fix bath moving {"npt" if barostat else "nvt"} temp {kelvin} {kelvin} 0.2 {barostat}
        compute_modify bath_temp extra/dof {0 if fixed else 3}
        timestep {case.timestep / 1000}
        compute unwrapped all property/atom xu yu zu
        thermo_style custom pe density
        run {round(SETTLING * interval * BLOCKS * SAMPLES)}
    """)
    means, places = [], []
    for _ in range(BLOCKS * SAMPLES):
        program.command(f"run {interval} post no")
        means.append((program.get_thermo("pe"), program.get_thermo("density")))
        places.append(np.reshape(program.gather("c_unwrapped", 1, 3), (-1, 3)))
    energies, densities = np.reshape(means, (BLOCKS, SAMPLES, 2)).mean(1).T
    by_block = {"potential_energy": energies, "density": densities}
    places = np.reshape(places, (BLOCKS, SAMPLES, -1, 3))
    early, late = (np.square(places[:, lag:] - places[:, :-lag]).sum(3).mean(1) for lag in (4, 12))
    directions = filled_directions(atoms).sum()
    slopes = (late - early) / (2 * directions * 8 * interval * case.timestep / 1000)  # Å²/ps
    for symbol in set(atoms.symbols):
        by_block[f"diffusion of {symbol}"] = slopes[:, atoms.symbols == symbol].mean(1)
    return {name: (each.mean(), each.std(ddof=1) / BLOCKS**0.5) for name, each in by_block.items()}


def by_symmforce(case: Case, path: Path) -> tuple[dict[str, tuple[float, float]], int]:
    """Return each figure with its error, and the inner steps."""
    conditions = {"temperature": case.temperature, "pressure": case.pressure}
    if case.pressure is not None:
        conditions["barostat_time"] = case.barostat_time
    start, model = case.start(), path.with_suffix(".safetensors")
    start.rattle(0.02)
    if not model.exists():
        symmforce.learn(
            start, teacher_of(case), model, steps=case.learning_steps, overwrite=True, **conditions
        )
    rows = []
    start = symmforce.md(model, start, steps=3000, progress=lambda now: rows.append(now.latest), **conditions)
    steps = round(1000 * case.picoseconds * rows[-1].step / rows[-1].time_fs)
    try:
        symmforce.md(model, start, path, steps=steps, overwrite=True, **conditions)
    except symmforce.UncertaintyError as stop:
        print(f"{path.stem} is analysed up to where the guard stopped it, {stop}")
    found = symmforce.analyze(path)
    figures = {name: found[name] for name in ("potential_energy", "density")}
    figures |= {f"diffusion of {symbol}": value for symbol, value in found["diffusion"].items()}
    twin = path.with_suffix(".twin.safetensors")
    inner_steps = Twin.load(twin).trial.inner_steps if twin.exists() else 1
    return {name: (each["value"], each["error"]) for name, each in figures.items()}, inner_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    for name in options.only:
        ours, inner_steps = by_symmforce(CASES[name], options.folder / f"{name}.xyz")
        theirs = by_lammps(CASES[name])
        print(f"{name}, with {inner_steps} inner steps")
        for figure, (value, error) in ours.items():
            other, other_error = theirs.get(figure, (np.nan, np.nan))
            print(f"  {figure}: {value or 0:.5g} ± {error or 0:.2g}, for {other:.5g} ± {other_error:.2g}")


if __name__ == "__main__":
    main()
