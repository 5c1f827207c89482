"""Checks of the vacancies and the surfaces, by the teacher's energy and forces at the model's minima."""

from collections.abc import Collection, Iterator

import numpy as np
from ase import Atoms

from symmforce.options.relaxation import CrystalOptions
from symmforce.teachers.codes.code import BOX_VACUUM
from symmforce.teachers.query import Query
from symmforce.workflows.learn.checking import ENERGY, SHARE, Checking, Finding
from symmforce.workflows.learn.crystal.vibrations import Vibrations
from symmforce.workflows.learn.stationary import trusted_share
from symmforce.workflows.properties.bench import LOOSE
from symmforce.workflows.properties.defects import JOULES_PER_SQUARE_METRE, slabs, with_vacancies
from symmforce.workflows.properties.symmetry import Symmetry, crystal_symmetry, smallest_cell
from symmforce.workflows.structures import moved_to

OTHER_CUTS = 1.15  # A cut whose energy is over this many times the best one's needs only a first label.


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
        seeds = self._vacancies(base) if "vacancies" in wanted else []
        return seeds + [slab for cuts in self._slabs(base, wanted).values() for slab in cuts]

    def reference_of(self, label: Query) -> Query | None:
        """Return the perfect crystal's label. A vacancy's has the same cell, so their k-points agree."""
        figure, _, base = label.subject.split("/")
        return self._task.latest.get(f"phonons/a0/{base}" if figure == "vacancies" else f"lattice/0/{base}")

    def review(self, base: Atoms, wanted: Collection[str]) -> Iterator[Finding]:
        if "vacancies" in wanted:
            if "phonons" not in wanted:
                yield Finding("vacancies", [], self._task.lacking_of([self._vibrations.reference(base)]))
            for probe in self._vacancies(base):
                figures = ["vacancy_energy", "vacancies"]
                yield self._finding(probe, base, figures, 1e-3, "meV", f"a cell of {len(probe)} atoms")
        for name, cuts in self._slabs(base, wanted).items():
            energies = np.array([self._excess(self._minimum(slab), base) / _area(slab) for slab in cuts])
            for slab, energy in zip(cuts, energies, strict=True):
                if energy <= energies.min() + (OTHER_CUTS - 1) * abs(energies.min()) or not self._is_seen(
                    slab
                ):
                    unit = 2 * _area(slab) * JOULES_PER_SQUARE_METRE
                    yield self._finding(slab, base, [f"surfaces.{name}"], unit, "J/m²", "the slab")

    def _finding(
        self, ideal: Query, base: Atoms, figures: list[str], unit: float, name: str, calls: str
    ) -> Finding:
        """`unit` is the eV in the unit of this `name`."""
        task = self._task
        finding = Finding(ideal.subject.partition("/")[0], figures)
        if not self._is_seen(ideal):
            finding.requests.append(ideal)
            return finding
        label, minimum = task.latest.get(ideal.subject), self._minimum(ideal)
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
        origin = label or ideal
        move = trusted_share(origin, minimum) * (minimum.positions - origin.positions)
        ideal.positions = origin.positions + move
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


def _area(slab: Atoms) -> float:
    return slab.cell.volume / abs(slab.cell.array[:, 2]).max()
