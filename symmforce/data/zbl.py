"""The screened repulsion of two nuclei, by Ziegler, Biersack and Littmark."""

import numpy as np
from ase.units import Bohr, Hartree

# The universal screening function is φ(x) = Σ amplitude · exp(-decay · x).
AMPLITUDES = 0.18175, 0.50986, 0.28022, 0.02817
DECAYS = 3.19980, 0.94229, 0.40290, 0.20162
SCREENING_LENGTH = 0.46850  # Å, divided by Z1^0.23 + Z2^0.23


def zbl_terms(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(2, pairs, 4) for pairs of atomic numbers: a in eV·Å and b in 1/Å, where V(r) = Σ a · exp(-b·r) / r."""
    amplitudes = np.outer(first * second, AMPLITUDES) * Hartree * Bohr
    decays = np.outer(first**0.23 + second**0.23, DECAYS) / SCREENING_LENGTH
    return np.stack([amplitudes, decays])


def zbl_energy_and_force(
    first: np.ndarray, second: np.ndarray, distance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    amplitudes, decays = zbl_terms(first, second)
    r = distance[:, None]
    terms = amplitudes * np.exp(-decays * r) / r
    return terms.sum(1), (terms * (decays + 1 / r)).sum(1)
