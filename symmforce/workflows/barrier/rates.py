"""Harmonic transition-state theory (Vineyard 1957), and how sure the model is of its figures."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from symmforce.dynamics.modes import HBAR, TERAHERTZ, Modes, StationaryPoint
from symmforce.dynamics.start import free_directions
from symmforce.inference.committee import Committee, scatter
from symmforce.inference.evaluator import Evaluator

ORDERS = 0, 1, 0  # the imaginary modes of the first end, the saddle and the last end
MEMBER_ATOMS = 24  # that vibrate for a member of the committee. The others' errors cancel in a ratio.


class Vibrations(NamedTuple):
    """The pairs are forward and reverse."""

    log_prefactors: np.ndarray  # of THz
    zero_point_corrections: np.ndarray  # eV
    imaginary_frequency: float  # THz

    @classmethod
    def of(cls, structures: Sequence[Atoms], modes: Sequence[Modes]) -> "Vibrations":
        """From the first end, the saddle and the last end."""
        logs, zero_points = [], []
        for atoms, each, order in zip(structures, modes, ORDERS, strict=True):
            frequencies = np.sqrt(each.stiffnesses[order:]) / TERAHERTZ
            logs.append(np.log(frequencies).sum() - _log_rotations(atoms, len(each.squares)))
            zero_points.append(HBAR * TERAHERTZ * frequencies.sum() / 2)
        ends = [0, 2]
        return cls(
            np.take(logs, ends) - logs[1],
            zero_points[1] - np.take(zero_points, ends),
            -modes[1].frequencies[0],
        )


def _log_rotations(atoms: Atoms, modes: int) -> float:
    """The part of a free molecule's rotational partition function that depends on its shape."""
    if atoms.pbc.any() or not free_directions(atoms).all() or modes != 3 * len(atoms) - 6:
        return 0.0
    return float(np.log(atoms.get_moments_of_inertia()).sum()) / 2


def nearest_atoms(path: Sequence[Atoms], count: int) -> np.ndarray:
    """A mask of the free atoms that lie nearest to those which move, at any of these images."""
    moves = np.linalg.norm(path[-1].positions - path[0].positions, axis=1)
    everyone = np.arange(len(moves))
    movers = np.flatnonzero(moves > moves.max() / 2)[:count]
    distances = np.min(
        [atoms.get_distances(mover, everyone, mic=True) for atoms in path for mover in movers], 0
    )
    distances[~free_directions(path[0]).any(1)] = math.inf
    return np.isin(everyone, np.argsort(distances, kind="stable")[:count])


def vibrations_errors(
    evaluator: Evaluator, committee: Committee, points: Sequence[StationaryPoint]
) -> Vibrations:
    """Each member's points lie one of Newton's steps away."""
    active = nearest_atoms([point.atoms for point in points], MEMBER_ATOMS)
    found = []
    for member in (evaluator, *committee.members()):
        structures = [point.atoms.copy() for point in points]
        for atoms, point, order in zip(structures, points, ORDERS, strict=True):
            atoms.positions += point.modes.trusted_step(member.of(atoms).forces, order)
        found.append(Vibrations.of(structures, [Modes.of(member, atoms, active) for atoms in structures]))
    errors: list[Any] = [scatter(np.subtract(others, own)) for own, *others in zip(*found, strict=True)]
    return Vibrations(*errors)
