"""The conductivity from phonons: a supercell that is wide enough, and ever finer meshes.

A mesh of n points along each axis lacks the longest waves, whose part of the conductivity goes as 1/n. So the
answer is a line through the three finest meshes, taken to 1/n = 0.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count, pairwise
from time import monotonic

import numpy as np
from ase import Atoms

from symmforce.dynamics.thermo import density_of
from symmforce.errors import InputError
from symmforce.inference.committee import OF_DERIVATIVES, scatter
from symmforce.limits import MAX_THIRD_DERIVATIVES
from symmforce.options.conductivity import ConductivityOptions
from symmforce.results import Estimate
from symmforce.runs.journal import Journal
from symmforce.workflows.conductivity.boltzmann import Boltzmann, Solution, Unstable, counts_of_width
from symmforce.workflows.conductivity.harmonic import at_rest
from symmforce.workflows.conductivity.matter import mass_variances
from symmforce.workflows.conductivity.results import Shares, ThermalConductivity, Trial
from symmforce.workflows.properties.bench import Workbench

logger = logging.getLogger(__name__)

WIDTHS = 7.0, 10.5, 14.5, 18.5, 22.5  # Å, of the supercells. The first serves only for large crystals.
COARSE = 19.0  # Å. Supercells and models are compared on the mesh of this length.
FINER = 1.23  # Each further mesh is this many times as long, and takes its sixth power as much time.
FITTED_MESHES = 3
UNKNOWN_SHARE = 1 / 3  # This share of the way from the finest mesh to the limit counts as an error.
MOST_ROWS = 12_000  # The collision matrix of a mesh may have this many for all temperatures together.


def supercells_for(primitive: Atoms) -> list[np.ndarray]:
    """Return the counts of those whose third derivatives fit in memory, from the smallest on."""
    every = dict.fromkeys(tuple(counts_of_width(primitive, width)) for width in WIDTHS)
    fitting = [
        np.array(counts)
        for counts in every
        if len(primitive) * (len(primitive) * math.prod(counts)) ** 2 <= MAX_THIRD_DERIVATIVES
    ]
    wide = [counts for counts in fitting if (counts >= counts_of_width(primitive, WIDTHS[1])).all()]
    return wide if len(wide) > 1 else fitting


class Phononic:
    """`crystal` is a primitive cell at rest. `Unstable` is raised if it has an imaginary phonon."""

    def __init__(
        self,
        bench: Workbench,
        crystal: Atoms,
        temperatures: Sequence[float],
        options: ConductivityOptions,
        journal: Journal,
    ) -> None:
        self._bench = bench
        self._crystal = crystal
        self._temperatures = list(temperatures)
        self._options = options
        self._journal = journal
        self._deadline = monotonic() + options.time
        self._supercells = supercells_for(crystal)
        if not self._supercells:
            raise InputError(
                f"a primitive cell of {len(crystal)} atoms is too large for phonons; give --method dynamics"
            )
        self._solvers: dict[int, Boltzmann] = {}
        self._solved: dict[tuple[int, float], Solution] = {}
        self.notes: list[str] = []

    def conductivities(self, reasons: Sequence[str], widenings: Sequence[float]) -> list[ThermalConductivity]:
        """Return one for each temperature. The committee's scatter is multiplied by the `widenings`."""
        supercell, supercell_errors = self._wide_supercell()
        meshes = self._fine_meshes(supercell, supercell_errors)
        tensors, tensor_errors = _limit(meshes)
        tensor_errors = np.hypot(tensor_errors, supercell_errors[:, None, None] * tensors)
        values, errors = _mean(tensors), _mean(tensor_errors)
        finest = meshes[-1]
        approximate = finest.relaxation_time_values / _mean(finest.tensors)
        return [
            ThermalConductivity(
                values[row],
                errors[row],
                model_error=OF_DERIVATIVES * widenings[row] * self._members_scatter[row] * values[row],
                temperature=temperature,
                tensor=tensors[row],
                tensor_error=tensor_errors[row],
                method="phonons",
                reason=reasons[row],
                density=density_of(self._crystal),
                relaxation_time_value=Estimate(
                    approximate[row] * values[row], approximate[row] * errors[row]
                ),
                shares=Shares(finest.frequencies, finest.cumulative[row]),
                trials=[
                    Trial(self._atoms_in(index), _mean(each.tensors)[row], mesh=each.mesh)
                    for (index, _), each in self._solved.items()
                ],
            )
            for row, temperature in enumerate(self._temperatures)
        ]

    def _wide_supercell(self) -> tuple[int, np.ndarray]:
        """Return the index of the first that agrees with the next, and by which shares they differ."""
        changes = np.zeros(len(self._temperatures))
        if len(self._supercells) == 1:
            self.notes.append("No larger supercell fits in memory, so the error leaves out the supercell's.")
        for smaller, larger in pairwise(range(len(self._supercells))):
            one, other = (_mean(self._solve(index, COARSE).tensors) for index in (smaller, larger))
            changes = abs(one / other - 1)
            if changes.max() < self._options.precision / 2:
                return smaller, changes
            if monotonic() > self._deadline:
                return larger, changes
        return len(self._supercells) - 1, changes / 2

    def _fine_meshes(self, supercell: int, supercell_errors: np.ndarray) -> list[Solution]:
        """Return solutions on ever finer meshes, until their limit is known well enough."""
        meshes: list[Solution] = []
        precision = self._options.precision
        allowed = np.sqrt(np.maximum(precision**2 - supercell_errors**2, precision**2 / 2))
        for length in (COARSE * FINER**step for step in count()):
            began = monotonic()
            solution = self._solve(supercell, length)
            if meshes and math.prod(solution.mesh) == math.prod(meshes[-1].mesh):
                continue
            meshes.append(solution)
            if len(meshes) < FITTED_MESHES:
                continue
            tensors, errors = _limit(meshes)
            is_precise = (_mean(errors) <= allowed * _mean(tensors)).all()
            is_late = monotonic() + FINER**6 * (monotonic() - began) > self._deadline
            rows = solution.rows * FINER**3 * math.sqrt(len(self._temperatures))
            if is_precise or is_late or rows > MOST_ROWS:
                break
        return meshes

    @cached_property
    def _members_scatter(self) -> np.ndarray:
        """Return it as shares of the conductivities, from the smallest supercell and the coarse mesh."""
        own = _mean(self._solve(0, COARSE).tensors)

        def ratios() -> list[np.ndarray]:
            found, solver = [], self._solvers.pop(0, None) or self._new_solver(0)
            for member in self._bench.committee.members():
                with suppress(Unstable):
                    solver.take(member, at_rest(Workbench(member), self._crystal, self._options))
                    found.append(_mean(solver.solve(COARSE, self._temperatures).tensors) / own)
            return found

        logger.info("Asking the committee.")
        found = self._journal.remember(f"the committee's phonons at {self._temperatures} K", ratios)
        return scatter(np.log(np.abs(found))) if len(found) > 1 else np.nan * own

    def _solve(self, supercell: int, length: float) -> Solution:
        def solve() -> Solution:
            logger.info("Phonons from %d atoms, on a mesh of %.0f Å.", self._atoms_in(supercell), length)
            if supercell not in self._solvers:
                self._solvers[supercell] = self._new_solver(supercell)
                self._solvers[supercell].take(self._bench.evaluator, self._crystal)
            return self._solvers[supercell].solve(length, self._temperatures)

        name = f"phonons from {self._atoms_in(supercell)} atoms on {length:.1f} Å at {self._temperatures} K"
        mesh, rows, *arrays = self._journal.remember(name, solve)
        self._solved[supercell, length] = Solution(mesh, rows, *(np.array(each, float) for each in arrays))
        return self._solved[supercell, length]

    def _new_solver(self, supercell: int) -> Boltzmann:
        variances = self._options.isotopes * mass_variances(self._crystal)
        threads = self._bench.evaluator.compute.threads
        return Boltzmann(self._crystal, self._supercells[supercell], variances, threads)

    def _atoms_in(self, supercell: int) -> int:
        return len(self._crystal) * int(self._supercells[supercell].prod())


def _mean(tensors: np.ndarray) -> np.ndarray:
    return np.trace(tensors, axis1=-2, axis2=-1) / 3


def _limit(meshes: Sequence[Solution]) -> tuple[np.ndarray, np.ndarray]:
    """Return the tensors of an endless mesh, and their errors."""
    meshes = meshes[-FITTED_MESHES:]
    tensors = np.array([each.tensors for each in meshes])
    spacings = [math.prod(each.mesh) ** (-1 / 3) for each in meshes]
    (_, limit), covariance = np.polyfit(spacings, tensors.reshape(len(meshes), -1), 1, cov=True)
    limit = limit.reshape(tensors[0].shape)
    scatter = np.sqrt(covariance[1, 1]).reshape(limit.shape)
    return limit, np.hypot(UNKNOWN_SHARE * (limit - tensors[-1]), scatter)
