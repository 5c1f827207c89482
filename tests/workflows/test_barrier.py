import json
import re
from types import SimpleNamespace

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.mep import NEB
from ase.optimize import BFGS
from ase.thermochemistry import HarmonicThermo, IdealGasThermo
from ase.vibrations import Vibrations
from helpers import ALL_MODES, ROOT, command_line
from scipy.integrate import trapezoid
from scipy.special import expit

import symmforce
from symmforce import InputError, SimulationError, SymmForceCalculator
from symmforce.compute import Compute
from symmforce.dynamics.modes import HBAR, TERAHERTZ, Modes, refine
from symmforce.inference.committee import OF_DERIVATIVES, OF_ENERGIES, Committee, scatter
from symmforce.inference.evaluator import Evaluator
from symmforce.teachers.source import CalculatorSource
from symmforce.workflows.barrier import rates
from symmforce.workflows.barrier.rates import log_tunnelling
from symmforce.workflows.barrier.routes import Route, lowest_route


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
    assert found["classical_rate"]["value"] == pytest.approx(
        1e12 * found.prefactor.value * boltzmann, rel=1e-3
    )
    assert found.imaginary_modes == 1 and found.converged


def test_the_model_errors_are_the_scatter_of_the_members_own_figures(trained, found):
    committee = Committee(Evaluator(trained, Compute.choose(dtype="float64", device="cpu")))
    others = [symmforce.barrier(each.model, *vacancy_hop(), temperature=700) for each in committee.members()]
    widening = committee.widening(by_ase(lambda: SymmForceCalculator(trained, max_uncertainty=1e9)))
    for name, size in ("barrier", OF_ENERGIES), ("prefactor", OF_DERIVATIVES), ("rate", OF_ENERGIES):
        changes = [np.log(other[name]["value"] / found[name]["value"]) for other in others]
        assert (
            0.5 < found[name]["model_error"] / found[name]["value"] / (size * widening * scatter(changes)) < 2
        )


def test_a_barrier_far_beyond_the_data_is_left_out_with_the_way_to_get_it(trained, monkeypatch):
    monkeypatch.setattr(Committee, "novelty", lambda *_: 1e4)
    found = symmforce.barrier(trained, *vacancy_hop())
    assert found["barrier"]["value"] is found["rate"]["value"] is None and found.prefactor.value
    assert any("There is no barrier" in note and "learn --task neb" in note for note in found.notes)


def test_three_calls_of_the_teacher_bring_the_barrier_near_its_own(trained, found):
    first, top, _ = (atoms.get_potential_energy() for atoms in by_ase(EMT))
    corrected = symmforce.barrier(trained, *vacancy_hop(), calculator=EMT)
    assert abs(corrected.barrier.value - (top - first)) < abs(found.barrier.value - (top - first)) / 3
    assert corrected.teacher_correction.value == pytest.approx(
        corrected.barrier.value - found.barrier.value, abs=1e-5
    )


def test_the_rate_is_eyrings_with_ases_free_energies_and_an_isotope_changes_it(trained, found, tmp_path):
    images = by_ase(lambda: SymmForceCalculator(trained, dtype="float64", max_uncertainty=1e9))
    light = symmforce.barrier(trained, *vacancy_hop(), temperature=30, isotope="Au=170")
    free_energies = []
    for index, atoms in enumerate(images[:2]):
        atoms.set_masses(np.where(atoms.symbols == "Au", 169.996, atoms.get_masses()))
        vibrations = Vibrations(atoms, name=tmp_path / str(index), delta=1e-3)
        vibrations.run()
        crystal = HarmonicThermo(vibrations.get_energies()[3 + index :].real, atoms.get_potential_energy())
        free_energies.append(crystal.get_helmholtz_energy(30, verbose=False))
    assert light.free_energy_barrier.value == pytest.approx(np.diff(free_energies)[0], abs=1e-4)
    eyring = units._k * 30 / units._hplanck * np.exp(-np.diff(free_energies)[0] / (units.kB * 30))
    assert light.rate.value / light.tunnelling_factor.value == pytest.approx(eyring, rel=0.05)
    assert light.imaginary_frequency.value > 1.04 * found.imaginary_frequency.value
    for text, message in (
        ("Au", "must give mass numbers"),
        ("H=2", "no such atom"),
        ("Au=3", "no such nucleus"),
    ):
        with pytest.raises(InputError, match=message):
            symmforce.barrier(trained, *vacancy_hop(), isotope=text)


@pytest.mark.parametrize(
    ("alphas", "u"), [((2, 2), 4), ((8, 8), 6), ((4, 12), 8), ((0.5, 0.5), 2), ((20, 6), 10)]
)
def test_tunnelling_is_that_of_schroedingers_equation_on_eckarts_barrier(alphas, u):
    """Heights are 2π·V / hν, and u is hν / kT. A wave is integrated through it, with ħ = m = 1."""
    first, second = np.array(alphas) / (2 * np.pi)  # with ω = 1
    a, b = first - second, (np.sqrt(first) + np.sqrt(second)) ** 2
    length = np.sqrt(2) / (first**-0.5 + second**-0.5)
    energies = np.linspace(max(a, 0) + 1e-4, first + 20 / u, 1500)
    places = np.linspace(18 * length, -18 * length, 8000)
    shares, step = expit(places / length), places[0] - places[1]
    outgoing, incoming = np.sqrt(2 * (energies - a)), np.sqrt(2 * energies)
    before, now = np.exp(1j * outgoing * places[:2, None])
    for potential in (a * shares + b * shares * (1 - shares))[1:-1]:
        before, now = now, (2 - 2 * step**2 * (energies - potential)) * now - before
    amplitude = (before - now * np.exp(-1j * incoming * step)) / (2 * np.sin(incoming * step))
    transmission = outgoing / incoming / abs(amplitude) ** 2
    expected = u * trapezoid(transmission * np.exp(u * (first - energies)), energies)
    quantum = HBAR * TERAHERTZ * 30
    found = log_tunnelling(quantum * np.array([first, second]), 30, quantum / (units.kB * u))
    assert np.exp(found) == pytest.approx(expected, rel=0.01)


def test_a_linear_end_has_the_rate_of_ases_ideal_gas():
    bent = Atoms("HCN", [[1.1, 0, 0.4], [0, 0, 0], [0, 0, 1.19]])
    linear = Atoms("HCN", [[0, 0, -1.06], [0, 0, 0], [0, 0, 1.14]])
    wavenumbers = [777, 777, 2300, 3290], [-1430, 2000, 2380]
    quanta = [units.invcm * np.array(each, float) for each in wavenumbers]
    modes = [Modes(np.sign(each) * (each / HBAR) ** 2, np.zeros((len(each), 3, 3))) for each in quanta]
    found = rates.Vibrations.of([linear, bent, linear], [*modes, modes[0]], 300)
    gases = [
        IdealGasThermo(each[each > 0], shape, 0, atoms, 1, 0, **ALL_MODES)
        for each, shape, atoms in zip(quanta, ("linear", "nonlinear"), (linear, bent), strict=True)
    ]
    first, top = (gas.get_gibbs_energy(300, 1e5, verbose=False) for gas in gases)
    assert found.free_energy_corrections[0] == pytest.approx(top - first, abs=1e-6)


def test_an_image_between_the_ends_keeps_a_detour_that_the_model_would_not_take(trained, tmp_path):
    initial, final = vacancy_hop()
    relayed = final.copy()
    relayed.positions[[0, 1]] = initial.positions[1], final.positions[0]
    relayed.symbols[[0, 1]] = initial.symbols[[0, 1]]
    middle = Atoms(initial, positions=(initial.positions + relayed.positions) / 2)
    ase.io.write(tmp_path / "path.xyz", [initial, middle, relayed])
    kept = symmforce.barrier(trained, tmp_path / "path.xyz")
    assert list(kept.matching) == list(range(31)) and "Au0, Cu1 move" in kept.mechanism
    assert any("rests in a state" in note for note in kept.notes)


def test_fixed_atoms_stay_all_along_the_path(trained, tmp_path):
    initial, final = vacancy_hop()
    initial.set_constraint(FixAtoms(range(10, 31)))
    symmforce.barrier(trained, initial, final[::-1], tmp_path / "hop.html")
    for atoms in ase.io.read(tmp_path / "hop.path.xyz", ":"):
        np.testing.assert_allclose(atoms.positions[10:], initial.positions[10:], atol=1e-7)


def test_the_model_decides_between_a_detour_and_the_straight_way(trained):
    perfect = bulk("Cu", a=3.7, cubic=True).repeat(2)
    straight = symmforce.barrier(trained, perfect[1:], perfect[[0, *range(2, 32)]])
    chosen = symmforce.barrier(trained, perfect[1:], perfect[[0, 1, *range(3, 32)]])
    assert chosen.barrier.value == pytest.approx(straight.barrier.value, abs=1e-5)
    assert any("matched anew" in note and "In the given order" in note for note in chosen.notes)


def test_the_teachers_calls_in_a_released_journal_are_not_made_again(tmp_path):
    class Refusing(EMT):
        def calculate(self, *arguments):
            raise RuntimeError("this call has been made")

    stored = ROOT / "tests/stored/v5"
    parts = json.loads((stored / "hop.journal.json").read_text())
    name = f"teacher {CalculatorSource(Refusing).examine().fingerprint}"
    parts = {re.sub(r"^teacher \S+", name, key): value for key, value in parts.items()}
    (tmp_path / "hop.journal.json").write_text(json.dumps(parts))
    found = symmforce.barrier(
        stored / "hop.safetensors", *vacancy_hop(), tmp_path / "hop.html", calculator=Refusing, resume=True
    )
    assert found.barrier.value == pytest.approx(json.loads((stored / "hop.json").read_text()), abs=1e-4)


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


def test_a_band_that_has_not_settled_is_not_taken_for_the_lowest():
    settled = Route(None, [], np.array([0, 1.3, 0]), 0.03, converged=True)
    unsettled = Route(None, [], np.array([0, 0.4, 0]), 0.03, converged=False)
    assert lowest_route([unsettled, settled], 0.1) is settled
    assert lowest_route([unsettled], 0.1) is unsettled


def test_newtons_steps_do_not_swing_for_ever_about_a_narrow_minimum(monkeypatch):
    """The energy is √(x² + width²), so a trusted step from one flank lands as high on the other."""
    width = 0.01

    def of(atoms):
        x = atoms.positions[0, 0]
        return SimpleNamespace(forces=np.array([[-x / np.hypot(x, width), 0, 0]]))

    def modes_of(_, atoms, active):
        return Modes(np.array([width**2 / np.hypot(atoms.positions[0, 0], width) ** 3]), np.eye(3)[None, :1])

    monkeypatch.setattr(Modes, "of", modes_of)
    point = refine(SimpleNamespace(of=of), Atoms("H", [[0.05, 0, 0]]), 0, 1e-9)
    assert point.converged and abs(point.atoms.positions).max() < 1e-4


def test_newtons_steps_grow_again_after_a_swing_on_a_ridge(monkeypatch):
    """The energy is x² + cos y. The Hessian is half too soft in x, as a stale one can be, so x swings."""

    def of(atoms):
        x, y, _ = atoms.positions[0]
        return SimpleNamespace(forces=np.array([[-2 * x, np.sin(y), 0]]))

    def modes_of(_, atoms, active):
        squares = np.array([1, -np.cos(atoms.positions[0, 1])])
        return Modes(np.sort(squares), np.eye(3)[np.argsort(squares), None])

    monkeypatch.setattr(Modes, "of", modes_of)
    point = refine(SimpleNamespace(of=of), Atoms("H", [[1e-4, 0.5, 0]]), 0, 1e-9)
    assert point.converged
    assert point.atoms.positions[0] == pytest.approx([0, np.pi, 0], abs=1e-4)
