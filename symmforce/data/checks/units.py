"""Whether a file's numbers look like eV and Å.

Each test asks that many frames be far from anything usual, so that a few extreme ones raise no alarm.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise, product

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import complete_cell, minkowski_reduce
from ase.units import Hartree

from symmforce.data.frame import Frame
from symmforce.data.units import conversion
from symmforce.options import DataOptions

_SAMPLED_LABELS = 100  # frames whose labels are looked at
_SAMPLED_FRAMES = 8  # frames whose bonds are measured
_SAMPLED_ATOMS = 16
_NOBLE_GASES = [2, 10, 18, 36, 54, 86]  # far apart and soft, in any unit
_SOFT_METALS = [3, 11, 19, 20, 37, 38, 55, 56, 80]  # lithium has a fifth of the usual stiffness


def unit_warnings(frames: list[Frame], options: DataOptions, declared: Collection[str] = ()) -> Iterator[str]:
    """A message for each unit that looks wrong. Naming eV or Å outright vouches for it.

    `declared` holds the quantities whose units the file gives itself.
    """
    units = conversion(options)

    def is_in_doubt(quantity: str) -> bool:
        is_vouched_for = getattr(options, f"{quantity}_unit") is not None and getattr(units, quantity) == 1
        return quantity not in declared and not is_vouched_for

    bonded = [frame for frame in frames if len(frame.atoms) > 1 or frame.atoms.pbc.any()]
    sample = [
        frame for frame in _evenly_spaced(bonded) if not np.isin(frame.atoms.numbers, _NOBLE_GASES).any()
    ]
    bonds = [_nearest_bonds(frame.atoms) for frame in sample]
    if is_in_doubt("length") and (problem := _length_problem(bonds)):
        yield f"{problem}; name the file's unit with --length-unit"
    if is_in_doubt("energy") and "forces" not in declared:
        problem = _large_energy_problem(bonded) or _small_energy_problem(bonded, sample, bonds)
        if problem:
            yield f"{problem}; name the file's unit with --energy-unit"
    if is_in_doubt("stress") and (problem := _stress_problem(frames)):
        yield f"{problem}; name the file's unit with --stress-unit"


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


def _length_problem(bonds: list[np.ndarray]) -> str | None:
    """Real bonds have 0.8 to 1.25 times the covalent length. Bohr stretches them by 1.89."""
    if not bonds:
        return None
    low, typical, high = np.percentile([np.median(ratios) for ratios in bonds], [25, 50, 75])
    finding = f"nearest neighbours are {typical:.2g} times as far apart as bonded atoms"
    if 1.4 < low < 2.6:
        return f"{finding}, so lengths look like Bohr"
    if high < 0.66:
        return f"{finding}, so lengths look like {'nm' if typical < 0.3 else 'Angstrom read as Bohr'}"
    return None


def _force_sizes(frames: list[Frame]) -> list[float]:
    sample = _evenly_spaced([frame for frame in frames if frame.forces is not None], _SAMPLED_LABELS)
    return [float(np.sqrt(np.mean(np.square(np.asarray(frame.forces))))) for frame in sample]


def _all_electron_ratio(frames: list[Frame]) -> float:
    """The typical energy over -Σ Z^2.4 / 2, which is the all-electron total in Hartree to about 7%."""
    sample = _evenly_spaced([frame for frame in frames if frame.energy is not None])
    ratios = [-2 * (frame.energy or 0) / np.sum(frame.atoms.numbers**2.4) for frame in sample]
    return float(np.median(ratios)) if ratios else 0.0


def _large_energy_problem(frames: list[Frame]) -> str | None:
    forces = _force_sizes(frames)
    if forces and (large := np.percentile(forces, 75)) > 5:  # liquid molybdenum has 2.6 eV/Å
        return f"forces of {large:.3g} eV/Å are common, which looks like kcal/mol, kJ/mol or meV"
    if _all_electron_ratio(frames) > 2 * Hartree:
        return "energies lie below even all-electron totals in eV, which looks like kcal/mol or kJ/mol"
    return None


def _small_energy_problem(frames: list[Frame], sample: list[Frame], bonds: list[np.ndarray]) -> str | None:
    forces = _force_sizes(frames)
    if forces and np.percentile(forces, 90) > 0.25:
        return None
    if 0.93 < _all_electron_ratio(frames) < 1.15:
        return "energies look like all-electron totals in Hartree"
    # Small forces alone may belong to nearly relaxed structures. Small forces on strained bonds do not:
    # force / strain is 10 to 100 eV/Å in solids and molecules, and 27 to 51 times less in atomic units.
    stiffnesses = []
    for (first, first_bonds), (second, second_bonds) in pairwise(zip(sample, bonds, strict=True)):
        sizes = _force_sizes([first, second])
        if len(sizes) == 2 and _is_same_system(first.atoms, second.atoms):
            strain = np.std(first_bonds - second_bonds)
            if strain > 0.003 and max(sizes) > 0.001:
                softness = 5 if np.isin(first.atoms.numbers, _SOFT_METALS).any() else 1
                stiffnesses.append(softness * max(sizes) / strain)
    if stiffnesses and np.median(stiffnesses) < 4:
        return f"forces of {np.median(forces):.2g} eV/Å on strained bonds look like Hartree or Ry"
    return None


def _is_same_system(first: Atoms, second: Atoms) -> bool:
    same_shape = np.allclose(first.cell.lengths(), second.cell.lengths(), rtol=0.1)
    return same_shape and np.array_equal(first.numbers, second.numbers)


def _stress_problem(frames: list[Frame]) -> str | None:
    sample = _evenly_spaced([frame for frame in frames if "stress" in frame.labels], _SAMPLED_LABELS)
    sizes = [np.abs(frame.labels["stress"]).max() for frame in sample]
    if sizes and np.median(sizes) > 0.5:  # 80 GPa
        return f"stresses are typically {np.median(sizes):.3g} eV/Å³, which looks like GPa or kbar"
    return None
