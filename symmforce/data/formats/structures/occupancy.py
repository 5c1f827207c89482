"""An ordered supercell, drawn at random, of a crystal whose sites are partly occupied."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from symmforce.data.formats.species import NUMBERS, set_species
from symmforce.data.neighbors import find_neighbors
from symmforce.errors import InputError

FULL = 0.995  # An occupancy from this on is 1.
SITES = 64, 2000  # the fewest and the most in the supercell
ROUNDING = 0.005  # The supercell grows until whole numbers of atoms give each occupancy this closely.
# As a share of the covalent radii's sum. Of two such places, as of a split site, one stays empty.
TOO_CLOSE = 0.7
ATTEMPTS = 20


class Site(NamedTuple):
    label: str
    fractions: np.ndarray  # (3,) of the cell vectors
    shares: dict[int, float]  # the occupancy of each species


def ordered_supercell(sites: list[Site], cell: np.ndarray, seed: int, location: str) -> Atoms:
    orbits = defaultdict(list)
    for index, site in enumerate(sites):
        if sum(site.shares.values()) > 1 + 2 * ROUNDING:
            raise InputError(f"{location}: the occupancies of the site {site.label} add up to more than 1")
        orbits[site.label].append(index)
    unit = Atoms(scaled_positions=[site.fractions for site in sites], cell=cell, pbc=True)
    unit.numbers = NUMBERS[[max(site.shares, key=site.shares.__getitem__) for site in sites]]
    counts = _copies(unit, [(len(members), sites[members[0]].shares) for members in orbits.values()])
    supercell, copies = unit.repeat(counts), math.prod(counts)
    radii = covalent_radii[supercell.numbers]
    center, neighbor, vectors = find_neighbors(supercell, 2 * TOO_CLOSE * radii.max(), location=location)
    is_partial = np.tile([sum(site.shares.values()) < FULL for site in sites], copies)
    is_close = np.linalg.norm(vectors, axis=1) < TOO_CLOSE * (radii[center] + radii[neighbor])
    rivals = defaultdict(list)
    for first, second in np.transpose([center, neighbor])[
        is_close & is_partial[center] & is_partial[neighbor]
    ]:
        rivals[first].append(second)

    rng = np.random.default_rng(seed)
    for _ in range(ATTEMPTS):
        species = np.zeros(len(supercell), int)  # 0 is a vacancy.
        for members in orbits.values():
            places = rng.permutation(np.add.outer(len(unit) * np.arange(copies), members).ravel())
            wanted = _whole_atoms(sites[members[0]].shares, len(places))
            for place in places:
                if wanted and not species[rivals[place]].any():
                    species[place] = wanted.pop()
            if wanted:
                break
        else:
            atoms = supercell[species > 0]
            set_species(atoms, species[species > 0])
            return atoms
    raise InputError(f"{location}: its partly occupied sites lie too close together to be filled at random")


def _whole_atoms(shares: dict[int, float], places: int) -> list[int]:
    """The species of each atom. Rounding the running sum keeps a full site full."""
    counts = np.diff(np.rint(places * np.cumsum([0, *shares.values()]).clip(max=1))).astype(int)
    return np.repeat(list(shares), counts).tolist()


def _copies(unit: Atoms, orbits: list[tuple[int, dict[int, float]]]) -> tuple[int, ...]:
    """Along each cell vector. The shortest side grows, until the occupancies come out whole."""
    counts = np.ones(3, int)
    errors: dict[tuple[int, ...], float] = {}
    while not errors or counts.prod() * len(unit) <= SITES[1]:
        if counts.prod() * len(unit) >= SITES[0]:
            pairs = [(size * counts.prod(), share) for size, shares in orbits for share in shares.values()]
            error = max(abs(round(places * share) / places - share) for places, share in pairs)
            errors[tuple(counts.tolist())] = max(error, ROUNDING)
        counts[(counts * unit.cell.lengths()).argmin()] += 1
    return min(errors, key=errors.__getitem__)
