"""From a model and a crystal to its melting point."""

import logging
import math
from typing import Any

import numpy as np
from ase import Atoms, units

from symmforce.compute import Compute
from symmforce.data.geometry import counts_for
from symmforce.dynamics.observers import watcher
from symmforce.dynamics.relaxation import minimize
from symmforce.dynamics.simulate import Observer, Simulation
from symmforce.files import FilePath
from symmforce.inference.committee import Committee, left_open
from symmforce.inference.evaluator import Evaluator
from symmforce.inference.guard import Guard, limit_of_data
from symmforce.options.dynamics import GuardOptions
from symmforce.options.melting import MELT_GROUPS, MeltOptions
from symmforce.options.relaxation import CrystalOptions, RelaxOptions
from symmforce.potential import Potential
from symmforce.results import Estimate, Prediction
from symmforce.runs.journal import Journal
from symmforce.workflows.melt.correction import Correction, Corrector, corrected, corrector_of
from symmforce.workflows.melt.disorder import refuse_disordered, refuse_disordering
from symmforce.workflows.melt.phases import SUPERHEATING, Phases
from symmforce.workflows.melt.results import Curves, Melting
from symmforce.workflows.melt.search import Search
from symmforce.workflows.opening import Files, Inputs, open_run
from symmforce.workflows.properties.symmetry import bulk_crystal, crystal_symmetry

logger = logging.getLogger(__name__)

LEAST_ATOMS = 200  # The cell of the free energies has at least this many.
# Over the precision, this is the number of atoms whose cell's error is about half of it. A larger cell needs
# fewer steps, so it costs little.
ATOMS_BY_PRECISION = 4


def melt(
    model: Potential | FilePath,
    crystal: Atoms | FilePath,
    report: FilePath | None = None,
    *,
    calculator: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Melting:
    """What `symmforce melt --json` prints. `report` is an HTML page to write.

    The options are that command's flags. With a `calculator`, a few of its calls correct the melting point.
    """
    files = Files.with_page(report)
    with open_run(MELT_GROUPS, options, Inputs(model, [crystal]), files, resume, overwrite) as run:
        ((location, given),), journal = run.structures, run.journal
        cell, compute = unit_cell(given, location), Compute.choose(**options)
        Evaluator(run.model, compute).prepare(cell, location)  # This refuses what the model cannot take.
        # A journal of format version 5 knows its structure by this alone.
        journal.belongs_to(crystal=(cell.numbers, cell.positions, cell.get_masses()))
        teacher = None if calculator is None else run.teacher(calculator, (location, cell))
        corrector = corrector_of(teacher, cell, journal) if teacher else None
        settings, guard = run.choose(MeltOptions), run.choose(GuardOptions)
        found, structures = find_melting_point(run.model, cell, settings, guard, compute, journal, corrector)
        if report:
            from symmforce.workflows.melt.page import sections  # It brings matplotlib.

            run.finish_with_page(report, sections(found, structures))
    return found


def unit_cell(crystal: Atoms, location: str) -> Atoms:
    """Return the conventional cell, whose supercells are compact."""
    crystal = bulk_crystal(crystal, location)
    refuse_disordered(crystal, location)
    return crystal_symmetry(crystal, CrystalOptions().symprec, location).conventional


def supercell(evaluator: Evaluator, cell: Atoms, pressure: float, atoms: int) -> Atoms:
    (relaxed,) = minimize(evaluator, [("the crystal", cell)], RelaxOptions(1e-3, "full"), pressure)
    return relaxed.atoms.repeat(counts_for(relaxed.atoms, atoms))


def find_melting_point(
    model: Potential,
    cell: Atoms,
    settings: MeltOptions,
    guard: GuardOptions,
    compute: Compute,
    journal: Journal,
    teacher: Corrector | None = None,
) -> tuple[Melting, dict[str, Atoms]]:
    """Return the figures, and a frame of each phase."""

    def watch(simulation: Simulation) -> Observer:
        return watcher(simulation, Guard(model, guard))

    def phases_of(atoms: int) -> Phases:
        return Phases(
            model, supercell(evaluator, cell, settings.pressure, atoms), settings, compute, journal, watch
        )

    evaluator = Evaluator(model, compute)
    phases = phases_of(max(LEAST_ATOMS, round(ATOMS_BY_PRECISION / settings.precision)))
    logger.info("Heating %d atoms until they melt.", len(phases.crystal))
    molten = phases.melt()
    refuse_disordering(evaluator, phases.crystal, molten.temperature / SUPERHEATING, limit_of_data(model))
    search = Search(phases, molten)
    correction = corrected(search, phases_of(teacher.atoms), evaluator, teacher.energies) if teacher else None
    found = _figures(search, Committee(evaluator), settings, correction)
    solid, liquid = (
        curve.nearest(search.melting_point).frames[-1] for curve in (search.solid, search.liquid)
    )
    liquid.wrap()
    return found, {"solid": solid, "liquid": liquid}


def _figures(
    search: Search, committee: Committee, settings: MeltOptions, correction: Correction | None
) -> Melting:
    temperature, heat = search.melting_point, search.latent_heat
    curves = {"solid": search.solid, "liquid": search.liquid}
    solid, liquid = (curve.nearest(temperature) for curve in curves.values())
    count, error = len(search.crystal), math.hypot(*search.errors())

    def error_of_mean(of_solid: float, of_liquid: float) -> float:
        """To first order, a member changes a free energy by the mean of its δE."""
        weights = (of_solid, solid.frames), (of_liquid, liquid.frames)
        return committee.error_of_energy(
            (weight / len(frames) / count, atoms) for weight, frames in weights if weight for atoms in frames
        )

    # These are the model's errors in the phases' difference of free energy, and in the latent heat.
    gap_unsure = heat_unsure = error_of_mean(-1, 1)
    answer, latent_heat = temperature, heat
    if correction:
        answer, latent_heat = correction.melting_point, heat + correction.shift
        gap_unsure = correction.shift_error
        # The teacher's few calls cannot tell how much of the shift is entropy, so the heat's error stays.
        heat_unsure = math.hypot(heat_unsure if committee else correction.shift, correction.shift_error)
    melting_point = Prediction(answer, temperature * error, model_error=temperature * gap_unsure / heat)

    notes = committee.notes
    if error > 1.2 * settings.precision:
        notes.append(f"The error is still {error:.2%} of the melting point.")
    if not correction and committee.leaves_open(heat, gap_unsure, liquid.frames):
        notes.append(f"There is no melting point, since {left_open('melt')}.")
        melting_point = Prediction(note="the model cannot tell")

    free_energies = {
        name: Prediction(
            curve.free_energy(temperature),
            math.hypot(curve.switching_error(temperature), curve.enthalpy_error(temperature)),
            model_error=error_of_mean(curve is search.solid, curve is search.liquid),
        )
        for name, curve in curves.items()
    }
    heat_error = math.hypot(solid.enthalpy_error, liquid.enthalpy_error)
    volume_error = math.hypot(solid.volume_error, liquid.volume_error)
    thermal_energy = units.kB * answer
    return Melting(
        formula=search.crystal.get_chemical_formula("metal", empirical=True),
        pressure=settings.pressure,
        melting_point=melting_point,
        latent_heat=Prediction(latent_heat, heat_error, model_error=heat_unsure),
        entropy_of_fusion=Prediction(
            latent_heat / thermal_energy,
            heat_error / thermal_energy,
            model_error=heat_unsure / thermal_energy,
        ),
        volume_change=Estimate(100 * (liquid.volume / solid.volume - 1), 100 * volume_error / solid.volume),
        free_energies=free_energies,
        atoms=count,
        curves=_curves(search, answer),
        teacher_correction=correction.kelvin if correction else None,
        checks={"melting_point": correction.check} if correction else None,
        notes=notes,
    )


def _curves(search: Search, answer: float) -> Curves:
    solid, liquid = search.solid, search.liquid
    sampled = np.array([phase.temperature for phase in liquid.phases])
    span = np.append(sampled, [search.melting_point, answer])
    temperatures = np.linspace(0.95 * span.min(), 1.05 * span.max(), 41)
    return Curves(
        temperatures,
        np.array([liquid.free_energy(each) - solid.free_energy(each) for each in temperatures]),
        (liquid.enthalpy() - solid.enthalpy())(temperatures),
        sampled,
        np.array([phase.enthalpy for phase in liquid.phases]) - solid.enthalpy()(sampled),
    )
