import numpy as np
import pytest
from ase.units import Hartree
from data.reading_helpers import LATTICE, VOLUME, assert_refused, dimer, saved

from symmforce import DataWarning
from symmforce.data.reading import load_frames
from symmforce.options.reading import DataOptions

STRESS = np.array([[0.01, 0.06, 0.05], [0.06, 0.02, 0.04], [0.05, 0.04, 0.03]])


def quoted(values):
    return '"' + " ".join(map(str, np.ravel(values))) + '"'


@pytest.fixture
def load(tmp_path):
    def load_one(text, **options):
        (frame,) = load_frames(saved(tmp_path, text), DataOptions(**options))
        return frame

    return load_one


@pytest.mark.parametrize(
    "key",
    [
        "energy",
        "ENERGY",
        "free_energy",
        "TotEnergy",
        "totalenergy",
        "REF_energy",
        "DFTEnergy",
        "gap_energy",
        "pbe0-energy",
        "energy_dft",
        "energy_sigma_0",
        "Etot",
        "E",
    ],
)
def test_the_energy_is_found_under_any_usual_key(load, key):
    frame = load(dimer(f"{key}=-1.5"))
    assert (frame.energy, frame.keys) == (-1.5, {"energy": key})


@pytest.mark.parametrize("key", ["forces", "Force", "frc", "REF_forces", "dft_force", "forces_pbe", "F"])
def test_the_forces_are_found_under_any_usual_key(load, key):
    assert load(dimer("", f":{key}:R:3", "1 2 3")).forces.tolist() == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    "fields",
    [
        f"stress={quoted(STRESS)}",
        f"REF_stress={STRESS.tolist()}",
        'Stress="0.01 0.02 0.03 0.04 0.05 0.06"',
        f"virial={quoted(-VOLUME * STRESS)}",
        f"REF_virials={quoted(-VOLUME * STRESS)}",
        f"stress={quoted(STRESS)} dft_virial={quoted((-VOLUME * STRESS).round(4))}",
    ],
)
def test_the_stress_is_found_in_any_usual_form(load, fields):
    np.testing.assert_allclose(
        load(dimer(f"{LATTICE} {fields}")).labels["stress"], [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    )


def test_other_quantities_are_not_labels(load):
    others = (
        "kinetic_energy=1 fermi_energy=2 energy_sigma=3 config_energy_weight=4 symmforce_energy=5 "
        "max_force=6 force_field=UFF calc_stress=T"
    )
    with pytest.warns(DataWarning, match="calc_stress"):
        assert load(dimer(others, ":symmforce_forces:R:3", "1 2 3")).keys == {}
    frame = load(dimer("energy=-1 energy_per_atom=-0.5 formation_energy=2", ":energies:R:1", "-0.5"))
    assert frame.energy == -1


def test_energy_wins_over_free_energy_unless_that_is_named(load):
    text = dimer("free_energy=-1.1 energy=-1.0")
    assert load(text).energy == -1.0
    assert load(text, energy_key="free_energy").energy == -1.1


def test_a_named_key_settles_a_conflict_and_none_leaves_a_label_out(load):
    text = dimer(f"energy=1 symmforce_energy=2 Y=3 virial={quoted(STRESS)}")
    assert load(text, energy_key="symmforce_energy", virial_key="none").energy == 2
    assert load(text, energy_key="y", stress_key="none").keys == {"energy": "Y"}


REFUSED = {
    "dft_energy and gap_energy differ.*--energy-key": dimer("dft_energy=1 gap_energy=1.001"),
    "force and REF_forces differ.*--forces-key": dimer("", ":force:R:3:REF_forces:R:3", "1 2 3 1 2 4"),
    "frame 1: .*opposite sign.*--stress-key.*--virial-key": dimer(
        f"{LATTICE} stress={quoted(STRESS)} virial={quoted(VOLUME * STRESS)}"
    ),
    "is --stress-unit right": dimer(
        f"{LATTICE} stress={quoted(160 * STRESS)} virial={quoted(-VOLUME * STRESS)}"
    ),
    r"energy should be one number, but is '\*\*\*'": dimer("energy=***"),
    r"energy should be one number, but is '\[-1 5\]'": dimer("energy=-1,5"),
    "energy should be one number, but is ''": dimer("energy= step=1"),
    "energy should be one number, but is 'True'": dimer("energy -1.5"),
    "energy holds nan": dimer("energy=NaN"),
    "forces should be three numbers for each atom": dimer("", ":forces:R:2", "1 2"),
    "stress should be six or nine numbers": dimer(f'{LATTICE} stress="1 2 3"'),
    "stress is not symmetric": dimer(f"{LATTICE} stress={quoted(np.triu(STRESS))}"),
    "has virial, but no cell.*--virial-key none": dimer(f"virial={quoted(STRESS)}"),
    "a weight is a finite number": dimer("weight=-1"),
    "weight and config_weight differ": dimer("weight=1 config_weight=2"),
}


@pytest.mark.parametrize("pattern", REFUSED)
def test_an_unusable_or_ambiguous_label_is_refused(tmp_path, pattern):
    assert_refused(saved(tmp_path, REFUSED[pattern]), pattern)


def test_a_named_key_that_no_frame_has_lists_the_keys(tmp_path):
    assert_refused(
        saved(tmp_path, dimer("step=1 dft_energy=1")), "'enrgy'.*dft_energy, step", energy_key="enrgy"
    )


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (dimer("energy_per_atom=-1"), "energy_per_atom"),
        (dimer("", ":energy:R:1", "-1"), "energy"),
        (dimer("", ":gradient:R:3", "1 2 3"), "gradient"),
        ("1\n energy: -5.07 gnorm: 0.001\nH 0 0 0\n", "comment"),
    ],
)
def test_a_field_that_only_resembles_the_missing_label_is_reported(load, text, key):
    with pytest.warns(DataWarning, match=f"their {key} was not taken"):
        assert load(text).keys == {}


def test_frames_without_the_named_key_are_reported(tmp_path):
    path = saved(tmp_path, dimer("dft_energy=1") + dimer("energy=2"))
    with pytest.warns(DataWarning, match="no energy in 1 of its frames"):
        frames = load_frames(path, DataOptions(energy_key="dft_energy"))
    assert [frame.energy for frame in frames] == [1, None]


def test_zeros_are_a_stress_for_a_crystal_but_a_placeholder_for_a_molecule(load):
    zeros = f"stress={quoted(np.zeros(9))}"
    assert load(dimer(zeros)).labels == {}
    assert load(dimer(f"{LATTICE} {zeros}")).labels["stress"].tolist() == [0] * 6


@pytest.mark.parametrize("comment", [" i =   1, time =   0.500, E =   -17.1", "i=1,E=-17.1"])
def test_cp2k_energies_are_in_hartree_unless_told_otherwise(load, comment):
    text = f"1\n{comment}\nO 0 0 0\n"
    with pytest.warns(DataWarning, match="CP2K"):
        assert load(text).energy == pytest.approx(-17.1 * Hartree)
    assert load(text, energy_unit="eV").energy == -17.1


@pytest.mark.parametrize("key", ["weight", "Weight", "config_weight"])
def test_a_frame_has_its_weight(load, key):
    assert load(dimer(f"{key}=2.5 molecular_weight=127")).weight == 2.5


def test_the_stress_takes_the_weight_of_the_key_that_gave_it(load):
    weights = "config_energy_weight=2 config_forces_weight=3 config_stress_weight=0 config_virials_weight=5"
    assert load(dimer(f"{LATTICE} {weights} virial={quoted(STRESS)}")).label_weights == {
        "energy": 2,
        "forces": 3,
        "stress": 5,
    }
    assert load(dimer(f"{LATTICE} {weights} stress={quoted(STRESS)}")).label_weights == {
        "energy": 2,
        "forces": 3,
        "stress": 0,
    }
