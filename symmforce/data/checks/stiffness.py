"""How stiff the bonds of labelled frames are, which shows the unit of their forces.

A bond's force constant k falls with about the fourth power of its length d (Badger's rule). So k·d⁴ is much
the same for a molecule, a salt and a metal. It is found by a least-squares fit of springs to the forces:

    F_i = Σ_j (tension[kind] + stiffness · factor[kind] · (r_ij - d[kind]) / d[kind]⁴) · r̂_ij
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols, covalent_radii

from symmforce.data.frame import Frame
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import InputError

LONGEST_BOND = 1.4  # times the sum of the covalent radii
SHELL_WIDTH = 1.25  # A bond is at most this many times as long as the shortest of one of its atoms.
TRANSITION_METALS = [*range(22, 30), *range(40, 48), *range(72, 80)]
METAL_FACTOR, HYDROGEN_FACTOR = 3.0, 1 / 3  # The rule misses these two kinds of bond by so much.
ENOUGH_ATOMS, MAX_FRAME_ATOMS = 1500, 10_000  # in all frames that are looked at, and in any one of them
MIN_FORCES = 5  # atoms for each kind of bond
MIN_EXPLAINED = 0.12  # of the forces' variance. Rigid molecules and relaxed crystals show no stiffness.


class Bonds(NamedTuple):
    """Each bond, once from either end."""

    atom: np.ndarray  # (bonds,)
    kind: np.ndarray  # (bonds,) a number for the pair of elements
    factor: np.ndarray  # (bonds,)
    vector: np.ndarray  # (bonds, 3) Å


def bond_stiffness(frames: Sequence[Frame]) -> float | None:
    """k·d⁴ in eV·Å², or None if the forces do not show it."""
    found, forces = [], np.zeros((0, 3))
    for frame in frames:
        if len(forces) < ENOUGH_ATOMS and frame.size <= MAX_FRAME_ATOMS:
            with suppress(InputError):  # Whoever uses the frame names that fault.
                found.append(_bonds_of(frame, first_atom=len(forces)))
                forces = np.concatenate([forces, frame.labels["forces"]])
    if not found:
        return None
    bonds = Bonds(*map(np.concatenate, zip(*found, strict=True)))
    kinds, kind = np.unique(bonds.kind, return_inverse=True)
    if not len(kinds) or len(forces) < MIN_FORCES * np.sqrt(len(kinds)):
        return None
    lengths = np.linalg.norm(bonds.vector, axis=1)
    directions = bonds.vector / lengths[:, None]
    usual = (np.bincount(kind, lengths) / np.bincount(kind))[kind]

    tensions = np.zeros((len(forces), len(kinds), 3))
    stretches = np.zeros_like(forces)
    np.add.at(tensions, (bonds.atom, kind), directions)
    np.add.at(stretches, bonds.atom, directions * (bonds.factor * (lengths - usual) / usual**4)[:, None])

    # Only what the tensions leave of the forces and of the springs tells the stiffness.
    columns = tensions.transpose(0, 2, 1).reshape(forces.size, -1)
    both = np.column_stack([stretches.ravel(), forces.ravel()])
    springs, forces = (both - columns @ np.linalg.lstsq(columns, both, rcond=1e-9)[0]).T
    overlap = float(springs @ forces)
    is_shown = overlap > 1e-9 and overlap**2 > MIN_EXPLAINED * (springs @ springs) * (forces @ forces)
    return overlap / float(springs @ springs) if is_shown else None


def _bonds_of(frame: Frame, first_atom: int) -> Bonds:
    numbers = frame.atoms.numbers
    radii = covalent_radii[numbers]
    center, neighbor, vectors = find_neighbors(frame.atoms, 2 * LONGEST_BOND * radii.max(), "ase")
    ratios = np.linalg.norm(vectors, axis=1) / (radii[center] + radii[neighbor])
    shortest = np.full(len(numbers), np.inf)
    np.minimum.at(shortest, center, ratios)
    limits = np.minimum(SHELL_WIDTH * np.maximum(shortest[center], shortest[neighbor]), LONGEST_BOND)
    center, neighbor, vectors = (values[ratios < limits] for values in (center, neighbor, vectors))
    lighter, heavier = np.sort([numbers[center], numbers[neighbor]], 0)
    is_metallic = np.isin([lighter, heavier], TRANSITION_METALS).all(0)
    factor = np.select([is_metallic, heavier == 1], [METAL_FACTOR, HYDROGEN_FACTOR], 1.0)
    return Bonds(first_atom + center, lighter * len(chemical_symbols) + heavier, factor, vectors)
