import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.constraints import FixAtoms, FixBondLength, FixCartesian
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from helpers import CHARGED_SIZES, DEEP_SIZES, alloy, command_line, labelled, random_model

import symmforce
from symmforce import DataWarning, InputError, SymmForceCalculator, UncertaintyWarning
from symmforce.compute import Compute
from symmforce.dynamics.relaxation import LONGEST_MOVE, minimize
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.moving import MovingStructures
from symmforce.options.relaxation import RelaxOptions

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
TIGHT = {"fmax": 1e-4, "dtype": "float64"}


@pytest.mark.parametrize(
    ("options", "of_filter"),
    [
        ({}, None),
        ({"cell": "full"}, {}),
        ({"pressure": 3}, {"scalar_pressure": 3 * units.GPa}),
        ({"cell": "isotropic"}, {"hydrostatic_strain": True}),
    ],
)
def test_frames_of_several_sizes_reach_the_minima_of_ase(trained, options, of_filter):
    frames = [alloy(0), alloy(1, repeat=(1, 1, 1)), alloy(2)]
    for atoms, found in zip(frames, symmforce.relax(trained, frames, **TIGHT, **options), strict=True):
        atoms.calc = SymmForceCalculator(trained, dtype="float64")
        BFGS(atoms if of_filter is None else FrechetCellFilter(atoms, **of_filter), logfile=None).run(1e-4)
        assert found.info["converged"]
        assert found.get_potential_energy() == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
        np.testing.assert_allclose(found.cell.cellpar(), atoms.cell.cellpar(), rtol=1e-3)


def test_a_relaxation_with_a_reach_stops_on_its_way_down(trained):
    start = alloy(0, repeat=(2, 2, 2), rattle=0)
    start.positions[0] += 0.8, 0, 0
    evaluator = Evaluator(trained, Compute.choose(device="cpu"))
    early, last = (
        minimize(evaluator, [("a defect", start)], RelaxOptions(), reach=reach)[0] for reach in (0.25, np.inf)
    )
    moved = np.linalg.norm(early.atoms.positions - start.positions, axis=1).max()
    assert 0.25 < moved <= 0.25 + LONGEST_MOVE + 1e-9
    assert last.outputs.energy < early.outputs.energy < evaluator.of(start).energy
    assert not early.converged


def test_axes_keep_the_angles_and_a_slab_its_vacuum_and_its_fixed_atoms(trained):
    crystal, slab = bulk("Cu", "hcp", a=2.7, c=4.0), fcc111("Cu", (1, 1, 4), a=3.8, vacuum=6)
    crystal, wider = symmforce.relax(trained, [crystal, slab], cell="axes", **TIGHT)
    np.testing.assert_allclose(crystal.cell.angles(), [90, 90, 120])
    np.testing.assert_allclose(crystal.get_stress(), 0, atol=1e-4)
    np.testing.assert_allclose(wider.cell[2], slab.cell[2], atol=1e-12)
    slab.positions[1, 2] += 0.1  # On its ideal site, this atom may feel no force.
    slab.set_constraint([FixAtoms([0]), FixCartesian([3], [False, False, True])])
    (relaxed,) = symmforce.relax(trained, slab, **TIGHT)
    moved = abs(relaxed.positions - slab.positions)[:, 2]
    assert moved[[0, 3]].max() == 0 < 1e-3 < moved[1]
    assert abs(relaxed.get_forces()).max() < 1e-4


@pytest.mark.parametrize("sizes", [DEEP_SIZES, CHARGED_SIZES], ids=["messages", "charges"])
def test_moving_structures_give_what_the_calculator_gives_however_far_they_move(sizes):
    model, frames = random_model(sizes), [alloy(0), Atoms(alloy(1), pbc=False), alloy(2)]
    frames[2].info["charge"] = 1
    evaluator = Evaluator(model, Compute.choose(device="cpu", dtype="float64"))
    moving = MovingStructures(evaluator, [("test", atoms) for atoms in frames])
    for rattle, scale in ((0.02, 1), (0.1, 0.97), (0.3, 0.85)):
        for atoms in frames:
            atoms.rattle(rattle)
            atoms.set_cell(atoms.cell * scale, scale_atoms=True)
        geometry = [
            np.array([getattr(atoms, name)[:] for atoms in frames[1:]]) for name in ("positions", "cell")
        ]
        expected = [results["forces"] for results in model.predict(frames[1:])]
        np.testing.assert_allclose(moving(np.array([1, 2]), *geometry).forces, expected, rtol=1e-7, atol=1e-7)
    geometry[1][1] /= 100
    assert np.isinf(moving(np.array([1, 2]), *geometry).energies).all(1).tolist() == [False, True]


def test_the_command_names_what_did_not_converge_and_leaves_no_stale_label(
    trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    trained.save("model.safetensors")
    frames = [labelled(bulk("Cu", a=3.8)), labelled(alloy())]
    frames[1].info |= {"name": "mine", "dft_energy": 1.0}
    ase.io.write("in.xyz", frames)
    printed = command_line(
        ["relax", "model.safetensors", "in.xyz", "-o", "out.xyz", "--steps", "2"], monkeypatch, capsys
    )
    assert "1 of 2 frames did not converge" in printed.err and "in.xyz, frame 2 (at " in printed.err
    first, second = ase.io.read("out.xyz", ":")
    assert (first.info["converged"], second.info["converged"], second.info["name"]) == (True, False, "mine")
    assert "dft_energy" not in second.info
    assert second.get_potential_energy() == pytest.approx(trained.predict(second)[0]["energy"], abs=1e-4)
    with pytest.warns(DataWarning, match="a model's own"):
        symmforce.train("out.xyz", preset="g1", epochs=1)
    command_line(["relax", "model.safetensors", "in.xyz", "-o", "out.xyz"], monkeypatch, capsys, status=2)


def test_what_cannot_be_relaxed_is_refused_and_what_is_unknown_warns(trained):
    for atoms, options, message in (
        (Atoms(alloy(), constraint=FixBondLength(0, 1)), {}, "has the constraints"),
        (Atoms(alloy(), pbc=False), {"pressure": 1}, "needs a periodic cell"),
        (Atoms("Fe"), {}, "never saw"),
        (Atoms(), {}, "has no atoms"),
    ):
        with pytest.raises(InputError, match=f"frame 2.* {message}"):
            symmforce.relax(trained, [alloy(), atoms], **options)
    with pytest.warns(UncertaintyWarning, match="frame 1: once relaxed"):
        symmforce.relax(trained, alloy(), max_uncertainty=0)
