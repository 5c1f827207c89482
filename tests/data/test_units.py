import re

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from data.reading_helpers import alloy_frames, assert_same_frames

import symmforce
from symmforce import DataWarning, InputError
from symmforce.data.reading import load_frames
from symmforce.data.units import conversion
from symmforce.options.reading import DataOptions

HARTREE, BOHR, KCAL, GPA = 27.211386, 0.52917721, 0.04336410, 1 / 160.21766


@pytest.mark.parametrize(
    ("quantity", "names", "factor"),
    [
        ("energy", ["Hartree", "ha", "a.u.", "hartrees"], HARTREE),
        ("energy", ["Ry"], HARTREE / 2),
        ("energy", ["kcal/mol", "KCAL_MOL"], KCAL),
        ("energy", ["kJ/mol"], KCAL / 4.184),
        ("length", ["Å", "angstroms"], 1),
        ("length", ["Bohr", "au"], BOHR),
        ("stress", ["GPa"], GPA),
        ("stress", ["kbar", "kB"], GPA / 10),
        ("stress", ["eV/Å³", "eV/A^3", "ev/ang**3"], 1),
        ("stress", ["Ry/Bohr3"], HARTREE / 2 / BOHR**3),
    ],
)
def test_units_have_their_textbook_values(quantity, names, factor):
    for name in names:
        units = conversion(DataOptions(**{f"{quantity}_unit": name}))
        assert getattr(units, quantity) == pytest.approx(factor, rel=1e-6)


def test_an_unknown_unit_lists_the_known_ones():
    with pytest.raises(InputError, match=r"--energy-unit: unknown unit 'Bohr'.*kcal/mol"):
        conversion(DataOptions(energy_unit="Bohr"))


def in_units(energy=1, length=1, stress=None, count=3):
    """The alloy frames in other units, with a virial unless the stress has a unit of its own."""
    frames = []
    for original in alloy_frames(count):
        atoms = original.copy()
        atoms.set_cell(atoms.cell / length, scale_atoms=True)
        atoms.info["energy"] = original.get_potential_energy() / energy
        atoms.arrays["forces"] = original.get_forces() * length / energy
        if stress:
            atoms.info["stress"] = original.get_stress() / stress
        else:
            atoms.info["virial"] = -original.get_stress() * original.get_volume() / energy
        frames.append(atoms)
    return frames


@pytest.mark.parametrize(
    ("factors", "options"),
    [
        ((HARTREE, BOHR), {"energy_unit": "Hartree", "length_unit": "Bohr"}),
        ((HARTREE, BOHR, HARTREE / BOHR**3), {"energy_unit": "Hartree", "length_unit": "Bohr"}),
        ((KCAL, 1, GPA), {"energy_unit": "kcal/mol", "stress_unit": "GPa"}),
    ],
)
def test_named_units_are_converted(factors, options):
    assert_same_frames(symmforce.read(in_units(*factors), **options), alloy_frames())


@pytest.mark.parametrize(
    ("factors", "pattern"),
    [
        ((KCAL, 1, 1), "kcal/mol.*--energy-unit"),
        ((HARTREE,), "Hartree.*--energy-unit"),
        ((1, BOHR), "Bohr.*--length-unit"),
        ((1, 10, 1), "nm.*--length-unit"),
        ((1, 1, GPA / 10), "kbar.*--stress-unit"),
    ],
)
def test_values_in_other_units_get_a_warning(factors, pattern):
    with pytest.warns(DataWarning) as caught:
        symmforce.read(in_units(*factors))
    assert any(re.search(pattern, str(warning.message)) for warning in caught)


def test_all_electron_energies_show_their_unit_without_forces():
    silicon = bulk("Si")
    silicon.info["energy"] = -578.7 * HARTREE
    assert symmforce.read(silicon)[0].get_potential_energy() == -578.7 * HARTREE
    for energy, unit in [(-578.7, "Hartree"), (-578.7 * HARTREE / KCAL, "kcal/mol")]:
        silicon.info["energy"] = energy
        with pytest.warns(DataWarning, match=unit):
            symmforce.read(silicon)


def test_naming_the_default_unit_vouches_for_it():
    frames = symmforce.read(in_units(KCAL, 1, GPA), energy_unit="eV", stress_unit="eV/Å³")
    assert np.abs(frames[0].get_forces()).max() > 10


@pytest.mark.parametrize("displacement", [0, 0.002, 0.01, 0.2])
def test_small_or_large_displacements_raise_no_alarm(displacement):
    frames = [bulk("Al").repeat(2) for _ in range(4)]
    for seed, atoms in enumerate(frames):
        atoms.set_cell([[1, 0, 0], [7, 1, 0], [0, -5, 1]] @ atoms.cell.array)  # the same lattice, oblique
        atoms.rattle(displacement, seed=seed)
        atoms.calc = EMT()
        atoms.get_forces()
    assert len(symmforce.read(frames)) == 4


@pytest.mark.parametrize(("factor", "unit"), [(HARTREE, "Hartree"), (KCAL, "kcal/mol")])
def test_a_plainly_wrong_unit_stops_a_fit_until_it_is_named(factor, unit):
    frames = in_units(factor, count=12)
    with pytest.raises(InputError, match=f"{unit}.*--energy-unit"):
        symmforce.train(frames, epochs=1)
    named = load_frames(frames, DataOptions(energy_unit=unit), refuses_wrong_units=True)
    assert named[0].energy == pytest.approx(alloy_frames()[0].get_potential_energy())
