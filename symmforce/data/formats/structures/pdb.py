"""PDB files, through gemmi, which tells an α-carbon from calcium as the format's columns do."""

import re
from collections.abc import Iterator
from typing import Any

import gemmi
import numpy as np
from ase import Atoms

from symmforce.data.formats.species import set_species, species_of_label
from symmforce.data.formats.text import read_text
from symmforce.errors import InputError


def read_pdb(path: str) -> Iterator[Atoms]:
    """One frame for each model. Programs that write a trajectory may end each frame with END instead."""
    cell = ""
    for text in re.split(r"(?m)^END(?:MDL)?[ \t]*$", read_text(path)):
        cell = next(iter(re.findall(r"(?m)^CRYST1.*\n", text)), cell)  # A frame may have one of its own.
        if records := re.findall(r"(?m)^(?:ATOM  |HETATM).*", text):
            try:
                structure = gemmi.read_pdb_string(
                    cell + "\n".join(map(_prepared, records, range(len(records))))
                )
            except (ValueError, RuntimeError) as error:
                raise InputError(f"{path}: is no valid PDB file: {' '.join(str(error).split())}") from error
            yield from frames_of(structure, path)


def _prepared(record: str, index: int) -> str:
    """With its place in the file as its serial number, and with an element if its residue settles that."""
    if not re.fullmatch(
        r"( *-?\d*\.\d+ *){3}", " ".join(record[start : start + 8] for start in (30, 38, 46))
    ):
        raise ValueError(f"columns 31 to 54 are not three coordinates in {record[:54]!r}")
    record = f"{record[:6]}{index % 100_000:5}{record[11:]:69}"
    residue = gemmi.find_tabulated_residue(record[17:20].strip())
    if not record[76:78].strip() and residue and (residue.is_standard() or residue.is_water()):
        return f"{record[:76]} {record[12:16].lstrip(' 0123456789')[:1]}{record[78:]}"
    return record


def frames_of(structure: Any, location: str) -> Iterator[Atoms]:
    is_periodic = structure.cell.is_crystal()  # A cube of 1 Å stands for no cell.
    if is_periodic and len(structure.cell.images):
        cause = f"holds only the asymmetric unit of {structure.spacegroup_hm}"
        raise InputError(
            f"{location}: {cause}; give the whole cell in P 1, or take out the cell for a molecule"
        )
    for model in structure:
        sites = [(site.residue, site.atom) for site in model.all()]
        if len({atom.serial for _, atom in sites}) == len(sites):  # gemmi gathers the atoms of a residue.
            sites.sort(key=lambda site: site[1].serial)
        species = []
        for residue, atom in sites:
            name = f"the atom {atom.name} of {residue.name} {residue.seqid}"
            if atom.has_altloc() and 0 < atom.occ < 1:
                raise InputError(f"{location}: {name} has alternative places; keep one of them")
            try:
                species.append(species_of_label(atom.element.name if atom.element.name != "X" else atom.name))
            except ValueError:
                raise InputError(f"{location}: {name} has no element in columns 77 and 78") from None
        atoms = Atoms(positions=[atom.pos.tolist() for _, atom in sites], pbc=is_periodic)
        set_species(atoms, species)
        if is_periodic:
            atoms.cell = np.array(structure.cell.orth.mat.tolist()).T
        needs_hydrogens = any(residue.is_water() or _is_standard(residue) for residue, _ in sites)
        if needs_hydrogens and 1 not in atoms.numbers:
            raise InputError(f"{location}: its residues lack their hydrogens; add them first")
        if charge := sum(atom.charge for _, atom in sites):
            atoms.info["charge"] = charge
        yield atoms


def _is_standard(residue: Any) -> bool:
    known = gemmi.find_tabulated_residue(residue.name)
    return bool(known and known.is_standard() and len(residue) > 3)
