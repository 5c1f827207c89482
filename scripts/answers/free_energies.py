"""`build`, `--free-energy` and `--plumed` with their defaults, beside independent values.

    python -m scripts.answers.free_energies FOLDER [--only malonaldehyde]

It needs tblite, LAMMPS's wheel, SevenNet, and PLUMED with its module opes.
FOLDER keeps the models and the references. The times are the processor's.
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator, all_changes
from ase.calculators.mixing import SumCalculator
from ase.md.langevin import Langevin
from ase.optimize import BFGS
from scipy.integrate import cumulative_trapezoid

import symmforce
from scripts.teachers import lammps_teacher, sevennet_teacher, xtb_teacher
from symmforce.backends.integrator import AddedForce
from symmforce.backends.restraint import Restraint
from symmforce.compute import Compute
from symmforce.data.sites import SiteFinder
from symmforce.dynamics.plumed import Plumed, PlumedInput
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.options.dynamics import DynamicsOptions
from symmforce.options.free_energy import FreeEnergyOptions
from symmforce.workflows.free_energy.reaction import Reaction

THERMAL_ENERGY = units.kB * 300


def kept(path: Path, work: Callable[[], object]) -> object:
    if not path.exists():
        path.write_text(json.dumps(work()), "utf-8")
    return json.loads(path.read_text("utf-8"))


def learned(name: str, starts: object, teacher: Calculator, folder: Path, **options: object) -> dict:
    began = time.process_time()
    model = symmforce.learn(starts, teacher, folder / f"{name}.safetensors", resume=True, **options)
    record = model.metadata["learning"]
    print(
        f"{name}: {record['stopped']} with {record['labels']} labels, in {time.process_time() - began:.0f} s"
    )
    for row in record.get("table", [[]])[1:]:
        print("   ", *row, sep=" | ")
    print("   ", *record.get("answer", {}).get("notes", []), flush=True)
    return record.get("answer", {})


def compare(profile: dict, places: np.ndarray, expected: np.ndarray, source: str) -> None:
    gaps = np.interp(places, profile["coordinate"], profile["free_energy"]) - expected
    gaps = 1000 * (gaps - gaps.mean())
    print(f"    Off {source} by {gaps.std():.1f} meV, and {abs(gaps).max():.1f} at most", flush=True)


class Spring(Calculator):
    """It holds a function of ASE's geometry, whose gradient in the named atoms is found by differences."""

    implemented_properties = ("energy", "forces")

    def __init__(self, measure: Callable[[Atoms], float], atoms: list[int], center: float, stiffness: float):
        super().__init__()
        self._measure, self._indices, self._center, self._stiffness = measure, atoms, center, stiffness

    def calculate(self, atoms: Atoms, properties: object = None, changes: object = all_changes) -> None:
        super().calculate(atoms)
        moved, value, forces = self.atoms.copy(), self._measure(atoms), np.zeros((len(atoms), 3))
        for index in self._indices:
            for axis in range(3):
                moved.positions[index, axis] += 1e-6
                forces[index, axis] = (
                    self._stiffness * (self._center - value) * (self._measure(moved) - value) / 1e-6
                )
                moved.positions[index, axis] -= 1e-6
        self.results = {"energy": self._stiffness * (value - self._center) ** 2 / 2, "forces": forces}


def on_xtb(start: Atoms, measure: Callable, indices: list[int], centers: np.ndarray, steps: int) -> list:
    """Return the windows' means and the profile there, by ASE's dynamics and the springs' mean forces."""
    atoms, means = start.copy(), []
    atoms.set_masses(np.maximum(atoms.get_masses(), 6))  # The profile does not depend on the masses.
    stiffness = 12 * THERMAL_ENERGY / (centers[1] - centers[0]) ** 2
    for center in centers:
        atoms.calc = SumCalculator([xtb_teacher(), Spring(measure, indices, center, stiffness)])
        settings = {"temperature_K": 300, "friction": 0.02 / units.fs, "fixcm": False}
        dynamics = Langevin(atoms, 1.5 * units.fs, rng=np.random.default_rng(len(means)), **settings)
        means.append(np.mean([measure(atoms) for _ in dynamics.irun(steps)][steps // 10 :]))
    return [means, cumulative_trapezoid(stiffness * (centers - means), means, initial=0).tolist()]


def malonaldehyde(folder: Path, steps: int) -> None:
    first = symmforce.build("O=C/C=C\\O")
    first.set_dihedral(3, 2, 1, 0, 0, indices=[0, 5])
    first.set_dihedral(2, 3, 4, 8, 0, indices=[8])
    first.calc = xtb_teacher()
    BFGS(first, logfile=None).run(0.02)
    last = first[[4, 3, 2, 1, 0, 7, 6, 5, 8]]
    profile = learned(
        "malonaldehyde", [first.copy(), last], xtb_teacher(), folder, task="neb", free_energy=True
    )["profile"]

    def measure(atoms: Atoms) -> float:
        return atoms.get_distance(4, 8) - atoms.get_distance(0, 8)

    work = partial(on_xtb, first, measure, [0, 4, 8], np.linspace(-1, 0, 11), steps)
    places, energies = np.array(kept(folder / "malonaldehyde.json", work))
    compare(profile, np.append(places, -places), np.tile(energies, 2), "xTB's own windows")


def torsion(folder: Path, steps: int) -> None:
    ends = [symmforce.build("ClCCF") for _ in range(2)]
    for atoms, angle in zip(ends, (180, 65), strict=True):
        atoms.set_dihedral(0, 1, 2, 3, angle, indices=[3, 6, 7])
    profile = learned("torsion", ends, xtb_teacher(), folder, task="neb", free_energy=True)["profile"]
    measure = partial(Atoms.get_dihedral, a0=0, a1=1, a2=2, a3=3)
    work = partial(on_xtb, ends[0], measure, [0, 1, 2, 3], np.linspace(190, 50, 11), steps)
    compare(profile, *np.array(kept(folder / "torsion.json", work)), "xTB's own windows")


def vacancy(folder: Path, steps: int) -> None:
    """Copper's potential melts at 1,325 K. All twelve neighbours of the vacancy may hop."""
    perfect, temperature = bulk("Cu", a=3.68, cubic=True).repeat(3), 1060
    first, last = perfect[1:], perfect[1:]
    last.positions[0] = perfect.positions[0]
    teacher = lammps_teacher("eam/alloy", "Cu_mishin1.eam.alloy", "Cu")
    options = {"task": "neb", "free_energy": True, "temperature": temperature}
    rate = learned("vacancy", [first, last], teacher, folder, **options)["rate"]

    def count() -> list[float]:
        settings = DynamicsOptions(200 * steps, temperature=temperature)
        run = Simulation(
            symmforce.load(folder / "vacancy.safetensors"), first.copy(), settings, Compute.choose()
        )
        finder, owners, hops = SiteFinder(perfect, 0.8, False), np.arange(1, len(perfect)), []

        def look(motion: object, _: object) -> None:
            drift = np.mean(motion.atoms.positions - perfect.positions[owners] - images, 0)
            sites, _ = finder(motion.atoms.positions - drift, motion.atoms.numbers)
            for atom in np.flatnonzero((sites >= 0) & (sites != owners)):
                way = motion.atoms.positions[atom] - drift - perfect.positions[sites[atom]]
                images[atom] = np.round(way / perfect.cell[0, 0]) * perfect.cell[0, 0]
                owners[atom] = sites[atom]
                hops.append(atom)

        images = np.zeros((len(first), 3))
        run.run([run.about_every(60, look)])
        return [len(hops), run.time_at(run.motion.step) * 1e-15]

    hops, seconds = kept(folder / "vacancy.json", count)
    print(
        f"    {rate['value']:.3g} /s, where {hops} hops of plain dynamics give {hops / 12 / seconds:.3g}",
        flush=True,
    )


def ion_pair(folder: Path, steps: int) -> None:
    """The teacher has learned PBE's water, which flows at 400 K as real water does at 300 K."""
    start, temperature = symmforce.build("[Na+]:1,[Cl-]:1,O:32", density=1.07), 400
    options = {"task": "neb", "along": "distance(0,1)", "between": (2.4, 4.9), "precision": 0.02}
    options |= {"temperature": temperature, "tolerance": 0.08}
    profile = learned("ion-pair", start, sevennet_teacher(), folder, **options)["profile"]
    with chdir(folder):
        Path("opes.dat").write_text(
            "UNITS LENGTH=A ENERGY=eV\n"
            "d: DISTANCE ATOMS=1,2\n"
            "wall: UPPER_WALLS ARG=d AT=4.95 KAPPA=10\n"
            "opes: OPES_METAD ARG=d PACE=500 BARRIER=0.2 SIGMA=0.1\n"
            "PRINT ARG=d,opes.bias STRIDE=20 FILE=COLVAR\n"
        )
        settled = ase.io.read("ion-pair.labels.xyz")
        settings = {"temperature": temperature, "steps": 600 * steps, "interval": 5000, "sample_interval": 0}
        symmforce.md("ion-pair.safetensors", settled, "opes.xyz", plumed="opes.dat", resume=True, **settings)
        samples = np.loadtxt("COLVAR")[steps:, 1:]
    edges, thermal_energy = np.linspace(2.5, 4.8, 16), units.kB * temperature
    parts = {"OPES": samples} | dict(
        zip(("its first half", "its second"), np.array_split(samples, 2), strict=True)
    )
    for name, part in parts.items():
        distances, biases = part.T
        sums, _ = np.histogram(distances, edges, weights=np.exp(biases / thermal_energy))
        compare(profile, (edges[1:] + edges[:-1]) / 2, -thermal_energy * np.log(sums), name)


def sites(folder: Path, _: int) -> None:
    bulk("Pt", a=3.97, cubic=True).write(folder / "Pt.cif")
    options = {"surface": "111", "adsorbate": "[C-]#[O+]", "overwrite": True}
    frames = symmforce.build(folder / "Pt.cif", folder / "sites.xyz", **options)
    teacher = sevennet_teacher()
    found = learned("sites", folder / "sites.xyz", teacher, folder, task="relax")["sites"]

    def relaxed(atoms: Atoms) -> float:
        atoms.calc = teacher
        BFGS(atoms, logfile=None).run(0.01, 200)
        return float(atoms.get_potential_energy())

    gas = symmforce.build("[C-]#[O+]")
    gas.center(vacuum=6)
    alone = relaxed(frames[0][:-2]) + relaxed(gas)
    for atoms in frames:
        name = atoms.info["site"]
        print(f"    {name}: {found[name]['value']:.3f} for {relaxed(atoms) - alone:.3f} eV", flush=True)


def speed(folder: Path, steps: int) -> None:
    """The plain step and the biased ones take turns, on one thread and with no twin."""
    start, model = (
        ase.io.read(folder / "ion-pair.labels.xyz").repeat([2, 1, 1]),
        symmforce.load(folder / "ion-pair.safetensors"),
    )
    start = Atoms(start.numbers, start.positions, cell=start.cell, pbc=True)
    coordinate = Reaction.of([start], FreeEnergyOptions(along="distance(0,1)", between="3,4")).coordinate
    center = coordinate(start.positions)[0]
    (folder / "spring.dat").write_text(f"d: DISTANCE ATOMS=1,2\nRESTRAINT ARG=d AT={center / 10} KAPPA=1e4")
    spring = PlumedInput(str(folder / "spring.dat"))
    biases = {
        "plain": lambda run: None,
        "windows": lambda run: run.add_forces(
            AddedForce.of(Restraint(coordinate, center, 1, 10, np.zeros(steps)))
        ),
        "PLUMED": lambda run: Plumed(spring, run, None, False).act_on(run),
    }
    seconds = {name: [] for name in biases}
    for name in 3 * list(biases):
        options = DynamicsOptions(steps, temperature=300, inner_steps=1)
        run = Simulation(model, start.copy(), options, Compute.choose(threads=1))
        biases[name](run)
        began = time.process_time()
        run.run([Observer.every(100, lambda *_: None)])
        seconds[name].append(time.process_time() - began)
    ratios = (f"{name} {min(each) / min(seconds['plain']):.2f}" for name, each in seconds.items())
    print(f"A step of {len(start)} atoms over a plain one:", *ratios)


CASES = {each.__name__: each for each in (malonaldehyde, torsion, vacancy, ion_pair, sites, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=2000, help="of a window on xTB; other references scale")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    for name in options.only:
        CASES[name](options.folder, options.steps)


if __name__ == "__main__":
    main()
