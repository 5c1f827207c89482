"""Timers that take turns, so that a busy machine slows all of them alike."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator

import symmforce

HOT = {"temperature": 1000, "timestep": 2.0}  # hot enough that lists are rebuilt
Timer = Callable[[], float]  # does a round of work, and returns the seconds for one unit of it


def crystal(repeat: int) -> Atoms:
    return bulk("Si", a=5.47, cubic=True).repeat(repeat)


def interleaved(timers: dict[str, Timer], rounds: int = 5) -> dict[str, float]:
    """Medians, after one round to warm up."""
    times = [[timer() for timer in timers.values()] for _ in range(rounds + 1)]
    return dict(zip(timers, np.median(times[1:], 0), strict=True))


def replay(calculator: Calculator, start: Atoms, path: list[np.ndarray], calls: int) -> Timer:
    """Force calls through ASE along a trajectory, forth and back."""
    atoms = Atoms(start.numbers, start.positions, cell=start.cell, pbc=start.pbc)
    positions = cycle(path + path[-2:0:-1])
    atoms.calc = calculator

    def timer() -> float:
        started = perf_counter()
        for atoms.positions in islice(positions, calls):
            atoms.get_forces()
        return (perf_counter() - started) / calls

    return timer


def trajectory(model: Path, atoms: Atoms, **options: float) -> list[np.ndarray]:
    states = [symmforce.md(model, atoms, steps=500, **options)]
    for _ in range(200):
        states.append(symmforce.md(model, states[-1], steps=1, timestep=options["timestep"]))
    return [state.positions for state in states]


def dynamics(model: Path, repeat: int, steps: int, **options: object) -> Timer:
    """Seconds per atom and step of `md` on hot silicon, from its first step on."""
    cell, atoms = symmforce.md(model, crystal(2), steps=1000, **HOT), 8 * repeat**3
    start = cell.repeat(repeat // 2)

    def timer() -> float:
        seen = []
        symmforce.md(model, start, steps=steps, progress=seen.append, **HOT, **options)
        return HOT["timestep"] * 0.0864 / seen[-1].ns_per_day / atoms

    return timer
