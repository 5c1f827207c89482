"""The page of `analyze`."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from symmforce.files import FilePath
from symmforce.report.html import findings, heading, image, tag, write_page
from symmforce.report.panels import logarithmic, panels
from symmforce.workflows.analyze.results import MAX_PAIRS, SPECTRA, TRANSPORT, Analysis, Curve, Spectrum

HISTORIES = {
    "temperature_K": "temperature, K",
    "potential_eV": "potential energy, eV",
    "density_g_cm3": "density, g/cm³",
}


def write_analysis_page(path: FilePath, title: str, found: Analysis) -> None:
    write_page(path, title, _sections(found))


def _sections(found: Analysis) -> Iterator[str]:
    yield tag("p", f"From {found.frames:,} frames. Each ± and each band is one standard error.")
    yield findings(found)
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
        axes.set(title=name.replace("_", " "), xlabel="ps", ylabel=TRANSPORT[name])
    return figure
