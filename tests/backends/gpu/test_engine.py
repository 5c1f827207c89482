"""The GPU engine against the torch model and ASE: on the GPU if there is one, else in the interpreter."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.constraints import FixCartesian
from ase.md.verlet import VelocityVerlet
from helpers import MESH_ERROR, MODEL_OPTIONS, ODD_SIZES, alloy, random_model, reference_result, structures
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton", reason="Triton is not installed; it exists for Linux only")

from symmforce import InputError
from symmforce.backends.gpu import pipeline, verlet_list
from symmforce.backends.gpu.engine import GpuEngine
from symmforce.backends.integrator import MAX_MOVE, Bath, Motion
from symmforce.backends.select import make_engine
from symmforce.backends.verlet import SKIN
from symmforce.compute import Compute
from symmforce.inference.evaluator import Evaluator
from symmforce.model.architecture import PRESETS, Architecture, choose_architecture
from symmforce.model.outputs import Outputs
from symmforce.potential import Potential
from symmforce.triton_kernels import launchers, neighbors

GPU = torch.cuda.is_available()
RADIAL_ONLY = Architecture(3.3, 2, 1, 0, 1, 0, 0, 3, 1, zbl=False)  # the least work for the interpreter
EVERY_PRESET = [(preset, many) for preset in PRESETS if preset != "deep" for many in (False, True)]


@pytest.fixture(autouse=True, scope="module")
def workspace_of_nan():
    allocate = torch.Tensor.new_empty

    def filled(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", filled)
        yield


def engine_of(model, dtype="float64"):
    return GpuEngine(model, Compute.choose(dtype=dtype, backend="triton"))


def copper_model():
    return random_model(RADIAL_ONLY, (29,))


def copper():
    return alloy(numbers=(29,), repeat=(1, 1, 1))


def assert_right(result, model, atoms, tolerance=1e-10):
    expected = reference_result(model, atoms)
    strain = expected.strain_gradients
    for got, wanted in (
        (result.energies, expected.energies),
        (result.forces, expected.forces),
        (result.strain_gradients, strain if len(result.strain_gradients) > 1 else strain.sum(0)[None]),
    ):
        assert got.dtype == np.float64
        np.testing.assert_allclose(got, wanted, atol=tolerance * (1 + abs(wanted).max()), rtol=0)


def motion_of(atoms, result, velocities, timestep=units.fs, damping=1.0):
    ones = np.ones((len(atoms), 3))
    inverse_mass = ones / atoms.get_masses()[:, None]
    return Motion(atoms, velocities * ones, result, 0, timestep, inverse_mass, Bath(damping=damping))


@settings(max_examples=6)
@given(MODEL_OPTIONS, st.sampled_from([(29,), (1, 8)]), st.data())
def test_the_engine_equals_the_torch_model(options, numbers, data):
    sizes = choose_architecture(replace(options, messages=0, charges=False), len(numbers), 4.5)
    model, atoms = random_model(sizes, numbers, data.draw(st.integers(0, 99))), data.draw(structures(numbers))
    assert_right(engine_of(model)(atoms, stresses=True), model, atoms)


@pytest.mark.parametrize(
    ("changes", "pbc"),
    [
        ({"messages": 2, "l_message": 2, "l_max": 5, "radial": 35, "products": 0}, True),
        ({"messages": 1, "l_message": 0, "l_max": 0, "products": 0, "l_product": 0, "shifts": 1}, False),
        ({"messages": 1, "l_message": 1, "charges": True}, (True, False, True)),
        ({"charges": True}, True),
        ({"charges": True}, False),
    ],
)
def test_messages_and_charges_equal_the_torch_model(changes, pbc):
    model = random_model(replace(ODD_SIZES, **{"cutoff": 3.3, "products": 1} | changes))
    atoms = Atoms(alloy(repeat=(1, 1, 1)), pbc=pbc, info={"charge": 1})
    compute = Compute.choose(dtype="float64", backend="triton")
    engine, tolerance = make_engine(model, compute), MESH_ERROR if model.charges else 1e-10
    assert_right(engine(atoms, stresses=True), model, atoms, tolerance)
    atoms.set_cell(0.99 * atoms.cell, scale_atoms=True)
    frames = [Atoms(atoms[:3], pbc=False), atoms]
    evaluator = Evaluator(model, compute)
    found = [*evaluator(evaluator.prepare(each, "test") for each in frames), engine(atoms)]
    for outputs, each in zip(found, [*frames, atoms], strict=True):
        assert_right(outputs, model, each, tolerance)
    assert engine.builds == 1


@pytest.mark.parametrize(("preset", "many"), EVERY_PRESET if GPU else [("balanced", False)])
def test_presets_in_single_precision_far_from_the_origin(preset, many):
    model, atoms = random_model(Architecture(4.5, *PRESETS[preset][many]), (29,)), copper()
    model.mlp.gain.mul_(0.1)
    model.offsets += 1e6
    atoms.positions += 1e5
    result = engine_of(model, "float32")(atoms)
    model.offsets -= 1e6
    assert_right(replace(result, energies=result.energies - 1e6), model, atoms, 2e-5)


def test_high_degrees_and_wide_layers():
    sizes = replace(RADIAL_ONLY, l_max=5, channels=9, hidden=35, layers=3)
    model, atoms = random_model(sizes, (29,)), copper()
    assert_right(engine_of(model)(atoms), model, atoms)


def test_chunks_of_many_elements_in_the_tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr(pipeline, "WORKSPACE_BYTES", 30_000)  # two blocks, and then one
    for module in (pipeline, verlet_list):
        monkeypatch.setattr(module, "ROWS", launchers.WARPS)
    monkeypatch.setattr(launchers, "INTERPRETED", False)
    model, atoms = random_model(RADIAL_ONLY, range(1, 90)), alloy(numbers=(29,), repeat=(1, 1, 5))
    atoms.numbers[[3, 11]] = 89
    assert_right(engine_of(model)(atoms, stresses=True), model, atoms)


def test_one_engine_takes_any_structure_after_any_other():
    model = copper_model()
    engine, far = engine_of(model), [[0, 0, 0], [2.5, 0, 0], [9e6, -9e6, 9e6]]
    for atoms in (
        Atoms("Cu"),
        Atoms("Cu", cell=[[1.3, 0, 0], [9.1, 1.4, 0], [0.2, -7, 1.5]], pbc=True),
        Atoms("Cu3", far),
        Atoms("Cu3", far, cell=[0, 3, 1e7], pbc=[False, True, True]),
    ):
        assert_right(engine(atoms, stresses=True), model, atoms)
    empty = engine(Atoms())
    assert (empty.energy, empty.forces.shape, empty.uncertainty) == (0, (0, 3), None)


def test_the_list_is_kept_until_an_atom_has_crossed_half_the_skin():
    model, atoms = copper_model(), Atoms("Cu2", [[0, 0, 0], [RADIAL_ONLY.cutoff + 0.98 * SKIN, 0, 0]])
    engine, builds = engine_of(model), []
    for move in (0, 0.49, 0.02):
        atoms.positions[:, 0] += [move * SKIN, -move * SKIN]
        assert_right(engine(atoms), model, atoms)
        builds.append(engine.builds)
    assert builds == [1, 1, 2]


def test_the_list_follows_a_changing_cell():
    model, atoms = copper_model(), copper()
    engine, builds, shear = engine_of(model), [], 0.02 * np.eye(3, k=1)
    for scale in (1, 0.87, 0.87, 1.05):
        atoms.set_cell(atoms.cell @ (scale * np.eye(3) + shear), scale_atoms=True)
        assert_right(engine(atoms), model, atoms)
        builds.append(engine.builds)
    assert builds == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (Atoms("CuO"), "holds O, which the model never saw"),
        (Atoms("Cu", [[0, math.nan, 0]]), "must be finite"),
        (Atoms("Cu", pbc=True), "no independent vector"),
        (bulk("Cu", a=0.36, cubic=True), "over 2000 neighbours"),
        (Atoms("Cu3", [[1, 1, 1], [0, 0, 0], [4, 0, 0]], cell=[4, 4, 4], pbc=True), "1 and 2 coincide"),
    ],
)
def test_structures_are_refused_as_by_the_neighbour_search(atoms, message):
    with pytest.raises(InputError, match=f"here.* {message}"):
        engine_of(copper_model())(atoms, "here")


def test_crowding_that_only_the_search_finds_is_refused(monkeypatch):
    if GPU:
        atoms = Atoms("Cu2100", np.random.default_rng(0).uniform(-0.9, 0.9, (2100, 3)))
    else:
        atoms = copper()
        monkeypatch.setattr(neighbors, "MOST_NEIGHBORS", 11)
    with pytest.raises(InputError, match="neighbours within"):
        engine_of(copper_model())(atoms)


class Reference(Calculator):
    implemented_properties = ("energy", "forces")

    def __init__(self, model):
        super().__init__()
        self.model = model

    def calculate(self, atoms, *args):
        super().calculate(atoms, *args)
        result = reference_result(self.model, atoms)
        self.results = {"energy": result.energy, "forces": result.forces}


def test_nve_equals_ases_velocity_verlet_across_a_rebuild():
    model, atoms, timestep = copper_model(), copper(), 5 * units.fs
    atoms.set_constraint(FixCartesian(0, (True, False, True)))
    atoms.set_velocities(np.random.default_rng(0).normal(0, 0.15, (4, 3)))
    engine = engine_of(model)
    motion = motion_of(atoms.copy(), reference_result(model, atoms), atoms.get_velocities(), timestep)
    motion.inverse_mass[0, [0, 2]] = 0
    engine.advance(motion, 1)
    engine.advance(motion, 4)
    atoms.calc = Reference(model)
    VelocityVerlet(atoms, timestep).run(5)
    assert (motion.step, engine.builds) == (5, 2)
    np.testing.assert_allclose(motion.atoms.positions, atoms.positions, rtol=0, atol=1e-12)
    np.testing.assert_allclose(motion.velocities, atoms.get_velocities(), rtol=0, atol=1e-12)
    assert_right(motion.outputs, model, atoms)


def test_a_run_stops_whole_before_a_step_that_is_too_long():
    model, atoms = Potential(RADIAL_ONLY, (29,)), Atoms("Cu")  # no forces but the first, which is given
    pushed = Outputs(np.zeros(1), np.array([[0, 0.6, 0.8]]) * atoms.get_masses(), np.zeros((1, 6)))
    engine = engine_of(model)
    # Without friction the speed would stay at 0.6·MAX_MOVE; a damping of 1.5 makes it 0.9 and then 1.35.
    motion = motion_of(atoms, replace(pushed, forces=1.2 * MAX_MOVE * pushed.forces), 0, 1.0, damping=1.5)
    engine.advance(motion, 9)
    assert motion.step == 2
    np.testing.assert_allclose(motion.velocities, 1.35 * MAX_MOVE * np.array([[0, 0.6, 0.8]]))
    np.testing.assert_allclose(atoms.positions, (0.75 + 1.125) * MAX_MOVE * np.array([[0, 0.6, 0.8]]))

    broken = motion_of(Atoms("Cu"), replace(pushed, forces=math.nan * pushed.forces), 0.1)
    engine.advance(broken, 9)
    assert (broken.step, broken.atoms.positions.any(), broken.velocities.tolist()) == (0, False, [[0.1] * 3])


@pytest.mark.skipif(not GPU, reason="only a GPU runs programs at the same time")
def test_a_large_system_in_several_chunks(monkeypatch):
    monkeypatch.setattr(pipeline, "WORKSPACE_BYTES", 2**25)
    model, atoms = random_model(), alloy(repeat=(10, 10, 10))
    assert_right(engine_of(model)(atoms, stresses=True), model, atoms)
