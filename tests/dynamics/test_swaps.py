import re
from itertools import combinations

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from helpers import CHARGED_SIZES, DEEP_SIZES, ODD_SIZES, alloy, command_line, random_model

import symmforce
from symmforce import InputError
from symmforce.backends.cpu.batches import FusedModel
from symmforce.compute import Compute
from symmforce.dynamics import swaps
from symmforce.dynamics.simulate import Simulation
from symmforce.options.dynamics import DynamicsOptions

COMPUTE = Compute.choose(device="cpu", dtype="float64", threads=1)
SWAPPING = DynamicsOptions(timestep=1, temperature=3000, swap="Cu,Au")


@pytest.mark.parametrize(
    "sizes", [ODD_SIZES, DEEP_SIZES, CHARGED_SIZES], ids=["local", "messages", "charges"]
)
def test_an_exchange_is_accepted_just_if_the_whole_energy_allows_it(sizes):
    atoms = alloy(2, (1, 29, 79), (12, 1, 1))
    simulation = Simulation(random_model(sizes), atoms, SWAPPING, COMPUTE)
    fused = simulation.moves[0]._fused
    state = (
        swaps._Sites(fused, atoms, COMPUTE)
        if fused
        else swaps._WholeStructure(simulation.engine, simulation.motion)
    )
    for first, second in zip(
        *(np.flatnonzero(atoms.numbers == number)[:4] for number in (29, 79)), strict=True
    ):
        after = atoms.copy()
        after.positions[[first, second]] = atoms.positions[[second, first]]
        cost = simulation.engine(after).energy - simulation.engine(atoms).energy
        assert not state.attempt(first, second, cost - 1e-6)
        assert state.attempt(first, second, cost + 1e-6)
        np.testing.assert_array_equal(atoms.positions, after.positions)


def test_the_arrangements_have_boltzmanns_weights(trained):
    atoms = alloy(3, repeat=(1, 1, 1), rattle=0.15)
    atoms.symbols = "Cu2Au2"
    simulation, places = Simulation(trained, atoms, SWAPPING, COMPUTE), atoms.positions.copy()
    energies = []
    for copper in combinations(range(4), 2):
        other = atoms.copy()
        other.positions = places[[*copper, *(k for k in range(4) if k not in copper)]]
        energies.append(simulation.engine(other).energy)
    energies, seen = np.array(energies), []
    simulation.motion.bath = simulation.motion.bath._replace(thermal_energy=energies.std())
    for simulation.motion.step in range(2500):
        simulation.moves[0](simulation.motion)
        seen.append(abs(energies - simulation.motion.outputs.energy).argmin())
    weights = np.exp(-(energies - energies.min()) / energies.std())
    np.testing.assert_allclose(np.bincount(seen, minlength=6) / len(seen), weights / weights.sum(), atol=0.05)


def test_an_attempt_recomputes_as_many_sites_in_any_cell(trained, monkeypatch):
    sizes, evaluate = [], FusedModel.evaluate_sites
    monkeypatch.setattr(
        FusedModel,
        "evaluate_sites",
        lambda self, inputs, *rest: sizes.append(len(inputs)) or evaluate(self, inputs, *rest),
    )
    for copies in (5, 8):
        atoms = bulk("Cu", a=3.8, cubic=True).repeat(copies)
        atoms.symbols[1] = "Au"
        swaps._Sites(FusedModel(trained.frozen(COMPUTE), 1), atoms, COMPUTE).attempt(0, 1, 1.0)
        if copies == 5:
            in_small_cell = sizes[-1]
    assert sizes[-1] == in_small_cell < 150


def test_a_run_goes_on_as_if_unbroken_and_gives_its_order(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained.save("m.safetensors")
    start = alloy(1, repeat=(2, 2, 2), rattle=0)
    start.write("alloy.xyz")
    words = ["md", "m.safetensors", "alloy.xyz", "--interval", "20", "--dtype", "float64"]
    swapping = ["--swap", "Cu", "Au", "--temperature", "1200"]
    command_line([*words, *swapping, "-o", "whole.xyz", "--steps", "400"], monkeypatch, capsys)
    command_line([*words, *swapping, "-o", "parts.xyz", "--steps", "200"], monkeypatch, capsys)
    command_line([*words, "-o", "parts.xyz", "--steps", "400", "--resume"], monkeypatch, capsys)
    whole, parts = ase.io.read("whole.xyz"), ase.io.read("parts.xyz")
    np.testing.assert_allclose(parts.positions, whole.positions, atol=1e-4)
    assert list(whole.symbols) == list(start.symbols) and abs(whole.positions - start.positions).max() > 2
    found = symmforce.analyze("whole.xyz")
    assert found["diffusion"] == {} and 0 < found["swap_acceptance"] < 1 and not found["notes"][1:]
    # To first order, a committee that strays twice as far doubles each error.
    frames = ase.io.read("whole.xyz", ":")
    text = (tmp_path / "whole.xyz").read_text()
    doubled = iter(" ".join(map(str, 2 * atoms.info["symmforce_committee"])) for atoms in frames)
    (tmp_path / "whole.xyz").write_text(
        re.sub(r'(?<=symmforce_committee=")[^"]*', lambda _: next(doubled), text)
    )
    wider = symmforce.analyze("whole.xyz")
    for figure_of in (lambda each: each.short_range_order["Cu-Au"][0], lambda each: each.heat_capacity):
        assert figure_of(wider).model_error / figure_of(found).model_error == pytest.approx(2, rel=0.05)


def test_swaps_that_cannot_be_made_are_refused(trained):
    for options, message in (
        ({"swap": ("Cu", "Ag"), "temperature": 300}, "swap names Ag"),
        ({"swap": ("Cu", "Cu"), "temperature": 300}, "two different"),
        ({"swap": ("Cu", "Au")}, "swap needs a thermostat"),
    ):
        with pytest.raises(InputError, match=message):
            symmforce.md(trained, alloy(), steps=20, **options)
