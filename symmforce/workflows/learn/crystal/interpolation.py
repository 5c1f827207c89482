"""From force constants in small supercells to those of a wide one that agree with them all.

A supercell tells the dynamical matrix only at the wave vectors that it holds. Many force constants meet that.
Those taken here fall fastest with the distance: each pair of atoms has the prior variance distance ^ −DECAY.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from phonopy import Phonopy
from phonopy.harmonic.dynmat_to_fc import get_commensurate_points

from symmforce.workflows.properties.phonons import in_supercell

DECAY = 6  # Between two dipoles, a force constant falls with the distance's cube.
NEAREST = 1.0  # An atom counts as these Å from itself.
SAME_POINT = 1e-8  # Smaller singular values come from a wave vector that two supercells hold.


class Constants(NamedTuple):
    counts: np.ndarray  # (3,) of the primitive cell in the supercell
    values: np.ndarray  # (primitive cell's atoms, supercell's atoms, 3, 3) eV/Å²


def interpolated(primitive: Atoms, known: Sequence[Constants], counts: np.ndarray) -> np.ndarray:
    """Return the `values` of the supercell with these `counts`."""
    size, wide = len(primitive), in_supercell(primitive, counts)
    points = [get_commensurate_points(np.diag(each.counts)) for each in known]
    matrices = [
        _phases(in_supercell(primitive, each.counts), own) @ each.values.reshape(size, size, -1, 9)
        for each, own in zip(known, points, strict=True)
    ]
    phases = _phases(wide, np.concatenate(points))
    vectors, images = wide.primitive.get_smallest_vectors()
    distances = np.linalg.norm(vectors[images[..., 1].T] @ primitive.cell.array, axis=2)
    deviations = np.maximum(distances, NEAREST).reshape(size, size, -1, 1) ** (-DECAY / 2)
    inverse = deviations * np.linalg.pinv(phases * deviations.swapaxes(2, 3), SAME_POINT)
    return (inverse @ np.concatenate(matrices, 2)).real.reshape(size, -1, 3, 3)


def _phases(supercell: Phonopy, points: np.ndarray) -> np.ndarray:
    """Return (atoms, atoms, points, copies) exp(2πi·q·r), from each atom to each copy of each other.

    Where several images of a copy are nearest, they share it.
    """
    vectors, images = supercell.primitive.get_smallest_vectors()
    counts, firsts = images.reshape(-1, 2).T
    means = np.add.reduceat(np.exp(2j * np.pi * vectors @ points.T), firsts) / counts[:, None]
    size = images.shape[1]
    return means.reshape(size, -1, size, len(points)).transpose(2, 0, 3, 1)
