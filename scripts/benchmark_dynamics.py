"""Whether `md` samples the right ensembles, what its barostat costs, and `analyze` beside MDAnalysis.

    python scripts/benchmark_dynamics.py ensembles                  # needs physical_validation
    python scripts/benchmark_dynamics.py volume
    python scripts/benchmark_dynamics.py cost [MODEL STRUCTURE]
    python scripts/benchmark_dynamics.py analysis RUN.xyz ELEMENT   # needs MDAnalysis and a fixed cell

The first three use a small model of the sample CuAgAu. OMP_NUM_THREADS sets the cores.
"""

import argparse
import tempfile
from pathlib import Path
from time import process_time

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk
from ase.md.nose_hoover_chain import IsotropicMTKNPT

import symmforce
from symmforce.workflows.analyze.series import mean_of


def alloy(repeat: int) -> tuple[symmforce.Potential, Atoms]:
    atoms = bulk("Cu", a=3.95, cubic=True).repeat(repeat)
    atoms.numbers = np.random.default_rng(0).choice([29, 47, 79], len(atoms))
    return symmforce.train(Path(__file__).parents[1] / "data" / "CuAgAu.xyz", preset="fast", epochs=40), atoms


def log_of(model: symmforce.Potential, atoms: Atoms, steps: int, **options: object) -> np.ndarray:
    """Without its first twentieth."""
    with tempfile.TemporaryDirectory() as folder:
        symmforce.md(
            model,
            atoms,
            Path(folder, "run.xyz"),
            steps=steps,
            timestep=4,
            interval=steps,
            log_interval=25,
            **options,
        )
        log = np.genfromtxt(Path(folder, "run.energies.csv"), delimiter=",", names=True)
    return log[len(log) // 20 :]


def ensembles(options: argparse.Namespace) -> None:
    """The test of Shirts, J. Chem. Theory Comput. 9, 909 (2013): the slope of log(P₂/P₁) for two states."""
    from physical_validation import data, ensemble

    model, atoms = alloy(2)
    unit = data.UnitData(units.kB, units.mol / units.kJ, 0.1, 1e-3, 1.0, 1e4, 1e-3)

    def simulated(seed: int, temperature: float, pressure: float | None = None, **more: object) -> object:
        log = log_of(
            model, atoms, options.steps, temperature=temperature, pressure=pressure, seed=seed, **more
        )
        state = {"volume": atoms.get_volume()} if pressure is None else {"pressure": pressure}
        return data.SimulationData(
            units=unit,
            ensemble=data.EnsembleData(
                "NVT" if pressure is None else "NPT", len(atoms), temperature=temperature, **state
            ),
            observables=data.ObservableData(
                log["kinetic_eV"], log["potential_eV"], log["total_eV"], log["volume_A3"]
            ),
        )

    for name, first, second, shared in (
        ("energy, Langevin", (500,), (570,), {}),
        ("energy, CSVR", (500,), (570,), {"ensemble": "csvr"}),
        ("volume, Langevin, isotropic", (500, 0), (500, 1.5), {}),
        ("volume, CSVR, full", (500, 0), (500, 1.5), {"ensemble": "csvr", "cell": "full"}),
        ("enthalpy, CSVR, axes", (500, 1), (570, 1), {"ensemble": "csvr", "cell": "axes"}),
    ):
        runs = simulated(1, *first, **shared), simulated(2, *second, **shared)
        (quantiles,) = ensemble.check(*runs, verbosity=0)
        print(f"{name}: the slope is {quantiles:.2f} standard errors from the true one", flush=True)


def volume(options: argparse.Namespace) -> None:
    model, atoms = alloy(2)
    ours = log_of(model, atoms, options.steps, temperature=600, pressure=1, ensemble="csvr")["volume_A3"]
    atoms = symmforce.md(model, atoms, steps=2000, timestep=4, temperature=600, pressure=1)
    atoms.calc, theirs = symmforce.SymmForceCalculator(model), []
    kelvin = 600 * (1 - 1 / len(atoms))  # ASE counts the centre of mass, which is at rest.
    dynamics = IsotropicMTKNPT(atoms, 4 * units.fs, kelvin, units.GPa, 100 * units.fs, 500 * units.fs)
    dynamics.attach(lambda: theirs.append(atoms.get_volume()), 5)
    dynamics.run(options.steps // 5)
    for name, volumes in (("md", ours), ("ASE's MTK", np.array(theirs[len(theirs) // 20 :]))):
        mean = mean_of(volumes)
        print(f"{name}: {mean.value:.2f} ± {mean.error:.2f} Å³, with a deviation of {volumes.std():.2f}")


def cost(options: argparse.Namespace) -> None:
    model, atoms = (
        (symmforce.load(options.inputs[0]), symmforce.read(options.inputs[1])[0])
        if options.inputs
        else alloy(6)
    )
    cases = {"fixed": {}, "isotropic": {"pressure": 0}, "full": {"pressure": 0, "cell": "full"}}
    shared = {"timestep": 0.5 if 1 in atoms.numbers else 2, "temperature": 300}
    atoms, seconds = symmforce.md(model, atoms, steps=200, pressure=0, **shared), {name: [] for name in cases}
    for _ in range(5):
        for name, case in cases.items():
            began = process_time()
            symmforce.md(model, atoms, steps=200_000 // len(atoms), **shared, **case)
            seconds[name].append(process_time() - began)
    print(
        {name: f"{np.median(values) / np.median(seconds['fixed']):.3f}×" for name, values in seconds.items()}
    )


def analysis(options: argparse.Namespace) -> None:
    import MDAnalysis
    from MDAnalysis.analysis import msd, rdf

    path, element = options.inputs
    found = symmforce.analyze(path)
    frames = [
        atoms for atoms in ase.io.iread(path) if atoms.info["time_fs"] >= 1000 * found["settled_from"] - 1e-6
    ]
    universe = MDAnalysis.Universe.empty(len(frames[0]))
    universe.load_new(np.array([atoms.positions for atoms in frames]), dimensions=frames[0].cell.cellpar())
    group = universe.atoms[frames[0].symbols == element]

    ours = found["rdf"][f"{element}-{element}"]
    r, g = np.array(ours["r"]), np.array(ours["value"])
    theirs = rdf.InterRDF(group, group, len(r), (0, r[-1] + r[0]), exclusion_block=(1, 1)).run().results.rdf
    for name, curve in (("analyze", g), ("MDAnalysis", theirs)):
        print(f"{name}: the first peak of g(r) is {curve.max():.3f} at {r[curve.argmax()]:.3f} Å")
    print(f"they differ by {np.sqrt(np.mean((g - theirs) ** 2)):.2g} RMS")
    print("coordination:", found["coordination"][f"{element}-{element}"])

    squares = msd.EinsteinMSD(group, fft=False).run().results.timeseries
    lags = np.arange(len(frames)) * (frames[1].info["time_fs"] - frames[0].info["time_fs"]) / 1000
    low, high = found["diffusion"][element]["window"]
    fitted = (low <= lags) & (lags <= high)
    print("diffusion:", found["diffusion"][element])
    print(f"MDAnalysis: {np.polyfit(lags[fitted], squares[fitted], 1)[0] / 6:.4f} Å²/ps")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = {action.__name__: action for action in (ensembles, volume, cost, analysis)}
    parser.add_argument("action", choices=actions)
    parser.add_argument("inputs", nargs="*")
    parser.add_argument("--steps", type=int, default=100_000, help="of each run")
    options = parser.parse_args()
    actions[options.action](options)


if __name__ == "__main__":
    main()
