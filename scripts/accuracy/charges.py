"""What charges give beyond lower errors, and what they cost.

    python -m scripts.accuracy.charges ions DATA --time 60
    python -m scripts.accuracy.charges dipoles DATA --time 600
    python -m scripts.accuracy.charges spectrum DATA --time 600 -o docs/infrared.svg
    python -m scripts.accuracy.charges speed DATA --atoms 10000 1000000

DATA holds dimer-CC/{train,test}.xyz, dipeptides/{train,test}.xyz and DeePMD's folders water/{train,test}.
OMP_NUM_THREADS sets the cores. Times are those of the CPU.
"""

import argparse
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import gaussian_filter1d

import symmforce

# cm⁻¹: the range of each band of liquid water, and about where experiment has its peak at room temperature.
BANDS = {"libration": (350, 1100, 680), "bend": (1400, 1900, 1640), "stretch": (2800, 4000, 3400)}
TIMESTEP, STRIDE = 0.5, 6  # fs, and the steps between samples of the current
SMOOTHING = 25.0  # cm⁻¹


def rmse(found: list, given: list) -> float:
    return float(np.sqrt(np.mean((np.concatenate(found) - np.concatenate(given)) ** 2)))


def ions(options: argparse.Namespace) -> None:
    """A cation and an anion, tested farther apart than they were trained."""
    test = symmforce.read(options.data / "dimer-CC/test.xyz")
    for charges in (False, True):
        model = symmforce.train(options.data / "dimer-CC/train.xyz", charges=charges, time=options.time)
        found = model.predict(test)
        errors = [
            1000 * (results["energy"] - atoms.get_potential_energy())
            for results, atoms in zip(found, test, strict=True)
        ]
        forces = rmse([results["forces"] for results in found], [atoms.get_forces() for atoms in test])
        print(f"charges={charges}: energies {np.round(errors, 1)} meV off, forces {1000 * forces:.1f} meV/Å")


def dipoles(options: argparse.Namespace) -> None:
    """Dipoles and Born charges of dipeptides, from a model that was fitted to neither."""
    folder = options.data / "dipeptides"
    model = symmforce.train(
        folder / "train.xyz", preset="deep", charges=True, dipole_key="none", time=options.time
    )
    test = symmforce.read(folder / "test.xyz", dipole_key="dipole", born_charges_key="born_charges")
    predictions = model.predict(test)
    for name in ("forces", "dipole", "born_effective_charges"):
        found = [results[name].ravel() for results in predictions]
        given = [atoms.calc.results[name].ravel() for atoms in test]
        correlation = np.corrcoef(np.concatenate(found), np.concatenate(given))[0, 1]
        print(f"{name}: RMSE {rmse(found, given):.4f}, correlation {correlation:.4f}")


def spectrum(options: argparse.Namespace) -> None:
    """Water's infrared spectrum at 300 K, from `md` and `analyze`."""
    model = options.model or symmforce.train(options.data / "water/train", charges=True, time=options.time)
    start = symmforce.read(options.data / "water/test")[0]
    settled = symmforce.md(model, start, steps=6000, timestep=TIMESTEP, temperature=300)
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run.xyz")
        steps = round(1000 * options.picoseconds / TIMESTEP)
        symmforce.md(model, settled, run, steps=steps, timestep=TIMESTEP, dipole_interval=STRIDE)
        totals = np.genfromtxt(run.with_suffix(".energies.csv"), delimiter=",", names=True)["total_eV"]
        found = symmforce.analyze(run, skip=0)
    print(f"in NVE at {found['temperature']['value']:.0f} K,", end=" ")
    print(f"the total energy stays within {1000 * np.ptp(totals) / len(start):.2f} meV/atom")
    wavenumbers = np.array(found["infrared_spectrum"]["wavenumbers"])
    power = gaussian_filter1d(
        found["infrared_spectrum"]["curves"]["all"]["value"], SMOOTHING / wavenumbers[1]
    )
    power /= power.max()
    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="wavenumber (cm⁻¹)", ylabel="absorption, relative", xlim=(0, 4200))
    axes.plot(wavenumbers, power, label="SymmForce")
    for name, (low, high, measured) in BANDS.items():
        peak = np.where((low < wavenumbers) & (wavenumbers < high), power, 0).argmax()
        print(f"{name}: {wavenumbers[peak]:.0f} cm⁻¹ at a height of {power[peak]:.2f}; experiment {measured}")
    axes.vlines([band[2] for band in BANDS.values()], 0, 1, "0.4", "dashed", label="peaks in experiment")
    axes.legend()
    figure.savefig(options.output)


def speed(options: argparse.Namespace) -> None:
    """Force calls on water with `balanced`. The two models take turns, and keep their neighbour lists."""
    frames = symmforce.read(options.data / "water/train")[::8]
    models = [symmforce.train(frames, charges=charges, epochs=3) for charges in (False, True)]
    for count in options.atoms:
        side = (count / len(frames[0])) ** (1 / 3)
        atoms = frames[0].repeat((round(side), round(side), round(side**3 / round(side) ** 2)))
        calculators = [symmforce.SymmForceCalculator(model, device="cpu") for model in models]
        seconds = np.zeros((max(4, min(200, 400_000 // len(atoms))), 2))
        for turn, which in np.ndindex(seconds.shape):
            atoms.rattle(1e-4, seed=turn)
            began = process_time()
            calculators[which].get_forces(atoms)
            seconds[turn, which] = process_time() - began
        local, charged = 1e6 * np.median(seconds[1:], 0) / len(atoms)
        print(
            f"{len(atoms):,} atoms: {local:.2f} µs each, {charged:.2f} with charges: {charged / local:.2f}×"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = {action.__name__: action for action in (ions, dipoles, spectrum, speed)}
    parser.add_argument("action", choices=actions)
    parser.add_argument("data", type=Path)
    parser.add_argument("--time", type=float, default=600, help="seconds for each fit")
    parser.add_argument("--model", type=Path, help="for the spectrum, in place of a new fit")
    parser.add_argument("--picoseconds", type=float, default=15, help="of the spectrum's dynamics")
    parser.add_argument("--atoms", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("-o", "--output", type=Path, default=Path("infrared.svg"))
    options = parser.parse_args()
    actions[options.action](options)


if __name__ == "__main__":
    main()
