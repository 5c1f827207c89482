"""Whether the guard stops the runs whose forces are wrong, and only those, as the teacher judges them.

    python -m scripts.trust.guard FOLDER [--systems Cu Si]

Models are fitted to few, to many and to ever hotter frames of a teacher's dynamics. They then run at that and
at higher temperatures, and with a vacancy, a surface or a strain that no frame shows. FOLDER keeps the models
and the runs.
"""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin

import symmforce
from scripts.teachers import from_smiles, labelled, lammps_teacher, xtb_teacher
from symmforce.inference.guard import force_scale

SETS = {"few": (8, 1.0), "many": (60, 1.0), "broad": (60, 3.2)}  # the frames, and how far the last are heated
STEPS = 2000
HEATINGS = 1.0, 1.5, 2.2, 3.2, 4.5  # The runs are this many times as hot as the data.
SOUND = 0.05  # A run is sound if its force error is under this share of its forces,
WRONG = 0.10  # and wrong if it is over this share and well over the model's stated error.
SOUND_ATOM = 0.25  # The same holds for the lasting error of any one atom,
WRONG_ATOM = 0.5  # at these shares.


def alloy() -> Atoms:
    atoms = bulk("Ag", a=4.09, cubic=True).repeat(3)
    atoms.symbols[np.random.default_rng(0).random(len(atoms)) < 0.3] = "Au"
    return atoms


def systems() -> dict[str, tuple]:
    """Return each one's start, its teacher, the K of its data and the fs of a step."""
    carbide = bulk("SiC", "zincblende", a=4.32, cubic=True).repeat(2)
    phosphide = bulk("InP", "zincblende", a=5.87, cubic=True).repeat(2)
    nitride = bulk("GaN", "wurtzite", a=3.19, c=5.2).repeat((3, 3, 2))
    telluride = bulk("CdTe", "zincblende", a=6.48, cubic=True).repeat(2)
    lammps = partial(partial, lammps_teacher)
    return {
        "Cu": (bulk("Cu", a=3.62, cubic=True).repeat(3), EMT, 500, 4),
        "Pd32": (bulk("Pd", a=3.9, cubic=True).repeat(2), EMT, 600, 4),
        "Cu32": (bulk("Cu", a=3.62, cubic=True).repeat(2), EMT, 500, 4),
        "Al32": (bulk("Al", a=4.07, cubic=True).repeat(2), lammps("eam/fs", "Al_mm.eam.fs", "Al"), 400, 3),
        "AgAu": (alloy(), EMT, 400, 4),
        "Fe": (bulk("Fe", a=2.87, cubic=True).repeat(4), lammps("eam/fs", "Fe_mm.eam.fs", "Fe"), 700, 3),
        "Si": (bulk("Si", cubic=True).repeat(2), lammps("sw", "Si.sw", "Si"), 700, 2),
        "SiC": (carbide, lammps("tersoff", "SiC_Erhart-Albe.tersoff", "Si", "C"), 1200, 1),
        "InP": (phosphide, lammps("vashishta", "InP.vashishta", "In", "P"), 500, 3),
        "W": (bulk("W", a=3.18, cubic=True).repeat(4), lammps("eam/alloy", "W_zhou.eam.alloy", "W"), 1300, 4),
        "Mg": (bulk("Mg").repeat((4, 4, 3)), lammps("eam/fs", "Mg_mm.eam.fs", "Mg"), 350, 4),
        "GaN": (nitride, lammps("sw", "GaN.sw", "Ga", "N"), 1000, 1),
        "CdTe": (telluride, lammps("sw", "CdTe.sw", "Cd", "Te"), 400, 4),
        "furan": (from_smiles("c1ccoc1"), xtb_teacher, 500, 0.5),
        "propanol": (from_smiles("CCCO"), xtb_teacher, 400, 0.5),
        "acrolein": (from_smiles("C=CC=O"), xtb_teacher, 400, 0.5),
        "glycine": (from_smiles("NCC(=O)O"), xtb_teacher, 500, 0.5),
    }


def frames_of(
    start: Atoms, teacher, kelvin: float, timestep: float, count: int, heating: float
) -> list[Atoms]:
    atoms, frames = start.copy(), []
    atoms.calc = teacher
    dynamics = Langevin(
        atoms,
        timestep * units.fs,
        temperature_K=kelvin,
        friction=0.1,
        rng=np.random.default_rng(0),
        fixcm=False,
    )
    dynamics.run(300)
    for temperature in np.linspace(kelvin, kelvin * (heating if atoms.pbc.any() else heating**0.5), count):
        dynamics.set_temperature(temperature_K=temperature)
        dynamics.run((1200 if atoms.pbc.any() else 6000) // count)
        frames.append(labelled(atoms, teacher))
    return frames


def runs_of(start: Atoms, kelvin: float) -> Iterator[tuple[str, Atoms, float]]:
    if len(start) == 32:  # The runs have a larger cell than the data.
        start = bulk(start.symbols[0], a=start.cell[0, 0] / 2, cubic=True).repeat(3)
    for heating in HEATINGS:
        yield f"{heating * kelvin:.0f}K", start, heating * kelvin
    if start.pbc.any():
        slab = start.copy()
        slab.center(vacuum=6, axis=2)
        yield from (("vacancy", start[1:], kelvin), ("slab", slab, kelvin))
        for title, factor in {"squeezed": 0.97, "stretched": 1.015, "expanded": 1.03}.items():
            strained = start.copy()
            strained.set_cell(factor * start.cell, scale_atoms=True)
            yield title, strained, kelvin
    if len(start) == 108:
        small = start[(start.get_scaled_positions() < 0.66).all(1)]
        small.cell *= 2 / 3
        yield "crowded_vacancy", small[1:], kelvin


def true_errors(path: Path, teacher) -> tuple[float, float]:
    """Return the force RMSE of a run's second half and that of its worst atom, over the RMS force."""
    frames = symmforce.read(path)
    frames = frames[len(frames) // 2 :: max(1, len(frames) // 30)]
    true = np.array([labelled(atoms, teacher).get_forces() for atoms in frames])
    squares = np.square([atoms.get_forces() for atoms in frames] - true).mean(2) / np.mean(true**2)
    return np.sqrt(squares.mean()), np.sqrt(np.median(squares, 0).max())


def judge(folder: Path, name: str, start: Atoms, make, kelvin: float, timestep: float) -> Iterator[tuple]:
    for kind, (title, atoms, temperature) in product(SETS, list(runs_of(start, kelvin))):
        model, path = folder / f"{name}-{kind}.safetensors", folder / f"{name}-{kind}-{title}.xyz"
        if not model.exists():
            frames = frames_of(start, make(), kelvin, timestep, *SETS[kind])
            symmforce.train(frames, epochs=200, preset="fast").save(model)
        run = partial(symmforce.md, model, atoms, steps=STEPS, timestep=timestep, temperature=temperature)
        if not path.exists():
            try:
                run(path, interval=10, max_uncertainty=1e9, sample_interval=0)
            except symmforce.SimulationError:
                path.with_suffix(".blown").touch()
        try:
            errors = (np.inf, np.inf) if path.with_suffix(".blown").exists() else true_errors(path, make())
        except Exception:  # The teacher itself fails on the run's frames.
            errors = np.inf, np.inf
        try:
            run()
            is_stopped = False
        except symmforce.SimulationError:
            is_stopped = True
        print(
            f"{path.stem}: {errors[0]:.1%}, worst atom {errors[1]:.0%}{', stopped' * is_stopped}", flush=True
        )
        stated = symmforce.load(model).metadata["errors"]["valid"]["forces"]["rmse"] / 1000
        yield *errors, stated / force_scale(symmforce.load(model)), is_stopped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--systems", nargs="+", choices=systems(), default=list(systems()))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    rows = [row for name in options.systems for row in judge(options.folder, name, *systems()[name])]
    errors, worst, stated, is_stopped = np.transpose(rows)
    is_sound = (errors < np.clip(1.25 * stated, SOUND, WRONG)) & (worst < SOUND_ATOM)
    is_wrong = (errors > np.clip(1.25 * stated, WRONG, 2 * WRONG)) | (worst > WRONG_ATOM)
    for title, mask in {"sound": is_sound, "between": ~is_sound & ~is_wrong, "wrong": is_wrong}.items():
        print(f"{title}: {is_stopped[mask].sum():.0f} of {mask.sum()} runs are stopped")


if __name__ == "__main__":
    main()
