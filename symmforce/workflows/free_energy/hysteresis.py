"""Naming the slow motion in which the runs from the two ends still differ."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii

from symmforce.backends.restraint import Term
from symmforce.data.neighbors import find_neighbors
from symmforce.workflows.free_energy.reaction import Part, Reaction, coordinate_of, torsions_of
from symmforce.workflows.free_energy.windows import Window
from symmforce.workflows.structures import moved_to

NEAR = 4.5  # Å. Motions are looked for within this distance of the coordinate's atoms.
BONDED = 1.7  # Å. Only atoms so near to the coordinate's have distances that count.
SHELL = 0.7  # Å. An atom's first shell ends this far beyond the covalent radii.
# A motion counts as varying by at least these degrees, Å and atoms, or chance would name a stiff one.
LEAST_SCATTER = {"°": 10.0, " Å": 0.08, "": 0.3}
STANDS_OUT = 2.5  # It is named if its two means differ by this many times its scatter.


def slow_motion(reaction: Reaction, windows: Sequence[Window]) -> str | None:
    """Return a clause on the torsion, distance or shell that differs most, if one stands out."""
    best, clause = STANDS_OUT, None
    for window in windows:
        sides = [[moved_to(reaction.first, each) for each in walker.frames] for walker in window.walkers]
        for name, unit, values in _motions(reaction, [*sides[0], *sides[1]]):
            runs = np.split(values, [len(sides[0])])
            if unit == "°":
                means = [np.angle(np.exp(1j * np.radians(run)).mean(), deg=True) for run in runs]
                runs = [mean + _within_a_turn(run - mean) for run, mean in zip(runs, means, strict=True)]
            first, last = (float(run.mean()) for run in runs)
            gap = abs(_within_a_turn(first - last) if unit == "°" else first - last)
            score = gap / np.sqrt(np.mean([run.var() for run in runs]) + LEAST_SCATTER[unit] ** 2)
            if score > best:
                best = score
                clause = (
                    f"near {reaction.sign * window.center:.3g} {reaction.unit}, the {name} is "
                    f"{first:.3g}{unit} from the first end and {last:.3g}{unit} from the last"
                )
    return clause


def _within_a_turn(degrees: np.ndarray | float) -> np.ndarray:
    return (np.asarray(degrees) + 180) % 360 - 180


def _motions(reaction: Reaction, frames: Sequence[Atoms]) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each one's name, its unit, and its value in each frame."""
    example, own = frames[0], np.unique(reaction.coordinate.ends).tolist()
    distances = np.min([example.get_distances(atom, range(len(example)), mic=True) for atom in own], 0)
    parts = [part for part in torsions_of(example) if distances[list(part.atoms)].min() < NEAR]
    hydrogens = example.numbers == 1
    parts = [part for part in parts if not _turns_like_atoms(example, part)]
    bonded = np.flatnonzero((distances < BONDED) & (~hydrogens | (distances == 0))).tolist()
    parts += [Part(Term.DISTANCE, pair) for pair in combinations(bonded, 2)]
    if parts:
        coordinate = coordinate_of(parts, example, example)
        values = coordinate.weights * [coordinate.terms(frame.positions)[0] for frame in frames]
        for part, column in zip(parts, values.T, strict=True):
            yield part.name(example), "°" if part.kind == Term.TORSION else " Å", column
    radii = covalent_radii[example.numbers]
    shells = []
    for frame in frames:
        center, neighbor, vectors = find_neighbors(frame, 2 * radii.max() + SHELL)
        is_near = np.linalg.norm(vectors, axis=1) < radii[center] + radii[neighbor] + SHELL
        shells.append((center[is_near], example.numbers[neighbor[is_near]]))
    for atom in own:
        for number in np.unique(example.numbers):
            counts = [np.sum((center == atom) & (numbers == number)) for center, numbers in shells]
            name = f"number of {chemical_symbols[number]} atoms around {example.symbols[atom]}{atom}"
            yield name, "", np.array(counts, float)


def _turns_like_atoms(atoms: Atoms, torsion: Part) -> bool:
    """Say whether an end of it is a methyl's hydrogen, whose turn changes nothing."""
    hydrogens = np.flatnonzero(atoms.numbers == 1)
    return any(
        end in hydrogens and (atoms.get_distances(middle, hydrogens, mic=True) < 1.3).sum() >= 3
        for end, middle in (torsion.atoms[:2], torsion.atoms[:1:-1])
    )
