"""Barriers and rates that `learn --task neb` gives for unlike reactions, against the teacher's own.

    python -m scripts.answers.reactions FOLDER [--only keto-enol Claisen]

The ends are built as a user would, mostly each by itself from a SMILES string. Sella then takes our ends and
our saddle to the teacher's, and ASE's vibrations and thermochemistry give its free-energy barrier.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import add_adsorbate, bulk, fcc100, fcc111
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.thermochemistry import HarmonicThermo, IdealGasThermo
from ase.vibrations import Vibrations

import symmforce
from scripts.teachers import from_smiles, lammps_teacher, xtb_teacher

Case = tuple[list[Atoms], Callable]


def apart(first: str, last: str) -> Case:
    return [from_smiles(first), from_smiles(last)], xtb_teacher


def twisted(smiles: str, dihedral: tuple[int, int, int, int], angles: tuple[float, float]) -> Case:
    """Return two conformers, of which the second has its atoms in a random order."""
    from rdkit import Chem
    from rdkit.Chem import AllChem, rdMolTransforms

    ends = []
    for seed, angle in enumerate(angles, 1):
        molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
        AllChem.EmbedMolecule(molecule, randomSeed=seed)
        rdMolTransforms.SetDihedralDeg(molecule.GetConformer(), *dihedral, angle)
        AllChem.MMFFOptimizeMolecule(molecule)
        ends.append(
            Atoms([a.GetSymbol() for a in molecule.GetAtoms()], molecule.GetConformer().GetPositions())
        )
    return [ends[0], ends[1][np.random.default_rng(0).permutation(len(ends[1]))]], xtb_teacher


def mirrored(smiles: str, order: list[int] | None = None) -> Case:
    """Return a molecule and its mirror image, with the atoms that trade parts in each other's places."""
    first = from_smiles(smiles)
    last = first[order] if order else first.copy()
    last.positions *= -1
    return [first, last], xtb_teacher


def formic_dimer() -> Case:
    half = [[1.89, 0.17, 0], [1.47, -1.07, 0], [1.17, 1.16, 0], [2.99, 0.26, 0], [0.47, -1.10, 0]]
    first = Atoms("COOHHCOOHH", [*half, *-np.array(half)])
    last = first.copy()
    last.positions[[4, 9]] = [[-0.17, -1.14, 0], [0.17, 1.14, 0]]
    return [first, last], xtb_teacher


def apart_as_complex(one: str, other: str, product: str) -> Case:
    """The first end is two flat molecules that lie on each other."""
    parts = [from_smiles(one), from_smiles(other)]
    for height, atoms in zip((0, 3.4), parts, strict=True):
        atoms.positions = (atoms.positions - atoms.positions.mean(0)) @ atoms.get_moments_of_inertia(True)[
            1
        ].T
        atoms.translate([0, 0, height])
    return [parts[0] + parts[1], from_smiles(product)], xtb_teacher


def chair_to_twist_boat() -> Case:
    shapes = [from_smiles("C1CCCCC1", seed) for seed in range(1, 12)]
    shapes.sort(
        key=lambda atoms: np.ptp(
            np.cos(np.radians(atoms.get_dihedrals([np.roll(range(6), k)[:4] for k in range(6)])))
        )
    )
    return [shapes[0], shapes[-1]], xtb_teacher


def cyclopentadiene_shift() -> Case:
    """A hydrogen of the CH₂ group goes to the next carbon, so the last end is the first one renumbered."""
    first = from_smiles("C1C=CC=C1")
    order = [4, 0, 1, 2, 3, 5, 10, 6, 7, 8, 9]
    return [first, first[order]], xtb_teacher


def exchange_on_platinum() -> Case:
    first = fcc100("Pt", (3, 3, 3), a=3.92, vacuum=6, periodic=True)
    add_adsorbate(first, "Pt", 1.8, "hollow")
    first.set_constraint(FixAtoms(range(9)))
    last = first.copy()
    last.positions[-1] = first.positions[22]
    last.positions[22] = first.positions[-1] + [2.772, 2.772, 0]
    return [first, last], EMT


def dimer_on_nickel() -> Case:
    """A pair of copper atoms goes from fcc to hcp sites, and the second file has them the other way round."""
    ends = []
    for site, offsets in (("fcc", [(1, 1), (2, 1)]), ("hcp", [(2, 1), (1, 1)])):
        ends.append(fcc111("Ni", (4, 4, 2), a=3.49, vacuum=6))
        for offset in offsets:
            add_adsorbate(ends[-1], "Cu", 2.0, site, offset)
        ends[-1].set_constraint(FixAtoms(range(16)))
    return ends, EMT


def vacancy(crystal: Atoms, teacher: Callable, first: int = 0) -> Case:
    """Each end is made by deleting an atom, which shifts the indices of those between."""
    distances = crystal.get_distances(first, range(len(crystal)), mic=True)
    distances[(crystal.numbers != crystal.numbers[first]) | (distances == 0)] = np.inf
    ends = [crystal.copy(), crystal.copy()]
    del ends[0][first], ends[1][np.flatnonzero(distances < distances.min() + 0.01)[-1]]
    return ends, teacher


def nickel_aluminide() -> Atoms:
    crystal = bulk("Ni", a=3.6, cubic=True)
    crystal.symbols[0] = "Al"
    return crystal


CASES: dict[str, Callable[[], Case]] = {
    "keto-enol": partial(apart, "C=CO", "CC=O"),
    "isonitrile": partial(apart, "C[N+]#[C-]", "CC#N"),
    "cyclobutene": partial(apart, "C1=CCC1", "C=CC=C"),
    "aziridine": partial(mirrored, "C1CN1", [0, 1, 2, 4, 3, 6, 5, 7]),
    "amide": partial(twisted, "O=CNC", (0, 1, 2, 3), (0, 180)),
    "formic-dimer": formic_dimer,
    "pyrazole": partial(apart, "Fc1cc[nH]n1", "Fc1ccn[nH]1"),
    "Claisen": partial(apart, "C=CCOC=C", "C=CCCC=O"),
    "Pt-exchange": exchange_on_platinum,
    "Diels-Alder": partial(apart_as_complex, "C=CC=C", "C=C", "C1=CCCCC1"),
    "chair": chair_to_twist_boat,
    "hydrogen-shift": cyclopentadiene_shift,
    "vinylidene": partial(apart, "[C]=C", "C#C"),
    "formic-acid": partial(twisted, "O=CO", (0, 1, 2, 4), (0, 180)),
    "diazene": partial(apart, "C/N=N/C", "C/N=N\\C"),
    "ring-opening": partial(apart, "C1CO1", "CC=O"),
    "hydroxycarbene": partial(apart, "C=O", "[CH]O"),
    "phosphine": partial(mirrored, "P"),
    "nitrous-acid": partial(twisted, "O=NO", (0, 1, 2, 3), (0, 180)),
    "thioacid": partial(apart, "OC=S", "SC=O"),
    "fluoroimine": partial(apart, "F/C=N/[H]", "F/C=N\\[H]"),
    "oxime": partial(apart, "CN=O", "C=NO"),
    "fluoroethane": partial(twisted, "FCCCl", (0, 1, 2, 3), (180, 65)),
    "Mg-vacancy": lambda: vacancy(
        bulk("Mg", a=3.184, c=5.184).repeat((3, 3, 2)),
        partial(lammps_teacher, "eam/fs", "Mg_mm.eam.fs", "Mg"),
    ),
    "W-vacancy": lambda: vacancy(
        bulk("W", a=3.165, cubic=True).repeat(3),
        partial(lammps_teacher, "eam/alloy", "W_zhou.eam.alloy", "W"),
    ),
    "Ni3Al-vacancy": lambda: vacancy(nickel_aluminide().repeat(2), EMT, 1),
    "Cu-pair": dimer_on_nickel,
    "Si-vacancy": lambda: vacancy(
        bulk("Si", a=5.43, cubic=True).repeat(2), partial(lammps_teacher, "sw", "Si.sw", "Si"), 9
    ),
    "Fe-vacancy": lambda: vacancy(
        bulk("Fe", a=2.855, cubic=True).repeat(3), partial(lammps_teacher, "eam/fs", "Fe_mm.eam.fs", "Fe")
    ),
}


def teachers_own(
    structure: Atoms, example: Atoms, teacher: Callable, order: int
) -> tuple[float, float, float]:
    """Return the energy and the free energy at 300 K of a stationary point, and how far it lay from ours."""
    from sella import Sella

    atoms = Atoms(structure.numbers, structure.positions, cell=structure.cell, pbc=structure.pbc)
    atoms.set_constraint(example.constraints)
    atoms.calc = teacher(charge=example.info["charge"]) if "charge" in example.info else teacher()
    Sella(atoms, order=order, logfile=None, delta0=0.02, gamma=1e-3).run(2e-3, 200)
    with tempfile.TemporaryDirectory() as folder:
        vibrations = Vibrations(atoms, name=folder, delta=0.005)
        vibrations.run()
        quanta = vibrations.get_energies()
    is_linear = not atoms.pbc.any() and atoms.get_moments_of_inertia()[0] < 1e-2
    rigid = 0 if atoms.constraints else 3 if atoms.pbc.any() else 6 - is_linear
    quanta = np.sort(abs(quanta[order:]))[rigid:]
    if atoms.pbc.any():
        thermal = HarmonicThermo(quanta).get_helmholtz_energy(300, verbose=False)
    else:
        gas = IdealGasThermo(
            quanta, "linear" if is_linear else "nonlinear", 0, atoms, 1, 0, vib_selection="all"
        )
        thermal = gas.get_gibbs_energy(300, 1e5, verbose=False)
    energy = atoms.get_potential_energy()
    return energy, energy + thermal, np.linalg.norm(atoms.positions - structure.positions, axis=1).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    for name in options.only:
        (ends, teacher), began = CASES[name](), time.perf_counter()
        output = options.folder / f"{name}.safetensors"
        try:
            record = symmforce.learn(ends, teacher, output, task="neb", overwrite=True).metadata["learning"]
            found, seconds = record["answer"], time.perf_counter() - began
        except (symmforce.SimulationError, symmforce.InputError, KeyError) as error:
            print(f"{name}: fails: {error}", flush=True)
            continue
        path = ase.io.read(output.with_suffix(".neb.xyz"), ":")
        top = int(np.argmax(found["path"]["energies"]))
        end, saddle = (np.array(teachers_own(path[k], ends[0], teacher, bool(k))) for k in (0, top))
        free_energy = found["free_energy_barrier"]["value"] or np.nan
        print(
            f"{name}: {record['stopped']} with {record['labels']} labels in {seconds:.0f} s;",
            f"barrier {found['barrier']['value']:.3f} for {(saddle - end)[0]:.3f} eV;",
            f"free energy {free_energy:.3f} for {(saddle - end)[1]:.3f} eV;",
            f"saddle off by {saddle[2]:.2f} Å; {found['mechanism']}.",
            *found["notes"],
            flush=True,
        )


if __name__ == "__main__":
    main()
