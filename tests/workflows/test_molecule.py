import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.optimize import BFGS
from ase.thermochemistry import IdealGasThermo
from ase.vibrations import Infrared, Vibrations
from helpers import ALL_MODES, ROOT, from_smiles, shuffled
from rdkit import Chem
from rdkit.Chem import AllChem

import symmforce
from symmforce import InputError
from symmforce.compute import Compute
from symmforce.dynamics.modes import WAVENUMBERS, refine
from symmforce.inference.committee import OF_DERIVATIVES, Committee, scatter
from symmforce.inference.evaluator import Evaluator
from symmforce.workflows.properties.conformers import guesses_for
from symmforce.workflows.properties.point_group import PointGroup
from symmforce.workflows.properties.topology import Topology

MOLAR = units.mol / units.J


@pytest.mark.parametrize(
    ("name", "rotations"),
    [("H2O", 2), ("NH3", 3), ("CH4", 12), ("C6H6", 12), ("C2H6", 6), ("CO2", 2), ("HCN", 1)],
)
def test_symmetry_numbers(name, rotations):
    atoms = molecule(name)
    atoms.rotate(33, (1, 2, 3))
    assert PointGroup.of(atoms) == (rotations, True)


@pytest.mark.parametrize(
    ("smiles", "rotations"),
    [("CC#CC", 18), ("Cc1ccccc1", 6), ("C[N+](=O)[O-]", 6), ("Cc1ccc(C)cc1", 36), ("c1ccccc1C#Cc1ccccc1", 8)],
)
def test_symmetry_numbers_with_free_rotors_are_the_textbooks(smiles, rotations):
    topology = Topology(atoms := from_smiles(smiles))
    for torsion in topology.torsions:
        atoms = torsion.turned(atoms, 0.3)
    assert PointGroup.of(atoms, topology.torsions) == (rotations, True)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "smiles", ["O=Cc1cccc([N+](=O)[O-])c1", "Cc1c([N+](=O)[O-])cc([N+](=O)[O-])cc1[N+](=O)[O-]"]
)
def test_the_bonds_are_found_in_any_order_of_the_atoms(smiles, seed):
    assert Topology(shuffled(from_smiles(smiles), seed)).smiles == Chem.CanonSmiles(smiles)


@pytest.mark.parametrize(
    ("smiles", "is_chiral"),
    [
        ("FC=C=CF", True),
        ("FC=C=C", False),
        ("FC=C=C=CF", False),
        ("C[C@H](F)O", True),
        ("C[C@H](F)[C@H](F)C", False),  # It is meso.
        ("C[C@H](F)[C@@H](F)C", True),
        ("Cc1cccc(F)c1-c1c(C)cccc1F", True),
        ("Fc1ccccc1-c1ccccc1F", False),
        ("CCCC", False),
    ],
)
def test_a_mirror_image_is_another_compound_only_if_no_turn_reaches_it(smiles, is_chiral):
    assert Topology(from_smiles(smiles)).is_chiral == is_chiral


def test_a_radical_gets_other_shapes_too():
    shapes = guesses_for(Topology(from_smiles("[CH2]CCF")))
    assert {round(abs(np.cos(np.radians(each.get_dihedral(0, 1, 2, 3) / 2)))) for each in shapes} == {0, 1}


@pytest.fixture(scope="module")
def small():
    """A model of MMFF's butyne, whose methyls turn freely, and of its methanol."""
    rng, frames = np.random.default_rng(0), []
    for smiles in ("CC#CC", "CO") * 50:
        atoms, bonded = from_smiles(smiles), Chem.AddHs(Chem.MolFromSmiles(smiles))
        atoms = Topology(atoms).torsions[0].turned(atoms, rng.uniform(0, 7))
        atoms.positions += rng.normal(0, rng.uniform(0.005, 0.04), atoms.positions.shape)
        bonded.AddConformer(Chem.Conformer(len(atoms)))
        bonded.GetConformer().SetPositions(atoms.positions)
        field = AllChem.MMFFGetMoleculeForceField(bonded, AllChem.MMFFGetMoleculeProperties(bonded))
        energy, gradient = field.CalcEnergy(), np.reshape(field.CalcGrad(), (-1, 3))
        unit = units.kcal / units.mol
        atoms.calc = SinglePointCalculator(atoms, energy=unit * energy, forces=-unit * gradient)
        frames.append(atoms)
    return symmforce.train(frames, epochs=120, preset="fast", cutoff=3.5, threads=1)


def quanta_of(model, atoms, folder):
    atoms.calc = symmforce.SymmForceCalculator(model, dtype="float64", max_uncertainty=1e9)
    BFGS(atoms, logfile=None).run(1e-4)
    vibrations = Vibrations(atoms, name=folder, delta=1e-3)
    vibrations.run()
    return np.sort(abs(vibrations.get_energies()))[6:]


def test_a_methyl_that_turns_freely_has_the_entropy_of_a_rotor(small, tmp_path):
    found = symmforce.properties(small, atoms := from_smiles("CC#CC"))
    gas = IdealGasThermo(quanta_of(small, atoms, tmp_path)[1:], "nonlinear", 0, atoms, 18, 0, **ALL_MODES)
    reduced = atoms.get_moments_of_inertia()[0] / 4 * units._amu * 1e-20
    rotor = np.log(np.sqrt(8 * np.pi**3 * reduced * units._k * 298.15) / units._hplanck) + 0.5
    expected = gas.get_entropy(298.15, 101325, verbose=False) + units.kB * rotor
    assert MOLAR * found.entropy == pytest.approx(MOLAR * expected, abs=0.5)
    assert [(each.symmetry_number, each.degeneracy) for each in found.conformers] == [(18, 1)]


def test_each_place_of_an_isotope_is_a_conformer(small, tmp_path):
    free_energies = []
    for place in (2, 3, 4):
        atoms = from_smiles("CO")
        atoms.set_masses(np.where(np.arange(6) == place, 2.014, atoms.get_masses()))
        quanta = quanta_of(small, atoms, tmp_path / str(place))
        gas = IdealGasThermo(quanta, "nonlinear", atoms.get_potential_energy(), atoms, 1, 0)
        free_energies.append(gas.get_gibbs_energy(150, 101325, verbose=False) / (units.kB * 150))
    found = symmforce.properties(small, atoms, temperature=150)
    assert sorted(each.degeneracy for each in found.conformers) == [1, 2]
    assert -found.free_energy / (units.kB * 150) == pytest.approx(
        np.logaddexp.reduce(np.negative(free_energies)), abs=0.01
    )


@pytest.mark.parametrize(("symbol", "entropy"), [("Cu", 166.398), ("Au", 180.505)])
def test_a_lone_atom_has_the_tabulated_entropy_with_its_spin(trained, symbol, entropy, tmp_path):
    """The tables are for 1 bar."""
    found = symmforce.properties(trained, Atoms(symbol), tmp_path / "page.html")
    assert MOLAR * found.entropy == pytest.approx(entropy - 8.314 * np.log(1.01325), abs=0.02)


def test_the_spin_follows_the_moments_or_the_electrons(trained):
    def entropy(atoms):
        return symmforce.properties(trained, atoms).entropy / units.kB

    dimer, trimer = Atoms("Cu2", [[0, 0, 0], [2.3, 0, 0]]), Atoms("Cu3", 1.7 * np.eye(3))
    assert entropy(Atoms(dimer, magmoms=[1, 1])) - entropy(dimer) == pytest.approx(np.log(3))
    assert entropy(Atoms(trimer, magmoms=[1, 1, 1])) - entropy(trimer) == pytest.approx(np.log(4 / 2))
    with pytest.raises(InputError, match="87 electrons cannot have a spin with 2S \\+ 1 = 1"):
        entropy(Atoms(trimer, info={"multiplicity": 1}))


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
    sides = {round(np.cos(np.radians(each.get_dihedral(0, 1, 2, 8)))) for each in guesses_for(topology)}
    assert sides == {1, -1}


@pytest.mark.long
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
    lowest = Atoms(boxed.numbers, found.conformers[0].positions)
    members = Committee(Evaluator(model, Compute.choose(dtype="float64", device="cpu"))).members()
    spectra = [WAVENUMBERS * refine(each, lowest, 0, 1e-9).modes.frequencies for each in members]
    expected = OF_DERIVATIVES * scatter(spectra - found.frequencies)
    assert np.median(found.model_error.frequencies / expected) == pytest.approx(1, abs=0.25)
    assert any(row[0] == "conformer 2" for row in found.table())
