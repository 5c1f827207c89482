"""Checks of the vacancies and the surfaces, by the teacher's energy and forces at the model's minima."""

from collections.abc import Collection, Iterator

import numpy as np
from ase import Atoms

from symmforce.dynamics.relaxation import minimize
from symmforce.options.relaxation import CrystalOptions, RelaxOptions
from symmforce.results import Check
from symmforce.teachers.codes.code import BOX_VACUUM
from symmforce.teachers.cost import Cost
from symmforce.teachers.query import Query, digest_of
from symmforce.workflows.learn.checking import ENERGY, SHARE, Checking, Finding
from symmforce.workflows.properties.bench import LOOSE
from symmforce.workflows.properties.defects import JOULES_PER_SQUARE_METRE, RATTLE, slabs, with_vacancies
from symmforce.workflows.properties.symmetry import Symmetry, crystal_symmetry, smallest_cell
from symmforce.workflows.structures import shaken

OTHER_CUTS = 1.15  # A cut whose energy is over this many times the best one's needs only a first label.

# From one label to the next, an atom moves as far as a spring of these eV/Å² would let it, within these Å.
SOFTEST = 1.0
SHORTEST_STEP = 0.1
LONGEST_STEP = 0.3

STARTS = 3  # A vacancy is relaxed from this many.
STEPS = 200  # A relaxation that takes more has fallen into a hole.
LONGEST_CALL = 600.0  # The teacher gets a vacancy's wide cell if a call should take no more seconds.


class Defects:
    """A defect is first labelled as it is built, and then where the model relaxes it to."""

    def __init__(self, task: Checking, symmetry: Symmetry, counts: np.ndarray) -> None:
        """`counts` of the primitive cell make a vacancy's first cell."""
        self._task = task
        self._sites = symmetry.sites
        self._narrow = counts
        self._wide = symmetry.supercell_counts(CrystalOptions.supercell)
        self._minima: dict[str, Atoms] = {}  # of the model under review, by their starts

    def seeds(self, base: Atoms, wanted: Collection[str]) -> list[Query]:
        seeds = [slab for cuts in self._slabs(base, wanted).values() for slab in cuts]
        if "vacancies" in wanted:
            seeds += [self._first(self._vacancy(base, self._narrow, site)) for site in self._sites]
        return seeds

    def reference_of(self, label: Query) -> Query | None:
        """Return the perfect crystal's label. A vacancy's has the same cell, so their k-points agree."""
        figure, _, base = label.subject.split("/")
        subject = f"perfect/of{len(label) + 1}/{base}" if figure == "vacancies" else f"lattice/0/{base}"
        return self._task.latest.get(subject)

    def review(self, base: Atoms, wanted: Collection[str]) -> Iterator[Finding]:
        self._minima.clear()
        for site in self._sites if "vacancies" in wanted else ():
            yield self._of_vacancy(base, site)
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

    def _of_vacancy(self, base: Atoms, site: int) -> Finding:
        """The answer is of a wide cell. If the model gives that another energy, the teacher gets it too."""
        task, figures = self._task, ["vacancy_energy", "vacancies"]
        narrow, wide = (self._vacancy(base, counts, site) for counts in (self._narrow, self._wide))
        ideal, counts = (wide, self._wide) if self._is_seen(wide) else (narrow, self._narrow)
        finding = Finding("vacancies", figures, [self._first(ideal)])
        if self._is_seen(ideal):
            finding = self._finding(ideal, base, figures, 1e-3, "meV", f"a cell of {len(ideal)} atoms")
        if finding.check and len(ideal) < len(wide):
            minimum = self._lowest_minimum(wide)
            unknown = (
                1000 * abs(self._excess(minimum, base) - self._excess(self._lowest_minimum(narrow), base)) / 2
            )
            check = finding.check
            finding.check = Check.of(max(check.miss, unknown), check.limit, check.unit, check.calls)
            if unknown > check.limit and Cost.of(task.labels).seconds([wide]) < LONGEST_CALL:
                wide.positions = _towards(wide.positions, minimum.positions, LONGEST_STEP)
                finding, counts = Finding("vacancies", figures, [wide]), self._wide
        perfect = base.repeat(counts)
        finding.requests += task.lacking_of([task.probe(perfect, "perfect", f"of{len(perfect)}", base)])
        return finding

    def _finding(
        self, ideal: Query, base: Atoms, figures: list[str], unit: float, name: str, calls: str
    ) -> Finding:
        """`unit` is the eV in the unit of this `name`."""
        task = self._task
        finding = Finding(ideal.subject.partition("/")[0], figures)
        if not self._is_seen(ideal):
            finding.requests.append(ideal)
            return finding
        label, minimum = task.lowest.get(ideal.subject), self._lowest_minimum(ideal)
        is_descending = False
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
            is_far = abs(minimum.positions - label.positions).max() > 2 * LONGEST_STEP
            is_descending = is_far and unknown > limit / 2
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
        step = Query.of(ideal.copy())
        if is_descending:  # The straight line to a far minimum may lead uphill.
            minimum = self._relaxed(origin, reach)
        step.positions = _towards(origin.positions, minimum.positions, reach)
        finding.requests.append(step)
        return finding

    def _is_seen(self, probe: Query) -> bool:
        kind = probe.subject.rpartition("/")[0]
        return any(subject.startswith(f"{kind}/") for subject in self._task.latest)

    def _minimum(self, atoms: Atoms) -> Atoms:
        if (key := digest_of(atoms)) not in self._minima:
            self._minima[key] = self._relaxed(atoms)
        return self._minima[key]

    def _relaxed(self, atoms: Atoms, reach: float = np.inf) -> Atoms:
        located, options = [("a defect", atoms.copy())], RelaxOptions(LOOSE, steps=STEPS)
        return minimize(self._task.bench.evaluator, located, options, reach=reach)[0].atoms

    def _lowest_minimum(self, ideal: Query) -> Atoms:
        """A vacancy is relaxed from several starts, so that the answer finds no hole that these miss."""
        starts = [ideal.copy() for _ in range(STARTS if ideal.subject.startswith("vacancies") else 1)]
        for seed, atoms in enumerate(starts[1:], 1):
            atoms.rattle(RATTLE, seed=seed)
        return min(map(self._minimum, starts), key=lambda atoms: self._task.bench.evaluator.of(atoms).energy)

    def _excess(self, atoms: Atoms, base: Atoms) -> float:
        evaluator = self._task.bench.evaluator
        return evaluator.of(atoms).energy - evaluator.of(base).energy * len(atoms) / len(base)

    def _vacancy(self, base: Atoms, counts: np.ndarray, site: int) -> Query:
        (atoms,) = with_vacancies(base.repeat(counts), [site])
        return self._task.probe(atoms, "vacancies", f"{site}of{len(atoms) + 1}", base)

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


def _area(slab: Atoms) -> float:
    return slab.cell.volume / abs(slab.cell.array[:, 2]).max()
