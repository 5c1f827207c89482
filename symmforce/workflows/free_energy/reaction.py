"""A reaction's coordinate: the user's own, or that of the bonds which change, a twist or a hop."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.geometry import find_mic

from symmforce.backends.restraint import Coordinate, Term
from symmforce.data.bonds import Bonds
from symmforce.data.geometry import filled_directions, unboxed
from symmforce.dynamics.start import free_directions
from symmforce.errors import InputError
from symmforce.options.free_energy import FreeEnergyOptions
from symmforce.workflows.barrier.ends import Ends
from symmforce.workflows.barrier.matching import SHOWN_TURN, Matching
from symmforce.workflows.melt.order import has_lattice
from symmforce.workflows.structures import moved_to

NAMES = {"distance": Term.DISTANCE, "angle": Term.ANGLE, "torsion": Term.TORSION, "dihedral": Term.TORSION}
# A term's vectors, each as the places of its two ends among the term's atoms.
VECTORS = {
    Term.DISTANCE: [(0, 1), (0, 0), (0, 0)],
    Term.PROJECTION: [(0, 1), (0, 0), (0, 0)],
    Term.ANGLE: [(1, 0), (1, 2), (0, 0)],
    Term.TORSION: [(0, 1), (1, 2), (2, 3)],
}
MOST_CHANGES = 8  # More bonds than this are no single step.
SHORTEST_HOP = 1.0  # Å
MOST_HOPPERS = 4
GATE = 1.2  # The atoms that a hop passes between lie within this many times the nearest one's distance.
STRAIGHT = 165.0  # Beyond an angle of these degrees, a torsion has no meaning.
SHORTEST_SPAN = {"Å": 0.1, "°": 5.0}
EXAMPLE = "distance(0,1)-distance(1,2), angle(0,1,2) or torsion(0,1,2,3), with atoms counted from 0"


class Part(NamedTuple):
    kind: Term
    atoms: tuple[int, ...]
    weight: float = 1.0
    direction: np.ndarray = np.zeros(3)

    def name(self, structure: Atoms) -> str:
        return f"{self.kind.name.lower()} " + "–".join(f"{structure.symbols[k]}{k}" for k in self.atoms)


@dataclass(frozen=True)
class Reaction:
    """The `coordinate` rises from `low` to `high`. The user's is that times the `sign`."""

    first: Atoms
    last: Atoms | None  # Without it, the range is the user's, and no window lies outside.
    coordinate: Coordinate
    low: float
    high: float
    sign: int
    name: str
    unit: str
    mechanism: str | None
    hoppers: tuple[int, ...] = ()  # If there are any, all other atoms must stay on their sites.

    @classmethod
    def of(cls, structures: Sequence[Atoms], options: FreeEnergyOptions) -> "Reaction":
        if len(structures) == 1 and not (options.along and options.between):
            raise InputError("a free energy needs two ends, or one structure with --along and --between")
        if len(structures) > 1 and options.between:
            raise InputError("between is for one structure; two ends give their own range")
        if len(structures) == 1:
            return _over_range(unboxed(structures[0]), options)
        matching = _matching(structures)
        hoppers = () if options.along else _hoppers(matching)
        if options.along:
            parts = _parsed(options.along, matching.first)
        else:
            parts = _of_hops(matching, hoppers) or _of_bonds(matching) or _of_twist(matching)
        if not parts:
            raise InputError(f"no bond changes, and no atom hops on a lattice; give --along, as {EXAMPLE}")
        coordinate = coordinate_of(parts, matching.first, matching.last)
        low, high = (coordinate(end.positions)[0] for end in (matching.first, matching.last))
        name = f"the way of {matching.description().split(' move')[0]}" if hoppers else None
        reaction = _rising(matching.first, parts, coordinate, low, high, name)
        return replace(reaction, last=matching.last, mechanism=matching.description(), hoppers=hoppers)

    def in_cell(self, cell: np.ndarray) -> "Reaction":
        """Return the same reaction in a cell of another size. Only a hop's length changes with it."""
        factor = (abs(np.linalg.det(cell)) / self.first.cell.volume) ** (1 / 3)
        first, last = (end and moved_to(end, factor * end.positions, cell) for end in (self.first, self.last))
        coordinate = self.coordinate._replace(offsets=factor * self.coordinate.offsets)
        low, high = (each * (factor if self.hoppers else 1) for each in (self.low, self.high))
        assert first
        return replace(self, first=first, last=last, coordinate=coordinate, low=low, high=high)


def coordinate_of(parts: Sequence[Part], first: Atoms, last: Atoms) -> Coordinate:
    """Each vector takes the image that is nearest halfway between the ends. Angles count in degrees."""
    kinds = np.array([part.kind for part in parts])
    ends = np.array([np.array(part.atoms)[VECTORS[part.kind]] for part in parts])
    halfway = (first.positions + last.positions) / 2
    vectors = (halfway[ends[..., 1]] - halfway[ends[..., 0]]).reshape(-1, 3)
    offsets = (find_mic(vectors, first.cell, first.pbc)[0] - vectors).reshape(-1, 3, 3)
    weights = np.array([part.weight for part in parts]) * np.where(kinds >= Term.ANGLE, 180 / math.pi, 1)
    directions = np.array([part.direction for part in parts])
    coordinate = Coordinate(kinds, ends, offsets, directions, weights, np.zeros(len(parts)))
    before = coordinate.terms(first.positions)[0]
    after = coordinate._replace(references=before).terms(last.positions)[0]
    middles = (before + after) / 2
    turns = np.round(middles / math.tau) * (kinds == Term.TORSION)
    return coordinate._replace(references=middles - math.tau * turns)


def _rising(
    first: Atoms, parts: Sequence[Part], coordinate: Coordinate, low: float, high: float, name: str | None
) -> Reaction:
    unit = "°" if parts[0].kind >= Term.ANGLE else "Å"
    terms = (
        f"{'−' if p.weight < 0 else '+'} {f'{abs(p.weight):g} ' * (abs(p.weight) != 1)}{p.name(first)}"
        for p in parts
    )
    name = name or " ".join(terms).removeprefix("+ ")
    if abs(high - low) < SHORTEST_SPAN[unit]:
        raise InputError(f"{name} goes only from {low:.3g} to {high:.3g} {unit}; give another --along")
    sign = 1 if high > low else -1
    coordinate = coordinate._replace(weights=sign * coordinate.weights)
    return Reaction(first, None, coordinate, sign * low, sign * high, sign, name, unit, None)


def _over_range(atoms: Atoms, options: FreeEnergyOptions) -> Reaction:
    parts = _parsed(str(options.along), atoms)
    try:
        low, high = map(float, str(options.between).split(","))
    except ValueError:
        low = high = math.nan
    if not math.isfinite(low + high):
        raise InputError(f"between must be two numbers with a comma between them, not {options.between!r}")
    if len(parts) == 1 and parts[0].kind != Term.TORSION:
        widths = 1 / np.linalg.norm(atoms.cell.complete().reciprocal(), axis=1)
        most, limit = 180.0, "an angle lies between 0 and 180°"
        if parts[0].kind == Term.DISTANCE:
            most = float(widths[atoms.pbc].min(initial=math.inf) / 2)
            limit = "a distance lies above 0" + f" and within half the cell, {most:.2f} Å" * (most < math.inf)
        if not all(0 < each / parts[0].weight < most for each in (low, high)):
            raise InputError(f"between {options.between} is out of range: {limit}")
    return _rising(atoms, parts, coordinate_of(parts, atoms, atoms), low, high, None)


def _parsed(text: str, atoms: Atoms) -> list[Part]:
    term = r"([+-]?)(?:(\d+\.?\d*)\*)?([a-z]+)\((\d+(?:,\d+)*)\)"
    bare, parts = re.sub(r"\s", "", text.lower()).replace("−", "-"), []
    if not re.fullmatch(f"{term}((?=[+-]){term})*", bare, re.ASCII):
        raise InputError(f"along must be as {EXAMPLE}, not {text!r}")
    for sign, factor, word, listed in re.findall(term, bare):
        indices = tuple(map(int, listed.split(",")))
        if word not in NAMES or not len(indices) == len(set(indices)) == 1 + np.max(VECTORS[NAMES[word]]):
            raise InputError(f"along must be as {EXAMPLE}, not {word}({listed})")
        if max(indices) >= len(atoms):
            raise InputError(f"along names atom {max(indices)}, and the last has the index {len(atoms) - 1}")
        parts.append(Part(NAMES[word], indices, float(sign + (factor or "1"))))
    if len({part.kind >= Term.ANGLE for part in parts}) > 1 or not all(part.weight for part in parts):
        raise InputError("along may add up distances or angles, but not both, and none with a factor of 0")
    return parts


def _matching(structures: Sequence[Atoms]) -> Matching:
    """A solvent's molecules have no sites, so the ends of a solution keep their given order."""
    first, last = structures[0], structures[-1]
    is_alike = np.array_equal(first.numbers, last.numbers) and np.allclose(first.cell, last.cell, atol=1e-4)
    if not (is_alike and filled_directions(first).any() and not _has_sites(first)):
        first, *_, last = Ends(structures).images
    return Matching.of(first, last, np.arange(len(first)))


def _has_sites(atoms: Atoms) -> bool:
    is_filled = filled_directions(atoms)
    return bool(is_filled.any()) and (
        not is_filled.all() or not free_directions(atoms).all() or has_lattice(atoms)
    )


def _hoppers(matching: Matching) -> tuple[int, ...]:
    """A molecule that reacts on a surface goes by its bonds, but a network's bonds change at any hop."""
    movers = np.flatnonzero(matching.moves > matching.moves.max() / 2)
    is_hop = (
        matching.moves.max() > SHORTEST_HOP and len(movers) <= MOST_HOPPERS and _has_sites(matching.first)
    )
    return tuple(movers.tolist()) if is_hop and matching.changes not in (1, 2) else ()


def _of_hops(matching: Matching, hoppers: Sequence[int]) -> list[Part]:
    """Return each hopper's way past the atoms that it squeezes between, and the mean over the hoppers."""
    first, last, parts = matching.first, matching.last, []
    halfway = moved_to(first, (first.positions + last.positions) / 2)
    others = np.delete(np.arange(len(first)), hoppers)
    for hopper in hoppers:
        direction = (last.positions[hopper] - first.positions[hopper]) / matching.moves[hopper]
        distances = halfway.get_distances(hopper, others, mic=True)
        gate = others[distances < GATE * distances.min()].tolist()
        parts += [Part(Term.PROJECTION, (k, hopper), 1 / len(gate) / len(hoppers), direction) for k in gate]
    return parts


def _of_bonds(matching: Matching) -> list[Part]:
    if matching.changes > MOST_CHANGES:
        raise InputError(f"{matching.changes} bonds differ between the ends; give --along, as {EXAMPLE}")
    broken, formed = map(sorted, matching.changed_bonds)
    return [Part(Term.DISTANCE, pair, 1.0 if pair in broken else -1.0) for pair in (*broken, *formed)]


def torsions_of(atoms: Atoms) -> list[Part]:
    """Return one about each bond, between its heaviest neighbours, and one for each atom with three bonds."""
    bonds, masses = Bonds.of(atoms), atoms.get_masses()

    def neighbors(atom: int) -> list[int]:
        return sorted(set(bonds.neighbor[bonds.center == atom].tolist()), key=lambda k: (-masses[k], k))

    chains: list[tuple[int, ...]] = []
    for b, c in sorted(bonds.pairs()):
        arms = product((k for k in neighbors(b) if k != c), (k for k in neighbors(c) if k != b))
        chains += [(a, b, c, d) for a, d in arms if a != d][:1]
    chains += [(*around, k) for k in range(len(atoms)) if len(around := neighbors(k)) == 3]
    bent = (chain for chain in chains if atoms.get_angles([chain[:3], chain[1:]], mic=True).max() < STRAIGHT)
    return [Part(Term.TORSION, chain) for chain in bent]


def _of_twist(matching: Matching) -> list[Part]:
    """Return the torsion that changes most. One of hydrogens comes last, since methyls turn by chance."""
    if not (parts := torsions_of(matching.first)):
        return []
    coordinate = coordinate_of(parts, matching.first, matching.last)
    before, after = (coordinate.terms(end.positions)[0] for end in (matching.first, matching.last))
    turns = np.degrees(abs(after - before))
    is_heavy = np.array([matching.first.numbers[list(part.atoms)].min() > 1 for part in parts])
    best = int(np.argmax((turns > SHOWN_TURN) * (turns + 180 * is_heavy)))
    return [parts[best]] if turns[best] > SHOWN_TURN else []
