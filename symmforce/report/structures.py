"""Pictures of structures."""

from collections.abc import Mapping

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.data.colors import jmol_colors
from ase.utils import rotate
from matplotlib.collections import EllipseCollection
from matplotlib.figure import Figure

from symmforce.report.panels import panels

VIEW = "-70x,-15y"  # for a periodic structure. A molecule is seen across its flattest direction.
MAX_ATOMS = 3000  # of a larger structure, those nearest to its centre are drawn


def drawn(structures: Mapping[str, Atoms], marked: np.ndarray | None = None) -> Figure:
    """A panel for each, under its title. If some atoms are `marked`, the others are faint."""
    figure, boxes = panels(len(structures), size=(3.3, 3.0))
    for axes, (title, atoms) in zip(boxes, structures.items(), strict=True):
        positions = atoms.positions - atoms.positions.mean(0)
        view = rotate(VIEW) if atoms.pbc.any() else np.linalg.eigh(positions.T @ positions)[1][:, ::-1]
        positions = positions @ view
        shown = np.argsort(np.linalg.norm(positions, axis=1))[:MAX_ATOMS]
        shown = shown[np.argsort(positions[shown, 2])]
        numbers, places = atoms.numbers[shown], positions[shown, :2]
        opacity = np.ones(len(shown)) if marked is None else np.where(marked[shown], 1, 0.25)
        sizes = (1.3 if atoms.pbc.any() else 1.9) * covalent_radii[numbers]
        balls = EllipseCollection(
            sizes, sizes, 0 * sizes, units="xy", offsets=places, offset_transform=axes.transData
        )
        balls.set(facecolor=jmol_colors[numbers], edgecolor="0.2", linewidth=0.4, alpha=opacity)
        axes.add_collection(balls)
        low = places.min(0) - sizes.max()
        high = places.max(0) + sizes.max()
        axes.set(title=title, aspect="equal", xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        axes.set_axis_off()
    return figure
