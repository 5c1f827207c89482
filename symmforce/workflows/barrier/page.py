"""The page of `barrier`."""

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms
from matplotlib.figure import Figure
from scipy.interpolate import CubicHermiteSpline

from symmforce.report.html import findings, heading, image
from symmforce.report.panels import panels
from symmforce.report.structures import drawn
from symmforce.workflows.barrier.results import Barrier, Profile


def sections(found: Barrier, images: Sequence[Atoms]) -> Iterator[str]:
    yield findings(found)
    yield heading("The path", "The model's energy, with a dot for each image.")
    yield image(_profile(found.path), "The energy along the path")
    top = 1 + int(found.path.energies[1:-1].argmax())
    moves = np.linalg.norm(images[-1].positions - images[0].positions, axis=1)
    shown = {"initial": images[0], "saddle": images[top], "final": images[-1]}
    yield image(drawn(shown, marked=moves > moves.max() / 2), "The ends and the saddle")


def _profile(path: Profile) -> Figure:
    figure, (axes,) = panels(1, size=(7.2, 3.2))
    along = np.linspace(0, path.distances[-1], 200)
    axes.plot(along, CubicHermiteSpline(path.distances, path.energies, path.slopes)(along))
    axes.plot(path.distances, path.energies, "ko", markersize=4)
    axes.set(xlabel="along the path, Å", ylabel="eV")
    return figure
