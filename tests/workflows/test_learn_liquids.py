"""`learn` under a barostat, on molecules whose attraction reaches beyond the model's cutoff."""

import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.neighborlist import neighbor_list
from ase.stress import full_3x3_to_voigt_6_stress

import symmforce
from symmforce.workflows.learn import student


class Nitrogen(Calculator):
    """Harmonic bonds, and Lennard-Jones terms between the molecules out to 9 Å."""

    implemented_properties = ("energy", "forces", "stress")

    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        center, distance, vectors = neighbor_list("idD", atoms, 9.0)
        is_bond = distance < 1.8
        sixth = (3.3 / distance) ** 6
        energies = np.where(is_bond, 50 * (distance - 1.1) ** 2, 0.013 * (sixth**2 - sixth))
        slopes = np.where(is_bond, 100 * (distance - 1.1), 0.013 * (6 * sixth - 12 * sixth**2) / distance)
        pulls = (slopes / distance)[:, None] * vectors
        forces = np.zeros((len(atoms), 3))
        np.add.at(forces, center, pulls)
        stress = full_3x3_to_voigt_6_stress(vectors.T @ pulls / (2 * atoms.get_volume()))
        self.results = {"energy": energies.sum() / 2, "forces": forces, "stress": stress}


def test_a_molecular_liquid_gets_its_teachers_pressure(tmp_path, monkeypatch):
    """A fit that is led by the forces alone is off by 0.1 GPa or more."""
    monkeypatch.setattr(student, "ROUND_STEPS", 120)
    monkeypatch.setattr(student, "ROUND_EPOCHS", 15)
    sites = bulk("N", "fcc", a=5.8, cubic=True).repeat((2, 1, 1))
    partners = sites.copy()
    partners.translate([0.635] * 3)
    options = {"temperature": 150, "pressure": 0.1, "steps": 600, "interval": 20}
    options |= {"preset": "fast", "cutoff": 4.0, "threads": 1}
    symmforce.learn(sites + partners, Nitrogen(), tmp_path / "m.safetensors", **options)
    frames = symmforce.read(tmp_path / "m.md.xyz")
    errors = [atoms.get_stress()[:3] - Nitrogen().get_stress(atoms.copy())[:3] for atoms in frames]
    assert abs(np.mean(errors)) < 0.05 * units.GPa
