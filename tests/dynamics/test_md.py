from copy import deepcopy

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import fcc111
from ase.constraints import FixAtoms, FixBondLength, FixCartesian, FixScaled
from ase.md.verlet import VelocityVerlet
from helpers import alloy, labelled

import symmforce
from symmforce import DataWarning, InputError, SimulationError, SymmForceCalculator
from symmforce.data.formats.writing import append_structure

pytestmark = pytest.mark.filterwarnings("ignore::symmforce.UncertaintyWarning")
ENGINES = {"fused": {}, "plain": {"neighbor_list": "ase"}}


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def md(start=None, output="run.xyz", **options):
        return symmforce.md(
            trained, start or alloy(), output, **{"timestep": 4, "dtype": "float64"} | options
        )

    return md


def moving(kelvin=1500):
    atoms, rng = alloy(), np.random.default_rng(0)
    atoms.set_masses(atoms.get_masses() * rng.uniform(0.5, 1, len(atoms)))
    atoms.set_momenta(
        rng.normal(size=(len(atoms), 3)) * np.sqrt(units.kB * kelvin * atoms.get_masses())[:, None]
    )
    return atoms


def log():
    return np.genfromtxt("run.energies.csv", delimiter=",", names=True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("constraints", [[], [FixAtoms([2]), FixCartesian([0], [True, False, True])]])
def test_nve_follows_ases_velocity_verlet(run, trained, engine, constraints):
    atoms = moving()
    atoms.set_constraint(constraints)
    atoms.set_momenta(atoms.get_momenta())
    last = run(atoms, steps=60, interval=25, **ENGINES[engine])
    atoms.calc = SymmForceCalculator(trained, dtype="float64")
    VelocityVerlet(atoms, 4 * units.fs).run(60)
    np.testing.assert_allclose(last.positions, atoms.positions, atol=1e-9)
    np.testing.assert_allclose(last.get_momenta(), atoms.get_momenta(), atol=1e-8)
    frames = ase.io.read("run.xyz", ":")
    assert [(frame.info["step"], frame.info["time_fs"]) for frame in frames] == [
        (0, 0),
        (25, 100),
        (50, 200),
        (60, 240),
    ]
    for getter in (Atoms.get_total_energy, Atoms.get_forces, Atoms.get_stress, Atoms.get_velocities):
        np.testing.assert_allclose(getter(frames[-1]), getter(atoms), atol=1e-6)
    pressure = -atoms.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa
    logged = [log()[name][-1] for name in ("total_eV", "temperature_K", "pressure_GPa")]
    assert logged == pytest.approx([atoms.get_total_energy(), atoms.get_temperature(), pressure])


def test_the_thermostat_gives_the_canonical_mean_and_spread(run):
    run(steps=30_000, interval=10**6, log_interval=15, temperature=500, friction=0.03)
    kelvin = log()["temperature_K"][20:]
    assert kelvin.mean() == pytest.approx(500, rel=0.03)
    assert kelvin.std() == pytest.approx(500 * np.sqrt(2 / 21), rel=0.08)


@pytest.mark.parametrize("engine", ENGINES)
def test_friction_at_zero_kelvin_slows_a_free_atom_exponentially(run, engine):
    atom = Atoms("Cu", velocities=[[0.1, 0, 0]])
    last = run(atom, steps=10, temperature=0, friction=0.02, **ENGINES[engine])
    assert last.get_velocities()[0] == pytest.approx([0.1 * np.exp(-0.02 * 40), 0, 0])


def test_nve_starts_at_the_temperature_with_no_drift(run):
    start = run(moving(), steps=0, temperature=300, ensemble="nve")
    assert start.get_kinetic_energy() == pytest.approx(21 / 2 * units.kB * 300)
    np.testing.assert_allclose(start.get_momenta().sum(0), 0, atol=1e-12)


def test_threads_and_intervals_do_not_change_a_trajectory_but_the_seed_does(run):
    start, same = (
        alloy(repeat=(3, 3, 4)),
        {"steps": 40, "temperature": 2000, "output": None, "dtype": "float32"},
    )
    one, two = run(start, threads=1, **same), run(start, threads=3, interval=7, **same)
    np.testing.assert_array_equal(one.positions, two.positions)
    assert abs(run(start, seed=1, **same).positions - one.positions).max() > 0.1


@pytest.mark.parametrize("lost", [0, 1, 300, "all but one byte"])
def test_a_run_goes_on_as_if_it_had_never_stopped(run, tmp_path, lost):
    options = {"temperature": 800, "interval": 10}
    run(output="whole.xyz", steps=40, **options)
    run(steps=20, **options)
    text = (tmp_path / "run.xyz").read_bytes()
    kept = text.rindex(b"\n8\n") + 2 if isinstance(lost, str) else len(text) - lost
    (tmp_path / "run.xyz").write_bytes(text[:kept])
    run(steps=40, resume=True, timestep=None)
    whole, resumed = (ase.io.read(name, ":") for name in ("whole.xyz", "run.xyz"))
    assert [frame.info["time_fs"] for frame in resumed] == list(log()["time_fs"]) == [0, 40, 80, 120, 160]
    np.testing.assert_allclose(resumed[-1].positions, whole[-1].positions, atol=1e-6)


def test_an_interruption_in_a_write_leaves_whole_frames(run, monkeypatch):
    def cut_short(stream, atoms):
        stream.write("8\nLattice")
        raise KeyboardInterrupt

    run(steps=10)
    monkeypatch.setattr("symmforce.dynamics.trajectory.append_structure", cut_short)
    with pytest.raises(KeyboardInterrupt):
        run(steps=20, resume=True)
    assert [frame.info["step"] for frame in ase.io.read("run.xyz", ":")] == [0, 10]
    monkeypatch.setattr("symmforce.dynamics.trajectory.append_structure", append_structure)
    run(steps=30, resume=True)
    assert list(log()["step"]) == [0, 10, 30]


def test_no_file_of_the_users_is_touched(run, tmp_path):
    ase.io.write("mine.xyz", [alloy(), alloy(1)])
    run(steps=1)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for message, options in {
        "exists already": {},
        "is an input": {"start": "mine.xyz", "output": "mine.xyz", "overwrite": True},
        "mine.xyz: does not end with a frame that `md` wrote": {"output": "mine.xyz", "resume": True},
        "for these atoms": {"start": alloy(3), "resume": True},
        "must end in .xyz": {"output": "run.traj"},
        "needs a temperature": {"ensemble": "langevin", "overwrite": True},
        "never saw": {"start": Atoms("Fe"), "overwrite": True},
        "impossible values": {"start": Atoms("Cu", masses=[0]), "overwrite": True},
        "for others, use the calculator": {
            "start": Atoms("Cu2", constraint=FixBondLength(0, 1)),
            "overwrite": True,
        },
        "did you mean timestep": {"time_step": 1},
    }.items():
        with pytest.raises(InputError, match=message):
            run(**options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_velocities_in_unknown_units_are_not_dropped_in_silence(run):
    atoms = alloy()
    atoms.arrays["vel"] = np.ones((8, 3))
    with pytest.warns(DataWarning, match="column vel is not used"):
        run(atoms, steps=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_blow_up_names_the_step_and_the_atom_and_keeps_the_frames(run, engine):
    with pytest.raises(SimulationError, match=r"blew up at step \d+ .* atom with index \d .*run\.xyz"):
        run(moving(), timestep=120, interval=1000, **ENGINES[engine])
    assert len(ase.io.read("run.xyz", ":")) == 1


def test_a_kill_in_the_first_frame_does_not_block_a_resume(run, tmp_path):
    run(steps=0)
    (tmp_path / "run.xyz").write_bytes((tmp_path / "run.xyz").read_bytes()[:500])
    run(steps=10, resume=True)
    assert [frame.info["step"] for frame in ase.io.read("run.xyz", ":")] == list(log()["step"]) == [0, 10]


@pytest.mark.filterwarnings("ignore:.*was trained on charge 0")
def test_constraints_moments_and_charge_are_passed_on(run):
    atoms = alloy()
    atoms.set_constraint([FixAtoms([1]), FixCartesian([2], [True, False, False])])
    atoms.set_initial_magnetic_moments(np.arange(8.0))
    atoms.info = {"charge": 1, "dft_energy": -3.0}
    for last in (run(atoms, steps=5), ase.io.read("run.xyz")):
        assert last.get_initial_magnetic_moments().tolist() == list(range(8))
        assert (last.info["charge"], "dft_energy" in last.info) == (1, False)
        last.set_momenta(np.ones((8, 3)))
        assert last.get_momenta()[:3].tolist() == [[1, 1, 1], [0, 0, 0], [0, 1, 1]]


def test_training_on_a_trajectory_warns_and_the_guard_sees_the_start(run):
    run(steps=20, interval=5, temperature=300)
    with pytest.warns(DataWarning, match="run.xyz: has frames from `symmforce md`"):
        symmforce.train("run.xyz", preset="g1", epochs=1)
    with pytest.raises(SimulationError, match="at the start, the"):
        run(output=None, steps=0, max_uncertainty=0, on_uncertain="raise")


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("run.xyz", lambda text: text.replace(b"\n", b"\r\n")),
        ("run.xyz", lambda text: text + b"\n\n"),
        ("run.energies.csv", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n").rstrip()),
    ],
)
def test_files_saved_by_an_editor_still_resume(run, tmp_path, name, edit):
    run(steps=10)
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    for steps in (20, 30):
        run(steps=steps, resume=True)
    rows = np.loadtxt("run.energies.csv", delimiter=",", skiprows=1, encoding="utf-8-sig")
    assert (
        [frame.info["step"] for frame in ase.io.read("run.xyz", ":")] == list(rows[:, 0]) == [0, 10, 20, 30]
    )


def test_frames_that_were_labelled_since_are_not_taken_for_the_models_own(run, trained):
    run(steps=10)
    ase.io.write("labelled.xyz", [labelled(atoms) for atoms in ase.io.read("run.xyz", ":")])
    symmforce.select(trained, "labelled.xyz", 2, "picked.xyz")
    for atoms in ase.io.read("picked.xyz", ":"):
        np.testing.assert_allclose(atoms.get_forces(), labelled(atoms).get_forces(), atol=1e-5)
    with pytest.raises(InputError, match="does not end with a frame that `md` wrote"):
        run(output="labelled.xyz", resume=True)


def test_selective_dynamics_holds_along_the_axes_and_is_refused_across_them(run):
    slab = fcc111("Cu", (2, 2, 3), vacuum=6)
    slab.set_constraint(FixScaled(range(12), (False, False, True)))
    ase.io.write("POSCAR", slab)
    moved = abs(run("POSCAR", steps=20, temperature=600).positions - slab.positions).max(0)
    assert moved[2] < 1e-12 < 0.01 < moved[:2].min()
    slab.set_constraint(FixScaled(range(12), (True, False, False)))
    ase.io.write("POSCAR", slab)
    with pytest.raises(InputError, match="POSCAR: has the constraints FixScaled"):
        run("POSCAR", overwrite=True)


@pytest.mark.filterwarnings("ignore:.*was trained on charge 0")
def test_a_resumed_run_keeps_its_guard_its_precision_and_its_charge(run, trained):
    atoms = alloy()
    atoms.info["total_charge"] = -1
    run(atoms, steps=5, max_uncertainty=50, on_uncertain="raise")
    symmforce.md(trained, atoms, "run.xyz", steps=10, resume=True)
    info = ase.io.read("run.xyz").info
    assert (info["step"], info["md_dtype"], info["total_charge"]) == (10, "float64", -1)
    with pytest.raises(SimulationError, match="at step 15, the"):
        symmforce.md(trained, atoms, "run.xyz", steps=15, resume=True, max_uncertainty=0)


def test_a_run_does_not_go_on_with_another_model(run, trained, tmp_path):
    run(steps=5)
    before = (tmp_path / "run.xyz").read_bytes()
    other = deepcopy(trained)
    other.mlp.output.data *= 1.02
    with pytest.raises(InputError, match="was simulated with another model"):
        symmforce.md(other, alloy(), "run.xyz", steps=10, resume=True)
    assert (tmp_path / "run.xyz").read_bytes() == before


def test_a_second_run_on_one_trajectory_is_refused_but_a_dead_runs_lock_blocks_nothing(run, tmp_path):
    def start_another(now):
        with pytest.raises(InputError, match=r"run\.xyz: another run is writing there"):
            run(steps=20, resume=True)

    (tmp_path / ".run.xyz.lock").touch()
    run(steps=10, interval=5, progress=start_another)
    assert [frame.info["step"] for frame in ase.io.read("run.xyz", ":")] == [0, 5, 10]
