"""Cheap and unlike teachers for the benchmarks: xTB, and the potentials in PyPI's wheel `lammps[mpi]`."""

from pathlib import Path

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.calculators.singlepoint import SinglePointCalculator


def lammps_teacher(style: str, file: str, *elements: str) -> Calculator:
    import lammps
    from ase.calculators.lammpslib import LAMMPSlib

    path = Path(lammps.__file__).parent / "share" / "lammps" / "potentials" / file
    commands = [f"pair_style {style}", f"pair_coeff * * {path} {' '.join(elements)}"]
    types = {symbol: number for number, symbol in enumerate(elements, 1)}
    return LAMMPSlib(lmpcmds=commands, atom_types=types, keep_alive=True)


def xtb_teacher(**arguments: float) -> Calculator:
    from tblite.ase import TBLite

    return TBLite(verbosity=0, **arguments)


def labelled(source: Atoms, teacher: Calculator) -> Atoms:
    atoms = Atoms(source.numbers, source.positions, cell=source.cell, pbc=source.pbc)
    atoms.calc = teacher
    results = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
    if atoms.pbc.all():
        results["stress"] = atoms.get_stress()
    atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def from_smiles(smiles: str, seed: int = 1) -> Atoms:
    """Return a shape that a classical force field has relaxed, with the charge in its `info`."""
    from rdkit import Chem
    from rdkit.Chem import AllChem

    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(molecule, randomSeed=seed)
    if AllChem.MMFFHasAllMoleculeParams(molecule):
        AllChem.MMFFOptimizeMolecule(molecule)
    numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
    atoms = Atoms(numbers, np.array(molecule.GetConformer().GetPositions()))
    if charge := Chem.GetFormalCharge(molecule):
        atoms.info["charge"] = charge
    return atoms
