import re
import warnings

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import fcc111
from ase.cluster import Icosahedron
from helpers import ROOT, TINY, alloy, alloy_frames, labelled

import symmforce
from symmforce import DataWarning
from symmforce.data.checks.bad_frames import find_bad_frames
from symmforce.data.checks.summary import summarize
from symmforce.data.nearest import tree_of
from symmforce.data.reading import load_frames
from symmforce.options.reading import DataOptions
from symmforce.results import as_plain

KCAL = units.mol / units.kcal


def forty(sample):
    return alloy_frames(40) if sample == "alloy" else symmforce.read(ROOT / "data" / f"{sample}.xyz")[:160:4]


def spoiled(atoms, energy=lambda e: e, forces=1.0, scale=1.0, overlap=False):
    copy = Atoms(atoms.numbers, atoms.positions * scale, cell=atoms.cell * scale, pbc=atoms.pbc)
    if overlap:
        copy.positions[3] = copy.positions[1] + [0.01, 0, 0]
    copy.info["energy"] = energy(atoms.get_potential_energy())
    copy.arrays["forces"] = forces * atoms.get_forces()
    return copy


FAULTS = {
    "its energy is (9|10)\\S* eV above": {"energy": lambda e: e + 100},
    "its energy is (9|10)\\S* eV below": {"energy": lambda e: e - 100},
    "its (energy|RMS force) is": {"energy": lambda e: e * KCAL, "forces": KCAL},
    "(1.[89]|2) times as far apart .* Bohr": {"scale": 1 / units.Bohr},
    "0.5\\d times as far apart": {"scale": units.Bohr},
    "indices 1 and 3 are 0.01 Å apart": {"overlap": True},
}


@pytest.mark.parametrize("sample", ["alloy", "CuAgAu", "ethanol"])
@pytest.mark.parametrize("reason", FAULTS)
@pytest.mark.filterwarnings("ignore:.*name the file's unit")
def test_one_or_two_bad_frames_in_forty_are_named_with_their_reason(sample, reason):
    frames = forty(sample)
    for bad in ([7], [7, 22]):
        frames[bad[-1]] = spoiled(frames[bad[-1]], **FAULTS[reason])
        found = as_plain(summarize(load_frames(frames)))["bad_frames"]
        assert [entry["frame"] for entry in found] == [f"frames, frame {index + 1}" for index in bad]
        assert re.search(reason, found[0]["reason"])


def scaled(atoms, factor):
    atoms.set_cell(atoms.cell * factor, scale_atoms=True)
    return atoms


REAL_OUTLIERS = {
    "isolated atom": lambda: Atoms("Au"),
    "squeezed dimer": lambda: Atoms("CuAu", [[0, 0, 0], [1.1, 0, 0]]),
    "dimer": lambda: Atoms("Cu2", [[0, 0, 0], [2.2, 0, 0]]),
    "stretched dimer": lambda: Atoms("Cu2", [[0, 0, 0], [4.8, 0, 0]], cell=[20] * 3, pbc=True),
    "cluster": lambda: Icosahedron("Au", 2),
    "surface": lambda: fcc111("Cu", (2, 2, 3), vacuum=7),
    "vacancy": lambda: alloy(99)[1:],
    "hot liquid": lambda: alloy(99, repeat=(2, 2, 2), rattle=0.35),
    "compressed": lambda: scaled(alloy(99), 0.8),
    "crushed": lambda: scaled(alloy(99), 0.55),
    "expanded": lambda: scaled(alloy(99), 1.25),
    "gas": lambda: scaled(alloy(99), 1.89),
    "interstitial": lambda: alloy(99) + Atoms("Cu", [[1.9, 0, 0]]),
}


@pytest.mark.parametrize("stiffness", [0.3, 1, 2.5], ids=["like lithium", "EMT", "like tungsten"])
@pytest.mark.parametrize(
    "names", [*([name] for name in REAL_OUTLIERS), list(REAL_OUTLIERS)], ids=lambda n: n[-1]
)
def test_real_outliers_stay(names, stiffness):
    frames = alloy_frames(40) + [labelled(REAL_OUTLIERS[name](), ["energy", "forces"]) for name in names]
    frames = [spoiled(atoms, lambda e: stiffness * e, stiffness) for atoms in frames]
    assert find_bad_frames(load_frames(frames, DataOptions(energy_unit="eV"))) == {}


def test_training_leaves_a_bad_frame_out_unless_it_is_told_to_keep_it():
    frames, options = alloy_frames(40), TINY | {"epochs": 2, "valid_fraction": 0}
    clean = symmforce.train(frames[1:], **options)
    frames[0] = spoiled(frames[0], overlap=True)
    with pytest.warns(
        DataWarning, match=r"1 of 40 frames look wrong, and are left out.*\n  frames, frame 1: "
    ):
        screened = symmforce.train(frames, **options)
    assert screened.metadata["errors"] == clean.metadata["errors"]
    with pytest.warns(DataWarning, match="are kept"):
        kept = symmforce.train(frames, keep_bad_frames=True, **options)
    assert kept.repulsion.onset.min() < 0.02 < 2 < screened.repulsion.onset.min()


def test_training_names_the_labels_that_it_does_not_use(caplog):
    frames = alloy_frames(3)
    frames[0].info["dipole"] = np.ones(3)
    frames[1].arrays |= {"born_charges": np.ones((8, 9)), "initial_charges": np.ones(8)}
    with caplog.at_level("INFO"):
        symmforce.train(frames, epochs=1, stress_weight=0, **TINY)
    assert "Labels that the fit does not use: dipole (1), stress (3), born_charges (1)." in caplog.text


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("charge", [0, 0, 1], r"different total charges \(0 in 2, 1 in 1 frames\)"),
        ("total_charge", [-1, None, None], "different total charges"),
        ("multiplicity", [1, 3, 1], "different spins"),
        ("charge", [1, 1.0, 1 + 1e-6], None),
    ],
)
def test_mixed_charges_and_spins_are_refused_unless_the_user_has_decided(key, values, message):
    frames = alloy_frames(3)
    for atoms, value in zip(frames, values, strict=True):
        atoms.info |= {} if value is None else {key: value}
    if message:
        with pytest.raises(symmforce.InputError, match=f"{message}.*--charges"):
            symmforce.train(frames, epochs=30, **TINY)
    with warnings.catch_warnings(action="error"):
        symmforce.train(frames, epochs=30, charges=False if message else None, **TINY)


def test_frames_marked_for_testing_are_held_out():
    frames = alloy_frames(6)
    for atoms, mark in zip(frames, ["test", "train", "test"], strict=False):
        atoms.info["set"] = mark
    errors = symmforce.train(frames, epochs=1, **TINY).metadata["errors"]
    assert (errors["train"]["frames"], errors["valid"]["frames"]) == (4, 2)


def test_a_process_that_flushes_denormal_numbers_finds_nearest_points():
    points = np.random.default_rng(0).random((200, 3)) * [1, 0.01, 0.01]
    points[40:, 0] = 0
    torch.set_flush_denormal(True)
    try:
        _, nearest = tree_of(points).query(points)
    finally:
        torch.set_flush_denormal(False)
    assert nearest.tolist() == list(range(200))
