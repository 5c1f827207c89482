"""The energies of vacancies and of surfaces."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import surface

from symmforce.dynamics.relaxation import Minimum
from symmforce.inference.committee import Committee
from symmforce.workflows.properties.bench import LOOSE, Workbench
from symmforce.workflows.properties.results import Surface, Vacancy
from symmforce.workflows.properties.symmetry import Symmetry

RATTLE = 0.02  # Moves of these Å let the atoms around a vacancy lose their symmetry.
MAX_CUTS = 3  # This many are tried for each plane.
LEAST_GAP = 0.01  # A cut may pass between layers of atoms that lie this many Å apart.
JOULES_PER_SQUARE_METRE = units.J / units.m**2


class Perfect(NamedTuple):
    """The crystal that the defects are measured against."""

    symmetry: Symmetry
    energy_per_atom: float
    width: float  # Å, of supercells and slabs

    def excess(self, minimum: Minimum, perfect_atoms: int) -> float:
        """Return its eV above that many atoms of the crystal."""
        return minimum.outputs.energy - perfect_atoms * self.energy_per_atom

    def error(self, committee: Committee, defects: Sequence[Atoms], perfect_atoms: float) -> float:
        """Return the model's error in the mean `excess` of some structures."""
        primitive = self.symmetry.primitive
        terms = [(1 / len(defects), atoms) for atoms in defects]
        return committee.error_of_energy([*terms, (-perfect_atoms / len(primitive), primitive)])


def with_vacancies(perfect: Atoms, sites: Sequence[int]) -> list[Atoms]:
    """Return a copy of a supercell without each of these atoms."""
    structures = [perfect[np.arange(len(perfect)) != site] for site in sites]
    for atoms in structures:
        atoms.rattle(RATTLE, seed=0)
    return structures


def vacancies(bench: Workbench, crystal: Perfect) -> tuple[float | None, list[Vacancy], dict[str, Any]]:
    """Find neutral ones in a fixed supercell, and the model's errors in them.

    In a compound, the energy of one vacancy depends on where its atom goes. So the first result is the mean
    over a set that keeps the composition, with each element's cheapest site.
    """
    symmetry = crystal.symmetry
    perfect = symmetry.primitive.repeat(symmetry.supercell_counts(crystal.width))
    minima = bench.relax("vacancies", with_vacancies(perfect, symmetry.sites), fmax=LOOSE)
    size = len(minima[0].atoms)
    found = [
        Vacancy(symmetry.primitive[site].symbol, count, crystal.excess(each, size + 1), *bench.verdict(each))
        for site, count, each in zip(symmetry.sites, symmetry.multiplicities, minima, strict=True)
    ]
    by_energy = sorted(zip(found, minima, strict=True), key=lambda pair: -pair[0].removal_energy)
    cheapest = {vacancy.element: minimum for vacancy, minimum in by_energy}
    chosen = [cheapest[symbol] for symbol in symmetry.primitive.symbols]
    structures = [each.atoms for each in chosen]
    error = crystal.error(bench.committee, structures, size)
    errors = {
        "vacancy_energy": error,
        "vacancies": [
            {"removal_energy": crystal.error(bench.committee, [each.atoms], size + 1)} for each in minima
        ],
    }
    energy = float(np.mean([crystal.excess(each, size) for each in chosen]))
    return bench.unless_open("vacancy energy", energy, error, structures), found, errors


def surfaces(bench: Workbench, crystal: Perfect) -> tuple[dict[str, Surface], dict[str, Any]]:
    """Find the J/m² of each plane's best cut: the mean of a slab's two relaxed faces."""
    found, errors = {}, {}
    for plane in crystal.symmetry.low_index_planes():
        minima = bench.relax(
            "surfaces", slabs(crystal.symmetry.conventional, plane, crystal.width), fmax=LOOSE
        )
        best = min(minima, key=lambda minimum: minimum.outputs.energy)
        name = "".join(map(str, plane))
        size, unit = len(best.atoms), 2 * best.atoms.cell.area(2) * JOULES_PER_SQUARE_METRE
        error = crystal.error(bench.committee, [best.atoms], size) / unit
        energy = crystal.excess(best, size) / unit
        told = bench.unless_open(f"energy of the surface ({name})", energy, error, [best.atoms])
        found[name], errors[name] = Surface(told, *bench.verdict(best)), {"energy": error}
    return found, {"surfaces": errors}


def slabs(crystal: Atoms, plane: tuple[int, int, int], width: float) -> list[Atoms]:
    """Return slabs with the crystal's composition, cut through the widest gaps between its layers."""
    period = 1 / np.linalg.norm(np.array(plane) @ crystal.cell.reciprocal())
    layers = math.ceil(width / period)
    block = surface(crystal, plane, layers + 2)
    heights = block.positions[:, 2] - block.positions[:, 2].min()
    order = np.argsort(heights)[: len(crystal) + 1]
    gaps = np.diff(heights[order])
    cuts: dict[tuple, float] = {}  # Cuts with the same gap between the same elements count as one.
    for k in np.argsort(-gaps.round(3), kind="stable"):
        below, above = heights[order[k : k + 2]]
        if gaps[k] > LEAST_GAP or not cuts:
            sides = (
                block.symbols[abs(heights - side) < LEAST_GAP].get_chemical_formula()
                for side in (below, above)
            )
            cuts.setdefault((gaps[k].round(3), *sorted(sides)), (below + above) / 2)
    return [
        block[(cut < heights) & (heights < cut + layers * period)] for cut in list(cuts.values())[:MAX_CUTS]
    ]
