"""Checks of the vacancies and the surfaces, by the teacher's energy and forces at the model's minima."""

from collections.abc import Collection, Iterator

import numpy as np
from ase import Atoms
from ase.geometry import find_mic
from scipy.spatial import KDTree

from symmforce.options.relaxation import CrystalOptions
from symmforce.teachers.codes.code import BOX_VACUUM
from symmforce.teachers.query import Query
from symmforce.workflows.learn.checking import ENERGY, SHARE, Checking, Finding
from symmforce.workflows.learn.crystal.vibrations import Vibrations
from symmforce.workflows.properties.bench import LOOSE
from symmforce.workflows.properties.defects import JOULES_PER_SQUARE_METRE, RATTLE, slabs, with_vacancies
from symmforce.workflows.properties.symmetry import Symmetry, crystal_symmetry, smallest_cell
from symmforce.workflows.structures import moved_to, shaken

OTHER_CUTS = 1.15  # A cut whose energy is over this many times the best one's needs only a first label.

# From one label to the next, an atom moves as far as a spring of these eV/Å² would let it, within these Å.
SOFTEST = 1.0
SHORTEST_STEP = 0.1
LONGEST_STEP = 0.3

WIDE_STARTS = 3  # A vacancy in the answer's wider cell is relaxed from this many starts.
SAME_MOVES = 0.04  # Two shapes of it are one if their atoms have moved as far, within these Å.


class Defects:
    """A defect is first labelled as it is built, and then where the model relaxes it to."""

    def __init__(
        self, task: Checking, symmetry: Symmetry, counts: np.ndarray, vibrations: Vibrations
    ) -> None:
        self._task = task
        self._symmetry = symmetry
        self._counts = counts
        self._vibrations = vibrations

    def seeds(self, base: Atoms, wanted: Collection[str]) -> list[Query]:
        seeds = list(map(self._first, self._vacancies(base))) if "vacancies" in wanted else []
        return seeds + [slab for cuts in self._slabs(base, wanted).values() for slab in cuts]

    def reference_of(self, label: Query) -> Query | None:
        """Return the perfect crystal's label. A vacancy's has the same cell, so their k-points agree."""
        figure, _, base = label.subject.split("/")
        return self._task.latest.get(f"phonons/a0/{base}" if figure == "vacancies" else f"lattice/0/{base}")

    def review(self, base: Atoms, wanted: Collection[str]) -> Iterator[Finding]:
        if "vacancies" in wanted:
            if "phonons" not in wanted:
                yield Finding("vacancies", [], self._task.lacking_of([self._vibrations.reference(base)]))
            for site, probe in zip(self._symmetry.sites, self._vacancies(base), strict=True):
                yield self._vacancy(probe, site, base)
        for name, cuts in self._slabs(base, wanted).items():
            energies = np.array([self._excess(self._minimum(slab), base) / _area(slab) for slab in cuts])
            for slab, energy in zip(cuts, energies, strict=True):
                if energy <= energies.min() + (OTHER_CUTS - 1) * abs(energies.min()) or not self._is_seen(
                    slab
                ):
                    unit = 2 * _area(slab) * JOULES_PER_SQUARE_METRE
                    yield self._finding(slab, base, [f"surfaces.{name}"], unit, "J/m²", "the slab")

    def _first(self, vacancy: Query) -> Query:
        """A shaken cell teaches more, and costs no more, since a vacancy's cell has no symmetry anyway."""
        return Query.of(shaken(vacancy, 0.0, False, self._task.setting.rng))

    def _vacancy(self, ideal: Query, site: int, base: Atoms) -> Finding:
        """The answer is of a wider cell, where the model must not relax it to a shape that no label has."""
        figures = ["vacancy_energy", "vacancies"]
        if not self._is_seen(ideal):
            return Finding("vacancies", figures, [self._first(ideal)])
        places = ideal.positions.copy()
        finding = self._finding(ideal, base, figures, 1e-3, "meV", f"a cell of {len(ideal)} atoms")
        if finding.requests or not finding.check:
            return finding
        (perfect,) = with_vacancies(base.repeat(self._counts), [site], rattle=0)
        (wide,) = with_vacancies(
            base.repeat(self._symmetry.supercell_counts(CrystalOptions.supercell)), [site], rattle=0
        )
        starts = [
            moved_to(
                wide, wide.positions + np.random.default_rng(seed).normal(0, 2 * RATTLE, wide.positions.shape)
            )
            for seed in range(WIDE_STARTS)
        ]
        lowest = min(map(self._minimum, starts), key=lambda atoms: self._excess(atoms, base))
        gap = self._excess(lowest, base) - self._excess(self._minimum(moved_to(ideal, places)), base)
        if 1000 * abs(gap) < finding.check.limit:
            return finding
        around = find_mic(perfect.positions - base.positions[site], perfect.cell)[0]
        widely = find_mic(wide.positions - base.positions[site], wide.cell)[0]
        moves = (lowest.positions - wide.positions)[KDTree(widely).query(around)[1]]
        ideal.positions = _towards(
            self._task.lowest[ideal.subject].positions, perfect.positions + moves, LONGEST_STEP
        )
        shapes = [
            _lengths(label.positions - perfect.positions)
            for label in self._task.labels
            if label.subject == ideal.subject
        ]
        is_new = abs(shapes - _lengths(ideal.positions - perfect.positions)).max(1).min() > SAME_MOVES
        return Finding("vacancies", figures, [ideal]) if is_new else finding

    def _finding(
        self, ideal: Query, base: Atoms, figures: list[str], unit: float, name: str, calls: str
    ) -> Finding:
        """`unit` is the eV in the unit of this `name`."""
        task = self._task
        finding = Finding(ideal.subject.partition("/")[0], figures)
        if not self._is_seen(ideal):
            finding.requests.append(ideal)
            return finding
        label, minimum = task.lowest.get(ideal.subject), self._minimum(ideal)
        if label:
            miss, unknown = task.energy_miss(label)
            nearest = self._minimum(label)
            elsewhere = self._excess(nearest, base) - self._excess(minimum, base)
            # A compound's vacancy has no energy of its own, so the limit goes with the mean of all.
            limit = (
                max(ENERGY, SHARE * abs(self._excess(minimum, base)))
                if len(set(base.numbers)) == 1
                else 2 * ENERGY
            )
            unknown += abs(elsewhere)
            if task.within(unknown, limit / 2, "", "").passed:
                if reference := self.reference_of(label):
                    gap = reference.energy - task.bench.evaluator.of(reference).energy
                    miss = abs(miss - gap * len(label) / len(reference)) + unknown
                    finding.check = task.within(miss / unit, limit / unit, name, calls)
                return finding
            if abs(elsewhere) < limit / 4:  # The symmetry may give the same minimum in several places.
                minimum = nearest
        origin = ideal if label is None else label
        # A model may fall into a hole that its few labels leave, so the teacher's forces limit the step.
        reach = (
            LONGEST_STEP
            if label is None
            else np.clip(abs(label.forces).max() / SOFTEST, SHORTEST_STEP, LONGEST_STEP)
        )
        ideal.positions = _towards(origin.positions, minimum.positions, reach)
        finding.requests.append(ideal)
        return finding

    def _is_seen(self, probe: Query) -> bool:
        kind = probe.subject.rpartition("/")[0]
        return any(subject.startswith(f"{kind}/") for subject in self._task.latest)

    def _minimum(self, atoms: Atoms) -> Atoms:
        return self._task.bench.relax("defects", [moved_to(atoms, atoms.positions)], fmax=LOOSE)[0].atoms

    def _excess(self, atoms: Atoms, base: Atoms) -> float:
        evaluator = self._task.bench.evaluator
        return evaluator.of(atoms).energy - evaluator.of(base).energy * len(atoms) / len(base)

    def _vacancies(self, base: Atoms) -> list[Query]:
        sites = self._symmetry.sites
        cells = with_vacancies(base.repeat(self._counts), sites)
        return [
            self._task.probe(atoms, "vacancies", site, base) for site, atoms in zip(sites, cells, strict=True)
        ]

    def _slabs(self, base: Atoms, wanted: Collection[str]) -> dict[str, list[Query]]:
        """Return each plane's cuts as `properties` makes them, but in their smallest periodic cells."""
        if "surfaces" not in wanted:
            return {}
        symmetry = crystal_symmetry(base, CrystalOptions.symprec, "the relaxed crystal")
        found: dict[str, list[Query]] = {}
        for plane in symmetry.low_index_planes():
            name = "".join(map(str, plane))
            for cut, slab in enumerate(slabs(symmetry.conventional, plane, CrystalOptions.supercell)):
                slab.center(vacuum=BOX_VACUUM / 2, axis=2)  # Most DFT codes need a periodic cell.
                slab.pbc = True
                probe = self._task.probe(smallest_cell(slab), "surfaces", f"{name}:{cut}", base)
                found.setdefault(name, []).append(probe)
        return found


def _towards(origin: np.ndarray, target: np.ndarray, reach: float) -> np.ndarray:
    """Return positions on the line between the two, at which no atom has moved over `reach` Å."""
    move = target - origin
    return origin + move / max(1, np.linalg.norm(move, axis=1).max() / reach)


def _lengths(moves: np.ndarray) -> np.ndarray:
    """Return the Å of the atoms' moves in rising order, which a symmetry operation does not change."""
    return np.sort(np.linalg.norm(moves - np.median(moves, 0), axis=1))


def _area(slab: Atoms) -> float:
    return slab.cell.volume / abs(slab.cell.array[:, 2]).max()
