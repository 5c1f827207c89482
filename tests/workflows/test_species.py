"""`analyze` on made-up runs of molecules, ions and sublattices, whose figures are known."""

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, molecule
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

import symmforce

FRAMES, SPACING, SIDE, KELVIN = 160, 0.5, 18.0, 800  # and ps, Å and K
SITES = bulk("X", "fcc", a=SIDE / 2, cubic=True).repeat(2).positions
TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / np.sqrt(3)
OCTAHEDRON = np.concatenate([np.eye(3), -np.eye(3)])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def walking(rng, count, diffusion=0.5):
    moves = rng.normal(0, np.sqrt(2 * diffusion * SPACING), (FRAMES, count, 3))
    return SIDE * rng.random((count, 3)) + moves.cumsum(0)


def rattling(rng, sites, deviation=0.1):
    return sites + rng.normal(0, deviation, (FRAMES, *sites.shape))


def turning(rng, centers, arms):
    """The ends of rigid arms about each centre, which turn by a few degrees from frame to frame."""
    turns, frames = Rotation.random(centers.shape[1], random_state=0), []
    for center in centers:
        turns = Rotation.from_rotvec(rng.normal(0, 0.3, center.shape)) * turns
        frames.append((center[:, None] + np.einsum("nij,aj->nai", turns.as_matrix(), arms)).reshape(-1, 3))
    return np.array(frames)


def analyzed(folder, formula, *parts, **options):
    frames = [Atoms(formula, each % SIDE, cell=[SIDE] * 3, pbc=True) for each in np.concatenate(parts, 1)]
    ase.io.write(folder / "run.xyz", frames)
    return symmforce.analyze(folder / "run.xyz", frame_time=1000 * SPACING, temperature=KELVIN, **options)


def conductivity(*ions):
    """mS/cm, of independent walkers that are each given as their count, their charge and their diffusion."""
    total = sum(count * charge**2 * diffusion for count, charge, diffusion in ions)
    return pytest.approx(10 * total * 1e-8 * units._e**2 / (SIDE**3 * 1e-30 * units._k * KELVIN), rel=0.15)


def test_an_anion_that_only_turns_carries_no_current(tmp_path, rng):
    centers = rattling(rng, SITES)
    found = analyzed(
        tmp_path, "Na32Nb32Br192", walking(rng, 32), centers, turning(rng, centers, 2.5 * OCTAHEDRON)
    )
    assert found.ionic_conductivity.nernst_einstein.value == conductivity((32, 1, 0.5))
    assert "bound" in found.diffusion["Br"].note and found.diffusion["Br"].value < 1e-3
    assert (found.molecules["NbBr6"].count, found.molecules["NbBr6"].charge) == (32, -1)


@pytest.mark.parametrize("ions", [None, "Li=1,Cl=7,O=-2", {"Li": 1, "ClO4": -1}])
def test_a_molecular_ion_is_one_ion(tmp_path, rng, ions):
    centers = walking(rng, 32)
    parts = walking(rng, 32), centers, turning(rng, centers, 1.45 * TETRAHEDRON)
    found = analyzed(tmp_path, "Li32Cl32O128", *parts, ions=ions)
    assert found.ionic_conductivity.charges == {"Li": 1, "ClO4": -1}
    assert found.ionic_conductivity.nernst_einstein.value == conductivity((64, 1, 0.5))


def test_a_noble_gas_in_a_salt_has_no_charge(tmp_path, rng):
    found = analyzed(tmp_path, "Li32F32He8", walking(rng, 32), walking(rng, 32), walking(rng, 8))
    assert found.ionic_conductivity.nernst_einstein.value == conductivity((64, 1, 0.5))


def test_neutrality_gives_an_ion_its_charge_or_else_a_note_asks_for_it(tmp_path, rng):
    parts = rattling(rng, SITES), walking(rng, 32)
    assert analyzed(tmp_path, "Br32Cu24Ag8", *parts).ionic_conductivity.nernst_einstein.value == conductivity(
        (32, 1, 0.5)
    )
    found = analyzed(tmp_path, "S32Cu16Fe16", *parts)
    assert found.ionic_conductivity is None and any(
        "Fe and Cu" in note and "--ions" in note for note in found.notes
    )


def test_protons_in_an_oxide_conduct(tmp_path, rng):
    framework = rattling(rng, np.concatenate([SITES, SITES + 2.25]))
    found = analyzed(tmp_path, "Ce32O32H24", framework, walking(rng, 24))
    assert found.ionic_conductivity.nernst_einstein.value == conductivity((24, 1, 0.5))


def test_caged_molecules_do_not_diffuse_however_far_their_atoms_swing(tmp_path, rng):
    """Each centre wanders through a cage of 4 Å², which takes it 3 ps."""
    methanol, kept = molecule("CH3OH"), np.exp(-SPACING / 3)
    centers = SITES + lfilter([np.sqrt(1 - kept**2)], [1, -kept], rng.normal(0, 0.8, (FRAMES, 32, 3)), 0)
    arms = methanol.positions - methanol.get_center_of_mass()
    found = analyzed(tmp_path, str(methanol.symbols) * 32, turning(rng, centers, arms))
    assert list(found.molecules) == ["CH4O"]
    assert all("bound" in found.diffusion[element].note for element in "CHO")


def order_of(folder, frames):
    ase.io.write(folder / "run.xyz", frames)
    found = symmforce.analyze(folder / "run.xyz", frame_time=100, skip=0).short_range_order
    return {pair: [shell.value for shell in shells] for pair, shells in found.items()}


@pytest.mark.parametrize("deviation", [0.05, 0.25])
def test_perfect_order_reads_so_at_any_temperature(tmp_path, rng, deviation):
    crystal = bulk("NiAl", "cesiumchloride", a=2.9).repeat(5)
    frames = [Atoms(crystal, positions=each) for each in rattling(rng, crystal.positions, deviation)[:40]]
    assert order_of(tmp_path, frames)["Al-Ni"] == pytest.approx([-1, 1, 1], abs=0.02)


@pytest.mark.parametrize(("host", "pair"), [("MgO", "Mg-Co"), ("NiAl", "Co-Ni")])
def test_elements_that_share_a_sublattice_at_random_have_no_order(tmp_path, rng, host, pair):
    crystal = (
        bulk(host, "rocksalt", a=4.2, cubic=True).repeat(3)
        if host == "MgO"
        else bulk(host, "cesiumchloride", a=2.9).repeat(5)
    )
    sites, frames = np.flatnonzero(crystal.numbers == crystal.numbers[0]), []
    crystal.symbols[sites[:40]] = "Co"
    for positions in rattling(rng, crystal.positions)[:32]:
        positions[sites] = positions[rng.permutation(sites)]
        frames.append(Atoms(crystal, positions=positions))
    assert order_of(tmp_path, frames)[pair] == pytest.approx([0, 0, 0], abs=0.03)


def test_a_ramp_has_its_diffusion_against_its_temperature(tmp_path, rng):
    """Another program has heated these walkers, whose diffusion in Å²/ps is their temperature in kK."""
    kelvins, masses, frames = np.linspace(500, 2000, 500), np.full((64, 1), 63.546), []
    positions = SIDE * rng.random((64, 3))
    for kelvin in kelvins:
        positions = positions + rng.normal(0, np.sqrt(2 * kelvin / 1000 * SPACING), (64, 3))
        momenta = rng.normal(size=(64, 3)) * np.sqrt(masses * units.kB * kelvin)
        frames.append(Atoms("Cu64", positions, momenta=momenta, cell=[SIDE] * 3, pbc=True))
    ase.io.write(tmp_path / "run.xyz", frames)
    found = symmforce.analyze(tmp_path / "run.xyz", tmp_path / "page.html", frame_time=1000 * SPACING, skip=0)
    temperatures = [stretch.temperature.value for stretch in found.ramp]
    assert temperatures == pytest.approx(kelvins.reshape(10, -1).mean(1), rel=0.05)
    assert [1000 * stretch.diffusion["Cu"].value for stretch in found.ramp] == pytest.approx(
        temperatures, rel=0.2
    )
    assert found.diffusion == found.ramp[-1].diffusion and "Along the ramp" in (
        tmp_path / "page.html"
    ).read_text("utf-8")
