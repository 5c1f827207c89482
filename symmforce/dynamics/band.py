"""The climbing-image nudged elastic band (Henkelman and Jónsson 2000), with all images in one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy.spatial.distance import pdist

from symmforce.data.bonds import bond_order
from symmforce.data.geometry import superposed
from symmforce.dynamics.start import free_directions, is_free_molecule
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.moving import MovingStructures

SPRING = 1.0  # eV/Å², between neighbouring images
MAX_STEPS, LONGEST_MOVE = 1000, 0.1  # and in Å, in one step
# The first path's highest image says little about the saddle. So it climbs only once the forces across the
# path are below SETTLED, or after MOST_BEFORE_CLIMBING steps.
SETTLED = 0.3  # eV/Å
MOST_BEFORE_CLIMBING = 200
LOOSER = 3.0  # The images beside the highest only show the way, so they may keep this many times its force.
# A molecule turns a long way at little cost, and then reacts within a short one. To keep images in that part,
# a whole bond that changes counts as this many Å of the path.
BOND_LENGTH = 6.0
FIRST_TIMESTEP, LONGEST_TIMESTEP, FIRST_TURN = 0.1, 1.0, 0.1  # of FIRE, for atoms of unit mass


@dataclass(frozen=True)
class Band:
    images: list[Atoms]  # with the two ends
    converged: bool
    energies: np.ndarray  # eV, of each image


def climb(evaluator: Evaluator, path: Sequence[Atoms], fmax: float, reach: float = np.inf) -> Band:
    """The ends stay. It gives up once an atom is `reach` Å from its first place."""
    structures = MovingStructures(evaluator, [("an image of the path", atoms) for atoms in path])
    first = np.array([atoms.positions for atoms in path])
    positions = first.copy()
    cells = np.array([atoms.cell.array for atoms in path])
    rows, free = np.arange(len(path)), free_directions(path[0])
    may_turn = is_free_molecule(path[0])
    energies = structures(rows, positions, cells).energies.sum(1)
    optimizer, climbs, converged = _Fire(), False, False
    for step in range(MAX_STEPS):
        outputs = structures(rows[1:-1], positions[1:-1], cells[1:-1])
        energies[1:-1] = outputs.energies.sum(1)
        segments = _segments(positions, may_turn)
        lengths = np.linalg.norm(segments.reshape(len(segments), 2, -1), axis=2)
        if may_turn:
            changes = BOND_LENGTH * _bond_changes(positions, path[0].numbers)
            lengths = np.hypot(lengths, np.column_stack([changes[:-1], changes[1:]]))
        forces = _nudged(segments, lengths, energies, outputs.forces * free, climbs)
        residuals = np.linalg.norm(forces, axis=2).max(1)
        largest = residuals.max()
        converged = climbs and residuals[energies[1:-1].argmax()] < fmax and largest < LOOSER * fmax
        climbs = climbs or largest < max(SETTLED, fmax) or step > MOST_BEFORE_CLIMBING
        if (
            converged
            or not np.isfinite(energies).all()
            or np.linalg.norm(positions - first, axis=2).max() > reach
        ):
            break
        positions[1:-1] += optimizer.step(forces * free)
    if may_turn:
        for row in rows[1:]:
            positions[row] = superposed(positions[row], positions[row - 1])
    images = [atoms.copy() for atoms in path]
    for atoms, moved in zip(images, positions, strict=True):
        atoms.positions = moved
    return Band(images, bool(converged), energies)


def _segments(positions: np.ndarray, may_turn: bool) -> np.ndarray:
    """(inner images, 2, atoms, 3) the steps to each image and from it. A molecule's turning is no step."""
    before, own, after = positions[:-2], positions[1:-1], positions[2:]
    if may_turn:
        before, after = superposed(before, own), superposed(after, own)
    return np.stack([own - before, after - own], 1)


def _bond_changes(positions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(images - 1,) how much the bonds change from each image to the next."""
    radii = np.add(*(covalent_radii[numbers[ends]] for ends in np.triu_indices(len(numbers), 1)))
    return np.linalg.norm(np.diff([bond_order(pdist(each) / radii) for each in positions], axis=0), axis=1)


def _nudged(
    segments: np.ndarray, lengths: np.ndarray, energies: np.ndarray, forces: np.ndarray, climbs: bool
) -> np.ndarray:
    """The forces across the path, with the springs' along it. The highest image is pushed up the path."""
    nudged, top = np.empty_like(forces), energies[1:-1].argmax()
    for k, force in enumerate(forces):
        behind, ahead = segments[k]
        tangent = _tangent(behind, ahead, *np.nan_to_num(np.diff(energies[k : k + 3])))
        along = np.vdot(force, tangent)
        spring = SPRING * (lengths[k, 1] - lengths[k, 0])
        nudged[k] = force + tangent * (-2 * along if climbs and k == top else spring - along)
    return nudged


def _tangent(behind: np.ndarray, ahead: np.ndarray, rise_behind: float, rise_ahead: float) -> np.ndarray:
    """The tangent points along the segment that leads uphill, and turns smoothly at an extremum."""
    if rise_behind * rise_ahead > 0:
        tangent = ahead if rise_ahead > 0 else behind
    else:
        less, more = np.sort(np.abs([rise_behind, rise_ahead])) + 1e-12
        tangent = (
            more * ahead + less * behind if rise_behind + rise_ahead > 0 else less * ahead + more * behind
        )
    return tangent / np.linalg.norm(tangent)


class _Fire:
    """Damped dynamics (Bitzek and others, 2006). It needs no energy, and the nudged forces have none."""

    def __init__(self) -> None:
        self._velocities = np.zeros(())
        self._timestep = FIRST_TIMESTEP
        self._turn = FIRST_TURN
        self._downhill = 0

    def step(self, forces: np.ndarray) -> np.ndarray:
        velocities = self._velocities
        if (velocities * forces).sum() >= 0:
            direction = forces / (np.linalg.norm(forces) or 1)
            velocities = (1 - self._turn) * velocities + self._turn * np.linalg.norm(velocities) * direction
            self._downhill += 1
            if self._downhill > 5:
                self._timestep = min(1.1 * self._timestep, LONGEST_TIMESTEP)
                self._turn *= 0.99
        else:
            velocities, self._turn, self._downhill = 0 * velocities, FIRST_TURN, 0
            self._timestep /= 2
        self._velocities = velocities + self._timestep * forces
        move = self._timestep * self._velocities
        return move / max(1, np.linalg.norm(move, axis=2).max() / LONGEST_MOVE)
