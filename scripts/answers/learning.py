"""What `learn` needs and reaches with its defaults. Errors are on frames of the teacher's own dynamics.

    python -m scripts.answers.learning alloy --seeds 3
    python -m scripts.answers.learning aspirin --data DATA      # needs tblite, and DATA/aspirin/test.xyz
    python -m scripts.answers.learning salt                     # needs chgnet
    python -m scripts.answers.learning dft                      # needs pyscf
    python -m scripts.answers.learning borrowing                # needs pyscf and tblite

`--cache` keeps the teacher's dynamics. OMP_NUM_THREADS sets the cores, and times are those of the CPU.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import process_time

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import covalent_radii
from ase.md.langevin import Langevin
from ase.md.nptberendsen import NPTBerendsen

import symmforce


def teachers_run(
    path: Path, start: Atoms, teacher: Calculator, steps: int, timestep: float, kelvins: tuple, npt: bool
) -> list[Atoms]:
    """200 frames, on a ramp between the two temperatures."""
    if not path.exists():
        atoms = start.copy()
        frames = []
        rng = np.random.default_rng(99)
        atoms.set_velocities(
            rng.normal(size=(len(atoms), 3)) * np.sqrt(units.kB * kelvins[0] / atoms.get_masses())[:, None]
        )
        atoms.calc = teacher
        if npt:
            rates = {
                "taut": 100 * units.fs,
                "taup": 500 * units.fs,
                "compressibility_au": 1 / (30 * units.GPa),
            }
            dynamics = NPTBerendsen(
                atoms, timestep * units.fs, temperature_K=kelvins[0], pressure_au=0, **rates
            )
        else:
            dynamics = Langevin(
                atoms,
                timestep * units.fs,
                temperature_K=kelvins[0],
                friction=0.01 / units.fs,
                rng=rng,
                fixcm=False,
            )
        for kelvin in np.linspace(*kelvins, 200):
            dynamics.set_temperature(temperature_K=kelvin)
            dynamics.run(steps // 200)
            frames.append(atoms.copy())
            results = {name: teacher.results[name] for name in ("energy", "forces", *["stress"] * npt)}
            frames[-1].calc = SinglePointCalculator(frames[-1], **results)
        ase.io.write(path, frames)
    return ase.io.read(path, ":")


def errors(model: symmforce.Potential, frames: list[Atoms]) -> str:
    given = np.array([atoms.get_forces() for atoms in frames])
    wrong = np.array([results["forces"] for results in model.predict(frames)]) - given
    worst = np.linalg.norm(wrong, axis=2).max()
    return f"RMSE {np.sqrt(np.mean(wrong**2) / np.mean(given**2)):.2%}, worst atom {worst:.3f} eV/Å"


def learned(seed: int, start: object, teacher: object, read: Callable = len, **options: object) -> tuple:
    """The model, and what `read` makes of the task's result."""
    with tempfile.TemporaryDirectory() as folder:
        began = process_time()
        model = symmforce.learn(start, teacher, Path(folder, "model.safetensors"), seed=seed, **options)
        record = model.metadata["learning"]
        print(f"seed {seed}: {record['stopped']}, {record['labels']} labels, {process_time() - began:.0f} s")
        print(
            "  errors on new labels:",
            *(f"{test['reason'][0]}{1000 * test['error']:.0f}" for test in record["tests"]),
        )
        return model, read(ase.io.read(record["files"][0], ":"))


def compare(model: symmforce.Potential, frames: list[Atoms], options: argparse.Namespace) -> None:
    """Every other frame is a test, and the even labels come from those between."""
    print("  learn:", errors(model, frames[1::2]), flush=True)
    if options.even and (count := model.metadata["learning"]["labels"]) <= len(frames) // 2:
        even = [frames[::2][k] for k in np.linspace(0, len(frames) // 2 - 1, count).round().astype(int)]
        fitted = symmforce.train(even, epochs=options.even, valid_fraction=0)
        print("  even labels:", errors(fitted, frames[1::2]), flush=True)


def alloy(options: argparse.Namespace) -> None:
    start = bulk("Cu", a=3.85, cubic=True).repeat(3)
    start.numbers[np.random.default_rng(0).permutation(108)[:54]] = 79
    frames = teachers_run(options.cache / "alloy.xyz", start, EMT(), 4000, 5, (300, 1800), npt=True)
    for seed in range(options.seeds):
        ramp = {"temperature": 300, "final_temperature": 1800, "pressure": 0, "timestep": 2, "steps": 50_000}
        model, moved = learned(
            seed, start, EMT, lambda run: np.std(run[-1].positions - run[-50].positions), **ramp
        )
        print(f"  in the last 10 ps, atoms moved by {moved:.1f} Å along each axis")
        compare(model, frames, options)


def aspirin(options: argparse.Namespace) -> None:
    from tblite.ase import TBLite

    found = symmforce.read(options.data / "aspirin/test.xyz")[0]
    start = Atoms(found.numbers, found.positions)
    teacher = TBLite(method="GFN2-xTB", verbosity=0)
    frames = teachers_run(options.cache / "aspirin.xyz", start, teacher, 4000, 1, (500, 500), npt=False)
    radii = covalent_radii[start.numbers] + covalent_radii[start.numbers][:, None]
    bonds = (start.get_all_distances() < 1.25 * radii) & ~np.eye(len(start), dtype=bool)

    def longest_bond(run: list[Atoms]) -> float:
        return max((atoms.get_all_distances() / radii)[bonds].max() for atoms in run)

    for seed in range(options.seeds):
        model, longest = learned(
            seed, start, teacher, longest_bond, temperature=500, timestep=0.5, steps=200_000
        )
        print(f"  the longest bond is {longest:.2f} times its covalent radii")
        compare(model, frames, options)


def salt(options: argparse.Namespace) -> None:
    """Molten NaCl. Both densities are of the second half of a run from the same liquid."""
    from chgnet.model import CHGNetCalculator

    teacher = CHGNetCalculator(use_device="cpu")
    crystal = bulk("NaCl", "rocksalt", a=6.4, cubic=True).repeat(2)
    state = {"temperature": 1300, "pressure": 0, "timestep": 4}
    for seed in range(options.seeds):
        model, liquid = learned(seed, crystal, teacher, lambda run: run[-1], steps=10_000, **state)
        frames = teachers_run(
            options.cache / "salt.xyz", liquid, teacher, options.teacher_steps, 5, (1300, 1300), npt=True
        )
        compare(model, frames, options)
        volumes = []
        symmforce.md(
            model,
            liquid,
            steps=40_000,
            progress=lambda now, volumes=volumes: volumes.append(now.latest.volume_A3),
            **state,
        )
        theirs = np.mean([atoms.get_volume() for atoms in frames[50:]])
        seconds = []
        for calculator, calls in ((teacher, 3), (symmforce.SymmForceCalculator(model), 200)):
            calculator.get_forces(frames[-1])
            began = process_time()
            for atoms in frames[:calls]:
                calculator.get_forces(atoms)
            seconds.append((process_time() - began) / calls)
        print(f"  density {theirs / np.mean(volumes) - 1:+.1%}; {seconds[0] / seconds[1]:.0f}× as fast")


class Pyscf(Calculator):
    """PBE/6-31G, for closed shells."""

    implemented_properties = ("energy", "forces")

    def calculate(self, atoms: Atoms, *arguments: object) -> None:
        from pyscf import dft, gto

        super().calculate(atoms, *arguments)
        field = dft.RKS(
            gto.M(atom=list(zip(atoms.symbols, atoms.positions, strict=True)), basis="6-31g", verbose=0),
            xc="pbe",
        )
        energy, self.converged = field.kernel(), field.converged
        self.results = {
            "energy": energy * units.Ha,
            "forces": -field.nuc_grad_method().kernel() * units.Ha / units.Bohr,
        }


def dft(options: argparse.Namespace) -> None:
    for seed in range(options.seeds):
        learned(seed, molecule("H2O"), Pyscf, temperature=500, timestep=0.5, steps=20_000)


def borrowing(options: argparse.Namespace) -> None:
    """Ethanol, at one tolerance with and without a baseline."""
    task = {"temperature": 500, "timestep": 0.5, "steps": 20_000, "tolerance": 0.06}
    for seed in range(options.seeds):
        for baseline in ("xtb", None):
            print(f"  baseline {baseline}", flush=True)
            learned(seed, molecule("CH3CH2OH"), Pyscf, baseline=baseline, **task)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases = {case.__name__: case for case in (alloy, aspirin, salt, dft, borrowing)}
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--even", type=int, default=300, help="epochs of the fit to even labels; 0 skips it")
    parser.add_argument("--teacher-steps", type=int, default=1000, help="of the salt's reference")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path())
    options = parser.parse_args()
    for name in options.cases:
        print(name, flush=True)
        cases[name](options)


if __name__ == "__main__":
    main()
