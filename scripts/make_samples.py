"""Make the sample sets in data/. Needs the extra `xtb`.

python scripts/make_samples.py data
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin

EMT_LATTICE = {"Al": 3.99, "Ni": 3.49, "Cu": 3.59, "Pd": 3.88, "Ag": 4.06, "Pt": 3.92, "Au": 4.06}  # Å


def labelled(atoms: Atoms, labels: tuple[str, ...], config_type: str) -> Atoms:
    frame = Atoms(
        atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, info={"config_type": config_type}
    )
    frame.calc = SinglePointCalculator(
        frame, **{label: atoms.calc.get_property(label, atoms) for label in labels}
    )
    return frame


def ethanol(rng: np.random.Generator) -> Iterator[Atoms]:
    """Langevin dynamics with GFN2-xTB, one frame every 20 fs."""
    from tblite.ase import TBLite

    atoms = molecule("CH3CH2OH")
    atoms.calc = TBLite(method="GFN2-xTB", verbosity=0)
    for kelvin in (300, 600, 900):
        dynamics = Langevin(
            atoms, units.fs, temperature_K=kelvin, friction=0.02 / units.fs, fixcm=False, rng=rng
        )
        dynamics.run(200)
        for _ in range(130):
            dynamics.run(20)
            yield labelled(atoms, ("energy", "forces"), f"{kelvin}K")


def alloy(rng: np.random.Generator, elements: list[str], frames: int) -> Iterator[Atoms]:
    """Strained and rattled fcc cells of random composition, labelled with EMT. Every fifth has a vacancy."""
    for index in range(frames):
        symbols = rng.choice(elements, 32, p=rng.dirichlet(np.full(len(elements), 2.0)))
        atoms = bulk("Cu", a=np.mean([EMT_LATTICE[symbol] for symbol in symbols]), cubic=True).repeat(2)
        atoms.symbols = symbols
        strain = rng.normal(0, 0.015, (3, 3)) + rng.normal(0, 0.015) * np.eye(3)
        atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
        atoms.positions += rng.normal(0, rng.uniform(0.03, 0.16), (32, 3))
        if index % 5 == 4:
            atoms.pop()
        atoms.calc = EMT()
        yield labelled(atoms, ("energy", "forces", "stress"), "bulk" if len(atoms) == 32 else "vacancy")


def write_structures(folder: Path) -> None:
    crystal = bulk("Cu", a=3.6, cubic=True)
    crystal.write(folder / "Cu.cif")
    first, last = (crystal.repeat(2)[1:] for _ in range(2))
    last.positions[0] = 0
    ase.io.write(folder / "hop.xyz", [first, last])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    ase.io.write(folder / "ethanol.xyz", list(ethanol(np.random.default_rng(0))))
    ase.io.write(folder / "CuAgAu.xyz", list(alloy(np.random.default_rng(0), ["Cu", "Ag", "Au"], 200)))
    write_structures(folder)


if __name__ == "__main__":
    main()
