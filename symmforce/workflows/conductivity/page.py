"""The page of `conductivity`."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from symmforce.report.html import findings, heading, image
from symmforce.report.panels import panels
from symmforce.workflows.conductivity.results import UNIT, Conduction, ThermalConductivity


def sections(found: Conduction) -> Iterator[str]:
    yield findings(found)
    if len(found.by_temperature) > 1:
        yield image(_against_temperature(found.by_temperature), "The conductivity against the temperature")
    for each in found.by_temperature:
        yield heading(f"{each.temperature:g} K", f"{each.reason} The density is {each.density:.4g} g/cm³.")
        yield image(_details(each), "The convergence, and the share of each frequency")


def _against_temperature(found: Sequence[ThermalConductivity]) -> Figure:
    figure, (axes,) = panels(1)
    for method in sorted({each.method for each in found}):
        rows = [(each.temperature, each.value, each.error) for each in found if each.method == method]
        axes.errorbar(*np.transpose(sorted(rows)), marker="o", markersize=4, label=method)
    axes.set(title="thermal conductivity", xlabel="K", ylabel=UNIT, ylim=(0, None))
    axes.legend()
    return figure


def _details(found: ThermalConductivity) -> Figure:
    figure, (convergence, shares) = panels(2)
    _draw_trials(convergence, found)
    shares.plot([0, *found.shares.frequencies], [0, *(100 * found.shares.cumulative)])
    shares.set(title="carried up to each frequency", xlabel="THz", ylabel="%", xlim=(0, None))
    return figure


def _draw_trials(axes: Axes, found: ThermalConductivity) -> None:
    """The band is the answer with its error."""
    for atoms in sorted({trial.atoms for trial in found.trials}):
        rows = [
            (trial.drive or np.prod(trial.mesh or 1) ** (-1 / 3), trial.value, trial.error or 0.0)
            for trial in found.trials
            if trial.atoms == atoms
        ]
        axes.errorbar(*np.transpose(sorted(rows)), marker="o", markersize=4, label=f"{atoms} atoms")
    answer = found.classical_value or found
    assert answer.value is not None and answer.error is not None
    axes.axhspan(answer.value - answer.error, answer.value + answer.error, color="0.85", zorder=0)
    label = "1 / points along the mesh" if found.method == "phonons" else "driving force, 1/Å"
    axes.set(title="convergence", xlabel=label, ylabel=UNIT, xlim=(0, None), ylim=(0, None))
    axes.legend()
