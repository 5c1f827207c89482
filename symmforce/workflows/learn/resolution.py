"""Before any label is paid for, a small cell shows which k-points and which cutoff the teacher needs."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

from symmforce.data.bonds import is_metal
from symmforce.data.electrons import State, state_of
from symmforce.data.geometry import filled_directions
from symmforce.errors import InputError
from symmforce.options.relaxation import CrystalOptions
from symmforce.teachers.codes.code import Code
from symmforce.teachers.codes.kpoints import mesh_for
from symmforce.teachers.codes.template import Template
from symmforce.teachers.query import Query, request
from symmforce.teachers.store import LabelStore
from symmforce.training.pins import virial_of
from symmforce.workflows.learn.cutouts import Cutter
from symmforce.workflows.properties.symmetry import Symmetry

logger = logging.getLogger(__name__)

SAMPLE_ATOMS = 10  # The small cell is cut out of a start whose primitive cell has over twice as many.
# A mesh stands for a supercell. These are the Å between its images, in the meshes that are tried.
REACHES = 14.0, 18.0, 22.0, 28.0, 35.0, 44.0, 55.0, 70.0, 88.0
FIRST_ROUND = 7  # A queued round has this many of the meshes or of the cutoffs.
CORRECTED_REACH = 22.0  # This mesh gives a hot metal's forces, though not its energy to a few meV.
# Disorder damps the far images' terms. At this reach, hot and molten aluminium, whose Fermi surface is as
# sharp as any, differ by under 1 meV for each atom from their limit, though the cold crystal needs more.
DISORDERED_REACH = 44.0
SLOPE_REACH = 28.0  # The cutoffs are compared on this mesh.
STRAIN = 0.005  # The energy's slope is taken over plus and minus this.
SHEAR = 0.01  # The meshes are compared at this strain along one axis.
MOVE = 0.03  # One atom is moved by these Å, so that there are forces to compare.
SOFTEST = 10.0  # Pressures are judged by a bulk modulus of at least these GPa.
OWN_CUTOFF = 3.3  # A template keeps its cutoff up to this many times the tolerance.
COLD_SMEARING = 0.2  # eV
METALLIC = 2e-4  # A Gaussian smearing lowers a metal's energy by more than these eV for each atom.
FIXED_MESH = 0.005  # Two cells of one crystal agree within these eV for each atom, if the mesh follows them.


class Tolerances(NamedTuple):
    energy: float  # eV for each atom
    force: float  # eV/Å
    pressure: float  # as a share of the bulk modulus, which changes the lattice by a third of it
    shear: float = math.inf  # of the stress that the `SHEAR` would give at the bulk modulus


HOT = Tolerances(0.008, 0.03, 0.003)  # Heat smears the Fermi surface, so a perfect crystal is the worst case.
MELTING = HOT._replace(energy=0.004)  # A meV for each atom moves a melting point by about 1%.
COLD = Tolerances(0.004, 0.01, 0.003, 0.02)


class Slope(NamedTuple):
    """What a cell shows at a smaller and a larger volume. Pressures are in GPa."""

    pressure: float  # by the stress
    by_energy: float
    modulus: float
    forces: np.ndarray

    @classmethod
    def of(cls, smaller: Query, larger: Query) -> "Slope":
        if "stress" not in smaller.info or not filled_directions(smaller).all():
            return cls(0.0, 0.0, SOFTEST, smaller.forces)
        high, low = (-virial_of(each)[:3].mean() / each.cell.volume / units.GPa for each in (smaller, larger))
        by_energy = (smaller.energy - larger.energy) / (larger.cell.volume - smaller.cell.volume) / units.GPa
        return cls((high + low) / 2, by_energy, max(SOFTEST, (high - low) / (6 * STRAIN)), smaller.forces)


def sample_of(starts: Sequence[Atoms]) -> Atoms:
    """Return a small cell of the start that has the most elements."""
    start = max(starts, key=lambda atoms: len(set(atoms.numbers)))
    if not filled_directions(start).any() or state_of(start).rounded() != State():
        return start
    if filled_directions(start).all():
        with suppress(InputError):
            start = Symmetry.of(start, CrystalOptions.symprec, "the start").primitive
    if len(start) > 2 * SAMPLE_ATOMS:
        rarest = int(np.bincount(start.numbers)[start.numbers].argmin())
        cut = Cutter(start, np.random.default_rng(0)).around(rarest, SAMPLE_ATOMS)
        return cut if set(cut.numbers) == set(start.numbers) or len(start) > 10 * len(cut) else start
    return start


def smearing_for(code: Code, starts: Sequence[Atoms], store: LabelStore) -> dict[str, float]:
    """Return a cold smearing for a metal, whose energy then stays that of 0 K on a coarser mesh.

    Where there is a gap, it pins the Fermi level to a band's edge, which spoils the forces and the stress.
    """
    may_be_metal = all(is_metal(atoms).all() and filled_directions(atoms).any() for atoms in starts)
    if not (code.takes_cold_smearing and may_be_metal) or store.submits_later:  # It would cost a round.
        return {}
    query = request(sample_of(starts), "check")
    query.cutoff = code.cutoffs[0]
    query.kspacing = round(2 * math.pi / SLOPE_REACH, 4)
    return {"cold_smearing": COLD_SMEARING} if store.check(query).smeared > METALLIC * len(query) else {}


class Search:
    """It finds the coarsest `kspacing` and the lowest `cutoff` that serve, unless the user has set them."""

    def __init__(
        self, code: Code, sample: Atoms, store: LabelStore, tolerances: Tolerances, feels_stress: bool
    ) -> None:
        self._code = code
        self._store = store
        self._tolerances = tolerances
        self._feels_stress = feels_stress
        self._sample = sample.copy()
        self._sample.positions[0, 0] += MOVE * (len(sample) > 1)
        self._cutoffs = [code.parameters["cutoff"]] if "cutoff" in code.parameters else list(code.cutoffs)
        if isinstance(code, Template):
            self._cutoffs = self._cutoffs[:3]
        self._spacings = [] if "kspacing" in code.parameters else self._distinct_spacings()

    def resolution(self) -> dict[str, float]:
        if len(self._cutoffs) < 2 and not self._spacings:
            return {}
        if self._store.submits_later:  # All that is likely to be needed goes into one round.
            pairs = [query for cutoff in self._cutoffs[:FIRST_ROUND] for query in self._pair(cutoff)]
            self._store.checks(pairs + [self._on_mesh(each) for each in self._spacings[:FIRST_ROUND]])
        cutoff, slope = self._cutoff()
        found = {"cutoff": cutoff} | (self._meshes(slope.modulus) if self._spacings else {})
        mesh = f" and a k-point spacing of {found['kspacing']:.3g}/Å" if "kspacing" in found else ""
        logger.info("Every label gets a cutoff of %.4g eV%s.", cutoff, mesh)
        return found

    def _cutoff(self) -> tuple[float, Slope]:
        tolerances, is_own = self._tolerances, isinstance(self._code, Template)
        for index, cutoff in enumerate(self._cutoffs):
            slope = Slope.of(*self._store.checks(self._pair(cutoff)))
            if cutoff == self._cutoffs[-1]:
                break
            higher = Slope.of(*self._store.checks(self._pair(self._cutoffs[index + 1])))
            misses = [abs(slope.forces - higher.forces).max() / tolerances.force]
            if self._feels_stress:
                gap = max(abs(slope.pressure - higher.pressure), abs(slope.pressure - slope.by_energy))
                misses.append(gap / slope.modulus / tolerances.pressure)
            if max(misses) < (OWN_CUTOFF if is_own else 1):
                break
        if isinstance(self._code, Template) and index:
            raise InputError(
                f"{self._code.path}: at its cutoff of {self._cutoffs[0]:.4g} eV, the forces or the stress "
                f"have not converged; raise it to {cutoff:.4g} eV ({cutoff / units.Ry:.3g} Ry), or keep it "
                f"with --set cutoff={self._cutoffs[0]:.4g}, and go on with --resume"
            )
        return cutoff, slope

    def _meshes(self, modulus: float) -> dict[str, float]:
        """The mesh is compared at the lowest cutoff, since the two errors hardly depend on each other."""
        tolerances = self._tolerances

        def energy_misses(one: Query, other: Query) -> np.ndarray:
            energy = (one.energy - other.energy) / len(one) / tolerances.energy
            return np.append(energy, (one.forces - other.forces) / HOT.force)

        def stress_misses(one: Query, other: Query) -> np.ndarray:
            gaps = (virial_of(one) - virial_of(other)) / one.cell.volume / units.GPa / modulus
            pressure = gaps[:3].mean()
            shears = (gaps - np.repeat([pressure, 0], 3)) / (tolerances.shear * SHEAR)
            return np.array([*energy_misses(one, other), 3 * pressure / tolerances.pressure, *shears])

        found = {"kspacing": self._coarsest(energy_misses)}
        if tolerances.shear < math.inf:
            found["fine_kspacing"] = min(found["kspacing"], self._coarsest(stress_misses))
        return found

    def _coarsest(self, misses: Callable[[Query, Query], np.ndarray]) -> float:
        """A metal's errors swing, so three meshes in a row must agree with each other.

        `misses` returns the differences between two results, in units of their tolerances.
        """
        for index, spacing in enumerate(self._spacings[:-2]):
            results = self._store.checks([self._on_mesh(each) for each in self._spacings[index:][:3]])
            if all(abs(misses(*pair)).max() < 1 for pair in combinations(results, 2)):
                return spacing
        return self._spacings[-1]

    def _distinct_spacings(self) -> list[float]:
        """Return each mesh's own spacing. A larger cell gets just that, and so it must not be rounded up."""
        sample, is_filled = self._sample, filled_directions(self._sample)
        if not is_filled.any():
            return []
        spacings = []
        for reach in REACHES:
            mesh = mesh_for(sample, 2 * math.pi / reach, sample)
            fitting = (
                each
                for each in np.arange(2 * reach, 0, -0.5)
                if (mesh_for(sample, 2 * math.pi / each, sample) <= mesh).all()
            )
            spacings.append(round(2 * math.pi / next(fitting), 4))
        return list(dict.fromkeys(spacings))

    def _pair(self, cutoff: float) -> list[Query]:
        pair = volume_pair(self._sample)
        for query in pair:
            query.cutoff = cutoff
            if self._spacings:
                query.kspacing = round(2 * math.pi / SLOPE_REACH, 4)
        return pair

    def _on_mesh(self, spacing: float) -> Query:
        query = _stretched(self._sample, np.diag([SHEAR, 0, 0]))
        query.cutoff = self._cutoffs[0]
        query.kspacing = spacing
        return query


def with_coarser_labels(resolution: dict[str, float]) -> dict[str, float]:
    """Return the resolution of a task whose answer a few closing calls on the converged mesh correct."""
    if resolution.get("kspacing", math.inf) >= (coarser := round(2 * math.pi / CORRECTED_REACH, 4)):
        return resolution
    logger.info("A few calls on a fine mesh will correct the answer, so the labels get %.3g/Å.", coarser)
    closing = max(resolution["kspacing"], round(2 * math.pi / DISORDERED_REACH, 4))
    return resolution | {"kspacing": coarser, "closing_kspacing": closing}


def volume_pair(sample: Atoms) -> list[Query]:
    """Return a smaller and a larger cell with the same k-points. One with vacuum stands for both."""
    return [_stretched(sample, strain * np.eye(3)) for strain in (-STRAIN, STRAIN)]


def _stretched(sample: Atoms, strain: np.ndarray) -> Query:
    query = request(sample, "check")
    if filled_directions(sample).all():
        query.set_cell(sample.cell.array @ (np.eye(3) + strain), scale_atoms=True)
        query.mesh_cell = sample.cell.array.ravel()
    return query


def flaw_of_own_calculator(sample: Atoms, store: LabelStore, feels_stress: bool) -> str | None:
    """Say why its labels of unlike cells would not fit together. A stress that is wrong is refused."""
    filled = np.flatnonzero(filled_directions(sample))
    counts = np.ones(3, int)
    counts[filled[sample.cell.lengths()[filled].argmin()]] = 2
    smaller, larger = volume_pair(sample)
    doubled = request(smaller.repeat(counts), "check")
    smaller, larger, doubled = store.checks([smaller, larger if feels_stress else smaller, doubled])
    if (gap := abs(doubled.energy / 2 - smaller.energy) / len(sample)) > FIXED_MESH:
        return (
            f"the calculator gives one crystal energies that differ by {1000 * gap:.0f} meV for each atom, "
            f"in cells of {len(sample)} and {len(doubled)} atoms, so its k-points are a fixed mesh or too "
            "few; give it a density of them, or give its input file as the calculator"
        )
    if not feels_stress:
        return None
    slope = Slope.of(smaller, larger)
    if abs(slope.pressure - slope.by_energy) > 2 * OWN_CUTOFF * COLD.pressure * slope.modulus:
        raise InputError(
            f"the calculator's stress gives a pressure of {slope.pressure:.3g} GPa, and the slope of its "
            f"energy {slope.by_energy:.3g}; raise its cutoff, or mend the sign or the unit of its stress"
        )
    return None
