"""Elastic constants, moduli and the equation of state."""

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress
from numpy.polynomial import Polynomial

from symmforce.dynamics.relaxation import Minimum, minimize
from symmforce.model.strain import as_matrix
from symmforce.options.relaxation import RelaxOptions
from symmforce.workflows.properties.bench import LOOSE, Workbench
from symmforce.workflows.properties.results import BirchMurnaghan

STRAIN = 0.005  # of the central differences
PRESSURES = np.linspace(-0.06, 0.1, 9)  # times the bulk modulus
TORN = 1.2  # A crystal that the tension swells by this factor has parted.
HALVINGS = 3  # of the tension, at most


def turned(elastic: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """The (6, 6) constants of the crystal once the rotation has acted on it."""
    of_stresses = full_3x3_to_voigt_6_stress(rotation @ voigt_6_to_full_3x3_stress(np.eye(6)) @ rotation.T)
    return of_stresses.T @ elastic @ of_stresses


def elastic_constants(bench: Workbench, crystal: Atoms) -> np.ndarray:
    """(6, 6) GPa in Voigt order and in the crystal's own axes, with the atoms relaxed at each strain."""
    strained = []
    for strain in np.concatenate([np.eye(6), -np.eye(6)]) * STRAIN * [1, 1, 1, 0.5, 0.5, 0.5]:
        strained.append(crystal.copy())
        strained[-1].set_cell(crystal.cell.array @ (np.eye(3) + as_matrix(strain)), scale_atoms=True)
    minima = bench.relax("elastic", strained)
    stresses = np.array([each.outputs.strain_gradients.sum(0) / each.atoms.cell.volume for each in minima])
    slopes = (stresses[:6] - stresses[6:]) / (2 * STRAIN * units.GPa)
    return (slopes + slopes.T) / 2


def is_stable(elastic: np.ndarray) -> bool:
    return bool(np.linalg.eigvalsh(elastic)[0] > 0)


def moduli(elastic: np.ndarray) -> tuple[float, float | None, float | None, float | None]:
    """The bulk, shear and Young's modulus and Poisson's ratio, as Hill's means of Voigt's and Reuss's bounds.

    An unstable crystal has only Voigt's bulk modulus.
    """
    if not is_stable(elastic):
        return elastic[:3, :3].sum() / 9, None, None, None

    def sums(matrix: np.ndarray) -> tuple[float, float, float]:
        normal = matrix[:3, :3].trace()
        return normal, (matrix[:3, :3].sum() - normal) / 2, matrix[3:, 3:].trace()

    normal, cross, shear = sums(elastic)
    voigt = np.array([(normal + 2 * cross) / 9, (normal - cross + 3 * shear) / 15])
    normal, cross, shear = sums(np.linalg.inv(elastic))
    reuss = np.array([1 / (normal + 2 * cross), 15 / (4 * normal - 4 * cross + 3 * shear)])
    bulk, shear = ((voigt + reuss) / 2).tolist()
    young, poisson = 9 * bulk * shear / (3 * bulk + shear), (3 * bulk - 2 * shear) / (6 * bulk + 2 * shear)
    return bulk, shear, young, poisson


def _bearable(bench: Workbench, crystal: Atoms, pressures: np.ndarray) -> np.ndarray:
    """Return the pressures with less tension, if the crystal's layers or molecules part under the first."""
    for _ in range(HALVINGS):
        options = RelaxOptions(LOOSE, "full")
        (stretched,) = minimize(bench.evaluator, [("the stretched crystal", crystal)], options, pressures[0])
        if stretched.atoms.cell.volume < TORN * crystal.cell.volume:
            break
        pressures = np.where(pressures < 0, pressures / 2, pressures)
    return pressures


@dataclass(frozen=True)
class EquationOfState:
    """Birch and Murnaghan's of the third order, whose energy is a cubic in volume^(-2/3). All is per atom."""

    minima: list[Minimum]  # at rising pressures, each with its cell's shape relaxed
    volumes: np.ndarray  # Å³
    energies: np.ndarray  # eV, above the lowest
    cubic: Polynomial

    @classmethod
    def of(cls, bench: Workbench, crystal: Atoms, bulk_modulus: float) -> "EquationOfState":
        pressures = _bearable(bench, crystal, bulk_modulus * PRESSURES)
        minima = bench.relax("equation_of_state", [crystal] * len(pressures), "full", pressures)
        volumes = np.array([minimum.atoms.cell.volume for minimum in minima]) / len(crystal)
        energies = np.array([minimum.outputs.energy for minimum in minima]) / len(crystal)
        energies -= energies.min()
        return cls(minima, volumes, energies, Polynomial.fit(volumes ** (-2 / 3), energies, 3))

    def energy(self, volumes: np.ndarray) -> np.ndarray:
        return self.cubic(volumes ** (-2 / 3))

    def results(self) -> BirchMurnaghan | None:
        """None if the fit has no minimum among the volumes."""
        low, high = self.cubic.domain
        second, third = self.cubic.deriv(2), self.cubic.deriv(3)
        roots = self.cubic.deriv().roots()
        for x in np.real(roots[np.isreal(roots)]).tolist():
            if low < x < high and second(x) > 0:
                modulus = 4 / 9 * second(x) * x**3.5 / units.GPa
                derivative = 4 + 2 / 3 * x * third(x) / second(x)
                fitted = self.energy(self.volumes)
                return BirchMurnaghan(x**-1.5, modulus, derivative, self.volumes, self.energies, fitted)
        return None
