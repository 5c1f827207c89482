"""Hard simulations that a fitted model must survive.

    python -m scripts.trust.stability DATA [--preset deep] [--seeds 5] [--epochs 60] [--only acac melt]

DATA holds acac/train_300K.xyz, aspirin/train.xyz, water/train and mlearn/{Si,Mo}_train.xyz. Each seed trains
a model of its own, and starts its own dynamics. The structure search uses the first seed's model.
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.data import covalent_radii
from ase.filters import UnitCellFilter
from ase.md.bussi import Bussi
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS

import symmforce
from symmforce.data.neighbors import find_neighbors


def run_hot(atoms: Atoms, kelvin: float, femtoseconds: float, steps: int, watch: Callable, seed: int) -> None:
    rng = np.random.default_rng(seed)
    atoms.set_momenta(
        rng.normal(size=(len(atoms), 3)) * np.sqrt(units.kB * kelvin * atoms.get_masses())[:, None]
    )
    atoms.set_velocities(atoms.get_velocities() - atoms.get_momenta().sum(0) / atoms.get_masses().sum())
    dynamics = Bussi(atoms, femtoseconds * units.fs, kelvin, taut=100 * units.fs, rng=rng)
    dynamics.attach(watch, interval=10)
    dynamics.run(steps)


def shortest_distance(atoms: Atoms) -> float:
    return float(np.linalg.norm(find_neighbors(atoms, 3.0)[2], axis=1).min(initial=3.0))


def molecule(atoms: Atoms, seed: int) -> tuple[bool, str]:
    """100 ps at 600 K. The acidic proton may hop, so its bond is the one to the nearer oxygen."""
    radii, oxygen = covalent_radii[atoms.numbers], atoms.numbers == 8
    bonded = np.triu(atoms.get_all_distances() < 1.25 * np.add.outer(radii, radii), 1)
    proton = (atoms.numbers == 1) & (atoms.get_all_distances()[oxygen].min(0) < 1.3)
    bonded[proton], bonded[:, proton], lengths = False, False, []

    def watch() -> None:
        distances = atoms.get_all_distances()
        lengths.append([*distances[bonded], distances[proton][:, oxygen].min()])

    run_hot(atoms, 600, 1.0, 100_000, watch, seed)
    change = abs(np.array(lengths) - np.median(lengths, 0)).max()
    return change < 0.5, f"{len(lengths[0])} bonds stay within {change:.2f} Å of their median length"


def water(atoms: Atoms, seed: int) -> tuple[bool, str]:
    """10 ps at 400 K. Every hydrogen stays bonded to an oxygen, and the molecules keep apart."""
    is_oxygen, longest, closest = atoms.numbers == 8, [], []

    def watch() -> None:
        center, neighbor, vectors = find_neighbors(atoms, 3.0)
        to_oxygen = np.full(len(atoms), 3.0)
        distances = np.linalg.norm(vectors, axis=1)
        np.minimum.at(to_oxygen, center[is_oxygen[neighbor]], distances[is_oxygen[neighbor]])
        longest.append(to_oxygen[~is_oxygen].max())
        closest.append(to_oxygen[is_oxygen].min())

    run_hot(atoms, 400, 0.5, 20_000, watch, seed)
    text = f"longest O–H bond {max(longest):.2f} Å, closest oxygens {min(closest):.2f} Å"
    return max(longest) < 1.4 and min(closest) > 2.1, text


def melt(atoms: Atoms, seed: int) -> tuple[bool, str]:
    """20 ps at 2,500 K, at the liquid's density."""
    start, closest = atoms.positions.copy(), []
    run_hot(atoms, 2500, 2.0, 10_000, lambda: closest.append(shortest_distance(atoms)), seed)
    travelled = np.sqrt(np.mean(np.sum((atoms.positions - start) ** 2, 1)))
    return min(
        closest
    ) > 1.5 and travelled > 3, f"closest pair {min(closest):.2f} Å, RMS displacement {travelled:.0f} Å"


def recoil(atoms: Atoms, seed: int) -> tuple[bool, str]:
    """One atom gets 1 keV, roughly towards a nearest neighbour. No atom moves over 0.02 Å in a step."""
    direction = 1 + np.random.default_rng(seed).normal(0, 0.1, 3)
    velocities = np.zeros((len(atoms), 3))
    velocities[0] = direction / np.linalg.norm(direction) * np.sqrt(2000 / atoms.get_masses()[0])
    atoms.set_velocities(velocities)
    totals, closest, elapsed = [atoms.get_total_energy()], [], 0.0
    while elapsed < 300 * units.fs:
        timestep = min(0.02 / np.linalg.norm(atoms.get_velocities(), axis=1).max(), 0.5 * units.fs)
        timestep = min(timestep, 0.05 * units.fs) if abs(atoms.get_forces()).max() > 200 else timestep
        VelocityVerlet(atoms, timestep).run(4)
        elapsed += 4 * timestep
        totals.append(atoms.get_total_energy())
        closest.append(shortest_distance(atoms))
    drift = abs(np.array(totals) - totals[0]).max()
    return drift < 1, f"energy stays within {drift:.2f} eV over 300 fs, closest pair {min(closest):.2f} Å"


def search(calculator: symmforce.SymmForceCalculator) -> tuple[bool, str]:
    """Relax 100 random cells of 2 to 8 atoms, cell and all."""

    def relaxed(atoms: Atoms) -> float:
        atoms.calc = calculator
        BFGS(UnitCellFilter(atoms), logfile=None).run(fmax=0.01, steps=300)
        return atoms.get_potential_energy() / len(atoms)

    rng = np.random.default_rng(0)
    energies = []
    diamond = relaxed(bulk("Si"))
    while len(energies) < 100:
        count = rng.integers(2, 9)
        cell = np.eye(3) + rng.uniform(-0.3, 0.3, (3, 3))
        cell *= (count * rng.uniform(15, 25) / np.linalg.det(cell)) ** (1 / 3)
        atoms = Atoms(f"Si{count}", scaled_positions=rng.random((count, 3)), cell=cell, pbc=True)
        if shortest_distance(atoms) > 1.7:
            energies.append(1000 * (relaxed(atoms) - diamond))
    below = sum(energy < -0.5 for energy in energies)
    return not below, f"{below} cells below diamond; the lowest lies at {min(energies):+.1f} meV/atom"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--preset", default="balanced")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--only", nargs="+", default=["acac", "aspirin", "water", "melt", "recoil", "search"])
    options = parser.parse_args()

    @cache
    def calculator(file: str, seed: int) -> symmforce.SymmForceCalculator:
        model = symmforce.train(
            options.data / file, preset=options.preset, epochs=options.epochs, seed=seed, threads=1
        )
        return symmforce.SymmForceCalculator(model, threads=1)

    cases = {
        "acac": (molecule, "acac/train_300K.xyz", None),
        "aspirin": (molecule, "aspirin/train.xyz", None),
        "water": (water, "water/train", None),
        "melt": (melt, "mlearn/Si_train.xyz", bulk("Si", a=5.27, cubic=True).repeat(2)),
        "recoil": (recoil, "mlearn/Mo_train.xyz", bulk("Mo", a=3.17, cubic=True).repeat(6)),
    }
    for name in options.only:
        for seed in range(1 if name == "search" else options.seeds):
            if name == "search":
                passed, text = search(calculator("mlearn/Si_train.xyz", seed))
            else:
                simulate, file, atoms = cases[name]
                atoms = (atoms or symmforce.read(options.data / file)[0]).copy()
                atoms.calc = calculator(file, seed)
                try:
                    passed, text = simulate(atoms, seed)
                except symmforce.InputError as error:
                    passed, text = False, f"it blew up ({error})"
            print(f"{name}, seed {seed}: {'passed' if passed else 'FAILED'}: {text}", flush=True)


if __name__ == "__main__":
    main()
