"""Harmonic transition-state theory, and how sure the model is of its figures.

    classical rate = prefactor · exp(-barrier / kT)                  (Vineyard 1957)
    rate = tunnelling · kT/h · exp(-free energy barrier / kT)        (Eyring 1935)

The free energy has quantum oscillators, and the classical rotation of a free molecule.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from scipy.special import logsumexp

from symmforce.dynamics.modes import HBAR, TERAHERTZ, Modes, StationaryPoint, log_rotations
from symmforce.dynamics.start import free_directions
from symmforce.inference.committee import Committee
from symmforce.inference.evaluator import Evaluator

ORDERS = 0, 1, 0  # the imaginary modes of the first end, the saddle and the last end
# These rows take values at those three places to the forward barrier, the reverse one and the reaction.
DIFFERENCES = np.array([[-1, 1, 0], [0, 1, -1], [-1, 0, 1]])
MEMBER_ATOMS = 24  # This many vibrate for a member of the committee. The others' errors cancel in a ratio.
ECKART_POINTS = 20_000  # The transmission is summed over this many energies.


class Vibrations(NamedTuple):
    """The pairs are forward and reverse."""

    log_prefactors: np.ndarray  # of THz
    zero_point_corrections: np.ndarray  # eV
    free_energy_corrections: np.ndarray  # eV, with the zero-point energy
    imaginary_frequency: float  # THz

    @classmethod
    def of(cls, structures: Sequence[Atoms], modes: Sequence[Modes], temperature: float) -> "Vibrations":
        """Find them from the first end, the saddle and the last end."""
        thermal_energy, rows = units.kB * temperature, []
        for atoms, each, order in zip(structures, modes, ORDERS, strict=True):
            quanta = HBAR * np.sqrt(each.stiffnesses[order:]) / thermal_energy
            rotation = log_rotations(atoms, len(each.squares), thermal_energy)
            classical = np.log(quanta).sum() - rotation
            quantum = (quanta / 2 + np.log(-np.expm1(-quanta))).sum() - rotation
            rows.append([classical, quanta.sum() / 2, quantum])
        classical, zero_point, quantum = (np.array(rows[1]) - [rows[0], rows[2]]).T
        return cls(
            math.log(thermal_energy / (HBAR * TERAHERTZ)) - classical,
            thermal_energy * zero_point,
            thermal_energy * quantum,
            -modes[1].frequencies[0],
        )


def log_tunnelling(heights: np.ndarray, frequency: float, temperature: float) -> float:
    """Return the logarithm of the factor by which tunnelling speeds a thermal flux over an Eckart barrier.

    The `heights` are in eV from both sides, and the `frequency` is the top's in THz. The transmission is
    Eckart's (1930), in the form of Johnston and Heicklen (J. Phys. Chem. 66, 532).
    """
    if heights.min() <= 0 or frequency <= 0:
        return 0.0
    quantum, thermal_energy = HBAR * TERAHERTZ * frequency, units.kB * temperature
    edges = np.linspace(-heights.min(), 30 * thermal_energy, ECKART_POINTS + 1)
    energies = (edges[1:] + edges[:-1]) / 2  # above the top
    width = 4 * math.pi / (quantum * np.sum(heights**-0.5))
    a, b = width * np.sqrt(energies + heights[:, None])
    squared = width**2 * np.sqrt(heights).sum() ** 2 - math.pi**2  # This is d².
    # The transmission is 2·sinh(a)·sinh(b) / (cosh(a + b) + cosh(d)), and each term would overflow by itself.
    if squared > 0:
        log_cosh = np.logaddexp(math.sqrt(squared), -math.sqrt(squared))
        log_denominator = np.logaddexp(np.logaddexp(a + b, -a - b), log_cosh) - a - b
    else:
        log_denominator = np.log1p(np.exp(-2 * (a + b)) + 2 * math.cos(math.sqrt(-squared)) * np.exp(-a - b))
    log_transmission = np.log(np.expm1(-2 * a) * np.expm1(-2 * b)) - log_denominator
    step = (edges[1] - edges[0]) / thermal_energy
    return float(logsumexp(log_transmission - energies / thermal_energy) + math.log(step))


def nearest_atoms(path: Sequence[Atoms], count: int) -> np.ndarray:
    """Return a mask of the free atoms that lie nearest to those which move, at any of these images."""
    moves = np.linalg.norm(path[-1].positions - path[0].positions, axis=1)
    everyone = np.arange(len(moves))
    movers = np.flatnonzero(moves > moves.max() / 2)[:count]
    distances = np.min(
        [atoms.get_distances(mover, everyone, mic=True) for atoms in path for mover in movers], 0
    )
    distances[~free_directions(path[0]).any(1)] = math.inf
    return np.isin(everyone, np.argsort(distances, kind="stable")[:count])


def vibrations_errors(
    committee: Committee, points: Sequence[StationaryPoint], temperature: float
) -> Vibrations:
    """Return the committee's scatter in each figure. One Newton step finds each member's points."""
    active = nearest_atoms([point.atoms for point in points], MEMBER_ATOMS)

    def find(member: Evaluator) -> dict[str, Any]:
        structures = [point.stepped(member, order) for point, order in zip(points, ORDERS, strict=True)]
        modes = [Modes.of(member, atoms, active) for atoms in structures]
        return Vibrations.of(structures, modes, temperature)._asdict()

    return Vibrations(**committee.error_of(find, (point.atoms for point in points)))
