"""An ideal gas's thermochemistry: a rigid rotor with harmonic modes, in which nearly free groups turn.

A torsion whose barrier is below kT has less entropy than its harmonic mode, which has no bound as that mode
softens. It is counted as a classical rotor in its potential (Pitzer and Gwinn 1942).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from scipy.linalg import null_space

from symmforce.data.electrons import likely_state
from symmforce.dynamics.band import climb
from symmforce.dynamics.modes import HBAR, Modes, log_rotations
from symmforce.inference.evaluator import Evaluator
from symmforce.workflows.properties.topology import Torsion

STANDARD_PRESSURE = 101_325.0 * units.Pascal
ANGLES = np.linspace(0, 2 * np.pi, 26)  # of a turn. No symmetry of a rotor makes 25 steps coincide.
RIGID_EXCESS = 4.0  # A turn that lets nothing else relax has up to this many times the true barrier.
FMAX = 0.01  # eV/Å, of the relaxed turn


class Rotor(NamedTuple):
    torsion: Torsion
    energies: np.ndarray  # eV above the minimum, at even steps of a whole turn


def whole_turn(atoms: Atoms, torsion: Torsion) -> list[Atoms]:
    return [torsion.turned(atoms, angle) for angle in ANGLES]


def free_rotors(
    evaluator: Evaluator, minimum: Atoms, torsions: Sequence[Torsion], temperature: float
) -> list[Rotor]:
    """Return those of the torsions whose barrier is below kT."""

    def energies_of(path: Sequence[Atoms]) -> np.ndarray:
        energies = np.array([each.energy for each in evaluator(evaluator.prepare(a, "a turn") for a in path)])
        return energies[:-1] - energies[0]

    thermal_energy, found = units.kB * temperature, []
    for torsion in torsions:
        path = whole_turn(minimum, torsion)
        if torsion.is_rigid or not np.ptp(energies := energies_of(path)) < RIGID_EXCESS * thermal_energy:
            continue
        if np.ptp(energies) > thermal_energy / RIGID_EXCESS:
            energies = energies_of(climb(evaluator, path, FMAX).images)
        if np.ptp(energies) < thermal_energy:
            found.append(Rotor(torsion, energies))
    return found


class Thermochemistry(NamedTuple):
    """eV, and eV/K, without the potential energy."""

    zero_point_energy: float
    enthalpy: float
    entropy: float
    free_energy: float

    @classmethod
    def of(
        cls, atoms: Atoms, modes: Modes, rotors: Sequence[Rotor], symmetry_number: int, temperature: float
    ) -> "Thermochemistry":
        thermal_energy, masses = units.kB * temperature, atoms.get_masses()
        # Times a mass, this is one over a wavelength squared.
        per_mass = thermal_energy / (2 * math.pi * HBAR**2)
        log_sum = 1.5 * math.log(per_mass * masses.sum()) + math.log(thermal_energy / STANDARD_PRESSURE)
        log_sum += log_rotations(atoms, len(modes.squares), thermal_energy)
        log_sum += math.log(likely_state(atoms).multiplicity / symmetry_number)
        # Each translation and rotation holds kT/2, and the gas's volume kT.
        heat = (3 * len(atoms) - len(modes.squares) + len(rotors)) / 2 + 1

        # The normal coordinates leave out the whole molecule's motion, so these give the reduced moments.
        twists = np.zeros((len(rotors), len(modes.squares)))
        for twist, (torsion, energies) in zip(twists, rotors, strict=True):
            arms = (atoms.positions - atoms.positions[torsion.ends[1]]) * torsion.turns[:, None]
            twist[:] = np.tensordot(modes.vectors, masses[:, None] * np.cross(torsion.axis(atoms), arms), 2)
            weights = np.exp(-energies / thermal_energy)
            log_sum += math.log(2 * math.pi * math.sqrt(per_mass) * weights.mean())
            heat += np.average(energies, weights=weights) / thermal_energy
        log_sum += np.linalg.slogdet(twists @ twists.T)[1] / 2

        others = null_space(twists) if rotors else np.eye(len(modes.squares))
        quanta = HBAR * np.sqrt(np.linalg.eigvalsh(others.T * modes.stiffnesses @ others)) / thermal_energy
        log_sum -= np.sum(quanta / 2 + np.log(-np.expm1(-quanta)))
        heat += np.sum(quanta / (2 * np.tanh(quanta / 2)))
        zero_point_energy, enthalpy = thermal_energy * quanta.sum() / 2, thermal_energy * heat
        return cls(zero_point_energy, enthalpy, units.kB * (heat + log_sum), -thermal_energy * log_sum)
