"""Finding the site that each atom lies on."""

from itertools import product

import numpy as np
from ase import Atoms

from symmforce.data.nearest import tree_of
from symmforce.data.neighbors import compact_cell


class SiteFinder:
    """The atoms of one structure are the sites. An atom lies on the nearest, if that is within `reach` Å.

    With `by_element`, a site takes only atoms of its own element.
    """

    def __init__(self, sites: Atoms, reach: float, by_element: bool) -> None:
        positions, self._cell = compact_cell(sites)
        self._inverse = np.linalg.inv(self._cell)
        self._pbc, self._reach, self._by_element = sites.pbc, reach, by_element
        images = np.array(list(product(*([-1, 0, 1] if each else [0] for each in sites.pbc))))
        fractions = (positions @ self._inverse + images[:, None]).reshape(-1, 3)
        margins = reach * np.linalg.norm(self._inverse, axis=0)
        is_near = ((abs(fractions - 0.5) <= 0.5 + margins) | ~sites.pbc).all(1)
        self._site = np.tile(np.arange(len(sites)), len(images))[is_near]
        self._tree = tree_of(self._points(fractions[is_near] @ self._cell, sites.numbers[self._site]))

    def __call__(self, positions: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each atom's site or -1, and (atoms, 3) its offset from there or zeros."""
        wrapped = positions - (np.floor(positions @ self._inverse) * self._pbc) @ self._cell
        distances, found = self._tree.query(self._points(wrapped, numbers), distance_upper_bound=self._reach)
        is_found = np.isfinite(distances)
        found = np.where(is_found, found, 0)
        return np.where(is_found, self._site[found], -1), (wrapped - self._tree.data[found, :3]) * is_found[
            :, None
        ]

    def _points(self, positions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """A fourth coordinate keeps the elements apart."""
        return np.column_stack([positions, 2 * self._reach * numbers * self._by_element])
