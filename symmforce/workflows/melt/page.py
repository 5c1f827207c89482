"""The page of `melt`."""

from collections.abc import Iterator, Mapping

import numpy as np
from ase import Atoms
from matplotlib.figure import Figure

from symmforce.report.html import findings, heading, image
from symmforce.report.panels import panels
from symmforce.report.structures import drawn
from symmforce.workflows.melt.results import Melting


def sections(found: Melting, structures: Mapping[str, Atoms]) -> Iterator[str]:
    yield findings(found)
    yield heading(
        "The liquid over the solid", f"From {found.atoms} atoms. Dots are the temperatures that were run."
    )
    yield image(_curves(found), "The differences in free energy and in enthalpy")
    yield image(drawn(structures), "The solid and the liquid")


def _curves(found: Melting) -> Figure:
    figure, (free_energy, enthalpy) = panels(2)
    curves = found.curves
    differences, melting_point = 1000 * curves.free_energy, found.melting_point.value
    free_energy.plot(curves.temperatures, differences, label="the model")
    free_energy.axhline(0, color="0.3", linewidth=0.6)
    if melting_point:
        free_energy.axvline(melting_point, color="0.4", linestyle="dashed", linewidth=0.8)
    if melting_point and found.teacher_correction:
        shift = np.interp(melting_point, curves.temperatures, differences)
        free_energy.plot(curves.temperatures, differences - shift, label="corrected")
        free_energy.legend()
    free_energy.set(title="free energy", xlabel="K", ylabel="meV/atom")
    enthalpy.plot(curves.temperatures, 1000 * curves.enthalpy)
    enthalpy.plot(curves.sampled_temperatures, 1000 * curves.sampled_enthalpy, "ko", markersize=4)
    enthalpy.set(title="enthalpy", xlabel="K", ylabel="meV/atom", ylim=(0, 1250 * curves.enthalpy.max()))
    return figure
