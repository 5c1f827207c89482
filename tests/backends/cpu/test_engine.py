from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from helpers import (
    CHARGED_SIZES,
    DEEP_SIZES,
    MESH_ERROR,
    MODEL_OPTIONS,
    ODD_SIZES,
    alloy,
    fit_for,
    random_model,
    reference_result,
    structures,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from symmforce import InputError
from symmforce.backends.cpu.engine import CpuEngine
from symmforce.backends.verlet import SKIN
from symmforce.compute import Compute
from symmforce.model.architecture import PRESETS, choose_architecture
from symmforce.options.training import ModelOptions


def engine_of(model, dtype="float64", threads=1):
    return CpuEngine(model, Compute.choose(device="cpu", dtype=dtype, threads=threads))


def assert_right(engine, model, atoms, tolerance=1e-10):
    expected, whole, parts = reference_result(model, atoms), engine(atoms), engine(atoms, stresses=True)
    for got, wanted in (
        (whole.energies, expected.energies),
        (whole.forces, expected.forces),
        (whole.strain_gradients.sum(0), expected.strain_gradients.sum(0)),
        (parts.strain_gradients, expected.strain_gradients),
    ):
        np.testing.assert_allclose(got, wanted, atol=tolerance * (1 + abs(wanted).max()), rtol=0)


@settings(max_examples=14)
@given(MODEL_OPTIONS, st.sampled_from([(29,), (1, 8), (1, 6, 8, 29, 79)]), st.data())
def test_the_engine_equals_the_torch_model(options, numbers, data):
    model = random_model(
        choose_architecture(options, len(numbers), 4.5), numbers, data.draw(st.integers(0, 99))
    )
    atoms = fit_for(model, data.draw(structures(numbers)))
    assert_right(engine_of(model), model, atoms, MESH_ERROR if model.charges else 1e-10)


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_in_single_precision(preset, many):
    sizes = choose_architecture(ModelOptions(preset, element_rank=1), 3 if many else 1, 4.5)
    model = random_model(sizes)
    for network in model.networks:
        network.mlp.gain.mul_(0.1)
    assert_right(engine_of(model, "float32"), model, alloy(repeat=(1, 2, 2)), 1e-4)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [("float32", ODD_SIZES), ("float64", ODD_SIZES), ("float64", DEEP_SIZES), ("float32", CHARGED_SIZES)],
)
def test_the_bits_do_not_depend_on_the_threads(dtype, sizes):
    model, atoms = random_model(sizes), alloy(repeat=(5, 5, 6), numbers=(1, 29, 79))
    one, *others = (engine_of(model, dtype, threads)(atoms, stresses=True) for threads in (1, 2, 3, 11))
    for other in others:
        for name in ("energies", "forces", "strain_gradients"):
            assert getattr(other, name).tobytes() == getattr(one, name).tobytes()


def test_engines_may_run_side_by_side():
    model, atoms = random_model(), alloy(repeat=(4, 4, 4))
    engines, expected = [engine_of(model, threads=2) for _ in range(4)], engine_of(model)(atoms).forces
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda engine: [engine(atoms) for _ in range(5)][-1], engines):
            np.testing.assert_array_equal(result.forces, expected)


def test_the_list_is_kept_until_an_atom_has_crossed_half_the_skin():
    model, atoms = random_model(), alloy()
    engine, builds = engine_of(model), []
    for _ in range(5):
        assert_right(engine, model, atoms)
        builds.append(engine.builds)
        atoms.positions[0, 0] += 0.2 * SKIN
    assert builds == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("pbc", [True, (True, False, True)])
@pytest.mark.parametrize("scale_atoms", [True, False])
def test_the_list_follows_a_changing_cell(scale_atoms, pbc):
    model, atoms, rng = random_model(), alloy(), np.random.default_rng(0)
    engine, atoms.pbc = engine_of(model), pbc
    for _ in range(25):
        assert_right(engine, model, atoms)
        atoms.set_cell(atoms.cell @ (0.992 * np.eye(3) + rng.normal(0, 0.005, (3, 3))), scale_atoms)
        atoms.positions += rng.normal(0, 0.01, (len(atoms), 3))
    assert 1 < engine.builds < 13


def test_wrapping_the_atoms_changes_nothing():
    model, atoms = random_model(), alloy()
    engine = engine_of(model)
    before = engine(atoms)
    atoms.wrap()
    np.testing.assert_allclose(engine(atoms).forces, before.forces, atol=1e-10)


def test_fragments_far_apart_need_no_more_memory():
    model, rng = random_model(), np.random.default_rng(0)
    centers = rng.uniform(-1e5, 1e5, (20, 1, 3))
    assert_right(
        engine_of(model), model, Atoms("Cu60", (centers + rng.normal(0, 2, (20, 3, 3))).reshape(-1, 3)), 1e-8
    )


def test_a_dense_crystal_outgrows_the_first_room_for_its_list():
    model = random_model()
    assert_right(engine_of(model), model, bulk("H", "fcc", a=1.9).repeat((2, 1, 1)))


def test_atoms_that_come_to_coincide_without_a_new_list_are_refused():
    engine, atoms = engine_of(random_model()), Atoms("H3", [[3, 0, 0], [0, 0, 0], [0.2, 0, 0]])
    engine(atoms)
    atoms.positions[2] = 0
    with pytest.raises(InputError, match="indices 1 and 2 coincide"):
        engine(atoms)
    assert engine.builds == 1


def test_lengths_in_the_wrong_unit_are_refused():
    with pytest.raises(InputError, match="neighbours within"):
        engine_of(random_model())(bulk("Cu", a=0.36, cubic=True))
