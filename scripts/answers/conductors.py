"""The conductivities that `analyze` gives for LAMMPS's dumps of unlike conductors, with no charges given.

    python -m scripts.answers.conductors FOLDER [--only CaF2 brine]

Each run begins with a minimisation, and dumps wrapped positions. The other route knows the molecules and
their charges, and takes the slope of their centres' displacements between 5 and 15 ps.
"""

import argparse
import warnings
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

import lammps
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.data import atomic_masses, atomic_numbers

import symmforce

FRAME_TIME = 200.0  # fs


class Conductor(NamedTuple):
    units: list[tuple[Atoms, float]]  # the ions or molecules in their places, each with its formal charge
    side: float  # Å
    kelvin: float
    partial_charges: dict[str, float]
    pairs: list[str]  # Buckingham's A, ρ and C, after the two elements
    timestep: float = 2.0  # fs
    frames: int = 300


def ions_of(crystal: Atoms, charges: dict[str, float]) -> list[tuple[Atoms, float]]:
    return [(crystal[[index]], charges[symbol]) for index, symbol in enumerate(crystal.symbols)]


def on_a_grid(kinds: list[tuple[Atoms, float]], side: float) -> list[tuple[Atoms, float]]:
    """Return the units on a cubic grid, with neighbours in the list as neighbours along each axis."""
    count, placed = round(len(kinds) ** (1 / 3)), []
    places = sorted(np.ndindex(count, count, count), key=lambda place: sum(place) % 2)
    for (atoms, charge), place in zip(kinds, places, strict=True):
        placed.append((atoms.copy(), charge))
        placed[-1][0].positions += (np.array(place) + 0.5) * side / count - atoms.get_center_of_mass()
    return placed


def fluorite() -> Conductor:
    crystal, charges = bulk("CaF2", "fluorite", a=5.72, cubic=True).repeat(3), {"Ca": 2, "F": -1}
    pairs = ["Ca F 674.3 0.336 0", "F F 1808 0.293 109.1"]
    return Conductor(ions_of(crystal, charges), 17.16, 1700, charges, pairs)


def zirconia() -> Conductor:
    crystal, rng = bulk("ZrO2", "fluorite", a=5.22, cubic=True).repeat(3), np.random.default_rng(0)
    crystal.symbols[rng.choice(np.flatnonzero(crystal.symbols == "Zr"), 16, replace=False)] = "Y"
    del crystal[rng.choice(np.flatnonzero(crystal.symbols == "O"), 8, replace=False)]
    charges = {"Zr": 4, "Y": 3, "O": -2}
    pairs = ["Zr O 985.87 0.376 0", "Y O 1345.1 0.3491 0", "O O 22764 0.149 27.88"]
    return Conductor(ions_of(crystal, charges), 15.66, 2700, charges, pairs, frames=1000)


def molten_chloride() -> Conductor:
    crystal, charges = bulk("NaCl", "rocksalt", a=6.4, cubic=True).repeat(3), {"Na": 1, "Cl": -1}
    pairs = ["Na Na 424 0.317 0", "Na Cl 1256 0.317 7", "Cl Cl 3488 0.317 72"]
    return Conductor(ions_of(crystal, charges), 19.2, 1400, charges, pairs, 4.0)


def molten_nitrate() -> Conductor:
    angles = 2 * np.pi * np.arange(3) / 3
    nitrate = Atoms("NO3", [[0, 0, 0], *1.27 * np.transpose([np.cos(angles), np.sin(angles), 0 * angles])])
    placed = on_a_grid([(Atoms("Na"), 1)] * 32 + [(nitrate, -1)] * 32, 14.0)
    pairs = ["Na O 3400 0.2387 0", "O O 2700 0.27 0", "Na Na 424 0.317 0", "N O 3000 0.27 0"]
    return Conductor(placed, 14.0, 900, {"Na": 1, "N": 0.95, "O": -0.65}, pairs)


def brine() -> Conductor:
    kinds = [(molecule("H2O"), 0.0)] * 125
    kinds[::21], kinds[10::21] = [(Atoms("K"), 1)] * 6, [(Atoms("Br"), -1)] * 6
    pairs = [
        "O O 230000 0.2 0",
        "O H 50 0.15 0",
        "K O 65000 0.23 15",
        "Br O 90000 0.27 80",
        "K Br 4000 0.335 37",
        "Br H 300 0.25 0",
    ]
    return Conductor(on_a_grid(kinds, 16.2), 16.2, 450, {"K": 1, "Br": -1, "O": -0.82, "H": 0.41}, pairs, 1.0)


def rotor_phase() -> Conductor:
    """In hot lithium sulphate, the anions turn on their sites while lithium flows between them."""
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) * 1.49 / 3**0.5
    sites = bulk("SLi2", "fluorite", a=7.1, cubic=True).repeat(2)
    placed = [
        (Atoms("SO4", [each.position, *corners + each.position]), -2)
        if each.symbol == "S"
        else (sites[[each.index]], 1)
        for each in sites
    ]
    pairs = ["Li O 1400 0.23 0", "O O 2700 0.27 0", "S O 3000 0.28 0", "Li Li 100 0.25 0"]
    return Conductor(placed, 14.2, 1000, {"Li": 0.8, "S": 1.2, "O": -0.7}, pairs)


CASES = {
    "CaF2": fluorite,
    "YSZ": zirconia,
    "NaCl": molten_chloride,
    "NaNO3": molten_nitrate,
    "brine": brine,
    "Li2SO4": rotor_phase,
}


def simulate(conductor: Conductor, dump: Path) -> np.ndarray:
    """Return the unwrapped positions (frames, atoms, 3). Stiff springs join all atoms of each molecule."""
    atoms = sum((each for each, _ in conductor.units), Atoms())
    symbols, starts = (
        list(conductor.partial_charges),
        np.cumsum([0, *(len(each) for each, _ in conductor.units)]),
    )
    bonds = [pair for first, last in pairwise(starts) for pair in combinations(range(first, last), 2)]
    lengths, kinds = np.unique([round(atoms.get_distance(*pair), 2) for pair in bonds], return_inverse=True)
    commands = ["units metal", "atom_style full", f"region box block{f' 0 {conductor.side}' * 3}"]
    commands += [
        f"create_box {len(symbols)} box bond/types {len(lengths) + 1}"
        " extra/bond/per/atom 6 extra/special/per/atom 30"
    ]
    commands += [
        "pair_style buck/coul/long 7.0",
        "pair_coeff * * 0 1 0",
        "kspace_style pppm 1e-4",
        "bond_style harmonic",
    ]
    for atom in atoms:
        place = " ".join(map(str, atom.position))
        commands.append(f"create_atoms {symbols.index(atom.symbol) + 1} single {place} remap yes")
    for number, symbol in enumerate(symbols, 1):
        commands += [f"mass {number} {atomic_masses[atomic_numbers[symbol]]}"]
        commands += [f"set type {number} charge {conductor.partial_charges[symbol]}"]
    for first, second, *numbers in map(str.split, conductor.pairs):
        types = sorted(symbols.index(each) + 1 for each in (first, second))
        commands.append(f"pair_coeff {types[0]} {types[1]} {' '.join(numbers)}")
    commands += [f"bond_coeff {kind} 12 {length}" for kind, length in enumerate([*lengths, 1], 1)]
    commands += [
        f"create_bonds single/bond {kind + 1} {a + 1} {b + 1}"
        for kind, (a, b) in zip(kinds, bonds, strict=True)
    ]
    steps, kelvin = round(FRAME_TIME / conductor.timestep), conductor.kelvin
    commands += [
        f"dump all all custom {steps} {dump} id element x y z",
        f"dump_modify all element {' '.join(symbols)}",
    ]
    commands += [
        "neigh_modify delay 0",
        "minimize 0 0 25 100",
        f"timestep {conductor.timestep / 1000}",
        f"velocity all create {kelvin} 1 mom yes",
    ]
    commands += [f"fix all all nvt temp {kelvin} {kelvin} 0.2", f"run {50 * steps} upto"]
    program, frames = lammps.lammps(cmdargs=["-screen", "none", "-log", "none"]), []
    program.commands_list(commands)
    for _ in range(conductor.frames):
        program.command(f"run {steps} pre no post no")
        images = np.reshape(program.gather_atoms("image", 0, 3), (-1, 3))
        frames.append(np.reshape(program.gather_atoms("x", 1, 3), (-1, 3)) + conductor.side * images)
    program.close()
    return np.array(frames)


def nernst_einstein(conductor: Conductor, positions: np.ndarray) -> float:
    """mS/cm"""
    total, first = 0.0, 0
    masses = np.concatenate([each.get_masses() for each, _ in conductor.units])
    heaviest = masses == masses.max()
    if np.var(positions[:, heaviest] - positions[:, heaviest].mean(1, keepdims=True), 0).mean() < 0.5:
        positions = positions - positions[:, heaviest].mean(1, keepdims=True)  # That is a solid's framework.
    for atoms, charge in conductor.units:
        center = atoms.get_masses() @ positions[:, first : first + len(atoms)] / atoms.get_masses().sum()
        early, late = (np.square(center[lag:] - center[:-lag]).sum(1).mean() for lag in (25, 75))
        total += charge**2 * (late - early) / (6 * 10)
        first += len(atoms)
    return 10 * total * 1e-8 * units._e**2 / (conductor.side**3 * 1e-30 * units._k * conductor.kelvin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    for name in options.only:
        conductor, dump = CASES[name](), options.folder / f"{name}.dump"
        if not dump.with_suffix(".npy").exists():
            np.save(dump.with_suffix(".npy"), simulate(conductor, dump))
        expected = nernst_einstein(conductor, np.load(dump.with_suffix(".npy")))
        found = symmforce.analyze(dump, frame_time=FRAME_TIME, temperature=conductor.kelvin, skip=10)
        ours = found.ionic_conductivity
        text = (
            f"{ours.nernst_einstein.value or np.nan:.0f} ± {ours.nernst_einstein.error or np.nan:.0f}"
            if ours
            else "none"
        )
        print(
            f"{name}: {text} for {expected:.0f} mS/cm;",
            ours and ours.charges,
            list(found.molecules or ()),
            *found.notes,
            flush=True,
        )


if __name__ == "__main__":
    main()
