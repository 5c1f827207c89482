import json

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.mep import NEB
from ase.optimize import BFGS
from ase.vibrations import Vibrations
from helpers import command_line

import symmforce
from symmforce import InputError, SimulationError, SymmForceCalculator
from symmforce.compute import Compute
from symmforce.dynamics.modes import refine
from symmforce.inference.evaluator import Evaluator
from symmforce.workflows.barrier.path import length_of, matched_ends


def vacancy_hop():
    perfect = bulk("Cu", a=3.7, cubic=True).repeat(2)
    perfect.symbols[[1, 20]] = "Au"
    initial, final = perfect[1:], perfect[1:]
    final.positions[0] = perfect.positions[0]
    return initial, final


def by_ase(make_calculator):
    images = [vacancy_hop()[index] for index in (0, 0, 1)]
    for atoms in images:
        atoms.calc = make_calculator()
    for atoms in images[::2]:
        BFGS(atoms, logfile=None).run(1e-4)
    band = NEB(images, climb=True, method="improvedtangent")
    band.interpolate()
    BFGS(band, logfile=None).run(1e-4)
    return images


@pytest.fixture(scope="module")
def found(trained):
    return symmforce.barrier(trained, *vacancy_hop(), temperature=700)


def test_the_figures_are_those_of_ases_band_and_vibrations(trained, found, tmp_path):
    images, quanta = by_ase(lambda: SymmForceCalculator(trained, dtype="float64", max_uncertainty=1e9)), []
    for index, atoms in enumerate(images):
        vibrations = Vibrations(atoms, name=tmp_path / str(index), delta=1e-3)
        vibrations.run()
        quanta.append(vibrations.get_energies()[3 + (index == 1) :].real)
    first, top, last = (atoms.get_potential_energy() for atoms in images)
    assert (found.barrier.value, found.reverse_barrier.value) == pytest.approx(
        (top - first, top - last), abs=1e-5
    )
    in_terahertz = [np.log(each * units._e / units._hplanck / 1e12).sum() for each in quanta]
    assert found.prefactor.value == pytest.approx(np.exp(in_terahertz[0] - in_terahertz[1]), rel=0.01)
    assert found.reverse_prefactor.value == pytest.approx(np.exp(in_terahertz[2] - in_terahertz[1]), rel=0.01)
    assert found.zero_point_correction.value == pytest.approx(
        (quanta[1].sum() - quanta[0].sum()) / 2, abs=5e-5
    )
    boltzmann = np.exp((first - top) / (units.kB * 700))
    assert found["rate"]["value"] == pytest.approx(1e12 * found.prefactor.value * boltzmann, rel=1e-3)
    assert found.imaginary_modes == 1 and found.converged
    assert all(found[name]["model_error"] > 0 for name in ("barrier", "prefactor", "rate"))


def test_three_calls_of_the_teacher_bring_the_barrier_near_its_own(trained, found):
    first, top, _ = (atoms.get_potential_energy() for atoms in by_ase(EMT))
    corrected = symmforce.barrier(trained, *vacancy_hop(), calculator=EMT)
    assert abs(corrected.barrier.value - (top - first)) < abs(found.barrier.value - (top - first)) / 3
    assert corrected.teacher_correction.value == pytest.approx(
        corrected.barrier.value - found.barrier.value, abs=1e-5
    )


def test_shuffled_and_wrapped_atoms_are_matched():
    initial, final = vacancy_hop()
    shuffled = final[np.random.default_rng(0).permutation(len(final))]
    shuffled.positions[::3] += shuffled.cell[1]
    np.testing.assert_allclose(matched_ends([initial, shuffled])[1].positions, final.positions, atol=1e-9)


def test_an_exchange_that_the_order_describes_is_kept():
    initial = Atoms("Cu2", [[0, 0, 0], [2, 1, 0]], cell=[12, 4, 4], pbc=True)
    final = Atoms("Cu2", [[2, 1, 0], [3, 0, 0]], cell=initial.cell, pbc=True)
    np.testing.assert_allclose(matched_ends([initial, final])[1].positions, final.positions)


def test_a_molecule_is_turned_and_matched():
    initial = molecule("CH3CH2OH")
    final = initial.copy()
    final.rotate_dihedral(0, 1, 2, 3, 120, indices=[3])
    moved = length_of(matched_ends([initial, final]))
    final.rotate(100, (1, 2, 3))
    assert length_of(matched_ends([initial, final[::-1]])) == pytest.approx(moved)
    assert 0.5 < moved < 2 * 0.97 * np.sin(np.radians(60))  # The whole turns a little to meet the hydrogen.


def test_a_point_that_symmetry_holds_on_a_ridge_is_pushed_off(trained):
    initial, final = vacancy_hop()
    initial.positions = (initial.positions + final.positions) / 2
    point = refine(Evaluator(trained, Compute.choose(dtype="float64", device="cpu")), initial, 0, 1e-7)
    assert point.converged and point.modes.frequencies.min() > 0


def test_the_command_writes_its_page_and_path_and_goes_on(trained, found, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained.save("m.safetensors")
    for name, atoms in zip("ab", vacancy_hop(), strict=True):
        atoms.write(f"{name}.xyz")
    words = ["barrier", "m.safetensors", "a.xyz", "b.xyz", "-o", "hop.html"]
    printed = command_line([*words, "--json"], monkeypatch, capsys)
    assert json.loads(printed.out)["barrier"]["value"] == pytest.approx(found.barrier.value, abs=1e-5)
    assert len(ase.io.read("hop.path.xyz", ":")) == len(found.path.energies)
    assert "<img" in (tmp_path / "hop.html").read_text(encoding="utf-8")
    assert "--resume" in command_line(words, monkeypatch, capsys, 2).err
    assert "another images" in command_line([*words, "--resume", "--images", "3"], monkeypatch, capsys, 2).err
    printed = command_line([*words, "--resume"], monkeypatch, capsys)
    assert "prefactor" in printed.out and "Relaxing the path" not in printed.err


def test_ends_that_make_no_path_are_refused(trained):
    initial, final = vacancy_hop()
    strained = final.copy()
    strained.cell *= 1.01
    for other, message in ((initial, "are the same"), (final[1:], "same atoms"), (strained, "same cell")):
        with pytest.raises(InputError, match=message):
            symmforce.barrier(trained, initial, other)
    final.positions = initial.positions + (final.positions - initial.positions) / 10
    with pytest.raises(SimulationError, match="same minimum"):
        symmforce.barrier(trained, initial, final)
