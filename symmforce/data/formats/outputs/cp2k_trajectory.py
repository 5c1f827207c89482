"""The files that CP2K writes beside its log when the atoms move."""

import glob
import re
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.units import Bohr, Hartree

from symmforce.data.formats.extxyz import read_extxyz
from symmforce.data.formats.text import numbered_lines, open_text, parse_reals
from symmforce.errors import InputError

_SMALLEST_MOLECULE = 0.4  # Å along the longest axis; forces in atomic units spread less than this


class Trajectory:
    """A project's positions, forces and cells.

    Frames are found by their energy in Hartree, so restarts, skipped steps and other runs' files do no harm.
    """

    def __init__(self, log: str, project: str) -> None:
        def files(pattern: str) -> list[str]:
            return sorted(map(str, Path(log).parent.glob(glob.escape(Path(project).name) + pattern)))

        self.structures = _by_energy(files("*-pos-*.xyz*"))
        self.forces = _by_energy(files("*-frc-*.xyz*"))
        self.cells = {step: cell for path in files("-[0-9].cell") for step, cell in _cells(path).items()}

    def take_structure(self, energy: float) -> Atoms | None:
        """The frame with this energy. It is given once, although an optimiser may compute it again."""
        return self.structures.pop(_key(energy), None)

    def forces_at(self, energy: float) -> np.ndarray | None:
        frame = self.forces.get(_key(energy))
        return None if frame is None else frame.positions * (Hartree / Bohr)


def refuse_other_vectors(path: str, first: Atoms) -> None:
    """CP2K writes forces and velocities exactly as it writes positions."""
    if not {"i", "E"} <= first.info.keys() or len(first.arrays) > 2:
        return
    name = re.search(r"-(frc|vel)-", Path(path).name)
    if name or (len(first) > 1 and np.ptp(first.positions, axis=0).max() < _SMALLEST_MOLECULE):
        kind = "velocity" if name and name[1] == "vel" else "force"
        raise InputError(
            f"{path}: is CP2K's {kind} file, and holds no positions; name the run's log instead, "
            "with its -pos- and -frc- files beside it"
        )


def _key(energy: float) -> str:
    return f"{energy:.10f}"


def _by_energy(paths: list[str]) -> dict[str, Atoms]:
    frames = (atoms for path in paths for atoms in read_extxyz(path))
    return {_key(atoms.info["E"]): atoms for atoms in frames if isinstance(atoms.info.get("E"), float)}


def _cells(path: str) -> dict[int, np.ndarray]:
    """The cell of each step. A row holds the step, the time, the three vectors and the volume."""
    cells = {}
    with open_text(path) as stream:
        for number, line in numbered_lines(stream, path):
            if line.strip() and not line.startswith("#") and line.endswith("\n"):
                try:
                    step, _, *vectors, _ = parse_reals(line)
                    cells[int(step)] = np.reshape(vectors, (3, 3))
                except ValueError:
                    raise InputError(f"{path}, line {number}: expected twelve numbers") from None
    return cells
