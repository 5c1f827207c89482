"""The phonons and the expansion, by phonopy's displacements with the teacher and the model.

Forces between far atoms are beyond a local model, and it may invent them. So the answer's force constants
are the teacher's in the small supercells, interpolated to a wide one. The model only takes them from the
labels' lattice to its own. Skewed cells test the interpolation at special points that the others lack.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from ase import Atoms, units
from phonopy import Phonopy
from phonopy.harmonic.dynmat_to_fc import get_commensurate_points

from symmforce.dynamics.modes import HBAR, TERAHERTZ, WAVENUMBERS, Modes
from symmforce.inference.evaluator import Evaluator
from symmforce.options.relaxation import CrystalOptions
from symmforce.teachers.query import Query
from symmforce.training.pins import Pin
from symmforce.workflows.learn.checking import SHARE, WAVENUMBER, Checking, Finding
from symmforce.workflows.learn.crystal.interpolation import Constants, interpolated
from symmforce.workflows.learn.crystal.mechanics import Mechanics
from symmforce.workflows.properties.crystal import COMPRESSED, EXPANDED
from symmforce.workflows.properties.mechanics import EquationOfState
from symmforce.workflows.properties.phonons import Phonons, constants_in, for_phonopy, in_supercell
from symmforce.workflows.properties.symmetry import Symmetry

MOVE = 0.02  # Å
SYMPREC = 1e-3  # Å
TEMPERATURE = 300.0  # The expansion is checked at this many K.
UNKNOWN = 0.5  # This share of the gap between the model and the teacher counts as a miss.
# A special point gets a cell of its own if that takes no more primitive cells and atoms than these.
MOST_COPIES = 4
MOST_ATOMS = 16
SMALL_GRUNEISEN = 0.3  # A smaller parameter is a difference of parts that are about this large.

# A pin holds the forces to the first share of the largest, and the mean of ω² to the second.
FORCE_SHARE = 0.002
MEAN_SHARE = 2e-4


class Displacements:
    """The supercells of a crystal in which one atom is moved, as far as its symmetry needs them."""

    def __init__(self, task: Checking, base: Atoms, matrix: np.ndarray, figure: str, part: str) -> None:
        """The columns of the `matrix` are the supercell's vectors, in those of the `base`."""
        self._task = task
        self.matrix = matrix
        self.points = get_commensurate_points(matrix)
        # Phonopy warns that a skewed supercell has less symmetry than its crystal.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self._phonopy = Phonopy(for_phonopy(base), matrix, primitive_matrix=np.eye(3), symprec=SYMPREC)
        self._phonopy.generate_displacements(distance=MOVE)
        cells = self._phonopy.supercell
        perfect = base[[cells.u2u_map[atom] for atom in cells.s2u_map]]
        perfect.cell = cells.cell
        self.probes = []
        for number, moved in enumerate(self._phonopy.supercells_with_displacements or ()):
            assert moved is not None
            perfect.positions = moved.positions
            self.probes.append(task.probe(perfect, figure, f"{part}{number}", base))

    def frequencies(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the teacher's THz and the model's, at the wave vectors that the supercell holds."""
        teachers, own = self.constants()
        return self._frequencies_of(teachers), self._frequencies_of(own)

    def constants(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the teacher's force constants, and the model's from the same displacements."""
        labels = [self._task.latest[probe.subject] for probe in self.probes]
        own = [self._task.bench.evaluator.of(label).forces for label in labels]
        return self._constants_of([label.forces for label in labels]), self._constants_of(own)

    def _constants_of(self, forces: Sequence[np.ndarray]) -> np.ndarray:
        self._phonopy.forces = np.array(forces)
        self._phonopy.produce_force_constants(calculate_full_force_constants=False)
        self._phonopy.symmetrize_force_constants(show_drift=False)
        return np.array(self._phonopy.force_constants)

    def _frequencies_of(self, constants: np.ndarray) -> np.ndarray:
        self._phonopy.force_constants = constants
        return _frequencies_at(self._phonopy, self.points)


def _frequencies_at(phonopy: Phonopy, points: np.ndarray) -> np.ndarray:
    """Return the THz of all modes but the translations. The first point is Γ."""
    frequencies = phonopy.run_qpoints(points).frequencies
    return np.delete(frequencies, np.argsort(abs(frequencies[0]))[:3])


def _corrected_constants(
    evaluator: Evaluator, primitive: Atoms, cells: Sequence[Displacements], counts: np.ndarray
) -> np.ndarray:
    """A model with charges knows the far forces, so only what it misses is interpolated."""
    missed = [Constants(each.matrix.diagonal(), np.subtract(*each.constants())) for each in cells]
    if evaluator.model.charges:
        own = constants_in(evaluator, in_supercell(primitive, counts))
        return own + interpolated(primitive, missed, counts)
    whole = [
        Constants(small, values + constants_in(evaluator, in_supercell(primitive, small)))
        for small, values in missed
    ]
    return interpolated(primitive, whole, counts)


def cells_of_other_points(primitive: Atoms, supercells: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Return the matrix of the smallest cell that holds each special point which these supercells lack.

    Its vectors are the shortest along which that wave repeats (Lloyd-Williams and Monserrat 2015).
    """
    steps = np.array(list(product(range(-MOST_COPIES, MOST_COPIES + 1), repeat=3)))
    steps = steps[np.argsort(np.linalg.norm(steps @ primitive.cell, axis=1).round(1), kind="stable")]
    copies, found = range(2, min(MOST_COPIES, MOST_ATOMS // len(primitive)) + 1), {}
    for name, point in primitive.cell.bandpath(npoints=0).special_points.items():
        is_held = any(_is_whole(counts * point).all() for counts in supercells)
        if not is_held and any(_is_whole(count * point).all() for count in copies):
            vectors = np.zeros((0, 3), int)
            for step in steps[_is_whole(steps @ point)]:
                if np.linalg.matrix_rank(more := np.vstack([vectors, step])) > len(vectors):
                    vectors = more
            found[name] = vectors.T * round(np.sign(np.linalg.det(vectors)))
    return found


def _is_whole(numbers: np.ndarray) -> np.ndarray:
    return abs(numbers - numbers.round()) < 1e-6


def pin_of_displacement(label: Query, evaluator: Evaluator) -> Pin:
    """Hold the forces, and more closely their part that gives the mean of ln ω, with each mode's heat."""
    modes = Modes.of(evaluator, label)
    weights = _heats(np.sqrt(modes.stiffnesses)) / modes.stiffnesses**2
    direction = np.tensordot(weights * np.tensordot(modes.vectors, label.forces, 2), modes.vectors, 1)
    work = float(np.vdot(direction, label.forces))
    return Pin(label, FORCE_SHARE * abs(label.forces).max(), energy=MEAN_SHARE * work, direction=direction)


def _heats(frequencies: np.ndarray) -> np.ndarray:
    """Return each mode's heat capacity in k, from its angular frequency in ASE's units."""
    halves = HBAR * frequencies / (2 * units.kB * TEMPERATURE)
    return (halves / np.sinh(halves)) ** 2


class Vibrations:
    """`counts` of the primitive cell make the supercell. Small cells hold wave vectors that it lacks."""

    def __init__(self, task: Checking, symmetry: Symmetry, counts: np.ndarray) -> None:
        self._task = task
        self._wide = symmetry.supercell_counts(CrystalOptions.supercell)
        supercells = {"a": counts}
        if (counts % (even := np.minimum(2, counts))).any():  # It lacks the zone's boundary.
            supercells["b"] = even
        self._supercells = {part: np.diag(each) for part, each in supercells.items()}
        self._skewed_cells = cells_of_other_points(symmetry.primitive, list(supercells.values()))
        self._known: list[tuple[Atoms, list[Displacements]]] = []  # the model's cells, and what corrects each

    def forget(self) -> None:
        self._known = []

    def corrected(self, evaluator: Evaluator, primitive: Atoms, counts: np.ndarray) -> Phonons:
        """Return the phonons of the reviewed cell that is this one, but for its origin and its axes."""
        lengths = primitive.cell.lengths()
        for atoms, moves in self._known:
            if len(atoms) == len(primitive) and np.allclose(atoms.cell.lengths(), lengths, atol=SYMPREC):
                constants = _corrected_constants(evaluator, atoms, moves, counts)
                return Phonons(evaluator, atoms, counts, constants=constants)
        return Phonons(evaluator, primitive, counts)

    def phonons(self, base: Atoms, relaxed: Atoms) -> Iterator[Finding]:
        cells = self._displacements(base, self._supercells, "phonons")
        is_known = not any(self._task.lacking_of(moves.probes) for moves in cells)
        skewed = self._displacements(base, self._skewed_cells, "phonons")
        if is_known:
            self._known.append((relaxed, cells))
        if is_known and any(not self._task.lacking_of(moves.probes) for moves in skewed):
            # The wide cell gets the constants of the answer, on the labels' lattice.
            wide = in_supercell(base, self._wide)
            wide.force_constants = _corrected_constants(self._task.bench.evaluator, base, cells, self._wide)
        for moves in (*cells, *skewed):
            finding = Finding("phonons", ["phonons", "heat_capacity"], self._task.lacking_of(moves.probes))
            if is_known and not finding.requests:
                teachers, own = moves.frequencies()
                misses = UNKNOWN * (own - teachers)
                if moves in skewed:
                    misses = _frequencies_at(wide, moves.points) - teachers
                limits = np.maximum(WAVENUMBER, SHARE * WAVENUMBERS * abs(teachers))
                calls = f"displacements in {len(moves.probes[0])} atoms"
                finding.check = self._task.within_all(WAVENUMBERS * misses, limits, "cm⁻¹", calls)
            yield finding

    def expansion(self, mechanics: Mechanics, state: EquationOfState) -> Finding:
        """The expansion goes with Grüneisen's parameter, −d ln ω / d ln V, averaged with the modes' heats."""
        bases = [mechanics.point_of(state, index) for index in (EXPANDED, COMPRESSED)]
        sides = [
            self._displacements(base, self._supercells, "expansion", side)
            for base, side in zip(bases, "+-", strict=True)
        ]
        probes = [probe for cells in sides for moves in cells for probe in moves.probes]
        finding = Finding("expansion", ["thermal_expansion"], self._task.lacking_of(probes))
        if self._known:  # The expansion is a difference, so all three volumes are corrected alike.
            _, central = self._known[0]
            for index, cells in zip((EXPANDED, COMPRESSED), sides, strict=True):
                self._known.append((state.minima[index].atoms, central if finding.requests else cells))
        if finding.requests:
            return finding
        shares, log_volumes = [], np.log(bases[0].cell.volume / bases[1].cell.volume)
        for pair in zip(*sides, strict=True):
            expanded, compressed = (np.array(moves.frequencies()) for moves in pair)
            if (np.minimum(expanded.min(1), compressed.min(1)) <= 0).all():
                return Finding("expansion", [])  # The teacher has no expansion either.
            heats = _heats(TERAHERTZ * abs(compressed[0]))
            teachers, model = np.log(abs(compressed / expanded)) / log_volumes @ heats / heats.sum()
            shares.append(UNKNOWN * abs(model - teachers) / max(abs(teachers), SMALL_GRUNEISEN))
        calls = f"displacements in {len(probes[0])} atoms at two volumes"
        finding.check = self._task.within(100 * float(np.mean(shares)), 100 * SHARE, "%", calls)
        return finding

    def _displacements(
        self, base: Atoms, matrices: dict[str, np.ndarray], figure: str, side: str = ""
    ) -> list[Displacements]:
        return [
            Displacements(self._task, base, matrix, figure, f"{side}{part}:")
            for part, matrix in matrices.items()
        ]
