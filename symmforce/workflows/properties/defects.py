"""The energies of vacancies and of surfaces."""

import math
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.build import surface

from symmforce.inference.committee import Committee, scatter
from symmforce.workflows.properties.bench import LOOSE, Workbench
from symmforce.workflows.properties.results import Surface, Vacancy
from symmforce.workflows.properties.symmetry import Symmetry

RATTLE = 0.02  # Å, which lets the atoms around a vacancy lose their symmetry
MAX_CUTS = 3  # that are tried for each plane
LEAST_GAP = 0.01  # Å between layers of atoms that a cut may pass through
JOULES_PER_SQUARE_METRE = units.J / units.m**2


class Perfect(NamedTuple):
    """The crystal that the defects are measured against."""

    symmetry: Symmetry
    energy_per_atom: float
    width: float  # Å, of supercells and slabs
    committee: Committee | None

    def excess(self, atoms: Atoms, energy: float, perfect_atoms: int) -> np.ndarray:
        """eV above that many atoms of the crystal: by the model, and then by each draw of any committee."""
        own = energy - perfect_atoms * self.energy_per_atom
        if self.committee is None:
            return np.array([own])
        primitive = self.symmetry.primitive
        of_crystal = perfect_atoms / len(primitive) * self.committee.energies(primitive)
        changes = self.committee.energies(atoms) - of_crystal
        return own + np.append(0, changes)


def _model_error(figures: np.ndarray) -> float | None:
    return float(scatter(figures[1:] - figures[0])) if len(figures) > 1 else None


def with_vacancies(symmetry: Symmetry, width: float) -> list[Atoms]:
    """A supercell for each distinct site."""
    perfect = symmetry.primitive.repeat(symmetry.supercell_counts(width))
    structures = [perfect[np.arange(len(perfect)) != site] for site in symmetry.sites]
    for atoms in structures:
        atoms.rattle(RATTLE, seed=0)
    return structures


def vacancies(bench: Workbench, crystal: Perfect) -> tuple[float, list[Vacancy], dict[str, Any]]:
    """Neutral ones, in a fixed supercell, and the model's errors in them.

    In a compound, the energy of one vacancy depends on where its atom goes. So the first result is the mean
    over a set that keeps the composition, with each element's cheapest site.
    """
    symmetry = crystal.symmetry
    minima = bench.relax("vacancies", with_vacancies(symmetry, crystal.width), fmax=LOOSE)
    removals = [crystal.excess(each.atoms, each.outputs.energy, len(each.atoms) + 1) for each in minima]
    found = [
        Vacancy(symmetry.primitive[site].symbol, count, removal[0], *bench.verdict(minimum))
        for site, count, removal, minimum in zip(
            symmetry.sites, symmetry.multiplicities, removals, minima, strict=True
        )
    ]
    cheapest = [
        min(
            (each for each, vacancy in zip(removals, found, strict=True) if vacancy.element == symbol),
            key=itemgetter(0),
        )
        for symbol in symmetry.primitive.symbols
    ]
    primitive = symmetry.primitive
    atom = crystal.excess(primitive, len(primitive) * crystal.energy_per_atom, 0) / len(primitive)
    formation = np.mean(cheapest, 0) + atom
    errors = {
        "vacancy_energy": _model_error(formation),
        "vacancies": [{"removal_energy": _model_error(each)} for each in removals],
    }
    return float(formation[0]), found, errors


def surfaces(bench: Workbench, crystal: Perfect) -> tuple[dict[str, Surface], dict[str, Any]]:
    """J/m² for each plane's best cut: the mean of a slab's two faces, relaxed but not reconstructed."""
    found, errors = {}, {}
    for plane in crystal.symmetry.low_index_planes():
        minima = bench.relax(
            "surfaces", slabs(crystal.symmetry.conventional, plane, crystal.width), fmax=LOOSE
        )
        best = min(minima, key=lambda minimum: minimum.outputs.energy)
        name = "".join(map(str, plane))
        excess = crystal.excess(best.atoms, best.outputs.energy, len(best.atoms))
        energy = excess / (2 * best.atoms.cell.area(2)) / JOULES_PER_SQUARE_METRE
        found[name] = Surface(energy[0], *bench.verdict(best))
        errors[name] = {"energy": _model_error(energy)}
    return found, {"surfaces": errors}


def slabs(crystal: Atoms, plane: tuple[int, int, int], width: float) -> list[Atoms]:
    """Slabs with the crystal's composition, cut through the widest gaps between its layers of atoms."""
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
