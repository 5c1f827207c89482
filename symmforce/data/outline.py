"""What a model file keeps of a training structure: enough to make up similar ones, and no coordinates."""

from typing import Any

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from symmforce.data.electrons import declared_state
from symmforce.data.neighbors import find_neighbors

BOND_LENGTH = 1.2  # times the sum of the covalent radii
MAX_MOLECULE_ATOMS = 200  # A larger structure is outlined as a piece of bulk.
DENSITY_RADIUS = 5.0  # Å. The density comes from the neighbours within it, so vacuum does not count.

# It has the atomic `numbers`, whether the structure is `periodic`, and its charge and spin as `info`.
# A molecule has `bonds` as pairs of indices, and any other structure its `volume` per atom in Å³.
Outline = dict[str, Any]


def outline_of(atoms: Atoms) -> Outline:
    center, neighbor, vectors = find_neighbors(atoms, DENSITY_RADIUS)
    state = {name: value for name, value in declared_state(atoms).items() if np.isfinite(value)}
    outline = {"periodic": bool(atoms.pbc.any()), "info": state}
    radii = covalent_radii[atoms.numbers]
    is_bond = np.linalg.norm(vectors, axis=1) < BOND_LENGTH * (radii[center] + radii[neighbor])
    sees_images = not np.allclose(vectors, atoms.positions[neighbor] - atoms.positions[center], atol=1e-3)
    if len(atoms) <= MAX_MOLECULE_ATOMS and not sees_images:
        bonds = np.stack([center, neighbor], 1)[is_bond & (center < neighbor)]
        return outline | {"numbers": atoms.numbers.tolist(), "bonds": sorted(bonds.tolist())}
    within_ball = 1 + np.median(np.bincount(center, minlength=len(atoms)))
    volume = 4 / 3 * np.pi * DENSITY_RADIUS**3 / within_ball
    if atoms.pbc.all() and atoms.cell.volume / len(atoms) < 1.25 * volume:  # The cell has no vacuum.
        volume = atoms.cell.volume / len(atoms)
    return outline | {"numbers": sorted(atoms.numbers.tolist()), "volume": round(float(volume), 1)}
