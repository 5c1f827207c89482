"""Refusing a solid whose elements mix on its sites. Its free energy would lack the entropy of that mixing."""

from itertools import combinations

import numpy as np
from ase import Atoms, units

from symmforce.dynamics.relaxation import minimize
from symmforce.errors import InputError
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty
from symmforce.options.relaxation import RelaxOptions
from symmforce.workflows.properties.symmetry import Symmetry

SITE_TOLERANCE = 0.3  # Å. The atoms of an alloy lie this near to the sites of its lattice.
MOST_SITES = 8  # No ordered compound splits a site of its lattice into more kinds than this.
SWAPS = 5  # This many pairs of atoms trade places, for each pair of elements.
# If a trade costs this many kT, a share exp(-cost / 2) of about a tenth of the atoms is on wrong sites.
LEAST_COST = 4.0
ADVICE = "it melts over a range of temperatures, and melt takes an element or an ordered compound"


def lattice_of_alloy(crystal: Atoms, location: str) -> Symmetry | None:
    """Return the symmetry of a cell's sites if its elements have been placed on them at random."""
    lattice = Atoms(positions=crystal.positions, cell=crystal.cell, pbc=True)
    elements = Atoms(crystal.numbers, crystal.positions, cell=crystal.cell, pbc=True)
    own, bare = (Symmetry.of(atoms, SITE_TOLERANCE, location) for atoms in (elements, lattice))
    return bare if len(own.sites) > MOST_SITES * len(bare.sites) else None


def refuse_disordered(crystal: Atoms, location: str) -> None:
    if lattice_of_alloy(crystal, location):
        raise InputError(f"{location}: is a disordered alloy; {ADVICE}")


def refuse_disordering(evaluator: Evaluator, crystal: Atoms, temperature: float, limit: float | None) -> None:
    """Refuse an ordered supercell whose elements would trade places at this temperature.

    A trade that takes the model past its `limit` of uncertainty is one that its data never show.
    """
    rng, perfect = np.random.default_rng(0), evaluator.of(crystal).energy
    for first, second in combinations(sorted(set(crystal.symbols)), 2):
        trades = [crystal.copy() for _ in range(SWAPS)]
        for atoms in trades:
            pair = [rng.choice(np.flatnonzero(atoms.symbols == symbol)) for symbol in (first, second)]
            atoms.positions[pair] = atoms.positions[pair[::-1]]
        minima = minimize(
            evaluator, [("the crystal", atoms) for atoms in trades], RelaxOptions(0.05, steps=50)
        )
        is_known = [limit is None or largest_uncertainty(each.outputs) < limit for each in minima]
        cost = float(np.median([each.outputs.energy for each in minima])) - perfect
        if all(is_known) and cost < LEAST_COST * units.kB * temperature:
            raise InputError(
                f"{first} and {second} trade places for only {cost:.2f} eV, so near {temperature:.0f} K the "
                f"crystal is a disordered alloy; {ADVICE}"
            )
