from dataclasses import replace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import alloy, command_line

import symmforce
from symmforce import InputError, SimulationError
from symmforce.backends.cpu.kernels.fluid import fluid_energy
from symmforce.compute import Compute
from symmforce.dynamics.modes import HBAR, Modes
from symmforce.inference.evaluator import Evaluator
from symmforce.options.melting import MeltOptions
from symmforce.runs.journal import Journal
from symmforce.workflows.melt.disorder import refuse_disordering
from symmforce.workflows.melt.order import Order, State
from symmforce.workflows.melt.phases import Phase, Phases
from symmforce.workflows.melt.run import supercell
from symmforce.workflows.melt.switching import combined, einstein_crystal

EMT_MELTS = 830  # K, for aluminium, by coexistence of a model that is within 1 meV/atom of EMT
ONE_THREAD = Compute.choose(device="cpu", threads=1)


@pytest.fixture(scope="module")
def learned():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("symmforce.workflows.melt.run.LEAST_ATOMS", 250)  # Fewer shear freely when hot.
        return symmforce.learn(
            bulk("Al"), EMT, task="melt", preset="fast", cutoff=5, precision=0.03, tolerance=0.08, threads=1
        )


@pytest.mark.long
def test_aluminium_is_learned_and_melts_where_emt_does(learned):
    record = learned.metadata["learning"]
    found = record["answer"]
    assert record["stopped"] == "converged" and record["labels"] <= 60
    assert found["melting_point"]["value"] == pytest.approx(EMT_MELTS, rel=0.09)
    assert found["melting_point"]["error"] < 0.035 * EMT_MELTS
    assert found["volume_change"]["value"] > 0 and found["teacher_correction"]["error"] > 0
    # So quick a teacher gets 64 atoms or more, whose cell adds kT / atoms to the error.
    kelvin, heat = found["melting_point"]["value"], found["latent_heat"]["value"]
    of_cell = np.sqrt(found["melting_point"]["model_error"] ** 2 - found["teacher_correction"]["error"] ** 2)
    assert 55 < units.kB * kelvin**2 / (heat * of_cell) < 130


@pytest.mark.long
def test_a_teacher_moves_the_latent_heat_with_the_melting_point(learned, tmp_path):
    """This teacher's energies are those of the model times 1.05, which scales both figures so."""

    class Stiffer(symmforce.SymmForceCalculator):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results = {name: 1.05 * self.results[name] for name in ("energy", "free_energy", "forces")}

    options = {"precision": 0.1, "on_uncertain": "warn", "threads": 1}
    plain = symmforce.melt(learned, bulk("Al"), tmp_path / "Al.html", **options)
    teacher = Stiffer(learned, max_uncertainty=1e9)
    found = symmforce.melt(
        learned, bulk("Al"), tmp_path / "Al.html", calculator=teacher, resume=True, **options
    )
    assert found.melting_point.value / plain.melting_point.value == pytest.approx(1.05, abs=0.02)
    assert found.latent_heat.value / plain.latent_heat.value == pytest.approx(1.05, abs=0.025)
    assert found.latent_heat.model_error >= plain.latent_heat.model_error


@pytest.mark.long
def test_a_stopped_run_goes_on_from_its_journal(learned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    learned.save("m.safetensors")
    bulk("Al").write("Al.cif")
    words = [
        "melt",
        "m.safetensors",
        "Al.cif",
        "--precision",
        "0.1",
        "--threads",
        "2",
        "--on-uncertain",
        "warn",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("symmforce.workflows.melt.run._curves", lambda *_: signal_stop())
        command_line(words, monkeypatch, capsys, 130)
    assert "--resume" in command_line(words, monkeypatch, capsys, 2).err
    assert (
        "another pressure"
        in command_line([*words, "--resume", "--pressure", "1"], monkeypatch, capsys, 2).err
    )
    monkeypatch.setattr("symmforce.dynamics.simulate.Simulation.__init__", None)
    assert "melting point at 0 GPa" in command_line([*words, "--resume"], monkeypatch, capsys).out
    assert "<img" in (tmp_path / "m.Al.melt.html").read_text(encoding="utf-8")


def test_a_cold_crystal_has_the_free_energy_of_its_phonons(trained):
    """That of an infinite crystal, from the modes of two cells. Their error goes as ln(atoms) / atoms."""
    evaluator, temperature = Evaluator(trained, ONE_THREAD.precise()), 30
    thermal_energy, cell = units.kB * temperature, bulk("Cu", cubic=True)
    crystal = supercell(evaluator, cell, 0, 100)
    phases = Phases(trained, crystal, MeltOptions(), ONE_THREAD, Journal(), None)
    solid = phases.solid(temperature, 600, 1)
    solid = replace(solid, volume=crystal.cell.volume / 108)
    reference = einstein_crystal(crystal, solid)
    switches = [reference.switch(trained, ONE_THREAD, 1500, 8.0, seed) for seed in range(2)]
    difference, error = combined(switches, temperature)
    found = (reference.free_energy + difference - evaluator.of(crystal).energy) / 108 / thermal_energy
    sums = []
    for atoms in (supercell(evaluator, cell, 0, count) for count in (100, 250)):
        modes = np.log(HBAR * np.sqrt(Modes.of(evaluator, atoms).squares) / thermal_energy)
        sums.append(modes.sum() - np.log(len(atoms)))
    assert error / 108 / thermal_energy < 0.015
    assert found == pytest.approx((sums[1] - sums[0]) / (256 - 108), abs=0.04)


def test_the_fluids_forces_are_the_gradient_of_its_formula():
    atoms = bulk("NaCl", "rocksalt", 5.6).repeat(4)
    atoms.rattle(0.3, seed=1)
    element, widths = (atoms.numbers == 17).astype(np.int64), np.array([[1.5, 1.2], [1.2, 1.6]])

    def energy_of(positions):
        return fluid_energy(positions @ np.linalg.inv(atoms.cell), atoms.cell.array, element, widths, 2.0)

    energy, forces = energy_of(atoms.positions)
    ratios = (atoms.get_all_distances(mic=True) / widths[element][:, element])[np.triu_indices(len(atoms), 1)]
    assert energy == pytest.approx(-2 * np.log(1 - np.exp(-(ratios**2))).sum(), rel=1e-4)
    move = np.random.default_rng(0).normal(0, 1e-6, forces.shape)
    assert energy_of(atoms.positions + move)[0] - energy == pytest.approx(-np.vdot(forces, move), rel=1e-3)


def test_a_hot_crystal_a_liquid_and_other_crystals_are_told_apart():
    crystal, rng = bulk("Fe", "bcc", 2.87, cubic=True).repeat(6), np.random.default_rng(0)

    def state_of(source, deviation):
        frames = [source.copy() for _ in range(4)]
        for atoms in frames:
            atoms.positions += rng.normal(0, deviation, atoms.positions.shape)
        return Order(crystal).state_of(frames)

    close_packed, turned = crystal.copy(), bulk("Fe", "fcc", 2.87 * 6 / 5, cubic=True).repeat(5)[:432]
    close_packed.set_cell(crystal.cell * [0.89, 0.89, 1.26], scale_atoms=True)
    assert state_of(crystal, 0.3) is State.CRYSTAL
    assert state_of(crystal, 3.0) is State.LIQUID
    assert state_of(close_packed, 0.2) is state_of(turned, 0.2) is State.OTHER_CRYSTAL


def phases_that_last(trained, monkeypatch, solid_below, liquid_above):
    crystal, rng = bulk("Cu", cubic=True).repeat(3), np.random.default_rng(0)
    liquid = [Atoms(crystal, positions=rng.uniform(0, 10, (108, 3))) for _ in range(4)]

    def run(phases, kind, start, temperature, *_):
        is_molten = temperature > (solid_below if kind == "solid" else liquid_above)
        frames = liquid if is_molten else [crystal] * 4
        return Phase(temperature, State.LIQUID if is_molten else State.CRYSTAL, frames, 0, 0, 12, 0)

    monkeypatch.setattr(Phases, "_run", run)
    phases = Phases(trained, crystal, MeltOptions(), ONE_THREAD, Journal(), None)
    return phases.lasting(run(phases, "heating", crystal, 1e4), 1000, 100)


def test_only_the_phase_that_changes_is_run_again_and_not_much_hotter_or_cooler(trained, monkeypatch):
    assert [each.temperature for each in phases_that_last(trained, monkeypatch, 900, 0)] == [873, 1000]
    assert [each.temperature for each in phases_that_last(trained, monkeypatch, 1100, 1050)] == [1000, 1070]
    with pytest.raises(SimulationError, match="the solid melted at 1000 K and still at 713 K"):
        phases_that_last(trained, monkeypatch, 500, 0)


def test_an_alloy_whose_elements_mix_is_refused(trained):
    with pytest.raises(InputError, match="is a disordered alloy"):
        symmforce.melt(trained, alloy(repeat=(2, 2, 2), rattle=0.02))
    ordered = bulk("Cu", a=3.75, cubic=True)
    ordered.symbols[0] = "Au"
    evaluator = Evaluator(trained, ONE_THREAD)
    refuse_disordering(evaluator, ordered.repeat(3), 100, None)
    with pytest.raises(InputError, match="Au and Cu trade places for only"):
        refuse_disordering(evaluator, ordered.repeat(3), 1200, None)


def test_a_larger_cell_takes_none_of_a_smaller_ones_switches(trained):
    journal = Journal()
    journal.keep("heating of 32 atoms at 500 K for 600 steps", {})
    cells = [bulk("Cu", cubic=True).repeat(count) for count in (2, 3)]
    endings = [Phases(trained, cell, MeltOptions(), ONE_THREAD, journal, None).of_cell for cell in cells]
    assert endings == ["", " of 108 atoms"]


def signal_stop():
    raise KeyboardInterrupt


def test_all_but_a_crystal_is_refused(trained):
    slab = bulk("Cu", cubic=True)
    slab.center(vacuum=5, axis=2)
    with pytest.raises(InputError, match="has vacuum"):
        symmforce.melt(trained, slab)
