"""A molecule from a SMILES string."""

import re
from typing import Any

import numpy as np
from ase import Atoms

from symmforce.errors import InputError
from symmforce.limits import MAX_MOLECULE_ATOMS


def from_smiles(text: str) -> Atoms | None:
    """Return a shape that a classical force field has relaxed, or None if the text is no SMILES."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdDistGeom, rdForceFieldHelpers

    with rdBase.BlockLogs():
        # RDKit would take whatever follows a space for the molecule's name.
        if re.search(r"\s", text) or not (bare := Chem.MolFromSmiles(text)) or not bare.GetNumAtoms():
            return None
        molecule = Chem.AddHs(bare)
        numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
        if len(Chem.GetMolFrags(molecule)) > 1 or 0 in numbers or len(numbers) > MAX_MOLECULE_ATOMS:
            raise InputError(
                f"{text}: is no file, and as a SMILES it must be one molecule of real elements, with at most "
                f"{MAX_MOLECULE_ATOMS} atoms"
            )
        settings: Any = rdDistGeom.ETKDGv3()
        settings.randomSeed = 1
        if rdDistGeom.EmbedMolecule(molecule, settings) < 0:
            raise InputError(f"{text}: RDKit finds no shape for this SMILES; give a structure in a file")
        if rdForceFieldHelpers.MMFFHasAllMoleculeParams(molecule):
            rdForceFieldHelpers.MMFFOptimizeMolecule(molecule, maxIters=2000)
    atoms = Atoms(numbers, np.round(molecule.GetConformer().GetPositions(), 4))
    if any(mass_numbers := [atom.GetIsotope() for atom in molecule.GetAtoms()]):
        isotopes = map(Chem.GetPeriodicTable().GetMassForIsotope, numbers, mass_numbers)
        atoms.set_masses([mass or None for mass in isotopes])
    if charge := Chem.GetFormalCharge(molecule):
        atoms.info["charge"] = charge
    if unpaired := sum(atom.GetNumRadicalElectrons() for atom in molecule.GetAtoms()):
        atoms.info["multiplicity"] = unpaired + 1
    return atoms
