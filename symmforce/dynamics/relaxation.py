"""The nearest minima of many structures at once, by L-BFGS in their positions and their cells."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from ase import Atoms, units
from numpy.typing import ArrayLike

from symmforce.dynamics.start import free_directions
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.moving import MovingStructures
from symmforce.model.outputs import Outputs
from symmforce.model.strain import as_matrix, strain_modes
from symmforce.options.relaxation import RelaxOptions

# This many atoms are relaxed together. On a CPU, their edges then stay in the cache.
GROUP_ATOMS = {"cpu": 2000, "cuda": 50_000}
MEMORY = 20  # steps that the Hessian is estimated from
FIRST_STIFFNESS = 30.0  # eV/Å², before any step has shown the true one
LONGEST_MOVE = 0.2  # Å, in one step
LARGEST_STRAIN = 0.03  # in one step
CELL_LENGTH = 2.0  # Å. A strain counts as a move of this, times √atoms, which makes both about as stiff.
ENERGY_NOISE = 2e-5  # eV, times √atoms. A step that raises the enthalpy by more is tried again, shorter.


@dataclass(frozen=True)
class Minimum:
    atoms: Atoms
    outputs: Outputs[np.ndarray]
    steps: int
    residual: float  # the largest force or virial per atom that is left
    converged: bool


def minimize(
    evaluator: Evaluator,
    structures: Sequence[tuple[str, Atoms]],
    settings: RelaxOptions,
    pressures: ArrayLike = 0.0,
    reach: float = math.inf,
) -> list[Minimum]:
    """Relax the structures, each of which comes after its location and may have its own pressure in GPa.

    A structure stops on its way down once an atom has moved over `reach` Å.
    """
    minima = dict(minima_as_found(evaluator, structures, settings, pressures, reach))
    return [minima[index] for index in range(len(structures))]


def minima_as_found(
    evaluator: Evaluator,
    structures: Sequence[tuple[str, Atoms]],
    settings: RelaxOptions,
    pressures: ArrayLike,
    reach: float = math.inf,
) -> Iterator[tuple[int, Minimum]]:
    """Yield (index, minimum) as each structure of `minimize` finishes."""
    pressures = np.broadcast_to(np.asarray(pressures) * units.GPa, len(structures))
    alike = defaultdict(list)
    for index, (_, atoms) in enumerate(structures):
        alike[len(atoms), atoms.pbc.sum()].append(index)
    most = GROUP_ATOMS[evaluator.compute.device.type]
    for (size, _), members in alike.items():
        for group in np.array_split(members, min(len(members), math.ceil(len(members) * size / most))):
            landscape = _Landscape(
                evaluator, [structures[index] for index in group], settings, pressures[group]
            )
            for row, minimum in _descend(landscape, settings, reach):
                yield int(group[row]), minimum


class _Landscape:
    """The enthalpies of structures of one size. Each has a row of coordinates (u, ξ), which stand for

    positions = u·D        cell = first cell·D        D = 1 + Σ_k ξ_k·mode_k
    """

    def __init__(
        self,
        evaluator: Evaluator,
        structures: Sequence[tuple[str, Atoms]],
        settings: RelaxOptions,
        pressures: np.ndarray,
    ) -> None:
        self.starts = starts = [atoms for _, atoms in structures]
        self.size = len(starts[0])
        self._forces = MovingStructures(evaluator, structures)
        self._cells = np.array([atoms.cell.array for atoms in starts])
        self._free = np.array([free_directions(atoms) for atoms in starts])
        self._length = CELL_LENGTH * math.sqrt(self.size)
        modes = [
            strain_modes(atoms.cell.array, atoms.pbc & bool(settings.freedom), settings.freedom or "")
            for atoms in starts
        ]
        self._modes = np.array(modes) / self._length
        self._pressures = pressures
        positions = np.array([atoms.positions.ravel() for atoms in starts])
        self.first_coordinates = np.concatenate([positions, np.zeros(self._modes.shape[:2])], 1)

    def geometry(
        self, rows: np.ndarray, coordinates: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The positions, the cells and the deformations D."""
        u, strains = self._split(coordinates)
        deformations = np.eye(3) + np.einsum("sk,skab->sab", strains, self._modes[rows])
        return u @ deformations, self._cells[rows] @ deformations, deformations

    def __call__(self, rows: np.ndarray, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, Outputs]:
        """The enthalpies, their gradients, and the model's outputs."""
        positions, cells, deformations = self.geometry(rows, coordinates)
        outputs = self._forces(rows, positions, cells)
        work = self._pressures[rows] * abs(np.linalg.det(cells))
        virials = as_matrix(outputs.strain_gradients.sum(1)) + work[:, None, None] * np.eye(3)
        transposed = deformations.transpose(0, 2, 1)
        by_position = -(outputs.forces @ transposed) * self._free[rows]
        by_strain = np.einsum("skab,sab->sk", self._modes[rows], np.linalg.solve(transposed, virials))
        gradients = np.concatenate([by_position.reshape(len(rows), -1), by_strain], 1)
        return outputs.energies.sum(1) + work, gradients, outputs

    def residuals(self, rows: np.ndarray, outputs: Outputs, gradients: np.ndarray) -> np.ndarray:
        """The largest force, or else the length of the virial per atom along the modes, if that is more."""
        forces = np.linalg.norm(outputs.forces * self._free[rows], axis=2).max(1)
        return np.maximum(
            forces, np.linalg.norm(self._split(gradients)[1], axis=1) * self._length / self.size
        )

    def longest_moves(self, steps: np.ndarray) -> np.ndarray:
        """Return the Å that each step takes its farthest atom."""
        return np.linalg.norm(self._split(steps)[0], axis=2).max(1)

    def shortened(self, steps: np.ndarray) -> np.ndarray:
        _, strains = self._split(steps)
        longest = self.longest_moves(steps) / LONGEST_MOVE
        largest = np.linalg.norm(strains, axis=1) / (self._length * LARGEST_STRAIN)
        return steps / np.maximum(1, np.maximum(longest, largest))[:, None]

    def _split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows[:, : 3 * self.size].reshape(len(rows), self.size, 3), rows[:, 3 * self.size :]


class _InverseHessians:
    """L-BFGS's estimates (Nocedal, 1980). A step that shows no positive curvature only lengthens the next."""

    def __init__(self, count: int) -> None:
        self._compliances = np.full((count, 1), 1 / FIRST_STIFFNESS)
        self._history: deque[list[np.ndarray]] = deque(maxlen=MEMORY)

    def learn(self, rows: np.ndarray, steps: np.ndarray, changes: np.ndarray) -> None:
        """From steps and the changes that they made to the gradients."""
        curvatures = _dot(steps, changes)
        is_convex = curvatures > 0
        weights = is_convex / np.where(is_convex, curvatures, 1)
        found = curvatures / np.where(is_convex, _dot(changes, changes), 1)
        self._compliances[rows] = np.where(is_convex, found, np.minimum(2 * self._compliances[rows], 1e3))
        self._history.append(
            [np.zeros((len(self._compliances), part.shape[1])) for part in (steps, changes, weights)]
        )
        for whole, part in zip(self._history[-1], (steps, changes, weights), strict=True):
            whole[rows] = part

    def times(self, rows: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        history = [[whole[rows] for whole in entry] for entry in self._history]
        result, shares = gradients.copy(), []
        for steps, changes, weights in reversed(history):
            shares.append(weights * _dot(steps, result))
            result -= shares[-1] * changes
        result *= self._compliances[rows]
        for steps, changes, weights in history:
            result += (shares.pop() - weights * _dot(changes, result)) * steps
        return result


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("sn,sn->s", a, b)[:, None]


def _descend(landscape: _Landscape, settings: RelaxOptions, reach: float) -> Iterator[tuple[int, Minimum]]:
    coordinates = landscape.first_coordinates.copy()
    everyone = np.arange(len(coordinates))
    enthalpies, gradients, outputs = landscape(everyone, coordinates)
    residuals = landscape.residuals(everyone, outputs, gradients)
    hessians = _InverseHessians(len(everyone))
    caution = np.ones((len(everyone), 1))
    calls = 0 * everyone
    rows = everyone
    while True:
        is_done = ~(residuals[rows] > settings.fmax) | (calls[rows] == settings.steps)
        is_done |= landscape.longest_moves(coordinates[rows] - landscape.first_coordinates[rows]) > reach
        done, rows = rows[is_done], rows[~is_done]
        if len(done):
            for row, positions, cell, _ in zip(
                done, *landscape.geometry(done, coordinates[done]), strict=True
            ):
                atoms = landscape.starts[row].copy()
                residual = float(residuals[row])
                atoms.positions, atoms.cell = positions, cell
                found = outputs.map(itemgetter(row))
                yield row, Minimum(atoms, found, int(calls[row]), residual, residual <= settings.fmax)
        if not len(rows):
            return
        calls[rows] += 1
        steps = caution[rows] * landscape.shortened(-hessians.times(rows, gradients[rows]))
        new_enthalpies, new_gradients, new_outputs = landscape(rows, coordinates[rows] + steps)
        is_sound = np.isfinite(new_enthalpies) & np.isfinite(new_gradients).all(1)
        hessians.learn(rows[is_sound], steps[is_sound], (new_gradients - gradients[rows])[is_sound])
        fell = is_sound & (new_enthalpies < enthalpies[rows] + ENERGY_NOISE * math.sqrt(landscape.size))
        caution[rows] = np.where(fell[:, None], 1, caution[rows] / 2)
        moved = rows[fell]
        coordinates[moved] += steps[fell]
        enthalpies[moved], gradients[moved] = new_enthalpies[fell], new_gradients[fell]
        residuals[moved] = landscape.residuals(rows, new_outputs, new_gradients)[fell]
        for name, values in vars(outputs).items():
            values[moved] = getattr(new_outputs, name)[fell]
