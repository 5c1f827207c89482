"""Cheap and unlike teachers for the benchmarks: xTB, and the potentials in PyPI's wheel `lammps[mpi]`."""

from pathlib import Path

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.calculators.singlepoint import SinglePointCalculator


def lammps_file(name: str) -> Path:
    import lammps

    return Path(lammps.__file__).parent / "share" / "lammps" / "potentials" / name


def lammps_teacher(style: str, file: str, *elements: str) -> Calculator:
    from ase.calculators.lammpslib import LAMMPSlib

    path = lammps_file(file)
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


def sevennet_teacher(model: str = "7net-0") -> Calculator:
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator(model, device="cpu")


class Counted(Calculator):
    """It adds up the squares of the atoms in a teacher's calls, as the cost of DFT goes."""

    def __init__(self, teacher: Calculator) -> None:
        super().__init__()
        self.implemented_properties = [
            name for name in ("energy", "forces", "stress") if name in teacher.implemented_properties
        ]
        self._teacher = teacher
        self._sizes: list[int] = []

    @property
    def cost(self) -> int:
        return sum(size**2 for size in self._sizes)

    def calculate(self, atoms: Atoms, properties: object = None, system_changes: object = None) -> None:
        super().calculate(atoms)
        self._sizes.append(len(atoms))
        own = atoms.copy()
        own.constraints, own.calc = [], self._teacher
        self.results = {"energy": own.get_potential_energy(), "forces": own.get_forces()}
        if atoms.pbc.all():
            self.results["stress"] = own.get_stress()
