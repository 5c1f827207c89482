"""Gaussian's log.

Gaussian computes in a standard orientation of its own, but prints the forces in the axes of the input.
"""

import numpy as np
from ase.units import Bohr, Debye, Hartree

from symmforce.data.formats.outputs.scanner import Scanner, integers, on, reals, table
from symmforce.data.formats.outputs.steps import GHOST_ATOMS, UNCONVERGED

EXCITED_GRADIENT = "whose energy and forces are an excited state's"
OTHER_AXES = (
    "with forces in other axes than the positions (run Gaussian with NoSymm or Geom=PrintInputOrient)"
)
DISPLACED = "with energies of displaced geometries"

_CELL_VECTOR = -2  # in place of an atomic number
_GHOST_TYPE = 1000
_ROW = r"(?:\d+ )?-?\d+ "
# Each of these lines ends with a total energy that replaces the one before it.
_FINAL_ENERGIES = (
    r"E2 ?= ?\S+ EUMP2 ?=",
    r"E2\(\S+\) ?= ?\S+ E\(\S+\) ?=",
    r"E\(2\)= ?\S+ E\(MP2\)=",
    r"E3= ?\S+ EUMP3=",
    r"E4\(\w+\)= ?\S+ UMP4\(\w+\)=",
    r"DEMP5 = ?\S+ MP5 =",
    r"Wavefunction amplitudes converged\. E\(\w+\)=",
    r"(?:CCSD|QCISD|BD)\(T\)= ?\S+D[-+]\d+$",
    r"ONIOM: extrapolated energy =",
    r"Counterpoise:? corrected energy =",
)


class Gaussian(Scanner):
    first_line = "Entering Gaussian System"
    last_line = "Normal termination of Gaussian"

    def reset(self) -> None:
        super().reset()
        self.typed: np.ndarray | None = None  # the input's own Cartesian coordinates
        self.has_failed = False  # whether the SCF that is running has given up
        self._forget_step()

    def _forget_step(self) -> None:
        self.standard: np.ndarray | None = None  # the positions in the standard orientation
        self.standard_forces: np.ndarray | None = None
        self.has_restored_axes = False
        self.excited_energy: float | None = None
        self.has_scf_density = True  # whether the dipole belongs to the method that gives the energy

    def end_step(self) -> None:
        super().end_step()
        self._forget_step()

    def complete_step(self) -> None:
        step = self.step
        if step.forces is not None and self.excited_energy is not None:
            step.energy = self.excited_energy
            step.remark = EXCITED_GRADIENT
            self.has_scf_density = False
        if not self.has_scf_density:
            step.dipole = None
        typed, self.typed = self.typed, None
        if self.standard is None:
            return
        if step.positions is None and typed is not None and _is_same_shape(typed, self.standard):
            step.positions = typed
        if self._has_kept_standard_axes():
            step.positions = self.standard
        elif step.positions is None:
            if step.forces is not None and self.standard_forces is None:
                step.fault = step.fault or OTHER_AXES
            step.positions, step.forces = self.standard, self.standard_forces
        elif step.dipole is not None and step.positions.shape == self.standard.shape:
            charge = self.job.info.get("charge", 0)
            step.dipole = _moved_dipole(step.dipole, charge, self.standard, step.positions)

    def _has_kept_standard_axes(self) -> bool:
        """Some methods, such as EOM-CCSD, never turn the forces back. The right axes show no torque."""
        step = self.step
        if self.has_restored_axes or step.forces is None or step.positions is None or self.standard is None:
            return False
        if not step.forces.shape == step.positions.shape == self.standard.shape:
            return False
        return _torque(self.standard, step.forces) < 0.1 * _torque(step.positions, step.forces)

    @on(r"\*+ Axes restored to original set")
    def _restored_axes(self, line: str) -> None:
        self.has_restored_axes = True

    @on(r"Charge = ?-?\d+ Multiplicity = ?\d+(?:$| in supermolecule| for low level calculation on real)")
    def _electrons(self, line: str) -> None:
        self.job.info["charge"], self.job.info["multiplicity"] = integers(line)
        rows = self.following(r"\S+ (?:-?\d )?(?:-?\d+\.\d* ?){3}$")
        self.typed = np.array([row.split()[-3:] for row in rows], float) if rows else None

    @on("(?:Input|Z-Matrix|Standard) orientation:")
    def _geometry(self, line: str) -> None:
        is_standard = line.startswith("Standard")
        if self.step.has_begun or not is_standard or self.standard is not None:
            self.end_step()
        rows = self.rows(_ROW)
        numbers = _atomic_numbers(rows)
        points = table(rows)
        self.job.numbers = numbers[numbers > 0].tolist()
        if any(integers(row)[2:] == [_GHOST_TYPE] for row in rows):
            self.step.fault = GHOST_ATOMS
        if is_standard:
            self.standard = points[numbers > 0]
        else:
            self.step.positions = points[numbers > 0]
        if not is_standard or self.step.positions is None:
            vectors = points[numbers == _CELL_VECTOR]
            self.job.cell = np.vstack([vectors, np.zeros((3 - len(vectors), 3))])
            self.job.pbc = [axis < len(vectors) for axis in range(3)]

    @on(">+ Convergence criterion not met")
    def _not_met(self, line: str) -> None:
        self.has_failed = True

    @on("Convergence failure")
    def _failure(self, line: str) -> None:
        self.begin_step()
        self.step.fault = UNCONVERGED

    @on(r"SCF Done:|Energy= ?\S+ NIter=")  # Older versions print the second for semi-empirical methods.
    def _scf_energy(self, line: str) -> None:
        if self.step.forces is not None:
            self.end_step()
        self.begin_step()
        # With SCF=XQC, a second attempt follows one that has failed.
        if self.step.fault in (None, UNCONVERGED):
            self.step.fault = UNCONVERGED if self.has_failed else None
        self.has_failed = False
        self.step.energy = reals(line.partition("=")[2], 1)[0] * Hartree

    @on("|".join(_FINAL_ENERGIES))
    def _final_energy(self, line: str) -> None:
        self.has_scf_density = False
        self.step.energy = reals(line.rpartition("=")[2], 1)[0] * Hartree

    @on(r"ITN= ?\d+ MaxIt= ?\d+ E=")
    def _casscf_iteration(self, line: str) -> None:
        self.begin_step()
        self.step.energy = reals(line)[0] * Hartree

    @on(r"DE\((?:Corr|CORR|CI)\)= ?\S+ E\(\w+\)=")
    def _correlated_iteration(self, line: str) -> None:
        self.has_scf_density = False
        self.step.energy = reals(line)[1] * Hartree

    @on(r"Total Energy, E\(")
    def _excited_state(self, line: str) -> None:
        self.excited_energy = reals(line)[-1] * Hartree

    @on("Original coordinates restored")
    def _numerical_derivatives(self, line: str) -> None:
        self.step.fault = DISPLACED

    @on(r"Dipole moment \(field-independent")
    def _dipole(self, line: str) -> None:
        values = self.next_line()
        if "*" not in values:
            self.step.dipole = np.array(reals(values)[:3]) * Debye

    @on("Forces in standard orientation")
    def _standard_forces(self, line: str) -> None:
        self.standard_forces = self._force_table()

    @on(r"Center Atomic Forces \(Hartrees/Bohr")
    def _forces(self, line: str) -> None:
        self.begin_step()
        self.step.forces = self._force_table()

    def _force_table(self) -> np.ndarray:
        rows = self.rows(_ROW)
        return table(rows)[_atomic_numbers(rows) > 0] * (Hartree / Bohr)


def _atomic_numbers(rows: list[str]) -> np.ndarray:
    """The second column. Rows of dummy atoms and of cell vectors may lack the first."""
    return np.array([integers(row)[:2][-1] for row in rows])


def _torque(positions: np.ndarray, forces: np.ndarray) -> float:
    return float(np.linalg.norm(np.cross(positions - positions.mean(0), forces).sum(0)))


def _is_same_shape(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    moved = (first - first.mean(0)) @ _rotation(first, second) + second.mean(0)
    return np.allclose(moved, second, rtol=0, atol=1e-4)


def _rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The orthogonal matrix that turns the rows of `source` best onto those of `target`, after centring."""
    left, _, right = np.linalg.svd((source - source.mean(0)).T @ (target - target.mean(0)))
    return left @ right


def _moved_dipole(dipole: np.ndarray, charge: float, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The dipole of the same molecule in another place. That of an ion also depends on the origin."""
    return (dipole - charge * source.mean(0)) @ _rotation(source, target) + charge * target.mean(0)
