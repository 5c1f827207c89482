"""How often EMT's own figure lies within two `model_error`s of a model's. EMT's come from ASE alone.

python -m scripts.trust.model_error --metals Cu Al Au --frames 20 60 200
"""

import argparse
import warnings

import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc100, fcc111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.filters import FrechetCellFilter
from ase.md.langevin import Langevin
from ase.optimize import BFGS

import symmforce
from scripts.answers.barrier import adatom, by_ase, vacancy


def relaxed(atoms: Atoms, with_cell: bool = False) -> Atoms:
    atoms.calc = EMT()
    BFGS(FrechetCellFilter(atoms) if with_cell else atoms, logfile=None).run(1e-4)
    return atoms


def references(metal: str) -> dict[str, float]:
    crystal = relaxed(bulk(metal, cubic=True), with_cell=True)
    a, energy = crystal.cell[0, 0], crystal.get_potential_energy() / 4

    def stress(strain: float) -> np.ndarray:
        atoms = crystal.copy()
        atoms.set_cell(crystal.cell @ [[1 + strain, 0, 0], [0, 1, strain / 2], [0, strain / 2, 1]], True)
        return EMT().get_stress(atoms) / units.GPa

    slopes = (stress(0.005) - stress(-0.005)) / 0.01
    found = {"a": a, "C11": slopes[0], "C12": slopes[1:3].mean(), "C44": slopes[3]}
    found["vacancy"] = relaxed(bulk(metal, a=a).repeat(6)[1:]).get_potential_energy() - 215 * energy
    for name, build in {"100": fcc100, "111": fcc111}.items():
        slab = relaxed(build(metal, (1, 1, 8), a, vacuum=8))
        found[name] = (
            (slab.get_potential_energy() - 8 * energy) / (2 * slab.cell.area(2)) * units.m**2 / units.J
        )
    for name, build in {"adatom": adatom, "hop": vacancy}.items():
        found[f"{name} barrier"], found[f"{name} prefactor"] = by_ase(build(metal, a))
    return found


def figures(model: symmforce.Potential, metal: str, a: float) -> dict[str, tuple[float, float]]:
    """Each one's value and model error."""
    crystal = symmforce.properties(model, bulk(metal, a=a, cubic=True))
    by_key = [
        {
            "a": each["conventional_cell"]["a"],
            "C11": each["elastic"][0][0],
            "C12": each["elastic"][0][1],
            "C44": each["elastic"][3][3],
            "vacancy": each["vacancy_energy"],
            **{plane: each["surfaces"][plane]["energy"] for plane in ("100", "111")},
        }
        for each in (crystal, crystal["model_error"])
    ]
    found = {name: (value, by_key[1][name]) for name, value in by_key[0].items()}
    for name, build in {"adatom": adatom, "hop": vacancy}.items():
        rates = symmforce.barrier(model, *build(metal, a))
        found |= {
            f"{name} {key}": (rates[key]["value"], rates[key]["model_error"])
            for key in ("barrier", "prefactor")
        }
    return found


def thermal_frames(metal: str, a: float, count: int) -> list[Atoms]:
    """Of EMT's dynamics: strained crystals, a vacancy and two surfaces, in turn."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--metals", nargs="+", default=["Cu", "Al", "Au"])
    parser.add_argument("--frames", type=int, nargs="+", default=[20, 60, 200])
    options, scores = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for metal in options.metals:
        right = references(metal)
        frames = thermal_frames(metal, right["a"], max(options.frames))
        for count in options.frames:
            found = figures(symmforce.train(frames[:count], epochs=120), metal, right["a"])
            own = {
                name: (value - right[name]) / error
                for name, (value, error) in found.items()
                if value and np.isfinite(right[name])  # One of EMT's saddles has no prefactor.
            }
            print(
                metal, count, *(f"{name} {score:+.1f}" for name, score in own.items()), sep=" | ", flush=True
            )
            scores += own.values()
    print(f"{np.mean(np.abs(scores) < 2):.0%} of {len(scores)} figures lie within two model errors")


if __name__ == "__main__":
    main()
