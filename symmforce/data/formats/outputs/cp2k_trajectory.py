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

# The step, fs and Hartree, in xyz and in extxyz.
COMMENT_KEYS = (("i", "time", "E"), ("Step", "Time", "Energy"))
_SMALLEST_MOLECULE = 0.4  # Å along the longest axis; forces in atomic units spread less than this

Cells = dict[int, list[tuple[float, np.ndarray]]]  # for each step, the time in fs and the cell of each row


class Trajectory:
    """A project's positions, forces and cells.

    Frames are found by their energy in Hartree, so restarts, skipped steps and other runs' files do no harm.
    """

    def __init__(self, log: str, project: str) -> None:
        def files(pattern: str) -> list[str]:
            return sorted(map(str, Path(log).parent.glob(glob.escape(Path(project).name) + pattern)))

        self.structures = _by_energy(files("*-pos-*.xyz*"))
        self.forces = _by_energy(files("*-frc-*.xyz*"))

    def take_structure(self, energy: float) -> Atoms | None:
        """The frame with this energy. It is given once, although an optimiser may compute it again."""
        return self.structures.pop(_key(energy), None)

    def forces_at(self, energy: float) -> np.ndarray | None:
        frame = self.forces.get(_key(energy))
        return None if frame is None else frame.positions * (Hartree / Bohr)


def in_our_terms(atoms: Atoms) -> Atoms:
    """The same object. If CP2K wrote its comment line, it gains `time_fs`."""
    for step, time, energy in COMMENT_KEYS:
        if {step, energy} <= atoms.info.keys():
            atoms.info |= {"time_fs": atoms.info[time]} if time in atoms.info else {}
    return atoms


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
    """Each frame has the cell of its step, if that is in the file of cells that belongs to its own."""
    found = {}
    for path in paths:
        cells = cells_beside(path)
        for atoms in read_extxyz(path):
            if (cell := cell_of(atoms, cells)) is not None:
                atoms.cell = cell
            if isinstance(energy := atoms.info.get("E", atoms.info.get("Energy")), float):
                found[_key(energy)] = atoms
    return found


def cell_of(frame: Atoms, cells: Cells) -> np.ndarray | None:
    """The one of the frame's step and time, unless runs have written several."""
    time = frame.info.get("time")
    rows = cells.get(frame.info.get("i", -1), [])
    found = [cell for at, cell in rows if not isinstance(time, float) or abs(at - time) < 0.01]
    return found[0] if found and np.ptp(found, axis=0).max() < 1e-6 else None


def cells_beside(positions: str) -> Cells:
    """Those of PROJECT-1.cell, for the file PROJECT-pos-1.xyz."""
    name = re.fullmatch(r"(.*)-pos-(\d+)\.xyz.*", Path(positions).name)
    path = name and Path(positions).with_name(f"{name[1]}-{name[2]}.cell")
    return read_cells(str(path)) if path and path.is_file() else {}


def read_cells(path: str) -> Cells:
    """A row holds the step, the time, the three vectors and the volume."""
    cells: Cells = {}
    with open_text(path) as stream:
        for number, line in numbered_lines(stream, path):
            if line.strip() and not line.startswith("#") and line.endswith("\n"):
                try:
                    step, time, *vectors, _ = parse_reals(line)
                    cells.setdefault(int(step), []).append((time, np.reshape(vectors, (3, 3))))
                except ValueError:
                    raise InputError(f"{path}, line {number}: expected twelve numbers") from None
    return cells
