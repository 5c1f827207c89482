"""The phonons and the expansion, by phonopy's displacements with the teacher and the model.

Forces between far atoms, as in an ionic crystal, are beyond a local model. So the answer's force constants
are the model's in its wide supercell, plus what the model misses of the teacher's in small ones. They are
then the teacher's at those cells' wave vectors. Between those, half of the correction counts as unknown.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms, units
from phonopy import Phonopy

from symmforce.dynamics.modes import HBAR, TERAHERTZ, WAVENUMBERS, Modes
from symmforce.inference.evaluator import Evaluator
from symmforce.teachers.query import Query
from symmforce.training.pins import Pin
from symmforce.workflows.learn.checking import SHARE, WAVENUMBER, Checking, Finding
from symmforce.workflows.learn.crystal.interpolation import Constants, interpolated, wave_vectors
from symmforce.workflows.learn.crystal.mechanics import Mechanics
from symmforce.workflows.properties.crystal import COMPRESSED, EXPANDED
from symmforce.workflows.properties.mechanics import EquationOfState
from symmforce.workflows.properties.phonons import Phonons, for_phonopy

MOVE = 0.02  # Å
SYMPREC = 1e-3  # Å
TEMPERATURE = 300.0  # The expansion is checked at this many K.
UNKNOWN = 0.5  # of a correction
SMALL_GRUNEISEN = 0.3  # A smaller parameter is a difference of parts that are about this large.

# A pin holds the forces to the first share of the largest, and the mean of ω² to the second.
FORCE_SHARE = 0.002
MEAN_SHARE = 2e-4


class Displacements:
    """The supercells of a crystal in which one atom is moved, as far as its symmetry needs them."""

    def __init__(self, task: Checking, base: Atoms, counts: np.ndarray, figure: str, part: str) -> None:
        self._task = task
        self._counts = counts
        self._phonopy = Phonopy(
            for_phonopy(base), np.diag(counts), primitive_matrix=np.eye(3), symprec=SYMPREC
        )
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
        teachers, own = self._constants()
        return self._frequencies_of(teachers), self._frequencies_of(own)

    def missed(self) -> Constants:
        """Return the teacher's force constants less the model's."""
        return Constants(self._counts, np.subtract(*self._constants()))

    def _constants(self) -> tuple[np.ndarray, np.ndarray]:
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
        frequencies = self._phonopy.run_qpoints(wave_vectors(self._counts)).frequencies
        translations = np.argsort(abs(frequencies[0]))[:3]
        return np.delete(frequencies, translations)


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
    """`counts` of the primitive cell make the supercell."""

    def __init__(self, task: Checking, counts: np.ndarray) -> None:
        self._task = task
        self._counts = counts
        self._known: list[tuple[Atoms, list[Displacements]]] = []  # the model's cells, and what corrects each

    def forget(self) -> None:
        self._known = []

    def corrected(self, evaluator: Evaluator, primitive: Atoms, counts: np.ndarray) -> Phonons:
        """Return the phonons of the reviewed cell that is this one, but for its origin and its axes."""
        lengths = primitive.cell.lengths()
        for atoms, moves in self._known:
            if len(atoms) == len(primitive) and np.allclose(atoms.cell.lengths(), lengths, atol=SYMPREC):
                correction = interpolated(atoms, [each.missed() for each in moves], counts)
                return Phonons(evaluator, atoms, counts, correction=correction)
        return Phonons(evaluator, primitive, counts)

    def phonons(self, base: Atoms, relaxed: Atoms) -> Iterator[Finding]:
        supercells, labelled = {"a": self._counts}, []
        if (self._counts % (even := np.minimum(2, self._counts))).any():  # It lacks the zone's boundary.
            supercells["b"] = even
        for part, counts in supercells.items():
            moves = Displacements(self._task, base, counts, "phonons", part)
            finding = Finding("phonons", ["phonons", "heat_capacity"], self._task.lacking_of(moves.probes))
            if not finding.requests:
                labelled.append(moves)
                teachers, own = WAVENUMBERS * np.array(moves.frequencies())
                limits = np.maximum(WAVENUMBER, SHARE * abs(teachers))
                calls = f"displacements in {len(moves.probes[0])} atoms"
                finding.check = self._task.within_all(UNKNOWN * (own - teachers), limits, "cm⁻¹", calls)
            yield finding
        if len(labelled) == len(supercells):
            self._known.append((relaxed, labelled))

    def expansion(self, mechanics: Mechanics, state: EquationOfState) -> Finding:
        """The expansion goes with Grüneisen's parameter, −d ln ω / d ln V, averaged with the modes' heats."""
        bases = [mechanics.point_of(state, index) for index in (EXPANDED, COMPRESSED)]
        moves = [
            Displacements(self._task, base, self._counts, "expansion", part)
            for base, part in zip(bases, "ab", strict=True)
        ]
        probes = [probe for each in moves for probe in each.probes]
        finding = Finding("expansion", ["thermal_expansion"], self._task.lacking_of(probes))
        if self._known:  # The expansion is a difference, so all three volumes are corrected alike.
            _, (central, *others) = self._known[0]
            for index, own in zip((EXPANDED, COMPRESSED), moves, strict=True):
                nearest = central if finding.requests else own
                self._known.append((state.minima[index].atoms, [nearest, *others]))
        if finding.requests:
            return finding
        expanded, compressed = (np.array(each.frequencies()) for each in moves)
        if (
            min(expanded[1].min(), compressed[1].min()) <= 0
            and min(expanded[0].min(), compressed[0].min()) <= 0
        ):
            return Finding("expansion", [])  # The teacher has no expansion either.
        heats = _heats(TERAHERTZ * abs(compressed[0]))
        slopes = np.log(abs(compressed / expanded)) / np.log(bases[0].cell.volume / bases[1].cell.volume)
        teachers, own = slopes @ heats / heats.sum()
        share = UNKNOWN * (own - teachers) / max(abs(teachers), SMALL_GRUNEISEN)
        calls = f"displacements in {len(probes[0])} atoms at two volumes"
        finding.check = self._task.within(100 * share, 100 * SHARE, "%", calls)
        return finding
