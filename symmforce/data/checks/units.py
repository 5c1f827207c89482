"""Whether a file's numbers look like eV and Å.

Each test asks that many frames be far from anything usual, so that a few extreme ones raise no alarm.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import complete_cell, minkowski_reduce
from ase.units import Hartree

from symmforce.data.checks.stiffness import bond_stiffness
from symmforce.data.frame import Frame

_SAMPLED_LABELS = 100  # frames whose labels are looked at
_SAMPLED_FRAMES = 8  # frames whose bonds are measured
_SAMPLED_ATOMS = 16
_NOBLE_GASES = [2, 10, 18, 36, 54, 86]  # far apart and soft, in any unit
_DEFAULT_UNITS = {"length": "Angstrom", "energy": "eV", "stress": "eV/A^3"}
# Real matter has a `bond_stiffness` of 20 to 130. A stretched metal may have 6. Hartree makes it 27 times
# less, and kcal/mol 23 times more.
_TOO_SOFT, _TOO_STIFF = 4.5, 420.0
_MANY_ATOMS = 30  # The stiffness of fewer is too rough to stop a fit.
_COMPRESSED = 0.9  # of the covalent lengths. Shorter bonds may really be stiff, and under a great stress.


class UnitDoubt(NamedTuple):
    """A unit that looks wrong. If the evidence `is_plain`, the numbers must not be fitted as they are."""

    quantity: str
    finding: str
    is_plain: bool

    @property
    def message(self) -> str:
        advice = f"name the file's unit with --{self.quantity}-unit, even if it is"
        return f"{self.finding}; {advice} {_DEFAULT_UNITS[self.quantity]}"


def unit_doubts(frames: list[Frame]) -> Iterator[UnitDoubt]:
    """The doubts about the frames of one file. Only units that were assumed are in doubt."""
    assumed = {quantity for frame in frames for quantity in frame.assumed_units}
    if not assumed:
        return
    bonded = [frame for frame in frames if frame.size > 1 or frame.atoms.pbc.any()]
    reactive = [frame for frame in bonded if frame.composition.keys().isdisjoint(_NOBLE_GASES)]
    bonds = [float(np.median(_nearest_bonds(frame.atoms))) for frame in _evenly_spaced(reactive)]
    is_compressed = bool(bonds) and float(np.median(bonds)) < _COMPRESSED
    if "length" in assumed and (doubt := _length_doubt(bonds)):
        yield doubt
    if "energy" in assumed and (doubt := _energy_doubt(bonded, reactive, is_compressed)):
        yield doubt
    if "stress" in assumed and (doubt := _stress_doubt(frames, is_compressed)):
        yield doubt


def _evenly_spaced(frames: list[Frame], count: int = _SAMPLED_FRAMES) -> list[Frame]:
    indices = np.linspace(0, len(frames) - 1, min(len(frames), count))
    return [frames[round(index)] for index in indices]


def _nearest_bonds(atoms: Atoms) -> np.ndarray:
    """For a few atoms, the distance to the nearest neighbour over the sum of their covalent radii."""
    cell = np.eye(3)
    if atoms.pbc.any():
        cell = complete_cell(atoms.cell.array * atoms.pbc[:, None])
        # Next-door images hold the nearest neighbour unless the cell is very oblique. Reducing it is slow.
        if abs(np.linalg.det(cell)) < 0.4 * np.linalg.norm(cell, axis=1).prod():
            cell = np.array(minkowski_reduce(cell, atoms.pbc)[0])
    inverse = np.linalg.inv(cell)
    shifts = np.array(list(product(*[(-1, 0, 1) if periodic else (0,) for periodic in atoms.pbc]))) @ cell
    centers = list(range(0, len(atoms), -(-len(atoms) // _SAMPLED_ATOMS)))
    nearest, vectors = zip(*(_closest(atoms, center, cell, inverse) for center in centers), strict=True)
    distances = np.sqrt(np.square(np.array(vectors)[:, :, None] + shifts).sum(axis=3))
    distances[distances == 0] = np.inf  # the atom itself
    radii = covalent_radii[atoms.numbers]
    ratios = distances.min(axis=2) / (radii[np.array(nearest)] + radii[centers, None])
    return np.minimum(ratios.min(axis=1), 100)  # finite, even if all atoms coincide


def _closest(
    atoms: Atoms, center: int, cell: np.ndarray, inverse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The few atoms closest to `center`, itself included, and the vectors to them within one cell."""
    vectors = atoms.positions - atoms.positions[center]
    vectors -= (np.rint(vectors @ inverse) * atoms.pbc) @ cell
    indices = np.argpartition(np.square(vectors).sum(axis=1), min(len(atoms) - 1, 6))[:7]
    return indices, vectors[indices]


def _length_doubt(bonds: list[float]) -> UnitDoubt | None:
    """Real bonds have 0.8 to 1.25 times the covalent length. Bohr stretches them by 1.89."""
    if not bonds:
        return None
    low, typical, high = np.percentile(bonds, [25, 50, 75])
    finding = f"nearest neighbours are {typical:.2g} times as far apart as bonded atoms, so lengths look like"
    if 1.4 < low < 2.6:  # A dimer's curve has such lengths too, but over a wider range.
        return UnitDoubt("length", f"{finding} Bohr", is_plain=high < 1.2 * low)
    if high < 0.66:
        return UnitDoubt("length", f"{finding} {'nm' if typical < 0.3 else 'Angstrom read as Bohr'}", True)
    return None


def _force_sizes(frames: list[Frame]) -> list[float]:
    sample = _evenly_spaced([frame for frame in frames if frame.forces is not None], _SAMPLED_LABELS)
    return [float(np.sqrt(np.mean(np.square(np.asarray(frame.forces))))) for frame in sample]


def _all_electron_ratio(frames: list[Frame]) -> float:
    """The typical energy over -Σ Z^2.4 / 2, which is the all-electron total in Hartree to about 7%."""
    sample = _evenly_spaced([frame for frame in frames if frame.energy is not None])
    ratios = [-2 * (frame.energy or 0) / np.sum(frame.atoms.numbers**2.4) for frame in sample]
    return float(np.median(ratios)) if ratios else 0.0


def _energy_doubt(frames: list[Frame], reactive: list[Frame], is_compressed: bool) -> UnitDoubt | None:
    forces = _force_sizes(frames)
    all_electron_ratio = _all_electron_ratio(frames)
    stiffness = bond_stiffness(_evenly_spaced([frame for frame in reactive if frame.weight_of("forces")]))
    is_large_set = sum(frame.size for frame in reactive) >= _MANY_ATOMS
    large_units = "which looks like kcal/mol, kJ/mol or meV"
    if all_electron_ratio > 2 * Hartree:
        return UnitDoubt("energy", f"energies lie below even all-electron totals in eV, {large_units}", True)
    if stiffness and stiffness > _TOO_STIFF:
        finding = f"the forces are far too strong for the strain on the bonds, {large_units}"
        return UnitDoubt(
            "energy", finding, is_large_set and (not is_compressed or stiffness > 2 * _TOO_STIFF)
        )
    if forces and (large := np.percentile(forces, 75)) > 5:  # Liquid molybdenum has 2.6 eV/Å.
        return UnitDoubt("energy", f"forces of {large:.3g} eV/Å are common, {large_units}", False)
    if stiffness and stiffness < _TOO_SOFT:
        finding = "the forces are far too weak for the strain on the bonds, which looks like Hartree or Ry"
        return UnitDoubt("energy", finding, is_large_set)
    if 0.93 < all_electron_ratio < 1.15 and not (forces and np.percentile(forces, 90) > 0.25):
        # A pseudopotential's total in eV may have that size by chance, but is rarely without strong forces.
        return UnitDoubt("energy", "energies look like all-electron totals in Hartree", stiffness is None)
    return None


def _stress_doubt(frames: list[Frame], is_compressed: bool) -> UnitDoubt | None:
    sample = _evenly_spaced([frame for frame in frames if "stress" in frame.labels], _SAMPLED_LABELS)
    size = float(np.median([np.abs(frame.labels["stress"]).max() for frame in sample] or [0]))
    if size > 0.5:  # 80 GPa
        finding = f"stresses are typically {size:.3g} eV/Å³, which looks like GPa or kbar"
        return UnitDoubt("stress", finding, is_plain=not is_compressed)
    return None
