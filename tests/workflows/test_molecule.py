import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import molecule
from ase.thermochemistry import IdealGasThermo
from ase.vibrations import Infrared
from helpers import ROOT

import symmforce
from symmforce.workflows.properties.conformers import PointGroup, Topology


@pytest.mark.parametrize(
    ("name", "rotations", "is_linear"),
    [
        ("H2O", 2, False),
        ("NH3", 3, False),
        ("CH4", 12, False),
        ("C6H6", 12, False),
        ("C2H6", 6, False),
        ("CO2", 2, True),
        ("HCN", 1, True),
    ],
)
def test_symmetry_numbers(name, rotations, is_linear):
    atoms = molecule(name)
    atoms.rotate(33, (1, 2, 3))
    assert PointGroup.of(atoms) == (rotations, True, is_linear)


def test_the_guesses_have_both_sides_of_an_amide():
    atoms = molecule("CH3CONH2")
    carbon = atoms.positions[2] + 1.45 / atoms.get_distance(2, 4) * (atoms.positions[4] - atoms.positions[2])
    methyl = molecule("CH3")
    methyl.positions[1:, 2] += 0.35
    methyl.rotate("z", carbon - atoms.positions[2])
    methyl.translate(carbon)
    del atoms[4]
    topology = Topology(atoms + methyl)
    assert topology.smiles == "CNC(C)=O"
    sides = {round(np.cos(np.radians(each.get_dihedral(0, 1, 2, 8)))) for each in topology.guesses()}
    assert sides == {1, -1}


def test_ethanol_has_the_conformers_and_the_figures_that_ase_gives_its_model(tmp_path):
    frames = symmforce.read(ROOT / "data" / "ethanol.xyz")
    model = symmforce.train(frames[::2], epochs=60, preset="fast", charges=True, threads=1)
    boxed = frames[0].copy()
    boxed.set_cell([15] * 3)
    boxed.pbc = True
    boxed.wrap()
    found = symmforce.properties(model, boxed, tmp_path / "e.html")
    assert found.smiles == "CCO" and sorted(each.degeneracy for each in found.conformers)[-1] == 2
    free_energies = []
    for index, atoms in enumerate(ase.io.read(tmp_path / "e.conformers.xyz", ":")):
        atoms.calc = symmforce.SymmForceCalculator(model, dtype="float64")
        infrared, own = Infrared(atoms, name=tmp_path / str(index), delta=1e-3), found.conformers[index]
        infrared.run()
        np.testing.assert_allclose(own.frequencies, infrared.get_frequencies()[6:].real, atol=0.5)
        np.testing.assert_allclose(
            own.infrared_intensities, 42.255 * infrared.intensities[6:], rtol=0.02, atol=0.2
        )
        gas = IdealGasThermo(
            infrared.get_energies()[6:], "nonlinear", atoms.get_potential_energy(), atoms, 1, 0
        )
        free_energies.append(gas.get_gibbs_energy(298.15, 101325, verbose=False))
    thermal_energy = units.kB * 298.15
    weights = [each.degeneracy for each in found.conformers] * np.exp(
        (free_energies[0] - np.array(free_energies)) / thermal_energy
    )
    np.testing.assert_allclose(
        [each.population for each in found.conformers], weights / weights.sum(), atol=0.005
    )
    assert found.free_energy == pytest.approx(
        free_energies[0] - thermal_energy * np.log(weights.sum()), abs=2e-4
    )
    assert len(found["model_error"]["frequencies"]) == 21 and min(found["model_error"]["frequencies"]) > 0
    assert any(row[0] == "conformer 2" for row in found.table())
