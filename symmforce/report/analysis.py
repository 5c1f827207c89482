"""The table and the page of `analyze`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from symmforce.files import FilePath
from symmforce.report.html import heading, image, table, tag, write_page
from symmforce.report.panels import logarithmic, panels

MEANS = {"temperature": "K", "pressure": "GPa", "potential_energy": "eV", "volume": "Å³", "density": "g/cm³"}
TRANSPORT = {"viscosity": "mPa·s", "thermal_conductivity": "W/(m·K)"}
SPECTRA = "vibrational_spectrum", "infrared_spectrum"
HISTORIES = {
    "temperature_K": "temperature, K",
    "potential_eV": "potential energy, eV",
    "density_g_cm3": "density, g/cm³",
}
MAX_PAIRS = 21  # that get a panel, and rows of the table


def summary(found: dict[str, Any]) -> list[list[str]]:
    """A header, and a row for each figure."""
    rows = [["figure", "value", "unit", "note"], ["settled from", f"{found['settled_from']:.4g}", "ps", ""]]
    rows += [
        _row(name, found[name], unit) for name, unit in MEANS.items() if found[name]["value"] is not None
    ]
    rows += [_row(f"diffusion of {name}", figure, "Å²/ps") for name, figure in found["diffusion"].items()]
    for pair, figure in list(found["coordination"].items())[: 2 * MAX_PAIRS]:
        center, other = pair.split("-")
        if figure["radius"]:
            rows.append(_row(f"{other} around {center}", figure, f"within {figure['radius']:.2f} Å"))
    rows += [_row(name, found[name], unit) for name, unit in TRANSPORT.items() if name in found]
    return rows + [
        [name.replace("_", " "), "", "", found[name]["note"] or "on the page"]
        for name in SPECTRA
        if name in found
    ]


def _row(name: str, figure: dict[str, Any], unit: str) -> list[str]:
    value, error = figure["value"], figure["error"]
    text = "" if value is None else f"{value:.6g}"
    if value is not None and error:
        decimals = min(max(0, 1 - math.floor(math.log10(error))), 9)
        text = f"{value:.{decimals}f} ± {error:.{decimals}f}"
    return [name.replace("_", " "), text, unit, figure["note"] or ""]


def write_analysis_page(path: FilePath, title: str, found: dict[str, Any]) -> None:
    write_page(path, title, _sections(found))


def _sections(found: dict[str, Any]) -> Iterator[str]:
    yield tag("p", f"From {found['frames']:,} frames. Each ± and each band is one standard error.")
    yield from (tag("strong", note) + "<br>" for note in found["notes"])
    header, *rows = summary(found)
    yield table(header, rows)
    if shown := [name for name in HISTORIES if name in found["history"]]:
        yield heading("History", "The grey part is left out.")
        yield image(_history(found, shown), "History")
    if found["rdf"]:
        yield heading("Radial distributions", "The dashed line ends the shell that is counted.")
        yield image(_distributions(found), "Radial distributions")
    if any(any(curve["value"]) for curve in found["msd"].values()):
        yield heading(
            "Mean squared displacements", "Diffusion has a slope of 1 on the right. Dashes mark the fit."
        )
        yield image(_displacements(found), "Mean squared displacements")
    for name in SPECTRA:
        if "curves" in found.get(name, {}):
            yield heading(name.replace("_", " ").capitalize(), "Of classical nuclei.")
            yield image(_spectrum(found[name]), name.replace("_", " "))
    if shown := [name for name in TRANSPORT if found.get(name, {}).get("running_integral")]:
        yield heading(
            "Green–Kubo integrals", "Each should level off at its dashed line, which is the figure."
        )
        yield image(_integrals(found, shown), "Green–Kubo integrals")


def _band(axes: Axes, x: list, curve: dict[str, Any], label: str | None = None) -> None:
    value, error = np.array(curve["value"], float), np.array(curve["error"], float)
    (line,) = axes.plot(x, value, linewidth=1.2, label=label)
    axes.fill_between(x, value - error, value + error, color=line.get_color(), alpha=0.25, linewidth=0)


def _history(found: dict[str, Any], names: list[str]) -> Figure:
    figure, boxes = panels(len(names))
    times = np.array(found["history"]["time_fs"]) / 1000
    for axes, name in zip(boxes, names, strict=True):
        axes.plot(times, found["history"][name], linewidth=0.6)
        axes.axvspan(times[0], found["settled_from"], color="0.88")
        axes.set(xlabel="ps", title=HISTORIES[name])
        axes.ticklabel_format(useOffset=False)
    return figure


def _distributions(found: dict[str, Any]) -> Figure:
    curves = list(found["rdf"].items())[:MAX_PAIRS]
    figure, boxes = panels(len(curves))
    for axes, (pair, curve) in zip(boxes, curves, strict=True):
        _band(axes, curve["r"], curve)
        if radius := found["coordination"][pair]["radius"]:
            axes.axvline(radius, color="0.4", linestyle="dashed", linewidth=0.8)
        axes.set(title=pair, xlabel="Å", ylabel="g(r)", xlim=(0, curve["r"][-1]), ylim=(0, None))
    return figure


def _displacements(found: dict[str, Any]) -> Figure:
    figure, boxes = panels(2)
    for axes in boxes:
        for name, curve in found["msd"].items():
            _band(axes, curve["time"], curve, name)
            if window := found["diffusion"][name]["window"]:
                axes.plot(window, np.interp(window, curve["time"], curve["value"]), "k--", linewidth=0.9)
        axes.set(xlabel="lag, ps", ylabel="Å²")
    logarithmic(boxes[1], "xy")
    boxes[0].legend()
    return figure


def _spectrum(spectrum: dict[str, Any]) -> Figure:
    figure, (axes,) = panels(1, size=(7.2, 3.2))
    for name, curve in spectrum["curves"].items():
        _band(axes, spectrum["wavenumbers"], curve, name)
    total = np.sum([curve["value"] for curve in spectrum["curves"].values()], 0).cumsum()
    end = 1.15 * spectrum["wavenumbers"][total.searchsorted(0.998 * total[-1])]
    label = f"absorption, {spectrum['unit']}" if "unit" in spectrum else "modes of an atom in 1 cm⁻¹"
    axes.set(
        xlabel="cm⁻¹", ylabel=label, xlim=(0, min(end, spectrum["wavenumbers"][-1]) or None), ylim=(0, None)
    )
    if len(spectrum["curves"]) > 1:
        axes.legend()
    return figure


def _integrals(found: dict[str, Any], names: list[str]) -> Figure:
    figure, boxes = panels(len(names))
    for axes, name in zip(boxes, names, strict=True):
        curve = found[name]["running_integral"]
        _band(axes, curve["time"], curve)
        axes.axhline(found[name]["value"], color="0.3", linestyle="dashed", linewidth=0.8)
        axes.set(title=name.replace("_", " "), xlabel="ps", ylabel=TRANSPORT[name])
    return figure
