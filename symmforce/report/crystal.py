"""The table and the page of `properties`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from symmforce.files import FilePath
from symmforce.report.html import heading, image, table, tag, write_page
from symmforce.report.panels import panels

ROOM_TEMPERATURE = 300.0  # K
OUTSIDE = "outside the data"
VOIGT = "xx", "yy", "zz", "yz", "xz", "xy"
MODULI = {
    "bulk_modulus": ("bulk modulus", "GPa"),
    "shear_modulus": ("shear modulus", "GPa"),
    "youngs_modulus": ("Young's modulus", "GPa"),
    "poissons_ratio": ("Poisson's ratio", ""),
}
LEAST_SHOWN = 0.002  # times the largest elastic constant


def summary(found: dict[str, Any]) -> list[list[str]]:
    """A header, and a row for each figure."""
    rows = [["figure", "value", "unit", "warning"], ["space group", found["space_group"], "", ""]]

    def add(name: str, values: Any, unit: str, figure: str | dict, digits: int = 4) -> None:
        outside = figure["outside_data"] if isinstance(figure, dict) else found["outside_data"][figure]
        text = "  ".join(f"{value:.{digits}g}" for value in np.ravel(values))
        rows.append([name, text, unit, OUTSIDE if outside else ""])

    cell = list(found["conventional_cell"].values())
    add("a, b, c", cell[:3], "Å", "lattice", 5)
    add("α, β, γ", cell[3:], "degrees", "lattice", 5)
    add("density", found["density"], "g/cm³", "lattice")
    for name, value in _distinct_constants(np.array(found["elastic"])):
        add(name, value, "GPa", "elastic")
    for key, (name, unit) in MODULI.items():
        if found[key] is not None:
            add(name, found[key], unit, "elastic")
    if state := found["equation_of_state"]:
        add("equation of state: B", state["bulk_modulus"], "GPa", "equation_of_state")
        add("equation of state: dB/dP", state["pressure_derivative"], "", "equation_of_state", 3)
    add("highest phonon", found["phonons"]["highest"], "THz", "phonons")
    if capacity := found["heat_capacity"]:
        value = np.interp(ROOM_TEMPERATURE, capacity["temperatures"], capacity["values"])
        add("heat capacity, 300 K", value, "J/(K·mol of atoms)", "phonons")
    if (expansion := found["thermal_expansion"]) and ROOM_TEMPERATURE in expansion["temperatures"]:
        value = np.interp(ROOM_TEMPERATURE, expansion["temperatures"], expansion["linear_coefficient"])
        add("linear expansion, 300 K", 1e6 * value, "10⁻⁶/K", "thermal_expansion", 3)
    add("vacancy", found["vacancy_energy"], "eV", "vacancies", 3)
    for plane, surface in found["surfaces"].items():
        add(f"surface ({plane})", surface["energy"], "J/m²", surface, 3)
    return rows


def _distinct_constants(elastic: np.ndarray) -> Iterator[tuple[str, float]]:
    """Those that are not about 0, and that do not repeat an earlier one of their kind."""
    resolution = LEAST_SHOWN * abs(elastic).max()
    seen: list[tuple] = []
    for a, b in zip(*np.triu_indices(6), strict=True):
        kind, value = (a == b, a < 3, b < 3), elastic[a, b]
        if abs(value) > resolution and not any(
            k == kind and abs(v - value) < resolution / 10 for k, v in seen
        ):
            seen.append((kind, value))
            yield f"C{a + 1}{b + 1}", value


def write_crystal_page(path: FilePath, title: str, found: dict[str, Any]) -> None:
    write_page(path, title, _sections(found))


def _sections(found: dict[str, Any]) -> Iterator[str]:
    yield tag(
        "p", f"A figure that is {OUTSIDE} rests on structures unlike those that the model was trained on."
    )
    yield from (tag("strong", note) + "<br>" for note in found["notes"])
    header, *rows = summary(found)
    yield table(header, rows)
    yield heading("Elastic constants", "In GPa and in the axes of the given cell, with the atoms relaxed.")
    rows = [
        [name, *(f"{value:z.1f}" for value in row)] for name, row in zip(VOIGT, found["elastic"], strict=True)
    ]
    yield table(["", *VOIGT], rows)
    splitting = "With" if found["phonons"]["lo_to_splitting"] else "The model has no charges, so without"
    yield heading("Phonons", f"Imaginary frequencies are drawn below zero. {splitting} the LO–TO splitting.")
    yield image(_phonons(found["phonons"]), "Phonon bands and density of states")
    if found["equation_of_state"] or found["heat_capacity"]:
        yield heading(
            "Volume and temperature", "The heat capacity is harmonic, and the expansion quasi-harmonic."
        )
        yield image(_thermal(found), "Equation of state, heat capacity and thermal expansion")
    yield heading(
        "Vacancies", "Add the element's chemical potential to a removal energy for the vacancy's own."
    )
    rows = [
        [
            each["element"],
            str(each["multiplicity"]),
            f"{each['removal_energy']:.3f}",
            OUTSIDE if each["outside_data"] else "",
        ]
        for each in found["vacancies"]
    ]
    yield table(["element", "sites in the primitive cell", "removal energy, eV", "warning"], rows)


def _phonons(phonons: dict[str, Any]) -> Figure:
    figure = Figure((10, 4))
    bands, states = figure.add_axes((0.08, 0.13, 0.73, 0.83)), figure.add_axes((0.835, 0.13, 0.15, 0.83))
    ticks: dict[float, list[str]] = {}
    for segment in phonons["bands"]:
        bands.plot(segment["distances"], segment["frequencies"], "C0", linewidth=1)
        for end, index in (("from", 0), ("to", -1)):
            ticks.setdefault(round(segment["distances"][index], 9), []).append(segment[end].replace("G", "Γ"))
    bands.set_xticks(list(ticks), ["|".join(dict.fromkeys(names)) for names in ticks.values()])
    bands.grid(axis="x")
    bands.axhline(0, color="0.3", linewidth=0.6)
    bands.set(ylabel="THz", xlim=(0, max(ticks)))
    density = phonons["density_of_states"]
    states.fill_betweenx(density["frequencies"], density["states"], alpha=0.6)
    states.set(ylim=bands.get_ylim(), yticks=[], xlim=(0, None), xlabel="states / (THz·atom)")
    return figure


def _thermal(found: dict[str, Any]) -> Figure:
    state, capacity, expansion = (
        found[key] for key in ("equation_of_state", "heat_capacity", "thermal_expansion")
    )
    figure, boxes = panels(sum(map(bool, (state, capacity, expansion))))
    if state:
        axes = boxes.pop(0)
        axes.plot(state["volumes"], 1000 * np.array(state["fitted_energies"]))
        axes.plot(state["volumes"], 1000 * np.array(state["energies"]), "k.")
        axes.set(title="equation of state", xlabel="Å³/atom", ylabel="meV/atom")
    if capacity:
        axes = boxes.pop(0)
        axes.plot(capacity["temperatures"], capacity["values"])
        axes.set(title="heat capacity", xlabel="K", ylabel="J/(K·mol of atoms)")
    if expansion:
        boxes[0].plot(expansion["temperatures"], 1e6 * np.array(expansion["linear_coefficient"]))
        boxes[0].set(title="linear expansion", xlabel="K", ylabel="10⁻⁶/K")
    return figure
