"""The page of `barrier --free-energy`."""

from collections.abc import Iterator, Mapping

from ase import Atoms
from matplotlib.figure import Figure

from symmforce.report.html import findings, heading, image
from symmforce.report.panels import panels
from symmforce.report.structures import drawn
from symmforce.workflows.free_energy.results import FreeEnergy


def sections(found: FreeEnergy, structures: Mapping[str, Atoms]) -> Iterator[str]:
    yield findings(found)
    yield heading(
        "The profile",
        f"It joins {found.windows} windows, of {found.time_ps:.0f} ps in all. The thin lines should "
        "agree: each has only the runs that were led there from one end.",
    )
    yield image(_profile(found), "The free energy along the coordinate")
    yield image(drawn(structures), "Frames along the coordinate")


def _profile(found: FreeEnergy) -> Figure:
    figure, (axes,) = panels(1, size=(7.2, 3.4))
    profile = found.profile
    axes.fill_between(
        profile.coordinate,
        profile.free_energy - profile.error,
        profile.free_energy + profile.error,
        color="0.8",
    )
    axes.plot(profile.coordinate, profile.free_energy, "k")
    axes.plot(profile.coordinate, profile.from_first_end, linewidth=0.8, label="from the first end")
    axes.plot(profile.coordinate, profile.from_last_end, linewidth=0.8, label="from the last end")
    axes.set(xlabel=f"{found.coordinate}, {found.unit}", ylabel="eV")
    axes.legend()
    return figure
