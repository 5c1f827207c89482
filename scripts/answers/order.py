"""The first shell's order in Cu₃Au, of a model that `learn` has made from EMT, and of EMT itself in ASE.

    python -m scripts.answers.order --temperatures 150 500

It also times an attempt in a small cell and in a large one.
"""

import argparse
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin

import symmforce
from symmforce.compute import Compute
from symmforce.dynamics.simulate import Simulation
from symmforce.options.dynamics import DynamicsOptions


def ordered(copies: int) -> Atoms:
    cell = bulk("Cu", a=3.71, cubic=True)
    cell.symbols[0] = "Au"
    return cell.repeat(copies)


def by_ase(atoms: Atoms, temperature: float, rounds: int) -> tuple[float, float]:
    """The order and its error."""
    atoms.calc, rng, orders = EMT(), np.random.default_rng(0), []
    copper, gold = (np.flatnonzero(atoms.symbols == symbol) for symbol in ("Cu", "Au"))
    dynamics = Langevin(atoms, 10 * units.fs, temperature_K=temperature, friction=0.1, rng=rng, fixcm=False)
    for _ in range(rounds):
        dynamics.run(10)
        energy = atoms.get_potential_energy()
        for pair in zip(rng.choice(copper, 20), rng.choice(gold, 20), strict=True):
            atoms.positions[list(pair)] = atoms.positions[list(pair[::-1])]
            if atoms.get_potential_energy() - energy < units.kB * temperature * rng.exponential():
                energy = atoms.get_potential_energy()
            else:
                atoms.positions[list(pair)] = atoms.positions[list(pair[::-1])]
        unlike = (atoms.get_all_distances(mic=True)[gold][:, copper] < 3.2).sum() / (12 * len(gold))
        orders.append(1 - unlike * (len(atoms) - 1) / len(copper))
    blocks = [block.mean() for block in np.array_split(orders[rounds // 4 :], 6)]
    return np.mean(blocks), np.std(blocks, ddof=1) / np.sqrt(6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[150, 500])
    parser.add_argument("--rounds", type=int, default=400, help="of EMT's own run")
    options = parser.parse_args()
    model = symmforce.learn(ordered(3), EMT, swap="Cu,Au", temperature=options.temperatures, steps=2000)
    print(model.metadata["learning"]["labels"], "labels")
    for temperature in options.temperatures:
        with tempfile.TemporaryDirectory() as folder:
            symmforce.md(model, ordered(3), Path(folder, "run.xyz"), swap="Cu,Au", temperature=temperature)
            shell = symmforce.analyze(Path(folder, "run.xyz")).short_range_order["Cu-Au"][0]
        own = f"{shell.value:.3f} ± {shell.error:.3f}, model error {shell.model_error:.3f}"
        print(
            f"{temperature:g} K: {own}; EMT has",
            "{:.3f} ± {:.3f}".format(*by_ase(ordered(3), temperature, options.rounds)),
        )
    for atoms in (ordered(5), ordered(20)):
        simulation = Simulation(
            model, atoms, DynamicsOptions(temperature=500, swap="Cu,Au"), Compute.choose(threads=1)
        )
        began = perf_counter()
        while simulation.moves[0].attempted < 4000:
            simulation.moves[0](simulation.motion)
        seconds = (perf_counter() - began) / simulation.moves[0].attempted
        print(f"{len(atoms)} atoms: {1e6 * seconds:.0f} µs for an attempt")


if __name__ == "__main__":
    main()
