"""The page of `properties`."""

from collections.abc import Iterator

import numpy as np
from ase import Atoms
from matplotlib.figure import Figure

from symmforce.data.geometry import counts_for
from symmforce.report.html import findings, heading, image, table, tag, verdict
from symmforce.report.panels import panels
from symmforce.report.structures import drawn
from symmforce.workflows.properties.results import (
    OUTSIDE,
    CrystalProperties,
    MoleculeProperties,
    PhononSpectrum,
)
from symmforce.workflows.structures import moved_to

SHOWN_CONFORMERS = 6
LINE_WIDTH = 8.0  # This is half of a line's width, in cm⁻¹.
VOIGT = "xx", "yy", "zz", "yz", "xz", "xy"


def sections(found: CrystalProperties | MoleculeProperties, atoms: Atoms) -> Iterator[str]:
    return _of_crystal(found, atoms) if isinstance(found, CrystalProperties) else _of_molecule(found, atoms)


def _of_molecule(found: MoleculeProperties, atoms: Atoms) -> Iterator[str]:
    shown = {
        f"{number}: {1000 * each.energy:z.0f} meV"
        + ("" if each.population is None else f", {each.population:.0%}"): moved_to(atoms, each.positions)
        for number, each in enumerate(found.conformers[:SHOWN_CONFORMERS], 1)
    }
    count = len(found.conformers)
    best = max(each.population or 0 for each in found.conformers)
    yield tag(
        "h3",
        f"{count} conformer{'s' * (count > 1)}; the commonest has {best:.0%} at {found.temperature:g} K.",
    )
    yield verdict(found.notes, "No check speaks against these figures.")
    yield image(drawn(shown), "The lowest conformers")
    if len(found.frequencies):
        yield image(_harmonic_spectrum(found), "The harmonic spectrum of the conformers together")
    header, *rows = found.table()
    yield table(header, rows)


def _harmonic_spectrum(found: MoleculeProperties) -> Figure:
    figure, (axes,) = panels(1, size=(10, 3.2))
    wavenumbers = np.linspace(0, 1.08 * found.frequencies.max(), 2000)
    spectrum = np.zeros_like(wavenumbers)
    for each in found.conformers:
        strengths = (
            np.ones_like(each.frequencies) if each.infrared_intensities is None else each.infrared_intensities
        )
        lines = 1 / (1 + ((wavenumbers[:, None] - each.frequencies) / LINE_WIDTH) ** 2)
        spectrum += (each.population or 0) * lines @ strengths
    axes.plot(wavenumbers, spectrum, linewidth=1)
    name = "modes" if found.infrared_intensities is None else "infrared, km/mol"
    axes.set(
        title=f"harmonic spectrum at {found.temperature:g} K", xlabel="cm⁻¹", ylabel=name, ylim=(0, None)
    )
    return figure


def _of_crystal(found: CrystalProperties, atoms: Atoms) -> Iterator[str]:
    yield findings(found)
    if any(found.outside_data.values()):
        yield tag(
            "p", f"A figure that is {OUTSIDE} rests on structures unlike those that the model was trained on."
        )
    yield image(drawn({found.formula: atoms.repeat(counts_for(atoms, 32))}), "The crystal")
    if found.standard_elastic is not None:
        yield heading("Elastic constants", "In GPa and in the conventional axes, with the atoms relaxed.")
        rows = [
            [name, *(f"{value:z.1f}" for value in row)]
            for name, row in zip(VOIGT, found.standard_elastic, strict=True)
        ]
        yield table(["", *VOIGT], rows)
    if found.phonons:
        splitting = "With" if found.phonons.lo_to_splitting else "The model has no charges, so without"
        yield heading(
            "Phonons", f"Imaginary frequencies are drawn below zero. {splitting} the LO–TO splitting."
        )
        yield image(_phonons(found.phonons), "Phonon bands and density of states")
    if found.equation_of_state or found.heat_capacity:
        yield heading(
            "Volume and temperature", "The heat capacity is harmonic, and the expansion quasi-harmonic."
        )
        yield image(_thermal(found), "Equation of state, heat capacity and thermal expansion")
    if not found.vacancies:
        return
    yield heading(
        "Vacancies", "Add the element's chemical potential to a removal energy for the vacancy's own."
    )
    rows = [
        [
            each.element,
            str(each.multiplicity),
            f"{each.removal_energy:.3f}",
            OUTSIDE if each.outside_data else "",
        ]
        for each in found.vacancies
    ]
    yield table(["element", "sites in the primitive cell", "removal energy, eV", "warning"], rows)


def _phonons(phonons: PhononSpectrum) -> Figure:
    figure = Figure((10, 4))
    bands = figure.add_axes((0.08, 0.13, 0.73, 0.83))
    states = figure.add_axes((0.835, 0.13, 0.15, 0.83))
    ticks: dict[float, list[str]] = {}
    for segment in phonons.bands:
        bands.plot(segment.distances, segment.frequencies, "C0", linewidth=1)
        for name, index in ((segment.start, 0), (segment.end, -1)):
            ticks.setdefault(round(segment.distances[index], 9), []).append(name.replace("G", "Γ"))
    bands.set_xticks(list(ticks), ["|".join(dict.fromkeys(names)) for names in ticks.values()])
    bands.grid(axis="x")
    bands.axhline(0, color="0.3", linewidth=0.6)
    bands.set(ylabel="THz", xlim=(0, max(ticks)))
    density = phonons.density_of_states
    states.fill_betweenx(density.frequencies, density.states, alpha=0.6)
    states.set(ylim=bands.get_ylim(), yticks=[], xlim=(0, None), xlabel="states / (THz·atom)")
    return figure


def _thermal(found: CrystalProperties) -> Figure:
    state, capacity, expansion = found.equation_of_state, found.heat_capacity, found.thermal_expansion
    figure, boxes = panels(sum(map(bool, (state, capacity, expansion))))
    if state:
        axes = boxes.pop(0)
        axes.plot(state.volumes, 1000 * state.fitted_energies)
        axes.plot(state.volumes, 1000 * state.energies, "k.")
        axes.set(title="equation of state", xlabel="Å³/atom", ylabel="meV/atom")
    if capacity:
        axes = boxes.pop(0)
        axes.plot(capacity.temperatures, capacity.values)
        axes.set(title="heat capacity", xlabel="K", ylabel="J/(K·mol of atoms)")
    if expansion:
        boxes[0].plot(expansion.temperatures, 1e6 * expansion.linear_coefficient)
        boxes[0].set(title="linear expansion", xlabel="K", ylabel="10⁻⁶/K")
    return figure
