"""`barrier --free-energy`."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100, molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from helpers import command_line

import symmforce
from symmforce import InputError
from symmforce.options.free_energy import FreeEnergyOptions
from symmforce.workflows.free_energy import sampling, windows
from symmforce.workflows.free_energy.hysteresis import slow_motion
from symmforce.workflows.free_energy.profile import Joined
from symmforce.workflows.free_energy.reaction import Reaction
from symmforce.workflows.free_energy.run import _hysteresis
from symmforce.workflows.free_energy.windows import Walker, Window

THERMAL_ENERGY = 0.025


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drawn_windows(profiles, seed=0):
    """Each window's two runs have exact samples of the two profiles."""
    rng, grid, found = np.random.default_rng(seed), np.linspace(-2, 2, 8001), []
    for center in np.linspace(-1.6, 1.6, 25):
        window = Window(center, 4.0, [])
        for profile in profiles:
            weights = np.exp(-(profile(grid) + window.energies(grid)) / THERMAL_ENERGY)
            window.walkers.append(Walker(None, None, values=rng.choice(grid, 400, p=weights / weights.sum())))
        found.append(window)
    return found


def double_well(x):
    return 0.2 * (x**2 - 1) ** 2 + 0.03 * x


def test_the_joined_profile_and_its_errors_are_those_of_a_known_one():
    grid = np.linspace(-2, 2, 4001)
    top = grid[1500:2500][double_well(grid[1500:2500]).argmax()]
    sums = [
        np.exp(-double_well(side) / THERMAL_ENERGY).sum() / 1000
        for side in (grid[grid < top], grid[grid > top])
    ]
    first, last = -THERMAL_ENERGY * np.log(sums)
    expected, misses = np.array([double_well(top) - first, double_well(top) - last, last - first]), []
    for seed in range(3):
        joined = Joined(drawn_windows([double_well] * 2, seed), 2.0, THERMAL_ENERGY)
        states = joined.states(-1, 1)
        values, errors = joined.estimate(
            lambda energies, j=joined, s=states: sampling.differences(j, s, energies)
        )
        assert errors.max() < 0.015  # Each of 16 windows between the wells adds about kT / 20.
        misses.append((values - expected) / errors)
    assert 0.3 < np.sqrt(np.mean(np.square(misses))) < 2


@pytest.mark.parametrize(
    "profile",
    [lambda x: 0.5 * np.cos(np.pi * x / 2) ** 2, lambda x: -0.8 * abs(x), lambda x: 0.3 * np.tanh(4 * x)],
    ids=["a round top", "a cusp", "a step"],
)
def test_a_few_windows_close_the_gaps_on_a_steep_profile(profile):
    rng, grid = np.random.default_rng(0), np.linspace(-4, 4, 16001)

    def window_at(_, center, stiffness):
        window = Window(center, stiffness, [])
        energies = (profile(grid) + window.energies(grid)) / THERMAL_ENERGY
        weights = np.exp(energies.min() - energies)
        for _ in range(2):
            window.walkers.append(Walker(None, None, values=rng.choice(grid, 200, p=weights / weights.sum())))
        return window

    sampler = SimpleNamespace(spacing=0.2, thermal_energy=THERMAL_ENERGY, window_beside=window_at)
    for _ in range(10):
        found = [window_at(None, center, rng.choice([2.5, 5, 10])) for center in np.linspace(-1, 1, 11)]
        while new := sampling._fillers(sampler, found):
            found += new
            assert len(found) <= sampling.MOST_WINDOWS / 2


def test_a_long_run_drops_only_samples_that_repeat_others():
    independent = np.random.default_rng(0).normal(size=4000)
    assert len(windows.thinned(independent)[0]) == 4000
    values, stride = windows.thinned(independent.repeat(8))
    assert stride == 8 and np.array_equal(values, independent)


def test_hysteresis_is_noted_only_where_the_two_ends_disagree(monkeypatch):
    monkeypatch.setattr("symmforce.workflows.free_energy.run.slow_motion", lambda *_: "that one")
    reaction = Reaction(None, None, None, -1, 1, 1, "", "Å", None)
    for other, count in (double_well, 0), (lambda x: double_well(x) + 0.04 * x, 1):
        joined = Joined(drawn := drawn_windows([double_well, other]), 2.0, THERMAL_ENERGY)
        gap, notes = _hysteresis(reaction, drawn, joined, joined.from_each_end())
        assert len(notes) == count and gap == pytest.approx(0.08 * count, abs=0.025)


def twisted(atoms, chain, angle, moving):
    atoms = atoms.copy()
    atoms.set_dihedral(*chain, angle, indices=moving)
    return atoms


def test_the_slow_motion_is_named():
    glycol = symmforce.build("OCCO")
    reaction = Reaction.of([glycol], FreeEnergyOptions(along="torsion(0,1,2,3)", between="60,180"))
    rng, walkers = np.random.default_rng(0), []
    for angle in 60, 180:
        frames = [twisted(glycol, (4, 0, 1, 2), angle + rng.normal(0, 10), [0, 4]) for _ in range(8)]
        for frame in frames:
            frame.set_dihedral(2, 1, 0, 4, angle + rng.normal(0, 10), indices=[4])
        walkers.append(Walker(None, None, frames=[frame.positions for frame in frames]))
    assert "torsion H4–O0–C1–C2" in slow_motion(reaction, [Window(120, 1, walkers)])
    assert slow_motion(reaction, [Window(120, 1, walkers[:1] * 2)]) is None


def test_the_coordinate_follows_from_the_ends():
    def name_of(first, last):
        return Reaction.of([first, last], FreeEnergyOptions(True)).name

    cyanide = Atoms("CNH", [[0, 0, 0], [1.16, 0, 0], [-1.06, 0.1, 0]])
    isocyanide = Atoms("CNH", [[0, 0, 0], [1.16, 0, 0], [2.15, 0.1, 0]])
    assert name_of(cyanide, isocyanide) == "distance C0–H2 − distance N1–H2"
    butane = symmforce.build("CCCC")
    ends = [twisted(butane, (0, 1, 2, 3), angle, [3, 9, 10, 11, 12, 13]) for angle in (180, 65)]
    assert name_of(*ends) == "torsion C0–C1–C2–C3"
    across = Reaction.of(
        [twisted(ends[0], (0, 1, 2, 3), 181, [3, 9, 10, 11, 12, 13]), ends[1]], FreeEnergyOptions(True)
    )
    assert (across.sign * across.low, across.sign * across.high) == pytest.approx((181, 65))
    assert name_of(*symmforce.build(ends, solvent="O:40")) == "torsion C0–C1–C2–C3"
    ammonia, inverted = molecule("NH3"), molecule("NH3")
    inverted.positions[:, 2] *= -1
    assert name_of(ammonia, inverted) == "torsion H1–H2–H3–N0"
    for perfect in bulk("Cu", cubic=True).repeat(3), bulk("Si", cubic=True).repeat(2):
        first, last = perfect[1:], perfect[1:]
        last.positions[0] = perfect.positions[0]
        assert Reaction.of([first, last], FreeEnergyOptions(True)).hoppers == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs two ends"),
        ({"along": "distance(0,0)", "between": "2,3"}, "along must be as"),
        ({"along": "distance(0,1)angle(0,1,2)", "between": "2,3"}, "along must be as"),
        ({"along": "distance(0,1)+angle(0,1,2)", "between": "2,3"}, "but not both"),
        ({"along": "distance(0,32)", "between": "2,3"}, "names atom 32"),
        ({"along": "distance(0,1)", "between": "2"}, "two numbers"),
        ({"along": "distance(0,1)", "between": (2, 5)}, "half the cell"),
    ],
)
def test_a_coordinate_that_cannot_be_meant_is_refused(trained, options, message):
    with pytest.raises(InputError, match=message):
        symmforce.barrier(trained, bulk("Cu", cubic=True).repeat(2), free_energy=True, **options)


@pytest.mark.long
def test_a_learned_hop_past_fixed_atoms_has_the_teachers_exact_rate(monkeypatch, capsys):
    """With one atom that moves, the teacher's partition functions are integrals in three dimensions."""
    monkeypatch.setattr(windows, "SETTLING_STEPS", 400)
    monkeypatch.setattr(windows, "USUAL_SAMPLES", 300)
    monkeypatch.setattr(sampling, "FIRST_STEPS", 1000)
    slab, temperature = fcc100("Cu", (3, 3, 1), a=3.6, vacuum=6), 500
    slab.set_constraint(FixAtoms(range(len(slab))))
    add_adsorbate(slab, "Au", 1.9, "hollow")
    slab.info.clear()
    last, step = slab.copy(), slab.cell[0, 0] / 3
    last.positions[-1, 0] += step
    options = {
        "task": "neb",
        "free_energy": True,
        "temperature": temperature,
        "precision": 0.01,
        "preset": "fast",
    }
    model = symmforce.learn([slab, last], EMT(), "m.safetensors", **options)
    answer = model.metadata["learning"]["answer"]

    at_rest = EMT().get_potential_energy(slab)

    def weight(x, y, z):
        moved = slab.copy()
        moved.positions[-1] += x, y, z
        return math.exp((at_rest - EMT().get_potential_energy(moved)) / (units.kB * 500))

    across = [(y, z) for y in np.arange(0.06, 0.8, 0.12) for z in np.arange(-0.36, 0.8, 0.12)]
    planes = np.array([sum(weight(x, *each) for each in across) for x in (0, 0.15, 0.3, 0.45, 0.6, step / 2)])
    well = 0.15 * (2 * planes[:-1].sum() - planes[0])
    speed = math.sqrt(units.kB * temperature / (2 * math.pi * slab.get_masses()[-1])) * units.second
    rate, transmission = answer["rate"]["value"], answer["transmission"]["value"]
    assert abs(math.log(rate / transmission / (speed * planes[-1] / well))) < 0.6 and transmission > 0.8
    assert abs(answer["reaction_free_energy"]["value"]) < 0.035 and "Au9" in answer["coordinate"]

    slab.write("a.xyz")
    last.write("b.xyz")
    words = ["barrier", "m.safetensors", "a.xyz", "b.xyz", "--free-energy", "--temperature", "500", "--json"]
    words += ["--precision", "0.02"]
    found = json.loads(command_line(words, monkeypatch, capsys).out)
    assert found["free_energy_barrier"]["value"] == pytest.approx(
        answer["free_energy_barrier"]["value"], abs=0.05
    )
    monkeypatch.setattr(windows.Sampler, "run", None)  # A resumed run takes no step again.
    again = json.loads(command_line([*words, "--resume"], monkeypatch, capsys).out)
    assert again["rate"] == pytest.approx(found["rate"]) and Path("m.a-b.barrier.html").exists()
