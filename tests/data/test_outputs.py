"""The outputs of DFT codes give each converged step with its labels, and nothing else."""

import gzip
import warnings
from contextlib import suppress

import numpy as np
import pytest
from ase.units import Bohr, Hartree
from data.output_writers import SMEARING, water_steps
from data.reading_helpers import assert_refused, saved

import symmforce
from data import output_writers as write

MOLECULAR = [write.gaussian, write.orca]
WITH_SMEARING = [write.outcar, write.vasprun, write.castep, write.aims]
WITH_STEPS = [*MOLECULAR, *WITH_SMEARING, write.espresso]
PROGRAMS = [*WITH_STEPS, write.cp2k]


def steps_for(program, count, seed=0):
    return water_steps(count, program not in MOLECULAR, seed)


def assert_gives(frames, steps):
    assert len(frames) == len(steps)
    for frame, step in zip(frames, steps, strict=True):
        assert frame.numbers.tolist() == [8, 1, 1]
        assert frame.pbc.tolist() == step.pbc.tolist()
        np.testing.assert_allclose(frame.cell, step.cell, atol=1e-6)
        np.testing.assert_allclose(frame.positions, step.positions, atol=1e-6)
        np.testing.assert_allclose(frame.get_potential_energy(), step.info["energy"], atol=1e-6, rtol=0)
        np.testing.assert_allclose(frame.get_forces(), step.arrays["forces"], atol=1e-6)
        if step.pbc.any():
            np.testing.assert_allclose(frame.get_stress(voigt=False), step.info["stress"], atol=1e-6)


@pytest.mark.parametrize("program", [*WITH_STEPS, write.ml_ab])
@pytest.mark.parametrize("saving", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_every_step_is_read_whatever_the_file_is_called(tmp_path, program, saving):
    steps = steps_for(program, 3)
    assert_gives(symmforce.read(saved(tmp_path, saving(program(steps)), "job.17")), steps)


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_job_of_a_compressed_file_is_read(tmp_path, program):
    steps = steps_for(program, 3)
    text = "".join(program([step]) for step in steps)
    assert_gives(symmforce.read(saved(tmp_path, gzip.compress(text.encode()), "jobs.out.gz")), steps)


@pytest.mark.parametrize("program", WITH_STEPS)
def test_unconverged_steps_are_left_out_with_one_warning(tmp_path, program):
    steps = steps_for(program, 4)
    steps[0].info["converged"] = steps[2].info["converged"] = False
    with pytest.warns(symmforce.DataWarning, match="left out 2 of 4 steps: 2 unconverged") as caught:
        frames = symmforce.read(saved(tmp_path, program(steps), "job.out"))
    assert len(caught) == 1
    assert_gives(frames, steps[1::2])


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_file_with_no_converged_step_is_refused(tmp_path, program):
    steps = steps_for(program, 1)
    steps[0].info["converged"] = False
    assert_refused(saved(tmp_path, program(steps), "job.out"), "1 unconverged")


@pytest.mark.parametrize("program", [*WITH_STEPS, write.ml_ab])
def test_a_file_that_is_cut_anywhere_gives_whole_steps_and_a_warning(tmp_path, program):
    steps = steps_for(program, 3)
    text = program(steps)
    first_cut = len(program(steps[:1])) + 100
    counts = set()
    for length in range(first_cut, len(text) - 60, 23):
        with pytest.warns(symmforce.DataWarning, match="cut off"):
            frames = symmforce.read(saved(tmp_path, text[:length], "job.out"))
        assert_gives(frames, steps[: len(frames)])
        counts.add(len(frames))
    assert counts >= {1, 2}


@pytest.mark.parametrize("program", [*PROGRAMS, write.ml_ab])
def test_a_lost_line_gives_frames_or_our_own_message(tmp_path, program):
    lines = program(steps_for(program, 2)).splitlines(keepends=True)
    for lost in range(len(lines)):
        path = saved(tmp_path, "".join(lines[:lost] + lines[lost + 1 :]), "job.out")
        with warnings.catch_warnings(action="ignore"), suppress(symmforce.InputError):
            assert all(len(atoms) == 3 for atoms in symmforce.read(path))


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_unit_option_changes_an_output_and_none_is_advised(tmp_path, program):
    steps = steps_for(program, 1)
    steps[0].arrays["forces"] *= 20
    path = saved(tmp_path, program(steps), "job.out")
    assert_gives(symmforce.read(path), steps)
    assert_gives(symmforce.read(path, energy_unit="kcal/mol", length_unit="Bohr"), steps)


@pytest.mark.parametrize("program", WITH_SMEARING)
def test_the_free_energy_can_be_chosen(tmp_path, program):
    steps = water_steps(1)
    (frame,) = symmforce.read(saved(tmp_path, program(steps), "job.out"), energy_key="free_energy")
    assert frame.get_potential_energy() == pytest.approx(steps[0].info["energy"] - SMEARING, abs=1e-6)


def test_a_hybrid_functional_gives_its_last_energy(tmp_path):
    steps = water_steps(2)
    assert_gives(symmforce.read(saved(tmp_path, write.espresso(steps, is_hybrid=True), "pw.out")), steps)


def test_the_steps_of_vasps_force_field_are_left_out(tmp_path):
    steps = water_steps(3)
    end = " General timing"
    text = write.outcar(steps[:1], "6.4.2").replace(end, write.vasp_results(steps[1], "ML ") + end)
    saved(tmp_path, "another job's structure\n", "POSCAR")
    with pytest.warns(symmforce.DataWarning, match="1 machine-learned"):
        assert_gives(symmforce.read(saved(tmp_path, text, "OUTCAR")), steps[:1])


def test_gaussians_forces_are_refused_without_positions_in_their_axes(tmp_path):
    text = write.gaussian(water_steps(1, periodic=False), orientations=["Standard"])
    assert_refused(saved(tmp_path, text, "job.log"), "other axes.*NoSymm")


def test_gaussians_correlated_energy_replaces_that_of_the_scf(tmp_path):
    text = write.gaussian(water_steps(1, periodic=False))
    text = text.replace(" ***** Axes", " E2 =    -0.2D+00 EUMP2 =    -0.76200000000000D+02\n ***** Axes")
    (frame,) = symmforce.read(saved(tmp_path, text, "job.log"))
    assert frame.get_potential_energy() == pytest.approx(-76.2 * Hartree, abs=1e-6)


def test_cp2ks_dynamics_takes_its_positions_from_the_file_beside_the_log(tmp_path):
    steps = water_steps(3)
    log = saved(tmp_path, write.cp2k(steps, "MD"), "md.log")
    with pytest.warns(symmforce.DataWarning, match="2 without positions.*-pos- file"):
        assert_gives(symmforce.read(log), steps[:1])
    saved(tmp_path, write.cp2k_trajectory(steps), "water-pos-1.xyz")
    assert_gives(symmforce.read(log), steps)
    assert_gives(symmforce.read(tmp_path), steps)


@pytest.mark.parametrize("name", ["water-frc-1.xyz", "renamed.xyz"])
def test_cp2ks_forces_are_not_taken_for_positions(tmp_path, name):
    text = write.cp2k_trajectory(water_steps(2), lambda atoms: atoms.arrays["forces"] * Bohr / Hartree)
    assert_refused(saved(tmp_path, text, name), "CP2K's force file.*name the run's log")


def test_a_folder_means_its_outputs_and_holds_no_step_twice(tmp_path):
    steps = water_steps(3)
    for name in ("a", "b/deep"):
        (tmp_path / name).mkdir(parents=True)
    saved(tmp_path, write.outcar(steps[:2]), "a/OUTCAR")
    saved(tmp_path, write.vasprun(steps[:2]), "a/vasprun.xml")
    saved(tmp_path, "1\n\nH 0 0 0\n", "a/start.xyz")
    saved(tmp_path, write.castep(steps[2:]), "b/deep/water.castep")
    saved(tmp_path, "to do: more k-points\n", "notes.txt")
    assert_gives(symmforce.read(tmp_path), steps)


@pytest.mark.parametrize(
    ("name", "text", "pattern"),
    [
        ("job.out", "  Welcome to Q-Chem\n", "the output of Q-Chem; SymmForce does not read"),
        ("OSZICAR", "       N       E       dE       d eps\n", "name OUTCAR or vasprun.xml"),
        ("ph.out", "     Program PHONON v.7.2 starts on  1Jan2024\n", "other than pw.x"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, text, pattern):
    assert_refused(saved(tmp_path, text, name), pattern)
