"""Normal modes from the analytic Hessian, and Newton's method on them for a minimum or a saddle."""

import math
from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from scipy.linalg import null_space

from symmforce.data.geometry import filled_directions
from symmforce.dynamics.start import free_directions, is_free_molecule
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.hessian import hessian
from symmforce.model.outputs import Outputs

TERAHERTZ = 2 * math.pi / (1000 * units.fs)  # as an angular frequency in ASE's units
HBAR = units._hbar * units.J * units.second
WAVENUMBERS = 1e12 / (100 * units._c)  # cm⁻¹ in a THz
SOFTEST = 0.1  # THz. A mode that is imaginary by less is flat, and a step takes a softer one as this stiff.
TRUSTED_MOVE = 0.1  # Å in one step
STALE_MOVE = 0.002  # Å. After a longer move, the modes are found again.
MAX_HESSIANS, STEPS_PER_HESSIAN = 30, 20


@dataclass(frozen=True)
class Modes:
    """The vibrations of a structure, without the translations and rotations that it is free to make."""

    squares: np.ndarray  # (modes,) ω² in ASE's units, rising
    vectors: np.ndarray  # (modes, atoms, 3) each atom's move for a unit of the normal coordinate

    @classmethod
    def of(cls, evaluator: Evaluator, atoms: Atoms, active: np.ndarray | None = None) -> "Modes":
        """`active` may mark the only atoms that move."""
        free = free_directions(atoms) & (True if active is None else active[:, None])
        rows = np.flatnonzero(free.any(1))
        matrix = hessian(evaluator.model, atoms, evaluator.compute, of_atoms=rows)
        roots = np.sqrt(atoms.get_masses())[:, None] * np.ones(3)
        matrix = matrix[free[rows].ravel()][:, free.ravel()] / np.outer(roots[free], roots[free])
        basis = null_space(_rigid_motions(atoms) * roots.ravel(), 1e-3) if free.all() else np.eye(len(matrix))
        squares, columns = np.linalg.eigh(basis.T @ matrix @ basis)
        vectors = np.zeros((len(squares), len(atoms), 3))
        vectors[:, free] = (basis @ columns).T / roots[free]
        return cls(squares, vectors)

    @property
    def frequencies(self) -> np.ndarray:
        """THz, and negative where they are imaginary."""
        return np.sign(self.squares) * np.sqrt(abs(self.squares)) / TERAHERTZ

    @property
    def imaginary(self) -> int:
        return int((self.frequencies < -SOFTEST).sum())

    @property
    def stiffnesses(self) -> np.ndarray:
        """|ω²|, kept away from zero."""
        return np.maximum(abs(self.squares), (SOFTEST * TERAHERTZ) ** 2)

    def step(self, forces: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Newton's step, uphill along the first `order` modes, and the energy in eV that each mode gains."""
        along = np.tensordot(self.vectors, forces, 2)
        coordinates = np.where(np.arange(len(along)) < order, -along, along) / self.stiffnesses
        return np.tensordot(coordinates, self.vectors, 1), -along * coordinates / 2

    def trusted_step(self, forces: np.ndarray, order: int) -> np.ndarray:
        return _trusted(self.step(forces, order)[0])

    def trusted_gain(self, forces: np.ndarray) -> float:
        """Return the eV, below zero, that relaxing brings. A flat mode counts as far as it is trusted."""
        along = abs(np.tensordot(self.vectors, forces, 2))
        farthest = 3 * TRUSTED_MOVE / np.linalg.norm(self.vectors, axis=2).max(1)
        return -float(along @ np.minimum(along / self.stiffnesses, farthest)) / 2

    def thermal_move(self, temperature: float, rng: np.random.Generator, longest: float = 0.15) -> np.ndarray:
        """(atoms, 3) a classical sample, in which no mode's deviation moves an atom over `longest` Å."""
        reach = np.linalg.norm(self.vectors, axis=2).max(1)
        deviations = np.minimum(np.sqrt(units.kB * temperature / self.stiffnesses), longest / reach)
        return np.tensordot(rng.normal(size=len(reach)) * deviations, self.vectors, 1)


def _rigid_motions(atoms: Atoms) -> np.ndarray:
    """(motions, 3·atoms) the translations, and the rotations of a molecule or a wire, each of about 1 Å."""
    is_filled = filled_directions(atoms)
    axes = np.eye(3) if not is_filled.any() else atoms.cell.array[is_filled & (is_filled.sum() == 1)]
    arms = atoms.positions - atoms.get_center_of_mass()
    arms /= max(1.0, abs(arms).max())
    rotations = [np.cross(axis / np.linalg.norm(axis), arms) for axis in axes]
    return np.reshape([*np.tile(np.eye(3)[:, None], (1, len(atoms), 1)), *rotations], (-1, 3 * len(atoms)))


def log_rotations(atoms: Atoms, modes: int, thermal_energy: float) -> float:
    """Return the logarithm of a free molecule's rotational partition function, with labelled atoms.

    The number of its `modes` tells whether it is linear.
    """
    turns = 3 * len(atoms) - 3 - modes if is_free_molecule(atoms) else 0
    if turns not in (2, 3):
        return 0.0
    sums = 2 * atoms.get_moments_of_inertia() * thermal_energy / HBAR**2
    return math.log(sums.max()) if turns == 2 else math.log(math.pi * sums.prod()) / 2


@dataclass(frozen=True)
class StationaryPoint:
    atoms: Atoms
    outputs: Outputs[np.ndarray]
    modes: Modes
    error: float  # eV, what Newton's method still expects of the energy
    converged: bool  # and with as many imaginary modes as were asked for

    def stepped(self, other: Evaluator, order: int) -> Atoms:
        """Return the same point of a similar model, which lies one of Newton's steps away."""
        atoms = self.atoms.copy()
        atoms.positions += self.modes.trusted_step(other.of(atoms).forces, order)
        return atoms


def refine(
    evaluator: Evaluator, start: Atoms, order: int, precision: float, active: np.ndarray | None = None
) -> StationaryPoint:
    """Return the nearby minimum or, for an `order` of 1, saddle. `precision` is in eV.

    Symmetry may hold a structure on a ridge, so it is pushed along any imaginary mode that is too many.
    """
    atoms = start.copy()
    longest = TRUSTED_MOVE
    for _ in range(MAX_HESSIANS):
        modes = Modes.of(evaluator, atoms, active)
        before = atoms.positions.copy()
        if is_pushed := modes.imaginary > order:
            surplus = modes.vectors[order]
            downhill = math.copysign(1e3, np.vdot(surplus, evaluator.of(atoms).forces))
            atoms.positions += _trusted(downhill * surplus)
            # A straight push stretches bonds that should turn, and they would pull it back. So it is held.
            modes = Modes(np.delete(modes.squares, order), np.delete(modes.vectors, order, 0))
        last_error, last_step = math.inf, np.zeros_like(before)
        for _ in range(STEPS_PER_HESSIAN):
            outputs = evaluator.of(atoms)
            step, gains = modes.step(outputs.forces, order)
            error = float(abs(gains).sum())
            if error <= precision or error > last_error:
                break
            step = _trusted(step, longest)
            if np.linalg.norm(step + last_step) < np.linalg.norm(step) / 2:  # It would undo the last one.
                longest = np.linalg.norm(step, axis=1).max() / 2
                step /= 2
            elif np.vdot(step, last_step) > 0:  # The swinging is over.
                longest = min(2 * longest, TRUSTED_MOVE)
            atoms.positions += step
            last_error, last_step = error, step
        is_fresh = not is_pushed and np.linalg.norm(atoms.positions - before, axis=1).max() < STALE_MOVE
        if error <= precision and is_fresh:
            return StationaryPoint(atoms, outputs, modes, error, modes.imaginary == order)
    return StationaryPoint(atoms, evaluator.of(atoms), Modes.of(evaluator, atoms, active), error, False)


def _trusted(step: np.ndarray, longest: float = TRUSTED_MOVE) -> np.ndarray:
    return step / max(1, np.linalg.norm(step, axis=1).max(initial=0) / longest)
