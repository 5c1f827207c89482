"""Telling from a run's frames whether it is still its crystal, another one, or a liquid."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
from ase import Atoms

LONGEST_WAVE_VECTOR = 2.2  # times 2π over the atoms' spacing, which takes in the first Bragg peaks
PEAKS = 12  # of the crystal, that are followed
# A wave's intensity is 1 if all atoms scatter in phase, and about 1/atoms in a liquid.
KEPT_SHARE = 0.15  # A hot crystal keeps more than this of its peaks' intensity.
ORDERED = 10.0  # over the atoms. A liquid's mean intensity stays below that, at every wave vector.
BRAGG_PEAK = 0.3  # Only a lattice gives a wave this intensity.
FLOW = 0.25  # A liquid's atoms move farther during a run than this share of the spacing's square.
RESHAPED = 0.07  # A shear of the cell beyond this is a change of phase.


class State(StrEnum):
    CRYSTAL = "crystal"
    OTHER_CRYSTAL = "another crystal"
    LIQUID = "liquid"


class Order:
    """For cells that began as this `crystal`, or as its melt."""

    def __init__(self, crystal: Atoms) -> None:
        self._cell = crystal.cell.array.copy()
        limit = LONGEST_WAVE_VECTOR / spacing_of(crystal)
        self._counts = counts = (limit * crystal.cell.lengths()).astype(int)
        indices = np.indices(2 * counts + 1).reshape(3, -1).T - counts
        indices = indices[len(indices) // 2 + 1 :]  # The other half mirrors these.
        self._indices = indices[np.linalg.norm(indices @ crystal.cell.reciprocal(), axis=1) < limit]
        ideal = self._intensities([crystal])
        lengths = np.linalg.norm(self._indices @ crystal.cell.reciprocal(), axis=1)
        self._peaks = np.lexsort((lengths, -ideal.round(2)))[:PEAKS]  # Heat weakens the longest waves least.
        self._peaks = self._peaks[ideal[self._peaks] > ideal.max() / 4]
        self.strongest = float(ideal.max())
        self._ideal = ideal[self._peaks].mean()

    def state_of(self, frames: Sequence[Atoms]) -> State:
        """The frames should lie far enough apart for a liquid to have changed between them."""
        intensities, atoms = self._intensities(frames), len(frames[0])
        if intensities[self._peaks].mean() > max(KEPT_SHARE * self._ideal, ORDERED / 2 / atoms):
            cell = np.mean([frame.cell.array for frame in frames], 0)
            stretches = np.linalg.svd(np.linalg.solve(self._cell, cell), compute_uv=False)
            return State.CRYSTAL if np.ptp(np.log(stretches)) < 2 * RESHAPED else State.OTHER_CRYSTAL
        return (
            State.LIQUID
            if intensities.max() < ORDERED * (1 + 2 / len(frames)) / atoms
            else State.OTHER_CRYSTAL
        )

    def _intensities(self, frames: Sequence[Atoms]) -> np.ndarray:
        """A wave is a product of one along each axis, so its sum over the atoms is a matrix product."""
        intensities = np.zeros(len(self._indices))
        for frame in frames:
            x, y, z = (
                np.exp(2j * np.pi * np.outer(np.arange(-count, count + 1), fractions))
                for count, fractions in zip(self._counts, frame.get_scaled_positions().T, strict=True)
            )
            amplitudes = np.array([(wave * y) @ z.T for wave in x]) / len(frame)
            intensities += abs(amplitudes[tuple((self._indices + self._counts).T)]) ** 2
        return intensities / len(frames)


def has_lattice(atoms: Atoms) -> bool:
    """Say whether one frame has a Bragg peak."""
    return Order(atoms).strongest > BRAGG_PEAK


def has_flowed(start: Atoms, mean_square_move: float) -> bool:
    """Say whether the atoms have left their places, as a liquid's do and a glass's do not."""
    return bool(mean_square_move > FLOW * spacing_of(start) ** 2)


def spacing_of(atoms: Atoms) -> float:
    """Å, the side of a cube that holds one atom."""
    return (atoms.cell.volume / len(atoms)) ** (1 / 3)
