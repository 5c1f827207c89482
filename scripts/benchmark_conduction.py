"""Diffusion and its activation energy against pymatgen's on the same runs, and their scatter over seeds.

    python scripts/benchmark_conduction.py Li6PS5Cl.safetensors Li6PS5Cl.cif --seeds 5

It needs pymatgen-analysis-diffusion.
"""

import argparse
import tempfile
from pathlib import Path

import ase.io
import numpy as np
from pymatgen.analysis.diffusion.analyzer import DiffusionAnalyzer, fit_arrhenius
from pymatgen.io.ase import AseAtomsAdaptor

import symmforce


def by_pymatgen(path: Path, element: str, temperature: float) -> float:
    """Å²/ps"""
    frames = ase.io.read(path, "1:")
    structures = [
        AseAtomsAdaptor.get_structure(ase.Atoms(each.numbers, each.positions, cell=each.cell))
        for each in frames
    ]
    spacing = frames[1].info["time_fs"] - frames[0].info["time_fs"]
    return 1e4 * DiffusionAnalyzer.from_structures(structures, element, temperature, spacing, 1).diffusivity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("start", type=Path)
    parser.add_argument("--element", default="Li")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[600, 800, 1000])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="by default, as md's precision needs")
    options, rows = parser.parse_args(), []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            conditions = {"temperature": options.temperatures, "steps": options.steps, "seed": 100 * seed}
            symmforce.md(options.model, options.start, Path(folder, "run.xyz"), **conditions)
            paths = [Path(folder, f"run-{each:g}.xyz") for each in options.temperatures]
            found = symmforce.analyze(paths)
            theirs = [
                by_pymatgen(path, options.element, each)
                for path, each in zip(paths, options.temperatures, strict=True)
            ]
        ours = [
            *(run.diffusion[options.element] for run in found.runs),
            found.activation_energy[options.element],
        ]
        theirs.append(fit_arrhenius(options.temperatures, theirs)[0])
        rows.append([(each.value, each.error, other) for each, other in zip(ours, theirs, strict=True)])
        print(
            seed,
            np.round(np.array(rows[-1], float), 4).tolist(),
            found.ionic_conductivity.haven_ratio,
            flush=True,
        )
    values, errors, theirs = np.array(rows, float).T
    names = [*(f"D at {each:g} K" for each in options.temperatures), "activation energy"]
    for name, value, error, other in zip(names, values, errors, theirs, strict=True):
        figures = np.nanmean(value), np.nanmean(other), np.nanmean(error), np.nanstd(value, ddof=1)
        print(name, "{:.4f}; pymatgen {:.4f}; stated error {:.4f}; scatter {:.4f}".format(*figures))


if __name__ == "__main__":
    main()
