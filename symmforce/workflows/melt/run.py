"""From a model and a crystal to its melting point."""

import logging
import math
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple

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
from symmforce.results import Check, Estimate, Prediction
from symmforce.runs.journal import Journal
from symmforce.teachers.teacher import Teacher
from symmforce.workflows.correction import Energies, energy_gaps, known_gaps
from symmforce.workflows.melt.curves import crossing
from symmforce.workflows.melt.disorder import refuse_disordered, refuse_disordering
from symmforce.workflows.melt.phases import FRAMES, SUPERHEATING, Phases
from symmforce.workflows.melt.results import Curves, Melting
from symmforce.workflows.melt.search import Search
from symmforce.workflows.opening import Files, Inputs, open_run
from symmforce.workflows.properties.symmetry import bulk_crystal, crystal_symmetry

logger = logging.getLogger(__name__)

LEAST_ATOMS = 200  # The cell of the free energies has at least this many.
TEACHER_ATOMS = 32  # A cell that a teacher is given has at least this many.
QUICK_CALL = 10.0  # A teacher that takes fewer seconds for that cell gets one of twice the atoms.
# Over the precision, this is the number of atoms whose cell's error is about half of it. A larger cell needs
# fewer steps, so it costs little.
ATOMS_BY_PRECISION = 4
TEACHER_STEPS = 1200  # Each phase runs this long. In a longer run, a small cell may melt or freeze by chance.
TEACHER_FRAMES = 4  # The teacher is first given this many of each phase, and then as many at a time.
SECOND_ORDER = 0.1  # This share of the teacher's correction counts as unknown.
CHECKED_SHARE = 0.02  # The melting point passes its check within this share.


class Corrector(NamedTuple):
    """The teacher that corrects a melting point."""

    energies: Energies
    seconds: float  # of a call on `TEACHER_ATOMS`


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
        corrector = _corrector(teacher, cell, journal) if teacher else None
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
    temperature, heat = search.melting_point, search.latent_heat
    curves = {"solid": search.solid, "liquid": search.liquid}
    solid, liquid = (curve.nearest(temperature) for curve in curves.values())
    count, error = len(solid.frames[0]), math.hypot(*search.errors())

    committee = Committee(evaluator)

    def error_of_mean(of_solid: float, of_liquid: float) -> float:
        """To first order, a member changes a free energy by the mean of its δE."""
        weights = (of_solid, solid.frames), (of_liquid, liquid.frames)
        return committee.error_of_energy(
            (weight / len(frames) / count, atoms) for weight, frames in weights if weight for atoms in frames
        )

    unsure = error_of_mean(-1, 1)
    corrected, latent_heat, correction = temperature, heat, None
    point_unsure: float | None = temperature * unsure / heat
    if teacher:
        small = phases_of(2 * TEACHER_ATOMS if teacher.seconds < QUICK_CALL else TEACHER_ATOMS)
        # Left free, so small a cell would swing far more than matter does.
        small.fix_cells(phases.crystal, solid, liquid)
        for shift, shift_error in _teachers_shifts(small, temperature, evaluator, teacher.energies):
            corrected = crossing(search.solid, search.liquid, shift)
            correction = Estimate(corrected - temperature, temperature * shift_error / heat)
            if _check(correction, corrected).passed:
                break
        # The small cell itself may move the free energy of an atom by about kT / atoms.
        shift_error = math.hypot(shift_error, units.kB * temperature / len(small.crystal))
        point_unsure = temperature * shift_error / heat
        # The teacher's few calls cannot tell how much of the shift is entropy, so the heat's error stays.
        latent_heat = heat + shift
        unsure = math.hypot(unsure if committee else shift, shift_error)

    heat_error = math.hypot(solid.enthalpy_error, liquid.enthalpy_error)
    thermal_energy = units.kB * corrected
    free_energies = {
        name: Prediction(
            curve.free_energy(temperature),
            math.hypot(curve.switching_error(temperature), curve.enthalpy_error(temperature)),
            model_error=error_of_mean(curve is search.solid, curve is search.liquid),
        )
        for name, curve in curves.items()
    }
    notes = committee.notes
    if error > 1.2 * settings.precision:
        notes.append(f"The error is still {error:.2%} of the melting point.")
    volume_error = math.hypot(solid.volume_error, liquid.volume_error)
    melting_point = Prediction(corrected, temperature * error, model_error=point_unsure)
    if not teacher and committee.leaves_open(heat, unsure, liquid.frames):
        notes.append(f"There is no melting point, since {left_open('melt')}.")
        melting_point = Prediction(note="the model cannot tell")
    found = Melting(
        formula=cell.get_chemical_formula("metal", empirical=True),
        pressure=settings.pressure,
        melting_point=melting_point,
        latent_heat=Prediction(latent_heat, heat_error, model_error=unsure),
        entropy_of_fusion=Prediction(
            latent_heat / thermal_energy,
            heat_error / thermal_energy,
            model_error=unsure / thermal_energy,
        ),
        volume_change=Estimate(100 * (liquid.volume / solid.volume - 1), 100 * volume_error / solid.volume),
        free_energies=free_energies,
        atoms=count,
        curves=_curves(search, corrected),
        teacher_correction=correction,
        checks={"melting_point": _check(correction, corrected)} if correction else None,
        notes=notes,
    )
    liquid.frames[-1].wrap()
    return found, {"solid": solid.frames[-1], "liquid": liquid.frames[-1]}


def _check(correction: Estimate, melting_point: float) -> Check:
    """What is left is the correction's own error, and its second order."""
    assert correction.value is not None and correction.error is not None
    miss = math.hypot(correction.error, SECOND_ORDER * correction.value) / melting_point
    return Check.of(100 * miss, 100 * CHECKED_SHARE, "%", "the energies of both phases")


def _teachers_shifts(
    small: Phases, temperature: float, evaluator: Evaluator, teacher: Energies
) -> Iterator[tuple[float, float]]:
    """Yield the eV for an atom by which the teacher raises the liquid over the solid, and its error.

    Before each further pair, the phase that is less well known gets more calls.
    """
    count = len(small.crystal)
    logger.info("Asking the teacher for frames of %d atoms.", count)
    molten = small.melt()
    phases = small.lasting(molten, temperature, TEACHER_STEPS)
    # The teacher's shift changes with the temperature, so a phase follows the other if that had to retreat.
    farthest = max((phase.temperature for phase in phases), key=lambda each: abs(each - temperature))
    phases = small.lasting(molten, farthest, TEACHER_STEPS)
    stride = FRAMES // TEACHER_FRAMES
    batches = [[phase.frames[first::stride] for first in range(stride)] for phase in phases]
    gaps = np.split(energy_gaps(teacher, evaluator, [frame for each in batches for frame in each.pop()]), 2)
    while True:
        known = known_gaps(gaps)
        solid, liquid = (each.mean() - each.var(ddof=1) / (2 * units.kB * temperature) for each in known)
        squares = np.array([each.var(ddof=1) / len(each) for each in known])
        yield (liquid - solid) / count, math.sqrt(squares.sum()) / count
        if not batches[worse := int(squares.argmax())]:
            return
        logger.info("The teacher's correction is still unsure, so it gets %d more frames.", TEACHER_FRAMES)
        gaps[worse] = np.append(gaps[worse], energy_gaps(teacher, evaluator, batches[worse].pop()))


def _corrector(teacher: Teacher, cell: Atoms, journal: Journal) -> Corrector:
    def energies(frames: Sequence[Atoms]) -> list[float]:
        return [teacher.label(atoms, journal, is_averaged=True).energy for atoms in frames]

    def time_a_call() -> float:
        began = monotonic()
        energies([cell.repeat(counts_for(cell, TEACHER_ATOMS))])
        return monotonic() - began

    return Corrector(energies, journal.remember("seconds of a call", time_a_call))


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
