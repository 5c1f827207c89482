"""Guesses at a molecule's conformers, and telling apart those that a model has relaxed."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from ase import Atoms
from rdkit import Chem, rdBase
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers
from scipy.spatial.distance import pdist

from symmforce.workflows.properties.point_group import SAME_SHAPE
from symmforce.workflows.properties.topology import Topology, kinds_of
from symmforce.workflows.structures import Plausibility, moved_to

# A molecule with one bond that can turn gets the fewest guesses, and each further such bond triples them.
FEWEST_GUESSES = 30
MOST_GUESSES = 400


def guesses_for(topology: Topology) -> list[Atoms]:
    """Return the structure itself and other shapes of it, with the likelier ones first."""
    turning = sum(not each.is_rigid and not _is_a_methyl(each.sides, topology) for each in topology.torsions)
    count = min(MOST_GUESSES, FEWEST_GUESSES * 3 ** max(0, turning - 1))
    shapes = _twisted(topology, count) if topology.molecule is None else _embedded(topology, count)
    own = [atoms for atoms in map(topology.same_compound, shapes) if atoms is not None]
    return [topology.atoms, *(own[index] for index in distinct(own))]


def _is_a_methyl(sides: np.ndarray, topology: Topology) -> bool:
    kinds = kinds_of(topology.atoms)
    return any(np.sum(sides == side) == 3 and not np.ptp(kinds[sides == side]) for side in (-1, 1))


def _embedded(topology: Topology, count: int) -> list[Atoms]:
    """Return the minima of a classical force field from random shapes, with the lowest first."""
    assert topology.molecule is not None
    molecule = Chem.Mol(topology.molecule)
    settings: Any = rdDistGeom.KDG()
    settings.randomSeed, settings.forceTransAmides = 1, False
    with rdBase.BlockLogs():
        rdDistGeom.EmbedMultipleConfs(molecule, count, settings)
        if molecule.GetNumConformers() and rdForceFieldHelpers.MMFFHasAllMoleculeParams(molecule):
            found = rdForceFieldHelpers.MMFFOptimizeMoleculeConfs(molecule, maxIters=2000)
            order = np.argsort([energy for _, energy in found]).tolist()
        else:
            order = list(range(molecule.GetNumConformers()))
    place = np.argsort(topology.order)
    return [moved_to(topology.atoms, molecule.GetConformer(index).GetPositions()[place]) for index in order]


def _twisted(topology: Topology, count: int) -> Iterator[Atoms]:
    """Yield shapes of a molecule whose bonds RDKit cannot tell, with each torsion turned by lot."""
    rng, is_unphysical = np.random.default_rng(0), Plausibility([topology.atoms])
    torsions = [each for each in topology.torsions if not each.is_rigid]
    for _ in range(count * bool(torsions)):
        atoms = topology.atoms
        for torsion in torsions:
            atoms = torsion.turned(atoms, rng.integers(6) * np.pi / 3)
        if not is_unphysical(atoms):
            yield atoms


def distinct(structures: Iterable[Atoms]) -> list[int]:
    """Return the indices of the first of each shape.

    A mirror image is the same shape, and so is one in which like atoms have traded places.
    """
    kept: dict[int, np.ndarray] = {}
    for index, atoms in enumerate(structures):
        first, second = (kinds_of(atoms)[ends] for ends in np.triu_indices(len(atoms), 1))
        distances = pdist(atoms.positions)
        # The sum and the product name a pair's two kinds, in either order.
        distances = distances[np.lexsort([distances, first * second, first + second])]
        if all(abs(distances - other).max(initial=0) > SAME_SHAPE for other in kept.values()):
            kept[index] = distances
    return list(kept)
