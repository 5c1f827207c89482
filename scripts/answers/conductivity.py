"""`conductivity` with its defaults, beside independent values.

    python -m scripts.answers.conductivity DATA FOLDER --examples PHONO3PY/example [--only water]

The examples are those of phono3py's repository. The learned crystals need LAMMPS's wheel. FOLDER keeps the
models and the pages. The times are the processor's.
"""

import argparse
import tarfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from phono3py import Phono3py

import symmforce
from scripts.panel.crystals import relaxed
from scripts.teachers import Counted, lammps_teacher
from symmforce.workflows.conductivity.by_phonons import COARSE
from symmforce.workflows.properties.phonons import for_phonopy, from_phonopy

TEACHERS: dict[str, tuple[Atoms, Callable[[], Calculator]]] = {
    "Si-SW": (bulk("Si"), partial(lammps_teacher, "sw", "Si.sw", "Si")),
    "CdTe": (bulk("CdTe", "zincblende", a=6.48), partial(lammps_teacher, "sw", "CdTe.sw", "Cd", "Te")),
    "GaN": (
        bulk("GaN", "wurtzite", a=3.18, c=5.17),
        partial(lammps_teacher, "tersoff", "GaN.tersoff", "Ga", "N"),
    ),
    "W": (bulk("W"), partial(lammps_teacher, "eam/alloy", "W_zhou.eam.alloy", "W")),
    "Ni3Al": (Atoms("AlNi3", bulk("Ni", a=3.6, cubic=True).positions, cell=[3.6] * 3, pbc=True), EMT),
}


def model_of(name: str, frames: Path, folder: Path, **options: object) -> Path:
    if not (path := folder / f"{name}.safetensors").exists():
        symmforce.train(frames, **options).save(path)
    return path


def timed(name: str, model: Path, atoms: Atoms, **options: object) -> object:
    began, page = time.process_time(), model.with_name(f"{name}.html")
    found = symmforce.conductivity(model, atoms, page, resume=True, **options)
    print(f"{name}, in {time.process_time() - began:.0f} s:", *found.notes)
    for row in found.table()[1:]:
        print("   ", *row, sep=" | ", flush=True)
    return found.thermal_conductivity


def by_phono3py(primitive: Atoms, counts: list[int], calculator: Calculator) -> float:
    """Return the full solution with isotopes on our coarse mesh, by phono3py's usual route."""
    found = Phono3py(for_phonopy(primitive), counts, primitive_matrix="P", symprec=1e-4)
    found.generate_displacements()
    found.forces = [calculator.get_forces(from_phonopy(cell)) for cell in found.supercells_with_displacements]
    found.produce_fc3()
    found.symmetrize_fc3()
    found.symmetrize_fc2()
    found.mesh_numbers = COARSE
    found.init_phph_interaction(exclude_gamma_acoustic=True, average_degenerate_weights=True)
    found.run_thermal_conductivity(is_LBTE=True, temperatures=[300], is_isotope=True, transport_type="NJC23")
    return float(found.thermal_conductivity.kappa[0, 0, :3].mean())


def salt(options: argparse.Namespace) -> None:
    with tarfile.open(options.examples / "NaCl-rd/vasprun_xmls.tar.xz") as archive:
        archive.extractall(options.folder, filter="data")
    model = model_of("NaCl", options.folder / "vasprun_xmls", options.folder, time=50)
    crystal = bulk("NaCl", "rocksalt", a=5.6033)
    timed("NaCl", model, crystal, keep_cell=True)
    timed("NaCl without isotopes", model, crystal, keep_cell=True, isotopes=False)
    print("    The example has 8.3, with relaxation times and no isotopes.")


def silicon_model(options: argparse.Namespace) -> Path:
    return model_of("Si", options.data / "mlearn/Si_train.xyz", options.folder, time=100)


def silicon(options: argparse.Namespace) -> None:
    timed("Si", silicon_model(options), bulk("Si"))
    timed("Si without isotopes", silicon_model(options), bulk("Si"), isotopes=False)
    print("    The example has 130.1, with relaxation times and no isotopes, on a mesh of 19³.")


def learned(name: str, options: argparse.Namespace) -> None:
    """The model and the teacher are compared by the same route, so that the mesh's error cancels."""
    start, make = TEACHERS[name]
    teacher, path = Counted(make()), options.folder / f"{name}.safetensors"
    model = symmforce.learn(start, teacher, path, task="conductivity", precision=0.2, overwrite=True)
    record, direct = model.metadata["learning"], Counted(make())
    counts = np.ceil(10.5 / start.cell.lengths()).astype(int).tolist()
    calculators = symmforce.SymmForceCalculator(model, dtype="float64"), direct
    ours, theirs = (by_phono3py(relaxed(start, each, 1e-5, 0), counts, each) for each in calculators)
    print(
        f"{name}: {ours:.4g} for {theirs:.4g} on the coarse mesh; {record['stopped']} with "
        f"{record['labels']} labels, at {teacher.cost / direct.cost:.1%} of the cost |",
        *record["table"][1],
        flush=True,
    )


def green_kubo(model: Path, atoms: Atoms, density: float, steps: int, interval: int) -> None:
    """Plain steps at the same density, with no force and no twin."""
    atoms, path = atoms.copy(), model.with_suffix(".heat.xyz")
    volume = atoms.get_masses().sum() * 1.66054 / density
    atoms.set_cell(atoms.cell * (volume / atoms.cell.volume) ** (1 / 3), scale_atoms=True)
    settings = {"heat_interval": interval, "interval": 5000, "sample_interval": 0, "inner_steps": 1}
    symmforce.md(model, atoms, path, temperature=300, steps=steps, resume=True, **settings)
    found = symmforce.analyze(path)["thermal_conductivity"]
    print(f"    Green–Kubo: {found['value']:.3g} ± {found['error']:.2g}", found["note"] or "", flush=True)


def water(options: argparse.Namespace) -> None:
    model = model_of("water", options.data / "water/train", options.folder, epochs=12)
    atoms = symmforce.read(options.data / "water/train")[0]
    green_kubo(model, atoms, timed("water", model, atoms).density, options.steps, 4)


def glass(options: argparse.Namespace) -> None:
    model = silicon_model(options)
    if not (path := options.folder / "a-Si.xyz").exists():
        crystal = bulk("Si", a=5.47, cubic=True).repeat(3)
        molten = symmforce.md(model, crystal, steps=2000, temperature=3000, on_uncertain="warn")
        settings = {"temperature": 1700, "final_temperature": 700, "pressure": 0, "on_uncertain": "warn"}
        symmforce.md(model, molten, steps=60_000, **settings).write(path)
    (atoms,) = symmforce.read(path)
    green_kubo(model, atoms, timed("a-Si", model, atoms).density, options.steps // 2, 4)


def soft(options: argparse.Namespace) -> None:
    """Phonons in the cold cell and in the hot one tell the expansion from the rest of the anharmonicity."""
    start, temperature = bulk("Au"), 600
    if not (model := options.folder / "hot-Au.safetensors").exists():
        settings = {"temperature": temperature, "pressure": 0, "steps": 3000, "preset": "fast"}
        symmforce.learn(start.repeat(4), EMT(), model, **settings)
    driven = timed("Au by dynamics", model, start, temperature=temperature, method="dynamics", precision=0.1)
    settings = {"temperature": temperature, "method": "phonons", "precision": 0.1}
    cold = timed("Au by phonons", model, start, **settings)
    hot = bulk("Au", a=(4 * start.get_masses().sum() * 1.66054 / driven.density) ** (1 / 3))
    timed("Au by phonons in the hot cell", model, hot, keep_cell=True, **settings)
    print(f"    The density falls from {cold.density:.4g} to {driven.density:.4g} g/cm³.")


CASES = {
    "NaCl": salt,
    "Si": silicon,
    **{name: partial(learned, name) for name in TEACHERS},
    "water": water,
    "a-Si": glass,
    "soft": soft,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--examples", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=300_000, help="of water's Green–Kubo run")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    for name in options.only:
        CASES[name](options)


if __name__ == "__main__":
    main()
