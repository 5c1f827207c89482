"""No command's answer depends on how its structures happen to be written."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import TINY, alloy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import symmforce
from symmforce.workflows.melt.run import unit_cell

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning", "ignore:.*crystal system")
FORMATS = "xyz", "vasp", "cif", "traj"
SEEDS = st.integers(0, 999)
quick = settings(max_examples=4)


def rewritten(frames, seed):
    """The same frames with the atoms in another order, turned, shifted, and in other cell vectors."""
    rng, found = np.random.default_rng(seed), []
    order = rng.permutation(len(frames[0]))
    turn, shift = Rotation.random(random_state=seed).as_matrix(), rng.uniform(-9, 9, 3)
    vectors = (np.eye(3) + np.triu(rng.integers(-1, 2, (3, 3)), 1))[np.roll(range(3), seed)]
    for atoms in frames:
        found.append(atoms[order])
        found[-1].positions = found[-1].positions @ turn + shift
        found[-1].cell = vectors @ atoms.cell @ turn
        found[-1].wrap()
    return found


def from_a_file(atoms, seed, use):
    """What `use` gives for a structure that is rewritten and saved in one of the formats."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"structure.{FORMATS[seed % len(FORMATS)] if atoms.pbc.any() else 'xyz'}")
        ase.io.write(path, rewritten([atoms], seed)[0])
        return use(path)


def once(function):
    """The answer for the plain structure is found only for the first example."""
    found = []
    return lambda *arguments: (found or found.append(function(*arguments)) or found)[0]


def ordered():
    crystal = bulk("Cu", a=3.85, cubic=True)
    crystal.symbols[:2] = "Au"
    return crystal


@quick
@given(SEEDS)
def test_predict_relax_and_md(trained, seed):
    def figures(source):
        (result,) = trained.predict(source, dtype="float64")
        (minimum,) = symmforce.relax(trained, source, cell="full", fmax=1e-4, dtype="float64")
        last = symmforce.md(trained, source, steps=20, timestep=2, dtype="float64")
        forces = np.sort(np.linalg.norm(result["forces"], axis=1))
        return [
            result["energy"],
            *forces,
            minimum.get_potential_energy(),
            minimum.cell.volume,
            last.get_kinetic_energy(),
        ]

    assert from_a_file(alloy(), seed, figures) == pytest.approx(figures(alloy()), abs=2e-3)


@quick
@given(SEEDS)
def test_select(trained, seed):
    pool = [alloy(k, rattle=0.03 * k) for k in range(1, 8)]
    others = [rewritten([atoms], seed + k)[0] for k, atoms in enumerate(pool)]
    assert list(symmforce.select(trained, others, 3)) == list(symmforce.select(trained, pool, 3))


def crystal_figures(model, source):
    with patch("symmforce.inference.committee.Committee.leaves_open", lambda *_: False):
        found = symmforce.properties(model, source, supercell=8)
    surfaces = sorted(each.energy for each in found.surfaces.values())
    return [
        found.density,
        found.bulk_modulus,
        found.shear_modulus,
        found.phonons.highest,
        found.vacancy_energy,
        *surfaces,
    ]


plain_crystal = once(crystal_figures)


@settings(max_examples=2)
@given(SEEDS)
def test_the_properties_of_a_crystal(trained, seed):
    found = from_a_file(ordered().repeat((1, 2, 1)), seed + 1, lambda path: crystal_figures(trained, path))
    assert found == pytest.approx(plain_crystal(trained, ordered()), rel=3e-3)


@quick
@given(SEEDS)
def test_the_properties_of_a_molecule(trained, seed):
    def figures(source):
        found = symmforce.properties(trained, source)
        return [found.free_energy, *found.frequencies / 1000]

    cluster = Atoms("Cu3Au", 1.75 * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1.1, 1.1, 1.1]]))
    boxed = Atoms(cluster, cell=[16] * 3, pbc=True)
    assert from_a_file(boxed if seed % 2 else cluster, seed, figures) == pytest.approx(
        figures(cluster), abs=1e-3
    )


def hop():
    perfect = alloy(3, repeat=(2, 2, 2), rattle=0)
    first, last = perfect[1:], perfect[1:]
    last.positions[0] = perfect.positions[0]
    return first, last


def barrier_figures(model, first, last):
    found = symmforce.barrier(model, first, last)
    return [found.barrier.value, found.reverse_barrier.value, found.free_energy_barrier.value]


plain_barrier = once(barrier_figures)


@quick
@given(SEEDS)
def test_barrier_with_each_end_written_in_its_own_way(trained, seed):
    first, last = hop()
    found = from_a_file(
        first,
        seed,
        lambda one: from_a_file(last, seed + 1, lambda other: barrier_figures(trained, one, other)),
    )
    assert found == pytest.approx(plain_barrier(trained, first, last), abs=2e-3)


@quick
@given(SEEDS)
def test_the_cell_that_melt_runs(seed):
    """A run's own figures scatter, so it is its start that must be the same."""
    found = from_a_file(
        ordered().repeat((2, 1, 1)), seed, lambda path: unit_cell(symmforce.read(path)[0], "")
    )
    expected = unit_cell(ordered(), "")
    assert found.cell.cellpar() == pytest.approx(expected.cell.cellpar(), abs=1e-3)
    assert np.sort(found.get_all_distances(mic=True), None) == pytest.approx(
        np.sort(expected.get_all_distances(mic=True), None), abs=1e-3
    )


@settings(max_examples=2)
@given(SEEDS)
def test_the_minimum_that_learn_finds(seed):
    def energy(source):
        with tempfile.TemporaryDirectory() as folder:
            symmforce.learn(source, EMT, Path(folder, "m.safetensors"), task="relax", **TINY)
            return ase.io.read(Path(folder, "m.relaxed.xyz")).get_potential_energy()

    perfect = Atoms(ordered(), calculator=EMT())
    rattled = ordered()
    rattled.rattle(0.05)
    assert from_a_file(rattled, seed + 2, energy) == pytest.approx(perfect.get_potential_energy(), abs=3e-3)


@quick
@given(SEEDS)
def test_analyze(seed):
    def figures(frames, ending):
        with tempfile.TemporaryDirectory() as folder:
            ase.io.write(path := Path(folder, f"run.{ending}"), frames)
            found = symmforce.analyze(path, frame_time=500, temperature=800, skip=0)
        order = [shell.value for shell in found.short_range_order["Br-I"]]
        return [found.diffusion["Li"].value, found.ionic_conductivity.nernst_einstein.value, *order]

    rng, crystal = np.random.default_rng(0), bulk("LiI", "rocksalt", a=6, cubic=True).repeat(2)
    crystal.symbols[rng.choice(np.flatnonzero(crystal.symbols == "I"), 12, replace=False)] = "Br"
    walks = rng.normal(0, 0.6, (80, 64, 3)).cumsum(0) * (crystal.numbers == 3)[:, None]
    frames = [
        Atoms(crystal, positions=crystal.positions + each + rng.normal(0, 0.1, each.shape)) for each in walks
    ]
    assert figures(rewritten(frames, seed), ("xyz", "traj")[seed % 2]) == pytest.approx(
        figures(frames, "xyz"), rel=0.02, abs=0.01
    )
