"""Molecules. ASE relaxes each of our conformers with the teacher, and finds the lowest one's vibrations."""

import tempfile
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.optimize import BFGS
from ase.vibrations import Vibrations

from scripts.panel.case import ENERGY, WAVENUMBER, Case, Row, row_of
from scripts.teachers import from_smiles, xtb_teacher

SMILES = {
    "ethanol": "CCO",
    "formamide": "NC=O",
    "pyridine": "c1ccncc1",
    "glycine": "NCC(=O)O",
    "sulfoxide": "CS(C)=O",
    "chlorofluoroethane": "FCCCl",
    "acrolein": "C=CC=O",
    "thiophene": "c1ccsc1",
}


def direct(teacher: Calculator, model: Path, _: dict) -> dict:
    shapes = [
        Atoms(each.numbers, each.positions, calculator=teacher)
        for each in ase.io.read(model.with_suffix(".conformers.xyz"), ":")
    ]
    energies = []
    for atoms in shapes:
        BFGS(atoms, logfile=None).run(5e-4, 300)
        energies.append(atoms.get_potential_energy())
    with tempfile.TemporaryDirectory() as folder:
        vibrations = Vibrations(shapes[int(np.argmin(energies))], name=folder, delta=0.005)
        vibrations.run()
        frequencies = np.sort(abs(vibrations.get_frequencies()))[6:]
    return {"energies": sorted(np.subtract(energies, min(energies))), "frequencies": frequencies.tolist()}


def rows(answer: dict, theirs: dict) -> list[Row]:
    """Each of the teacher's conformers counts against the nearest of ours in energy."""
    row, ours = partial(row_of, answer), np.array([each["energy"] for each in answer["conformers"]])
    found = [
        row("conformer_energies", "conformer", ours[abs(ours - each).argmin()], each, ENERGY)
        for each in theirs["energies"][1:]
    ]
    found += [
        row("frequencies", "mode", *pair, WAVENUMBER)
        for pair in zip(answer["frequencies"], theirs["frequencies"], strict=True)
    ]
    zero_point = sum(theirs["frequencies"]) * units.invcm / 2
    return [
        *found,
        row("zero_point_energy", "zero-point energy", answer["zero_point_energy"], zero_point, ENERGY),
    ]


CASES = {
    name: Case("properties", partial(from_smiles, smiles), partial(xtb_teacher, accuracy=0.01), direct, rows)
    for name, smiles in SMILES.items()
}
