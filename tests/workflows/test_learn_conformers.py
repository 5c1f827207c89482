"""`learn` gives each populated conformer its teacher's soft modes, on which the populations turn."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.optimize import BFGS
from ase.vibrations import Vibrations
from helpers import from_smiles
from rdkit import Chem
from rdkit.Chem import AllChem

import symmforce
from symmforce.workflows.learn import student

SMILES = "FCCF"


class Mmff(Calculator):
    implemented_properties = ("energy", "forces")

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        bonded = Chem.AddHs(Chem.MolFromSmiles(SMILES))
        bonded.AddConformer(Chem.Conformer(len(atoms)))
        bonded.GetConformer().SetPositions(atoms.positions)
        field = AllChem.MMFFGetMoleculeForceField(bonded, AllChem.MMFFGetMoleculeProperties(bonded))
        energy, gradient = field.CalcEnergy(), np.reshape(field.CalcGrad(), (-1, 3))
        unit = units.kcal / units.mol
        self.results = {"energy": unit * energy, "forces": -unit * gradient}


@pytest.mark.long
def test_the_second_conformer_has_the_teachers_soft_modes(tmp_path, monkeypatch):
    monkeypatch.setattr(student, "ROUND_STEPS", 120)
    monkeypatch.setattr(student, "ROUND_EPOCHS", 15)
    start = from_smiles(SMILES)
    model = symmforce.learn(start, Mmff(), task="properties", preset="fast", threads=1)
    found = model.metadata["learning"]["answer"]
    second = found["conformers"][1]
    atoms = Atoms(start.numbers, second["positions"], calculator=Mmff())
    BFGS(atoms, logfile=None).run(1e-4)
    vibrations = Vibrations(atoms, name=tmp_path / "vibrations", delta=0.003)
    vibrations.run()
    assert second["frequencies"][:2] == pytest.approx(vibrations.get_frequencies().real[6:8], abs=1)
    assert found["checks"]["populations"]["passed"]
