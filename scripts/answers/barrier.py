"""Barriers and prefactors of models that `learn` has made from EMT, against ASE's NEB and modes on EMT.

python -m scripts.answers.barrier --seeds 3
"""

import argparse
import tempfile
from time import perf_counter

import numpy as np
from ase import Atoms, units
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.mep import NEB
from ase.optimize import BFGS
from ase.vibrations import Vibrations

import symmforce


def adatom(metal: str = "Cu", a: float = 3.59) -> list[Atoms]:
    initial = fcc100(metal, (3, 3, 3), a)
    add_adsorbate(initial, metal, 0.45 * a, "hollow")
    initial.center(axis=2, vacuum=6.0)
    initial.set_constraint(FixAtoms(mask=initial.get_tags() > 2))
    final = initial.copy()
    final.positions[-1, 0] += final.cell[0, 0] / 3
    return [initial, final]


def vacancy(metal: str = "Cu", a: float = 3.59, copies: int = 2) -> list[Atoms]:
    perfect = bulk(metal, "fcc", a, cubic=True).repeat(copies)
    initial, final = perfect[1:], perfect[1:]
    final.positions[0] = perfect.positions[0]
    return [initial, final]


def by_ase(ends: list[Atoms]) -> tuple[float, float]:
    """EMT's barrier in eV and its prefactor in THz."""
    images = [ends[0].copy(), ends[0].copy(), ends[1].copy()]
    for atoms in images:
        atoms.calc = EMT()
    for atoms in images[::2]:
        BFGS(atoms, logfile=None).run(1e-4)
    band = NEB(images, climb=True, method="improvedtangent")
    band.interpolate()
    BFGS(band, logfile=None).run(1e-4)
    logs = []
    for atoms, left_out in zip(images, (0, 1), strict=False):
        with tempfile.TemporaryDirectory() as folder:
            vibrations = Vibrations(atoms, name=folder, delta=0.002)
            vibrations.run()
            energies = vibrations.get_energies()[left_out + 3 * (not atoms.constraints) :].real
        logs.append(np.log(energies * units._e / units._hplanck / 1e12).sum())
    return images[1].get_potential_energy() - images[0].get_potential_energy(), np.exp(logs[0] - logs[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    for name, ends in {"adatom": adatom(), "vacancy": vacancy()}.items():
        print(name, "EMT: {:.4f} eV, {:.3f} THz".format(*by_ase(ends)), flush=True)
        for seed in range(parser.parse_args().seeds):
            began = perf_counter()
            model = symmforce.learn(ends, EMT, task="neb", seed=seed)
            learned, record = perf_counter(), model.metadata["learning"]
            found = symmforce.barrier(model, *ends)
            figures = (
                f"{each.value:.4f} ± {each.model_error:.2g}" for each in (found.barrier, found.prefactor)
            )
            times = f"learn {learned - began:.0f} s, barrier {perf_counter() - learned:.1f} s"
            print(
                f"  {record['stopped']} at {record['labels']} labels", *figures, times, sep=" | ", flush=True
            )


if __name__ == "__main__":
    main()
