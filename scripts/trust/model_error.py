"""How often a teacher's own figure lies within two `model_error`s of a model's, inside its data and outside.

    python -m scripts.trust.model_error DATA [--only metals compounds molecules kinds liquids]

The teachers' figures come from ASE alone, except for liquids, whose teacher is a model of a whole DFT set.
"""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc111, surface
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.filters import FrechetCellFilter
from ase.md.langevin import Langevin
from ase.optimize import BFGS
from ase.vibrations import Vibrations

import symmforce
from scripts.accuracy.public_sets import SETS
from scripts.answers.barrier import adatom, by_ase, vacancy
from scripts.teachers import labelled
from scripts.trust.guard import frames_of, systems
from symmforce.compute import Compute
from symmforce.inference.committee import Committee
from symmforce.inference.evaluator import Evaluator

fit = partial(symmforce.train, epochs=100, threads=1)


class Case(NamedTuple):
    name: str
    is_shown: bool  # whether the frames show structures of the kind that it rests on
    value: float | None
    error: float | None
    right: float


def relaxed(atoms: Atoms, teacher: Calculator, with_cell: bool = False) -> Atoms:
    atoms.calc = teacher
    BFGS(FrechetCellFilter(atoms) if with_cell else atoms, logfile=None).run(5e-4, 300)
    return atoms


def crystal_by_ase(cubic: Atoms, teacher: Calculator, planes: list[str]) -> dict[str, float]:
    crystal = relaxed(cubic.copy(), teacher, with_cell=True)
    energy = crystal.get_potential_energy() / len(crystal)

    def stress(strain: float) -> np.ndarray:
        atoms = crystal.copy()
        atoms.set_cell(crystal.cell @ [[1 + strain, 0, 0], [0, 1, strain / 2], [0, strain / 2, 1]], True)
        return relaxed(atoms, teacher).get_stress() / units.GPa

    def excess(atoms: Atoms) -> float:
        atoms.rattle(0.01, seed=0)
        return relaxed(atoms, teacher).get_potential_energy() - len(atoms) * energy

    slopes = (stress(0.005) - stress(-0.005)) / 0.01
    found = {"a": crystal.cell[0, 0], "C11": slopes[0], "C12": slopes[1:3].mean(), "C44": slopes[3]}
    large = crystal.repeat(3)
    sites = np.unique(large.numbers, return_index=True)[1]
    found["vacancy"] = np.mean([excess(large[np.arange(len(large)) != site]) for site in sites])
    for plane in planes:
        slab = surface(crystal, tuple(map(int, plane)), 8, vacuum=8, periodic=True)
        found[plane] = excess(slab) / (2 * slab.cell.area(2)) * units.m**2 / units.J
    return found


def crystal_cases(model: symmforce.Potential, cubic: Atoms, right: dict, shown: set[str]) -> Iterator[Case]:
    crystal = symmforce.properties(model, cubic, threads=1)
    values, errors = (
        {
            "a": each["conventional_cell"]["a"],
            "C11": each["elastic"][0][0],
            "C12": each["elastic"][0][1],
            "C44": each["elastic"][3][3],
            "vacancy": each["vacancy_energy"],
            **{plane: face["energy"] for plane, face in each["surfaces"].items()},
        }
        for each in (crystal, crystal["model_error"])
    )
    for name in right:
        yield Case(name, name in shown | {"a", "C11", "C12", "C44"}, values[name], errors[name], right[name])


def thermal_frames(metal: str, a: float, count: int) -> list[Atoms]:
    """Return frames of EMT's dynamics: strained crystals, a vacancy and two surfaces, in turn."""
    rng, frames = np.random.default_rng(0), []
    starts = [bulk(metal, a=scale * a, cubic=True).repeat(2) for scale in (0.985, 1.02)]
    starts += [vacancy(metal, a)[0], adatom(metal, a)[0], fcc111(metal, (2, 2, 5), a, vacuum=6)]
    for atoms in starts:
        atoms.calc, atoms.constraints = EMT(), []
    for index in range(count):
        atoms = starts[index % len(starts)]
        Langevin(
            atoms, 8 * units.fs, temperature_K=rng.uniform(300, 1000), friction=0.2, rng=rng, fixcm=False
        ).run(20)
        frames.append(atoms.copy())
        labels = ["energy", "forces", *["stress"] * int(atoms.pbc.all())]
        frames[-1].calc = SinglePointCalculator(
            frames[-1], **{name: atoms.calc.get_property(name, atoms) for name in labels}
        )
    return frames


def metals(_: Path) -> Iterator[tuple[str, Case]]:
    for metal, count in ("Ni", 20), ("Au", 20), ("Pt", 60), ("Al", 200):
        right = crystal_by_ase(cubic := bulk(metal, cubic=True), EMT(), ["100", "111"])
        model = fit(thermal_frames(metal, right["a"], count))
        yield from ((metal, case) for case in crystal_cases(model, cubic, right, {"vacancy", "111"}))
        for name, build in {"adatom": adatom, "hop": vacancy}.items():
            found = symmforce.barrier(model, *build(metal, right["a"]), threads=1)
            for key, own in zip(("barrier", "prefactor"), by_ase(build(metal, right["a"])), strict=True):
                yield metal, Case(f"{name} {key}", False, found[key]["value"], found[key]["model_error"], own)


def compounds(_: Path) -> Iterator[tuple[str, Case]]:
    """The frames are of the hot crystal alone, at several volumes."""
    for name in ("Si", "SiC", "InP", "CdTe", "W", "Fe"):
        start, make, kelvin, timestep = systems()[name]
        teacher, copies = make(), 4 if name in ("W", "Fe") else 2
        cubic = Atoms(start[: len(start) // copies**3], cell=start.cell / copies)
        right = crystal_by_ase(cubic, teacher, ["110"])
        frames = frames_of(cubic.repeat(min(copies, 3)), teacher, kelvin, timestep, 24, 1.0)
        for atoms, scale in zip(frames, np.tile([0.985, 1, 1.015], 8), strict=True):
            atoms.set_cell(atoms.cell * scale * right["a"] / cubic.cell[0, 0], scale_atoms=True)
        model = fit([labelled(atoms, teacher) for atoms in frames])
        yield from ((name, case) for case in crystal_cases(model, cubic, right, set()))


def molecules(_: Path) -> Iterator[tuple[str, Case]]:
    for name in ("furan", "propanol", "acrolein", "glycine"):
        start, make, kelvin, timestep = systems()[name]
        teacher = make()
        found = symmforce.properties(
            fit(frames_of(start, teacher, kelvin, timestep, 60, 1.0)), start, threads=1
        )
        told = [index for index, each in enumerate(found.conformers) if each.converged][:4]
        minima = [relaxed(Atoms(start.numbers, found.conformers[k].positions), make()) for k in told]
        lowest = next(minima[n] for n, k in enumerate(told) if found.conformers[k].energy == 0)
        for k, atoms in zip(told, minima, strict=True):
            right = atoms.get_potential_energy() - lowest.get_potential_energy()
            if atoms is not lowest:
                each, error = found.conformers[k], found.model_error.conformer_energies[k]
                yield name, Case(f"conformer {k}", not each.outside_data, each.energy, error, right)
        with tempfile.TemporaryDirectory() as folder:
            (vibrations := Vibrations(lowest, name=folder, delta=0.005)).run()
            frequencies = vibrations.get_frequencies()[6:].real
        for k in range(0, len(frequencies), 4):
            yield (
                name,
                Case(
                    f"mode {k}", True, found.frequencies[k], found.model_error.frequencies[k], frequencies[k]
                ),
            )


def kinds(data: Path) -> Iterator[tuple[str, Case]]:
    """Each model lacks whole kinds of mlearn's frames. A figure is a frame's energy over the crystal's."""
    for element in ("Si", "Mo", "Li"):
        frames = symmforce.read(data / SETS[element][0])
        crystal = min(frames, key=lambda atoms: atoms.get_potential_energy() / len(atoms))
        groups = {atoms.info["config_type"]: [] for atoms in frames}
        for atoms in frames:
            groups[atoms.info["config_type"]] += [] if atoms is crystal else [atoms]
        for shown in ("AIMD-NVT",), ("AIMD-NVT", "Elastic", "Vacancy"):
            model = fit([atoms for kind in shown for atoms in groups[kind][::6]])
            evaluator = Evaluator(model, Compute.choose(dtype="float64", threads=1))
            for kind, own in groups.items():
                for atoms in own[1 :: 6 * (len(own) // 24) or 3][:4]:
                    terms = (1 / len(atoms), atoms), (-1 / len(crystal), crystal)
                    value = sum(weight * evaluator.of(each).energy for weight, each in terms)
                    right = sum(weight * each.get_potential_energy() for weight, each in terms)
                    yield (
                        element,
                        Case(kind, kind in shown, value, Committee(evaluator).error_of_energy(terms), right),
                    )


def liquids(data: Path) -> Iterator[tuple[str, Case]]:
    """The last is a solid in which Li flows. An error here includes that of both runs' sampling."""
    runs = {
        "Si": (2200, 2.0),
        "Li": (700, 3.0),
        "Mo": (4500, 2.0),
        "water": (350, 0.7),
        "Li6PS5Cl": (900, 2.0),
    }
    for name, (kelvin, timestep) in runs.items():
        frames = symmforce.read(data / SETS[name][0])
        teacher = symmforce.train(
            frames[:: {"water": 4, "Li6PS5Cl": 3}.get(name, 1)], epochs=40, threads=1, valid_blocks=False
        )
        start = max(
            (atoms for atoms in frames if len(atoms) > 50), key=lambda atoms: atoms.get_forces().std()
        ).copy()
        options = {"temperature": kelvin, "timestep": timestep, "pressure": 0, "threads": 1}
        options["steps"] = min(40_000, 8_000_000 // len(start))
        with tempfile.TemporaryDirectory() as folder:

            def figures(
                model: symmforce.Potential, path: Path, start: Atoms = start, options: dict = options
            ) -> dict:
                symmforce.md(model, start, path, on_uncertain="warn", overwrite=True, **options)
                found = symmforce.analyze(path)
                return {"density": found.density, "diffusion": next(iter(found.diffusion.values()))}

            right = figures(teacher, path := Path(folder, "run.xyz"))
            calculator = symmforce.SymmForceCalculator(teacher, threads=1, max_uncertainty=1e9)
            visited = [labelled(atoms, calculator) for atoms in symmforce.read(path)[50:]]
            for count in (3, 6, 12):
                student = fit(visited[:: len(visited) // count], epochs=200, preset="fast", seed=count)
                for key, each in figures(student, path).items():
                    if each.value and right[key].value and getattr(each, "model_error", None):
                        error = np.linalg.norm([each.model_error, each.error, right[key].error])
                        yield name, Case(key, True, each.value, error, right[key].value)


def main() -> None:
    families = {each.__name__: each for each in (metals, compounds, molecules, kinds, liquids)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=families, default=list(families))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    misses: dict[bool, list[float]] = {True: [], False: []}
    for family in options.only:
        for system, case in families[family](options.data):
            is_told = case.value is not None and case.error and np.isfinite(case.right)
            miss = abs(case.value - case.right) / case.error if is_told else np.nan
            misses[case.is_shown].append(miss)
            print(
                family,
                system,
                case.name,
                "inside" if case.is_shown else "outside",
                f"{miss:.2f}",
                sep=" | ",
                flush=True,
            )
    for is_shown, own in misses.items():
        told = np.array(own)[np.isfinite(own)]
        within = f"{np.mean(told < 2):.0%} of {len(told)} lie within two errors"
        place = "Inside" if is_shown else "Outside"
        nulls = f"{len(own) - len(told)} are null"
        print(f"{place} the data, {within}; the median miss is {np.median(told):.2f}; {nulls}")


if __name__ == "__main__":
    main()
