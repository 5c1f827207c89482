"""SDF and MOL files, through RDKit."""

from collections.abc import Iterator

import numpy as np
from ase import Atoms

from symmforce.data.formats.extxyz_comment import parse_value
from symmforce.data.formats.text import read_text
from symmforce.data.frame import location_of
from symmforce.errors import InputError


def read_sdf(path: str) -> Iterator[Atoms]:
    """One frame for each record, with its data items in `info`."""
    from rdkit import Chem, rdBase  # It is slow to import.

    records = Chem.SDMolSupplier()
    records.SetData(read_text(path).rstrip() + "\n\n", sanitize=False, removeHs=False, strictParsing=False)
    for index in range(len(records)):
        location = location_of(path, index)
        with rdBase.BlockLogs():
            molecule = records[index]
            if molecule is None or not molecule.GetNumAtoms():
                raise InputError(f"{location}: is no record of an SDF or MOL file; it is damaged or cut off")
            molecule.UpdatePropertyCache(strict=False)
        listed = list(molecule.GetAtoms())
        atoms = Atoms([atom.GetAtomicNum() for atom in listed], molecule.GetConformer().GetPositions())
        if molecule.GetNumBonds() and (lacking := sum(atom.GetTotalNumHs() for atom in listed)):
            advice = "add them, or mark a radical with M  RAD and an ion with M  CHG"
            raise InputError(
                f"{location}: its bonds imply {lacking} hydrogens that it has no positions for; {advice}"
            )
        if (
            molecule.GetProp("_MolFileInfo")[20:22] == "2D"
            and not atoms.positions[:, 2].any()
            and len(atoms) > 1
        ):
            raise InputError(f"{location}: is a flat drawing, marked 2D; make a 3D structure of it first")
        if any(atom.GetIsotope() for atom in listed):
            masses = [atom.GetMass() for atom in listed]
            atoms.set_masses(np.where([atom.GetIsotope() for atom in listed], masses, atoms.get_masses()))
        atoms.info = {name: parse_value(molecule.GetProp(name)) for name in molecule.GetPropNames()}
        if charge := Chem.GetFormalCharge(molecule):
            atoms.info["charge"] = charge
        if unpaired := sum(atom.GetNumRadicalElectrons() for atom in listed):
            atoms.info.setdefault("multiplicity", 1 + unpaired)
        yield atoms
