"""Simulated time in a day for silicon at 1,000 K: `md` with its defaults, over NEP at its longest sound step.

    python -m scripts.speed.nep DATA FOLDER

It needs torchnep and calorine. FOLDER keeps both models. A step of NEP's is sound if its total energy in NVE
varies no more than that of our run. Only NEP's force calls are timed, and the whole of our steps.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet
from calorine.calculators import CPUNEP

import symmforce
from scripts import peers
from scripts.speed.timing import crystal
from symmforce.dynamics.logs import read_log

TRIED_STEPS = 2, 3, 4, 5, 6, 7, 8  # fs


def our_run(model: Path, hot: Atoms) -> tuple[float, float]:
    """Return the fs in a second, and the scatter of the total energy within half a ps, in eV."""
    marks = []
    with tempfile.TemporaryDirectory() as folder:
        symmforce.md(
            model,
            hot,
            Path(folder, "run.xyz"),
            steps=30_000,
            log_interval=60,
            progress=lambda now: marks.append((now.latest.time_fs, time.process_time())),
        )
        log = read_log(Path(folder, "run.energies.csv"))
    simulated, seconds = np.subtract(marks[-1], marks[0])
    return simulated / seconds, float(np.diff(log["total_eV"]).std() / np.sqrt(2))


def nep_run(model: Path, hot: Atoms, timestep: float) -> tuple[float, float]:
    atoms, energies, seconds = hot.copy(), [], []
    atoms.calc = CPUNEP(str(model))
    for _ in VelocityVerlet(atoms, timestep * units.fs).irun(round(500 / timestep)):
        energies.append(atoms.get_total_energy())
    for _ in range(10):
        atoms.positions += timestep * units.fs * atoms.get_velocities()
        began = time.process_time()
        atoms.get_forces()
        seconds.append(time.process_time() - began)
    return timestep / float(np.median(seconds)), float(np.std(energies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    frames = options.data / "mlearn/Si_train.xyz"
    if not (ours := options.folder / "Si.safetensors").exists():
        symmforce.train(frames, epochs=80).save(ours)
    if not (theirs := options.folder / "nep_best.txt").exists():
        peers.fit_nep_for(frames, options.folder, 60)
    hot = symmforce.md(ours, crystal(4), steps=1000, temperature=1000)
    speed, noise = our_run(ours, hot)
    print(f"Ours: {speed:.0f} fs/s, with a noise of {1000 * noise:.1f} meV", flush=True)
    for timestep in TRIED_STEPS:
        peer, scatter = nep_run(theirs, hot, timestep)
        print(f"NEP at {timestep} fs: {1000 * scatter:.1f} meV; we are {speed / peer:.1f} times as fast")
        if scatter > noise:
            break


if __name__ == "__main__":
    main()
