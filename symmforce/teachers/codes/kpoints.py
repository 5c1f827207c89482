"""The k-points of a cell.

A mesh stands for a supercell, and its error is a sum over that supercell's images, whose terms fall with
their distance. A `kspacing` asks that no image within 2π / kspacing has a share in it.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce

from symmforce.data.geometry import filled_directions

SHELL_WIDTH = 0.02  # Images whose distances agree within this share form a shell.
CANCELLED = 0.1  # A shell has cancelled if the mean of its phases is below this.
SHIFTS = np.array(list(product(np.arange(24) / 24, repeat=3)))  # These are tried, in steps of the mesh.


class Mesh(NamedTuple):
    size: tuple[int, ...]
    shift: tuple[float, ...] = (0.0, 0.0, 0.0)  # from Γ, in steps of the mesh

    @property
    def is_shifted(self) -> bool:
        return any(self.shift)

    def points(self) -> np.ndarray:
        """Return each point in units of the reciprocal cell."""
        points = (np.array(list(np.ndindex(self.size))) + self.shift) / self.size
        return points - points.round()


def mesh_for(like: Atoms, kspacing: float, atoms: Atoms) -> np.ndarray:
    """Return the k-points along each vector of the cell `like`, with one where the `atoms` meet vacuum."""
    reach, is_filled = _reach(kspacing), filled_directions(atoms)
    mesh = np.where(is_filled, np.ceil(reach / like.cell.lengths()), 1).astype(int)
    shortest, _ = minkowski_reduce(like.cell.array * mesh[:, None], is_filled)
    if (np.linalg.norm(shortest, axis=1)[is_filled] < reach).any():  # The cell is skewed.
        mesh = np.where(is_filled, np.ceil(reach * like.cell.reciprocal().lengths()), 1).astype(int)
    return mesh


def mean_value_mesh(atoms: Atoms, kspacing: float) -> Mesh:
    """Return the cheapest mesh for a frame of bulk matter of which only the mean over many frames counts.

    In that mean, the images of one shell have equal terms, and a shift of the mesh gives them phases that can
    cancel (Baldereschi, Phys. Rev. B 7, 5212). In a cube, that halves the points needed along each vector.
    """
    centred = mesh_for(atoms, kspacing, atoms)
    if filled_directions(atoms).all():
        for coarsening in np.linspace(2, 1, 11):
            size = mesh_for(atoms, coarsening * kspacing, atoms)
            if 2 * size.prod() >= centred.prod():  # Time reversal spares half of a mesh that is not shifted.
                break
            if shift := _cancelling_shift(atoms.cell.array * size[:, None], _reach(kspacing)):
                return Mesh(tuple(size.tolist()), shift)
    return Mesh(tuple(centred.tolist()))


def points_computed(atoms: Atoms, kspacing: float, is_averaged: bool) -> int:
    """Return how many k-points a frame without symmetry costs."""
    if is_averaged and (mesh := mean_value_mesh(atoms, kspacing)).is_shifted:
        return math.prod(mesh.size)
    return math.ceil(mesh_for(atoms, kspacing, atoms).prod() / 2)


def _cancelling_shift(supercell: np.ndarray, reach: float) -> tuple[float, ...] | None:
    """Return the shift at which each shell of images within the `reach` cancels, if there is one."""
    _, to_reduced = minkowski_reduce(supercell)
    images = np.array([each for each in product(range(-3, 4), repeat=3) if any(each)]) @ to_reduced
    distances = np.linalg.norm(images @ supercell, axis=1)
    order = distances.argsort()[: np.count_nonzero(distances < reach)]
    shells = np.split(images[order], 1 + np.flatnonzero(np.diff(np.log(distances[order])) > SHELL_WIDTH))
    left = np.array([abs(np.cos(2 * math.pi * SHIFTS @ shell.T).mean(1)) for shell in shells if len(shell)])
    if not len(left):
        return 0.0, 0.0, 0.0
    best = int(left.max(0).round(6).argmin())
    return tuple(SHIFTS[best].tolist()) if left[:, best].max() < CANCELLED else None


def _reach(kspacing: float) -> float:
    return 0.999 * 2 * math.pi / kspacing
