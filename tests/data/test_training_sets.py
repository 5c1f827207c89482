"""Other packages' training sets, and what a file declares about itself."""

import ase.io
import numpy as np
import pytest
from ase.units import Bohr, Hartree, kcal, mol
from data.reading_helpers import LATTICE, alloy_frames, assert_refused, assert_same_frames, dimer, saved
from typer.main import get_command

import symmforce
from symmforce.cli import app
from symmforce.data.reading import load_frames
from symmforce.options.reading import DataOptions

TYPES = [1, 1, 0, 0]  # of the alloy's atoms, with copper first


def virial_of(atoms):
    return -atoms.get_stress(voigt=False) * atoms.get_volume()


def deepmd_system(folder, frames, suffix=".npy", names="Cu Au"):
    arrays = {
        "coord": [atoms.positions for atoms in frames],
        "box": [atoms.cell.array for atoms in frames],
        "energy": [atoms.get_potential_energy() for atoms in frames],
        "force": [atoms.get_forces() for atoms in frames],
        "virial": [virial_of(atoms) for atoms in frames],
    }
    target = folder / "set.000" if suffix == ".npy" else folder
    target.mkdir(parents=True, exist_ok=True)
    for name, values in arrays.items():
        save = np.save if suffix == ".npy" else np.savetxt
        save(target / (name + suffix), np.reshape(values, (len(frames), -1)))
    np.savetxt(folder / "type.raw", TYPES, "%d")
    if names:
        saved(folder, names, "type_map.raw")
    return folder


def mtp_text(frames):
    def row(values):
        return " ".join(map(str, values)) + "\n"

    text = ""
    for atoms in frames:
        text += "BEGIN_CFG\n Size\n 4\n Supercell\n" + "".join(map(row, atoms.cell))
        text += " AtomData: id type cartes_x cartes_y cartes_z fx fy fz\n"
        for index, values in enumerate(np.hstack([atoms.positions, atoms.get_forces()])):
            text += row([index + 1, TYPES[index], *values])
        text += f" Energy\n {atoms.get_potential_energy()}\n PlusStress: xx yy zz yz xz xy\n"
        text += row(-atoms.get_stress() * atoms.get_volume()) + " Feature EFS_by VASP\nEND_CFG\n\n"
    return text


def test_nested_deepmd_systems_are_read_once_each(tmp_path):
    frames = alloy_frames(5)
    deepmd_system(tmp_path / "a", frames[:2], ".raw")
    deepmd_system(tmp_path / "b" / "deep", frames[2:], ".raw")
    deepmd_system(tmp_path / "b" / "deep", frames[2:], ".npy")
    assert_same_frames(symmforce.read(tmp_path), frames)


def test_deepmds_mixed_types_may_differ_from_frame_to_frame(tmp_path):
    frames = alloy_frames(2)
    deepmd_system(tmp_path, frames)
    np.save(tmp_path / "set.000" / "real_atom_types.npy", [[0, 0, 0, 1], [1, 0, 1, -1]])
    first, second = symmforce.read(tmp_path)
    assert (str(first.symbols), str(second.symbols)) == ("Cu3Au", "AuCuAu")
    np.testing.assert_allclose(second.get_forces(), frames[1].get_forces()[:3])


def test_a_deepmd_array_of_the_wrong_size_is_named(tmp_path):
    deepmd_system(tmp_path, alloy_frames(3))
    np.save(tmp_path / "set.000" / "energy.npy", [1.0, 2.0])
    assert_refused(tmp_path, "energy.npy: has 2 numbers")


@pytest.mark.parametrize("kind", ["deepmd", "mtp"])
def test_numbered_types_need_their_elements(tmp_path, kind):
    frames = alloy_frames()
    path = deepmd_system(tmp_path, frames, names="") if kind == "deepmd" else tmp_path / "train.cfg"
    if kind == "mtp":
        path.write_text(mtp_text(frames))
    assert_refused(path, "names no elements.*--elements")
    assert_refused(path, "has 2 types, but --elements names 1", elements="Cu")
    assert_same_frames(symmforce.read(path, elements="Cu,Au"), frames)


def test_an_mtp_file_that_is_cut_off_is_refused(tmp_path):
    path = saved(tmp_path, mtp_text(alloy_frames())[:-50], "train.cfg")
    assert_refused(path, "frame 3.*cut off", elements="Cu Au")


def test_a_lammps_dump_has_no_energy_and_its_types_are_no_elements(tmp_path):
    text = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n" + "0 3.6\n" * 3
    text += "ITEM: ATOMS id type x y z fx fy fz\n1 2 0 0 0 0.4 0 0\n2 1 1.8 1.8 0 -0.4 0 0\n"
    path = saved(tmp_path, text, "run.dump")
    assert_refused(path, "names no elements")
    (atoms,) = symmforce.read(path, elements="Cu,Ni")
    assert str(atoms.symbols) == "NiCu"
    assert atoms.get_forces()[0, 0] == pytest.approx(0.4)
    assert atoms.calc.results.get("energy") is None


def test_rmd17_is_in_kcal_per_mol(tmp_path):
    coords = np.array([[[0, 0, 0], [0, 0, 0.92]]])
    forces = np.array([[[0, 0, 20.0], [0, 0, -20.0]]])
    np.savez(tmp_path / "hf.npz", nuclear_charges=[9, 1], coords=coords, energies=[-63000.0], forces=forces)
    (atoms,) = symmforce.read(tmp_path / "hf.npz")
    assert atoms.get_potential_energy() == pytest.approx(-63000 * kcal / mol)
    np.testing.assert_allclose(atoms.get_forces(), forces[0] * kcal / mol)


@pytest.mark.parametrize(
    "comment",
    [
        "energy=0.5 energy_unit=Ha force_unit=Ha/Bohr",
        "energy=0.5 Ha force_units=au",
        'energy="0.5 Hartree" forces_unit="Hartree/Bohr"',
        'energy=0.5 units="energy:Ha forces:Ha/Bohr"',
    ],
)
def test_declared_units_are_applied(tmp_path, comment):
    (atoms,) = symmforce.read(saved(tmp_path, dimer(comment, ":forces:R:3", "0.01 0 0")))
    assert atoms.get_potential_energy() == pytest.approx(0.5 * Hartree)
    assert atoms.get_forces()[0, 0] == pytest.approx(0.01 * Hartree / Bohr)


def test_an_interaction_energy_is_no_conflict(tmp_path):
    (atoms,) = symmforce.read(saved(tmp_path, dimer("inter_energy=-0.2 energy=-3.5")))
    assert atoms.get_potential_energy() == -3.5


def test_deuterium_is_hydrogen_with_its_own_mass(tmp_path):
    (atoms,) = symmforce.read(saved(tmp_path, "2\nenergy=-6.7\nH 0 0 0\nD 0 0 0.74\n"))
    assert atoms.numbers.tolist() == [1, 1]
    np.testing.assert_allclose(atoms.get_masses(), [1.008, 2.014], atol=1e-3)


def test_gpumds_mark_for_no_virial_gives_no_stress(tmp_path):
    (atoms,) = symmforce.read(saved(tmp_path, dimer(f'{LATTICE} energy=-3 virial="{"-1e6 " * 9}"')))
    assert "stress" not in atoms.calc.results


def test_zeros_on_a_distorted_molecule_are_no_labels(tmp_path):
    path = saved(tmp_path, dimer("energy=0.0", ":forces:R:3", "0 0 0"))
    with pytest.warns(symmforce.DataWarning, match="energy and forces of exactly 0"):
        (atoms,) = symmforce.read(path)
    assert atoms.calc.results.get("energy") is None
    assert "forces" not in atoms.calc.results


def test_zero_forces_in_a_perfect_crystal_are_labels(tmp_path):
    path = saved(tmp_path, dimer(f"{LATTICE.replace('0.2', '0')} energy=-3", ":forces:R:3", "0 0 0"))
    assert not symmforce.read(path)[0].get_forces().any()


def test_a_fit_takes_the_free_energy_from_files_and_from_frames_that_were_read(tmp_path):
    frames, gaps = symmforce.read(alloy_frames()), np.array([0.1, 0.2, 0.05])
    energies = np.array([atoms.get_potential_energy() for atoms in frames])
    for atoms, gap in zip(frames, gaps, strict=True):
        atoms.calc.results["free_energy"] = atoms.get_potential_energy() - gap
    ase.io.write(path := tmp_path / "metal.xyz", frames)
    assert [atoms.get_potential_energy() for atoms in symmforce.read(path)] == pytest.approx(energies)
    for source in (path, symmforce.read(path)):
        assert [frame.energy for frame in load_frames(source)] == pytest.approx(energies - gaps)
    assert [frame.energy for frame in load_frames(path, DataOptions(free_energy=False))] == pytest.approx(
        energies
    )


@pytest.mark.parametrize("command", ["train", "test", "predict", "inspect", "select", "md"])
def test_every_command_that_reads_takes_units_and_elements(command):
    flags = {flag for parameter in get_command(app).commands[command].params for flag in parameter.opts}
    assert flags >= {"--energy-unit", "--length-unit", "--stress-unit", "--elements"}
