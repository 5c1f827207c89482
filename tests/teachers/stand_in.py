"""EMT with the habits of a DFT code: errors that fall with its mesh and its cutoff."""

import numpy as np
from ase import units
from ase.calculators.emt import EMT

from symmforce.teachers.codes.code import Code


def mesh_error(atoms, mesh):
    """Return eV for each atom, from the Å between the images of the supercell that the mesh stands for."""
    reaches = (atoms.cell.lengths() * mesh)[np.greater(mesh, 1)]
    return 0.5 * np.exp(-min(reaches, default=0) / 5)


class StandIn(Code):
    cutoffs = 200.0, 300.0, 400.0, 500.0

    def compute(self, job):
        atoms = job.atoms
        atoms.calc = EMT()
        pulay = 100 * np.exp(-job.cutoff / 70) * units.GPa * np.array([1, 1, 1, 0, 0, 0])
        return {
            "energy": atoms.get_potential_energy() + len(atoms) * mesh_error(atoms, job.mesh.size),
            "forces": atoms.get_forces(),
            "stress": atoms.get_stress() + pulay,
        }


class FixedMesh(EMT):
    def calculate(self, atoms, *arguments):
        super().calculate(atoms, *arguments)
        self.results["energy"] += len(atoms) * mesh_error(atoms, [4, 4, 4]) * 2.5 / atoms.cell.lengths().max()
        self.results["free_energy"] = self.results["energy"]
