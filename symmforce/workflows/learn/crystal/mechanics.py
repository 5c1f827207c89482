"""Checks of the lattice, the elastic constants and the equation of state, by primitive cells' stresses."""

import numpy as np
from ase import Atoms, units
from numpy.polynomial import Polynomial

from symmforce.dynamics.modes import Modes
from symmforce.model.strain import as_matrix
from symmforce.teachers.query import Query
from symmforce.training.pins import STRAINS, virial_of
from symmforce.workflows.learn.checking import SHARE, Checking, Finding
from symmforce.workflows.properties.mechanics import EquationOfState, elastic_constants, is_stable
from symmforce.workflows.properties.results import MODULI
from symmforce.workflows.properties.symmetry import Symmetry
from symmforce.workflows.structures import moved_to

STRAIN = 0.01  # A DFT code's noise would show at a smaller one.
LATTICE = 0.001  # The lattice passes within this strain.
# Labels that are built on one lattice serve for another within this strain, and within these Å.
SAME_STRAIN = 0.003
SAME_PLACE = 0.02
SMALL_CONSTANT = 0.2  # A constant C_ij counts as no smaller than this share of √(C_ii·C_jj).
STATE_POINTS = 0, 2, 5, 8  # These points of the equation of state are labelled.
FIRST_STRETCHES = 1.024, 1.007, 0.986, 0.972  # They lie near these factors on the lengths.


def is_same_lattice(one: Atoms, other: Atoms) -> bool:
    deformation = np.linalg.solve(one.cell.array, other.cell.array)
    moves = other.positions - one.positions @ deformation
    return bool(abs(deformation - np.eye(3)).max() < SAME_STRAIN and abs(moves).max() < SAME_PLACE)


class Mechanics:
    def __init__(self, task: Checking, symmetry: Symmetry) -> None:
        self._task = task
        self._start = symmetry.primitive
        self._strains = _distinct_strains(symmetry)

    def seeds(self, base: Atoms) -> list[Query]:
        stretched = [_strained(base, (stretch - 1) * np.eye(3)) for stretch in FIRST_STRETCHES]
        return [
            self._probe(base, "lattice", 0, base),
            *self._strain_probes(base),
            *(self._probe(each, "state", k, each) for k, each in zip(STATE_POINTS, stretched, strict=True)),
        ]

    def reference(self, base: Atoms) -> Query | None:
        """Return the label of the lattice."""
        return self._task.latest.get(self._probe(base, "lattice", 0, base).subject)

    def lattice(self, base: Atoms, is_relaxed: bool) -> Finding:
        task = self._task
        finding = Finding("lattice", ["lattice", "conventional_cell", "density"])
        self._elastic = elastic_constants(task.bench, base)
        if not (label := self.reference(base)):
            finding.requests.append(self._probe(base, "lattice", 0, base))
        elif is_relaxed:
            strain = np.linalg.pinv(self._elastic) @ self._stress_miss(label)[0]
            finding.check = task.within(100 * abs(strain).max(), 100 * LATTICE, "%", "the stress")
        return finding

    def elastic(self, base: Atoms) -> Finding:
        task, probes = self._task, self._strain_probes(base)
        finding = Finding("elastic", ["elastic", "standard_elastic", *MODULI], task.lacking_of(probes))
        if not finding.requests:
            misses = np.array([self._stress_miss(task.latest[probe.subject]) for probe in probes])
            errors, unknown = abs(misses[::2] - misses[1::2]).swapaxes(0, 1) / (2 * STRAIN)
            diagonal = abs(self._elastic.diagonal())
            sizes = np.maximum(abs(self._elastic), SMALL_CONSTANT * np.sqrt(np.outer(diagonal, diagonal)))
            sizes = sizes[self._strains]
            is_far = (unknown > SHARE * sizes / 2).any(1).repeat(2)
            finding.requests = [probe for probe, far in zip(probes, is_far, strict=True) if far]
            shares = (errors + unknown) / sizes
        if finding.requests:  # The atoms are put where the model relaxes them to.
            for probe, minimum in zip(
                finding.requests, task.bench.relax("elastic", finding.requests), strict=True
            ):
                if abs(minimum.atoms.positions - probe.positions).max() < 10 * SAME_PLACE:
                    probe.positions = minimum.atoms.positions
        else:
            finding.check = task.within(100 * shares.max(), 100 * SHARE, "%", f"{len(probes)} strains")
        return finding

    def state(self, relaxed: Atoms) -> EquationOfState | None:
        """Return the model's equation of state, if the crystal has one."""
        if not is_stable(self._elastic):
            return None
        return EquationOfState.of(self._task.bench, relaxed, 1 / np.linalg.inv(self._elastic)[:3, :3].sum())

    def equation_of_state(self, base: Atoms, state: EquationOfState) -> Finding:
        """Fit the teacher's pressures and the model's alike, and compare the two fits."""
        task = self._task
        points = [self.point_of(state, index) for index in STATE_POINTS]
        probes = [self._probe(each, "state", k, each) for k, each in zip(STATE_POINTS, points, strict=True)]
        probes = [probe for probe in probes if not task.setting.is_unphysical(probe)]
        finding = Finding("state", ["equation_of_state"], task.lacking_of(probes))
        if finding.requests or len(probes) < len(points) or not (center := self.reference(base)):
            return finding
        labels = [center, *(task.latest[probe.subject] for probe in probes)]
        volumes = np.array([label.cell.volume for label in labels])
        own = np.array([-self._stress(label)[:3].mean() for label in labels])
        misses = np.array([-self._stress_miss(label)[0][:3].mean() for label in labels])
        ratios = np.divide(_birch_murnaghan(volumes, own + misses), _birch_murnaghan(volumes, own))
        limits = 100 * SHARE * np.array([1, 2])  # The modulus's slope is a third derivative.
        finding.check = task.within_all(100 * (ratios - 1), limits, "%", f"{len(labels)} pressures")
        return finding

    def point_of(self, state: EquationOfState, index: int) -> Atoms:
        def is_near(one: Atoms, other: Atoms) -> bool:
            return is_same_lattice(one, moved_to(one, *_halfway(one, other)))

        return self._task.base(f"state {index}", state.minima[index].atoms, is_near)

    def _strain_probes(self, base: Atoms) -> list[Query]:
        return [
            self._probe(
                _strained(base, sign * STRAIN * STRAINS[index]), "elastic", f"e{sign * (index + 1)}", base
            )
            for index in self._strains
            for sign in (1, -1)
        ]

    def _probe(self, atoms: Atoms, figure: str, part: object, base: Atoms) -> Query:
        """All primitive cells get one fine mesh, since a change of mesh would swamp a small strain."""
        probe = self._task.probe(atoms, figure, part, base)
        probe.needs_stress = True
        if kspacing := self._task.setting.resolution.get("fine_kspacing"):
            probe.kspacing = kspacing
            probe.mesh_cell = self._start.cell.array.ravel()
        return probe

    def _stress(self, atoms: Atoms) -> np.ndarray:
        """Return the model's in GPa."""
        return self._task.bench.evaluator.of(atoms).strain_gradients.sum(0) / atoms.cell.volume / units.GPa

    def _stress_miss(self, label: Query) -> tuple[np.ndarray, np.ndarray]:
        """Return the teacher's GPa over the model's once the atoms have relaxed, and how much is unknown."""
        evaluator = self._task.bench.evaluator
        modes, here = Modes.of(evaluator, label), self._stress(label)
        teachers, own = (
            self._stress(moved_to(label, label.positions + modes.trusted_step(forces, 0))) - here
            for forces in (label.forces, evaluator.of(label).forces)
        )
        return virial_of(label) / label.cell.volume / units.GPa + teachers - here - own, teachers / 2


def _halfway(one: Atoms, other: Atoms) -> tuple[np.ndarray, np.ndarray]:
    return (one.positions + other.positions) / 2, (one.cell.array + other.cell.array) / 2


def _strained(crystal: Atoms, strain: np.ndarray) -> Atoms:
    atoms = crystal.copy()
    atoms.set_cell(crystal.cell.array @ (np.eye(3) + strain), scale_atoms=True)
    return atoms


def _distinct_strains(symmetry: Symmetry) -> list[int]:
    """Return the Voigt indices of strains whose images under the symmetry span all six."""
    turns = symmetry.turns()
    chosen, images = list[int](), np.zeros((0, 9))
    for index, strain in enumerate(as_matrix(np.eye(6))):
        more = np.vstack([images, (turns @ strain @ turns.swapaxes(1, 2)).reshape(-1, 9)])
        if not chosen or np.linalg.matrix_rank(more, 1e-3) > np.linalg.matrix_rank(images, 1e-3):
            chosen, images = [*chosen, index], more
    return chosen


def _birch_murnaghan(volumes: np.ndarray, pressures: np.ndarray) -> tuple[float, float]:
    """Return B and dB/dP at the first volume. With x = volume^(-2/3), dE/dx is a parabola."""
    x = volumes ** (-2 / 3)
    slope = Polynomial.fit(x, 1.5 * pressures * x**-2.5, 2)
    second, third = slope.deriv()(x[0]), slope.deriv(2)(x[0])
    return 4 / 9 * second * x[0] ** 3.5, 4 + 2 / 3 * x[0] * third / second
