"""The prior that bonds hold when they are stretched further than the data ever has them.

Frames from a cool run show a bond only near its length. Beyond that, a fit is free to let go, and at a higher
temperature the molecule falls apart over a barrier far too low. So batches also get frames that are cut in
two at one bond and pulled apart, with a penalty if the bond pulls less than it was seen to in the data.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from symmforce.data.batch import Neighborhoods
from symmforce.training.examples import Example, ExampleSet
from symmforce.training.priors.demand import Demand

# Distances in sums of covalent radii. A pair of elements with any distance between these two makes and breaks
# bonds in the data, which then speaks for itself.
BONDED, APART = 1.25, 1.45
SAMPLES = 1000  # bonds that are drawn from the data
MIN_SAMPLES = 20  # of a pair of elements, to know how hard its bonds pull
MAX_ATOMS = 500  # A larger frame would fill a batch by itself.
PULL_QUANTILE = 0.99  # of the pulls in the data, which a stretched bond must reach
SHORTEST_STRETCH = 1.05  # times the longest bond in the data
LONGEST_STRETCH = 1.55  # times the median bond. A Morse bond there still has over half of its greatest pull.
# An atom that comes this near to a third as its bond is stretched may pass over to it, as a proton does in
# ice.
ACCEPTOR_REACH = 1.9  # sums of covalent radii
ACCEPTOR_COSINE = 0.5  # of the widest angle between the stretch and the way to that third atom
BATCH_SHARE = 0.12  # of a batch's atoms
WEIGHT = 3e-4  # of each bond, in the squared loss


@dataclass(frozen=True)
class Cut:
    """A frame that one bond alone holds together."""

    structure: Neighborhoods
    moving: np.ndarray  # (atoms,) True for the part that is pulled away
    direction: np.ndarray  # (3,) along the bond, towards that part
    length: float  # Å
    pair: int  # of elements, with the lower one first
    pull: float  # eV/Å, with which the labelled forces draw the moving part back

    def stretched(self, length: float) -> Neighborhoods:
        structure = self.structure
        shift = (length - self.length) * self.direction
        crossing = self.moving[structure.neighbor].astype(int) - self.moving.repeat(structure.counts)
        vectors = (structure.vectors + crossing[:, None] * shift).astype(structure.vectors.dtype)
        return replace(
            structure, vectors=vectors, positions=structure.positions + self.moving[:, None] * shift
        )


class Stretching(NamedTuple):
    """How far the bonds of a pair of elements are stretched, in Å, and how hard they must then pull."""

    shortest: float
    longest: float
    pull: float


class BondPrior:
    """It acts on the data's lasting bonds that are in no ring. A solid has none."""

    def __init__(self, examples: ExampleSet, numbers: Sequence[int]) -> None:
        by_pair = defaultdict(list)
        for cut in _sample_cuts(examples, numbers):
            by_pair[cut.pair].append(cut)
        self.cuts: list[Cut] = []
        self.stretching: dict[int, Stretching] = {}
        for pair, cuts in sorted(by_pair.items()):
            lengths = [cut.length for cut in cuts]
            pull = float(np.quantile([cut.pull for cut in cuts], PULL_QUANTILE))
            if len(cuts) >= MIN_SAMPLES and pull > 0:
                longest = LONGEST_STRETCH * float(np.median(lengths))
                self.stretching[pair] = Stretching(SHORTEST_STRETCH * max(lengths), longest, pull)
                self.cuts += cuts

    def draw(self, rng: np.random.Generator, batch_atoms: float) -> list[Demand]:
        demands = []
        atoms_left = BATCH_SHARE * batch_atoms
        while self.cuts and atoms_left > 0:
            cut = self.cuts[rng.integers(len(self.cuts))]
            shortest, longest, pull = self.stretching[cut.pair]
            length = shortest + (longest - shortest) * rng.random()
            # A frame that is larger than `atoms_left` is taken only with a chance in proportion.
            if rng.random() * len(cut.moving) < atoms_left:
                backwards = np.outer(cut.moving, -cut.direction)[None]
                demands.append(Demand(cut.stretched(length), backwards, pull, WEIGHT))
            atoms_left -= len(cut.moving)
        return demands


def _sample_cuts(examples: ExampleSet, numbers: Sequence[int]) -> list[Cut]:
    """Draw frames at random, and a bond at random from each."""
    radii = covalent_radii[list(numbers)]
    bond_lengths = np.add.outer(radii, radii).ravel()

    def relative_lengths(structure: Neighborhoods) -> np.ndarray:
        return structure.distances / bond_lengths[structure.pair]

    def never_break(some: list[Example]) -> np.ndarray:
        lasting = np.ones(len(bond_lengths), bool)
        for example in some:
            lengths = relative_lengths(example.neighborhoods)
            lasting[example.neighborhoods.pair[(lengths >= BONDED) & (lengths < APART)]] = False
        return lasting

    is_lasting = examples.minimum(never_break)
    rng = np.random.default_rng(0)
    drawn_ids = rng.integers(examples.size, size=SAMPLES)
    chances = rng.random(SAMPLES)

    def cuts_of(example: Example) -> dict[int, Cut | None]:
        draws = np.flatnonzero(drawn_ids == example.id).tolist()
        if not draws or example.size > MAX_ATOMS or not example.frame.weight_of("forces"):
            return {}
        bonds = np.flatnonzero(relative_lengths(example.neighborhoods) < BONDED)
        choices = bonds[is_lasting[example.neighborhoods.pair[bonds]]]
        if not len(choices):
            return {}
        return {k: _cut(example, bonds, choices[int(chances[k] * len(choices))], radii) for k in draws}

    by_draw = {k: cut for cuts in examples.map(cuts_of) for k, cut in cuts.items() if cut}
    return [by_draw[k] for k in sorted(by_draw)]


def _cut(example: Example, bonds: np.ndarray, edge: int, radii: np.ndarray) -> Cut | None:
    """Cut at one of the bonds, given the covalent radii of the elements.

    The answer is None for a bond in a ring or in a chain through the periodic cell, and for one whose atom
    has somewhere to go.
    """
    structure = example.neighborhoods
    center = structure.center
    i, j = center[edge], structure.neighbor[edge]
    starts, ends = center[bonds], structure.neighbor[bonds]
    is_cut = ((starts == i) & (ends == j)) | ((starts == j) & (ends == i))
    graph = coo_array(
        (np.ones((~is_cut).sum()), (starts[~is_cut], ends[~is_cut])), (example.size, example.size)
    )
    fragment = connected_components(graph, directed=False)[1]
    if fragment[i] == fragment[j] or is_cut.sum() > 2:
        return None
    moving = fragment == fragment[j]
    length = float(np.linalg.norm(structure.vectors[edge]))
    direction = structure.vectors[edge] / length
    stretch = (LONGEST_STRETCH - 1) * structure.vectors[edge]
    if any(_has_somewhere_to_go(structure, fragment, *end, radii) for end in ((j, stretch), (i, -stretch))):
        return None
    low, high = sorted(structure.element[[i, j]])
    pull = -float(example.targets["forces"][moving].sum(0) @ direction)
    return Cut(structure, moving, direction, length, int(low * len(radii) + high), pull)


def _has_somewhere_to_go(
    structure: Neighborhoods, fragment: np.ndarray, atom: int, move: np.ndarray, radii: np.ndarray
) -> bool:
    """Whether moving an atom with its fragment takes it towards a bond with an atom of another fragment."""
    edges = (structure.center == atom) & (fragment[structure.neighbor] != fragment[atom])
    vectors = structure.vectors[edges]
    bond_lengths = radii[structure.element[atom]] + radii[structure.element[structure.neighbor[edges]]]
    is_ahead = vectors @ move > ACCEPTOR_COSINE * np.linalg.norm(vectors, axis=1) * np.linalg.norm(move)
    is_near = np.linalg.norm(vectors - move, axis=1) < ACCEPTOR_REACH * bond_lengths
    return bool((is_ahead & is_near).any())
