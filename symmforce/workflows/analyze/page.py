"""The page of `analyze`."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from ase import Atoms, units
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from symmforce.files import FilePath
from symmforce.report.html import findings, heading, image, tag, write_page
from symmforce.report.panels import logarithmic, panels
from symmforce.report.structures import drawn
from symmforce.results import declared_figures
from symmforce.workflows.analyze.results import (
    MAX_PAIRS,
    ROOM_TEMPERATURE,
    SPECTRA,
    TRANSPORT,
    Analysis,
    Arrhenius,
    Curve,
    Spectrum,
    Stretch,
)

HISTORIES = {
    "temperature_K": "temperature, K",
    "potential_eV": "potential energy, eV",
    "density_g_cm3": "density, g/cm³",
}


def write_analysis_page(path: FilePath, title: str, found: Analysis | Arrhenius, last: Atoms) -> None:
    sections = _sections(found) if isinstance(found, Analysis) else _sections_of_several(found)
    write_page(path, title, chain(sections, _structure(last)))


def _structure(last: Atoms) -> Iterator[str]:
    atoms = last.copy()
    atoms.wrap()
    yield image(drawn({"the last frame": atoms}), "The last frame")


def _sections_of_several(found: Arrhenius) -> Iterator[str]:
    yield findings(found)
    if found.activation_energy:
        yield heading(
            "Arrhenius plot", "Bars are one standard error, and the bar at 300 K is the 95% interval."
        )
        yield image(_arrhenius(found), "Diffusion against the inverse temperature")


def _arrhenius(found: Arrhenius) -> Figure:
    figure, (axes,) = panels(1, size=(7.2, 3.8))
    inverse = 1000 / np.array([*found.temperatures, ROOM_TEMPERATURE])
    for color, (name, energy) in enumerate(found.activation_energy.items()):
        figures, cold = [run.diffusion[name] for run in found.runs], found.diffusion_at_300K[name]
        values, errors = np.array(
            [(None, None) if each.note else (each.value, each.error) for each in figures], float
        ).T
        assert cold.value and cold.interval and energy.value is not None
        line = cold.value * np.exp(energy.value * (inverse[-1] - inverse) / (1000 * units.kB))
        axes.errorbar(inverse[:-1], values, errors, fmt=f"oC{color}", label=name)
        axes.plot(inverse, line, f"C{color}--", linewidth=0.9)
        axes.vlines(inverse[-1], *cold.interval, f"C{color}", linewidth=3)
    axes.set(xlabel="1000 K / T", ylabel="diffusion, Å²/ps")
    logarithmic(axes, "y")
    axes.legend()
    return figure


def _sections(found: Analysis) -> Iterator[str]:
    yield findings(found)
    yield tag("p", f"From {found.frames:,} frames. Each ± and each band is one standard error.")
    if found.ramp and any(stretch.figures() for stretch in found.ramp):
        yield heading("Along the ramp", "Each dot is a tenth of the run.")
        yield image(_ramp(found.ramp), "The figures against the temperature")
    for name in SPECTRA:
        if (spectrum := getattr(found, name)) and spectrum.curves:
            yield heading(name.replace("_", " ").capitalize(), "Of classical nuclei.")
            yield image(_spectrum(spectrum), name.replace("_", " "))
    if any(curve.value.any() for curve in found.msd.values()):
        yield heading(
            "Mean squared displacements", "Diffusion has a slope of 1 on the right. Dashes mark the fit."
        )
        yield image(_displacements(found), "Mean squared displacements")
    if shown := [
        name for name in TRANSPORT if getattr(found, name) and getattr(found, name).running_integral
    ]:
        yield heading(
            "Green–Kubo integrals", "Each should level off at its dashed line, which is the figure."
        )
        yield image(_integrals(found, shown), "Green–Kubo integrals")
    if found.rdf:
        yield heading("Radial distributions", "The dashed line ends the shell that is counted.")
        yield image(_distributions(found), "Radial distributions")
    if shown := [name for name in HISTORIES if name in found.history]:
        yield heading("History", "The grey part is left out.")
        yield image(_history(found, shown), "History")


def _band(axes: Axes, x: np.ndarray | None, curve: Curve, label: str | None = None) -> None:
    assert x is not None
    (line,) = axes.plot(x, curve.value, linewidth=1.2, label=label)
    low, high = curve.value - curve.error, curve.value + curve.error
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.25, linewidth=0)


def _ramp(stretches: list[Stretch]) -> Figure:
    points: dict[tuple[str, str], list[tuple]] = {}
    for stretch in stretches:
        for each in stretch.figures():
            point = stretch.temperature.value, each.value.value, each.value.error
            points.setdefault((each.label, each.unit), []).append(point)
    figure, boxes = panels(len(points))
    for axes, ((name, unit), rows) in zip(boxes, points.items(), strict=True):
        temperatures, values, errors = np.array(rows, float).T
        axes.errorbar(temperatures, values, errors, fmt="o-", markersize=4, linewidth=0.9)
        axes.set(title=name.replace("_", " "), xlabel="K", ylabel=unit)
    return figure


def _history(found: Analysis, names: list[str]) -> Figure:
    figure, boxes = panels(len(names))
    times = found.history["time_fs"] / 1000
    for axes, name in zip(boxes, names, strict=True):
        axes.plot(times, found.history[name], linewidth=0.6)
        axes.axvspan(times[0], found.settled_from, color="0.88")
        axes.set(xlabel="ps", title=HISTORIES[name])
        axes.ticklabel_format(useOffset=False)
    return figure


def _distributions(found: Analysis) -> Figure:
    curves = list(found.rdf.items())[:MAX_PAIRS]
    figure, boxes = panels(len(curves))
    for axes, (pair, curve) in zip(boxes, curves, strict=True):
        _band(axes, curve.r, curve)
        if radius := found.coordination[pair].radius:
            axes.axvline(radius, color="0.4", linestyle="dashed", linewidth=0.8)
        axes.margins(x=0)
        axes.set(title=pair, xlabel="Å", ylabel="g(r)", ylim=(0, None))
    return figure


def _displacements(found: Analysis) -> Figure:
    figure, boxes = panels(2)
    for axes in boxes:
        for name, curve in found.msd.items():
            _band(axes, curve.time, curve, name)
            if (window := found.diffusion[name].window) and curve.time is not None:
                axes.plot(window, np.interp(window, curve.time, curve.value), "k--", linewidth=0.9)
        axes.set(xlabel="lag, ps", ylabel="Å²")
    logarithmic(boxes[1], "xy")
    boxes[0].legend()
    return figure


def _spectrum(spectrum: Spectrum) -> Figure:
    curves, wavenumbers = spectrum.curves, spectrum.wavenumbers
    assert curves and wavenumbers is not None
    figure, (axes,) = panels(1, size=(7.2, 3.2))
    for name, curve in curves.items():
        _band(axes, wavenumbers, curve, name)
    total = np.sum([curve.value for curve in curves.values()], 0).cumsum()
    end = min(1.15 * wavenumbers[total.searchsorted(0.998 * total[-1])], wavenumbers[-1])
    title = f"absorption, {spectrum.unit}" if spectrum.unit else "modes of an atom in 1 cm⁻¹"
    axes.set(xlabel="cm⁻¹", title=title, xlim=(0, end or None), ylim=(0, None))
    if len(curves) > 1:
        axes.legend()
    return figure


def _integrals(found: Analysis, names: list[str]) -> Figure:
    figure, boxes = panels(len(names))
    for axes, name in zip(boxes, names, strict=True):
        transport = getattr(found, name)
        _band(axes, transport.running_integral.time, transport.running_integral)
        axes.axhline(transport.value, color="0.3", linestyle="dashed", linewidth=0.8)
        axes.set(title=name.replace("_", " "), xlabel="ps", ylabel=next(declared_figures(found, name)).unit)
    return figure
