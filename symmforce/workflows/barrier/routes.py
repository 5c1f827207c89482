"""A band for each plausible matching of the atoms, and the model's choice between them."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms

from symmforce.dynamics.band import climb
from symmforce.errors import InputError, SimulationError
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import largest_uncertainty
from symmforce.runs.journal import Journal
from symmforce.teachers.query import digest_of
from symmforce.workflows.barrier.ends import Ends, length_of
from symmforce.workflows.barrier.matching import SAME_PLACE, Matching
from symmforce.workflows.barrier.path import interpolated
from symmforce.workflows.structures import moved_to

logger = logging.getLogger(__name__)

BAND_FMAX = 0.02  # eV/Å. Newton's method takes the saddle on from there.
FINER = 3  # A band that finds no maximum is tried again with this many times the images.
SAME_HEIGHT = 0.005  # eV. Of routes whose barriers are this near, the likelier matching is taken.


class Route(NamedTuple):
    matching: Matching
    images: list[Atoms]  # with the two ends
    energies: np.ndarray  # eV
    uncertainty: float  # eV/Å, the largest of any atom between the ends
    converged: bool

    @property
    def top(self) -> int:
        """The highest image between the ends."""
        return 1 + int(self.energies[1:-1].argmax())

    @property
    def height(self) -> float:
        """eV above the first end, and infinite if atoms have collided."""
        return float(np.nan_to_num(self.energies.max() - self.energies[0], nan=math.inf))


def routes_of(
    evaluator: Evaluator,
    ends: Ends,
    first: Atoms,
    last: Atoms,
    images: int | None,
    fmax: float,
    reach: float = math.inf,
    journal: Journal | None = None,
) -> list[Route]:
    """Return one for each matching of the relaxed ends, with the likeliest first.

    A band gives up once an atom has moved farther than `reach` Å and than its path is long.
    """

    def relaxed(given: list[Atoms], matching: Matching) -> tuple[list[np.ndarray], bool]:
        if journal:
            logger.info("Relaxing the path on which %s.", matching.description())
        limit = max(reach, length_of(given))
        band = climb(evaluator, interpolated(given, images), fmax, limit)
        if band.converged and not has_maximum(band.energies):
            # Two minima have a maximum between them, so it is narrow enough to hide between the images.
            finer = climb(evaluator, interpolated(given, FINER * len(band.images)), fmax, limit)
            band = finer if finer.converged else band
        return [atoms.positions for atoms in band.images], band.converged

    routes = []
    for matching in ends.matchings(first, last):
        if length_of(given := ends.path(matching)) < SAME_PLACE:
            continue
        name = f"band to {digest_of(given[-1])}"
        positions, converged = (journal or Journal()).remember(name, partial(relaxed, given, matching))
        path = [moved_to(given[0], each) for each in positions]
        try:
            outputs = [evaluator.of(atoms) for atoms in path]
        except InputError:  # Atoms coincide, or are lost.
            continue
        energies = np.array([each.energy for each in outputs])
        routes.append(
            Route(matching, path, energies, max(map(largest_uncertainty, outputs[1:-1])), converged)
        )
    if not routes:
        raise SimulationError("both ends relax to the same minimum, or atoms collide between them")
    return routes


def has_maximum(energies: np.ndarray) -> bool:
    """Say whether an image stands out above both ends."""
    return bool(energies[1:-1].max() > energies[[0, -1]].max() + SAME_HEIGHT)


def lowest_route(routes: Sequence[Route], limit: float | None) -> Route:
    """Return the one with the lowest barrier, among those that stay within the model's data if any does.

    If none does, the model's energies decide nothing, and the least uncertain routes stand in. A band that
    has not settled may step over its barrier, so it counts only if none has settled.
    """
    least = min(route.uncertainty for route in routes)
    known = [route for route in routes if route.uncertainty <= max(limit or 0, 2 * least)] or routes
    known = [route for route in known if route.converged] or known
    lowest = min(route.height for route in known)
    return next(route for route in known if route.height <= lowest + SAME_HEIGHT)


def choice_note(chosen: Route, routes: Sequence[Route]) -> str | None:
    """Say how the atoms were matched, unless they kept the order in which they were given."""
    order = chosen.matching.order
    if chosen.matching.is_given:
        return None
    note = f"{np.sum(order != np.arange(len(order)))} atoms of the last end were matched anew"
    note += f", so that {chosen.matching.description()}."
    if len(routes) > 1:
        note += f" Of {len(routes)} plausible matchings, the model has chosen this."
    for route in routes:
        if route.matching.is_given:
            note += f" In the given order {route.matching.description()}, over {route.height:.3g} eV."
    return f"{note} An image between the ends would keep the given order."
