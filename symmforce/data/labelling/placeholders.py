"""Zeros that stand where a format demands a value and its writer had none."""

import numpy as np
from ase import Atoms
from ase.neighborlist import natural_cutoffs, neighbor_list

from symmforce.data.labelling.candidates import Findings

_BOND_LENGTH = 1.3  # times the sum of the covalent radii
_IMBALANCE = 1e-3  # in 1/Å; rounded positions leave less than this around a symmetric site


def drop_zero_placeholders(findings: Findings, atoms: Atoms) -> list[str]:
    """Remove forces of exactly 0 that cannot be true, and any other zero label beside them. Name those."""
    forces = findings.chosen.get("forces")
    if forces is None or forces.value.any() or _is_balanced(atoms):
        return []
    zeros = [label for label, candidate in findings.chosen.items() if not candidate.value.any()]
    for label in zeros:
        del findings.chosen[label]
    return zeros


def _is_balanced(atoms: Atoms) -> bool:
    """Whether the bonds of every atom cancel, as in a perfect crystal or among atoms that are far apart."""
    centers, vectors = neighbor_list("iD", atoms, natural_cutoffs(atoms, _BOND_LENGTH))
    squares = np.square(vectors).sum(axis=1, keepdims=True)
    pull = np.zeros((len(atoms), 3))
    np.add.at(pull, centers, vectors / squares.clip(min=1e-12))
    return bool(np.abs(pull).max() < _IMBALANCE)
