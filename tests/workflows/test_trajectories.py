"""One random walk, as each program writes it. Every form must give the figure of the plain one."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk

import symmforce
from symmforce import InputError

START = bulk("Cu", a=3.6, cubic=True).repeat(2)
SIDE = 7.2
WALK = START.positions + np.random.default_rng(0).normal(0, np.sqrt(0.4), (120, 32, 3)).cumsum(0)  # 1 Å²/ps


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diffusion(name, element="Cu", **options):
    return symmforce.analyze(name, **{"frame_time": 200, "skip": 0} | options)["diffusion"][element]["value"]


@pytest.fixture
def expected():
    ase.io.write("plain.xyz", [Atoms(START, positions=positions) for positions in WALK])
    value = diffusion("plain.xyz")
    assert value == pytest.approx(1, rel=0.25)
    return pytest.approx(value, rel=1e-4)


def write_dump(columns, values_of, header=""):
    rng = np.random.default_rng(1)
    with Path("run.dump").open("w") as file:
        for index, positions in enumerate(WALK):
            file.write(
                header.format(time=0.2 * index) + f"ITEM: TIMESTEP\n{50 * index}\nITEM: NUMBER OF ATOMS\n32\n"
            )
            file.write("ITEM: BOX BOUNDS pp pp pp\n" + f"0 {SIDE}\n" * 3 + f"ITEM: ATOMS id type {columns}\n")
            for atom in rng.permutation(32):
                print(atom + 1, 1, *values_of(positions[atom]), file=file)


@pytest.mark.parametrize(
    ("columns", "values_of"),
    [
        ("x y z", lambda r: r % SIDE),
        ("xs ys zs", lambda r: r / SIDE % 1),
        ("x y z xu yu zu", lambda r: [*r % SIDE, *r]),
        ("x y z ix iy iz", lambda r: [*r % SIDE, *(r // SIDE).astype(int)]),
    ],
)
def test_a_dump_in_any_order_and_any_coordinates(expected, columns, values_of):
    write_dump(columns, values_of)
    assert diffusion("run.dump", elements="Cu") == expected
    with pytest.raises(InputError, match="--elements"):
        diffusion("run.dump")
    with pytest.raises(InputError, match="--frame-time"):
        diffusion("run.dump", elements="Cu", frame_time=None)


def test_a_dump_that_declares_its_time_and_masses_needs_no_option(expected):
    write_dump("mass xu yu zu", lambda r: [63.546, *r], "ITEM: UNITS\nmetal\nITEM: TIME\n{time}\n")
    assert diffusion("run.dump", frame_time=None) == expected


def test_ases_own_format_a_flipping_cell_and_xdatcar(expected):
    frames = [Atoms(START, positions=positions) for positions in WALK]
    for index, atoms in enumerate(frames):
        atoms.cell[1] += atoms.cell[0] * (index % 3 == 1)
        atoms.wrap()
    ase.io.write("run.traj", frames)
    assert diffusion("run.traj") == expected
    with Path("XDATCAR").open("w") as file:
        file.write(f"Cu\n1.0\n{SIDE} 0 0\n0 {SIDE} 0\n0 0 {SIDE}\nCu\n32\n")
        for positions in WALK / SIDE:
            file.write(
                "Direct configuration= 1\n"
                + "".join(f" {x:11.8f}{y:11.8f}{z:11.8f}\n" for x, y, z in positions)
            )
    assert diffusion("XDATCAR") == expected


def test_cp2ks_positions_need_a_cell(expected):
    with Path("Cu-pos-1.xyz").open("w") as file:
        for index, positions in enumerate(WALK):
            file.write(f"32\n i = {index}, time = {200.0 * index}, E = -1.0\n")
            file.writelines(f"Cu {x} {y} {z}\n" for x, y, z in positions)
    with pytest.raises(InputError, match="has no cell; give it with --cell"):
        symmforce.analyze("Cu-pos-1.xyz")
    assert diffusion("Cu-pos-1.xyz", cell=SIDE, frame_time=None) == expected
    np.savetxt(
        "Cu-1.cell", [[index, 200 * index, *SIDE * np.eye(3).ravel(), SIDE**3] for index in range(120)]
    )
    assert diffusion("Cu-pos-1.xyz", frame_time=None) == expected


def test_wrapped_frames_that_are_too_far_apart_give_no_figure():
    ase.io.write("run.xyz", [Atoms(START, positions=5 * positions % SIDE) for positions in WALK])
    assert diffusion("run.xyz") is None


def test_diffusion_in_a_solid_counts_from_its_framework_and_momenta_give_the_temperature(expected):
    rng, frames = np.random.default_rng(0), []
    for positions in WALK:
        atoms = Atoms(START, positions=positions) + Atoms(["I"] * 32, START.positions + 0.9)
        atoms.positions -= atoms.get_center_of_mass()  # The lattice recoils.
        atoms.set_momenta(rng.normal(size=(64, 3)) * np.sqrt(600 * units.kB * atoms.get_masses())[:, None])
        frames.append(atoms)
    ase.io.write("run.xyz", frames)
    found = symmforce.analyze("run.xyz", frame_time=200, skip=0)
    assert found["diffusion"]["I"]["value"] < 1e-6
    assert found["diffusion"]["Cu"]["value"] == pytest.approx(expected.expected, rel=0.1)
    assert found["temperature"]["value"] == pytest.approx(600, rel=0.03)


def write_steps(steps, frames):
    with Path("run.dump").open("w") as file:
        for step, positions in zip(steps, frames, strict=True):
            file.write(f"ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n32\nITEM: BOX BOUNDS pp pp pp\n")
            file.write(f"0 {SIDE}\n" * 3 + "ITEM: ATOMS id element xu yu zu\n")
            file.writelines(f"{atom + 1} Cu {x} {y} {z}\n" for atom, (x, y, z) in enumerate(positions))


STEPS = 100 * np.arange(1, 121)
DEAD_END = WALK[49] + np.random.default_rng(1).normal(0, np.sqrt(0.4), (25, 32, 3)).cumsum(0)


@pytest.mark.parametrize(
    ("steps", "frames"),
    [
        ([0, 25, *STEPS], [WALK[0], WALK[0], *WALK]),
        ([*STEPS[:75], *STEPS[49:]], [*WALK[:50], *DEAD_END, *WALK[49:]]),
        ([*STEPS[:60], *STEPS[:61] - 100], [*WALK[:60], *WALK[59:]]),
        ([*STEPS[:60], *STEPS[:60]], WALK),
    ],
    ids=["after a minimisation", "from a restart", "with the steps reset", "from two runs in a row"],
)
def test_the_steps_give_the_times_whatever_the_script_did(expected, steps, frames):
    write_steps(steps, frames)
    assert diffusion("run.dump") == expected


def test_frames_with_no_usual_spacing_are_refused():
    write_steps(2 ** np.arange(20), WALK[:20])
    with pytest.raises(InputError, match="no usual spacing"):
        diffusion("run.dump")
