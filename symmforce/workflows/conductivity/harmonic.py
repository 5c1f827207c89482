"""An ordered crystal at rest, and how far from harmonic its vibrations are."""

import numpy as np
from ase import Atoms

from symmforce.data.geometry import counts_for
from symmforce.dynamics.modes import Modes
from symmforce.inference.evaluator import Evaluator
from symmforce.options.conductivity import ConductivityOptions
from symmforce.options.declaring import CellFreedom
from symmforce.options.relaxation import CrystalOptions
from symmforce.workflows.properties.bench import Workbench
from symmforce.workflows.properties.symmetry import Symmetry
from symmforce.workflows.structures import moved_to

PROBED_ATOMS = 100  # The supercell that is probed has at least this many.
SAMPLES = 8
SMALL_SHARE = 1e-3  # The forces are harmonic at this share of a thermal move.
LONGEST_MOVE = 1.0  # Å. No mode of a sample moves an atom farther.
# The forces of a strongly anharmonic crystal differ from the harmonic ones by more than this share (Knoop,
# Purcell, Scheffler and Carbogno, Phys. Rev. Materials 4, 083809).
STRONGLY_ANHARMONIC = 0.4


def at_rest(bench: Workbench, primitive: Atoms, options: ConductivityOptions) -> Atoms:
    """Return the relaxed cell. Its axes and its symmetry stay, since the forces have that symmetry."""
    cell: CellFreedom | None = None if options.keep_cell else "full"
    return bench.relax("crystal", [primitive], cell, options.pressure)[0].atoms


def made_symmetric(crystal: Atoms) -> Atoms:
    """Return a primitive cell in the same axes, without the noise that a relaxation leaves."""
    return Symmetry.of(crystal, CrystalOptions.symprec, "the relaxed crystal").primitive_as_given


class Vibrating:
    """A supercell with its harmonic modes."""

    def __init__(self, evaluator: Evaluator, supercell: Atoms) -> None:
        self._evaluator = evaluator
        self.supercell = supercell
        self.modes = Modes.of(evaluator, supercell)

    @classmethod
    def of(cls, evaluator: Evaluator, primitive: Atoms) -> "Vibrating":
        return cls(evaluator, primitive.repeat(counts_for(primitive, PROBED_ATOMS)))

    def samples(self, temperature: float) -> list[Atoms]:
        """Draw structures from the harmonic crystal's classical ensemble."""
        rng = np.random.default_rng(0)
        moves = (self.modes.thermal_move(temperature, rng, LONGEST_MOVE) for _ in range(SAMPLES))
        return [moved_to(self.supercell, self.supercell.positions + move) for move in moves]

    def anharmonicity(self, temperature: float) -> float:
        """Return the RMS of the forces' anharmonic part in those samples, over that of the forces."""
        sites, at_rest = self.supercell.positions, self._evaluator.of(self.supercell).forces
        forces, harmonic = [], []
        for sample in self.samples(temperature):
            forces.append(self._evaluator.of(sample).forces)
            slightly = moved_to(sample, sites + SMALL_SHARE * (sample.positions - sites))
            harmonic.append((self._evaluator.of(slightly).forces - at_rest) / SMALL_SHARE)
        return float(np.linalg.norm(np.subtract(forces, harmonic)) / np.linalg.norm(forces))
