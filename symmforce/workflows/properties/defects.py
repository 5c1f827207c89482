"""The energies of vacancies and of surfaces."""

import math

import numpy as np
from ase import Atoms, units
from ase.build import surface

from symmforce.workflows.properties.bench import LOOSE, Workbench
from symmforce.workflows.properties.results import Surface, Vacancy
from symmforce.workflows.properties.symmetry import Symmetry

RATTLE = 0.02  # Å, which lets the atoms around a vacancy lose their symmetry
MAX_CUTS = 3  # that are tried for each plane
LEAST_GAP = 0.01  # Å between layers of atoms that a cut may pass through
JOULES_PER_SQUARE_METRE = units.J / units.m**2


def vacancies(
    bench: Workbench, symmetry: Symmetry, energy_per_atom: float, width: float
) -> tuple[float, list[Vacancy]]:
    """Neutral ones, in a fixed supercell.

    In a compound, the energy of one vacancy depends on where its atom goes. So the first result is the mean
    over a set that keeps the composition, with each element's cheapest site.
    """
    perfect = symmetry.primitive.repeat(symmetry.supercell_counts(width))
    structures = []
    for site in symmetry.sites:
        structures.append(perfect[np.arange(len(perfect)) != site])
        structures[-1].rattle(RATTLE, seed=0)
    minima = bench.relax("vacancies", structures, fmax=LOOSE)
    found = [
        Vacancy(
            perfect[site].symbol,
            count,
            minimum.outputs.energy - len(perfect) * energy_per_atom,
            *bench.verdict(minimum),
        )
        for site, count, minimum in zip(symmetry.sites, symmetry.multiplicities, minima, strict=True)
    ]
    cheapest = [
        min(vacancy.removal_energy for vacancy in found if vacancy.element == symbol)
        for symbol in symmetry.primitive.symbols
    ]
    return float(np.mean(cheapest)) + energy_per_atom, found


def surfaces(
    bench: Workbench, symmetry: Symmetry, energy_per_atom: float, width: float
) -> dict[str, Surface]:
    """J/m² for each plane's best cut: the mean of a slab's two faces, relaxed but not reconstructed."""
    found = {}
    for plane in symmetry.low_index_planes():
        minima = bench.relax("surfaces", _slabs(symmetry.conventional, plane, width), fmax=LOOSE)
        best = min(minima, key=lambda minimum: minimum.outputs.energy)
        excess = best.outputs.energy - len(best.atoms) * energy_per_atom
        energy = excess / (2 * best.atoms.cell.area(2)) / JOULES_PER_SQUARE_METRE
        found["".join(map(str, plane))] = Surface(energy, *bench.verdict(best))
    return found


def _slabs(crystal: Atoms, plane: tuple[int, int, int], width: float) -> list[Atoms]:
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
